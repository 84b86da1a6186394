"""What each backend's lock is like, and which of its settings are an address. Pure."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tfinit.core.run import Backend

HELPER = "TFINIT_HELPER"  # marks our probes, so that an outer tfinit does not take them for runs
HIDDEN = "?..."  # stands for a URL's query, which can hold a token
_QUERY = re.compile(r'\?(?:[^"\\]|\\.)*')  # within JSON


class Access(NamedTuple):
    """All it takes to reach a lock, credentials included. Never logged or stored."""

    executable: str
    environ: Mapping[str, str]
    type: str
    config: Mapping[str, Any]
    doubt: str = ""  # why this may not be the account, cluster or address that the run used
    from_record: bool = False  # so the state may have been deleted since

    @property
    def settings(self) -> dict[str, Any]:
        return {**{k: v for k, v in self.environ.items() if k.isupper()}, **self.config}

    def get(self, *names: str) -> Any:
        """The first of these settings and variables that is set."""
        return next(filter(None, map(self.settings.get, names)), "")


class Traits(NamedTuple):
    # How its lock is read:
    #   none          the lock ends with the process
    #   force-unlock  with a wrong ID, which shows the holder and takes no lock
    #   state-rm      a dry run, which takes a free lock for a moment
    #   http, consul  by tfinit itself, since the engines would unlock without comparing IDs
    probe: Literal["none", "force-unlock", "state-rm", "http", "consul"]
    # Settings (lower case) and variables (upper case). Only these are ever written to a record.
    identity: str = ""  # those that tell one lock from another
    route: str = ""  # the rest of the way to it
    needs: str = ""  # it has no lock unless one of these is set
    free: Mapping[str, str] = {}  # what force-unlock says of a free lock, per setting in use
    names_holder: bool = True
    relocks: bool = False  # a holder that loses the lock takes it again under a new ID
    lapses: bool = False  # a dead run's lock goes by itself after a while


_REMOTE = Traits(
    "state-rm",
    identity="hostname organization workspaces TF_CLOUD_HOSTNAME TF_CLOUD_ORGANIZATION",
    route="TF_CLOUD_PROJECT",
    names_holder=False,
)

TRAITS = {
    "local": Traits("none", route="path workspace_dir"),
    "pg": Traits("none", route="schema_name PG_SCHEMA_NAME"),
    "s3": Traits(
        "force-unlock",
        identity="bucket key workspace_key_prefix",
        route="""
            region use_lockfile dynamodb_table endpoints endpoint dynamodb_endpoint iam_endpoint
            sts_endpoint sts_region use_path_style force_path_style use_fips_endpoint insecure
            use_dualstack_endpoint custom_ca_bundle profile role_arn assume_role
            assume_role_with_web_identity shared_config_files shared_credentials_files
            shared_credentials_file skip_credentials_validation skip_requesting_account_id
            skip_metadata_api_check skip_region_validation skip_s3_checksum encrypt AWS_REGION
            AWS_DEFAULT_REGION AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_S3_ENDPOINT
            AWS_ENDPOINT_URL_DYNAMODB AWS_DYNAMODB_ENDPOINT AWS_ENDPOINT_URL_STS
            AWS_STS_ENDPOINT AWS_ENDPOINT_URL_IAM AWS_IAM_ENDPOINT allowed_account_ids
            forbidden_account_ids AWS_IGNORE_CONFIGURED_ENDPOINT_URLS""",
        needs="use_lockfile dynamodb_table",
        free={
            "use_lockfile": "NoSuchKey",
            "dynamodb_table": "unexpected end of JSON input|no lock info found",
        },
    ),
    "kubernetes": Traits(
        "force-unlock",
        identity="secret_suffix namespace KUBE_NAMESPACE",
        route="""
            host insecure in_cluster_config load_config_file config_path config_paths
            config_context config_context_cluster cluster_ca_certificate KUBE_HOST KUBE_INSECURE
            KUBE_IN_CLUSTER_CONFIG KUBE_LOAD_CONFIG_FILE KUBE_CONFIG_PATH KUBE_CONFIG_PATHS
            KUBE_CTX KUBE_CTX_CLUSTER proxy_url config_context_auth_info KUBE_PROXY_URL
            KUBE_CTX_AUTH_INFO KUBE_CLUSTER_CA_CERT_DATA""",
        free={"": "state is already unlocked"},
    ),
    "gcs": Traits(
        "force-unlock",
        identity="bucket prefix",
        route="""
            storage_custom_endpoint impersonate_service_account GOOGLE_STORAGE_CUSTOM_ENDPOINT
            GOOGLE_BACKEND_STORAGE_CUSTOM_ENDPOINT universe_domain
            GOOGLE_BACKEND_UNIVERSE_DOMAIN GOOGLE_CLOUD_UNIVERSE_DOMAIN STORAGE_EMULATOR_HOST""",
        free={"": "(?s)Failed to unlock state.*object doesn't exist"},
    ),
    "azurerm": Traits(
        "force-unlock",
        identity="storage_account_name container_name key",
        route="""
            resource_group_name subscription_id tenant_id client_id environment metadata_host
            lookup_blob_endpoint use_azuread_auth use_oidc use_msi use_cli
            use_aks_workload_identity ARM_ENVIRONMENT ARM_METADATA_HOST ARM_METADATA_HOSTNAME
            endpoint ARM_ENDPOINT ARM_USE_DNS_ZONE_ENDPOINT""",
        free={"": 'blob metadata "terraformlockid" was empty'},
    ),
    "consul": Traits(
        "consul",
        identity="path",
        route="""
            address scheme datacenter lock ca_file cert_file key_file CONSUL_HTTP_ADDR
            CONSUL_HTTP_SSL CONSUL_NAMESPACE CONSUL_PARTITION CONSUL_CACERT CONSUL_CAPATH
            CONSUL_CLIENT_CERT CONSUL_CLIENT_KEY CONSUL_TLS_SERVER_NAME CONSUL_HTTP_SSL_VERIFY""",
        relocks=True,
        lapses=True,
    ),
    "http": Traits(
        "http",
        identity="lock_address TF_HTTP_LOCK_ADDRESS",
        route="""
            address unlock_address lock_method unlock_method skip_cert_verification
            client_ca_certificate_pem TF_HTTP_ADDRESS TF_HTTP_UNLOCK_ADDRESS TF_HTTP_LOCK_METHOD
            TF_HTTP_UNLOCK_METHOD TF_HTTP_CLIENT_CA_CERTIFICATE_PEM""",
        needs="lock_address TF_HTTP_LOCK_ADDRESS",
    ),
    "oss": Traits(
        "state-rm",
        identity="bucket prefix key",
        route="""
            region endpoint tablestore_endpoint tablestore_instance_name tablestore_table
            profile ALICLOUD_REGION ALIBABA_CLOUD_REGION ALICLOUD_OSS_ENDPOINT
            ALIBABA_CLOUD_OSS_ENDPOINT ALICLOUD_TABLESTORE_ENDPOINT
            ALIBABA_CLOUD_TABLESTORE_ENDPOINT OSS_ENDPOINT ALICLOUD_DEFAULT_REGION""",
        needs="tablestore_table",
    ),
    "cos": Traits(
        "state-rm",
        identity="bucket prefix key",
        route="""
            region endpoint domain TENCENTCLOUD_REGION TENCENTCLOUD_ENDPOINT accelerate
            TENCENTCLOUD_DOMAIN""",
    ),
    "oci": Traits(
        "state-rm",
        identity="namespace bucket key workspace_key_prefix",
        route="""
            region auth config_file_profile CLIENT_HOST_OVERRIDES OCI_CLIENT_HOST_OVERRIDES""",
    ),
    "remote": _REMOTE,
    "cloud": _REMOTE,
}

_SERVERS = """
    s3 endpoint AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_S3_ENDPOINT storage_custom_endpoint
    address CONSUL_HTTP_ADDR TF_HTTP_ADDRESS"""
# Of the blocks above, these hold secrets beside their address.
_SAFE_INSIDE = {
    "assume_role": {"role_arn", "session_name"},
    "assume_role_with_web_identity": {"role_arn", "session_name", "web_identity_token_file"},
}


def recorded_names(kind: str) -> list[str]:
    """The settings that a run is known not to have had, if its record lacks them."""
    traits = TRAITS.get(kind) or Traits("none")
    return f"{traits.identity} {traits.route}".split()


def address_of(kind: str, settings: Mapping[str, Any]) -> Backend:
    """Where a lock is, with no secret."""
    names = [name for name in recorded_names(kind) if settings.get(name) not in (None, "")]
    if settings.get("workspace_key_prefix") == "" and kind == "s3":  # not the same as unset
        names.append("workspace_key_prefix")
    return Backend(kind, {name: _without_secrets(settings[name], name) for name in names})


def servers(backend: Backend) -> set[str]:
    """The servers that its settings name for the state, where they replace the usual ones."""
    block = backend.settings.get("endpoints")
    settings = backend.settings | (block if isinstance(block, dict) else {})
    return {str(settings[name]).rstrip("/") for name in _SERVERS.split() if settings.get(name)}


def hidden_parts(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What can select a state and yet hold a secret. Only its digest is ever written."""
    address = address_of(kind, settings).settings
    hidden: dict[str, Any] = {
        name: _QUERY.findall(json.dumps(settings[name], sort_keys=True))
        for name, value in address.items()
        if HIDDEN in str(value)
    }
    if kind == "http":
        given = settings.get("headers")
        headers = {k.lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
        headers.pop("authorization", None)  # as a password, it may change
        url = str(settings.get("lock_address") or settings.get("TF_HTTP_LOCK_ADDRESS"))
        login = re.search(r"://([^/?:]*)[^/?]*@", url)
        user = settings.get("username") or settings.get("TF_HTTP_USERNAME") or (login and login[1])
        # Some servers keep a state for each user. GitLab does not, and its users vary by job.
        hidden |= {"headers": headers, "username": None if "/api/v4/projects/" in url else user}
    return {name: value for name, value in hidden.items() if value}


def _without_secrets(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        safe = _SAFE_INSIDE.get(name, value)
        return {key: _without_secrets(item, key) for key, item in value.items() if key in safe}
    if isinstance(value, list):
        return [_without_secrets(item, name) for item in value]
    if isinstance(value, str) and "://" in value:
        return re.sub(r"(?s)\?.*", HIDDEN, re.sub(r"://[^/?]*@", "://", value))
    return value


def keeps_locks(backend: Backend) -> bool:
    """Whether a lock is known to outlive its engine here."""
    traits, settings = TRAITS.get(backend.type) or Traits("none"), backend.settings
    switched_on = not traits.needs or any(settings.get(name) for name in traits.needs.split())
    return traits.probe != "none" and switched_on and settings.get("lock") is not False


def covers(ours: Backend, theirs: Backend) -> bool:
    """Whether our settings lead to every lock that theirs take, on the same state."""
    if not keeps_locks(theirs):
        return True
    used = [name for name in TRAITS[theirs.type].free if theirs.settings.get(name)]
    return keeps_locks(ours) and all(
        ours.settings.get(name) == theirs.settings[name] for name in used
    )


def may_be_same(one: Backend | None, other: Backend | None) -> bool:
    """Whether two addresses could be one lock: nothing that both state tells them apart."""
    if one is None or other is None:
        return True
    identity = TRAITS[one.type].identity.split() if one.type in TRAITS else []
    shared = [name for name in identity if name in one.settings and name in other.settings]
    agree = all(one.settings[name] == other.settings[name] for name in shared)
    return one.type == other.type and agree

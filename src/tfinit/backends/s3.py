"""s3, whose lock is a file beside the state, a row in DynamoDB, or both."""

import base64
import json
import posixpath
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.base import Digest, Fingerprint, Kind, unless_default
from tfinit.backends.client import Client
from tfinit.backends.workdir import expand, text_of
from tfinit.core import limits
from tfinit.core.backend import Backend
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.ownership import has_id_of
from tfinit.core.reasons import Reason, Why, because
from tfinit.core.run import Run
from tfinit.system import host
from tfinit.system.jobs import Job

# The setting that switches each lock on, and what force-unlock says when that lock is free.
LOCKS = {"use_lockfile": "NoSuchKey"}
LOCKS["dynamodb_table"] = "unexpected end of JSON input|no lock info found"


class S3Client(Client):
    takes_lock, hides_refusals = False, True
    _ignores_digest = False

    def __init__(self, run: Run, access: Access) -> None:
        super().__init__(run, access)
        self._locks = [name for name in LOCKS if access.get(name)]
        self.free_signs = tuple(LOCKS[name] for name in self._locks)
        self.saves_in_steps = "dynamodb_table" in self._locks
        self._table_in_doubt = bool(access.doubt) and len(self._locks) > 1

    async def read(self) -> ProbeResult:
        # The lock file is the same from every account, so it cannot vouch for the table.
        if self._table_in_doubt:
            table = await self._without("use_lockfile")._read()
            if not has_id_of(self.run, table.holder):
                return table
            self._table_in_doubt = False
        return await super().read()

    async def read_state(self, adjust: Callable[[Job], Job]) -> str | None:
        self._ignores_digest = True  # it may be out of date after a kill, and the state is not
        return await super().read_state(adjust)

    async def damage(self, adjust: Callable[[Job], Job]) -> Reason | None:
        """An engine warns of a wrong digest at once, and then asks again for ten seconds."""

        def with_warnings(job: Job) -> Job:
            job, timeout = adjust(job), limits.LOCKING + self.slowest
            return job._replace(env={**job.env, "TF_LOG": "warn"}, timeout=timeout, on_output=bool)

        checker = S3Client(self.run, self.access)
        checker._adjust = with_warnings
        result = await checker._in_scratch(("state", "pull"), self._target(), may_init=False)
        if result.code == 0 or not re.search("(?i)state md5 mismatch", result.output):
            return None
        return because(Why.STALE_DIGEST, self._delete_row("-md5"))

    def manual(self, holder: Holder) -> str:
        """``force-unlock`` would first create a missing workspace, and fail on this very lock."""
        if holder.operation != "init" or self.run.workspace == "default":
            return super().manual(holder)
        commands = {"dynamodb_table": self._delete_row("")}
        commands["use_lockfile"] = self._aws("s3", "rm", f"s3://{self._path()}.tflock")
        return " && ".join(commands[name] for name in self._locks)

    def _path(self) -> str:
        return f"{self.access.get('bucket')}/{self._target()[0].get('key')}"

    def _delete_row(self, suffix: str) -> str:
        table, key = self.access.get("dynamodb_table"), {"LockID": {"S": self._path() + suffix}}
        return self._aws("dynamodb", "delete-item", "--table-name", table, "--key", json.dumps(key))

    def _aws(self, service: str, *words: str) -> str:
        """With the recorded settings, which have no secret."""
        known = self.run.backend or Backend("", {})
        own = known.settings.get("endpoints")
        url = own.get(service) if isinstance(own, dict) else None
        url = url or known.get(f"{service}_endpoint".removeprefix("s3_"))
        url = url or known.get(f"AWS_ENDPOINT_URL_{service.upper()}", "AWS_ENDPOINT_URL")
        options = {"--region": known.get("region", "AWS_REGION", "AWS_DEFAULT_REGION")}
        options |= {"--profile": known.get("profile"), "--endpoint-url": str(url)}
        given = [word for option in options.items() if option[1] for word in option]
        return shlex.join(["aws", service, *words, *given])

    async def _read(self) -> ProbeResult:
        reading = await super()._read()
        # With one of two locks missing, OpenTofu does not show who holds the other.
        if reading.problem and len(self._locks) > 1 and not self._in_place:
            for name in self._locks:
                if (reading := await self._without(name)._read()) != ProbeResult():
                    break
        return reading

    def _without(self, lock: str) -> "S3Client":
        config = {name: value for name, value in self.access.config.items() if name != lock}
        return S3Client(self.run, self.access._replace(config=config))

    def _target(self) -> tuple[Access, str]:
        """An engine creates a missing workspace, but not a default state at the same key."""
        access, workspace = self.access, self.run.workspace
        if self._ignores_digest:
            access = self._without("dynamodb_table").access
        if workspace == "default":
            return access, workspace
        prefix = access.config.get("workspace_key_prefix", "env:")
        key = posixpath.normpath(f"{prefix}/{workspace}/{access.get('key')}").lstrip("/")
        return access._replace(config={**access.config, "key": key}), "default"

    async def _look_for_state(self) -> ProbeResult | None:
        return await super()._look_for_state() if self._in_place else None


class S3(Kind):
    client, needs = S3Client, " ".join(LOCKS)
    identity = "bucket key workspace_key_prefix"
    route = """region use_lockfile dynamodb_table endpoints endpoint dynamodb_endpoint iam_endpoint
        sts_endpoint sts_region use_path_style force_path_style use_fips_endpoint insecure
        use_dualstack_endpoint custom_ca_bundle profile role_arn assume_role
        assume_role_with_web_identity shared_config_files shared_credentials_files
        shared_credentials_file skip_credentials_validation skip_requesting_account_id
        skip_metadata_api_check skip_region_validation skip_s3_checksum encrypt AWS_REGION
        AWS_DEFAULT_REGION AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_S3_ENDPOINT
        AWS_ENDPOINT_URL_DYNAMODB AWS_DYNAMODB_ENDPOINT AWS_ENDPOINT_URL_STS AWS_STS_ENDPOINT
        AWS_ENDPOINT_URL_IAM AWS_IAM_ENDPOINT allowed_account_ids forbidden_account_ids
        AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"""
    server_settings = "endpoint AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_S3_ENDPOINT"
    safe_inside = {
        "assume_role": {"role_arn", "session_name"},
        "assume_role_with_web_identity": {"role_arn", "session_name", "web_identity_token_file"},
    }

    def address(self, workspace: str, directory: str) -> str:
        folder = f"{self.settings.get('workspace_key_prefix', 'env:')}/{workspace}"
        return self._url(self.get("bucket"), unless_default(workspace, folder), self.get("key"))

    def address_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """An empty prefix is not the same as none."""
        is_empty = settings.get("workspace_key_prefix") == ""
        empty = {"workspace_key_prefix": ""}
        return super().address_settings(settings) | (empty if is_empty else {})

    def hidden_parts(self, access: Access) -> dict[str, Any]:
        """The servers that the profile names."""
        profile = _section(access, "profile", _profile_name(access))
        found = profile | _section(access, "services", profile.get("services", ""))
        names = ("endpoint_url", "s3.endpoint_url", "dynamodb.endpoint_url")
        return {name: found.get(name) for name in names}

    def facts(self, access: Access, digest: Digest) -> dict[str, str]:
        """A table's name is looked up in the caller's account, unlike an ARN or a bucket's name."""
        table = str(access.get("dynamodb_table"))
        return {"account": account(access, digest)} if table and table[:4] != "arn:" else {}

    def doubt(self, theirs: Fingerprint, ours: Fingerprint) -> Reason | None:
        accounts = theirs.get("account"), ours.get("account")
        return because(Why.OTHER_ACCOUNT, *accounts) if accounts[0] != accounts[1] else None

    def covers(self, ours: Backend, theirs: Backend) -> bool:
        return all(ours.get(name) == theirs.get(name) for name in LOCKS if theirs.get(name))

    def servers(self, recorded: Backend) -> set[str]:
        block = recorded.settings.get("endpoints")
        own = str(block.get("s3") or "") if isinstance(block, dict) else ""
        return (super().servers(recorded) | {own.rstrip("/")}) - {""}


def account(access: Access, digest: Digest) -> str:
    """The account's number, or else where the credentials come from. It looks as the SDK does."""
    get, profile = access.get, _section(access, "profile", _profile_name(access))

    def of_key(key: str) -> str:
        return _account_in_key(key) or f"access key {digest(key)}"

    def of_profile() -> str:
        if role := profile.get("role_arn"):
            return _account_in_arn(role)
        if key := profile.get("aws_access_key_id"):
            return of_key(key)
        if number := profile.get("sso_account_id"):
            return f"account {number}"
        if helper := profile.get("credential_process"):
            return f"profile {_profile_name(access)} with helper {digest(helper)}"
        # Only the same machine, and the same container's credentials there, are the same role.
        uri = get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
        return f"the role of machine or container {digest(host.place().boot + uri)}"

    if role := _role(get("assume_role")) or get("role_arn"):
        return _account_in_arn(role)
    if web_identity := get("assume_role_with_web_identity"):
        return _account_in_arn(_role(web_identity) or get("AWS_ROLE_ARN"))
    if key := get("access_key"):
        return of_key(str(key))
    if key := get("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY"):
        # Old engines prefer the variables to the block's profile, and new ones do not.
        sources = {of_key(key), of_profile()} if get("profile") else {of_key(key)}
        return " or ".join(sorted(sources))
    if get("AWS_WEB_IDENTITY_TOKEN_FILE") and not get("profile"):
        return _account_in_arn(get("AWS_ROLE_ARN"))
    return of_profile()


def _role(block: Any) -> Any:
    last = block[-1] if block and isinstance(block, list) else block  # roles can be chained
    return last.get("role_arn") if isinstance(last, dict) else None


def _account_in_arn(arn: Any) -> str:
    match = re.match(r"arn:[\w-]+:iam::(\d+):", str(arn))
    return f"account {match[1]}" if match else f"role {arn}"


def _account_in_key(key: str) -> str | None:
    """AWS's key IDs since 2019 begin with a set bit and 40 bits of the account's number."""
    if not re.fullmatch(r"A[KS]IA[Q-Z2-7][A-Z2-7]{15}", key):
        return None
    return f"account {(int.from_bytes(base64.b32decode(key[4:])) >> 39) % 2**40:012}"


def _profile_name(access: Access) -> str:
    return str(access.get("profile", "AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default")


def _section(access: Access, kind: str, name: str) -> dict[str, str]:
    """From the shared files. A later one overrides, and credentials override configuration."""
    get, found = access.get, dict[str, str]()
    config = get("shared_config_files", "AWS_SHARED_CONFIG_FILE", "AWS_CONFIG_FILE")
    keys = get("shared_credentials_files", "shared_credentials_file", "AWS_SHARED_CREDENTIALS_FILE")
    titles = [f"{kind} {name}", *(["default"] if name == "default" else [])]
    places = (config or "~/.aws/config", titles), (keys or "~/.aws/credentials", [name])
    for paths, wanted in places:
        for path in paths if isinstance(paths, list) else [paths]:
            found |= _settings_in(text_of(expand(str(path), access.environ)), wanted)
    return found


def _settings_in(text: str, titles: list[str]) -> dict[str, str]:
    found, inside, parent = {}, False, ""
    for line in text.splitlines():
        line = re.sub(r"(^|\s)[#;].*", "", line)
        if title := re.match(r"\s*\[(.*?)\]", line):
            inside, parent = " ".join(title[1].replace('"', "").split()) in titles, ""
        elif inside and (setting := re.match(r"(\s*)(\w+)\s*[=:](.*)", line)):
            name, value = setting[2].lower(), setting[3].strip().strip("\"'")
            if setting[1] and parent:
                found[f"{parent}.{name}"] = value
            else:
                found[name], parent = value, "" if value else name
    return found

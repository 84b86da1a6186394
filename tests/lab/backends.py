"""One state on a backend: how an engine is pointed at it, and how to look at it directly."""

import base64
import gzip
import json
import urllib.error
import urllib.request
import uuid

from lab.servers import AZURE_KEY, KEY, SECRET, TOKEN, fetch

# What the fixture ``make_backend`` can make. A named lock says who holds it.
HTTP = ["http-strict", "http-lenient", "http-gitlab"]
NAMED = ["s3", "dynamodb", "s3+dynamodb", "kubernetes", "consul", "gcs", "azurerm", *HTTP]
NAMELESS = ["remote", "cloud"]
KINDS = ["local", "pg", *NAMED, *NAMELESS]


def _only(server):
    """Trust a stand-in; and send it whatever a client might address to its real cloud."""
    return {"SSL_CERT_FILE": str(server.certificate), "HTTPS_PROXY": server.url}


class Backend:
    """``lock()`` is the holder's ID or None; ``state()`` is the state file's bytes or None."""

    type = "local"
    workspace = "default"

    def __init__(self, server=None):
        self.server = server
        self.name = "s" + uuid.uuid4().hex[:12]

    def config(self, engine):
        return {}

    def env(self):
        return {}

    def block(self, config):
        return {"backend": {self.type: config}}


class S3(Backend):
    """With a lock file, a DynamoDB table (``moto``), or both. Each ``via`` is a proxy's URL."""

    type = "s3"

    def __init__(self, minio, moto=None, lockfile=True, via=None, moto_via=None):
        super().__init__(minio)
        self.moto, self.lockfile, self.url = moto, lockfile, via or minio.url
        self.moto_url = moto_via or self.url

    def config(self, engine):
        config = {"bucket": "state", "key": self.name, "region": "us-east-1"}
        config |= {"skip_credentials_validation": True, "skip_metadata_api_check": True}
        urls = {"s3": self.url, "dynamodb": self.moto_url}
        urls |= {"sts": self.url, "iam": self.url}
        if engine == "terraform-1.5":
            config |= {f"{name}_endpoint".removeprefix("s3_"): url for name, url in urls.items()}
            config["force_path_style"] = True
        else:
            config |= {"endpoints": urls, "use_path_style": True, "use_lockfile": self.lockfile}
            config |= {"skip_requesting_account_id": True, "skip_s3_checksum": True}
        return config | ({"dynamodb_table": "locks"} if self.moto else {})

    def env(self):
        return {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    @property
    def key(self):
        return self.name if self.workspace == "default" else f"env:/{self.workspace}/{self.name}"

    def holder(self):
        info = self._get(self.key + ".tflock")
        if not info and self.moto:
            key = {"LockID": {"S": f"state/{self.key}"}}
            item = self.moto.dynamodb.get_item(TableName="locks", Key=key).get("Item")
            info = item and item["Info"]["S"]
        return json.loads(info) if info else None

    def lock(self):
        return (self.holder() or {}).get("ID")

    def state(self):
        return self._get(self.key)

    def _get(self, key):
        s3 = self.server.s3
        try:
            return s3.get_object(Bucket="state", Key=key)["Body"].read()
        except s3.exceptions.NoSuchKey:
            return None


class Http(Backend):
    type = "http"

    def config(self, engine):
        url = f"{self.server.url}/{self.name}"
        config = {"address": url, "lock_address": f"{url}/lock", "unlock_address": f"{url}/lock"}
        if self.server.manner == "gitlab":
            config |= {"lock_method": "POST", "unlock_method": "DELETE"}
            config["client_ca_certificate_pem"] = self.server.certificate.read_text()
        return config

    def env(self):
        return {"TF_HTTP_USERNAME": KEY, "TF_HTTP_PASSWORD": SECRET}

    def lock(self):
        return self.server.locks.get(f"/{self.name}", {}).get("ID")

    def state(self):
        return self.server.states.get(f"/{self.name}")


class Consul(Backend):
    type = "consul"

    def config(self, engine):
        return {"address": self.server.url.removeprefix("http://"), "path": self.name}

    def lock(self):
        return json.loads(self._get("/.lock") or "[{}]")[0].get("Session")

    def state(self):
        return self._get("?raw")

    def _get(self, suffix):
        path = self.name + ("" if self.workspace == "default" else f"-env:{self.workspace}")
        return fetch(f"{self.server.url}/v1/kv/{path}{suffix}")


class Kubernetes(Backend):
    type = "kubernetes"

    def config(self, engine):
        config = {"secret_suffix": self.name + "x", "insecure": True}
        return config | {"config_path": str(self.server.config)}

    def lock(self):
        lease = self._get("apis/coordination.k8s.io/v1", "leases/lock-")
        return lease.get("spec", {}).get("holderIdentity")

    def state(self):
        data = self._get("api/v1", "secrets/").get("data")
        return data and gzip.decompress(base64.b64decode(data["tfstate"]))

    def _get(self, api, kind):
        name = f"tfstate-{self.workspace}-{self.name}x"
        return json.loads(fetch(f"{self.server.url}/{api}/namespaces/default/{kind}{name}") or "{}")


class Postgres(Backend):
    type = "pg"

    def config(self, engine):
        return {
            "conn_str": f"{self.server.url}&application_name={self.name}",
            "schema_name": self.name,
        }

    def lock(self):
        sql = "select pid from pg_locks join pg_stat_activity using (pid)"
        where = f"where locktype = 'advisory' and application_name = '{self.name}'"
        return self.server.query(f"{sql} {where}") or None

    def state(self):
        return self.server.query(f"select data from {self.name}.states")


class Gcs(Backend):
    type = "gcs"

    def config(self, engine):
        config = {"bucket": "state", "prefix": self.name}
        return config | {"storage_custom_endpoint": f"{self.server.url}/storage/v1/"}

    def env(self):
        return {"GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN} | _only(self.server)

    def lock(self):
        generation, _ = self.server.objects.get(
            f"{self.name}/{self.workspace}.tflock", (None, None)
        )
        return generation and str(generation)

    def state(self):
        return self.server.objects.get(f"{self.name}/{self.workspace}.tfstate", (None, None))[1]


class Azure(Backend):
    type = "azurerm"

    def config(self, engine):
        config = {"storage_account_name": "lab", "container_name": "state", "key": self.name}
        return config | {"metadata_host": self.server.host, "use_cli": False}

    def env(self):
        return {"ARM_ACCESS_KEY": AZURE_KEY} | _only(self.server)

    def lock(self):
        """The lease's ID is known only from its description."""
        headers, _ = self._get()
        if headers.get("x-ms-lease-status") != "locked":
            return None
        info = headers.get("x-ms-meta-terraformlockid")
        return json.loads(base64.b64decode(info))["ID"] if info else "undescribed"

    def state(self):
        return self._get()[1]

    def _get(self):
        blob = self.name + ("" if self.workspace == "default" else f"env:{self.workspace}")
        try:
            with urllib.request.urlopen(f"http://{self.server.upstream}/lab/state/{blob}") as reply:
                return reply.headers, reply.read()
        except urllib.error.HTTPError as error:
            assert error.code == 404
            return {}, None


class Remote(Backend):
    type = "remote"

    def config(self, engine):
        config = {"hostname": self.server.host, "organization": "org", "token": TOKEN}
        return config | {"workspaces": {"name": self.name}}

    def env(self):
        return _only(self.server)

    def lock(self):
        return f"org/{self.name}" if self.name in self.server.locked else None

    def state(self):
        return self.server.states.get(self.name)


class Cloud(Remote):
    type = "cloud"

    def block(self, config):
        return {"cloud": config}

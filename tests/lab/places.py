"""Places that look alike: states behind one path, AWS accounts, clusters, tagged workspaces."""

from urllib.parse import parse_qsl, urlsplit

import yaml

from lab import backends, servers, standins


class SharedPath(standins.HttpState):
    """One path for all states: ``name`` in the query, or a header, says which is meant."""

    def __init__(self):
        super().__init__("strict")

    def answer(self, request):
        query = dict(parse_qsl(urlsplit(request.target).query))
        name = query.get("name") or request.headers.get("X-State")
        return super().answer(request._replace(target=f"/{name}{request.path.rstrip('/')}"))


class ByQuery(backends.Http):
    token = servers.TOKEN

    def config(self, engine):
        return self.addresses(f"?name={self.name}&token={self.token}")

    def addresses(self, query):
        lock = f"{self.server.url}/lock{query}"
        return {
            "address": f"{self.server.url}/{query}",
            "lock_address": lock,
            "unlock_address": lock,
        }


class ByHeader(ByQuery):
    def config(self, engine):
        return self.addresses("") | {"headers": {"X-State": self.name, "X-Token": self.token}}


class Account:
    """One of moto's AWS accounts, with a lock table of the usual name."""

    def __init__(self, moto, number):
        self.moto, self.number = moto, number
        self.role = f"arn:aws:iam::{number}:role/deploy"
        keys = self.keys()
        self.dynamodb = servers.boto3.client(
            *("dynamodb", "us-east-1"),
            endpoint_url=moto.url,
            **{name.lower(): value for name, value in keys.items()},
        )
        self.dynamodb.create_table(
            TableName="locks",
            KeySchema=[{"AttributeName": "LockID", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "LockID", "AttributeType": "S"}],
            BillingMode="PAY_PER_REQUEST",
        )

    def keys(self):
        """New temporary ones each time."""
        sts = servers.aws("sts", self.moto.url)
        given = sts.assume_role(RoleArn=self.role, RoleSessionName="lab")["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": given["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": given["SecretAccessKey"],
            "AWS_SESSION_TOKEN": given["SessionToken"],
        }

    def profile(self, name):
        return f"[{name}]\n" + "".join(f"{k.lower()} = {v}\n" for k, v in self.keys().items())


class Accounts(servers.Moto):
    """``prod`` and ``dev``, which can both read the one bucket."""

    def start(self):
        super().start()
        self.prod, self.dev = Account(self, "111111111111"), Account(self, "222222222222")
        self.s3 = servers.aws("s3", self.url)
        self.s3.create_bucket(Bucket="state")


class InProd(backends.S3):
    def __init__(self, accounts, via):
        super().__init__(accounts, accounts.prod, lockfile=False, via=via)

    def env(self):
        return {"AWS_PROFILE": "prod"}


class CredentialAgent(standins.Web):
    """Hands out the keys of the account that the path names, as a container's agent does."""

    def __init__(self, accounts):
        self.accounts = accounts

    def answer(self, request):
        keys = getattr(self.accounts, request.path.strip("/")).keys()
        return 200, {
            "AccessKeyId": keys["AWS_ACCESS_KEY_ID"],
            "SecretAccessKey": keys["AWS_SECRET_ACCESS_KEY"],
            "Token": keys["AWS_SESSION_TOKEN"],
            "Expiration": "2099-01-01T00:00:00Z",
        }


class OtherCluster(standins.Web):
    """It must never be asked anything."""

    secure = True

    def answer(self, request):
        return 403, {}


def kubeconfig(current, **urls):
    """As kubectl writes it, with a context for each server."""
    config = {"apiVersion": "v1", "kind": "Config", "current-context": current, "preferences": {}}
    config["clusters"] = [
        {"name": name, "cluster": {"server": url, "insecure-skip-tls-verify": True}}
        for name, url in urls.items()
    ]
    config["contexts"] = [
        {"name": name, "context": {"cluster": name, "user": "lab"}} for name in urls
    ]
    return yaml.safe_dump(config | {"users": [{"name": "lab", "user": {"token": servers.TOKEN}}]})


class TaggedCloud(standins.Cloud):
    """Lists the workspace that bears a tag's name."""

    def _answer(self, request):
        if name := dict(parse_qsl(urlsplit(request.target).query)).get("search[tags]"):
            page = {"pagination": {"current-page": 1, "total-pages": 1}}
            return 200, {"data": [self._workspace(name)["data"]], "meta": page}
        if request.path.endswith("tag-bindings"):
            return 200, {"data": []}
        return super()._answer(request)

    def _workspace(self, name):
        workspace = super()._workspace(name)
        workspace["data"]["attributes"]["tag-names"] = [name]
        return workspace


class ByTags(backends.Cloud):
    def config(self, engine):
        self.server.workspaces.add(self.name)
        return super().config(engine) | {"workspaces": {"tags": [self.name]}}

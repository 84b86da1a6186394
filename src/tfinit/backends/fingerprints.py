"""What tells a run's place from another with the same recorded settings.

A mark is a fact that is no secret, or a salted digest. These marks exist:

    address   what the settings leave out: a URL's query, headers, a login, a profile's servers
    cluster   a Kubernetes cluster's server and authority; ``context`` is where to look for it
    account   the AWS account, in which a DynamoDB table's name is looked up
    machine   whose local Consul agent it was; the same ``boot`` shows that as well
    database  a PostgreSQL server and database
    login     ``pod`` if the state is reached with the pod's own token, and so only while that lasts
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from tfinit.backends import base as backends
from tfinit.backends.base import Access
from tfinit.system import host

_SALT = os.urandom(16).hex()  # one for all of our runs, so that their marks compare


def of(access: Access, salt: str | None = None) -> dict[str, str]:
    """Reads small local files, and nothing else."""
    marks = {"salt": salt or _SALT}
    hidden = backends.hidden_parts(access.type, access.settings)

    def digest(value: Any) -> str:
        import hashlib  # it loads OpenSSL, which most runs do not need

        text = json.dumps([marks["salt"], value], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    if access.type == "s3":
        from tfinit.backends import s3 as aws

        hidden |= aws.endpoints(access)
        # A bucket's name is the same for every account, and so is a table's ARN.
        if (table := access.get("dynamodb_table")) and not str(table).startswith("arn:"):
            marks["account"] = aws.account(access, digest)
    elif access.type == "kubernetes":
        from tfinit.backends import kubernetes as kubeconfig

        context, identity = kubeconfig.cluster(access)
        marks |= {"context": context, "cluster": digest(identity)}
        marks |= {"login": "pod"} if kubeconfig.uses_pods_token(access) else {}
    elif access.type == "pg":
        marks["database"] = _database(access)
    elif access.type == "consul" and _is_local(access.get("address", "CONSUL_HTTP_ADDR")):
        place = host.place()
        marks |= {"boot": digest(place.boot), "machine": digest(place.machine or place.boot)}
    return marks | ({"address": digest(hidden)} if hidden else {})


def doubt(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    """Empty for the same place. None where even a probe could disturb somebody else's state."""
    differing = {name for name in {*theirs, *ours} if theirs.get(name) != ours.get(name)}
    if differing & {"address", "cluster"} or "database" in differing & theirs.keys():
        return None
    if not theirs:
        return "its record does not say enough to show that this is the same state"
    if "account" in differing:
        return (
            "these credentials may be for another AWS account: "
            f"the run used {theirs.get('account')}, and this is {ours.get('account')}"
        )
    if differing >= {"boot", "machine"}:
        return "the run used another machine's Consul agent, which may be in another cluster"
    return ""


def _database(access: Access) -> str:
    text = str(access.get("conn_str", "PG_CONN_STR"))
    # Whatever is unusual is left out, since it could be a part of the password.
    if url := re.fullmatch(r"\w+://(?:[^/?]*@)?([\w.:,\[\]-]*)/?([\w.-]*)(?:\?[^@]*)?", text):
        server, name = url.groups()
    else:
        words = dict(re.findall(r"(?:^| )(host|dbname)=([\w./-]+)", "" if "'" in text else text))
        server, name = words.get("host", ""), words.get("dbname", "")
    return f"{server or access.get('PGHOST')}/{name or access.get('PGDATABASE')}"


def _is_local(address: Any) -> bool:
    """No address at all means this machine too."""
    local = r"unix:.*|(\w+://)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])?(:\d+)?/?"
    return bool(re.fullmatch(local, str(address)))

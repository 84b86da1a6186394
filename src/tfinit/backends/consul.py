"""consul, whose lock is a key that a session holds. tfinit speaks to it directly.

The engines' ``force-unlock`` deletes the lock whoever holds it, and fails outside the default
workspace. A lock's ID is its holder's session, and destroying that can touch nobody else.
"""

import base64
import json
import re
import shlex
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from tfinit.backends import lock_info
from tfinit.backends.access import Access
from tfinit.backends.base import Digest, Fingerprint, Kind, unless_default
from tfinit.backends.client import DirectClient
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.reasons import Reason, Why
from tfinit.system import certificates, host
from tfinit.system.files import read_small
from tfinit.system.jobs import Wanted, always

if TYPE_CHECKING:
    from tfinit.system.http import Reply

_THIS_MACHINE = r"unix:.*|(\w+://)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])?(:\d+)?/?"
_TRUE = ("1", "t", "T", "true", "True", "TRUE")


class ConsulClient(DirectClient):
    takes_lock, locks_to_pull = False, True

    @staticmethod
    def urls(access: Access) -> list[str]:
        return [_server(access)[0]]

    async def read(self) -> ProbeResult:
        return await self._ask(self._probe)

    async def peek(self, wanted: Wanted = always) -> ProbeResult:
        return await self.read()

    async def release(self, holder: Holder) -> None:
        await self._ask(lambda: self._send("PUT", f"session/destroy/{holder.id}").status)

    def manual(self, holder: Holder) -> str:
        server, socket = _server(self.access)
        request = ["--unix-socket", socket] if socket else []
        request.append(f"{re.sub('://[^/]*@', '://', server)}/v1/session/destroy/{holder.id}")
        token = '-H "X-Consul-Token: $CONSUL_HTTP_TOKEN"'
        return f"{self._curl(server)} -f -X PUT {token} {shlex.join(request)}"

    def _target(self) -> tuple[Access, str]:
        """As the default workspace of its own path, the state is read without the lock."""
        path = _path(self.access.get("path"), self.run.workspace)
        return self.access._replace(config={**self.access.config, "path": path}), "default"

    async def _look_for_state(self) -> ProbeResult | None:
        """Its own path has no list of workspaces, and a reading there creates nothing."""
        return await super()._look_for_state() if self._in_place else None

    def _probe(self) -> ProbeResult:
        path = _path(self.access.get("path"), self.run.workspace).strip("/")
        # A list has the description too, but silently omits what the token may not read.
        for query in ({"recurse": ""}, {}):
            reply = self._send("GET", f"kv/{quote(path)}/.lock", **query)
            if reply.status not in (200, 404):
                return ProbeResult(problem=reply.problem)
            listed = json.loads(reply.body) if reply.status == 200 else []
            entries = {one["Key"]: one for one in listed}
            if session := entries.get(f"{path}/.lock", {}).get("Session", ""):
                info = base64.b64decode(entries.get(f"{path}/.lockinfo", {}).get("Value") or "")
                found = lock_info.from_json(info.decode(errors="replace"))
                # The description is written after the lock is taken, and may be the last holder's.
                return ProbeResult(found if found and found.id == session else Holder(session))
        return ProbeResult()

    def _send(self, method: str, path: str, **query: str) -> "Reply":
        from tfinit.system import http

        get = self.access.get

        def text_of(*names: str) -> str:
            return read_small(get(*names)).decode() if get(*names) else ""

        scope = {"dc": "datacenter", "ns": "CONSUL_NAMESPACE", "partition": "CONSUL_PARTITION"}
        query |= {key: get(name) for key, name in scope.items() if get(name)}
        login = get("http_auth", "CONSUL_HTTP_AUTH")
        headers = http.basic(login) if login else {}
        token = get("access_token")
        if token in ("", get("CONSUL_HTTP_TOKEN")):
            token = text_of("CONSUL_HTTP_TOKEN_FILE").strip() or get("CONSUL_HTTP_TOKEN")
        if token:
            headers["X-Consul-Token"] = token
        server, socket = _server(self.access)
        route = http.Route(
            get("CONSUL_HTTP_SSL_VERIFY") not in ("", *_TRUE),
            text_of("ca_file", "CONSUL_CACERT") or certificates.in_folder(get("CONSUL_CAPATH")),
            text_of("cert_file", "CONSUL_CLIENT_CERT"),
            text_of("key_file", "CONSUL_CLIENT_KEY"),
            re.sub(r":\d+$", "", get("CONSUL_TLS_SERVER_NAME")),
            socket,
        )
        url = f"{server}/v1/{path}?{urlencode({**query, 'consistent': ''})}"
        return http.request(method, url, headers, route)


class Consul(Kind):
    client, identity, server_settings = ConsulClient, "path", "address CONSUL_HTTP_ADDR"
    relocks = lapses = True
    route = """address scheme datacenter lock ca_file cert_file key_file CONSUL_HTTP_ADDR
        CONSUL_HTTP_SSL CONSUL_NAMESPACE CONSUL_PARTITION CONSUL_CACERT CONSUL_CAPATH
        CONSUL_CLIENT_CERT CONSUL_CLIENT_KEY CONSUL_TLS_SERVER_NAME CONSUL_HTTP_SSL_VERIFY"""

    @property
    def keeps_locks(self) -> bool:
        return self.settings.get("lock") is not False

    def address(self, workspace: str, directory: str) -> str:
        return self._url(self.get("datacenter"), _path(self.get("path"), workspace))

    def facts(self, access: Access, digest: Digest) -> dict[str, str]:
        """Each machine has its own agent on loopback, and they may be in different clusters."""
        if not re.fullmatch(_THIS_MACHINE, str(access.get("address", "CONSUL_HTTP_ADDR"))):
            return {}
        place = host.place()
        return {"boot": digest(place.boot), "machine": digest(place.machine or place.boot)}

    def doubt(self, theirs: Fingerprint, ours: Fingerprint) -> Reason | None:
        differs = all(theirs.get(name) != ours.get(name) for name in ("boot", "machine"))
        return Why.OTHER_AGENT if differs else None


def _path(path: str, workspace: str) -> str:
    return path + unless_default(workspace, f"-env:{workspace}")


def _server(access: Access) -> tuple[str, str]:
    """Its URL, and the path of its socket if it has one."""
    address = str(access.get("address", "CONSUL_HTTP_ADDR") or "127.0.0.1:8500")
    if address.startswith("unix://"):
        return "http://localhost", address.removeprefix("unix://")
    # An `http://` in the address does not undo a setting that asks for TLS.
    scheme = access.get("scheme") or ("https" if access.get("CONSUL_HTTP_SSL") in _TRUE else "http")
    address = address.removeprefix("http://").rstrip("/")
    return address if "://" in address else f"{scheme}://{address}", ""

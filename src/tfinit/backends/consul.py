"""The consul backend, spoken to directly.

The engines' ``force-unlock`` deletes the lock whoever holds it, and fails outside the default
workspace. A lock's ID is its holder's session, and destroying that can touch nobody else.
"""

import base64
import json
import os
import re
import shlex
from urllib.parse import quote, urlencode

from tfinit.backends.client import Client, problem_in
from tfinit.core import holder
from tfinit.core.holder import Holder, ProbeResult
from tfinit.system import http as web
from tfinit.system.files import read_small


class ConsulClient(Client):
    async def read(self) -> ProbeResult:
        result = await self.perform(self._probe, self.access.environ)
        status, _, rest = result.output.partition(" ")
        if status != "200":
            return problem_in(result)
        session, _, info = rest.partition(" ")
        if not session:
            return ProbeResult()
        found = holder.from_json(info)
        # The description is written after the lock is taken, and may be the last holder's.
        return ProbeResult(found if found and found.id == session else Holder(session))

    async def release(self, lock_id: str) -> None:
        path = f"session/destroy/{lock_id}"
        await self.perform(lambda: str(self._send("PUT", path)), self.access.environ)

    def manual(self, lock_id: str) -> str:
        server, socket = self._server()
        request = ["--unix-socket", socket] if socket else []
        request.append(f"{re.sub('://[^/]*@', '://', server)}/v1/session/destroy/{lock_id}")
        return f'curl -f -X PUT -H "X-Consul-Token: $CONSUL_HTTP_TOKEN" {shlex.join(request)}'

    def _probe(self) -> str:
        path, workspace = self.access.get("path"), self.run.workspace
        path = (path if workspace == "default" else f"{path}-env:{workspace}").strip("/")
        # A list has the description too, but silently omits what the token may not read.
        for query in ({"recurse": ""}, {}):
            status, body = self._send("GET", f"kv/{quote(path)}/.lock", **query)
            if status not in (200, 404):
                return f"{status} {body}"
            entries = {entry["Key"]: entry for entry in json.loads(body if status == 200 else "[]")}
            if session := entries.get(f"{path}/.lock", {}).get("Session", ""):
                break
        info = base64.b64decode(entries.get(f"{path}/.lockinfo", {}).get("Value") or "")
        return f"200 {session} {info.decode(errors='replace')}"

    def _server(self) -> tuple[str, str]:
        """Its URL, and the path of its socket if it has one."""
        get = self.access.get
        address: str = get("address", "CONSUL_HTTP_ADDR") or "127.0.0.1:8500"
        if address.startswith("unix://"):
            return "http://localhost", address.removeprefix("unix://")
        secure = get("CONSUL_HTTP_SSL").lower() in ("1", "t", "true")
        scheme = get("scheme") or ("https" if secure else "http")
        return address if "://" in address else f"{scheme}://{address}", ""

    def _send(self, method: str, path: str, **query: str) -> tuple[int, str]:
        get = self.access.get

        def text_of(*names: str) -> str:
            return read_small(get(*names)).decode() if get(*names) else ""

        scope = {"dc": "datacenter", "ns": "CONSUL_NAMESPACE", "partition": "CONSUL_PARTITION"}
        query |= {key: get(name) for key, name in scope.items() if get(name)}
        login = get("http_auth", "CONSUL_HTTP_AUTH")
        headers = web.basic(login) if login else {}
        token = get("access_token", "CONSUL_HTTP_TOKEN") or text_of("CONSUL_HTTP_TOKEN_FILE")
        if token:
            headers["X-Consul-Token"] = token.strip()
        trust = web.Trust(
            get("CONSUL_HTTP_SSL_VERIFY").lower() in ("0", "f", "false"),
            text_of("ca_file", "CONSUL_CACERT") or _certificates_in(get("CONSUL_CAPATH")),
            text_of("cert_file", "CONSUL_CLIENT_CERT"),
            text_of("key_file", "CONSUL_CLIENT_KEY"),
            re.sub(r":\d+$", "", get("CONSUL_TLS_SERVER_NAME")),
        )
        server, socket = self._server()
        url = f"{server}/v1/{path}?{urlencode({**query, 'consistent': ''})}"
        return web.request(method, url, headers, trust, socket=socket)


def _certificates_in(folder: str) -> str:
    """The engines read every file there, whereas OpenSSL would want them named by hash."""
    paths = [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names]
    files = filter(os.path.isfile, paths)
    return "\n".join(read_small(path).decode("ascii", "ignore") for path in files)

"""http, which GitLab serves too. tfinit speaks to it directly.

Terraform's ``force-unlock`` sends no ID there, so a strict server refuses it and a lenient one
unlocks anybody. Before 1.15 it does not show the holder either.
"""

import base64
import hashlib
import json
import os
import re
import shlex
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from tfinit.backends import lock_info
from tfinit.backends.access import Access
from tfinit.backends.base import Kind
from tfinit.backends.client import DirectClient
from tfinit.core import limits, ownership
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.reasons import Why
from tfinit.system.jobs import Wanted, always

if TYPE_CHECKING:
    from tfinit.system.http import Reply

HELD = (409, 423)
ATTEMPTS = 5  # for as long as the probe may hold the lock


class HttpClient(DirectClient):
    peek_takes_lock = True
    to_take_lock = limits.PROBE / 2  # no engine has to start

    @staticmethod
    def urls(access: Access) -> list[str]:
        names = "address", "lock_address", "unlock_address"
        return [str(access.get(name, f"TF_HTTP_{name.upper()}")) for name in names]

    async def read(self) -> ProbeResult:
        return await self.peek()

    async def peek(self, wanted: Wanted = always) -> ProbeResult:
        if not self._setting("unlock_address"):
            return ProbeResult(problem=Why.NO_UNLOCK_ADDRESS)
        return await self._ask(partial(self._probe, self.prober), True, wanted)

    async def release(self, holder: Holder) -> None:
        prober = self.prober
        await self._ask(lambda: self._send("unlock", holder, prober).status)

    @property
    def prober(self) -> Holder:
        return Holder(ownership.probe_id_for(self.run))

    def manual(self, holder: Holder) -> str:
        settings = self.run.backend.settings if self.run.backend else {}
        url = settings.get("unlock_address") or settings.get("TF_HTTP_UNLOCK_ADDRESS") or ""
        request = ["-X", self._setting("unlock_method") or "UNLOCK", url]
        request += ["-H", "Content-Type: application/json", "-d", json.dumps({"ID": holder.id})]
        for name in self.access.get("headers") or ():
            request += ["-H", f"{name}: VALUE"]
        login = '-u "$TF_HTTP_USERNAME:$TF_HTTP_PASSWORD"'
        return f"{self._curl(url)} -fL {login} {shlex.join(request)}"

    def _probe(self, prober: Holder) -> ProbeResult:
        """Each attempt starts with a lock request.

        An unlock that seemed to fail may have worked, and on a lenient server a second one would
        free the next holder.
        """
        stray = False
        for attempt in range(ATTEMPTS):
            time.sleep(limits.MOMENT / 2 * attempt**2)
            reply = self._send("lock", prober, prober)
            body = reply.body.decode(errors="replace")
            found = lock_info.from_json(body) if reply.status in HELD else None
            if reply.status == 200 or (found and found.id == prober.id):
                reply = self._send("unlock", prober, prober)
                if not (stray := reply.status != 200):
                    return ProbeResult()
            elif found:
                # A server that kept nothing but the ID fills the rest in from our own request.
                return ProbeResult(found._replace(stamped_by_server=prober.id in body))
            elif reply.status >= 500 or reply.status == 303 or reply.was_lost:
                stray = True
            if not stray:
                break
        why = Why.HOLDER_UNNAMED if reply.status in HELD else reply.problem
        return ProbeResult(None, why, stray)

    def _send(self, verb: str, holder: Holder, prober: Holder) -> "Reply":
        from tfinit.system import http

        info = {"ID": holder.id, "Operation": "tfinit-probe", "Info": prober.id, "Path": ""}
        info |= {"Who": f"tfinit@{os.uname().nodename}", "Version": self.run.version}
        info["Created"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        body = json.dumps(info).encode()
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        headers = {"Content-Type": "application/json", "Content-MD5": digest}
        headers |= self.access.get("headers") or {}
        if user := self._setting("username"):
            headers |= http.basic(f"{user}:{self._setting('password')}")
        route = http.Route(
            bool(self.access.get("skip_cert_verification")),
            self._setting("client_ca_certificate_pem"),
            self._setting("client_certificate_pem"),
            self._setting("client_private_key_pem"),
        )
        method = self._setting(f"{verb}_method") or verb.upper()
        return http.request(method, self._setting(f"{verb}_address"), headers, route, body)

    def _setting(self, name: str) -> str:
        return str(self.access.get(name, f"TF_HTTP_{name.upper()}"))


class Http(Kind):
    client, has_default_workspace, server_settings = HttpClient, False, "address TF_HTTP_ADDRESS"
    identity = needs = "lock_address TF_HTTP_LOCK_ADDRESS"
    route = """address unlock_address lock_method unlock_method skip_cert_verification
        client_ca_certificate_pem TF_HTTP_ADDRESS TF_HTTP_UNLOCK_ADDRESS TF_HTTP_LOCK_METHOD
        TF_HTTP_UNLOCK_METHOD TF_HTTP_CLIENT_CA_CERTIFICATE_PEM"""

    def address(self, workspace: str, directory: str) -> str:
        return self.get("address", "TF_HTTP_ADDRESS") or "http://"

    def hidden_parts(self, access: Access) -> dict[str, Any]:
        given = access.get("headers")
        headers = {k.lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
        headers.pop("authorization", None)  # it may change, as a password may
        url = str(access.get("lock_address", "TF_HTTP_LOCK_ADDRESS"))
        login = re.search(r"://([^/?:]*)[^/?]*@", url)
        user = access.get("username", "TF_HTTP_USERNAME") or (login and login[1])
        # Some servers keep a state for each user. GitLab does not, and its users vary by job.
        return {"headers": headers, "username": None if "/api/v4/projects/" in url else user}

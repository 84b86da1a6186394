"""The http backend, spoken to directly.

Terraform's ``force-unlock`` sends no ID there, so a strict server refuses it and a lenient one
unlocks anybody; and before 1.15 it does not show the holder.
"""

import base64
import hashlib
import json
import os
import shlex
import time
from collections.abc import Callable

from tfinit.backends.client import Client, probe_id_for, problem_in
from tfinit.core import holder
from tfinit.core.holder import ProbeResult
from tfinit.system import http as web
from tfinit.system.jobs import Result

PROBE = "tfinit-probe"
HELD = (409, 423)
PAUSES = (0, 0.05, 0.15, 0.4, 0.9)  # before each attempt, while the probe may hold the lock


class HttpClient(Client):
    takes_lock = peek_takes_lock = True
    to_take_lock = 0.5  # no engine has to start

    async def read(self) -> ProbeResult:
        return await self.peek()

    async def peek(self, wanted: Callable[[], bool] = lambda: True) -> ProbeResult:
        if not self._setting("unlock_address"):
            return ProbeResult(problem="there is no unlock_address, so a probe could not unlock")
        result = await self.perform(self._probe, self.access.environ, "/", True, wanted)
        verdict, _, answer = result.output.partition(" ")
        reading = self._understand(result._replace(output=answer))
        return reading._replace(stray=self._started and verdict != "clean")

    def _understand(self, result: Result) -> ProbeResult:
        status, _, body = result.output.partition(" ")
        if status == "200":
            return ProbeResult()
        if status not in map(str, HELD):
            return problem_in(result)
        if not (found := holder.from_json(body)):
            return ProbeResult(problem="it is held, but the server does not say by whom")
        # A server that kept nothing but the ID fills the rest in from our own request.
        return ProbeResult(found._replace(stamped_by_server=probe_id_for(self.run) in body))

    async def release(self, lock_id: str) -> None:
        await self.perform(lambda: str(self._send("unlock", lock_id)), self.access.environ)

    def manual(self, lock_id: str) -> str:
        settings = self.run.backend.settings if self.run.backend else {}
        url = settings.get("unlock_address") or settings.get("TF_HTTP_UNLOCK_ADDRESS") or ""
        request = ["-X", self._setting("unlock_method") or "UNLOCK", url]
        request += ["-H", "Content-Type: application/json", "-d", json.dumps({"ID": lock_id})]
        for name in self.access.get("headers") or ():
            request += ["-H", f"{name}: VALUE"]
        return f'curl -fL -u "$TF_HTTP_USERNAME:$TF_HTTP_PASSWORD" {shlex.join(request)}'

    def _probe(self) -> str:
        """Whether it left a lock, and the last answer.

        Each attempt starts with a lock request. An unlock that seemed to fail may have worked, and
        on a lenient server a second one would free the next holder.
        """
        stray, probe_id = False, probe_id_for(self.run)
        for pause in PAUSES:
            time.sleep(pause)
            status, body = self._send("lock", probe_id)
            found = holder.from_json(body) if status in HELD else None
            if status == 200 or (found and found.id == probe_id):
                status, _ = self._send("unlock", probe_id)
                stray, body = status != 200, ""
            elif found:
                stray = False
            elif status in (web.NO_ANSWER, 303) or status >= 500:
                stray = True
            if not stray:
                break
        return f"{'stray' if stray else 'clean'} {status} {body}"

    def _send(self, verb: str, lock_id: str) -> tuple[int, str]:
        info = {"ID": lock_id, "Operation": PROBE, "Info": probe_id_for(self.run), "Path": ""}
        info |= {"Who": f"tfinit@{os.uname().nodename}", "Version": self.run.version}
        info["Created"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        body = json.dumps(info).encode()
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        headers = {"Content-Type": "application/json", "Content-MD5": digest}
        headers |= self.access.get("headers") or {}
        if user := self._setting("username"):
            headers |= web.basic(f"{user}:{self._setting('password')}")
        trust = web.Trust(
            bool(self.access.get("skip_cert_verification")),
            self._setting("client_ca_certificate_pem"),
            self._setting("client_certificate_pem"),
            self._setting("client_private_key_pem"),
        )
        method = self._setting(f"{verb}_method") or verb.upper()
        return web.request(method, self._setting(f"{verb}_address"), headers, trust, body)

    def _setting(self, name: str) -> str:
        return str(self.access.get(name, f"TF_HTTP_{name.upper()}"))

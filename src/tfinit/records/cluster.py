"""The pod that we are in, and requests to its API server with its service account.

Each call may wait, so none runs on the loop.
"""

import base64
import json
import os
import re
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from tfinit.core.pod import Pod
from tfinit.system.files import read_small
from tfinit.system.portable import attempt

if TYPE_CHECKING:
    from http.client import HTTPSConnection

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
TO_ANSWER = 2.0
LARGEST = 64 << 20
# The kubelet makes a new termination log for each start of a container, and mounts it.
_TERMINATION_LOG = r"(?m)^\S+ \S+ \S+ \S*/([0-9a-f-]{32,36})/containers/([a-z0-9-]+)/([0-9a-f]{8}) "


@cache
def our_pod() -> Pod | None:
    mounts = os.fsdecode(attempt(read_small, "/proc/self/mountinfo") or b"")
    logs = set(re.findall(_TERMINATION_LOG, mounts) if "/containers/" in mounts else ())
    uid, container, start = logs.pop() if len(logs) == 1 else ("", "", "")
    with suppress(OSError, ValueError, LookupError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode(_read("token").split(".")[1] + "=="))
        bound, authority = claims["kubernetes.io"], _read("ca.crt")
        if uid in ("", bound["pod"]["uid"]):  # or it is a token that was made for another pod
            import hashlib

            cluster = hashlib.sha256(authority.encode()).hexdigest()[:16]
            names = bound["namespace"], bound["pod"]["name"], bound["pod"]["uid"]
            return Pod(cluster, *names, container, start)
    return Pod("", "", "", uid, container, start) if uid else None


def _read(name: str) -> str:
    return read_small(f"{ACCOUNT}/{name}").decode().strip()


class Api:
    def __init__(self) -> None:
        # Here, and not in a thread: a fork in the middle of an import could not repeat it.
        import email.utils
        import encodings.idna  # noqa: F401
        import http.client
        import ssl

        self._http, self._ssl, self._dates = http.client, ssl, email.utils
        self._idle: list[HTTPSConnection] = []
        self._ahead = 0.0

    def now(self) -> float:
        """By the server's clock, and never later than the truth."""
        return time.monotonic() + self._ahead

    def namespace(self) -> str:
        if not os.environ.get("KUBERNETES_SERVICE_HOST") or not attempt(_read, "token"):
            raise OSError("this is no pod, or its service account's token is not mounted")
        return _read("namespace")

    def request(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        """The status and the reply. Raises OSError if there is none."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}", "User-Agent": "tfinit"}
        headers["Authorization"] = f"Bearer {_read('token')}"  # the kubelet renews it
        while True:
            connection, is_old = self._connection()
            try:
                connection.request(method, path, body and json.dumps(body), headers)  # type: ignore[arg-type]
                reply = connection.getresponse()
                data = reply.read(LARGEST)
                self._set_clock(reply.headers["Date"] or "")
                document = json.loads(data) if reply.status < 300 else None
            except TimeoutError:
                connection.close()
                raise TimeoutError(f"the API server did not answer in {TO_ANSWER:g}s") from None
            except (OSError, ValueError, self._http.HTTPException) as error:
                connection.close()
                if is_old:  # the server may have closed it meanwhile
                    continue
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise OSError(f"the API server is unreachable ({cause})") from None
            self._idle.append(connection)
            return reply.status, document

    def _connection(self) -> "tuple[HTTPSConnection, bool]":
        with suppress(IndexError):
            return self._idle.pop(), True
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "")
        address = (
            os.environ.get("KUBERNETES_SERVICE_HOST", ""),
            int(port) if port.isdigit() else 443,
        )
        trust = self._ssl.create_default_context(cafile=f"{ACCOUNT}/ca.crt")
        trust.verify_flags &= ~self._ssl.VERIFY_X509_STRICT  # as other clients of that server
        return self._http.HTTPSConnection(*address, timeout=TO_ANSWER, context=trust), False

    def _set_clock(self, date: str) -> None:
        self._ahead = self._dates.parsedate_to_datetime(date).timestamp() - time.monotonic()

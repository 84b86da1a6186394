"""The pod that we are in, its API server, and what that shows of a recorded run's pod.

Each call may wait, so none runs on the loop.
"""

import base64
import json
import os
import re
import time
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from tfinit.core import limits, pod
from tfinit.core.pod import Pod, PodSigns
from tfinit.core.reasons import Why
from tfinit.system import attempt, files, host, mounts, tree

if TYPE_CHECKING:
    from tfinit.system.http import Client, Reply

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
LARGEST = 64 << 20
# The kubelet makes a new termination log for each start of a container, and mounts it.
_TERMINATION_LOG = r"/([0-9a-f-]{32,36})/containers/([a-z0-9-]+)/([0-9a-f]{8})$"


@cache
def our_pod() -> Pod | None:
    sources = (one.source for one in mounts.listed() if "/containers/" in one.source)
    logs = {log for source in sources for log in re.findall(_TERMINATION_LOG, source)}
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
    return files.read_small(f"{ACCOUNT}/{name}").decode().strip()


class Api:
    _ahead = 0.0  # how far the server's clock is ahead of our monotonic one

    def now(self) -> float:
        """By the server's clock, and never later than the truth."""
        return time.monotonic() + self._ahead

    def namespace(self) -> str:
        if not os.environ.get("KUBERNETES_SERVICE_HOST") or not attempt(_read, "token"):
            raise OSError("this is no pod, or its service account's token is not mounted")
        return _read("namespace")

    def request(
        self, method: str, path: str, body: object = None, patience: float = 0.0
    ) -> tuple[int, Any]:
        """The status and the reply. Raises OSError if there is none.

        A server that is busy or failing is asked again for ``patience`` seconds.
        """
        from email.utils import parsedate_to_datetime

        deadline, pause = time.monotonic() + patience, limits.MOMENT
        while is_busy((reply := self._send(method, path, body)).status):
            asked = reply.headers.get("Retry-After", "")
            pause = min(2 * pause, limits.KUBERNETES_REQUEST)
            wait = max(pause, float(asked) if asked.isdecimal() else 0)
            if time.monotonic() + wait > deadline:
                return reply.status, None
            time.sleep(wait)
        if reply.failure is Why.TIMED_OUT:
            raise TimeoutError(f"the API server did not answer in {limits.KUBERNETES_REQUEST:g}s")
        try:
            date = parsedate_to_datetime(reply.headers.get("Date", ""))
            self._ahead = date.timestamp() - time.monotonic()
            return reply.status, json.loads(reply.body) if reply.status < 300 else None
        except ValueError:
            cause = " (its certificate was not accepted)" * (reply.failure is Why.CERTIFICATE)
            raise OSError(f"the API server is unreachable{cause}") from None

    def _send(self, method: str, path: str, body: object) -> "Reply":
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}", "User-Agent": "tfinit"}
        headers["Authorization"] = f"Bearer {_read('token')}"  # the kubelet renews it
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{one}", "") for one in ("HOST", "PORT"))
        url = f"https://{f'[{host}]' if ':' in host else host}:{port or 443}{path}"
        data = json.dumps(body).encode() if body else None
        return _client().send(method, url, headers, data, LARGEST)


def is_busy(status: int) -> bool:
    return status == 429 or status >= 500


@cache
def _client() -> "Client":
    from tfinit.system import http

    return http.Client(http.Route(authority=_read("ca.crt")), limits.KUBERNETES_REQUEST)


api = cache(Api)
_refused: set[str] = set()  # namespaces in which we may not read pods, or get no answer


class PodWatch:
    def __init__(self) -> None:
        self._asked = -limits.KUBERNETES_REQUEST
        self._gone_since: float | None = None
        self._ended: tuple[tuple[float, float], ...] = ()

    def look(self, theirs: Pod) -> PodSigns:
        ours = our_pod()
        if ours and pod.replaces(ours, theirs):
            return PodSigns(ours, _our_age())
        is_near = ours and ours.cluster and ours.cluster == theirs.cluster and theirs != ours
        is_near = is_near and "KUBERNETES_SERVICE_HOST" in os.environ
        if is_near and time.monotonic() > self._asked + limits.KUBERNETES_REQUEST:
            self._asked = time.monotonic()
            self._ask(theirs)
        gone_for = self._gone_since and time.monotonic() - self._gone_since
        return PodSigns(ours, gone_for, self._ended)

    def _ask(self, theirs: Pod) -> None:
        """The right to read pods is optional, so a failure only means less proof."""
        if theirs.namespace in _refused or not all(theirs[:4]):
            return
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            path = f"/api/v1/namespaces/{theirs.namespace}/pods/{theirs.name}"
            try:
                status, found = api().request("GET", path)
            except TimeoutError:
                status, found = 403, None
            if status == 403:
                _refused.add(theirs.namespace)
            elif status == 404 or (found and found["metadata"]["uid"] != theirs.uid):
                self._gone_since = self._gone_since or time.monotonic()
            elif found:
                self._ended = tuple(_ended(found["status"], theirs.container))


def _ended(status: Any, container: str) -> list[tuple[float, float]]:
    kinds = ("containerStatuses", "initContainerStatuses")
    named = [one for kind in kinds for one in status.get(kind, ()) if one["name"] == container]
    states = [one.get(key, {}) for one in named for key in ("state", "lastState")]
    ends = [state.get("terminated", {}) for state in states]
    # With no times, the kubelet has only lost sight of it.
    spans = [(end.get("startedAt"), end.get("finishedAt")) for end in ends]
    return [(seconds(start), seconds(finish)) for start, finish in spans if start and finish]


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _our_age() -> float:
    """Our pod is at least as old as its oldest tfinit."""
    me = host.look(os.getpid())
    oldest = tree.tfinits_above()[-1:] or ([me.process] if me else [])
    return max((host.age(process) for process in oldest), default=0.0)

"""Requests for the Leases of our namespace, and what a failure of one means for a run."""

import errno
import os
import time
from contextlib import suppress
from typing import Any

from tfinit.core import limits
from tfinit.records import cluster
from tfinit.system import attempt, log

_VERBS = {"GET": "get", "POST": "create", "PATCH": "patch", "DELETE": "delete"}


class Conflict(OSError):
    """The Lease exists already, or has changed since it was read."""


class LeaseApi:
    """``beside_run``: a failure is only a warning, and one for all the tfinits of this pod."""

    def __init__(self, beside_run: bool) -> None:
        self._beside_run, self._api = beside_run, cluster.api()
        self.now = self._api.now
        self._made: set[str] = set()  # these are written even while the server is left in peace

    def request(self, method: str, name: str = "", query: str = "", body: Any = None) -> Any:
        subject = body["metadata"]["name"] if method == "POST" else name
        may_be_skipped = self._beside_run and subject not in self._made
        if may_be_skipped and _has_happened("silence", limits.OUTAGE):
            raise log.AlreadySaid(errno.EAGAIN, "the API server does not answer")
        if method == "POST":
            self._made.add(subject)
        try:
            namespace = self._api.namespace()
            path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}".rstrip("/")
            # A start that cannot read recovers nothing, whereas a write is soon made again.
            patience = limits.REQUEST if method == "GET" else limits.KUBERNETES_REQUEST
            status, reply = self._api.request(method, f"{path}?{query}".rstrip("?"), body, patience)
        except OSError as error:
            raise self._failure(str(error), isinstance(error, TimeoutError)) from None
        if method == "DELETE":
            self._made.discard(name)
        if status == 404 and name:
            raise FileNotFoundError(errno.ENOENT, "there is no such Lease")
        if status == 409:
            raise Conflict(errno.EEXIST, "its Lease was changed meanwhile")
        if status == 403:
            verb = "list" if method == "GET" and not name else _VERBS[method]
            raise self._failure(f"this pod's service account may not {verb} Leases in {namespace}")
        if status == 401:
            raise self._failure("the API server refuses this pod's token; the pod may be deleted")
        if status >= 300:
            cause = f"the API server answered with status {status}"
            raise self._failure(cause, cluster.is_busy(status))
        return reply

    def _failure(self, cause: str, is_silence: bool = False) -> OSError:
        if not self._beside_run:
            return OSError(f"--records kubernetes: {cause}")
        if is_silence:
            _note("silence")
        if not _has_happened("warning", limits.REPEATED_WARNING):
            _note("warning")
            line = f"--records kubernetes: {cause}. Runs go on, but if this pod is killed, "
            line += "its lock may have to be released by hand"
            log.warning("records_unavailable", line)
        return log.AlreadySaid(errno.EIO, cause)


_noted: dict[str, float] = {}


def _note(event: str) -> None:
    """Also in a file, since each shielded run has a tfinit of its own."""
    _noted[event] = time.time()
    for path in _paths(event):
        with suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600))
            return os.utime(path)


def _has_happened(event: str, within: float) -> bool:
    files = filter(None, (attempt(os.lstat, path) for path in _paths(event)))
    times = [_noted.get(event, 0.0), *(file.st_mtime for file in files)]
    return any(-1 < time.time() - at < within for at in times)


def _paths(event: str) -> list[str]:
    pod = cluster.our_pod()
    return [f"{place}/.tfinit-{pod.uid}-{event}" for place in ("/dev/shm", "/tmp") if pod]

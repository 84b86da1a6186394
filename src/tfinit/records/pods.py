"""What can be seen of the pod that a recorded run was in."""

import os
import time
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from tfinit.core import pod
from tfinit.core.pod import Pod, PodSigns
from tfinit.records import cluster
from tfinit.system import host, tree

ASK_EVERY = 2.0

api = cache(cluster.Api)
_refused: set[str] = set()  # namespaces in which we may not read pods, or get no answer


def in_a_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


class PodWatch:
    def __init__(self) -> None:
        self._asked = -ASK_EVERY
        self._gone_since: float | None = None
        self._ended: tuple[tuple[float, float], ...] = ()

    def look(self, theirs: Pod) -> PodSigns:
        ours = cluster.our_pod()
        if ours and pod.replaces(ours, theirs):
            return PodSigns(ours, _our_age())
        is_near = ours and ours.cluster and ours.cluster == theirs.cluster and theirs != ours
        if is_near and in_a_pod() and time.monotonic() > self._asked + ASK_EVERY:
            self._asked = time.monotonic()
            self._ask(theirs)
        gone_for = self._gone_since and time.monotonic() - self._gone_since
        return PodSigns(ours, gone_for, self._ended)

    def _ask(self, theirs: Pod) -> None:
        """The right to is optional, so a failure only means less proof."""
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
    ends = [
        one.get(key, {}).get("terminated", {}) for one in named for key in ("state", "lastState")
    ]
    # With no times, the kubelet has only lost sight of it.
    spans = [(end.get("startedAt"), end.get("finishedAt")) for end in ends]
    return [(seconds(start), seconds(finish)) for start, finish in spans if start and finish]


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _our_age() -> float:
    """Our pod is at least as old as its oldest tfinit."""
    me = host.look(os.getpid())
    oldest = [process for process, _ in tree.tfinits_above()[-1:]] or ([me.process] if me else [])
    return max((host.age(process) for process in oldest), default=0.0)

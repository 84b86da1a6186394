"""Which container of which pod a run was in, and what Kubernetes can prove of its death. Pure.

A pod that is missing, overdue or silent may still run, so none of that is proof by itself.
"""

from typing import NamedTuple

SILENT_FOR = 30.0
REFUSED_AFTER = 20.0  # a deleted pod's token; the API server remembers a good one for 10 s


class Pod(NamedTuple):
    """What is not known is empty."""

    cluster: str  # a digest of its certificate authority
    namespace: str
    name: str
    uid: str
    container: str
    start: str  # differs at each start of that container


class PodSigns(NamedTuple):
    ours: Pod | None = None
    gone_for: float | None = None  # for how long the run's pod is known to have been deleted
    ended: tuple[tuple[float, float], ...] = ()  # when ended containers of that name ran


def replaces(ours: Pod, theirs: Pod) -> bool:
    """No two pods have one name at a time."""
    return all(theirs[:4]) and all(ours[:4]) and ours[:3] == theirs[:3] and ours.uid != theirs.uid


def why_dead(theirs: Pod, run_started: float, signs: PodSigns) -> str | None:
    ours = signs.ours
    if ours and all(theirs[3:]) and ours[3:5] == theirs[3:5] and ours.start != theirs.start:
        return "its container has been restarted as this one"
    # The status can lag behind a restart, so it has to be of the container that had this run.
    if any(started <= run_started < finished for started, finished in signs.ended):
        return "Kubernetes shows its container as terminated"
    return None


def is_fenced(signs: PodSigns, silent_for: float) -> bool:
    """Whether the pod's own token is refused by now."""
    return (signs.gone_for or 0) >= REFUSED_AFTER and silent_for >= SILENT_FOR

"""Which container of which pod a run was in, and what Kubernetes can prove of its death.

A pod that is missing, overdue or silent may still run, so none of that is proof by itself.
"""

from typing import NamedTuple

from tfinit.core import limits
from tfinit.core.reasons import Why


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
    """Whether ours has taken its name, which shows that it is deleted."""
    return all(theirs[:4]) and all(ours[:4]) and ours[:3] == theirs[:3] and ours.uid != theirs.uid


def why_dead(theirs: Pod, run_started: float, signs: PodSigns) -> Why | None:
    ours = signs.ours
    if ours and all(theirs[3:]) and ours[3:5] == theirs[3:5] and ours.start != theirs.start:
        return Why.CONTAINER_RESTARTED
    # The status can lag behind a restart, so it has to be of the container that had this run.
    if any(started <= run_started < finished for started, finished in signs.ended):
        return Why.CONTAINER_TERMINATED
    return None


def is_fenced(signs: PodSigns, silent_for: float) -> bool:
    """Whether the pod's own token is refused by now."""
    return (signs.gone_for or 0) >= limits.TOKEN_LAPSE and silent_for >= limits.SILENCE

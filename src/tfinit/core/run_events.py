"""News of runs."""

from typing import NamedTuple

from tfinit.backends.base import Access
from tfinit.core.run import Run
from tfinit.core.settings import Policy
from tfinit.core.verdict import Verdict

Inherited = tuple[str, str, int | None]  # a dead tfinit's store, its name there, and its life file


class RunSeen(NamedTuple):
    """A run was found, or more is known of it."""

    run: Run
    access: Access | None
    binary: int | None  # its executable, held open; the receiver closes it when it is done
    owned: bool  # no tfinit below us owns it
    policy: Policy  # the strictest of those that we took it over from
    inherited: Inherited | None


class RunEnded(NamedTuple):
    key: str
    was_shim: bool = False  # and so no run at all
    was_command: bool = False
    at: float = 0.0
    below: Verdict | str | None = None  # the verdict of the tfinit that owned it, or why not
    was_said: bool = False  # that tfinit has logged it where we would


class VerdictReached(NamedTuple):
    """Or the verdict so far, if it is not ``settled``."""

    key: str
    verdict: Verdict | None  # None for a shim
    speak: bool = False
    ended_at: float | None = None  # if the run is one that we watch


class ReleaseTimed(NamedTuple):
    """What a release would take, going by an early read."""

    seconds: float


class OuterJoined(NamedTuple):
    """What a tfinit above us was asked for holds for the runs that we own in its place."""

    state_dir: str | None
    policy: Policy
    no_early_probe: bool


class OuterUsesLeases(NamedTuple):
    pass


class OuterSettings(NamedTuple):
    """The rest of them, which only the shield takes on."""

    grace: float | None
    reserve: float | None
    verbosity: int
    json: bool


class OuterLeft(NamedTuple):
    """A tfinit above us has died."""


class ProblemFound(NamedTuple):
    text: str  # about the state directory

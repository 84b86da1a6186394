"""What a process is, and where it is."""

from tfinit.core.hints import Literal, NamedTuple

HOST_PIDS = "pid:[4026531836]"  # Linux gives its first PID namespace a fixed number

Presence = Literal["alive", "gone", "hidden"]


class Process(NamedTuple):
    """One process for all time: a pid alone gets reused."""

    pid: int
    born: int


class ProcessInfo(NamedTuple):
    """A live process as it is now."""

    process: Process
    parent: int
    name: str
    executable: str  # empty between fork and exec, when it would be the parent's


class Launch(NamedTuple):
    """How a process was started. What we may not read is None."""

    argv: list[str]
    environ: dict[str, str] | None
    uid: int


class Place(NamedTuple):
    """Where a pid means something."""

    machine: str
    boot: str
    namespace: str

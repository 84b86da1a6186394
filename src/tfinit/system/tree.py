"""Finding and signalling processes."""

import os
import signal
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from functools import cache

from tfinit.core.process import Process, ProcessInfo
from tfinit.system import descriptors, host, tasks
from tfinit.system.portable import attempt

TO_DIE = 2.0
# These stop themselves, and sudo its whole group with us in it, when they find their child stopped.
FOLLOWERS = {"sudo", "su", "runuser", "doas", "script"}


def below(root: int, skip: Container[int] = ()) -> list[ProcessInfo]:
    """Live descendants, parents first, without the subtrees of ``skip``."""
    descriptors.check()
    children = host.child_finder()
    found = []
    parents = [root]
    seen = {root}
    for parent in parents:
        for pid in children(parent):
            if pid not in skip and pid not in seen and (info := host.look(pid)):
                seen.add(pid)
                found.append(info)
                parents.append(pid)
    return found


def look_at(pids: Iterable[int]) -> list[ProcessInfo]:
    """Those that live, oldest first."""
    found = [info for pid in pids if (info := host.look(pid))]
    return sorted(found, key=lambda info: (info.process.born, info.process.pid))


def alive(process: Process) -> bool:
    return (info := host.look(process.pid)) is not None and info.process == process


def may_live(process: Process) -> bool:
    """Unlike ``alive``, also true if we cannot look. Only for a process that we are watching."""
    presence = host.presence(process)
    return presence == "alive" or (presence == "hidden" and not host.exists(process))


def may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def send(process: Process, number: int) -> None:
    if alive(process):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


async def end_all(processes: Collection[Process]) -> bool:
    """Kill them. True once all are seen gone."""
    for process in processes:
        attempt(send, process, signal.SIGKILL)
    with tasks.patience(TO_DIE):
        while any(host.presence(process) != "gone" for process in processes):
            if not await tasks.pause(0.002):
                return False
    return True


def group_of(pid: int) -> int | None:
    return attempt(os.getpgid, pid)


def is_tfinit(argv: list[str]) -> bool:
    """Whether a command line is ``tfinit ...`` or ``python [-I] [-m] tfinit ...``."""
    names = [os.path.basename(word) for word in argv[:4] if not word.startswith("-")]
    if names and names[0].lower().startswith("python"):
        del names[0]
    return names[:1] in (["tfinit"], ["tfinit-linux-amd64"], ["tfinit-linux-arm64"])


@cache
def enclosing_tfinit() -> dict[str, str] | None:
    """The environment of the nearest tfinit above us."""
    pid = os.getppid()
    while pid and (info := host.look(pid)):
        launch = host.launch(pid)
        if launch and is_tfinit(launch.argv):
            return launch.environ or {}
        pid = info.parent
    return None

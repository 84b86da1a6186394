"""Finding and signalling processes."""

import os
import signal
import time
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from tfinit.system import system
from tfinit.system.portable import Process, Sight

if TYPE_CHECKING:
    from tfinit.system.tasks import Task

TO_DIE = 2.0


def below(root: int, skip: Container[int] = ()) -> list[Sight]:
    """Live descendants, parents first, without the subtrees of ``skip``."""
    children = system.child_finder()
    found = []
    parents = [root]
    seen = {root}
    for parent in parents:
        for pid in children(parent):
            if pid not in skip and pid not in seen and (sight := system.look(pid)):
                seen.add(pid)
                found.append(sight)
                parents.append(pid)
    return found


def look_at(pids: Iterable[int]) -> list[Sight]:
    """Those that live, oldest first."""
    sights = [sight for pid in pids if (sight := system.look(pid))]
    return sorted(sights, key=lambda sight: (sight.process.born, sight.process.pid))


def alive(process: Process) -> bool:
    sight = system.look(process.pid)
    return sight is not None and sight.process == process


def send(process: Process, number: int) -> None:
    if alive(process):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


def end_all(processes: Collection[Process]) -> "Task[bool]":
    """Kill them. True once all are seen gone."""
    for process in processes:
        with suppress(OSError):
            send(process, signal.SIGKILL)
    patience = time.monotonic() + TO_DIE
    while any(system.presence(process) != "gone" for process in processes):
        if time.monotonic() > patience:
            return False
        yield 0.002
    return True


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def is_tfinit(argv: list[str]) -> bool:
    """Whether a command line is ``tfinit ...`` or ``python [-I] [-m] tfinit ...``."""
    names = [os.path.basename(word) for word in argv[:4] if not word.startswith("-")]
    if names and names[0].lower().startswith("python"):
        del names[0]
    return names[:1] == ["tfinit"]


def enclosing_tfinit() -> dict[str, str] | None:
    """The environment of the nearest tfinit above us."""
    pid = os.getppid()
    while pid and (sight := system.look(pid)):
        launch = system.launch(pid)
        if launch and is_tfinit(launch.argv):
            return launch.environ or {}
        pid = sight.parent
    return None

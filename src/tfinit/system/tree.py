"""Finding and signalling processes."""

import os
import signal
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from functools import cache

from tfinit.core.process import Launch, Process, ProcessInfo
from tfinit.system import descriptors, host, tasks
from tfinit.system.portable import attempt

TO_DIE = 2.0
# These stop themselves, and sudo its whole group with us in it, when they find their child stopped.
FOLLOWERS = {"sudo", "su", "runuser", "doas", "script"}
_OUR_NAMES = ("tfinit", "tfinit-linux-amd64", "tfinit-linux-arm64")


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
    """Those that live, oldest first, and parents before their children."""
    found = {pid: info for pid in pids if (info := host.look(pid))}

    def depth(pid: int) -> int:
        """Two can start in the same tick of the clock, and pids wrap."""
        line = set()
        while pid in found and pid not in line:
            line.add(pid)
            pid = found[pid].parent
        return len(line)

    order = sorted(found, key=lambda pid: (found[pid].process.born, depth(pid), pid))
    return [found[pid] for pid in order]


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
    return arguments_of_tfinit(argv) is not None


def arguments_of_tfinit(argv: list[str]) -> list[str] | None:
    """If a command line is ``tfinit ...`` or ``python [-I] [-m] tfinit ...``."""
    words = [(at, os.path.basename(word)) for at, word in enumerate(argv[:4]) if word[:1] != "-"]
    if words and words[0][1].lower().startswith("python"):
        del words[0]
    return argv[words[0][0] + 1 :] if words and words[0][1] in _OUR_NAMES else None


@cache
def tfinits_above() -> list[tuple[Process, Launch]]:
    """The nearest first."""
    found, pid = [], os.getppid()
    while pid and (info := host.look(pid)):
        if (launch := host.launch(pid)) and is_tfinit(launch.argv):
            found.append((info.process, launch))
        elif launch and info.name == "tfinit":  # the single file, under another name
            found.append((info.process, launch._replace(argv=["tfinit", *launch.argv[1:]])))
        pid = info.parent
    return found

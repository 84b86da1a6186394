"""Finding and signalling processes."""

import os
import signal
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache

from tfinit.core import limits
from tfinit.core.process import Process, ProcessInfo
from tfinit.system import host, tasks
from tfinit.system.posix import attempt, check_descriptors

# These stop themselves when they find their child stopped. sudo stops its whole group, and us too.
FOLLOWERS = {"sudo", "su", "runuser", "doas", "script"}


def below(root: int, skip: Container[int] = ()) -> list[ProcessInfo]:
    """Live descendants, parents first, without the subtrees of ``skip``."""
    check_descriptors()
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


def visitors() -> list[ProcessInfo]:
    """What was started in this container from outside, with all below it."""
    ours = host.mounts_of(os.getpid()), ""  # another user's are not shown
    roots = [pid for pid in host.pids() if pid != os.getpid() and host.parent_of(pid) == 0]
    found = look_at(pid for pid in roots if host.mounts_of(pid) in ours)
    return found + [info for root in found for info in below(root.process.pid)]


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


def interrupt(engine: Process) -> None:
    """One that is started in a script's background ignores SIGINT until it has set its handler."""
    is_deaf = host.reacts_to(engine.pid, signal.SIGINT) == "ignore"
    with suppress(ProcessLookupError):
        os.kill(engine.pid, signal.SIGTERM if is_deaf else signal.SIGINT)


async def end_all(processes: Collection[Process]) -> bool:
    """Kill them. True once all are seen gone."""
    for process in processes:
        attempt(send, process, signal.SIGKILL)
    return await tasks.soon(
        lambda: all(host.presence(process) == "gone" for process in processes), limits.WIND_UP
    )


def group_of(pid: int) -> int | None:
    return attempt(os.getpgid, pid)


def ancestors(pid: int) -> Iterator[ProcessInfo]:
    """That process, its parent, and so on."""
    while pid and (info := host.look(pid)):
        yield info
        pid = info.parent


def is_tfinit(info: ProcessInfo) -> bool:
    """The single file has our name whatever it is called. Python has it among its arguments."""
    launch = host.launch(info.process.pid)
    argv = launch.argv[:4] if launch else []
    words = [os.path.basename(word) for word in argv if word[:1] != "-"]
    if words and words[0].lower().startswith("python"):
        del words[0]
    return "tfinit" in (info.name, *words[:1])


def shares_our_log(pid: int) -> bool:
    theirs, ours = (attempt(os.readlink, f"/proc/{one}/fd/2") for one in (pid, "self"))
    return theirs is not None and theirs == ours


@cache
def tfinits_above() -> list[Process]:
    """The nearest comes first."""
    return [info.process for info in ancestors(os.getppid()) if is_tfinit(info)]

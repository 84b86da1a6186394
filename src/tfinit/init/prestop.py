"""``tfinit prestop``: have the container's supervisor stop, or do its job if there is none."""

import os
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from math import inf

from tfinit.core import limits
from tfinit.core.events import StopRequested, Trigger
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.settings import Settings
from tfinit.core.stop import Stop
from tfinit.engines import names
from tfinit.engines.tracker import Find
from tfinit.init.supervisor import Supervisor
from tfinit.system import host, log, sockets, tasks, tree
from tfinit.system.posix import readable


def stop(settings: Settings, environ: Mapping[str, str], pid: int | None) -> int:
    find = _below(pid) if pid else _this_container
    processes = find(())
    lines, covered = [], set()
    for info in processes if settings.grace else ():  # a shield may have none of its own
        sockets.tell(info.process.pid, sockets.KEEPER, "grace", settings.grace, settings.reserve)
    for info in processes:  # parents first, so only the outermost supervisors are called
        if info.parent in covered:
            covered.add(info.process.pid)
        elif line := sockets.call(info.process.pid, sockets.STOPPING):
            lines.append(line)
            covered.add(info.process.pid)
    supervisors = {info.process.pid for info in processes if info.parent not in covered} & covered

    def unsupervised(helpers: Collection[int]) -> list[ProcessInfo]:
        return find({*helpers, *supervisors})

    if names.engines_among(unsupervised(()), settings.engines):
        _stop_them(settings, environ, unsupervised, log_of=None if pid else processes[0])
    _be_ordinary()
    for line in lines:
        readable([line.fileno()])
    return 0


def wait(settings: Settings, pid: int | None) -> int:
    """Return when the runs in sight, other containers' too, have ended and been settled."""
    _be_ordinary()
    deadline = time.monotonic() + (settings.grace or inf)
    seen: set[Process] = set()
    busy_at = -inf
    while time.monotonic() < deadline:
        processes = _below(pid)(()) if pid else tree.look_at(host.pids())
        engines = names.engines_among(processes, settings.engines)
        seen.update(engines)
        if engines or any(map(_being_settled, seen)):
            busy_at = time.monotonic()
        # A script's next engine, or a release, would have begun by now.
        if time.monotonic() > busy_at + limits.SLOW_ANSWER:
            break
        time.sleep(limits.ALERT_POLL)
    return 0


def _stop_them(
    settings: Settings, environ: Mapping[str, str], find: Find, log_of: ProcessInfo | None
) -> None:
    # The kubelet may run a hook twice; the second waits, and then finds nothing to do.
    while not (give_up := host.claim("prestop")):
        time.sleep(limits.ALERT_POLL)
    if names.engines_among(find(()), settings.engines):
        if log_of and (path := host.descriptor_path(log_of.process.pid, 2)):
            with suppress(OSError):  # a hook's own output is not logged
                fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
                os.set_blocking(fd, True)
                os.dup2(fd, 2)
                log.reopen()
        supervisor = Supervisor(environ, Stop(settings), find)
        # A whole container is about to get SIGTERM; its scripts are resumed just after our exit.
        supervisor.pauses_scripts = log_of is not None
        tasks.post(StopRequested(Trigger.PRE_STOP))
        supervisor.run()
    give_up()


def _below(pid: int) -> Find:
    def find(skip: Collection[int]) -> list[ProcessInfo]:
        return [] if pid in skip else tree.look_at([pid]) + tree.below(pid, {*skip, os.getpid()})

    return find


def _this_container(skip: Collection[int]) -> list[ProcessInfo]:
    """Containers that share a PID namespace still have their own mounts."""
    found: dict[int, ProcessInfo] = {}
    skipped, ours = {*skip, os.getpid()}, host.mounts_of(os.getpid())
    for info in tree.look_at(host.pids()):
        pid = info.process.pid
        if pid in skipped or info.parent in skipped:
            skipped.add(pid)
        elif ours and host.mounts_of(pid) == ours:
            found[pid] = info
    return list(found.values())


def _being_settled(engine: Process) -> bool:
    if give_up := host.claim(f"settle-{engine.pid}-{engine.born}"):
        give_up()
    return not give_up


def _be_ordinary() -> None:
    """While we only wait, a signal may end us."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

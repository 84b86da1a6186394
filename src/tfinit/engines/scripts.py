"""Which of the processes above an engine may be paused, and what signal each is owed."""

import os
import re
import signal
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tfinit.core import limits
from tfinit.core.process import Process, ProcessInfo
from tfinit.engines import names
from tfinit.engines.engine import Engine
from tfinit.system import attempt, files, host, tasks, tree
from tfinit.system.interface import Use
from tfinit.system.threads import off_loop

SCRIPT_RUNNERS = {"sh", "dash", "bash", "ash", "busybox", "zsh", "ksh", "mksh", "make", "gmake"}
_INT_TRAP = re.compile(rb"(?im)^(?!\s*#).*\btrap\s.*\s(?:(?:SIG)?INT|2)(?:[\s;]|$)")


class Paused(NamedTuple):
    info: ProcessInfo
    depth: int
    turn: int  # when it is resumed: by its depth, or with a parent that stops whenever it does
    signals: tuple[int, ...]
    reads: bool  # it may be reading an engine's output


def outputs_of(engine: Engine, above: Sequence[ProcessInfo]) -> set[str]:
    """The pipes that its output goes through, also after a shield has copied it."""
    ours = host.descriptors(os.getpid()).values()
    copiers = (host.descriptors(info.process.pid) for info in above if tree.is_tfinit(info))
    copies = {opened.get(fd, "") for opened in copiers for fd in (1, 2)}.difference(ours)
    return {pipe.name for pipe in engine.pipes} | {one for one in copies if one[:5] == "pipe:"}


def chain_above(engine: Engine, walk: Sequence[ProcessInfo]) -> list[ProcessInfo]:
    """From our child down to the engine's parent."""
    by_pid, chain, parent = {info.process.pid: info for info in walk}, [], engine.parent
    while parent > 1 and (info := by_pid.pop(parent, None)):
        chain.append(info)
        parent = info.parent
    return chain[::-1]


def has_next_step(info: ProcessInfo, engine: Engine) -> bool:
    """Another engine has none, and nor has a program with an engine's name, which is a wrapper."""
    pid, outer = info.process.pid, engine.outer
    while outer and outer.process != info.process:
        outer = outer.outer
    if outer or not tree.may_signal(pid):
        return False
    launch = host.launch(pid)
    return runs_scripts(info) or bool(launch and not any(map(names.family, launch.argv[:2])))


def may_pause(info: ProcessInfo, engine: Engine, outputs: set[str]) -> bool:
    """A server or a controller goes on with its work, unless its signal would have ended that."""
    pid = info.process.pid
    if runs_scripts(info):
        return True
    if host.is_writing(engine.process.pid) is None:  # we could not tell when to relieve it
        return False
    if info.name in tree.FOLLOWERS:
        return True
    if host.reacts_to(pid, signal.SIGTERM) == "default":
        return "now" not in uses_of(pid)
    # A controller has to relay the output, and cannot see its end for as long as we hold a spare.
    return not uses_of(pid) and _ends(pid).isdisjoint(outputs)


def uses_of(pid: int) -> set[Use]:
    """Of the sockets that it listens on."""
    sockets = {name for name in _ends(pid) if name.startswith("socket:")}
    return (
        {use for name, use in host.listeners(pid).items() if name in sockets} if sockets else set()
    )


def may_read(info: ProcessInfo, outputs: set[str]) -> bool:
    opened = host.descriptors(info.process.pid)
    has_own_input = opened.get(0) not in (os.devnull, host.descriptors(os.getpid()).get(0))
    others = {name for fd, name in opened.items() if fd > 2}
    return has_own_input or bool(_ends(info.process.pid) or others & outputs)


def runs_scripts(info: ProcessInfo) -> bool:
    # A subshell has only forked, and so has no executable of its own.
    program = info.executable or host.program(info.process.pid)
    return os.path.basename(program).partition(".")[0] in SCRIPT_RUNNERS


def subshells(scripts: Collection[Process], walk: Sequence[ProcessInfo]) -> Iterator[ProcessInfo]:
    """Those in a pipeline of one of these scripts, as in `terraform apply | { cat; next; }`."""
    inputs = {script.pid: host.descriptors(script.pid).get(0) for script in scripts}
    for info in walk:
        if info.parent in inputs and info.process not in scripts and runs_scripts(info):
            source = host.descriptors(info.process.pid).get(0, "")
            if source.startswith("pipe:") and source != inputs[info.parent]:
                yield info


def _ends(pid: int) -> set[str]:
    opened = (name for fd, name in host.descriptors(pid).items() if fd > 2)
    return {name for name in opened if name.startswith(("pipe:", "socket:", "/dev/ptmx"))}


async def signals_for(info: ProcessInfo, number: int) -> tuple[int, ...]:
    """The command gets its own signal and the rest get SIGTERM, so that none simply goes on."""
    pid, is_command = info.process.pid, info.parent == os.getpid()
    with suppress(OSError), tasks.within(limits.ANSWER):
        if number == signal.SIGINT and await off_loop(_has_int_trap, pid):
            return (number,)
    if not is_command:
        return (signal.SIGTERM,)
    # Without a trap, bash forgets a SIGINT unless the program that it waits for dies of one.
    forgets = number == signal.SIGINT and os.path.basename(info.executable) == "bash"
    is_deaf = number != signal.SIGTERM and host.reacts_to(pid, number) == "ignore"
    return (number, signal.SIGTERM) if forgets or is_deaf else (number,)


def _has_int_trap(pid: int) -> bool:
    """Only the script's text shows that, since a shell catches SIGINT with or without a trap."""
    launch, folder = host.launch(pid), host.directory(pid) or "/"
    words = launch.argv[1:] if launch else []
    texts = list(map(os.fsencode, words))
    for path in [os.path.join(folder, word) for word in words] + [host.descriptor_path(pid, 255)]:
        if path and os.path.isfile(path):
            texts.append(attempt(files.read_small, path) or b"")
    return any(map(_INT_TRAP.search, texts))


def without(paused: Paused, heard: int | None) -> Paused:
    pid = paused.info.process.pid
    if not heard or tree.group_of(pid) != os.getpgrp() or host.reacts_to(pid, heard) != "catch":
        return paused
    return paused._replace(signals=tuple(number for number in paused.signals if number != heard))

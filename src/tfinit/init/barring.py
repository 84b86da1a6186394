"""Keeping a run from starting once a stop has cancelled the one before it.

The tfinit that is stopping listens on a socket. One below it that is about to start an apply calls
there first, which costs nothing while there is no stop. It is answered when the command has had
its signal, so that its own caller takes no next step before that.
"""

import os
import time
from collections.abc import Mapping

from tfinit.core.events import Signal
from tfinit.core.options import HOOK_MARK
from tfinit.core.stop import TERM, Stop, World
from tfinit.system import attempt, log, sockets, tasks, tree


def bar(stop: Stop) -> None:
    async def answer(fd: int) -> None:
        stop.on_run("not started", is_cut_short=True, writes=True)
        await tasks.until(lambda: stop.command.is_through)
        attempt(os.write, fd, bytes([stop.command.first.number]))
        os.close(fd)

    sockets.listen(sockets.BARRING, answer)


def give_way(operation: str, stop: Stop, environ: Mapping[str, str]) -> bool:
    """If a tfinit above us bars applies, return True, and stop when it answers."""

    async def wait_for_signal(fd: int) -> None:
        if not await tasks.until(lambda: stop.began is not None, fd=fd):
            line = f"{operation} not started: this job has been told to stop. Run it again later"
            log.warning("apply_barred", line)
            (number,) = attempt(os.read, fd, 1) or [TERM.number]
            stop.begin(Signal(number), World(command="waiting"), time.monotonic())
        os.close(fd)

    is_hook = HOOK_MARK in environ  # what a hook does is no step of the command's
    lines = [] if is_hook else call_above()
    for fd in lines[1:]:
        os.close(fd)
    if lines:
        tasks.start(wait_for_signal(lines[0]), "settle")
    return bool(lines)


def call_above() -> list[int]:
    """Each tfinit that takes this call knows that a run has been cancelled before its start."""
    lines = (sockets.call(above.pid, sockets.BARRING) for above in tree.tfinits_above())
    return [line.detach() for line in lines if line]

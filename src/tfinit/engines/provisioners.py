"""Letting what a provisioner has started, such as helm, end in good order after its engine.

The engine kills only the provisioner's shell, and stops reading its output. Whatever ran below that
shell would die of SIGPIPE at its next line, so we keep a reading end of each provisioner's pipe.
"""

import os
import select
import signal
from collections.abc import Collection
from contextlib import suppress

from tfinit.core import limits
from tfinit.core.process import Process, ProcessInfo
from tfinit.system import attempt, host, tasks, tree
from tfinit.system.posix import if_spare, is_ready


class Provisioners:
    def __init__(self) -> None:
        self._pipes: dict[str, int] = {}

    def hold(self, engine: int, children: Collection[ProcessInfo]) -> None:
        """Call it at each walk, with the engine's children other than providers."""
        self.close([name for name, fd in self._pipes.items() if is_ready(fd, select.POLLHUP)])
        for pid in (child.process.pid for child in children):
            with suppress(OSError):
                name = os.readlink(path := host.descriptor_path(pid, 1) or "")
                is_new = name not in self._pipes and host.is_provisioner(engine, pid)
                if is_new and (fd := if_spare(os.open(path, os.O_RDONLY | os.O_NONBLOCK))):
                    self._pipes[name] = fd

    def close(self, names: Collection[str] | None = None) -> None:
        for name in list(self._pipes) if names is None else names:
            os.close(self._pipes.pop(name))

    async def ask_to_end(self, left: set[Process]) -> None:
        """Send SIGTERM, and wait while there is time. What they start meanwhile joins ``left``."""
        # Parents come first, since a script that lost its child would go on to its next step.
        for info in living(left):
            attempt(tree.send, info.process, signal.SIGTERM)
        with tasks.within(limits.SLOWEST_STOP):
            while self._look_for_more(left) and tasks.time_left() > limits.RELEASE:
                for fd in self._pipes.values():
                    attempt(os.read, fd, 1 << 20)
                await tasks.pause(limits.POLL)

    def _look_for_more(self, left: set[Process]) -> bool:
        """True if any may still be at work. An orphan is known by the pipe that it has kept."""
        known = living(left)
        # This comes before the search, since one that ends during it may leave a new child behind.
        was_at_work = not all(host.is_stopped(info.process.pid) for info in known)
        found = [below for info in known for below in tree.below(info.process.pid)]
        if not all(is_ready(fd, select.POLLHUP) for fd in self._pipes.values()):
            for info in tree.below(os.getpid(), tasks.helpers()):
                outputs = map(host.descriptors(info.process.pid).get, (1, 2))
                found += [info] * any(name in self._pipes for name in outputs)
        new = {info.process for info in found} - left
        left |= new
        return was_at_work or bool(new)


def living(processes: Collection[Process]) -> list[ProcessInfo]:
    return tree.look_at(process.pid for process in processes if tree.alive(process))

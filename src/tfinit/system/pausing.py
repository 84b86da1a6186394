"""Pausing processes so that they go on again however we end. Only Linux can do that."""

import fcntl
import os
import signal
from collections.abc import Iterable
from contextlib import suppress

from tfinit.core.process import Process
from tfinit.system import attempt, tree

F_SETSIG = 10


class Pausing:
    def __init__(self) -> None:
        self._pipes: dict[Process, tuple[int, int]] = {}

    def pause(self, processes: Iterable[Process]) -> None:
        """After an OSError nothing is paused any more."""
        try:
            for process in filter(tree.alive, processes):
                if process not in self._pipes:
                    self._pipes[process] = os.pipe()
                    _resume_on_close(process, self._pipes[process])
                tree.send(process, signal.SIGSTOP)
        except OSError:
            self.resume_all()
            raise

    def resume(self, processes: Iterable[Process]) -> None:
        for process in [one for one in processes if one in self._pipes]:
            attempt(tree.send, process, signal.SIGCONT)
            for fd in self._pipes.pop(process):
                os.close(fd)

    def resume_all(self) -> None:
        self.resume(self._pipes)


def _resume_on_close(process: Process, pipe: tuple[int, int]) -> None:
    """When one end of a pipe closes, the kernel signals the owner of the other.

    So even our SIGKILL resumes the process, with no helper that could be killed as well.
    """
    with suppress(ProcessLookupError):
        for fd in pipe:
            fcntl.fcntl(fd, fcntl.F_SETOWN, process.pid)
            fcntl.fcntl(fd, F_SETSIG, signal.SIGCONT)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)

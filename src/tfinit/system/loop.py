"""One wait for descriptors, signals and children, and the one reaper."""

import os
import select
import signal
import time
from collections.abc import Callable

from tfinit.system import log, system
from tfinit.system.portable import Received

REAP_AT_ONCE = 1000  # then signals and the deadline get their turn


class Loop:
    def __init__(self, on_signal: Callable[[Received], None]) -> None:
        self.on_exit: Callable[[int, int], None] = lambda pid, status: None
        self.on_orphan: Callable[[int], None] = lambda pid: None
        self.children: dict[int, Callable[[int], None]] = {}
        self._on_signal = on_signal
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}
        self.reap_due = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
        self._signals = system.open_signals()
        self.watch(self._signals, self.take_signals)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        self._readers[fd] = on_readable
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def close(self, fd: int) -> None:
        self.unwatch(fd)
        os.close(fd)

    def wait(self, until: float) -> None:
        """Handle what happens next, or return at ``until`` on the monotonic clock."""
        seconds = 0 if self.reap_due else min(max(until - time.monotonic(), 0), 3600)
        for fd, _ in self._poll.poll(seconds * 1000):
            if on_readable := self._readers.get(fd):
                try:
                    on_readable()
                except Exception as fault:
                    log.fault("handle an event", fault)
        if self.reap_due:
            self.reap()

    def take_signals(self) -> None:
        for received in system.read_signals(self._signals):
            if received.number == signal.SIGCHLD:
                self.reap_due = True
            else:
                self._on_signal(received)

    def reap(self) -> None:
        for _ in range(REAP_AT_ONCE):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                pid = 0
            if not pid:
                self.reap_due = False
                return
            stopped = os.WIFSTOPPED(status)
            on_status = self.children.get(pid) if stopped else self.children.pop(pid, None)
            try:
                if on_status:
                    on_status(status)
                elif not stopped:
                    self.on_orphan(pid)
                if not stopped:
                    self.on_exit(pid, status)
            except Exception as fault:
                log.fault("handle the end of a process", fault)

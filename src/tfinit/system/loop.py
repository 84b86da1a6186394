"""The one wait for signals, children, descriptors and time, and the one reaper."""

import os
import select
import signal
import time
from collections.abc import Iterator
from math import inf

from tfinit.core import limits
from tfinit.core.events import Reaped
from tfinit.system import host, tasks

REAP_AT_ONCE = 1000  # then signals and the deadline get their turn
MOST_ROUNDS = 50  # of tasks that go on without waiting, for the same reason


class Loop:
    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
        self.reap_due = False
        self._state = tasks.reset()
        self._signals = host.open_signals()
        self._state.poll.register(self._signals, select.POLLIN)

    def events(self, until: float) -> Iterator[object]:
        """Wait until something happens, at most until then, and give all the news of it."""
        seconds = self._seconds_to(until)
        ready = {fd for fd, _ in self._state.poll.poll(seconds * 1000)}
        if self._signals in ready:
            self.take_signals()
        yield from self._drain()
        if seconds and ready == {self._signals} and not self.reap_due:
            return  # a task that can go on by now ends the next wait at once
        if self.reap_due or ready - {self._signals}:  # a pidfd can be ahead of its SIGCHLD
            self._reap()
        for _ in range(MOST_ROUNDS):
            yield from self._drain()
            if not self._run_tasks(ready):
                break
        yield from self._drain()

    def take_signals(self) -> None:
        for received in host.read_signals(self._signals):
            if received.number == signal.SIGCHLD:
                self.reap_due = True
            else:
                tasks.post(received)

    def limit(self, **deadlines: float) -> None:
        """Set a deadline for all tasks of each kind."""
        self._state.limits |= deadlines

    def _drain(self) -> Iterator[object]:
        while self._state.events:
            yield self._state.events[0]
            self._state.events.popleft()  # only now, so that an exception does not lose it

    def _seconds_to(self, until: float) -> float:
        if self.reap_due or self._state.events:
            return 0
        for task in self._state.tasks:
            until = -inf if task.wait.condition() else min(until, task.wait.until, task.deadline)
        return min(max(until - time.monotonic(), 0), limits.FOREVER)

    def _run_tasks(self, ready: set[int]) -> bool:
        """True if any could go on."""
        now, moved = time.monotonic(), False
        for task in list(self._state.tasks):
            wait = task.wait
            due = wait.fd in ready or now >= min(wait.until, task.deadline)
            if not task.done and (due or wait.condition()):
                ready.discard(wait.fd)
                task.step()
                moved = True
        ready.clear()  # a number that is used again may be another file's by now
        return moved

    def _reap(self) -> None:
        statuses, helpers = Reaped(), self._state.helpers
        self.reap_due = True
        for _ in range(REAP_AT_ONCE):
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                pid = 0
            if not pid:
                self.reap_due = False
                break
            if pid not in helpers or pid in self._state.runs:
                statuses[pid] = status
            if pid in helpers and not os.WIFSTOPPED(status):
                self._state.runs.discard(pid)
                helpers.pop(pid).append(status)
        if statuses:
            tasks.post(statuses)

"""The helper process that stands beside engines, and only exists while they do.

It has two jobs. A signal does not say whether it was sent to one process or to many, so the canary
sits where the engines sit and reports what reaches it. And if tfinit is killed, the canary stops
them. A parent-death signal could not: it would be a second interrupt to an engine already saving.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from tfinit.core import invocation
from tfinit.records.directory import Keeper
from tfinit.system import tree
from tfinit.system.loop import Loop
from tfinit.system.portable import Received
from tfinit.system.spawn import fork
from tfinit.watch.canary_process import CanaryProcess, Line
from tfinit.watch.engine import Live

ANSWER_WITHIN = 0.25


class Canaries:
    """One canary for the engines in the command's process group, and one for all others.

    What reaches the first was sent to the group. What reaches the second, alone in a group of its
    own, was sent to every process in turn.
    """

    def __init__(self, loop: Loop, title: str, on_heard: Callable[[Received], None]) -> None:
        self._loop, self._title, self._on_heard = loop, title, on_heard
        self._by_group: dict[int, _Canary] = {}

    @property
    def pids(self) -> set[int]:
        return {canary.pid for canary in self._by_group.values()}

    def guard(self, live: Live, command_group: int, keeper: Keeper | None) -> None:
        keep = [keeper.fd] if keeper and keeper.fd is not None else []
        group = command_group if tree.group_of(live.process.pid) == command_group else 0
        if group not in self._by_group:
            self._by_group[group] = _Canary(self._loop, group, self._title, keep, self._on_heard)
        canary = self._by_group[group]
        canary.wards.append(live)
        rescue = invocation.is_rescue(live.run.operation)
        canary.line.send("guard", live.process, rescue, live.outer and live.outer.process)

    def entrust(self, live: Live, record: str) -> None:
        """Name the record to keep up if we are killed: none, if another tfinit will."""
        for canary in self._by_group.values():
            if live in canary.wards:
                canary.line.send("record", live.process, record)

    def forget(self, live: Live) -> None:
        for group, canary in list(self._by_group.items()):
            if live in canary.wards:
                canary.wards.remove(live)
                canary.line.send("forget", live.process)
                if not canary.wards:
                    self._by_group.pop(group).stop()

    def ask(self) -> None:
        """Return once they have reported all that reached them so far."""
        for canary in list(self._by_group.values()):
            canary.ask()


class _Canary:
    def __init__(
        self,
        loop: Loop,
        group: int,
        title: str,
        keep: list[int],
        on_heard: Callable[[Received], None],
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = fork(lambda: CanaryProcess(theirs, title, keep).run())
        with suppress(OSError):
            os.setpgid(self.pid, group)
        self.wards: list[Live] = []
        self.line = Line(ours)
        self._loop, self._on_heard = loop, on_heard
        self._unanswered = 0
        loop.watch(self.line.fd, self._listen)
        loop.children[self.pid] = lambda status: None

    def ask(self) -> None:
        self.line.send("ask")
        self._unanswered += 1
        deadline = time.monotonic() + ANSWER_WITHIN
        poll = select.poll()
        poll.register(self.line.fd, select.POLLIN)
        while self._unanswered and poll.poll(max(0, deadline - time.monotonic()) * 1000):
            self._listen()

    def stop(self) -> None:
        if self.pid in self._loop.children:
            os.kill(self.pid, signal.SIGKILL)
        self._loop.unwatch(self.line.fd)
        self.line.end.close()

    def _listen(self) -> None:
        messages = self.line.receive()
        if messages is None:
            self._unanswered = 0
            self._loop.unwatch(self.line.fd)
        for kind, *details in messages or ():
            if kind == "answer":
                self._unanswered -= 1
                continue
            number, keyboard, when = details
            for live in self.wards:
                if live.run.started <= when:
                    live.hear(number)
            self._on_heard(Received(number, keyboard))

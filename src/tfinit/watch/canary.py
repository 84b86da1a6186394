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

from tfinit.core.events import Signal, SignalHeard
from tfinit.system import tasks, tree
from tfinit.system.channel import Channel
from tfinit.system.portable import attempt, is_ready
from tfinit.system.spawn import fork
from tfinit.watch.canary_process import CanaryProcess
from tfinit.watch.engine import Engine

ANSWER_WITHIN = 0.25


class Canaries:
    """One canary for the engines in the command's process group, and one for all others.

    What reaches the first was sent to the group. What reaches the second, alone in a group of its
    own, was sent to every process in turn.
    """

    def __init__(self) -> None:
        self._by_group: dict[int, _Canary] = {}

    def guard(self, engine: Engine, command_group: int, title: str) -> None:
        group = command_group if tree.group_of(engine.process.pid) == command_group else 0
        if group not in self._by_group:
            self._by_group[group] = _Canary(group, title)
        canary, outer = self._by_group[group], engine.outer and engine.outer.process
        canary.engines.append(engine)
        canary.channel.send("guard", engine.process, engine.is_rescue, outer)

    def entrust(self, engine: Engine, record: tuple[str, str] | None, fd: int | None) -> None:
        """Name the directory and record to keep up if we are killed, and share the life file."""
        for canary in self._by_group.values():
            if engine in canary.engines:
                canary.channel.send("record", engine.process, record, fd=fd)

    def forget(self, engine: Engine) -> None:
        for group, canary in list(self._by_group.items()):
            if engine in canary.engines:
                canary.engines.remove(engine)
                canary.channel.send("forget", engine.process)
                if not canary.engines and self._by_group.pop(group).pid in tasks.helpers():
                    os.kill(canary.pid, signal.SIGKILL)

    def ask(self) -> None:
        """Return once they have reported all that reached them so far."""
        for canary in self._by_group.values():
            canary.ask()


class _Canary:
    def __init__(self, group: int, title: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = fork(lambda: CanaryProcess(theirs.fileno(), title).run())
        attempt(os.setpgid, self.pid, group)
        self.engines: list[Engine] = []
        self.channel = Channel(ours.detach())
        self._unanswered = 0
        tasks.helpers()[self.pid] = []
        tasks.start(self.channel.listen(self._on_message), "service")

    def ask(self) -> None:
        self._unanswered += self.channel.send("ask")
        deadline = time.monotonic() + ANSWER_WITHIN
        while self._unanswered and self.channel.open:
            if not is_ready(self.channel.fd, select.POLLIN, max(0, deadline - time.monotonic())):
                return
            for message in self.channel.receive():
                self._on_message(*message)

    def _on_message(self, kind: str, number: int = 0, typed: bool = False, at: float = 0) -> None:
        if kind == "answer":
            self._unanswered -= 1
        elif self.engines:
            for engine in self.engines:
                if engine.run.started <= at:
                    engine.hear(number)
            tasks.post(SignalHeard(Signal(number, typed)))

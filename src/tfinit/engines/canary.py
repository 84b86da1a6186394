"""The helper process that stands beside engines, and only exists while they do.

It has two jobs. A signal does not say whether it was sent to one process or to many, so the canary
sits where the engines sit and reports what reaches it. And if tfinit is killed, the canary stops
them. A parent-death signal could not: it would be a second interrupt to an engine already saving.
If tfinit was copying an engine's output, the canary then goes on with that, and with the journal.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from tfinit.core.events import Signal, SignalHeard
from tfinit.core.process import ProcessInfo
from tfinit.engines.canary_process import CanaryProcess
from tfinit.engines.engine import Engine
from tfinit.system import host, tasks, tree
from tfinit.system.channel import Channel
from tfinit.system.portable import attempt, is_ready
from tfinit.system.spawn import close_all_but, fork

if TYPE_CHECKING:
    from tfinit.system.taps import Tap

ANSWER_WITHIN = 0.25
TO_START = 0.02  # until a new one listens
TO_SET_UP = 0.03  # before that, a signal simply kills an engine
TO_NOTICE = 0.5  # from a signal's arrival to the beginning of the stop, at most
_SIGNALS: set[int] = {signal.SIGINT, signal.SIGTERM}


class Post(NamedTuple):
    """Where a canary sits, so that the same signals reach it as reach its engines."""

    group: int | None  # the command's; or none, to hear only a signal to every process
    is_our_child: bool  # or a grandchild, to miss a signal to all our children

    def place(self, pid: int) -> None:
        # Group 0 has its leader outside our PID namespace. It can be inherited, but not joined.
        if self.group != 0:
            attempt(os.setpgid, pid, self.group or 0)


class Canaries:
    def __init__(self, taps: "Sequence[Tap]") -> None:
        self._taps = taps
        self._by_post: dict[Post, _Canary] = {}
        self._entrusted: dict[Engine, tuple[tuple[str, str] | None, int | None]] = {}

    def guard(self, engine: Engine, command_group: int | None, title: str) -> None:
        group = command_group if tree.group_of(engine.process.pid) == command_group else None
        born = time.monotonic() - (time.time() - engine.run.started)
        self._guard(engine, Post(group, engine.parent == os.getpid()), title, born + TO_SET_UP)

    def _guard(self, engine: Engine, post: Post, title: str, since: float) -> None:
        engine.unguarded = since, inf
        if post not in self._by_post:
            self._by_post[post] = _Canary(post, title, self._taps)
        canary, outer = self._by_post[post], engine.outer and engine.outer.process
        canary.engines.append(engine)
        canary.channel.send("guard", engine.process, engine.is_rescue, outer)
        # If it is slow to answer, what waits for it may be from before this engine.
        if len(canary.engines) > 1 and canary.pending():
            canary.ask(newcomer=engine)
        is_pending = since < time.monotonic() and _SIGNALS & signal.sigpending()
        engine.unguarded = since, time.monotonic() + (TO_NOTICE if is_pending else TO_START)
        if engine in self._entrusted:
            self.entrust(engine, *self._entrusted[engine])

    def replace_dead(self) -> None:
        for post, canary in list(self._by_post.items()):
            if not canary.channel.open:
                del self._by_post[post]
                for engine in canary.engines:
                    self._guard(engine, post, canary.title, time.monotonic() - TO_NOTICE)

    def count_sweep(self, walk: Sequence[ProcessInfo]) -> None:
        """How many processes a signal to each, by rising pid, passes up to an engine's canary."""
        pids = [*(info.process.pid for info in walk), *tasks.helpers()]
        for post, canary in self._by_post.items():
            count = sum(pid <= canary.pid for pid in pids) + (not post.is_our_child)
            for engine in canary.engines:
                engine.sweep = count

    def entrust(self, engine: Engine, record: tuple[str, str] | None, fd: int | None) -> None:
        """Name the directory and record to keep up if we are killed, and share the life file."""
        for canary in self._by_post.values():
            if engine in canary.engines:
                self._entrusted[engine] = record, fd
                canary.channel.send("record", engine.process, record, fd=fd)

    def forget(self, engine: Engine) -> None:
        self._entrusted.pop(engine, None)
        for post, canary in list(self._by_post.items()):
            if engine in canary.engines:
                canary.engines.remove(engine)
                canary.channel.send("forget", engine.process)
                if not canary.engines:
                    self._by_post.pop(post).dismiss()

    def ask(self) -> None:
        """Return once they have reported all that reached them so far."""
        for canary in self._by_post.values():
            canary.ask()


class _Canary:
    def __init__(self, post: Post, title: str, taps: "Sequence[Tap]") -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = fork(lambda: _sit(post, theirs.fileno(), title, taps))
        post.place(self.pid)
        self.engines: list[Engine] = []
        self.channel, self.title = Channel(ours.detach()), title
        self._post, self._unanswered = post, 0
        self._reader = self.pid if post.is_our_child else 0  # the process that reads the signals
        self._counted: set[int] = set()  # from outside, while it got no CPU to report them
        tasks.helpers()[self.pid] = []
        tasks.start(self.channel.listen(self._on_message), "service")

    def dismiss(self) -> None:
        attempt(self.channel.end.shutdown, socket.SHUT_RDWR)  # with nothing to guard, it exits
        if self._post.is_our_child and self.pid in tasks.helpers():
            os.kill(self.pid, signal.SIGKILL)

    def ask(self, newcomer: Engine | None = None) -> None:
        is_stuck = bool(self._unanswered)  # then it must not hold us up again
        self._unanswered += self.channel.send("ask")
        deadline = time.monotonic() + (0 if is_stuck else ANSWER_WITHIN)
        while self._unanswered and self.channel.open:
            if not is_ready(self.channel.fd, select.POLLIN, max(0, deadline - time.monotonic())):
                return self._count_pending(newcomer)
            for message in self.channel.receive():
                self._on_message(*message)

    def pending(self) -> set[int]:
        """The signals that have reached it, and that it has not read nor we counted."""
        if not self._reader and (below := attempt(tree.below, self.pid)):
            self._reader = below[0].process.pid
        uncounted = _SIGNALS - self._counted if self._reader else ()
        return {number for number in uncounted if host.has_pending(self._reader, number)}

    def _count_pending(self, newcomer: Engine | None) -> None:
        for number in self.pending():
            self._counted.add(number)
            self._report(Signal(number), [one for one in self.engines if one is not newcomer])

    def _on_message(self, kind: str, number: int = 0, typed: bool = False, at: float = 0) -> None:
        if kind == "answer":
            self._unanswered -= 1
        elif self.engines:
            reached = [engine for engine in self.engines if engine.run.started <= at]
            self._report(Signal(number, typed), [] if number in self._counted else reached)
            self._counted.discard(number)

    def _report(self, heard: Signal, reached: list[Engine]) -> None:
        for engine in reached:
            engine.hear(heard.number)
        tasks.post(SignalHeard(heard))


def _sit(post: Post, fd: int, title: str, taps: "Sequence[Tap]") -> None:
    post.place(0)
    if post.is_our_child:
        return CanaryProcess(fd, title, taps).run()
    child = fork(lambda: CanaryProcess(fd, title, taps).run())
    close_all_but([])
    host.retitle(title)
    os.waitpid(child, 0)

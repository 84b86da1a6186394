"""The helper process that stands beside engines, and only exists while they do.

It has two jobs. A signal does not say whether it was sent to one process or to many, so the canary
sits where the engines sit and reports what reaches it. And if tfinit is killed, the canary stops
them. A parent-death signal could not: it would be a second interrupt to an engine already saving.
If tfinit was copying an engine's output, the canary then goes on with that, and with the journal.

A sender in our own PID namespace may be signalling one process after another. So the interrupt
waits until such a sender would have got as far as the canary.
"""

import os
import signal
import time
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from tfinit.core import limits
from tfinit.core.events import SignalHeard
from tfinit.core.process import ProcessInfo
from tfinit.engines.canary_process import CanaryProcess
from tfinit.engines.engine import Engine
from tfinit.system import attempt, host, spawn, tasks, tree
from tfinit.system.channel import Channel, fork_with_line
from tfinit.system.taps import Tap

_SIGNALS: set[int] = {signal.SIGINT, signal.SIGTERM}


class Post(NamedTuple):
    """Where a canary sits, so that the same signals reach it as reach its engines."""

    group: int | None  # the command's, or None to hear only a signal that goes to every process
    is_our_child: bool  # or else our grandchild, which a signal to all our children misses

    def place(self, pid: int) -> None:
        # Group 0 has its leader outside our PID namespace. It can be inherited, but not joined.
        if self.group != 0:
            attempt(os.setpgid, pid, self.group or 0)


class Canaries:
    def __init__(self, taps: Sequence[Tap]) -> None:
        self._taps = taps
        self._by_post: dict[Post, _Canary] = {}
        self._entrusted: dict[Engine, tuple[tuple[str, str] | None, int | None]] = {}

    def guard(self, engine: Engine, command_group: int | None, title: str) -> None:
        group = command_group if tree.group_of(engine.process.pid) == command_group else None
        born = time.monotonic() - (time.time() - engine.run.started)
        self._guard(engine, Post(group, engine.parent == os.getpid()), title, born + limits.EXEC)

    def _guard(self, engine: Engine, post: Post, title: str, since: float) -> None:
        engine.unguarded = since, inf
        if post not in self._by_post:
            self._by_post[post] = _Canary(post, title, self._taps)
        canary, outer = self._by_post[post], engine.outer and engine.outer.process
        if canary.engines:  # a signal that it has yet to read came before this engine
            canary.count_pending()
        canary.engines.append(engine)
        canary.channel.send("guard", engine.process, engine.is_rescue, outer)
        is_pending = since < time.monotonic() and _SIGNALS & signal.sigpending()
        doubt = limits.SLOW_ANSWER if is_pending else limits.POLL
        engine.unguarded = since, time.monotonic() + doubt
        if engine in self._entrusted:
            self.entrust(engine, *self._entrusted[engine])

    def replace_dead(self) -> None:
        for post, canary in list(self._by_post.items()):
            if not canary.channel.open:
                del self._by_post[post]
                for engine in canary.engines:
                    self._guard(engine, post, canary.title, time.monotonic() - limits.SLOW_ANSWER)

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

    async def ask(self) -> None:
        """Wait until they have reported all that has reached them so far."""
        for canary, question in [(one, one.put_question()) for one in self._by_post.values()]:
            await canary.wait_for_answer(question)


class _Canary:
    def __init__(self, post: Post, title: str, taps: Sequence[Tap]) -> None:
        self.pid, self.channel = fork_with_line(lambda line: _sit(post, line, title, taps))
        post.place(self.pid)
        self.engines: list[Engine] = []
        self.title, self._post = title, post
        self._questions: list[float] = []  # when we put those that it has not answered
        self._reader = self.pid if post.is_our_child else 0  # the process that reads the signals
        self._counted: set[int] = set()  # we counted these while it had no CPU to report them
        tasks.helpers()[self.pid] = []
        tasks.start(self.channel.listen(self._on_message), "service")

    def dismiss(self) -> None:
        self.channel.hang_up()  # with nothing to guard, it then exits
        if self._post.is_our_child and self.pid in tasks.helpers():
            os.kill(self.pid, signal.SIGKILL)

    def put_question(self) -> float:
        now = time.monotonic()
        self._questions += [now] * self.channel.send("ask")
        return now

    async def wait_for_answer(self, question: float) -> None:
        def is_answered() -> bool:
            return question not in self._questions or not self.channel.open

        # One that is stuck on an earlier question must not hold us up again.
        due = min([question, *self._questions]) + limits.ANSWER
        if not await tasks.until(is_answered, due - time.monotonic()):
            self.count_pending()
            for message in self.channel.receive():
                self._on_message(*message)

    def count_pending(self) -> None:
        """Count the signals that have reached it and that it has not read."""
        if not self._reader and (below := attempt(tree.below, self.pid)):
            self._reader = below[0].process.pid
        for number in _SIGNALS - self._counted if self._reader else ():
            if host.has_pending(self._reader, number):
                self._counted.add(number)
                self._report(SignalHeard(number), self.engines)

    def _on_message(self, kind: str, number: int = 0, typed: bool = False, at: float = 0) -> None:
        if kind == "answer":
            del self._questions[0]
        elif self.engines:
            reached = [engine for engine in self.engines if engine.run.started <= at]
            self._report(SignalHeard(number, typed), [] if number in self._counted else reached)
            self._counted.discard(number)

    def _report(self, heard: SignalHeard, reached: list[Engine]) -> None:
        for engine in reached:
            engine.hear(heard.number)
        tasks.post(heard)


def _sit(post: Post, line: Channel, title: str, taps: Sequence[Tap]) -> None:
    post.place(0)
    if post.is_our_child:
        return CanaryProcess(line, title, taps).run()
    child = spawn.fork(lambda: CanaryProcess(line, title, taps).run())
    spawn.close_all_but([])
    host.retitle(title)
    os.waitpid(child, 0)

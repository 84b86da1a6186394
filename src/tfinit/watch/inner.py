"""One tfinit below another. The innermost owns a run: it signals, records and settles it.

An outer tfinit that finds an engine calls each tfinit in between. It sends them its settings, its
deadline and the steps of its stop. They send news of each run, and its verdict. With the news comes
their locked life file, so that the outer one can go on with the same record if they die.
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfinit.core.holder import Holder
from tfinit.core.run import Run
from tfinit.core.settings import Policy
from tfinit.locks.settle import Outcome
from tfinit.outputs.report import Verdict
from tfinit.records.directory import Keeper
from tfinit.records.format import run_from_json, run_to_json
from tfinit.supervisor import sockets as door
from tfinit.system import system, tree
from tfinit.system.loop import Loop
from tfinit.system.portable import Process

LARGEST = 1 << 17


class Link:
    """Whole JSON messages, each with at most one descriptor. Sending never waits."""

    def __init__(self, loop: Loop, fd: int, on_message: Callable[..., None]) -> None:
        self.open = True
        self._loop, self._on_message = loop, on_message
        self._end = socket.socket(fileno=fd)
        self._end.setblocking(False)
        self.pid, self.uid = door.peer(self._end)
        loop.watch(fd, self.listen)

    def send(self, *message: object, fd: int | None = None) -> bool:
        with suppress(OSError):
            socket.send_fds(self._end, [json.dumps(message).encode()], [] if fd is None else [fd])
            return True
        return False

    def listen(self) -> None:
        while self.open:
            try:
                data, fds, _, _ = socket.recv_fds(self._end, LARGEST, 1)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it died with our words unread; its own still follow
                continue
            for fd in fds:
                os.set_inheritable(fd, False)
            if data:
                self._on_message(*json.loads(data), *fds)
            else:
                self.open = False
                self._loop.unwatch(self._end.fileno())
                self._end.close()


def verdict_to_json(verdict: Verdict) -> list[Any]:
    return [run_to_json(verdict.run), *verdict[1:]]


def _verdict_from_json(given: list[Any]) -> Verdict:
    run, (lock, why, lock_id, holder, manual), *rest = given
    outcome = Outcome(lock, why, lock_id, holder and Holder(*holder), manual)
    return Verdict(run_from_json(run), outcome, *rest)


class Inner:
    """A tfinit below us. Without a link, as in another network namespace, it tells us nothing."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.link: Link | None = None
        self.news: dict[str, Run] = {}  # of the runs that it has not settled, by their keys
        self.verdicts: dict[str, Verdict | None] = {}  # None if it never saw that run
        self.steps_taken: set[tuple[str, str]] = set()
        self.keeper: Keeper | None = None
        self.policy: Policy = "own"
        self.slow = False  # it has let a step wait
        self.shares_our_log = False
        with suppress(OSError):
            theirs = system.descriptor_path(process.pid, 2) or ""
            self.shares_our_log = os.path.samestat(os.stat(theirs), os.fstat(2))

    @property
    def alive(self) -> bool:
        if system.presence(self.process) != "gone":
            return True
        if self.link:
            self.link.listen()  # for its last words
        return False

    @property
    def reachable(self) -> bool:
        return bool(self.link and self.link.open)

    def disowns(self, key: str) -> bool:
        """Whether it has died without a verdict on that run, or says that it knows none such."""
        alive = self.alive
        return self.verdicts[key] is None if key in self.verdicts else not alive

    def send(self, *message: object) -> bool:
        return bool(self.link and self.link.send(*message))

    def on_message(self, kind: str, *details: Any) -> None:
        if kind == "news":
            run = run_from_json(details[0])
            self.news[run.key], self.policy = run, details[1]
            self.verdicts.pop(run.key, None)
            if details[3:]:
                self._hold(details[2][0], details[2][1], details[3])
        elif kind == "took":
            self.steps_taken.add((details[0], details[1]))
        elif kind == "verdict":
            self.news.pop(details[0], None)
            self.verdicts[details[0]] = details[1] and _verdict_from_json(details[1])

    def _hold(self, state_dir: str, name: str, fd: int) -> None:
        if self.keeper:
            os.close(fd)
        else:
            self.keeper = Keeper(state_dir, name, fd)

    @property
    def may_inherit(self) -> bool:
        """Another user must not choose where we write."""
        return bool(self.link and self.link.uid == os.getuid())


class Inners:
    """``greeting`` is the first message to each."""

    def __init__(self, loop: Loop, greeting: Callable[[int], list[object]]) -> None:
        self.all: dict[Process, Inner] = {}
        self._loop, self._greeting = loop, greeting

    def above(self, parent: int) -> list[Inner]:
        """The tfinits from this process up to us, innermost first."""
        found = []
        while parent != os.getpid() and (sight := system.look(parent)):
            if inner := self.all.get(sight.process) or self._call(sight.process):
                found.append(inner)
            parent = sight.parent
        return found if parent == os.getpid() else []

    def tidy(self, in_use: set[Inner], keys: set[str]) -> None:
        """Forget what no run of ours needs. ``keys`` are those of the runs that we follow."""
        for process, inner in list(self.all.items()):
            inner.verdicts = {key: it for key, it in inner.verdicts.items() if key in keys}
            inner.steps_taken = {step for step in inner.steps_taken if step[0] in keys}
            if inner in in_use or inner.alive:
                continue
            # Its file has to stay locked for as long as an engine of its lives.
            if not any(tree.alive(Process(it.pid, it.born)) for it in inner.news.values()):
                del self.all[process]
                if inner.keeper and inner.keeper.fd is not None:
                    os.close(inner.keeper.fd)

    def _call(self, process: Process) -> Inner | None:
        end = door.call(process.pid, door.NESTING)
        if not end and not ((launch := system.launch(process.pid)) and tree.is_tfinit(launch.argv)):
            return None
        inner = self.all[process] = Inner(process)
        if end:
            inner.link = Link(self._loop, end.detach(), inner.on_message)
            inner.send(*self._greeting(process.pid))
        return inner

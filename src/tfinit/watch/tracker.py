"""The live engines: what is set up when one is found, done to it in a stop, and ended with it."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from tfinit.core import invocation
from tfinit.core.settings import Settings
from tfinit.core.stop import Do, Engine, Shutdown
from tfinit.outputs.report import Ledger, subject
from tfinit.supervisor.command import Command
from tfinit.supervisor.runs import Casework
from tfinit.system import log, system, tree
from tfinit.system.loop import Loop
from tfinit.system.pipes import Pipes
from tfinit.system.portable import Received, Sight
from tfinit.system.tasks import Tasks
from tfinit.watch.canary import Canaries
from tfinit.watch.engine import Live
from tfinit.watch.finder import Census
from tfinit.watch.inner import Inners, Link

OWNER_ANSWERS = 0.5  # a tfinit below that has not taken a step by then is stuck


class Surroundings(NamedTuple):
    """What the fleet needs from its supervisor."""

    settings: Settings
    environ: Mapping[str, str]
    loop: Loop
    tasks: Tasks
    ledger: Ledger
    shutdown: Shutdown
    command: Command | None
    walk: Callable[[], list[Sight]]
    on_heard: Callable[[Received], None]
    on_reader_lost: Callable[[], None]


class Fleet:
    def __init__(self, around: Surroundings) -> None:
        self.command_was_engine = False
        self._loop, self._command, self._walk = around.loop, around.command, around.walk
        self._shutdown, self._ledger = around.shutdown, around.ledger
        title = " ".join(("canary", *(self._command.program.argv if self._command else ())))
        self.canaries = Canaries(self._loop, title, around.on_heard)
        self._census = Census(around.settings.engines, around.environ, self._begin, self._dismiss)
        self._pipes = Pipes(self._loop, around.on_reader_lost)
        self.cases = Casework(
            around.settings,
            around.tasks,
            around.ledger,
            around.shutdown,
            self._census.runs,
            self._recount,
        )
        if not self._command:  # a standalone `prestop` has no time to lose
            self.cases.early.after = 0.0
        self._inners = Inners(self._loop, self._greeting)
        self._deadline_told = inf
        self._loop.on_exit = self._on_exit

    @property
    def live(self) -> list[Live]:
        return list(self._census.live.values())

    def engines(self) -> tuple[Engine, ...]:
        outers = {live.outer for live in self.live}
        return tuple(
            Engine(
                live.run.key,
                invocation.is_rescue(live.run.operation),
                live in outers,
                reading=live.wants_id and bool(live.run.seen_holding) and not self._command,
            )
            for live in self.live
        )

    def update(self, sights: list[Sight]) -> bool:
        """Take in one walk of the tree. True if it found an engine."""
        self._poll_for_ends()
        known = set(self._census.live)
        for live in self._census.take(sights):
            self._learned(live)
        return not known.issuperset(self._census.live)

    def tick(self) -> None:
        self._poll_for_ends()
        for live in self.live:
            live.count_interrupts()
            if live.look_for_prompt() or live.run.interrupts:
                self._learned(live)
            if live.inner:
                self._follow_owner(live)
            elif live.wants_id:
                self.cases.early.tick(live)
        self._pipes.check()
        self.cases.beat()
        if self._inners.all:
            self._tend_inners()

    def close(self) -> None:
        for live in self.live:
            self.canaries.forget(live)
        if self.cases.keeper:
            self.cases.keeper.close()

    # A stop

    def carry_out(self, do: Do, engine: str) -> tuple[str, str, dict[str, object]] | None:
        """Take one step against an engine. Returns the line to log, if it did anything."""
        live = next((live for live in self.live if live.run.key == engine), None)
        if live is None or not tree.alive(live.process):
            return None
        if live.inner and not live.inner.slow and live.inner.send("step", do.name, engine):
            live.steps_due[do.name] = time.monotonic() + OWNER_ANSWERS
            return None
        told = None
        if do is Do.INTERRUPT:
            sent = live.interrupt(1)
            return ("info", "interrupted the engine", subject(live.run)) if sent else None
        if do is Do.UNBLOCK:
            if self._pipes.unblock(live.pipes):
                told = "nobody reads the engine's output, so it is discarded"
        elif do is Do.KILL_PROVIDERS and live.kill_providers():
            told = "killed the engine's providers"
        elif do is Do.INTERRUPT_AGAIN and live.interrupt(2):
            told = "interrupted the engine again"
        elif do is Do.KILL:
            tree.send(live.process, signal.SIGKILL)
            told = "killed the engine"
        if not told:
            return None
        self.cases.forced = True
        live.run.forced = live.run.forced or time.time()
        self.cases.record(live)
        return "warning", told, subject(live.run)

    def after_ctrl_c(self, reached_our_group: bool) -> None:
        if reached_our_group and system.knows_keyboard:
            self.canaries.ask()
            for live in self.live:  # one that was found only just now has no canary to say so
                if not live.run.interrupts and tree.group_of(live.run.pid) == os.getpgrp():
                    live.hear(signal.SIGINT)

    def _recount(self, live: Live) -> None:
        self.canaries.ask()
        live.count_interrupts()

    # Tfinits below us

    def _greeting(self, pid: int) -> list[object]:
        settings = self.cases.settings
        state_dir = settings.state_dir if system.shares_our_mounts(pid) else None
        self._deadline_told = inf
        return ["settings", state_dir, settings.unlock, settings.no_early_probe]

    def _follow_owner(self, live: Live) -> None:
        key = live.run.key
        if live.inner and key not in live.inner.news and time.monotonic() > live.ask_owner_at:
            live.ask_owner_at = time.monotonic() + 1
            live.inner.send("ask", key)  # it may not take this program for an engine
        while live.inner and live.inner.disowns(key):
            live.take_over()
            self.cases.note(live)
            self._entrust(live)
            live.steps_due = dict.fromkeys(live.steps_due, 0.0)
        if live.learn_from_owner():
            self._learned(live)
            self.cases.note(live)
        for step, due in list(live.steps_due.items()):
            if live.inner and (live.run.key, step) in live.inner.steps_taken:
                del live.steps_due[step]
            elif time.monotonic() > due:
                del live.steps_due[step]
                if live.inner:
                    live.inner.slow = True
                self._take_step(Do[step], live.run.key)

    def _tend_inners(self) -> None:
        runs = self.cases.unsettled
        for inner in self._inners.all.values():
            for key, verdict in inner.verdicts.items():
                if verdict and key not in runs:  # perhaps of one that was too brief for us to see
                    self._ledger.note(verdict)
        self._inners.tidy({inner for live in runs.values() for inner in live.used}, set(runs))
        if (deadline := self._shutdown.times.finish) < self._deadline_told:
            self._deadline_told = deadline
            for inner in self._inners.all.values():
                inner.send("deadline", deadline - time.monotonic() - 0.1)

    # Tfinits above us

    def admit_outer(self, fd: int) -> None:
        link = Link(self._loop, fd, lambda *message: self._on_outer(link, *message))
        self.cases.outers.append(link)
        link.listen()

    def _on_outer(self, outer: Link, kind: str, *details: Any) -> None:
        cases = self.cases
        if kind == "settings":
            cases.inherit(*details)
            for live in list(cases.unsettled.values()):
                live.wants_id &= not cases.settings.no_early_probe
                cases.record(live)
                self._entrust(live)
        elif kind == "deadline":
            self._shutdown.limit(time.monotonic() + details[0])
        elif kind == "step" and details[1] in cases.unsettled:
            outer.send("took", details[1], details[0])
            self.canaries.ask()
            self._take_step(Do[details[0]], details[1])
        elif kind == "ask":
            self.update(self._walk())
            if details[0] not in cases.unsettled:
                settled = (it for it in self._ledger.verdicts.values() if it.run.key == details[0])
                cases.tell_verdict(details[0], next(settled, None))

    def _take_step(self, do: Do, engine: str) -> None:
        if line := self.carry_out(do, engine):
            log.emit(line[0], line[1], **line[2])

    def _entrust(self, live: Live) -> None:
        keeper = self.cases.keeper_of(live)
        covered = any(outer.open for outer in self.cases.outers)
        self.canaries.entrust(live, keeper.path(live.run) if keeper and not covered else "")

    # An engine's beginning

    def _begin(self, live: Live) -> None:
        run, keeper = live.run, self.cases.keeper
        if self._command:
            live.inners = self._inners.above(live.parent)
            live.used = tuple(live.inners)
        if run.locking:
            live.binary = system.open_executable(run.pid)
            live.wants_id = live.unsighted and not self.cases.settings.no_early_probe
        live.fd = system.open_process(live.process)
        if live.fd is not None:
            self._loop.watch(live.fd, lambda: self._on_gone(live))
        if run.locking or invocation.writes_state(run.operation):
            live.pipes = self._pipes.hold(run.pid)
        self.cases.open(live)
        with log.contained("start the canary"):
            self.canaries.guard(
                live, self._command.group if self._command else os.getpgrp(), keeper
            )
            self._entrust(live)
        log.debug("found an engine", pid=run.pid, **subject(run))

    def _learned(self, live: Live) -> None:
        self.cases.record(live)
        if live.run.seen_holding and not live.announced:
            live.announced = True
            self.cases.note(live)
            log.debug("saw the engine holding its lock", pid=live.run.pid)

    # Its end

    def _poll_for_ends(self) -> None:
        """Where there is no pidfd. Our own children are left to the reaper, which has more."""
        for live in self.live:
            unwatched = live.fd is None and live.parent != os.getpid()
            if unwatched and system.presence(live.process) == "gone":
                self._on_gone(live)

    def _on_gone(self, live: Live) -> None:
        self._loop.reap()  # if it is our child, this ends it
        if live.process in self._census.live:
            self._end(live, system.exit_status(live.process, live.fd))

    def _on_exit(self, pid: int, status: int) -> None:
        for live in self.live:
            # It comes to us only as an orphan.
            live.run.left_providers |= any(it.pid == pid for it in live.workers)
            if live.process.pid == pid:
                self._end(live, status)

    def _end(self, live: Live, status: int | None) -> None:
        del self._census.live[live.process]
        is_command = bool(self._command and self._command.pid == live.run.pid)
        self.command_was_engine |= is_command
        try:
            if live.run.seen_holding and status != 0:
                self._census.adopt_strays(live, self._walk())
                self.canaries.ask()  # for a signal that came just before
            live.end(status)
            self.cases.close(live, is_command)
        finally:
            self._let_go(live)  # last: a parent that sees the pipe close may remove the directory

    def _dismiss(self, shim: Live) -> None:
        self._let_go(shim)
        self.cases.drop(shim)

    def _let_go(self, live: Live) -> None:
        if live.fd is not None:
            self._loop.close(live.fd)
        self._pipes.let_go(live.pipes)
        self.canaries.forget(live)

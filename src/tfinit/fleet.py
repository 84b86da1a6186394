"""The live engines: what is set up when one is found, done to it in a stop, and ended with it."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from tfinit import log
from tfinit.casework import Casework
from tfinit.process import system, tree
from tfinit.process.command import Command
from tfinit.process.loop import Loop
from tfinit.process.pipes import Pipes
from tfinit.process.portable import Received, Sight
from tfinit.process.tasks import Tasks
from tfinit.report import Ledger, subject
from tfinit.runs import invocation
from tfinit.runs.canary import Canaries
from tfinit.runs.census import Census
from tfinit.runs.live import Live
from tfinit.settings import Settings
from tfinit.shutdown import Do, Engine, Shutdown

READ_ID_AFTER = 0.5  # a healthy engine is gone by then, and costs no probe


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
        self.forced = False
        self.last_crash = -inf
        self.command_was_engine = False
        self._loop, self._command, self._walk = around.loop, around.command, around.walk
        title = " ".join(("canary", *(self._command.program.argv if self._command else ())))
        self.canaries = Canaries(self._loop, title, around.on_heard)
        self._census = Census(around.settings.engines, around.environ, self._begin, self._dismiss)
        self._pipes = Pipes(self._loop, around.on_reader_lost)
        self._cases = Casework(
            around.settings, around.tasks, around.ledger, around.shutdown, self._census.runs
        )
        self._loop.on_exit = self._on_exit

    @property
    def live(self) -> list[Live]:
        return list(self._census.live.values())

    def engines(self) -> tuple[Engine, ...]:
        outers = {live.outer for live in self.live}
        return tuple(
            Engine(live.run.id, invocation.is_rescue(live.run.operation), live in outers)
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
            if live.run.interrupts and live.id_due is None:
                live.id_due = time.monotonic() + READ_ID_AFTER
            if live.id_due is not None and time.monotonic() >= live.id_due:
                self._read_id(live)
        self._pipes.check()
        if self._cases.keeper and self._census.live:
            with log.contained("show that the runs live"):
                self._cases.keeper.beat()

    def close(self) -> None:
        for live in self.live:
            self.canaries.forget(live)
        if self._cases.keeper:
            self._cases.keeper.close()

    # A stop

    def carry_out(self, do: Do, engine: str) -> tuple[str, str, dict[str, object]] | None:
        """Take one step against an engine. Returns the line to log, if it did anything."""
        live = next((live for live in self.live if live.run.id == engine), None)
        if live is None or not tree.alive(live.process):
            return None
        told = None
        if do is Do.INTERRUPT:
            sent = live.interrupt(1)
            return ("info", "interrupted the engine", subject(live.run)) if sent else None
        if do is Do.UNBLOCK:
            if self._pipes.unblock(live.pipes):
                told = "nobody reads the engine's output, so it is discarded"
            self._read_id(live)
        elif do is Do.KILL_PROVIDERS and live.kill_providers():
            told = "killed the engine's providers"
        elif do is Do.INTERRUPT_AGAIN and live.interrupt(2):
            told = "interrupted the engine again"
        elif do is Do.KILL:
            tree.send(live.process, signal.SIGKILL)
            told = "killed the engine"
        if not told:
            return None
        self.forced = True
        live.run.forced = live.run.forced or time.time()
        self._cases.record(live)
        return "warning", told, subject(live.run)

    def after_ctrl_c(self, reached_our_group: bool) -> None:
        if reached_our_group and system.knows_keyboard:
            self.canaries.ask()
            for live in self.live:  # one that was found only just now has no canary to say so
                if not live.run.interrupts and tree.group_of(live.run.pid) == os.getpgrp():
                    live.hear(signal.SIGINT)
        for live in self.live:
            self._read_id(live)  # the next press may come at any moment

    def _read_id(self, live: Live) -> None:
        def recount() -> None:
            self.canaries.ask()
            live.count_interrupts()

        live.id_due = inf
        self._cases.read_id(live, recount)

    # An engine's beginning

    def _begin(self, live: Live) -> None:
        run, keeper = live.run, self._cases.keeper
        live.fd = system.open_process(live.process)
        if live.fd is not None:
            self._loop.watch(live.fd, lambda: self._on_gone(live))
        if run.locking or invocation.writes_state(run.operation):
            live.pipes = self._pipes.hold(run.pid)
        self._cases.open(live)
        with log.contained("start the canary"):
            self.canaries.guard(
                live, self._command.group if self._command else os.getpgrp(), keeper
            )
        log.debug("found an engine", pid=run.pid, **subject(run))

    def _learned(self, live: Live) -> None:
        self._cases.record(live)
        if live.run.seen_holding and not live.announced:
            live.announced = True
            self._cases.note_running(live)
            log.debug("saw the engine holding its lock", pid=live.run.pid)

    # Its end

    def _poll_for_ends(self) -> None:
        """Where there is no pidfd. Our own children are left to the reaper, which has more."""
        for live in self.live:
            if live.fd is None and live.parent != os.getpid() and not tree.alive(live.process):
                self._on_gone(live)

    def _on_gone(self, live: Live) -> None:
        self._loop.reap()  # if it is our child, this ends it
        if live.process in self._census.live:
            self._end(live, system.exit_status(live.process, live.fd))

    def _on_exit(self, pid: int, status: int) -> None:
        for live in self.live:
            if live.process.pid == pid:
                self._end(live, status)

    def _end(self, live: Live, status: int | None) -> None:
        del self._census.live[live.process]
        is_command = bool(self._command and self._command.pid == live.run.pid)
        self.command_was_engine |= is_command
        try:
            if live.run.seen_holding and status != 0:
                self._census.adopt_strays(live, self._walk())
            live.end(status)
            if live.run.died and not live.run.forced:
                self.last_crash = time.monotonic()
            self._cases.close(live, is_command)
        finally:
            self._let_go(live)  # last: a parent that sees the pipe close may remove the directory

    def _dismiss(self, shim: Live) -> None:
        self._let_go(shim)
        self._cases.drop(shim)

    def _let_go(self, live: Live) -> None:
        if live.fd is not None:
            self._loop.close(live.fd)
        self._pipes.let_go(live.pipes)
        self.canaries.forget(live)

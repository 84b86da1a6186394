"""The live runs: what is set up when one is found, done to it in a stop, and begun at its end."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from tfinit import aftermath, log
from tfinit.locks import backends, ownership, release
from tfinit.locks.engine import learn_version
from tfinit.locks.release import Case, Outcome
from tfinit.process import system, tree
from tfinit.process.loop import Loop
from tfinit.process.pipes import Pipes, is_full
from tfinit.process.portable import Received, Sight
from tfinit.process.tasks import Task, Tasks
from tfinit.report import Ledger, Verdict, subject
from tfinit.runs import invocation, records
from tfinit.runs.canary import Canaries
from tfinit.runs.census import Census
from tfinit.runs.live import Live
from tfinit.settings import Settings
from tfinit.shutdown import Do, Engine

READ_ID_AFTER = 0.5  # a healthy engine is gone by then, and costs no probe
PATIENCE_AFTER_DEATH, PATIENCE = 30.0, 10.0  # with a backend that fails, if no deadline is nearer


class Surroundings(NamedTuple):
    """What the fleet needs from its supervisor."""

    settings: Settings
    environ: Mapping[str, str]
    loop: Loop
    tasks: Tasks
    ledger: Ledger
    command_pid: int
    command_group: int
    command_line: str
    walk: Callable[[], list[Sight]]
    deadline: Callable[[], float]
    on_heard: Callable[[Received], None]
    on_reader_lost: Callable[[], None]


class Fleet:
    def __init__(self, around: Surroundings) -> None:
        self.forced = False
        self.last_crash = -inf
        self.stopping = False
        self.command_was_engine = False
        self.canaries = Canaries(around.loop, f"canary {around.command_line}", around.on_heard)
        self._around = around
        self._census = Census(around.settings.engines, around.environ, self._begin, self._dismiss)
        self._live = self._census.live
        self._pipes = Pipes(around.loop, around.on_reader_lost)
        state_dir = around.settings.state_dir
        self._keeper = records.Keeper(state_dir) if state_dir else None
        around.loop.on_exit = self._on_exit

    @property
    def live(self) -> list[Live]:
        return list(self._live.values())

    def pids(self) -> set[int]:
        """Of the engines and all below them."""
        return {it.pid for live in self.live for it in (live.process, *live.members)}

    def engines(self) -> tuple[Engine, ...]:
        outers = [live.outer for live in self.live]
        return tuple(
            Engine(live.run.id, invocation.is_rescue(live.run.operation), live in outers)
            for live in self.live
        )

    def update(self, sights: list[Sight]) -> None:
        self._poll_for_ends()
        for live in self._census.take(sights):
            self._learned(live)

    def tick(self) -> None:
        self._poll_for_ends()
        for live in self.live:
            live.count_interrupts()
            live.in_stop |= self.stopping and invocation.is_rescue(live.run.operation)
            if live.look_for_prompt():
                self._learned(live)
            if live.run.interrupts and live.id_due is None:
                live.id_due = time.monotonic() + READ_ID_AFTER
            if live.run.interrupts:
                self._record(live)
            if live.id_due is not None and time.monotonic() >= live.id_due:
                self.read_id(live)
        self._pipes.check()
        if self._keeper and self._live:
            with log.contained("show that the runs live"):
                self._keeper.beat()

    def close(self) -> None:
        for live in self.live:
            self.canaries.forget(live)
        if self._keeper:
            self._keeper.close()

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
            self.read_id(live)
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
        self._record(live)
        return "warning", told, subject(live.run)

    def after_ctrl_c(self, reached_our_group: bool) -> None:
        if reached_our_group and system.knows_keyboard:
            self.canaries.ask()
            for live in self.live:  # one that was found only just now has no canary to say so
                if not live.run.interrupts and tree.group_of(live.run.pid) == os.getpgrp():
                    live.hear(signal.SIGINT)
        for live in self.live:
            self.read_id(live)  # the next press may come at any moment

    def read_id(self, live: Live) -> None:
        """Learn the lock's ID while the run holds it: after forcing, nothing else can tell."""
        live.id_due = inf
        run = live.run
        if run.seen_holding and not run.lock_id and not live.reading_id and run.interrupts < 2:
            self._around.tasks.add(self._read_id(live))

    def _read_id(self, live: Live) -> Task[None]:
        run, access = live.run, live.access
        patience = self._patience(PATIENCE)

        def deadline() -> float:
            # Only a probe that could leave a lock is worth waiting for once the run has ended.
            return patience() if run.ended is None or (client and client.takes_lock) else -inf

        client = release.client_for(run, access, deadline)
        if not client or not backends.TRAITS[client.access.type].names_holder:
            return
        live.reading_id = True
        try:
            self._around.tasks.add(learn_version(run, client.access, deadline))
            holder, _ = yield from client.read()
            yield from learn_version(run, client.access, deadline)
        finally:
            live.reading_id = False
        if not holder or not tree.alive(live.process):
            return
        # An engine outlives its unlock only when it is cancelled, or cannot write its last lines.
        self.canaries.ask()
        live.count_interrupts()
        still_held = run.interrupts < 2 and not any(map(is_full, live.pipes))
        if still_held and not ownership.misfit_of(run, holder):
            run.lock_id = holder.id
            self._record(live)
            self._note_running(live)
            log.debug("read the lock's ID", id=holder.id, **subject(run))

    # A run's beginning

    def _begin(self, live: Live) -> None:
        around, run = self._around, live.run
        live.fd = system.open_process(live.process)
        if live.fd is not None:
            around.loop.watch(live.fd, lambda: self._on_gone(live))
        if run.locking or invocation.writes_state(run.operation):
            live.pipes = self._pipes.hold(run.pid)
        self._record(live)
        with log.contained("start the canary"):
            keeper = self._keeper
            keep = [keeper.fd] if keeper and keeper.fd is not None else []
            self.canaries.guard(
                live, around.command_group, keeper.path(run) if keeper else "", keep
            )
        if self._keeper and run.locking and live.access:
            # Whoever recovers it may have another version.
            around.tasks.add(self._record_version(live))
        self._note_running(live)
        log.debug("found an engine", pid=run.pid, **subject(run))

    def _record_version(self, live: Live) -> Task[None]:
        if live.access:
            yield from learn_version(live.run, live.access, self._patience(PATIENCE))
        if self._live.get(live.process) is live:
            self._record(live)

    def _learned(self, live: Live) -> None:
        self._record(live)
        if live.run.seen_holding and not live.announced:
            live.announced = True
            self._note_running(live)
            log.debug("saw the engine holding its lock", pid=live.run.pid)

    def _note_running(self, live: Live) -> None:
        outcome = Outcome("unchecked", "the run takes no lock")
        if live.run.locking:
            outcome = release.unsettled(live.run, "the run had not ended", live.access)
        self._around.ledger.note(Verdict(live.run, outcome, live.run.state(upload_failed=False)))

    def _record(self, live: Live) -> None:
        if self._keeper and live.run.locking:
            with log.contained("write a run record"):
                self._keeper.write(live.run, live.members, live.providers)

    # A run's end

    def _poll_for_ends(self) -> None:
        """Where there is no pidfd. Our own children are left to the reaper, which has more."""
        for live in self.live:
            if live.fd is None and live.parent != os.getpid() and not tree.alive(live.process):
                self._on_gone(live)

    def _on_gone(self, live: Live) -> None:
        self._around.loop.reap()  # if it is our child, this ends it
        if live.process in self._live:
            self._end(live, system.exit_status(live.process, live.fd))

    def _on_exit(self, pid: int, status: int) -> None:
        for live in self.live:
            if live.process.pid == pid:
                self._end(live, status)

    def _dismiss(self, live: Live) -> None:
        self._let_go(live)
        self._around.ledger.drop(live.run)
        self._forget_record(live)

    def _let_go(self, live: Live) -> None:
        if live.fd is not None:
            self._around.loop.close(live.fd)
        self._pipes.let_go(live.pipes)
        self.canaries.forget(live)

    def _forget_record(self, live: Live) -> None:
        if self._keeper and live.run.locking:
            with log.contained("remove a run record"):
                self._keeper.remove(live.run)

    def _end(self, live: Live, status: int | None) -> None:
        del self._live[live.process]
        if live.run.seen_holding and status != 0:
            with log.contained("look for what an engine left"):
                self._census.adopt_strays(live, self._around.walk())
        live.end(status)
        self.command_was_engine |= live.run.pid == self._around.command_pid
        first = aftermath.first_verdict(live.run, self._around.settings.state_dir)
        self._let_go(live)
        if live.run.died and not live.run.forced:
            self.last_crash = time.monotonic()
        self._around.tasks.add(self._conclude(live, first))

    def _conclude(self, live: Live, verdict: Verdict) -> Task[None]:
        around, run = self._around, live.run
        stopped = bool(run.interrupts) or live.in_stop
        troubled = stopped or run.died
        failed = run.status is not None and not run.succeeded
        probe = run.locking and not run.never_began and (troubled or failed)
        deadline = self._patience(PATIENCE_AFTER_DEATH if run.died else PATIENCE)
        if probe:
            self._record(live)
            around.ledger.note(verdict)
            if run.died and run.seen_holding and live.access:  # side by side with the probe
                around.tasks.add(learn_version(run, live.access, deadline))
        all_dead = yield from aftermath.end_leftovers(live.members if troubled else ())
        # An engine that gave up by itself before it was seen with a lock has said why.
        ordinary = not troubled and not run.seen_holding
        if probe:
            case = Case(
                *(run, live.access, verdict.state, around.settings.unlock, all_dead),
                others=lambda: [other.run for other in self.live],
                deadline=deadline,
                save=lambda: self._record(live),
                retry=not ordinary,
                may_take_lock=troubled or run.pid == around.command_pid,
            )
            verdict = yield from aftermath.final_verdict(verdict, case)
            if ordinary and verdict.outcome.remains and not verdict.outcome.holder:
                verdict = verdict._replace(outcome=Outcome("unchecked", verdict.outcome.why))
        elif run.locking:
            why = "it was stopped before it began" if run.never_began else "no sign of failure"
            verdict = verdict._replace(outcome=Outcome("unchecked", why))
        around.ledger.note(verdict._replace(settled=time.time()))
        if ordinary or not verdict.outcome.remains:
            self._forget_record(live)
        elif self._keeper:
            self._keeper.leave(run)
        worrying = verdict.state == "errored" or (verdict.outcome.remains and not ordinary)
        if worrying or (troubled and run.operation in invocation.LOCKS_AS):
            verdict.say()

    def _patience(self, seconds: float) -> Callable[[], float]:
        limit = time.monotonic() + seconds
        return lambda: min(limit, self._around.deadline())

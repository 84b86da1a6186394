"""Settling the runs that a killed tfinit left on record."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import inf

from tfinit.core import liveness
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.ownership import NOT_YET, Circumstances
from tfinit.core.process import Process
from tfinit.core.run import Record, Run
from tfinit.core.run_events import ProblemFound, VerdictReached
from tfinit.core.stop import Stop
from tfinit.core.verdict import LockStatus, verdict_on
from tfinit.locks.case import Case
from tfinit.locks.settle import settle
from tfinit.records.store import LifeWatch, Store, note_end, note_outlived, retire
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import in_background, off_loop
from tfinit.terraform import access

PATIENCE = 30.0  # with a backend that fails
BEFORE_COMMAND = 10.0  # a record that cannot be settled costs every start this much
FOR_PROBE = 3.0  # of that, what a wait for proof leaves over
POLL = 0.05
LAST_SIGN = "a run's last sign of life"


@dataclass
class Recovery:
    store: Store
    environ: Mapping[str, str]
    stop: Stop
    runs_in_sight: Callable[[], list[Run]]
    on_demand: bool = False  # for `tfinit recover`, which has no command to hold up
    dry_run: bool = False
    accept: Collection[str] = ()
    unsettled: int = 0

    async def run(self) -> int:
        """Settle each record in a task of its own. Returns how many things there were to do."""
        limit = (self.stop.settings.grace or inf) if self.on_demand else BEFORE_COMMAND
        names = await off_loop(self.store.names)
        warnings = await off_loop(self.store.warnings) if self.accept else {}
        accepted = {name: record for name, record in warnings.items() if self.accepts(record.run)}
        self.unsettled += len(names) + len(accepted)
        for name, record in accepted.items():
            with log.contained("drop a warning"):
                if not self.dry_run:
                    await off_loop(self.store.remove, name)
                verb = "would drop" if self.dry_run else "dropped"
                log.info(f"{verb} the warning about run {record.run.id}", **record.run.label)
                self.unsettled -= 1
        started = [tasks.start(self._recover(name), "settle", limit) for name in names]
        while started and await tasks.until(lambda: started[-1].done):
            started.pop()
        if not self.dry_run and tasks.time_left() > POLL:
            await off_loop(self.store.tidy)
        return len(names) + len(accepted)

    def accepts(self, run: Run) -> bool:
        return "all" in self.accept or run.id in self.accept

    async def _recover(self, name: str) -> None:
        settled = False
        try:
            record = await off_loop(self.store.load, name)
            settled = await RecordedRun(self, name, record).recover()
        except FileNotFoundError:
            settled = True  # by somebody else
        except Exception as error:
            # The text of any other exception could quote a credential.
            kind = type(error)
            cause = error if kind is ValueError else f"tfinit failed ({kind.__name__})"
            problem = f"kept the record {name}: {getattr(error, 'strerror', None) or cause}"
            tasks.post(ProblemFound(problem))
            log.error(problem)
        self.unsettled -= settled


class RecordedRun(Case):
    _signs: Signs
    _life: Liveness

    def __init__(self, recovery: Recovery, name: str, record: Record) -> None:
        super().__init__(record.run, None, record.policy)
        self._recovery, self._store, self._name = recovery, recovery.store, name
        self._settings, self.dry_run = recovery.stop.settings, recovery.dry_run
        self._record = self._stored = record
        self._watch = LifeWatch(self._store, name)
        self._dead = False

    async def recover(self) -> bool:
        """True if nothing is left to do about its record."""
        await self._wait_for_proof()
        give_up = None
        try:
            if self._life.condition in ("dead", "unsure") and not self.dry_run:
                if not (give_up := await self._claim()) and not self.refusal:
                    return False
                await self._look()
            is_over = self._life.condition in ("dead", "unsure")
            return await self._conclude() if is_over else self._pass_over()
        finally:
            if give_up:
                in_background(give_up)

    def _may_wait(self, leaving: float = 0.0) -> bool:
        return self._recovery.stop.began is None and tasks.time_left() > leaving + 3 * POLL

    async def _look(self) -> None:
        self._stored, self._signs = await off_loop(self._watch.look)
        self._record, self.run = self._stored, self._stored.run
        self._life = liveness.judge(self._record, self._signs, self._settings.assume_dead_after)

    async def _wait_for_proof(self) -> None:
        on_demand, said = self._recovery.on_demand, False
        while True:
            await self._look()
            life, orphaned = self._life, self._life.condition == "orphaned"
            worth = life.proof_due or (on_demand and (life.provisional or orphaned))
            in_time = self._may_wait(0 if on_demand else FOR_PROBE)
            if not worth or not in_time or (orphaned and self.dry_run):
                return
            if not said:
                said, what = True, "an engine that outlived its tfinit" if orphaned else LAST_SIGN
                log.info(f"waiting for {what}", **self.run.label)
            if orphaned and self._signs.engine == "alive" and not life.proof_due:
                await self._see_it_end(Process(self.run.pid, self.run.born))
            await tasks.pause(POLL)

    async def _see_it_end(self, engine: Process) -> None:
        """In place of its canary, which is dead too."""
        fd, interrupts = host.open_process(engine), 0
        try:
            await off_loop(note_outlived, self._store, self._name)
            while host.presence(engine) != "gone":
                interrupts = max(interrupts, host.interrupts(engine))
                if not self._may_wait() or not await tasks.pause(POLL):
                    return
            status = host.exit_status(engine, fd)
            await off_loop(note_end, self._store, self._name, status, interrupts)
        finally:
            if fd is not None:
                os.close(fd)

    async def _claim(self) -> Callable[[], None] | None:
        """Two at once could each compare the ID, and the slower delete the next run's lock."""
        try:
            if not (give_up := await off_loop(self._store.claim, self._name)):
                log.info("another tfinit is settling a run; waiting", **self.run.label)
            while not give_up and self._may_wait() and await tasks.pause(POLL):
                give_up = await off_loop(self._store.claim, self._name)
            return give_up
        except OSError as error:
            self.refusal = f"two recoveries cannot be kept apart here ({error.strerror})"
            return None

    def _pass_over(self) -> bool:
        life, live = self._life, self._life.condition == "live"
        # A run beside us, under a tfinit that we can see, is nothing to speak of.
        beside_us = live and liveness.in_sight(self._record.place, self._signs.here)
        loud = self._recovery.on_demand or (self.run.seen_holding and not beside_us)
        line = f"left a live run and its lock alone: {life.why}"
        log.emit("info" if loud else "debug", line, **self.run.label)
        return live and not life.provisional

    async def _conclude(self) -> bool:
        life, record, settings = self._life, self._record, self._settings
        accepted = self._recovery.accepts(self.run)
        if life.condition == "dead":
            policy = "safe" if settings.unlock == "safe" else record.policy
            self._record = record._replace(accepted=record.accepted or accepted, policy=policy)
            await self.rescue_state(None if self.dry_run else self._store, self.run.started)
            await self.save()
            visible = liveness.in_sight(record.place, self._signs.here) and not self.dry_run
            self._dead = await tree.end_all(self.run.members if visible else ())
        self.policy = self._record.policy_with(settings.unlock)
        environ = self._recovery.environ
        self.access = await off_loop(access.for_record, self.run, environ, settings.engines)
        with tasks.patience(PATIENCE):
            lock = await settle(self)
        if lock.why == NOT_YET.why and not lock.holder and accepted:
            lock = LockStatus("free", "the backend holds no lock, and the run is accepted as dead")
        if (life.assumed and lock.lock_id) or (life.condition == "unsure" and lock.remains):
            lock = lock._replace(why=f"{lock.why}; {life.why}")
        verdict = verdict_on(self.run, lock, watched=False)
        verdict = verdict._replace(settled=time.time(), state_dir=settings.state_dir)
        tasks.post(VerdictReached(self.run.id, verdict, speak=True))
        if not self.dry_run and not lock.remains:
            await off_loop(retire, self._store, self._name, self._record._replace(run=self.run))
        return not lock.remains and lock.word != "unchecked"

    async def save(self) -> bool:
        record = self._record._replace(run=self.run)
        with log.contained("update a run record"):
            # One that is not shown dead may still be its own tfinit's to write.
            if self._life.condition == "dead" and not self.dry_run and record != self._stored:
                await off_loop(self._store.save, self._name, record)
                self._stored = record
            return True
        return False

    async def circumstances(self) -> Circumstances:
        others = await off_loop(self._recovery.runs_in_sight)
        return Circumstances(self._dead, liveness.source(self._record, self._signs), others)

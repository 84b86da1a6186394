"""One run on record: waiting for proof of its death, claiming it, and settling it."""

import os
import time
from collections.abc import Callable
from functools import partial

from tfinit.backends import identity
from tfinit.core import limits, liveness, risk
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.ownership import Circumstances
from tfinit.core.process import Process
from tfinit.core.reasons import Why, because
from tfinit.core.run import Observed, Record
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.engines.finder import runs_in_sight
from tfinit.journal import entries
from tfinit.locks.case import Case
from tfinit.locks.errand import Errand, keeps_children
from tfinit.locks.settle import settle
from tfinit.outputs import messages, wording
from tfinit.records.life import LifeWatch, note_end, note_outlived
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import acquire, in_background, off_loop


class RecordedRun(Case):
    _signs: Signs
    _life: Liveness

    def __init__(self, errand: Errand, name: str, record: Record) -> None:
        super().__init__(Observed(record.run), None, errand.dry_run)
        self._errand, self._store, self._name = errand, errand.store, name
        self._settings, self._watch = errand.stop.settings, LifeWatch(errand.store, name)
        self._record = self._stored = record
        self._dead = self.is_over = False
        self.is_releasing = False  # we have decided to unlock

    @property
    def _is_in_sight(self) -> bool:
        return liveness.in_sight(self._record.place, self._signs.here)

    def has_own_checkout(self) -> bool:
        run, init = self.run, host.look(1)
        # A new container can get the namespace number of a dead one, and files from its image.
        if not self._is_in_sight or (init and init.process.born > run.born):
            return False
        return bool(run.directory and run.ended and os.stat(run.directory).st_ctime <= run.ended)

    def before_unlock(self) -> None:
        if not self.is_releasing:
            self._allow(limits.OUTAGE)  # the command may need this very lock
        self.is_releasing = True
        super().before_unlock()

    def _allow(self, seconds: float) -> None:
        """Give it more time before a command starts. `tfinit recover` has its grace period."""
        if not self._errand.on_demand:
            tasks.extend(seconds)

    async def recover(self) -> bool:
        """True if nothing is left to do about its record."""
        await self._wait_for_proof()
        give_up = None
        try:
            if self._life.condition in ("dead", "unsure") and not self.dry_run:
                if not (give_up := await self._claim()) and not self.refusal:
                    return False
                await self._look()
            self.is_over = self._life.condition in ("dead", "unsure")
            return await self._conclude() if self.is_over else self._pass_over()
        finally:
            if give_up:
                in_background(give_up)

    def _may_wait(self, leaving: float = 0.0) -> bool:
        has_time = tasks.time_left() > leaving + 3 * limits.ALERT_POLL
        return self._errand.stop.began is None and has_time

    async def _look(self) -> None:
        self._stored, self._signs = await off_loop(self._watch.look)
        self._record, run = self._stored, self._stored.run
        is_trusted = self._store.is_trusted
        self.observed = Observed(run if is_trusted else identity.with_own_settings(run, None).run)
        self._life = liveness.judge(self._record, self._signs, self._settings.assume_dead_after)

    async def _wait_for_proof(self) -> None:
        on_demand, said, began = self._errand.on_demand, False, time.monotonic()
        while True:
            await self._look()
            life, orphaned = self._life, self._life.condition == "orphaned"
            stopping = self._is_stopping() and not self.dry_run
            # Where no lock keeps an apply out, only this wait can.
            is_unguarded = self._errand.admits and not risk.lock_outlasts(self.run)
            worth = life.proof_due or stopping or (on_demand and orphaned)
            worth |= life.provisional and (on_demand or is_unguarded)
            # A keeper needs a moment to notice that its step was killed, and to note that.
            is_near = life.condition == "live" and self._is_in_sight and not self.dry_run
            may_stop = on_demand and is_near and time.monotonic() < began + limits.DISK_WRITE
            if may_stop and not worth and await tasks.pause(limits.ALERT_POLL):
                continue
            in_time = self._may_wait(0 if on_demand else 3 * limits.PROBE)
            if not worth or not in_time or (orphaned and self.dry_run):
                return
            if not said:
                said = True
                log.info("waiting", messages.waiting_for(life, stopping), **self.run.label)
            if orphaned and self._signs.engine == "alive" and not life.proof_due:
                await self._see_it_end(Process(self.run.pid, self.run.born))
            await tasks.until(lambda: self._errand.stop.began is not None, self._store.poll)

    def _is_stopping(self) -> bool:
        """Whether its own tfinit is about to say what became of it, and we need to know."""
        errand, run = self._errand, self.run
        lately = time.time() < (run.interrupted or 0) + limits.ABANDONED_STOP
        has_let_go = errand.beside and errand.beside.run.seen_holding and run.seen_holding
        if self._life.condition != "live":
            return False
        if errand.admits:
            return bool(lately or run.ended or has_let_go)
        # A keeper goes on with its stop after the step that started it has been killed.
        return errand.on_demand and bool(lately or run.ended) and self._is_in_sight

    async def _see_it_end(self, engine: Process) -> None:
        """We do this in place of its canary, which is dead too."""
        fd, interrupts = host.open_process(engine), 0
        try:
            await off_loop(note_outlived, self._store, self._name)
            while host.presence(engine) != "gone":
                interrupts = max(interrupts, host.interrupts(engine))
                if not self._may_wait() or not await tasks.pause(limits.ALERT_POLL):
                    return
            status = host.exit_status(engine, fd)
            await off_loop(note_end, self._store, self._name, status, interrupts)
        finally:
            if fd is not None:
                os.close(fd)

    async def _claim(self) -> Callable[[], None] | None:
        """Two recoveries could each compare the ID, and the slower delete the next run's lock."""

        async def claim() -> Callable[[], None] | None:
            take = partial(self._store.claim, self._name)
            return await acquire(take, give_back=lambda late: late and late())

        try:
            if not (give_up := await claim()):
                log.info("waiting", "another tfinit is settling a run; waiting", **self.run.label)
            while not give_up and self._may_wait() and await tasks.pause(self._store.poll):
                give_up = await claim()
            return give_up
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self._store.is_trusted:
                raise  # it is settled
            self.refusal = because(Why.KEPT_WITHOUT_CLAIM, error.strerror or str(error))
            return None

    def _pass_over(self) -> bool:
        life, live = self._life, self._life.condition == "live"
        # A run beside us, under a tfinit that we can see, is nothing to speak of.
        is_beside_us = live and self._is_in_sight
        loud = self._errand.on_demand or (self.run.seen_holding and not is_beside_us)
        line = f"left a live run and its lock alone: {wording.words(life.why)}"
        log.emit("info" if loud else "debug", "run_alive", line, **self.run.label)
        return live and not life.provisional

    async def _conclude(self) -> bool:
        life, record, settings, errand = self._life, self._record, self._settings, self._errand
        accepted = errand.accepts(self.run)
        run, self.access = await off_loop(errand.way_to, record.run)
        policy = "safe" if settings.unlock == "safe" else record.policy
        self._record = record._replace(accepted=record.accepted or accepted, policy=policy)
        self.observed = Observed(run._replace(overruled=run.overruled or self._record.accepted))
        if life.condition == "dead":
            if run.directory == record.run.directory:
                await self.rescue_state(self._store, run.started)
            await self.save()
            self._dead = await self._end_children()
        self.policy = self._record.policy_with(settings.unlock)
        self.had_own = record.policy == "own"
        journal = await off_loop(entries.of_dead_run, self._store, self._name, record, self._signs)
        audit, began = self.audit(journal, self._store), time.monotonic()
        if not (errand.on_demand or errand.admits):  # a command waits, and may not need this state
            audit.patience = limits.RECOVERY / 2
        self._allow(limits.STATE_READ)
        await audit.before_release(self.policy == "safe")
        self._allow(time.monotonic() - began - limits.STATE_READ)
        await self.save()

        with tasks.within(limits.OUTAGE):
            lock = await self._settle(accepted)
        await self.learn_from(lock, audit)
        if lock.why is Why.NOT_YET and not lock.holder and accepted:
            lock = LockStatus("free", Why.ACCEPTED_AS_DEAD)
        if (life.assumed and lock.was_the_runs) or (life.condition == "unsure" and lock.remains):
            lock = lock._replace(life=life.why)
        verdict = Verdict(self.run, lock, time.time(), state_dir=self._store.path)
        errand.spoken_of[run.id] = verdict
        errand.tell(verdict)
        if lock.remains:
            await self.save()
        elif not self.dry_run:
            await off_loop(self._store.retire, self._name, self._to_store())
        could_check = run.locking and not run.backend_guessed and lock.why is not Why.SERVERS_RUN
        return not lock.remains and not (lock.word == "unchecked" and could_check)

    async def _end_children(self) -> bool:
        if self._store.is_trusted and self._is_in_sight and not self.dry_run:
            return await tree.end_all(self.run.members)
        return not keeps_children(self._store, self._record, self._signs)

    async def _settle(self, accepted: bool) -> LockStatus:
        if self.run.executes == "server":
            return LockStatus("unchecked", Why.SERVERS_RUN)
        if not self.run.locking and self._life.condition == "unsure" and not accepted:
            return LockStatus("unknown", Why.TAKES_NONE_BUT_MAY_LIVE)
        if not self.run.locking:
            return LockStatus("unchecked", Why.TAKES_NO_LOCK)
        if not (self.access or self._store.is_trusted):
            # No command is offered, since the record could have forged it.
            return LockStatus("unknown", Why.NOT_OUR_STATE)
        if (ours := self._errand.beside) and await self._gets_lock(ours):
            is_same = self.access and not (self.access.doubt or self.run.backend_guessed)
            if is_same and (self._dead or self.run.seen_holding):
                return LockStatus("free", Why.TAKEN_BY_NEXT_RUN)
            self.may_take_lock = False
        return await settle(self)

    async def _gets_lock(self, ours: Case) -> bool:
        """A probe that takes the lock could fail our own engine, so the engine goes first."""
        client = await self.client()
        if not (client and client.takes_lock):
            return False
        await tasks.until(lambda: ours.run.seen_holding or ours.run.ended, 2 * limits.LOCKING)
        return bool(ours.run.seen_holding)

    def _to_store(self) -> Record:
        """With the run's own settings, not ours."""
        return self._record._replace(run=identity.with_settings_of(self._record.run, self.run))

    async def save(self) -> bool:
        record = self._to_store()
        with log.contained("update a run record"):
            # One that is not shown dead may still be its own tfinit's to write.
            is_ours = self._life.condition == "dead" or record.accepted
            if is_ours and not self.dry_run and record != self._stored:
                await off_loop(self._store.save, self._name, record)
                self._stored = record
            return True
        return False

    async def circumstances(self) -> Circumstances:
        others = await off_loop(runs_in_sight, self._settings.engines, self._errand.environ)
        return Circumstances(self._dead, liveness.source(self._record, self._signs), others)

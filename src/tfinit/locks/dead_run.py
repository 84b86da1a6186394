"""One run on record: waiting for proof of its death, claiming it, and settling it."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tfinit.backends import access
from tfinit.backends.base import Access
from tfinit.backends.client import probe_id_for
from tfinit.core import liveness
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.ownership import NOT_YET, Circumstances
from tfinit.core.process import Process
from tfinit.core.risk import lock_outlasts
from tfinit.core.run import Record, Run
from tfinit.core.run_events import VerdictReached
from tfinit.core.stop import Stop
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.journal.audit import Stocktake
from tfinit.locks.case import Case
from tfinit.locks.settle import RIVAL_PATIENCE, pending, settle
from tfinit.records.store import LifeWatch, Store, journal_of, note_end, note_outlived, retire
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import in_background, off_loop

PATIENCE = 30.0  # with a backend that fails
TO_FINISH = 30.0  # more, for a start that has begun to release a lock which its command may need
FOR_PROBE = 3.0  # what a wait for proof leaves over
FOR_STOP = 300.0  # as long as a keeper takes if it knows no grace period
POLL = 0.05
TO_HEAR_OF_STOP = 1.0  # for a keeper to notice that its step was killed, and note that
NOT_HERE = "a Lease is settled only with the backend settings of its state and its locks"
LAST_SIGN = "a run's last sign of life"


class Errand:
    """What a recovery is asked for."""

    def __init__(
        self,
        store: Store,
        environ: Mapping[str, str],
        stop: Stop,
        runs_in_sight: Callable[[], list[Run]],
        *,
        spoken_of: set[str] | None = None,  # the IDs of the runs that the log has had
        on_demand: bool = False,  # for `tfinit recover`, which has no command to hold up
        dry_run: bool = False,
        accept: Collection[str] = (),
        admits: bool = False,  # an apply waits to hear whether it may go ahead
        own: access.Own | None = None,  # the state that we have settings for
        beside: Case | None = None,  # the run of ours that is about to lock it
    ) -> None:
        self.store, self.environ, self.stop = store, environ, stop
        self.runs_in_sight = runs_in_sight
        self.spoken_of = set() if spoken_of is None else spoken_of
        self.on_demand, self.dry_run, self.accept = on_demand, dry_run, accept
        self.admits, self.own, self.beside = admits, own, beside

    @property
    def is_for_all(self) -> bool:
        """Otherwise the store has other states' records too, which we pass over."""
        return self.on_demand or not self.own or not self.store.is_trusted

    def concerns(self, run: Run) -> bool:
        """A start sees only to the state that it is about to use. This may read files."""
        return self.is_for_all or bool(self.own and access.is_same_state(run, self.own))

    def accepts(self, run: Run) -> bool:
        return "all" in self.accept or run.id in self.accept


def way_to(
    store: Store,
    run: Run,
    environ: Mapping[str, str],
    globs: tuple[str, ...],
    own: access.Own | None,
) -> access.Own:
    """A recorded run as we may act on it, and the way to its lock."""
    if store.is_trusted:
        environ = own[1].environ if own and own[1] else environ
        return run, access.for_record(run, environ, globs, own and own[0].directory)
    # A lock under a probe's ID is given back unjudged, so that ID is not the record's to say.
    if run.probe_id:
        run = run._replace(probe_id=probe_id_for(run._replace(probe_id=None)))
    return access.with_own_settings(run, own)


def keeps_children(store: Store, record: Record, signs: Signs) -> bool:
    """Nothing is killed on the word of a store that is not trusted."""
    if store.is_trusted or not liveness.in_sight(record.place, signs.here):
        return False
    return any(host.presence(member) != "gone" for member in record.run.members)


class RecordedRun(Case):
    _signs: Signs
    _life: Liveness

    def __init__(self, recovery: Errand, name: str, record: Record) -> None:
        super().__init__(record.run, None, record.policy)
        self._recovery, self._store, self._name = recovery, recovery.store, name
        self._settings, self.dry_run = recovery.stop.settings, recovery.dry_run
        self._record = self._stored = record
        self._watch = LifeWatch(self._store, name)
        self._dead = self.is_over = False

    @property
    def releasing(self) -> bool:
        return bool(self._learned.get("unlock_sent"))

    @property
    def _is_in_sight(self) -> bool:
        return liveness.in_sight(self._record.place, self._signs.here)

    def has_own_checkout(self) -> bool:
        run, init = self.run, host.look(1)
        # A new container can get the namespace number of a dead one, and files from its image.
        if not self._is_in_sight or (init and init.process.born > run.born):
            return False
        return bool(run.directory and run.ended and os.stat(run.directory).st_ctime <= run.ended)

    def learn(self, **facts: Any) -> None:
        if facts.get("unlock_sent") and not self.releasing:
            self._allow(TO_FINISH)
        super().learn(**facts)

    def _allow(self, seconds: float) -> None:
        """More time before a command starts. `tfinit recover` has its grace period."""
        if not self._recovery.on_demand:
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
        return self._recovery.stop.began is None and tasks.time_left() > leaving + 3 * POLL

    async def _look(self) -> None:
        self._stored, self._signs = await off_loop(self._watch.look)
        self._record, self.run = self._stored, self._stored.run
        if not self._store.is_trusted:
            self.run, _ = access.with_own_settings(self.run, None)
        self._life = liveness.judge(self._record, self._signs, self._settings.assume_dead_after)

    async def _wait_for_proof(self) -> None:
        on_demand, said, began = self._recovery.on_demand, False, time.monotonic()
        while True:
            await self._look()
            life, orphaned = self._life, self._life.condition == "orphaned"
            stopping = self._is_stopping() and not self.dry_run
            # With no lock to keep an apply out, only this can.
            is_unguarded = self._recovery.admits and not lock_outlasts(self.run)
            worth = life.proof_due or stopping or (on_demand and orphaned)
            worth |= life.provisional and (on_demand or is_unguarded)
            is_near = life.condition == "live" and self._is_in_sight and not self.dry_run
            may_stop = on_demand and is_near and time.monotonic() < began + TO_HEAR_OF_STOP
            if may_stop and not worth and await tasks.pause(POLL):
                continue
            in_time = self._may_wait(0 if on_demand else FOR_PROBE)
            if not worth or not in_time or (orphaned and self.dry_run):
                return
            if not said:
                said, what = True, "an engine that outlived its tfinit" if orphaned else LAST_SIGN
                what = "a run that is stopping" if stopping else what
                what = "a deleted pod's token to lapse" if "token" in life.why else what
                log.info("waiting", f"waiting for {what}", **self.run.label)
            if orphaned and self._signs.engine == "alive" and not life.proof_due:
                await self._see_it_end(Process(self.run.pid, self.run.born))
            await tasks.until(lambda: self._recovery.stop.began is not None, self._store.poll)

    def _is_stopping(self) -> bool:
        """Whether its own tfinit is about to say what became of it, and we need to know."""
        recovery, run = self._recovery, self.run
        lately = time.time() < (run.interrupted or 0) + FOR_STOP
        has_let_go = recovery.beside and recovery.beside.run.seen_holding and run.seen_holding
        if self._life.condition != "live":
            return False
        if recovery.admits:
            return bool(lately or run.ended or has_let_go)
        # A keeper goes on with its stop after the step that started it has been killed.
        return recovery.on_demand and bool(lately or run.ended) and self._is_in_sight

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
                log.info("waiting", "another tfinit is settling a run; waiting", **self.run.label)
            while not give_up and self._may_wait() and await tasks.pause(self._store.poll):
                give_up = await off_loop(self._store.claim, self._name)
            return give_up
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self._store.is_trusted:
                raise  # it is settled
            self.refusal = f"two recoveries cannot be kept apart here ({error.strerror or error})"
            return None

    def _pass_over(self) -> bool:
        life, live = self._life, self._life.condition == "live"
        # A run beside us, under a tfinit that we can see, is nothing to speak of.
        beside_us = live and self._is_in_sight
        loud = self._recovery.on_demand or (self.run.seen_holding and not beside_us)
        line = f"left a live run and its lock alone: {life.why}"
        log.emit("info" if loud else "debug", "run_alive", line, **self.run.label)
        return live and not life.provisional

    async def _conclude(self) -> bool:
        life, record, settings = self._life, self._record, self._settings
        accepted, recovery = self._recovery.accepts(self.run), self._recovery
        way = self._store, record.run, recovery.environ, settings.engines, recovery.own
        self.run, self.access = await off_loop(way_to, *way)
        policy = "safe" if settings.unlock == "safe" else record.policy
        self._record = record._replace(accepted=record.accepted or accepted, policy=policy)
        self.learn(overruled=self.run.overruled or self._record.accepted)
        if life.condition == "dead":
            if self.run.directory == record.run.directory:
                await self.rescue_state(self._store, self.run.started)
            await self.save()
            self._dead = await self._end_children()
        self.policy = self._record.policy_with(settings.unlock)
        journal = await off_loop(journal_of, self._store, self._name, record, self._signs)
        stocktake = Stocktake(self, journal, self._store)
        began = time.monotonic()
        await stocktake.before_release()
        self._allow(time.monotonic() - began)
        await self.save()
        with tasks.patience(PATIENCE):
            lock = await self._settle(accepted)
        self.learn_from(lock, journal)
        await stocktake.after_release()
        if lock.why == NOT_YET.why and not lock.holder and accepted:
            lock = LockStatus("free", "the backend holds no lock, and the run is accepted as dead")
        if (life.assumed and lock.lock_id) or (life.condition == "unsure" and lock.remains):
            lock = lock._replace(why=f"{lock.why}; {life.why}")
        verdict = Verdict(self.run, lock, time.time(), state_dir=self._store.path)
        recovery.spoken_of.add(self.run.id)
        tasks.post(VerdictReached(self.run.id, verdict, speak=True))
        if lock.remains:
            await self.save()
        elif not self.dry_run:
            await off_loop(retire, self._store, self._name, self._to_store())
        could_check = self.run.locking and not self.run.backend_guessed
        return not lock.remains and not (lock.word == "unchecked" and could_check)

    async def _end_children(self) -> bool:
        if self._store.is_trusted and self._is_in_sight and not self.dry_run:
            return await tree.end_all(self.run.members)
        return not keeps_children(self._store, self._record, self._signs)

    async def _settle(self, accepted: bool) -> LockStatus:
        if not self.run.locking and self._life.condition == "unsure" and not accepted:
            return LockStatus("unknown", "the run takes none, but may still be at work")
        if not self.run.locking:
            return pending(self.run, "").lock
        if not (self.access or self._store.is_trusted):
            return LockStatus("unknown", NOT_HERE)  # with no command, which it could have forged
        if (ours := self._recovery.beside) and await self._gets_lock(ours):
            is_same = self.access and not (self.access.doubt or self.run.backend_guessed)
            if is_same and (self._dead or self.run.seen_holding):
                return LockStatus("free", "the next run has taken it")
            self.may_take_lock = False
        return await settle(self)

    async def _gets_lock(self, ours: Case) -> bool:
        """Where a probe takes the lock, it could fail our own engine. So that goes first."""
        client = await self.client()
        if not (client and client.takes_lock):
            return False
        await tasks.until(lambda: ours.run.seen_holding or ours.run.ended, 2 * RIVAL_PATIENCE)
        return bool(ours.run.seen_holding)

    def way_to_lock(self) -> Access | None:
        return super().way_to_lock() if self._store.is_trusted else self.access

    def _to_store(self) -> Record:
        """With the run's own settings, not ours."""
        theirs = {name: getattr(self._record.run, name) for name in access.OWN}
        return self._record._replace(run=self.run._replace(**theirs))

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
        others = await off_loop(self._recovery.runs_in_sight)
        return Circumstances(self._dead, liveness.source(self._record, self._signs), others)

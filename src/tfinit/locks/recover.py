"""Settling the runs that a killed tfinit left on record."""

import errno
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from math import inf

from tfinit.core import backlog, liveness
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.ownership import NOT_YET, Circumstances
from tfinit.core.process import Process
from tfinit.core.run import Record, Run
from tfinit.core.run_events import ProblemFound, VerdictReached
from tfinit.core.stop import Stop
from tfinit.core.verdict import LockStatus, verdict_on
from tfinit.locks.case import Case
from tfinit.locks.settle import pending, settle
from tfinit.locks.stocktake import Stocktake
from tfinit.records.store import LifeWatch, Store, journal_of, note_end, note_outlived, retire
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import in_background, off_loop
from tfinit.terraform import access

PATIENCE = 30.0  # with a backend that fails
BEFORE_COMMAND = 10.0  # for records that were never refused
FOR_PROBE = 3.0  # of that, what a wait for proof leaves over
FOR_LIST = 3.0  # then the volume is taken to hang
FOR_RETRIES = 0.4
TO_WIND_UP = 2.0
AT_ONCE = 32
POLL = 0.05
ADVICE = "so a lock may still be held; see tfinit status, and try again with tfinit recover"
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
    _under_way: "dict[str, tuple[tasks.Task, list[RecordedRun]]]" = field(default_factory=dict)
    _unheard: set[str] = field(default_factory=set)  # chosen, but nothing has been said of them

    async def run(self) -> int:
        """Returns how many things there were to do."""
        limit = (self.stop.settings.grace or inf) if self.on_demand else BEFORE_COMMAND
        entries = await self._list()
        accepted = await self._drop_warnings() if self.accept else 0
        self.unsettled += len(entries)
        if self.on_demand:
            entries = [entry._replace(refusals=0) for entry in entries]
        first, again = backlog.choose(entries, time.time())
        self._unheard = {entry.name for entry in first + again}
        if resting := len(entries) - len(self._unheard):
            self._complain(f"{_runs(resting)} could not be settled earlier, {ADVICE}")
        ends, is_crowd = time.monotonic() + limit, len(first) > AT_ONCE
        with tasks.patience(limit):
            for entry in first:
                if await self._wait(lambda: len(self._under_way) < AT_ONCE):
                    self._start(entry.name, ends, not (is_crowd or entry.refusals))
        await self._wait(lambda: not self._under_way)
        if self.stop.began is None:
            await self._try_again([entry.name for entry in again])
        if self.stop.began is not None or not self._under_way:
            await self.wind_up()
        if self.stop.began is None and not self.dry_run:
            in_background(self.store.tidy)
        return len(entries) + accepted

    async def _list(self) -> list[backlog.Entry]:
        """A stop hardly waits for it."""
        found: list[list[backlog.Entry] | OSError] = []

        async def read() -> None:
            try:
                found.append(await off_loop(self.store.backlog))
            except OSError as error:
                found.append(error)

        tasks.start(read(), "service", inf if self.on_demand else FOR_LIST)
        await self._wait(lambda: bool(found))
        await tasks.until(lambda: found, FOR_LIST / 10)  # so that a healthy one is no alarm
        result = found[0] if found else OSError(errno.EINTR, "it had not answered before the stop")
        if isinstance(result, OSError):
            raise result
        return result

    async def _try_again(self, names: list[str]) -> None:
        """These go on beside the command, which waits only for a lock that is being released."""
        for name in names:
            self._start(name, time.monotonic() + BEFORE_COMMAND, retry=False, beside=True)
        with tasks.patience(FOR_RETRIES):
            await self._wait(lambda: not self._under_way)
        await self._wait(lambda: not any(case.releasing for case in self._cases()))

    async def wind_up(self) -> None:
        """At a stop or our exit. An unlock gets a moment, and a probe gives its lock back."""
        for task, cases in list(self._under_way.values()):
            for case in cases:
                case.retry, case.hope = False, 0.0
            if not any(case.releasing or case.run.probe_id for case in cases):
                task.cancel()
        started = [task for task, _ in self._under_way.values()]
        await tasks.until(lambda: all(task.done for task in started), TO_WIND_UP)
        await tasks.until(lambda: not any(case.run.probe_id for case in self._cases()))
        for task in started:
            task.cancel()
        if left := len(self._unheard):
            self._unheard.clear()
            self._complain(f"there was no time to check {_runs(left)}, {ADVICE}")
            await tasks.until(seconds=0)  # for that news to reach the report

    async def _wait(self, condition: Callable[[], bool]) -> bool:
        """False if a stop or the deadline came first."""
        await tasks.until(lambda: self.stop.began is not None or condition())
        return self.stop.began is None and tasks.time_left() > POLL

    def _start(self, name: str, deadline: float, retry: bool, beside: bool = False) -> None:
        """``beside`` the command, which does not wait for it, and whose lock it must not take."""
        cases: list[RecordedRun] = []
        work, seconds = self._recover(name, cases, retry, beside), deadline - time.monotonic()
        self._under_way[name] = tasks.start(work, "probe" if beside else "settle", seconds), cases

    def _cases(self) -> "list[RecordedRun]":
        return [case for _, cases in self._under_way.values() for case in cases]

    async def _drop_warnings(self) -> int:
        warnings = await off_loop(self.store.warnings)
        accepted = {name: record for name, record in warnings.items() if self.accepts(record.run)}
        self.unsettled += len(accepted)
        for name, record in accepted.items():
            with log.contained("drop a warning"):
                if not self.dry_run:
                    await off_loop(self.store.remove, name)
                verb = "would drop" if self.dry_run else "dropped"
                log.info(f"{verb} the warning about run {record.run.id}", **record.run.label)
                self.unsettled -= 1
        return len(accepted)

    def accepts(self, run: Run) -> bool:
        return "all" in self.accept or run.id in self.accept

    async def _recover(
        self, name: str, cases: "list[RecordedRun]", retry: bool, beside: bool
    ) -> None:
        settled = False
        try:
            cases.append(RecordedRun(self, name, await off_loop(self.store.load, name)))
            if not retry:
                cases[0].retry, cases[0].hope = False, 0.0
            cases[0].may_take_lock = not beside
            settled = await cases[0].recover()
        except FileNotFoundError:
            settled = True  # by somebody else
        except Exception as error:
            # The text of any other exception could quote a credential.
            kind = type(error)
            cause = error if kind is ValueError else f"tfinit failed ({kind.__name__})"
            self._complain(f"kept the record {name}: {getattr(error, 'strerror', None) or cause}")
        finally:
            del self._under_way[name]
            was_tried = self.stop.began is None and all(case.is_over for case in cases)
            if not settled and was_tried and not self.on_demand:
                in_background(self.store.note_refusal, name)
        self._unheard.discard(name)
        self.unsettled -= settled

    def _complain(self, problem: str) -> None:
        tasks.post(ProblemFound(problem))
        log.error(problem)


def _runs(count: int) -> str:
    return f"{count} recorded run{'s' * (count > 1)}"


class RecordedRun(Case):
    _signs: Signs
    _life: Liveness

    def __init__(self, recovery: Recovery, name: str, record: Record) -> None:
        super().__init__(record.run, None, record.policy)
        self._recovery, self._store, self._name = recovery, recovery.store, name
        self._settings, self.dry_run = recovery.stop.settings, recovery.dry_run
        self._record = self._stored = record
        self._watch = LifeWatch(self._store, name)
        self._dead = self.is_over = False

    @property
    def releasing(self) -> bool:
        return bool(self._learned.get("unlock_sent"))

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
        self._life = liveness.judge(self._record, self._signs, self._settings.assume_dead_after)

    async def _wait_for_proof(self) -> None:
        on_demand, said = self._recovery.on_demand, False
        while True:
            await self._look()
            life, orphaned = self._life, self._life.condition == "orphaned"
            # A keeper goes on with its stop after the step that started it has been killed.
            stopping = life.condition == "live" and self.run.interrupts > 0 and not self.dry_run
            worth = life.proof_due or (on_demand and (life.provisional or orphaned or stopping))
            in_time = self._may_wait(0 if on_demand else FOR_PROBE)
            if not worth or not in_time or (orphaned and self.dry_run):
                return
            if not said:
                said, what = True, "an engine that outlived its tfinit" if orphaned else LAST_SIGN
                what = "a run that is stopping" if stopping else what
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
        journal = await off_loop(journal_of, self._store, self._name, record, self._signs)
        stocktake = Stocktake(self, journal, self._store)
        await stocktake.before_release()
        await self.save()
        with tasks.patience(PATIENCE):
            lock = await settle(self) if self.run.locking else pending(self.run, "").lock
        await stocktake.after_release()
        if lock.why == NOT_YET.why and not lock.holder and accepted:
            lock = LockStatus("free", "the backend holds no lock, and the run is accepted as dead")
        if (life.assumed and lock.lock_id) or (life.condition == "unsure" and lock.remains):
            lock = lock._replace(why=f"{lock.why}; {life.why}")
        verdict = verdict_on(self.run, lock, watched=False)
        verdict = verdict._replace(settled=time.time(), state_dir=settings.state_dir)
        tasks.post(VerdictReached(self.run.id, verdict, speak=True))
        if not self.dry_run and not lock.remains:
            await off_loop(retire, self._store, self._name, self._record._replace(run=self.run))
        return not lock.remains and (lock.word != "unchecked" or not self.run.locking)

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

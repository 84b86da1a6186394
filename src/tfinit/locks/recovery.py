"""Settling the runs that a killed tfinit left on record."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from tfinit.core import limits, risk
from tfinit.core.run import Record, Run
from tfinit.core.verdict import ProblemFound
from tfinit.locks.blocks import review
from tfinit.locks.dead_run import RecordedRun
from tfinit.locks.errand import Errand
from tfinit.records import backlog, writer
from tfinit.system import log, tasks
from tfinit.system.threads import in_background, off_loop

AT_ONCE = 32
ADVICE = "so a lock may still be held; see tfinit status, and try again with tfinit recover"


class Recovery:
    def __init__(self, errand: Errand) -> None:
        self._errand, self._store, self._stop = errand, errand.store, errand.stop
        # That a command waits for the records. Leases are all of the very state that it needs.
        self._wait_limit = limits.RECOVERY if errand.store.is_trusted else limits.LEASE_RECOVERY
        self.longest = self._wait_limit + limits.STATE_READ + limits.OUTAGE + limits.MARGIN
        self.tried: set[str] = set()
        self.unsettled = 0
        self._has_run = False
        self._under_way: dict[str, tuple[tasks.Task, list[RecordedRun]]] = {}
        self._unheard: set[str] = set()  # chosen, but nothing has been said of them

    @property
    def is_over(self) -> bool:
        return self._has_run and not self._under_way and not self._unheard

    async def run(self) -> int:
        """Returns how many things there were to do."""
        try:
            return await self._run()
        finally:
            self._has_run = True

    async def _run(self) -> int:
        grace = self._stop.settings.grace or inf
        limit = grace if self._errand.on_demand else self._wait_limit
        passed_over = {*writer.open_records(), *self._errand.skip}
        entries = [entry for entry in await self._list() if entry.name not in passed_over]
        self.unsettled += len(entries)
        if self._errand.on_demand or self._errand.admits:
            entries = [entry._replace(refusals=0) for entry in entries]
        first, again = backlog.choose(entries, time.time())
        self._unheard = {entry.name for entry in first + again}
        self.tried = {entry.name for entry in first}
        if resting := len(entries) - len(self._unheard):
            self._complain(f"{_runs(resting)} could not be settled earlier, {ADVICE}")
        ends, is_crowd = time.monotonic() + limit, len(first) > AT_ONCE
        with tasks.within(limit):
            for entry in first:
                if await self._wait(lambda: len(self._under_way) < AT_ONCE):
                    self._start(entry.name, ends, not (is_crowd or entry.refusals))
        await self._wait(lambda: not self._under_way)
        if self._stop.began is None:
            await self._try_again([entry.name for entry in again])
        if self._stop.began is not None or not self._under_way:
            await self.wind_up()
        reviews = self._errand.on_demand or self._errand.admits
        warnings = await self._review_warnings(grace) if reviews else 0
        if self._stop.began is None and not self._errand.dry_run:
            in_background(self._store.tidy)
        return len(entries) + warnings

    def _backlog(self) -> list[backlog.Entry]:
        entries = self._store.backlog()
        if self._errand.is_for_all:
            return entries
        found = []
        for entry in entries:
            with suppress(OSError, ValueError):  # `status` and `recover` report those
                found += [entry] if self._errand.concerns(self._store.load(entry.name).run) else []
        return found

    async def _list(self) -> list[backlog.Entry]:
        """If a stop begins, it waits only for a moment more."""
        found: list[list[backlog.Entry] | Exception] = []

        async def read() -> None:
            try:
                found.append(await off_loop(self._backlog))
            except Exception as error:
                found.append(error)

        tasks.start(read(), "service", inf if self._errand.on_demand else self._store.patience)
        await self._wait(lambda: bool(found))
        await tasks.until(lambda: found, limits.DISK_HANG / 10)  # enough for a healthy volume
        result = found[0] if found else OSError(errno.EINTR, "it had not answered before the stop")
        if isinstance(result, Exception):
            raise result
        return result

    async def _try_again(self, names: list[str]) -> None:
        """These go on beside the command, which waits only for a lock that is being released."""
        for name in names:
            self._start(name, time.monotonic() + limits.RECOVERY, retry=False, beside=True)
        with tasks.within(limits.OLD_RECORDS):
            await self._wait(lambda: not self._under_way)
        await self._wait(lambda: not any(case.is_releasing for case in self._cases()))

    async def wind_up(self) -> None:
        """At a stop or our exit. An unlock gets a moment, and a probe gives its lock back."""
        for task, cases in list(self._under_way.values()):
            for case in cases:
                case.retry, case.hope = False, 0.0
            if not any(case.is_releasing or case.run.probe_id for case in cases):
                task.cancel()
        started = [task for task, _ in self._under_way.values()]
        await tasks.until(lambda: all(task.done for task in started), limits.WIND_UP)
        await tasks.until(lambda: not any(case.run.probe_id for case in self._cases()))
        for task in started:
            task.cancel()
        if left := len(self._unheard):
            self._unheard.clear()
            self._complain(f"there was no time to check {_runs(left)}, {ADVICE}")
            await tasks.until(seconds=0)  # for that news to reach the report

    async def _wait(self, condition: Callable[[], bool]) -> bool:
        """False if a stop or the deadline came first."""
        await tasks.until(lambda: self._stop.began is not None or condition())
        return self._stop.began is None and tasks.time_left() > limits.ALERT_POLL

    def _start(self, name: str, deadline: float, retry: bool, beside: bool = False) -> None:
        """``beside``: the command does not wait for it, so it must not take a free lock."""
        cases: list[RecordedRun] = []
        work, seconds = self._recover(name, cases, retry, beside), deadline - time.monotonic()
        self._under_way[name] = tasks.start(work, "probe" if beside else "settle", seconds), cases

    def _cases(self) -> list[RecordedRun]:
        return [case for _, cases in self._under_way.values() for case in cases]

    async def _review_warnings(self, grace: float) -> int:
        """Those that block a retry, are accepted, or were not compared. Returns how many."""

        def is_open(run: Run) -> bool:
            is_unread = self._errand.on_demand and run.untracked and not run.untracked.compared
            is_due = is_unread or run.repair or risk.risk_of(run).blocks_retry
            return bool(is_due or self._errand.accepts(run))

        def wanted() -> dict[str, Record]:
            return {
                name: record
                for name, record in self._store.warnings().items()
                if is_open(record.run) and self._errand.concerns(record.run)
            }

        with tasks.within(inf if self._errand.on_demand else limits.DISK_HANG):
            warnings = await off_loop(wanted) if self._stop.began is None else {}
        for name, record in warnings.items():
            counts = self._stop.settings.unlock != "own" or self._errand.accepts(record.run)
            counts &= risk.risk_of(record.run).blocks_retry or self._errand.accepts(record.run)
            self.unsettled += counts
            # The state of a run that we have only just settled need not be read again.
            if self._stop.began is None and record.run.id not in self._errand.spoken_of:
                seconds = grace if self._errand.on_demand else tasks.time_left()
                task = tasks.start(self._review(name, record, counts), "settle", seconds)
                await self._wait(lambda: task.done)  # noqa: B023
                task.cancel()
        return len(warnings)

    async def _review(self, name: str, record: Record, counts: bool) -> None:
        with log.contained("look at a warning"):
            left = await review(self._errand, name, record)
            self.unsettled -= counts and not (left and left.risk.blocks_retry)
            if left and self._errand.on_demand:
                self._errand.tell(left)

    async def _recover(
        self, name: str, cases: list[RecordedRun], retry: bool, beside: bool
    ) -> None:
        settled = False
        try:
            cases.append(RecordedRun(self._errand, name, await off_loop(self._store.load, name)))
            if not retry:
                cases[0].retry, cases[0].hope = False, 0.0
            cases[0].may_take_lock = not beside
            settled = await cases[0].recover()
        except FileNotFoundError:
            settled = True  # by somebody else
        except log.AlreadySaid:
            pass
        except Exception as error:
            # The text of any other exception could quote a credential.
            kind = type(error)
            cause = error if kind is ValueError else f"tfinit failed ({kind.__name__})"
            self._complain(f"kept the record {name}: {getattr(error, 'strerror', None) or cause}")
        finally:
            del self._under_way[name]
            was_tried = self._stop.began is None and all(case.is_over for case in cases)
            if not settled and was_tried and not self._errand.on_demand:
                in_background(self._store.note_refusal, name)
        self._unheard.discard(name)
        self.unsettled -= settled

    def _complain(self, problem: str) -> None:
        tasks.post(ProblemFound(problem))
        log.error("records_unsettled", problem)


def _runs(count: int) -> str:
    return f"{count} recorded run{'s' * (count > 1)}"


async def recover(errand: Errand) -> int:
    """``tfinit recover``. Returns the exit code."""
    recovery = Recovery(errand)
    with log.contained(f"read {errand.store.title}"):
        # An empty one may be a new volume, which must not fail the first pod that has it.
        complaint, exists = await off_loop(errand.store.complaint)
        if complaint:
            log.emit("warning" if exists else "error", "records_unavailable", complaint)
            tasks.post(ProblemFound(complaint))
        elif not await recovery.run():
            state = errand.own and errand.own.run.state_address
            only = f" for {state}; tfinit status lists other states" if state else ""
            log.info("nothing_to_recover", f"nothing to recover{only}")
        return int(not exists or recovery.unsettled > 0)
    return 1

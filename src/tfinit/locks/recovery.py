"""Settling the runs that a killed tfinit left on record."""

import errno
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from math import inf
from typing import Any

from tfinit.core.risk import risk_of
from tfinit.core.run import Record
from tfinit.core.run_events import ProblemFound, VerdictReached
from tfinit.journal.audit import FOR_STATE
from tfinit.locks.blocks import WarnedRun
from tfinit.locks.dead_run import POLL, TO_FINISH, Errand, RecordedRun
from tfinit.records import backlog
from tfinit.records.writer import open_records
from tfinit.system import log, tasks
from tfinit.system.threads import in_background, off_loop

BEFORE_COMMAND = 10.0  # for records that were never refused
BEFORE_ENGINE = 45.0  # for Leases, which are of the very state that it needs
FOR_LIST = 3.0  # then the volume is taken to hang
FOR_RETRIES = 0.4
TO_WIND_UP = 2.0
AT_ONCE = 32
ADVICE = "so a lock may still be held; see tfinit status, and try again with tfinit recover"


class Recovery(Errand):
    def __init__(self, *given: Any, skip: Collection[str] = (), **how: Any) -> None:
        """``skip`` has the names of records that we have just tried."""
        super().__init__(*given, **how)
        self.skip, self.tried = skip, set[str]()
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
        grace = self.stop.settings.grace or inf
        limit = grace if self.on_demand else _patience(self.store.is_trusted)
        passed_over = {*open_records(), *self.skip}
        entries = [entry for entry in await self._list() if entry.name not in passed_over]
        self.unsettled += len(entries)
        if self.on_demand or self.admits:
            entries = [entry._replace(refusals=0) for entry in entries]
        first, again = backlog.choose(entries, time.time())
        self._unheard = {entry.name for entry in first + again}
        self.tried = {entry.name for entry in first}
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
        warnings = await self._review_warnings() if self.on_demand or self.admits else 0
        if self.stop.began is None and not self.dry_run:
            in_background(self.store.tidy)
        return len(entries) + warnings

    def _backlog(self) -> list[backlog.Entry]:
        entries = self.store.backlog()
        if self.is_for_all:
            return entries
        found = []
        for entry in entries:
            with suppress(OSError, ValueError):  # `status` and `recover` report those
                found += [entry] if self.concerns(self.store.load(entry.name).run) else []
        return found

    async def _list(self) -> list[backlog.Entry]:
        """A stop hardly waits for it."""
        found: list[list[backlog.Entry] | OSError] = []

        async def read() -> None:
            try:
                found.append(await off_loop(self._backlog))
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

    def _cases(self) -> list[RecordedRun]:
        return [case for _, cases in self._under_way.values() for case in cases]

    async def _review_warnings(self) -> int:
        """Those that block a retry, or are accepted. Returns how many there were."""

        def wanted() -> dict[str, Record]:
            return {
                name: record
                for name, record in self.store.warnings().items()
                if risk_of(record.run).blocks_retry or self.accepts(record.run)
                if self.concerns(record.run)
            }

        with tasks.patience(inf if self.on_demand else FOR_LIST):
            warnings = await off_loop(wanted) if self.stop.began is None else {}
        for name, record in warnings.items():
            remains = True
            with log.contained("look at a warning"):
                # The state of a run that we have only just settled need not be read again.
                if self.stop.began is None and record.run.id not in self.spoken_of:
                    block = await WarnedRun(self, name, record).review()
                    remains = block is not None
                    if block and self.on_demand:
                        tasks.post(VerdictReached(block.run.id, block, speak=True))
            self.unsettled += remains and (
                self.stop.settings.unlock != "own" or self.accepts(record.run)
            )
        return len(warnings)

    async def _recover(
        self, name: str, cases: list[RecordedRun], retry: bool, beside: bool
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
        except log.AlreadySaid:
            pass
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
        log.error("records_unsettled", problem)


def longest(is_trusted: bool) -> float:
    """That an init's recovery takes: to find the dead runs, then to settle the last of them."""
    return _patience(is_trusted) + FOR_STATE + TO_FINISH + 1


def _patience(is_trusted: bool) -> float:
    return BEFORE_COMMAND if is_trusted else BEFORE_ENGINE


def _runs(count: int) -> str:
    return f"{count} recorded run{'s' * (count > 1)}"

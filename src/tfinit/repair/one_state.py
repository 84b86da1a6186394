"""The repair of one state, from the proof that its runs are dead to the release of its lock.

An ordinary recovery comes before it and after it. So the same rules as ever say whether a run is
dead, whose the lock is, and whether it may go.
"""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from tfinit.backends import identity, variables
from tfinit.backends.access import Access, Located, Variable
from tfinit.core import invocation, limits
from tfinit.core.risk import needs_repair, risk_of
from tfinit.core.run import Record, Run
from tfinit.core.untracked import Untracked
from tfinit.core.verdict import GONE_EARLIER, ProblemFound, Verdict, VerdictReached
from tfinit.journal import entries, mending
from tfinit.locks.errand import Errand
from tfinit.locks.recovery import Recovery
from tfinit.outputs import messages, wording
from tfinit.records.store import Store
from tfinit.repair import telling
from tfinit.repair.engine import Engine, Stuck
from tfinit.repair.patient import LockInTheWay, Patient
from tfinit.repair.request import Request, variables_in
from tfinit.repair.steps import Steps
from tfinit.system import attempt, log, tasks
from tfinit.system.threads import acquire, in_background, off_loop


def on_record(store: Store, problems: list[str] | None = None) -> dict[str, Record]:
    """Runs and warnings by their names, with the oldest first. Call it off the loop.

    ``problems`` gets a line for each record that cannot be understood.
    """
    found = {}
    for name in store.names():
        try:
            found[name] = store.load(name)
        except FileNotFoundError:
            pass
        except ValueError as error:
            if problems is not None:
                problems.append(f"the record {name} may block a retry, but {error}")
    return dict(sorted((found | store.warnings()).items(), key=lambda one: one[1].run.started))


class StateRepair:
    """``own`` is the state as the checkout has it."""

    def __init__(self, errand: Errand, own: Run, access: Access, request: Request) -> None:
        self._store, self._own, self._request = errand.store, own, request
        self._access = access._replace(variables=self._variables(access, None))
        self._errand = errand._replace(own=Located(own, self._access))
        self._verdicts: dict[str, Verdict] = {}
        self._untouched: set[str] = set()  # the runs since which nobody else has written
        self._wanted: list[str] = []  # the IDs of the runs that we have tried to claim
        self._claimed: list[str] = []  # the names of their records
        self._taken_on: dict[str, Patient] = {}
        self._engine: Engine | None = None
        self._failure: Exception | None = None

    async def run(self) -> bool:
        """True if nothing blocks a retry any more. Raises BadInput for a wrong answer."""
        await self._recover()
        with ExitStack() as claims:
            await self._see_through(tasks.start(self._work(claims), "service"))
        await _claims_are_back()
        if self._wanted and not self._errand.dry_run and self._errand.stop.began is None:
            for run_id in self._wanted:  # we have changed it, or the repair that we waited for has
                self._verdicts.pop(run_id, None)
            await self._recover()
        left = [record.run for record in (await self._of_our_state()).values()]
        is_clear = self._conclude({run.id: run for run in left})
        if isinstance(self._failure, Stuck | OSError):
            line = f"the repair cannot go on: {self._failure}"
            if ids := [run.id for run in left if self._request.names(run.id)]:
                again = messages.recover_command(self._store.path, "--repair", *ids)
                line += f". To go on from here, run `{again}`"
            log.error("repair_left", line, state_address=self._own.state_address)
            tasks.post(ProblemFound(line))
        elif self._failure:
            raise self._failure
        return is_clear and not self._failure

    async def _recover(self) -> None:
        await Recovery(self._errand._replace(spoken_of={}, unspoken=self._verdicts)).run()
        await _claims_are_back()

    async def _see_through(self, work: tasks.Task) -> None:
        """A stop ends it at once, except that an engine which writes is given time to finish."""

        def is_stopped() -> bool:
            is_writing = self._engine and self._engine.is_writing
            return self._errand.stop.began is not None and not is_writing

        renewed = time.monotonic()
        while not await tasks.until(lambda: work.done or is_stopped(), limits.LEASE_HEARTBEAT):
            with suppress(OSError), tasks.within(limits.REQUEST):
                if not await off_loop(lambda: all(map(self._store.renew_claim, self._claimed))):
                    break
                renewed = time.monotonic()
            if tasks.time_left() <= 0 or time.monotonic() > renewed + limits.LEASE_CLAIM / 2:
                break
        if not work.done:
            work.cancel()
            was = "it was stopped" if self._errand.stop.began else "its claim on the run has lapsed"
            self._failure = Stuck(was)

    async def _work(self, claims: ExitStack) -> None:
        try:
            await self._mend(await self._claim(claims))
        except Exception as error:
            self._failure = error

    async def _of_our_state(self) -> dict[str, Record]:
        def read() -> dict[str, Record]:
            listed, own = on_record(self._store), Located(self._own, self._access)
            return {name: it for name, it in listed.items() if identity.is_same_state(it.run, own)}

        return await off_loop(read)

    async def _claim(self, claims: ExitStack) -> dict[str, Record]:
        """All the runs that block the state, so that two repairs of two runs cannot both write."""
        claimed = {}
        for name, record in (await self._of_our_state()).items():
            if needs_repair(record.run) and self._is_over(record):
                self._wanted.append(record.run.id)
                with suppress(FileNotFoundError):
                    if not self._errand.dry_run:
                        claims.callback(in_background, await self._wait_for_claim(name, record))
                    if (now := await off_loop(self._store.reload, name)) and needs_repair(now.run):
                        claimed[name] = now
                        self._claimed += [name] * (not self._errand.dry_run)
        for record in (await self._of_our_state()).values():
            run = record.run
            is_writer = invocation.writes_state(run.operation)
            is_at_work = run.seen_holding or not run.locking or run.id in self._request.runs
            if is_writer and is_at_work and not self._is_over(record):
                why = "may be alive, or another tfinit has claimed it"
                raise Stuck(f"run {run.id} {why}. `tfinit status` says what is known of it")
        return claimed

    def _is_over(self, record: Record) -> bool:
        return record.released is not None or record.run.id in self._verdicts

    async def _wait_for_claim(self, name: str, record: Record) -> Callable[[], None]:
        has_said, take = False, partial(self._store.claim, name)
        while not (give_up := await acquire(take, give_back=lambda late: late and late())):
            if not has_said:
                has_said, line = True, "another tfinit is at work on this run; waiting"
                log.info("waiting", line, **record.run.state_label)
            await tasks.pause(self._store.poll)
        return give_up

    async def _mend(self, records: dict[str, Record]) -> None:
        named = [one for one in records.values() if self._request.names(one.run.id)]
        if not named:
            return
        for verdict in self._verdicts.values():
            if verdict.lock.word == "unknown":
                raise LockInTheWay(verdict.lock)
        patients = [await self._patient(name, record) for name, record in records.items()]
        given = await off_loop(self._variables, self._access, named[-1])
        self._engine = Engine(
            self._own, self._access._replace(variables=given), self._request.options
        )
        steps = Steps(self._errand, self._request, self._engine, patients)
        for patient in (one for one in patients if self._request.names(one.run.id)):
            self._taken_on[patient.run.id] = patient
            left = await steps.mend(patient)
            if mending.is_untouched(patient.run, steps.state.now):
                self._untouched.add(patient.run.id)
            telling.of_what_is_left(patient, left, self._store.path)
            if not (left or self._errand.dry_run):
                await self._discharge(patient)

    async def _patient(self, name: str, record: Record) -> Patient:
        run, verdict = record.run, self._verdicts.get(record.run.id)
        if self._errand.dry_run and verdict:  # what its recovery has found is on no record
            record = record._replace(run=identity.with_settings_of(run, verdict.run))
        if run.backend_guessed:
            accept = messages.recover_command(self._store.path, "--accept", run.id)
            line = f"the plan of run {run.id} could not be read, so its state is not known"
            raise Stuck(f"{line}. Check it by hand, and run `{accept}`")
        # The ID of a lock that is kept there proves the place, whatever else is in doubt.
        way = await off_loop(identity.checked, run, self._access)
        if not way or (way.doubt and not (verdict and verdict.lock.word == "kept")):
            why = wording.words(way.doubt if way and way.doubt else identity.why_no_way(run))
            raise Stuck(f"this directory may lead to another state than run {run.id}'s: {why}")
        journal = await off_loop(entries.of_settled_run, self._store, name, record)
        return Patient(self._errand, name, record, journal, way)

    def _variables(self, access: Access, record: Record | None) -> tuple[Variable, ...]:
        """From our environment, the run's own files, and what was typed. The last one counts."""
        folder, backend = self._own.directory or ".", record and record.run.backend
        found = variables.read(variables_in(access.environ), folder)
        for option, path in variables.on_record(backend.fingerprint) if backend else ():
            is_inside = not os.path.isabs(path) and ".." not in path.split("/")
            may_read = is_inside or self._store.is_trusted
            found += (file := variables.read([(option, path)] * may_read, folder))
            if not (file or self._request.options.variables):
                log.warning("repair_warning", f"going on without the run's -var-file={path}")
        return found + self._request.options.variables

    async def _discharge(self, patient: Patient) -> None:
        if files := self._store.files:
            await off_loop(attempt, files.note_repaired, patient.run)
        patient.observed.note(untracked=patient.run.untracked and Untracked())
        await patient.note(is_done=True)
        await off_loop(self._store.drop_rescued, patient.record)

    def _conclude(self, left: dict[str, Run]) -> bool:
        verdicts, is_clear, repaired = dict(self._verdicts), True, list[Verdict]()
        for run_id, patient in self._taken_on.items():
            verdict = verdicts.pop(run_id, None)
            if not patient.repair.is_done:
                continue
            if not (verdict and verdict.run.repair and verdict.run.repair.is_done):
                verdict = Verdict(patient.run, GONE_EARLIER, time.time())
                tasks.post(VerdictReached(run_id, verdict))
            if verdict.lock.remains:
                verdicts[run_id] = verdict
            elif run_id not in left:
                repaired.append(verdict)
        for verdict in verdicts.values():
            is_clear &= not verdict.lock.remains
            # A step of an earlier repair that was killed is no news, once its lock is gone.
            is_news = verdict.run.creates or verdict.lock.remains or verdict.lock.was_the_runs
            if is_news and not (self._failure and self._request.names(verdict.run.id)):
                messages.say(verdict)
        for run in left.values():
            # A block that a person has ended holds up no job, once the state has moved on.
            is_wanted = run.id in self._request.runs or run.id in self._untouched
            is_named = self._request.names(run.id) and (run.repair or needs_repair(run))
            is_clear &= not (
                risk_of(run).blocks_retry or (is_named and (is_wanted or not run.overruled))
            )
        for verdict in repaired:
            telling.of_success(verdict, is_clear)
        if is_clear and not (self._taken_on or self._failure):
            telling.of_nothing(self._request)
        return is_clear


async def _claims_are_back() -> None:
    """They are given up in the background, and we are about to need them again."""
    await tasks.until(lambda: not tasks.count("record"), limits.DISK_HANG)

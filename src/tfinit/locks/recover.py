"""Settling the runs that a killed tfinit left in the state directory."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from math import inf

from tfinit.core import liveness
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.ownership import NOT_YET, Scene
from tfinit.core.run import Run
from tfinit.locks import aftermath
from tfinit.locks.settle import Case, Outcome
from tfinit.outputs.report import subject
from tfinit.records import directory as records
from tfinit.records.format import Record
from tfinit.supervisor.driver import Supervisor
from tfinit.system import log, system, tree
from tfinit.system.portable import Process
from tfinit.system.tasks import Task
from tfinit.terraform import access
from tfinit.watch.finder import Census

PATIENCE = 30.0  # with a backend that fails
BEFORE_COMMAND = 10.0  # a record that cannot be settled costs every start this much
FOR_PROBE = 3.0  # of that, what a wait for proof leaves over
POLL = 0.05


class Recovery:
    """``on_demand``: for ``tfinit recover``, which has no command to hold up."""

    def __init__(
        self,
        supervisor: Supervisor,
        on_demand: bool = False,
        dry_run: bool = False,
        accept: Collection[str] = (),
    ) -> None:
        self.unsettled = 0
        self._supervisor, self._settings = supervisor, supervisor.settings
        self._on_demand, self._dry_run, self._accept = on_demand, dry_run, accept
        span = (self._settings.grace or inf) if on_demand else BEFORE_COMMAND
        self._limit = time.monotonic() + span

    def begin(self, state_dir: str) -> int:
        """Give the supervisor a task for each record. Returns how many things there were to do."""
        paths = records.listing(state_dir)
        warnings = records.warnings(state_dir) if self._accept else {}
        accepted = {path: it for path, it in warnings.items() if self._accepts(it.run)}
        for path, record in accepted.items():
            self.unsettled += 1
            with log.contained("drop a warning"):
                if not self._dry_run:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                verb = "would drop" if self._dry_run else "dropped"
                log.info(f"{verb} the warning about run {record.run.id}", **subject(record.run))
                self.unsettled -= 1
        for path in paths:
            self._supervisor.tasks.add(self._recover(path))
        if not self._dry_run:
            records.tidy(state_dir)
        return len(paths) + len(accepted)

    def _accepts(self, run: Run) -> bool:
        return "all" in self._accept or run.id in self._accept

    def _deadline(self) -> float:
        return min(self._limit, self._supervisor.shutdown.times.finish)

    def _may_wait(self, leaving: float = 0.0) -> bool:
        stopping = self._supervisor.shutdown.began is not None
        return not stopping and time.monotonic() + leaving < self._deadline()

    def _recover(self, path: str) -> Task[None]:
        settled = False
        try:
            settled = yield from self._try(path)
        except FileNotFoundError:
            settled = True  # by somebody else
        except Exception as error:
            # The text of any other exception could quote a credential.
            cause = (
                error if type(error) is ValueError else f"tfinit failed ({type(error).__name__})"
            )
            problem = f"kept the record {path}: {getattr(error, 'strerror', None) or cause}"
            self._supervisor.ledger.problems.append(problem)
            log.error(problem)
        finally:
            self.unsettled += not settled

    def _try(self, path: str) -> Task[bool]:
        """True if nothing is left to do about this record."""
        watch = records.Watch(path)
        record, signs, life = yield from self._wait_for_proof(path, watch)
        if life.condition in ("live", "orphaned"):
            return self._pass_over(record, signs, life)
        # Two at once could each compare the ID, and the slower delete the next run's lock.
        give_up, refusal, said = None, "", False
        try:
            while not self._dry_run and not (give_up := records.claim(path)):
                if not said:
                    said = True
                    log.info("another tfinit is settling a run; waiting", **subject(record.run))
                if not self._may_wait():
                    return False
                yield POLL
        except OSError as error:
            refusal = f"the state directory cannot keep two recoveries apart ({error.strerror})"
        try:
            record, signs, life = self._look(path, watch)
            if life.condition in ("live", "orphaned"):
                return self._pass_over(record, signs, life)
            settled = yield from self._settle(path, record, signs, life, refusal)
        finally:
            if give_up:
                give_up()
        if settled and not self._dry_run:
            records.tidy(self._settings.state_dir or "")
        return settled

    def _look(self, path: str, watch: records.Watch) -> tuple[Record, Signs, Liveness]:
        record = records.load(path)
        signs = watch.signs(record)
        record = records.load(path)  # again: whoever was seen gone has written its last by now
        return record, signs, liveness.judge(record, signs, self._settings.assume_dead_after)

    def _wait_for_proof(
        self, path: str, watch: records.Watch
    ) -> Task[tuple[Record, Signs, Liveness]]:
        said = False
        while True:
            record, signs, life = self._look(path, watch)
            orphaned = life.condition == "orphaned"
            worth = life.proof_due or (self._on_demand and (life.provisional or orphaned))
            if not worth or (orphaned and self._dry_run) or not self._may_wait(self._for_probe):
                return record, signs, life
            if not said:
                said = True
                what = (
                    "an engine that outlived its tfinit"
                    if orphaned
                    else "a run's last sign of life"
                )
                log.info(f"waiting for {what}", **subject(record.run))
            if orphaned and signs.engine == "alive" and not life.proof_due:
                yield from self._see_it_end(path, record)
            yield POLL

    @property
    def _for_probe(self) -> float:
        return 0.0 if self._on_demand else FOR_PROBE

    def _see_it_end(self, path: str, record: Record) -> Task[None]:
        """In place of its canary, which is dead too."""
        engine, interrupts = Process(record.run.pid, record.run.born), 0
        fd = system.open_process(engine)
        try:
            if not record.outlived:
                record.outlived = True
                records.save(path, record)
            while system.presence(engine) != "gone":
                interrupts = max(interrupts, system.interrupts(engine))
                if not self._may_wait():
                    return
                yield POLL
            records.note_end(path, system.exit_status(engine, fd), interrupts)
        finally:
            if fd is not None:
                os.close(fd)

    def _pass_over(self, record: Record, signs: Signs, life: Liveness) -> bool:
        run = record.run
        # A run beside us, under a tfinit that we can see, is nothing to speak of.
        beside_us = life.condition == "live" and liveness.in_sight(record.place, signs.here)
        level = "info" if self._on_demand or (run.seen_holding and not beside_us) else "debug"
        log.emit(level, f"left a live run and its lock alone: {life.why}", **subject(run))
        return life.condition == "live" and not life.provisional

    def _settle(
        self, path: str, record: Record, signs: Signs, life: Liveness, refusal: str
    ) -> Task[bool]:
        run, settings = record.run, self._settings
        dead, changing = life.condition == "dead", not self._dry_run

        def save() -> bool:
            with log.contained("update a run record"):
                if changing and dead:  # else it may still be its own tfinit's to write
                    records.save(path, record)
                return True
            return False

        before = (record.policy, record.accepted, run.unsaved)
        if dead:
            aftermath.rescue_state(
                run, settings.state_dir if changing else None, run.started, False
            )
            record.accepted |= self._accepts(run)
            record.policy = "safe" if settings.unlock == "safe" else record.policy
        if (record.policy, record.accepted, run.unsaved) != before:
            save()
        if dead and changing and liveness.in_sight(record.place, signs.here):
            dead = yield from tree.end_all(record.members)
        limit, source = time.monotonic() + PATIENCE, liveness.source(record, signs)
        case = Case(
            run,
            access.for_record(run, self._supervisor.environ, settings.engines),
            record.policy_with(settings.unlock),
            lambda: Scene(dead, source, self._engines_in_sight()),
            lambda: min(limit, self._deadline()),
            save,
            dry_run=self._dry_run,
            refusal=refusal,
        )
        verdict = yield from aftermath.final_verdict(case, watched=False)
        outcome = verdict.outcome
        if outcome.why == NOT_YET.why and not outcome.holder and self._accepts(run):
            outcome = Outcome("free", "the backend holds no lock, and the run is accepted as dead")
        verdict = verdict._replace(outcome=outcome, state_dir=settings.state_dir)
        if (life.assumed and outcome.lock_id) or (life.condition == "unsure" and outcome.remains):
            verdict = verdict._replace(outcome=outcome._replace(why=f"{outcome.why}; {life.why}"))
        self._supervisor.ledger.note(verdict)
        verdict.say()
        if changing and not outcome.remains:
            records.retire(path, record, warn=verdict.released_in_doubt and not record.accepted)
        return not outcome.remains and outcome.lock != "unchecked"

    def _engines_in_sight(self) -> list[Run]:
        census = Census(self._settings.engines, self._supervisor.environ)
        census.take(tree.look_at(system.pids()))
        return census.runs()

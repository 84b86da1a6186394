"""Settling the runs that a killed tfinit left in the state directory."""

import fcntl
import os
import time
from math import inf

from tfinit import aftermath, log
from tfinit.locks import access
from tfinit.locks.release import Case
from tfinit.process import system, tree
from tfinit.process.portable import Process
from tfinit.process.tasks import Task
from tfinit.report import subject
from tfinit.runs import records
from tfinit.runs.census import Census
from tfinit.runs.records import Record
from tfinit.runs.run import Run
from tfinit.supervisor import Supervisor

PATIENCE = 30.0  # with a backend that fails
BEFORE_COMMAND = 10.0  # a record that cannot be settled costs every start this much
POLL = 0.05


class Recovery:
    """``wait``: for an engine that outlived its tfinit, rather than passing over it."""

    def __init__(self, supervisor: Supervisor, wait: bool = False, dry_run: bool = False) -> None:
        self.unsettled = 0
        self._supervisor, self._wait, self._dry_run = supervisor, wait, dry_run
        self._settings = supervisor.settings
        self._limit = time.monotonic() + ((self._settings.grace or inf) if wait else BEFORE_COMMAND)

    def begin(self, state_dir: str) -> int:
        """Give the supervisor a task for each record, and return their number."""
        paths = records.listing(state_dir)
        for path in paths:
            self._supervisor.tasks.add(self._recover(path))
        if not self._dry_run:
            records.tidy(state_dir)
        return len(paths)

    def _deadline(self) -> float:
        return min(self._limit, self._supervisor.shutdown.times.finish)

    def _may_wait(self) -> bool:
        return self._supervisor.shutdown.began is None and time.monotonic() < self._deadline()

    def _recover(self, path: str) -> Task[None]:
        try:
            record = records.load(path)
            condition = records.condition(path, record)
            if condition == "orphaned" and self._wait and not self._dry_run:
                yield from self._wait_for_engine(path, record)
                condition = records.condition(path, records.load(path))
            if condition in ("live", "orphaned"):
                self.unsettled += condition == "orphaned"
                level = "info" if self._wait else "debug"
                log.emit(level, "left a live run alone", **subject(record.run))
                return
            # Two at once could each compare the ID, and the slower delete the next run's lock.
            with open(path, "rb") as file:
                while not _locked_for_us(file.fileno()):
                    if not self._may_wait():
                        return
                    yield POLL
                yield from self._settle(path, records.load(path), condition == "dead")
        except FileNotFoundError:
            pass  # somebody else settled it
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            problem = f"kept the record {path}: {cause}"
            self.unsettled += 1
            self._supervisor.ledger.problems.append(problem)
            log.error(problem)

    def _wait_for_engine(self, path: str, record: Record) -> Task[None]:
        log.info("waiting for an engine that outlived its tfinit", **subject(record.run))
        engine = Process(record.run.pid, record.run.born)
        seen_alive = records.in_sight(record) and tree.alive(engine)
        fd = system.open_process(engine) if seen_alive else None
        try:
            if seen_alive and not record.outlived:  # its canary may be dead too
                record.outlived = True
                records.save(path, record)
            while records.condition(path, record) == "orphaned":
                if not self._may_wait():
                    return
                yield POLL
            if seen_alive:
                records.note_end(path, system.exit_status(engine, fd))
        finally:
            if fd is not None:
                os.close(fd)

    def _settle(self, path: str, record: Record, dead: bool) -> Task[None]:
        run, settings = record.run, self._settings
        members = record.members if records.in_sight(record) else []
        if dead and run.ended is None:
            run.ended = time.time()
            run.died_with_tfinit = not record.outlived
        run.recovered = True
        verdict = aftermath.first_verdict(run, None if self._dry_run else settings.state_dir)
        if dead and not self._dry_run:
            dead = yield from aftermath.end_leftovers(members)
        limit = time.monotonic() + PATIENCE

        def save() -> None:
            with log.contained("update a run record"):
                records.save(path, record)

        case = Case(
            run,
            access.for_record(run, self._supervisor.environ, settings.engines),
            verdict.state,
            settings.unlock,
            all_dead=dead,
            others=self._engines_in_sight,
            deadline=lambda: min(limit, self._deadline()),
            save=save,
            may_take_lock=not self._dry_run,
            dry_run=self._dry_run,
        )
        verdict = yield from aftermath.final_verdict(verdict, case)
        self._supervisor.ledger.note(verdict)
        verdict.say()
        if verdict.outcome.remains:
            self.unsettled += 1
        elif not self._dry_run:
            os.unlink(path)
            records.tidy(settings.state_dir or "")

    def _engines_in_sight(self) -> list[Run]:
        census = Census(self._settings.engines, self._supervisor.environ)
        census.take(tree.look_at(system.pids()))
        return census.runs()


def _locked_for_us(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True

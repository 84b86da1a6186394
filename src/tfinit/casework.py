"""One run's lock from beginning to end: its record, its ID, and its verdict."""

import time
from collections.abc import Callable
from math import inf

from tfinit import aftermath, log
from tfinit.locks import backends, ownership
from tfinit.locks.clients import client_for
from tfinit.locks.engine import learn_version
from tfinit.locks.release import Case, Outcome
from tfinit.process import tree
from tfinit.process.pipes import is_full
from tfinit.process.tasks import Task, Tasks
from tfinit.report import Ledger, Verdict, subject
from tfinit.runs import invocation, records
from tfinit.runs.live import Live
from tfinit.runs.run import Run
from tfinit.settings import Settings
from tfinit.shutdown import Shutdown

PATIENCE_AFTER_DEATH, PATIENCE = 30.0, 10.0  # with a backend that fails, if no deadline is nearer


class Casework:
    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        ledger: Ledger,
        shutdown: Shutdown,
        live_runs: Callable[[], list[Run]],
    ) -> None:
        self.keeper = records.Keeper(settings.state_dir) if settings.state_dir else None
        self._settings, self._tasks, self._ledger = settings, tasks, ledger
        self._shutdown, self._live_runs = shutdown, live_runs

    # While the run lives

    def open(self, live: Live) -> None:
        self.record(live)
        self.note_running(live)
        if self.keeper and live.run.locking:  # whoever recovers it may have another version
            self._tasks.add(self._record_version(live))

    def record(self, live: Live) -> None:
        if self.keeper and live.run.locking:
            with log.contained("write a run record"):
                self.keeper.write(live.run, live.members, live.providers)

    def note_running(self, live: Live) -> None:
        outcome = aftermath.pending(live.run, "the run had not ended", live.access)
        self._ledger.note(Verdict(live.run, outcome, live.run.state(upload_failed=False)))

    def drop(self, live: Live) -> None:
        """It was no run after all."""
        self._ledger.drop(live.run)
        self._close_record(live, keep=False)

    def read_id(self, live: Live, recount: Callable[[], None]) -> None:
        """Learn the lock's ID while the run holds it: after forcing, nothing else can tell."""
        run = live.run
        if run.seen_holding and not run.lock_id and not live.reading_id and run.interrupts < 2:
            self._tasks.add(self._read_id(live, recount))

    def _record_version(self, live: Live) -> Task[None]:
        run, patience = live.run, self._patience(PATIENCE)
        if live.access:  # not past the run's end, or short runs would pile up behind one another
            yield from learn_version(run, live.access, lambda: -inf if run.ended else patience())
        if any(other is run for other in self._live_runs()):
            self.record(live)

    def _read_id(self, live: Live, recount: Callable[[], None]) -> Task[None]:
        run, patience = live.run, self._patience(PATIENCE)

        def deadline() -> float:
            # Only a probe that could leave a lock is worth waiting for once the run has ended.
            return patience() if run.ended is None or (client and client.takes_lock) else -inf

        client = client_for(run, live.access, deadline)
        if not client or not backends.TRAITS[client.access.type].names_holder:
            return
        live.reading_id = True
        try:
            self._tasks.add(learn_version(run, client.access, deadline))
            holder = (yield from client.read()).holder
            yield from learn_version(run, client.access, deadline)
        finally:
            live.reading_id = False
        if not holder or not tree.alive(live.process):
            return
        # An engine outlives its unlock only when it is cancelled, or cannot write its last lines.
        recount()
        still_held = run.interrupts < 2 and not any(map(is_full, live.pipes))
        if still_held and not ownership.misfit_of(run, holder):
            run.lock_id = holder.id
            self.record(live)
            self.note_running(live)
            log.debug("read the lock's ID", id=holder.id, **subject(run))

    # After its end

    def close(self, live: Live, is_command: bool) -> None:
        first = aftermath.first_verdict(live.run, self._settings.state_dir)
        self._tasks.add(self._conclude(live, first, is_command))

    def _conclude(self, live: Live, verdict: Verdict, is_command: bool) -> Task[None]:
        run = live.run
        left_to_finish = invocation.is_rescue(run.operation) and self._shutdown.began is not None
        troubled = bool(run.interrupts) or left_to_finish or run.died
        failed = run.status is not None and not run.succeeded
        # An engine that gave up by itself before it was seen with a lock has said why.
        ordinary = not troubled and not run.seen_holding
        if run.locking and not run.never_began and (troubled or failed):
            self.record(live)
            self._ledger.note(verdict)
            deadline = self._patience(PATIENCE_AFTER_DEATH if run.died else PATIENCE)
            if run.died and run.seen_holding and live.access:  # side by side with the probe
                self._tasks.add(learn_version(run, live.access, deadline))
            case = Case(
                run,
                live.access,
                verdict.state,
                self._settings.unlock,
                all_dead=(yield from aftermath.end_leftovers(live.members if troubled else ())),
                others=self._live_runs,
                deadline=deadline,
                save=lambda: self.record(live),
                retry=not ordinary,
                may_take_lock=troubled or is_command,
            )
            verdict = yield from aftermath.final_verdict(verdict, case)
            if ordinary and verdict.outcome.remains and not verdict.outcome.holder:
                verdict = verdict._replace(outcome=Outcome("unchecked", verdict.outcome.why))
        else:
            yield from aftermath.end_leftovers(live.members if troubled else ())
            if run.locking:
                why = "it was stopped before it began" if run.never_began else "no sign of failure"
                verdict = verdict._replace(outcome=Outcome("unchecked", why))

        self._ledger.note(verdict._replace(settled=time.time()))
        unsettled = verdict.outcome.remains and not ordinary
        self._close_record(live, keep=unsettled)
        uses_state = run.operation in invocation.LOCKS_AS
        if unsettled or verdict.state == "errored" or (troubled and uses_state):
            verdict.say()

    def _close_record(self, live: Live, keep: bool) -> None:
        if self.keeper and live.run.locking:
            with log.contained("close a run record"):
                self.keeper.forget(live.run, keep)

    def _patience(self, seconds: float) -> Callable[[], float]:
        limit = time.monotonic() + seconds
        return lambda: min(limit, self._shutdown.times.finish)

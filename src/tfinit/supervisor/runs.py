"""One run's lock from beginning to end: its record, its ID, and its verdict."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from tfinit.core import backends, invocation, ownership
from tfinit.core.ownership import Scene
from tfinit.core.run import Run
from tfinit.core.settings import Policy, Settings, stricter
from tfinit.core.stop import Phase, Shutdown
from tfinit.locks import aftermath
from tfinit.locks.client import Client
from tfinit.locks.clients import client_for
from tfinit.locks.early_read import ENGINE_MEMORY, EarlyReads
from tfinit.locks.engine import learn_version
from tfinit.locks.settle import RIVAL_PATIENCE, Case, Outcome
from tfinit.outputs.report import Ledger, Verdict, subject
from tfinit.records import directory as records
from tfinit.records.format import Record, run_to_json
from tfinit.system import log, system, tree
from tfinit.system.tasks import Task, Tasks
from tfinit.watch.engine import Live
from tfinit.watch.inner import Link, verdict_to_json

PATIENCE_AFTER_DEATH, PATIENCE = 30.0, 10.0  # with a backend that fails, if no deadline is nearer
QUIET, QUIET_AFTER_PROMPT = 47.0, 1.4  # not round, because a script's sleeps are
POLL = 0.02


class Casework:
    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        ledger: Ledger,
        shutdown: Shutdown,
        live_runs: Callable[[], list[Run]],
        recount: Callable[[Live], None],
    ) -> None:
        self.settings = settings
        self.keeper = records.Keeper(settings.state_dir) if settings.state_dir else None
        self.outers: list[Link] = []
        self.unsettled: dict[str, Live] = {}  # live or not
        self.forced = False
        self.last_crash = -inf
        self.early = EarlyReads(tasks, lambda: self._patience(PATIENCE), recount, self.note)
        self._tasks, self._ledger = tasks, ledger
        self._shutdown, self._live_runs = shutdown, live_runs

    def inherit(self, state_dir: str | None, policy: Policy, no_early_probe: bool) -> None:
        """What a tfinit above us was asked for holds for the runs that we own in its place."""
        self.settings = self.settings._replace(
            state_dir=self.settings.state_dir or state_dir,
            unlock=stricter(self.settings.unlock, policy),
            no_early_probe=self.settings.no_early_probe or no_early_probe,
        )
        if state_dir and not self.keeper:
            self.keeper = records.Keeper(state_dir)

    # While the run lives

    def open(self, live: Live) -> None:
        self.unsettled[live.run.key] = live
        self.note(live)
        # Whoever recovers it may have another version.
        if self.keeper_of(live) and system.spare_memory() > ENGINE_MEMORY:
            self._tasks.add(self._record_version(live))

    def note(self, live: Live) -> bool:
        """Tell the report, the record and the tfinits above what is known. False if one failed."""
        why = "the run had not ended" if live.run.ended is None else "it has not been checked yet"
        self._ledger.note(aftermath.pending(live.run, why, live.access))
        return self.record(live)

    def record(self, live: Live) -> bool:
        if live.inner or live.run.key not in self.unsettled:
            return True
        if keeper := self.keeper_of(live):
            with log.contained("write a run record"):
                keeper.show_life()
        told = self._tell_outers(live, keeper)
        with log.contained("write a run record"):
            if keeper:
                keeper.write(self._record_of(live, keeper))
            return told
        return False

    def drop(self, live: Live) -> None:
        """It was no run after all."""
        self._ledger.drop(live.run)
        self._finish(live, None)

    def beat(self) -> None:
        with log.contained("show that the runs live"):
            for keeper in {self.keeper, *(live.keeper for live in self.unsettled.values())}:
                if keeper:
                    keeper.beat()

    def keeper_of(self, live: Live) -> records.Keeper | None:
        return (live.keeper or self.keeper) if live.run.locking and not live.inner else None

    def _policy(self, live: Live) -> Policy:
        return stricter(self.settings.unlock, live.policy)

    def _record_of(self, live: Live, keeper: records.Keeper) -> Record:
        record = keeper.blank(live.run)
        record.members, record.providers = sorted(live.members), sorted(live.providers)
        record.policy, record.held_by_init = self._policy(live), live.held_by_init
        return record

    def _tell_outers(self, live: Live, keeper: records.Keeper | None) -> bool:
        where, fd = ((keeper.state_dir, keeper.name), keeper.fd) if keeper else (None, None)
        self.outers = [outer for outer in self.outers if outer.open]
        news = "news", run_to_json(live.run), self._policy(live), where
        told = [outer for outer in self.outers if outer.send(*news, fd=fd)]
        holders = [os.getpid(), *(outer.pid for outer in told)]
        live.held_by_init |= fd is not None and 1 in holders
        return len(told) == len(self.outers)

    def _record_version(self, live: Live) -> Task[None]:
        run, patience = live.run, self._patience(PATIENCE)
        if live.access:  # not past the run's end, or short runs would pile up behind one another
            yield from learn_version(run, live.access, lambda: -inf if run.ended else patience())
        if run.ended is None:
            self.record(live)

    # After its end

    def close(self, live: Live, is_command: bool) -> None:
        since = min(live.run.started, system.started_at(live.process))  # if the clock was set back
        aftermath.rescue_state(
            live.run, None if live.inner else self.settings.state_dir, since, True
        )
        self._tasks.add(self._conclude(live, is_command))

    def _conclude(self, live: Live, is_command: bool) -> Task[None]:
        ended = time.monotonic()
        if live.run.died and not live.run.forced:
            self.last_crash = ended
        if live.inner:
            self.note(live)
        verdict = yield from self._verdict_from_below(live)
        if verdict and live.inner:
            said = live.inner.shares_our_log and live.run.key in live.inner.verdicts
            speak = verdict.needs_attention and not said
        else:
            verdict, speak = yield from self._settle(live, is_command, ended)
        self.forced |= bool(verdict.run.forced)
        if verdict.crashed:
            self.last_crash = max(self.last_crash, ended)
        if keeper := self.keeper_of(live):
            verdict = verdict._replace(state_dir=keeper.state_dir)
        self._ledger.drop(live.run)
        self._ledger.note(verdict._replace(settled=time.time()))
        self._finish(live, verdict)
        if speak:
            verdict.say()

    def _verdict_from_below(self, live: Live) -> Task[Verdict | None]:
        """None if the run is ours to settle: the tfinits below never saw it, or have died."""
        run = live.run
        while inner := live.inner:
            asked, patience = -inf, None if inner.reachable else self._patience(PATIENCE)
            while not inner.disowns(run.key):
                if verdict := inner.verdicts.get(run.key):
                    return verdict
                if time.monotonic() > asked + 1:
                    asked = time.monotonic()
                    inner.send("ask", run.key)
                if not patience and self._shutdown.phase is not Phase.RUN:
                    patience = self._patience(PATIENCE_AFTER_DEATH + PATIENCE)
                if patience and time.monotonic() > patience():
                    why = f"it is left to the tfinit below (pid {inner.process.pid})"
                    if inner.reachable or run.died:
                        return aftermath.pending(run, f"{why}, which has not finished", live.access)
                    return Verdict(run, Outcome("unchecked", why), run.state())
                yield POLL
            live.take_over()
        return None

    def _settle(self, live: Live, is_command: bool, ended: float) -> Task[tuple[Verdict, bool]]:
        """The verdict, and whether anybody needs to hear it."""
        run = live.run
        left_to_finish = invocation.is_rescue(run.operation) and self._shutdown.began is not None
        troubled = bool(run.interrupts) or left_to_finish or run.died
        while live.probing and run.probe_id:
            yield POLL
        why = _why_unchecked(run, troubled)
        if not why:
            self.note(live)
        # What a run that ends by itself leaves running is meant to, unless its lock says otherwise.
        children = live.members if troubled or run.status is None else ()
        if troubled:
            yield from tree.end_all(children)
        client = None if why else client_for(run, live.way_to_lock(), self._patience(PATIENCE))
        if client and client.takes_lock and not (troubled or is_command or run.probe_id):
            why = yield from self._wait_for_quiet(run, client)
        if why:
            unlocked = True if why == PASSED_ON else None
            verdict = Verdict(run, Outcome("unchecked", why), run.state(unlocked))
            return verdict, bool(run.unsaved) or (why == UNFOLLOWED) or (
                troubled and run.operation in invocation.LOCKS_AS
            )

        deadline = self._patience(PATIENCE_AFTER_DEATH if run.died else PATIENCE)
        access = live.way_to_lock()
        if run.died and run.seen_holding and access and not run.lock_id:
            self._tasks.add(learn_version(run, access, deadline))  # beside the probe
        case = Case(
            run,
            access,
            self._policy(live),
            lambda: Scene(True, "watched", self._live_runs(), time.monotonic() - ended),
            deadline,
            save=lambda: self._save(live),
            retry=troubled or bool(run.seen_holding and run.status),
            children=children,
        )
        verdict = yield from aftermath.final_verdict(case, watched=True)
        lock, why, _, holder, _ = verdict.outcome
        if lock == "unknown" and not (troubled or holder or run.probe_id or run.unsaved):
            if not run.seen_holding:  # and it has said why, if it failed
                if run.status and run.backend and run.backend.type in backends.TRAITS:
                    log.info(f"could not check whether the run left a lock: {why}", **subject(run))
                return verdict._replace(outcome=Outcome("unchecked", why)), False
            verdict = verdict._replace(calm=run.status is None and run.id_proof != "prompt")
        return verdict, troubled or bool(run.unsaved) or lock in ("released", "kept", "unknown")

    def _wait_for_quiet(self, run: Run, client: Client) -> Task[str | None]:
        """A probe that takes the lock could fail a script's next step. Returns why none is due."""
        if run.lock_id and not client.peek_takes_lock:
            holder = (yield from client.peek(lambda: True)).holder
            if holder and holder.id == run.lock_id:
                return None
        quiet = QUIET_AFTER_PROMPT if run.id_proof == "prompt" else QUIET
        quiet_since = time.monotonic()
        first_seen: dict[str, float] = {}
        while self._shutdown.phase is Phase.RUN and time.monotonic() < quiet_since + quiet:
            now = time.monotonic()
            others = [it for it in self._live_runs() if ownership.may_share_state(run, it)]
            if ownership.heir_of(run, others):
                return PASSED_ON
            if others and not run.seen_holding:
                return "a probe could have got in the way of the next run"
            if any(now > first_seen.setdefault(it.key, now) + RIVAL_PATIENCE for it in others):
                return None  # that one waits for the lock or has it
            quiet_since = now if others else quiet_since
            yield POLL
        return None

    def _save(self, live: Live) -> bool:
        keeper = self.keeper_of(live)
        if self.record(live):
            return True
        if not self._tell_outers(live, keeper):  # one of them could take over, and judge afresh
            return False
        if not keeper or not keeper.misleads(live.run):
            return True
        with suppress(OSError):
            os.unlink(keeper.path(live.run))
        return not os.path.exists(keeper.path(live.run))

    def _finish(self, live: Live, verdict: Verdict | None) -> None:
        if (keeper := self.keeper_of(live)) and keeper.fd is not None:
            with log.contained("close a run record"):
                record = self._record_of(live, keeper)
                if verdict and verdict.outcome.remains:
                    keeper.give_up(record)
                else:
                    keeper.retire(record, warn=bool(verdict and verdict.released_in_doubt))
        del self.unsettled[live.run.key]
        live.close()
        if verdict:
            self.tell_verdict(live.run.key, verdict)

    def tell_verdict(self, key: str, verdict: Verdict | None) -> None:
        for outer in self.outers:
            outer.send("verdict", key, verdict and verdict_to_json(verdict))

    def _patience(self, seconds: float) -> Callable[[], float]:
        limit = time.monotonic() + seconds
        return lambda: min(limit, self._shutdown.times.finish)


PASSED_ON = "a later run has held it since"
UNFOLLOWED = "this command can hold the lock for a while, and tfinit cannot tell whether it did"


def _why_unchecked(run: Run, troubled: bool) -> str | None:
    """None if the run may have left a lock."""
    if run.died and invocation.may_lock_briefly(run.operation):
        return UNFOLLOWED
    if not run.locking:
        return "the run takes no lock"
    if run.never_began:
        return "it was stopped before it began"
    shown = run.succeeded and run.operation in invocation.FAILS_IF_UNLOCK_DOES
    return "no sign of failure" if shown and not troubled and not run.probe_id else None

"""Our own runs from beginning to end: each one's record, its lock's ID, and its verdict."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING

from tfinit.backends import base as backends
from tfinit.backends.engine_probe import ENGINE_MEMORY, version_of
from tfinit.core import invocation, ownership
from tfinit.core.holder import Holder
from tfinit.core.ownership import Circumstances, Sighting
from tfinit.core.process import Process
from tfinit.core.risk import Cause
from tfinit.core.run_events import OuterJoined, OuterUsesLeases, RunEnded, RunSeen, VerdictReached
from tfinit.core.settings import stricter
from tfinit.core.stop import Stop
from tfinit.core.verdict import (
    UNFOLLOWED,
    LockStatus,
    Verdict,
    is_in_the_way,
    why_unchecked,
)
from tfinit.engines.tracker import Tracker
from tfinit.journal.audit import Stocktake
from tfinit.journal.compare import Journal
from tfinit.journal.entries import note_gap
from tfinit.locks.early_read import LiveCase, read_early
from tfinit.locks.settle import pending, settle, unsettled, wait_for_quiet
from tfinit.records.directory import journal_path
from tfinit.records.store import Store, open_store, reopen_store
from tfinit.records.writer import RecordWriter, open_records
from tfinit.shield.above import Outers
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import in_background, off_loop

if TYPE_CHECKING:
    from tfinit.journal.writer import Scribe

PATIENCE_AFTER_DEATH, PATIENCE = 30.0, 10.0  # with a backend that fails, if there is no deadline
FOR_DISK, FOR_LAST_WRITES, FOR_RESCUE = 1.0, 5.0, 30.0  # then we go on without it


class Runs:
    """``found_late``: the engines were at work before we came."""

    def __init__(
        self,
        stop: Stop,
        tracker: Tracker,
        found_late: bool,
        on_new_run: Callable[[LiveCase], None],
    ) -> None:
        self.stop, self.found_late, self.settings = stop, found_late, stop.settings
        self._on_new_run = on_new_run
        self.engines, self.outers = tracker.following, Outers(tracker)
        self.unsettled: dict[str, WatchedRun] = {}
        self.scribe: Scribe | None = None  # if we read the output
        self.command_pid = 0

    @cached_property
    def store(self) -> Store | None:
        return open_store(self.settings)

    def handle(self, event: object) -> None:
        if isinstance(event, RunSeen):
            if event.run.key not in self.unsettled:
                self.unsettled[event.run.key] = WatchedRun(self, event)
                if event.owned and (event.run.locking or event.run.creates):
                    self._on_new_run(self.unsettled[event.run.key])
            self.unsettled[event.run.key].observe(event)
        elif isinstance(event, RunEnded):
            self.unsettled[event.key].end(event)
        elif (
            isinstance(event, VerdictReached)
            and event.verdict
            and event.key == event.verdict.run.id
        ):
            self.outers.tell_recovered(event.key, event.verdict)
        elif isinstance(event, OuterUsesLeases) and self._has_no_place:
            self.settings = self.settings._replace(records="kubernetes")
            self.store = open_store(self.settings)
        elif isinstance(event, OuterJoined):
            moves = self._has_no_place and event.state_dir
            self.settings = self.settings._replace(
                unlock=stricter(self.settings.unlock, event.policy),
                no_early_probe=self.settings.no_early_probe or event.no_early_probe,
                state_dir=self.settings.state_dir or event.state_dir,
            )
            if moves:
                self.store = open_store(self.settings)
            for watched in self.unsettled.values():
                watched.publish()

    @property
    def _has_no_place(self) -> bool:
        return not self.settings.state_dir and self.settings.records == "directory"

    async def close(self) -> None:
        unfinished = sum(watched.writer is not None for watched in self.unsettled.values())
        await tasks.until(lambda: tasks.count("record") <= unfinished, FOR_LAST_WRITES)
        if len(open_records()) > unfinished:
            place = "API server" if self.settings.records == "kubernetes" else "state directory"
            line = f"the {place} does not answer, so its records may be out of date"
            log.warning("records_unavailable", line)
        elif "store" in vars(self) and self.store and self.store.fd is not None:
            with suppress(OSError), tasks.patience(FOR_LAST_WRITES):
                await off_loop(self.store.close)


class WatchedRun(LiveCase):
    has_just_ended = True

    def __init__(self, runs: Runs, seen: RunSeen) -> None:
        super().__init__(seen.run, seen.access, runs.settings.unlock)
        self.writer: RecordWriter | None = None
        self._runs, self._seen = runs, seen
        self._told = True  # the tfinits above us have the latest news
        self._reading: tasks.Task | None = None
        self._ended_at = 0.0
        scribe = runs.scribe if seen.owned and invocation.has_journal(seen.run.operation) else None
        self._scribe = scribe if scribe and scribe.follows(seen.run, runs.command_pid) else None
        if seen.owned and not self._scribe:
            self.learn(why_no_journal="off" if runs.settings.shield is False else "bypassed")
        self._while_alive = [tasks.start(self._follow(), "service")]

    @property
    def awaits_id(self) -> bool:
        given_up = self._reading and self._reading.done
        return self._wants_id and not self.run.lock_id and not given_up

    @property
    def _wants_id(self) -> bool:
        return ownership.may_read_early(self.run) and not self._runs.settings.no_early_probe

    # While it lives

    def observe(self, seen: RunSeen) -> None:
        self._seen, self.access = seen, seen.access
        self.run = seen.run._replace(**self._learned)
        self.publish()

    def publish(self) -> None:
        """To the report, and if the run is ours to its record and to the tfinits above us."""
        run, runs, inherited = self.run, self._runs, self._seen.inherited
        self.policy = stricter(self._seen.policy, runs.settings.unlock)
        # Only a read that could leave a lock is worth finishing once it is of no use.
        if self._reading and not self._wants_id and not run.probe_id:
            self._reading.cancel()
        why = "the run had not ended" if run.ended is None else "it has not been checked yet"
        at = self._ended_at or time.monotonic()
        tasks.post(VerdictReached(run.key, pending(run, why, self.access), False, at))
        if not self._seen.owned:
            return
        store = runs.store if run.locking or run.creates or self._scribe else None
        if not self.writer and (store := reopen_store(*inherited, store) if inherited else store):
            self.writer = RecordWriter(store, run, bool(inherited))
            self._while_alive.append(tasks.start(self._complete_record(self.writer), "service"))
        told = runs.outers.tell(run, self.policy, self.writer.store if self.writer else None)
        self._told = len(told) == len(runs.outers.pids)
        if writer := self.writer:
            writer.write(run, self.policy, held_by_init=1 in (os.getpid(), *told))
            # If a tfinit above us will take over, the canary must keep out of the record.
            record = (
                None
                if runs.outers.pids or writer.store.fd is None
                else (writer.store.path, writer.name)
            )
            runs.engines.entrust(run.key, record, writer.store.fd)

    async def _follow(self) -> None:
        await self.save()
        log.debug("engine_found", "found an engine", pid=self.run.pid, **self.run.label)
        await tasks.until(lambda: self.run.seen_holding)
        first = time.monotonic()
        await self.save()
        log.debug(
            "lock_seen", "saw the engine holding its lock", pid=self.run.pid, **self.run.label
        )
        await tasks.until(lambda: self._seen.owned)
        if self.awaits_id:
            self._reading = tasks.start(read_early(self, first, self._runs.found_late), "probe")

    async def _complete_record(self, writer: RecordWriter) -> None:
        await tasks.until(lambda: writer.life_file)
        self.publish()  # now with the life file
        if self._seen.inherited and writer.store.fd is not None:
            in_background(note_gap, journal_path(writer.name))
        elif self._scribe:
            self._while_alive.append(
                tasks.start(self._save_journal(writer, self._scribe), "service")
            )
        # Whoever recovers it may have another version.
        if self.access and not self.run.version and host.spare_memory() > ENGINE_MEMORY:
            with tasks.patience(PATIENCE):
                self.learn(version=await version_of(self.access) or self.run.version)
            self.publish()

    async def _save_journal(self, writer: RecordWriter, scribe: "Scribe") -> None:
        await tasks.until(lambda: writer.exists)  # or it would be tidied away
        scribe.save_to(writer.store, writer.name)

    async def save(self, seconds: float = FOR_DISK) -> bool:
        self.publish()
        self.saved = (not self.writer or await self.writer.written(seconds)) and self._told
        return self.saved

    async def pin(self) -> bool:
        # A tfinit above us that missed the news could take over, and judge afresh.
        saved, writer = await self.save(PATIENCE), self.writer
        return saved or (self._told and writer is not None and await writer.cannot_mislead())

    def sighting(self) -> Sighting | None:
        return self._runs.engines.by_key[self.run.key].sighting()

    def recount(self) -> None:
        self.run = (self._runs.engines.recount(self.run.key) or self.run)._replace(**self._learned)

    def way_to_lock(self) -> backends.Access | None:
        access, binary = super().way_to_lock(), self._seen.binary
        if not access or binary is None:
            return access
        with suppress(OSError):
            if os.path.samestat(os.fstat(binary), os.stat(self.run.executable)):
                return access
        held = host.descriptor_path(os.getpid(), binary)
        return access._replace(executable=held or access.executable)

    async def circumstances(self) -> Circumstances:
        living = [one.run for one in self._runs.unsettled.values() if one.run.ended is None]
        return Circumstances(True, "watched", living, time.monotonic() - self._ended_at)

    # After its end

    def end(self, event: RunEnded) -> None:
        self._ended_at = event.at
        for task in self._while_alive:
            task.cancel()
        if event.was_shim:  # at once, since the real engine can have the same key
            del self._runs.unsettled[event.key]
            tasks.post(VerdictReached(event.key, None))
            if self._scribe:
                self._scribe.forget_run()
            if self.writer:
                self.writer.disown()
        tasks.start(self._close(keep=False) if event.was_shim else self._conclude(event), "settle")

    async def _conclude(self, event: RunEnded) -> None:
        if isinstance(event.below, Verdict):
            verdict, speak = event.below, event.below.is_news and not event.was_said
        elif event.below:
            verdict, speak = pending(self.run, event.below, self.access), True
        else:
            verdict, speak = pending(self.run, "tfinit failed while it was checking"), True
            with log.contained("settle a run"):
                await self._look_for_unsaved_state()
                verdict, speak = await self._settle(event.was_command)
                speak &= verdict.is_news or not self.is_refused  # the refusal is the last word
        if self.writer:
            verdict = verdict._replace(state_dir=self.writer.store.path)
            self.writer.write(self.run, self.policy)
        if self._scribe and (verdict.lock.remains or verdict.risk.in_doubt):
            await self._scribe.save_last()
        await self._close(keep=verdict.lock.remains)
        verdict = verdict._replace(settled=time.time())
        del self._runs.unsettled[event.key]
        self._runs.engines.forget(event.key)
        self._runs.outers.tell_verdict(event.key, verdict)
        tasks.post(VerdictReached(event.key, verdict, speak, event.at))

    async def _close(self, keep: bool) -> None:
        if self.writer:
            await self.writer.close(keep, min(FOR_DISK, tasks.time_left() / 2))
        for fd in (self._seen.binary, self._seen.inherited and self._seen.inherited[2]):
            if isinstance(fd, int):
                os.close(fd)

    @property
    def _store(self) -> Store | None:
        if self.writer:
            return self.writer.store
        return self._runs.store if invocation.writes_state(self.run.operation) else None

    async def _look_for_unsaved_state(self) -> None:
        if not (run := self.run).succeeded:
            # By the clock as it is now too, in case it was set back.
            since = min(run.started, host.started_at(Process(run.pid, run.born)))
            with tasks.patience(min(FOR_RESCUE, tasks.time_left() / 2)):
                await self.rescue_state(self._store, since)
        self._runs.engines.let_go(run.key)

    async def _journal(self) -> Journal | None:
        if self._scribe:
            return await self._scribe.close()
        if self.writer and self._seen.inherited:
            with suppress(OSError), tasks.patience(FOR_DISK):
                journal = await off_loop(self.writer.store.journal, self.writer.name)
                return journal and journal.with_gap()
        return None

    async def _settle(self, was_command: bool) -> tuple[Verdict, bool]:
        """The verdict, and whether anybody needs to hear it."""
        await tasks.until(lambda: not self._reading or self._reading.done)
        run, stop = self.run, self._runs.stop
        left_to_finish = invocation.is_rescue(run.operation) and stop.began is not None
        troubled = bool(run.interrupts) or left_to_finish or run.died
        # What a run that ends by itself leaves running is meant to, unless its lock says otherwise.
        self.children = run.members if troubled or run.status is None else ()
        self.retry = troubled or bool(run.seen_holding and run.status)
        await tree.end_all(self.children if troubled else ())
        journal = await self._journal()
        stocktake = Stocktake(self, journal, self._store)
        await stocktake.before_release()
        self.publish()
        why = why_unchecked(run, troubled)
        if not (why or troubled or was_command or run.probe_id):
            why = await wait_for_quiet(self, stop)
        if why:
            matters = run.operation in (*invocation.LOCKS_AS, "test")
            verdict = await self._verdict_with(LockStatus("unchecked", why), journal, stocktake)
            return verdict, _is_worth_saying(verdict) or (troubled and matters) or why == UNFOLLOWED

        if run.died and run.seen_holding and not run.lock_id and self.access:
            tasks.start(version_of(self.access), "probe", PATIENCE)  # beside the probe
        patience = (PATIENCE_AFTER_DEATH if run.died else PATIENCE) + len(self._runs.unsettled) - 1
        with tasks.patience(patience if tasks.time_left() == inf else inf):
            lock = await settle(self)
        verdict = await self._verdict_with(lock, journal, stocktake)
        run, troubled = self.run, troubled or bool(self.run.untracked and self.run.untracked.total)
        if lock.word == "unknown" and not (troubled or lock.holder or run.probe_id or run.unsaved):
            if not run.seen_holding:  # and it has said why, if it failed
                line = f"could not check whether the run left a lock: {lock.why}"
                if run.status and run.backend and run.backend.type in backends.TRAITS:
                    log.info("lock_unchecked", line, **run.label)
                return verdict._replace(lock=LockStatus("unchecked", lock.why)), False
            verdict = verdict._replace(calm=run.status is None and run.id_proof != "prompt")
        if lock.holder and is_in_the_way(run, lock) and not troubled:
            await self._name_holder(verdict, lock.holder)
        is_news = _is_worth_saying(verdict) or lock.remains or lock.word == "released"
        return verdict, troubled or is_news

    async def _verdict_with(
        self, lock: LockStatus, journal: Journal | None, stocktake: Stocktake
    ) -> Verdict:
        self.learn_from(lock, journal)
        await stocktake.after_release()
        return Verdict(self.run, lock)

    async def _name_holder(self, verdict: Verdict, holder: Holder) -> None:
        """The run has failed, most likely on this lock."""
        from tfinit.locks import who_holds as whose

        with log.contained("say who holds the lock"), tasks.patience(FOR_DISK):
            manual = unsettled(self.run._replace(lock_id=holder.id), "", self.access).manual
            found = await whose.look_up(self.run, holder, manual, self._runs.settings)
            log.info("lock_in_the_way", found.line(time.time()), **verdict.label)


def _is_worth_saying(verdict: Verdict) -> bool:
    is_named = verdict.run.untracked is not None and verdict.run.untracked.total > 0
    return is_named or verdict.risk.in_doubt or verdict.risk.cause is Cause.FAILED_UNSEEN

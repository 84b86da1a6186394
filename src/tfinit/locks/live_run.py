"""Our own runs from beginning to end: each one's record, its lock's ID, and its verdict."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from tfinit.backends import manual_command, pending
from tfinit.backends.access import Access
from tfinit.backends.calling import ENGINE_MEMORY, version_of
from tfinit.core import invocation, limits
from tfinit.core.holder import Holder
from tfinit.core.ownership import Circumstances, knows_id, may_read_early
from tfinit.core.reasons import Why
from tfinit.core.risk import Cause
from tfinit.core.settings import stricter
from tfinit.core.stop import Stop
from tfinit.core.verdict import LockStatus, Verdict, VerdictReached, is_in_the_way, why_unchecked
from tfinit.engines.engine import Engine
from tfinit.engines.following import EngineChanged, EngineEnded
from tfinit.engines.names import CACHE_TURN
from tfinit.engines.provisioners import living
from tfinit.engines.tracker import Tracker
from tfinit.journal import entries
from tfinit.journal.writer import JournalWriter
from tfinit.locks.case import Case
from tfinit.locks.early_read import EarlyReader
from tfinit.locks.settle import settle, wait_for_quiet
from tfinit.outputs.wording import words
from tfinit.records.directory import journal_path
from tfinit.records.places import open_store, reopen_store
from tfinit.records.store import Store
from tfinit.records.writer import RecordWriter, open_records
from tfinit.shield.above import TfinitsAbove
from tfinit.system import host, log, tasks, tree
from tfinit.system.threads import in_background, off_loop


class OwnRuns:
    """What they have in common."""

    def __init__(self, stop: Stop, tracker: Tracker) -> None:
        self.stop, self.tracker, self.above = stop, tracker, TfinitsAbove(tracker, stop)
        self.on_new_run: Callable[[WatchedRun], object] = bool
        self.unsettled: dict[str, WatchedRun] = {}
        self.journal: JournalWriter | None = None  # if we read the command's output
        self._store: Store | None = None
        self._has_named_bypass = False
        self._opening: tasks.Task | None = None

    @property
    def are_reading_ids(self) -> bool:
        """Of engines that were found late, whose interrupt has to wait for that."""
        keys = [engine.run.key for engine in self.tracker.engines.values() if engine.is_visitor]
        return any(key not in self.unsettled or self.unsettled[key].awaits_id for key in keys)

    def _name_bypass_of_cache(self, engine: Engine) -> None:
        """Once, since a server may call every init by its path."""
        environ, has_cache = engine.launch.environ, self.stop.settings.plugin_cache
        is_bypass = has_cache and environ and CACHE_TURN not in environ
        if is_bypass and not self._has_named_bypass:
            self._has_named_bypass = True
            line = "--plugin-cache has no effect on an init that does not go through the shield's "
            log.warning("setting_ignored", f"{line}link on PATH: {engine.run.executable}")

    def take(self, event: object) -> None:
        match event:
            case EngineChanged(engine):
                if (run := engine.run).key not in self.unsettled:
                    self.unsettled[run.key] = WatchedRun(self, engine)
                    if engine.owned and run.operation == "init":
                        self._name_bypass_of_cache(engine)
                    if engine.owned and (run.locking or run.creates):
                        self.on_new_run(self.unsettled[run.key])
                self.unsettled[run.key].publish()
            case EngineEnded(engine):
                self.unsettled[engine.run.key].end(event)
            case VerdictReached(key, verdict) if verdict and key == verdict.run.id:
                self.above.tell_verdict(key, verdict)

    async def open_store(self) -> Store | None:
        async def open_it() -> None:
            self._store = await off_loop(open_store, self.stop.settings)

        opening = self._opening = self._opening or tasks.start(open_it(), "service")
        await tasks.until(lambda: opening.done)
        return self._store

    async def close(self) -> None:
        unfinished = sum(watched.writer is not None for watched in self.unsettled.values())
        has_time = tasks.time_left() > limits.DISK_WRITE
        await tasks.until(lambda: tasks.count("record") <= unfinished, limits.LAST_WRITES)
        if self._store and len(open_records()) > unfinished:
            place = "state directory" if self._store.is_trusted else "API server"
            why = "does not answer" if has_time else "was not written to in the time left"
            line = f"the {place} {why}, so its records may be out of date"
            log.warning("records_unavailable", line)
        elif self._store and self._store.fd is not None:
            with suppress(OSError), tasks.within(limits.LAST_WRITES):
                await off_loop(self._store.close)


class WatchedRun(Case):
    has_just_ended = True

    def __init__(self, runs: OwnRuns, engine: Engine) -> None:
        super().__init__(engine, engine.access)
        self.engine, self._runs, self._following = engine, runs, runs.tracker.following
        self._settings, journal = runs.stop.settings, runs.journal
        self.writer: RecordWriter | None = None
        self.is_refused = False  # it is an apply that we have interrupted as unsafe
        self._told = True  # the tfinits above us have the latest news
        self._reader: EarlyReader | None = None
        self._reading: tasks.Task | None = None
        self._ended_at = 0.0
        has_journal = journal and engine.owned and invocation.has_journal(self.run.operation)
        is_ours = journal and has_journal and journal.attach(self.run, runs.tracker.command_pid)
        self._journal = journal if is_ours else None
        if self._journal:
            engine.in_flight = self._journal.in_flight
        elif engine.owned:
            engine.note(why_no_journal="off" if self._settings.shield is False else "bypassed")
        self._while_alive = [tasks.start(self._follow(), "service")]
        self._while_alive.append(tasks.start(self._keep_record(), "service"))

    @property
    def awaits_id(self) -> bool:
        given_up = self._reading and self._reading.done
        return self._wants_id and not knows_id(self.run) and not given_up

    @property
    def _wants_id(self) -> bool:
        return may_read_early(self.run) and not self._settings.no_early_probe

    def publish(self) -> None:
        """To the report, and if the run is ours to its record and to the tfinits above us."""
        run, engine, above = self.run, self.engine, self._runs.above
        if engine.locating:  # its backend may be another than the one that we have
            return
        if engine.workers and not run.seen_on:
            engine.note(seen_on="here")
            run = self.run
        self.access = engine.access
        self.policy = stricter(engine.policy, self._settings.unlock, self._settings.unlock_above)
        # Only a read that could leave a lock is worth finishing once it is of no use.
        if self._reading and not self._wants_id and not run.probe_id:
            self._reading.cancel()
        so_far = pending(run, Why.NOT_CHECKED_YET if run.ended else Why.NOT_ENDED, self.access)
        tasks.post(VerdictReached(run.key, so_far, False, self._ended_at or time.monotonic()))
        if not engine.owned:
            return
        news = run._replace(untracked=None)  # only its verdict needs that long list
        told = above.tell(news, self.policy, self.writer.store if self.writer else None)
        self._told = len(told) == len(above.pids)
        if writer := self.writer:
            writer.write(run, self.policy, held_by_init=1 in (os.getpid(), *told))
            # If a tfinit above us will take over, the canary must keep out of the record.
            is_canarys = not above.pids and writer.store.fd is not None
            record = (writer.store.path, writer.name) if is_canarys else None
            self._following.canaries.entrust(engine, record, writer.store.fd)

    async def _follow(self) -> None:
        engine, pid = self.engine, self.run.pid
        await self.save()
        log.debug("engine_found", "found an engine", pid=pid, **self.run.label)
        await tasks.until(lambda: self.run.seen_holding and not engine.locating)
        self._reader = EarlyReader(self, engine, partial(self._following.recount, engine))
        await self.save()
        log.debug("lock_seen", "saw the engine holding its lock", pid=pid, **self.run.label)
        await tasks.until(lambda: engine.owned)
        if self.awaits_id:
            reading = self._reader.read(engine.is_visitor, self._runs.stop.deadlines)
            self._reading = tasks.start(reading, "probe")

    async def _open_record(self) -> bool:
        """False if the store has not answered in time."""
        run, inherited = self.run, self.engine.inherited
        needs_one = self.engine.owned and (run.locking or run.creates or self._journal)
        store = await self._runs.open_store() if needs_one and not self.writer else None
        if not self.writer and (store := reopen_store(*inherited, store) if inherited else store):
            first = run._replace(seen_holding=None)  # ``publish`` says whether that can be believed
            self.writer = RecordWriter(store, first, self.policy, bool(inherited))
        return bool(self.writer) or not needs_one or tasks.time_left() > 0

    async def _keep_record(self) -> None:
        await tasks.until(lambda: self.engine.owned)
        await self._open_record()
        if not (writer := self.writer):
            return
        self.publish()
        await tasks.until(lambda: writer.life_file)
        self.publish()  # now with the life file
        if self.engine.inherited and writer.store.fd is not None:
            in_background(entries.note_gap, journal_path(writer.name))
        elif self._journal:
            self._journal.save_beside(writer)
        # Whoever recovers it may have another version.
        if self.access and not self.run.version and host.spare_memory() > ENGINE_MEMORY:
            with tasks.within(limits.REQUEST):
                self.engine.note(version=await version_of(self.access) or self.run.version)
            self.publish()

    async def save(self, seconds: float = limits.DISK_WRITE) -> bool:
        with tasks.within(seconds):
            is_open = await self._open_record()
            self.publish()
            saved = (await self.writer.written() if self.writer else is_open) and self._told
        if self._reader:
            self._reader.is_on_record = saved
        return saved

    async def pin(self) -> bool:
        # A tfinit above us that missed the news could take over, and judge afresh.
        saved, writer = await self.save(limits.REQUEST), self.writer
        return saved or (self._told and (writer is None or await writer.cannot_mislead()))

    def way_to_lock(self) -> Access | None:
        access, binary = super().way_to_lock(), self.engine.binary
        if not access or binary is None:
            return access
        with suppress(OSError):
            if os.path.samestat(os.fstat(binary), os.stat(self.run.executable)):
                return access
        held = host.descriptor_path(os.getpid(), binary)
        return access._replace(executable=held or access.executable)

    async def circumstances(self) -> Circumstances:
        # An engine whose directory is being read again is not yet known to hold any one lock.
        engines = [one for one in self._following.by_key.values() if one.run.ended is None]
        living = [it.run._replace(seen_holding=None) if it.locating else it.run for it in engines]
        return Circumstances(True, "watched", living, time.monotonic() - self._ended_at)

    def end(self, event: EngineEnded) -> None:
        self._ended_at = event.at
        for task in self._while_alive:
            task.cancel()
        if event.was_shim:  # it goes at once, since the real engine can have the same key
            del self._runs.unsettled[self.run.key]
            tasks.post(VerdictReached(self.run.key, None))
            if self._journal:
                self._journal.detach()
            if self.writer:
                self.writer.disown()
        tasks.start(self._close(keep=False) if event.was_shim else self._conclude(event), "settle")

    async def _conclude(self, event: EngineEnded) -> None:
        key, verdict = self.run.key, event.verdict or pending(self.run, Why.FAULT)
        speak = not event.verdict or (verdict.is_news and not event.was_said)
        if not event.verdict:
            with log.contained("settle a run"):
                verdict, speak = await self._settle(await self._rescue(), event.was_command)
                speak &= verdict.is_news or not self.is_refused  # the refusal is the last word
        if self.writer:
            verdict = verdict._replace(state_dir=self.writer.store.path)
            self.writer.write(self.run, self.policy)
        if self._journal and (verdict.lock.remains or verdict.risk.in_doubt):
            await self._journal.save_last()
        await self._close(keep=verdict.lock.remains)
        verdict = verdict._replace(settled=time.time())
        del self._runs.unsettled[key]
        self._following.forget(self.engine)
        self._runs.above.tell_verdict(key, verdict)
        tasks.post(VerdictReached(key, verdict, speak, event.at))

    async def _close(self, keep: bool) -> None:
        if self.writer:
            await self.writer.close(keep, min(limits.DISK_WRITE, tasks.time_left() / 2))
        for fd in (self.engine.binary, self.engine.inherited and self.engine.inherited[2]):
            if isinstance(fd, int):
                os.close(fd)

    async def _rescue(self) -> Store | None:
        """Look for a state that failed to upload. Returns the store that its copy would be in."""
        run, store = self.run, None
        with tasks.within(min(limits.OUTAGE, tasks.time_left() / 2)):
            if not self.writer and (self.engine.inherited or not run.succeeded):
                await self.save()  # it has ended before we had opened its record
            if self.writer or (invocation.writes_state(run.operation) and not run.succeeded):
                store = self.writer.store if self.writer else await self._runs.open_store()
            if not run.succeeded:
                # Its start is also taken by the clock as it is now, which may have been set back.
                since = min(run.started, host.started_at(self.engine.process))
                await self.rescue_state(store, since)
        self._following.let_go(self.engine)
        return store

    async def _read_journal(self) -> entries.Journal | None:
        if self._journal:
            return await self._journal.close(self.run)
        if not (self.writer and self.engine.inherited):
            return None
        journal, run = None, self.run
        with suppress(OSError), tasks.within(limits.DISK_WRITE):
            journal = await off_loop(entries.load, self.writer.store, self.writer.name)
        if not journal and (not run.creates or self._settings.shield is False):
            return None
        if not (run.succeeded or run.died or (journal and "closed" in journal.marks)):
            # It outlived its tfinit, whose canary has interrupted it before we could count that.
            self.engine.note(interrupts=max(1, self.run.interrupts))
        return (journal or entries.Journal()).with_gap()

    async def _settle(self, store: Store | None, was_command: bool) -> tuple[Verdict, bool]:
        """The verdict, and whether anybody needs to hear it."""
        await tasks.until(lambda: not self._reading or self._reading.done)
        run, stop = self.run, self._runs.stop
        left_to_finish = invocation.is_rescue(run.operation) and stop.began is not None
        troubled = bool(run.interrupts) or left_to_finish or run.died
        # A run that ends by itself may mean to leave a process running, such as a tunnel.
        self.children = run.members if troubled or run.status is None else ()
        self.retry = troubled or bool(run.seen_holding and run.status)
        if troubled:
            await self._end_children()
        audit = self.audit(await self._read_journal(), store)
        await audit.before_release(self.policy == "safe")
        self.publish()
        why = Why.SERVERS_RUN if self.run.executes == "server" else why_unchecked(run, troubled)
        if not (why or troubled or was_command or run.probe_id):
            why = await wait_for_quiet(self, stop)
        lock = LockStatus("unchecked", why) if why else await self._settle_lock()
        await self.learn_from(lock, audit)

        run, verdict = self.run, Verdict(self.run, lock)
        names_resources = bool(run.untracked and run.untracked.total)
        risk = verdict.risk
        is_risky = names_resources or risk.in_doubt or risk.cause is Cause.FAILED_UNSEEN
        if why:
            matters = run.operation in (*invocation.LOCKS_AS, "test")
            return verdict, is_risky or (troubled and matters)
        troubled |= names_resources
        if lock.word == "unknown" and not (troubled or lock.holder or run.probe_id or run.unsaved):
            if not run.seen_holding:  # if it has failed, it has said why itself
                line = f"could not check whether the run left a lock: {words(lock.why)}"
                if run.status and run.backend and run.backend.is_known:
                    log.info("lock_unchecked", line, **run.label)
                return verdict._replace(lock=LockStatus("unchecked", lock.why)), False
            verdict = verdict._replace(calm=run.status is None and run.id_proof != "prompt")
        if lock.holder and is_in_the_way(run, lock) and not troubled:
            await self._name_holder(verdict, lock.holder)
        return verdict, troubled or is_risky or lock.remains or lock.word == "released"

    async def _end_children(self) -> None:
        asked = set(self.children) - set(self.run.providers)

        async def say_if_slow() -> None:
            await tasks.until(seconds=limits.WIND_UP)
            left = (info.name for info in living(asked))
            line = f"waiting for what the run has left running to end: {', '.join(left)}"
            log.info("waiting", line, **self.run.label)

        reminder = tasks.start(say_if_slow(), "service")
        await self.engine.provisioners.ask_to_end(asked)
        reminder.cancel()
        self.children = {*self.children, *asked}
        await tree.end_all(self.children)

    async def _settle_lock(self) -> LockStatus:
        run = self.run
        if run.died and run.seen_holding and not knows_id(run) and self.access:
            tasks.start(version_of(self.access), "probe", limits.REQUEST)  # beside the probe
        seconds = (limits.OUTAGE if run.died else limits.REQUEST) + len(self._following.by_key) - 1
        with tasks.within(seconds if tasks.time_left() == inf else inf):
            return await settle(self)

    async def _name_holder(self, verdict: Verdict, holder: Holder) -> None:
        """The run has failed, most likely on this lock."""
        from tfinit.locks.who_holds import look_up

        with log.contained("say who holds the lock"), tasks.within(limits.DISK_WRITE):
            manual = manual_command(self.run, self.access, holder)
            found = await look_up(self.run, holder, manual, self._settings)
            log.info("lock_in_the_way", found.line(time.time()), **verdict.label)

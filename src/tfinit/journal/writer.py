"""Keeping the journal of a run as its output goes by: in memory, and beside its record."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

from tfinit.core import invocation, limits, settings
from tfinit.core.invocation import Invocation
from tfinit.core.run import Run
from tfinit.journal import entries
from tfinit.journal.entries import Journal, Mark, Step
from tfinit.journal.progress import Progress
from tfinit.records.directory import journal_path
from tfinit.records.store import Store
from tfinit.records.writer import RecordWriter
from tfinit.system import attempt, host, log, tasks
from tfinit.system.taps import Spool, Tap
from tfinit.system.threads import off_loop

if TYPE_CHECKING:
    from tfinit.records.leases import Leases


MOST_IN_LEASE, TO_LEASE_PER_SECOND = 64 << 10, 6 << 10  # bytes


class JournalWriter:
    """The taps' threads call it as well as the loop."""

    def __init__(self, taps: list[Tap], asked: Invocation) -> None:
        self._taps, self._run_key = taps, ""
        self._entries: list[Step | Mark] = []
        self._file: Spool | None = None
        self._saving: tasks.Task | None = None
        self._to_lease: Callable[[bytes], None] | None = None
        self._turn, self._has_skipped = threading.Lock(), False
        self._errors_go_to_file = False
        self._note_options(asked)
        self._streams = [Progress(1 in tap.fds, clock=time.time) for tap in taps]
        for tap, progress in zip(taps, self._streams, strict=True):
            tap.observe = partial(self._observe, progress)
        self._add([] if 1 in taps[0].fds else ["gap"])
        self._output = attempt(os.readlink, host.descriptor_path(os.getpid(), taps[0].inlet) or "")

    def attach(self, run: Run, command_pid: int) -> bool:
        """Make it this run's journal. False if it is already another's."""
        if not self._run_key:
            log.beside[:] = [tap.spool for tap in self._taps if 2 in tap.fds]
            self._run_key = run.key
            self._add(["old_taint"] if run.replaces_taint else [])
            if launch := host.launch(run.pid):  # a wrapper may have added some
                self._note_options(asked := invocation.parse(launch.argv[1:], launch.environ or {}))
                self._add(["refreshed"] if asked.refreshes else [])
            opened = host.descriptors(run.pid)
            output, errors = opened.get(1, ""), opened.get(2, "")
            # A wrapper that copies the output may change it, or be killed with some in hand.
            if output != self._output if output else run.pid != command_pid:
                self._add(["gap"])
            self._errors_go_to_file = errors.startswith("/") and not errors.startswith("/dev/pts/")
        return self._run_key == run.key

    @property
    def length(self) -> int:
        return len(self._entries)

    def in_flight(self) -> list[str] | None:
        """As ``Progress`` has it, after all that the engine has written so far."""
        self._taps[0].catch_up()
        return self._streams[0].in_flight()

    def detach(self) -> None:
        """The run was only a version manager that goes by the engine's name."""
        self._run_key = ""
        if self._saving:
            self._saving.cancel()
        self._saving = self._file = self._to_lease = None

    def save_beside(self, record: RecordWriter) -> None:
        async def save() -> None:
            await tasks.until(lambda: record.exists)  # or the journal would be tidied away
            if record.store.path != settings.LEASES:
                return await self._save(journal_path(record.name))
            self._to_lease = partial(cast("Leases", record.store).save_journal, record.name)
            await self._save_now_and_then()

        self._saving = self._saving or tasks.start(save(), "service")

    async def save_last(self) -> None:
        """A Lease lags behind, which matters if its record stays."""
        with suppress(OSError), tasks.within(min(limits.DISK_WRITE, tasks.time_left() / 2)):
            await self._save_to_lease()

    async def close(self, run: Run) -> Journal:
        """Call it once the engine has ended."""
        has_failed = not (run.succeeded or run.died or run.interrupts)
        if has_failed:  # a wrapper that copies the output may still have the errors in hand
            await tasks.soon(lambda: all(tap.is_at_end for tap in self._taps))
        for tap in self._taps:
            tap.catch_up()
        self._add(["disturbed"] if has_failed and self._hides_why(run) else [])
        is_unbegun = self._streams[0].was_stopped_early() and not self._has_skipped
        self._add(["unbegun", "closed"] if is_unbegun and "gap" in self._entries else ["closed"])
        if self._saving:
            self._saving.cancel()
        if file := self._file:
            file.is_awaited = True
            await tasks.until(lambda: not file.size, limits.ANSWER)
        with self._turn:
            return Journal.of(self._entries)

    def _hides_why(self, run: Run) -> bool:
        """Its errors went elsewhere, so one of them may have told of a provider that died."""
        with self._turn:
            journal = Journal.of(self._entries)
        if journal.marks & {"finished", "server"} or not (run.status or journal.steps):
            return False
        # If they went to a file, an error that we saw may be the wrapper's own.
        return self._errors_go_to_file or not any(one.has_said_why for one in self._streams)

    def _note_options(self, asked: Invocation) -> None:
        self._add(["gap"] if asked.concise else [])
        self._add(["elsewhere"] if asked.state_file else [])

    def _observe(self, progress: Progress, data: bytes) -> None:
        try:
            news = progress.feed(data) if data else []
        except Exception:  # the output has to go on
            news = ["gap"]
        self._has_skipped |= not data or "gap" in news
        if news or not data:  # with no data, the tap has fallen behind
            self._add(news if data else ["gap"])

    def _add(self, news: list[Step | Mark]) -> None:
        with self._turn:
            if news != ["gap"] or "gap" not in self._entries:
                self._entries += news
                if self._file:
                    self._file.put(entries.encode(news))

    async def _save_to_lease(self) -> int:
        """Returns how many bytes that was."""
        if not (save := self._to_lease):
            return 0
        journal = Journal.of(list(self._entries))
        data = await off_loop(lambda: entries.packed(journal.without_values(), MOST_IN_LEASE))
        await off_loop(save, data)
        return len(data)

    async def _save_now_and_then(self) -> None:
        """Each write stores it whole, so a long one is written less often."""
        saved, size = -1, 0
        while self._to_lease:
            if saved != (count := len(self._entries)):
                with suppress(OSError):
                    size, saved = await self._save_to_lease(), count
            await tasks.pause(max(limits.KUBERNETES_REQUEST, size / TO_LEASE_PER_SECOND))

    async def _save(self, path: str) -> None:
        with log.contained("keep the journal"):
            fd = await off_loop(self._create, path)
            synced = 0

            def has_failed() -> bool:
                return not self._file or bool(self._file.error)

            while not has_failed():
                synced = len(self._entries)
                with suppress(OSError):
                    await off_loop(os.fsync, fd)
                await tasks.until(has_failed, limits.HEARTBEAT)
                # The heartbeat wakes the loop each second, so this needs no timer of its own.
                await tasks.until(lambda: has_failed() or len(self._entries) > synced)  # noqa: B023
            await off_loop(entries.note_gap, path)

    def _create(self, path: str) -> int:
        with self._turn:
            earlier = list(self._entries)
        fd = entries.create(path, entries.encode(earlier))
        file = Spool(fd)
        with self._turn:
            file.put(entries.encode(self._entries[len(earlier) :]))
            self._file = file
        return fd


def go_on_with(store: Store, name: str) -> Callable[[bytes], object]:
    """For whoever copies the output after its tfinit has died, perhaps with some lines in hand."""
    earlier = entries.load(store, name)
    progress = Progress(earlier=earlier.steps if earlier else (), clock=time.time)
    fd = os.open(journal_path(name), os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)

    def observe(data: bytes) -> None:
        with suppress(Exception):  # the output has to go on
            os.write(fd, entries.encode(progress.feed(data)))

    return observe

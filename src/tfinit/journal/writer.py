"""Keeping the journal of a run as its output goes by: in memory, and beside its record."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

from tfinit.core import invocation
from tfinit.core.invocation import Invocation
from tfinit.core.run import Run
from tfinit.core.settings import LEASES
from tfinit.journal import entries as on_disk
from tfinit.journal.compare import Journal, Mark, Step
from tfinit.journal.progress import Progress
from tfinit.records.directory import journal_path
from tfinit.records.store import Store
from tfinit.system import host, log, tasks
from tfinit.system.portable import attempt
from tfinit.system.taps import Spool, Tap
from tfinit.system.threads import off_loop

if TYPE_CHECKING:
    from tfinit.records.leases import Leases

SYNC_EVERY, TO_WRITE = 1.0, 0.2
TO_LEASE_EVERY, TO_LEASE_PER_SECOND = 2.0, 6 << 10


class Scribe:
    """The taps' threads call it too."""

    def __init__(self, taps: list[Tap], asked: Invocation) -> None:
        self._taps, self._run_key = taps, ""
        self._entries: list[Step | Mark] = []
        self._file: Spool | None = None
        self._saving: tasks.Task | None = None
        self._to_lease: Callable[[Journal], int] | None = None
        self._turn = threading.Lock()
        self._note_options(asked)
        for tap in taps:
            tap.observe = partial(self._observe, Progress(operations=1 in tap.fds))
        self._add([] if 1 in taps[0].fds else ["gap"])
        self._output = attempt(os.readlink, host.descriptor_path(os.getpid(), taps[0].inlet) or "")

    def follows(self, run: Run, command_pid: int) -> bool:
        """Whether it is this run's journal, which the first run to ask makes it."""
        if not self._run_key:
            self._run_key = run.key
            self._add(["old_taint"] if run.replaces_taint else [])
            if launch := host.launch(run.pid):  # a wrapper may have added some
                self._note_options(asked := invocation.parse(launch.argv[1:], launch.environ or {}))
                self._add(["refreshed"] if asked.refreshes else [])
            output = attempt(os.readlink, host.descriptor_path(run.pid, 1) or "")
            # A wrapper that copies the output may change it, or be killed with some in hand.
            if output != self._output if output else run.pid != command_pid:
                self._add(["gap"])
        return self._run_key == run.key

    def forget_run(self) -> None:
        """It was only a version manager that goes by the engine's name."""
        self._run_key = ""
        if self._saving:
            self._saving.cancel()
        self._saving = self._file = self._to_lease = None

    def save_to(self, store: Store, name: str) -> None:
        if self._saving:
            return
        if store.path == LEASES:
            self._to_lease = partial(cast("Leases", store).save_journal, name)
        work = self._save_now_and_then() if self._to_lease else self._save(journal_path(name))
        self._saving = tasks.start(work, "service")

    async def save_last(self) -> None:
        """To a Lease, for a record that stays."""
        with suppress(OSError), tasks.patience(min(1.0, tasks.time_left() / 2)):
            if self._to_lease:
                await off_loop(self._to_lease, Journal.of(list(self._entries)))

    async def close(self) -> Journal:
        """Once the engine has ended."""
        for tap in self._taps:
            tap.catch_up()
        self._add(["closed"])
        if self._saving:
            self._saving.cancel()
        if file := self._file:
            file.is_awaited = True
            await tasks.until(lambda: not file.size, TO_WRITE)
        with self._turn:
            return Journal.of(self._entries)

    def _note_options(self, asked: Invocation) -> None:
        self._add(["gap"] if asked.concise else [])
        self._add(["elsewhere"] if asked.state_file else [])

    def _observe(self, progress: Progress, data: bytes) -> None:
        try:
            news = progress.feed(data) if data else []
        except Exception:  # the output has to go on
            news = ["gap"]
        if news or not data:  # with no data, the tap has fallen behind
            self._add(news if data else ["gap"])

    def _add(self, news: list[Step | Mark]) -> None:
        with self._turn:
            if news != ["gap"] or "gap" not in self._entries:
                self._entries += news
                if self._file:
                    self._file.put(on_disk.encode(news))

    async def _save_now_and_then(self) -> None:
        """Each write stores it whole, so a long one is written less often."""
        saved, size = -1, 0
        while self._to_lease:
            if saved != len(entries := list(self._entries)):
                with suppress(OSError):
                    size, saved = await off_loop(self._to_lease, Journal.of(entries)), len(entries)
            await tasks.pause(max(TO_LEASE_EVERY, size / TO_LEASE_PER_SECOND))

    async def _save(self, path: str) -> None:
        with log.contained("keep the journal"):
            fd = await off_loop(self._create, path)
            synced = 0

            def has_failed() -> bool:
                return not self._file or bool(self._file.error)

            def has_news() -> bool:
                return has_failed() or len(self._entries) > synced

            while not has_failed():
                synced = len(self._entries)
                with suppress(OSError):
                    await off_loop(os.fsync, fd)
                await tasks.until(has_failed, SYNC_EVERY)
                # The heartbeat wakes the loop each second, so this needs no timer of its own.
                await tasks.until(has_news)
            await off_loop(on_disk.note_gap, path)

    def _create(self, path: str) -> int:
        with self._turn:
            earlier = list(self._entries)
        fd = on_disk.create(path, on_disk.encode(earlier))
        file = Spool(fd)
        with self._turn:
            file.put(on_disk.encode(self._entries[len(earlier) :]))
            self._file = file
        return fd

"""Keeping the record of one of our own runs up to date, off the loop and in order."""

import os
from contextlib import suppress

from tfinit.core import limits
from tfinit.core.ownership import knows_id
from tfinit.core.process import Process
from tfinit.core.run import Record, Run
from tfinit.core.settings import Policy
from tfinit.records import cluster
from tfinit.records.store import Store
from tfinit.system import host, log, tasks
from tfinit.system.threads import off_loop

_writing: dict[str, tasks.Task] = {}


def open_records() -> set[str]:
    return set(_writing)


class RecordWriter:
    """``inherited``: a dead tfinit has written the record, and we do not know with what."""

    def __init__(self, store: Store, run: Run, policy: Policy, inherited: bool) -> None:
        self.store, self.name = store, store.name_for(run)
        self.life_file: str | None = None
        me = host.look(os.getpid())
        supervisor = me.process if me else Process(os.getpid(), 0)
        self._wanted = Record(run, supervisor, host.place(), policy=policy)
        self._tried: Record | None = None
        self.exists = False  # that attempt worked
        # Whether the stored record may show a kill, and yet have no ID for the run's lock.
        self._shows_kill = inherited and store.is_trusted
        self._keep: bool | None = None
        self._is_awaited = False
        # A shim's record, which is being removed, can have the same name.
        writing = self._write_changes(earlier=_writing.get(self.name))
        self._task = _writing[self.name] = tasks.start(writing, "record")

    @property
    def _behind(self) -> bool:
        return self._tried is not self._wanted

    def write(self, run: Run, policy: Policy, held_by_init: bool = False) -> None:
        held_by_init = self._wanted.held_by_init or (held_by_init and self.store.fd is not None)
        self._wanted = self._wanted._replace(run=run, policy=policy, held_by_init=held_by_init)

    async def written(self) -> bool:
        self._is_awaited = self._behind
        return await tasks.until(lambda: not self._behind) and self.exists

    async def cannot_mislead(self) -> bool:
        """A kill on record with no ID would fit the lock's next holder, so such a record goes."""
        if self._shows_kill and not self._behind:
            with suppress(OSError), tasks.within(limits.DISK_WRITE):
                await off_loop(self.store.remove, self.name)
                self._shows_kill = False
        return not self._shows_kill

    async def close(self, keep: bool, seconds: float) -> None:
        """``keep`` says whether the record stays for a later recovery."""
        self._keep = keep
        await tasks.until(lambda: self._task.done, seconds)

    def disown(self) -> None:
        """It was no run after all, so it leaves no warning."""
        self._wanted = self._wanted._replace(accepted=True)

    async def _write_changes(self, earlier: tasks.Task | None) -> None:
        await tasks.until(lambda: not earlier or earlier.done)
        while self._keep is None:
            if self._behind or not self.exists:
                await self._write()
                if self.store.pause:  # so that changes gather
                    await tasks.until(self._is_urgent, self.store.pause)
            if self.store.claim_beat(self.name):
                with log.contained("show that the runs live"):
                    try:
                        await off_loop(self.store.beat, self.name)
                    except FileNotFoundError:  # somebody has removed it
                        self.exists = False
            await tasks.until(lambda: self._behind or self._keep is not None, limits.HEARTBEAT)
        record = self._whole(self._wanted)._replace(given_up=True)
        with log.contained("close a run record"):
            if self._keep and self.life_file:
                await off_loop(self.store.save, self.name, record)
            elif self.life_file:
                try:
                    await off_loop(self.store.retire, self.name, record)
                except OSError:
                    await off_loop(self.store.save, self.name, record)
                    raise
        if _writing[self.name] is self._task:
            del _writing[self.name]

    def _is_urgent(self) -> bool:
        return self._keep is not None or (self._behind and self._is_awaited)

    def _whole(self, record: Record) -> Record:
        return record._replace(life_file=self.life_file, pod=cluster.our_pod())

    async def _write(self) -> None:
        record, saved, before = self._wanted, False, self._shows_kill
        with log.contained("write a run record"):
            self.life_file = self.life_file or await off_loop(self.store.show_life)
            record, self._is_awaited = self._wanted, False
            run = record.run
            shows_kill = self.store.is_trusted and run.died and not (knows_id(run) or run.contested)
            self._shows_kill |= shows_kill
            if not (self.exists and record == self._tried):
                await off_loop(self.store.save, self.name, self._whole(record))
            saved, before = True, shows_kill
        self._tried, self.exists, self._shows_kill = record, saved, before

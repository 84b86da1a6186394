"""Comparing a dead run's journal with its state, to name what is at risk."""

import os
import tempfile
from contextlib import suppress

from tfinit.core import advice, backends
from tfinit.core.journal import Journal, Objects, Untracked, after_saving, compare
from tfinit.core.run import Run
from tfinit.locks.case import Case
from tfinit.locks.engine import EngineClient
from tfinit.records.store import Store
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop
from tfinit.terraform import statefile

AMPLE = 6.0  # with less time left, the release comes first
FOR_STATE, FOR_DISK = 8.0, 1.0


def at_a_glance(run: Run, journal: Journal) -> Untracked:
    """What can be said without reading the state."""
    finished = "finished" in journal.marks and not run.died and run.ended is not None
    has_saved = run._replace(untracked=None).state() in ("saved", "errored") and not run.died
    if run.succeeded:  # even a journal that was cut short has nothing to add
        return Untracked()
    if finished or has_saved:
        return after_saving(journal, bool(run.interrupts))
    return _compared(run, journal, None)


def _compared(run: Run, journal: Journal, state: Objects | None) -> Untracked:
    untracked = compare(journal, state)
    if run.status is None or run.died or run.lost_providers or run.interrupts > 1:
        return untracked
    # Only its upload is in doubt.
    return untracked._replace(in_flight=after_saving(journal, bool(run.interrupts)).in_flight)


class Stocktake:
    """Best done under the run's lock, since the next run changes the state."""

    def __init__(self, case: Case, journal: Journal | None, store: Store | None) -> None:
        self._case, self._journal, self._store = case, journal, store

    async def before_release(self) -> None:
        case = self._case
        if self._journal and not (case.run.untracked and case.run.untracked.compared):
            await self._note(at_a_glance(case.run, self._journal))
        if case.policy == "safe" or tasks.time_left() > AMPLE:
            await self._compare(min(FOR_STATE, tasks.time_left() / 2))

    async def after_release(self) -> None:
        await self._compare(min(FOR_STATE, tasks.time_left() * 0.7))

    async def _compare(self, seconds: float) -> None:
        journal, known = self._journal, self._case.run.untracked
        if journal and known and not known.compared:
            self._journal = state = None  # one attempt is all
            with log.contained("read the state"), suppress(OSError), tasks.patience(seconds):
                state = await self._read_state(journal)
            if state is not None:
                await self._note(_compared(self._case.run, journal, state))

    async def _read_state(self, journal: Journal) -> Objects | None:
        run, access = self._case.run, await off_loop(self._case.way_to_lock)
        if not access or access.doubt or run.backend_guessed or access.type not in backends.TRAITS:
            return None
        if access.type == "local":
            is_known = "elsewhere" not in journal.marks
            return await off_loop(statefile.local_objects, run, access) if is_known else None
        text = await EngineClient(run, access).pull()
        return None if text is None else await off_loop(statefile.objects_in, text)

    async def _note(self, untracked: Untracked) -> None:
        case, run = self._case, self._case.run
        case.learn(untracked=untracked.bounded())
        if not case.dry_run and (text := advice.imports_file(untracked, run.id, run.engine)):
            with log.contained("write the import blocks"), tasks.patience(FOR_DISK):
                path = await off_loop(self._keep, run, text)
                case.learn(untracked=untracked.bounded()._replace(imports=path))

    def _keep(self, run: Run, text: str) -> str:
        with suppress(OSError):
            if self._store and self._store.files:
                return self._store.files.keep_imports(run, text)
        # A folder of its own, since the temporary directory may be the module.
        path = os.path.join(tempfile.mkdtemp(prefix="tfinit-imports-"), f"{run.id}.tf")
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
        return path

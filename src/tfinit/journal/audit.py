"""Comparing a dead run's journal with its state, to name what is at risk."""

import os
import tempfile
from contextlib import suppress

from tfinit.backends import base as backends
from tfinit.backends.engine_probe import EngineClient
from tfinit.core.risk import untracked_of
from tfinit.core.run import Run
from tfinit.journal import advice, statefile
from tfinit.journal.compare import Journal, Untracked
from tfinit.journal.statefile import Snapshot
from tfinit.locks.case import Case
from tfinit.records.store import Store
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop

AMPLE = 6.0  # with less time left, a release that does not depend on the state comes first
FOR_STATE, FOR_DISK = 8.0, 1.0


def at_a_glance(run: Run, journal: Journal | None) -> Run:
    """With what can be said without reading the state."""
    if run.untracked or not journal:
        return run
    return run._replace(untracked=untracked_of(run, journal, None).bounded())


class Stocktake:
    """Best done under the run's lock, since the next run changes the state.

    A run that was compared before is compared afresh: a person may have mended its state since.
    """

    def __init__(self, case: Case, journal: Journal | None, store: Store | None) -> None:
        earlier = case.run.untracked
        # A Lease keeps only a part of a long journal, which must not replace the whole account.
        is_partial = earlier and earlier.complete and journal and "gap" in journal.marks
        self._case, self._store = case, store
        self._journal = None if is_partial else journal
        self._was_compared = bool(earlier and earlier.compared)
        self._may_be_pushed = bool(case.run.unsaved) and not case.has_just_ended
        self._state: Snapshot | None = None
        self._has_tried = False
        self._noted: Untracked | None = None

    async def before_release(self) -> None:
        await self._note()
        if self._case.policy == "safe" or tasks.time_left() > AMPLE:
            await self._compare(min(FOR_STATE, tasks.time_left() / 2))

    async def after_release(self) -> None:
        """The lock has shown by now whether the engine made its last save."""
        await self._compare(min(FOR_STATE, tasks.time_left() * 0.7))
        await self._note()

    async def _compare(self, seconds: float) -> None:
        run, journal = self._case.run, self._journal
        is_needed = self._may_be_pushed or (
            journal and not untracked_of(run, journal, None).compared
        )
        if is_needed and not self._has_tried:
            self._has_tried = True
            with log.contained("read the state"), suppress(OSError), tasks.patience(seconds):
                self._state = self._if_it_is_the_runs(await self._read_state())
                if (
                    self._state
                    and self._may_be_pushed
                    and await off_loop(self._is_pushed, self._state)
                ):
                    self._case.learn(unsaved=None, unsearched=False, unlocked=True)
            await self._note()

    async def _read_state(self) -> Snapshot | None:
        run, access = self._case.run, await off_loop(self._case.way_to_lock)
        if not access or access.doubt or access.type not in backends.TRAITS:
            return None
        if access.type == "local":
            is_elsewhere = self._journal and "elsewhere" in self._journal.marks
            return None if is_elsewhere else await off_loop(statefile.read_local, run, access)
        text = await EngineClient(run, access).pull()
        return None if text is None else await off_loop(statefile.parse, text)

    def _if_it_is_the_runs(self, state: Snapshot | None) -> Snapshot | None:
        """Where the backend is a guess, only having all that the run made shows that."""
        run, journal = self._case.run, self._journal
        if not (state and journal and run.backend_guessed):
            return state
        return None if untracked_of(run, journal, state.objects).harms_retry else state

    def _is_pushed(self, state: Snapshot) -> bool:
        files = self._store.files if self._store else None
        copy = statefile.read(files.rescued_path(self._case.run)) if files else None
        return copy is not None and state.includes(copy)

    async def _note(self) -> None:
        case, run = self._case, self._case.run
        if not self._journal:
            return
        untracked = untracked_of(run, self._journal, self._state.objects if self._state else None)
        if untracked == self._noted or (self._was_compared and not untracked.compared):
            return
        self._noted = untracked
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

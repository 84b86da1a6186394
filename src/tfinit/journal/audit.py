"""Reading an ended run's state and comparing its journal with it, to name what is at risk."""

import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tfinit import backends
from tfinit.core import limits
from tfinit.core.run import Observed, Run
from tfinit.core.untracked import LARGEST_STATE, Untracked
from tfinit.journal import advice, statefile
from tfinit.journal.compare import placed, untracked_of
from tfinit.journal.entries import Journal
from tfinit.journal.statefile import Snapshot
from tfinit.records.store import Files
from tfinit.system import log, tasks
from tfinit.system.files import read_small
from tfinit.system.threads import off_loop


class Audit:
    """It is best done under the run's lock, since the next run changes the state.

    A run that was compared before is compared afresh, since a person may have mended its state.
    """

    def __init__(
        self,
        observed: Observed,
        journal: Journal | None,
        read_state: Callable[[], Awaitable[str | None]],
        files: Files | None,
        has_just_ended: bool,
        dry_run: bool,
    ) -> None:
        self.was_disturbed = journal is not None and "disturbed" in journal.marks
        run = placed(observed.run, journal)
        observed.note(seen_on=run.seen_on, interrupts=run.interrupts)
        journal, earlier = journal if run.executes == "here" else None, run.untracked
        # A Lease keeps only a part of a long journal, which must not replace the whole account.
        is_partial = earlier and earlier.complete and journal and "gap" in journal.marks
        self._observed, self._journal = observed, None if is_partial else journal
        self._read_state, self._files, self._dry_run = read_state, files, dry_run
        self._was_compared = bool(earlier and earlier.compared)
        self._may_be_pushed = bool(observed.run.unsaved) and not has_just_ended
        self._state: Snapshot | None = None
        self._has_tried = False
        self._noted: Untracked | None = None

    async def before_release(self, decides_release: bool) -> None:
        """If time is short, a release that does not depend on the state comes first."""
        await self._note()
        if decides_release or tasks.time_left() > limits.RELEASE + limits.MARGIN:
            await self._compare(tasks.time_left() / 2)

    async def after_release(self) -> None:
        """The lock has shown by now whether the engine made its last save."""
        await self._compare(tasks.time_left() * 0.7)
        await self._note()

    async def _compare(self, seconds: float) -> None:
        run, journal = self._observed.run, self._journal
        is_open = journal and not untracked_of(run, journal, None).compared
        is_needed = is_open or self._may_be_pushed
        if not is_needed or self._has_tried:
            return
        self._has_tried, seconds = True, min(seconds, limits.STATE_READ)
        with log.contained("read the state"), suppress(OSError), tasks.within(seconds):
            text = await self._read_state()
            state = None if text is None else await off_loop(statefile.parse, text)
            self._state = state = state if state and self._is_the_runs(state) else None
            if state and self._may_be_pushed and await off_loop(self._is_pushed, state):
                self._observed.note(unsaved=None, unsearched=False, unlocked=True)
        await self._note()

    def _is_the_runs(self, state: Snapshot) -> bool:
        run, journal = self._observed.run, self._journal
        kind = backends.named(run.backend.type if run.backend else "")
        if journal and "elsewhere" in journal.marks and kind.obeys_state_option:
            return False
        # Where the backend is a guess, a state is the run's only if it has all that the run made.
        is_guess = journal and run.backend_guessed
        return not (journal and is_guess and untracked_of(run, journal, state.objects).harms_retry)

    def _is_pushed(self, state: Snapshot) -> bool:
        path = self._files.rescued_path(self._observed.run) if self._files else ""
        copy = statefile.parse(read_small(path, LARGEST_STATE).decode(errors="replace"))
        return copy is not None and state.includes(copy)

    async def _note(self) -> None:
        run = self._observed.run
        if not self._journal:
            return
        untracked = untracked_of(run, self._journal, self._state.objects if self._state else None)
        if untracked == self._noted or (self._was_compared and not untracked.compared):
            return
        self._noted = untracked
        self._observed.note(untracked=untracked.bounded())
        if not self._dry_run and (text := advice.imports_file(untracked, run.id, run.engine)):
            with log.contained("write the import blocks"), tasks.within(limits.DISK_WRITE):
                path = await off_loop(self._keep, run, text)
                self._observed.note(untracked=untracked.bounded()._replace(imports=path))

    def _keep(self, run: Run, text: str) -> str:
        with suppress(OSError):
            if self._files:
                return self._files.keep_imports(run, text)
        # The file gets a folder of its own, since the temporary directory may be the module.
        path = os.path.join(tempfile.mkdtemp(prefix="tfinit-imports-"), f"{run.id}.tf")
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
        return path

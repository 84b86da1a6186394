"""Reading an ended run's state and comparing its journal with it, to name what is at risk."""

import os
import tempfile
from contextlib import suppress
from math import inf

from tfinit import backends
from tfinit.core import limits
from tfinit.core.run import Observed, Run
from tfinit.core.untracked import SHORT_LIST, Untracked
from tfinit.journal import reading
from tfinit.journal.advice import Advice
from tfinit.journal.compare import as_told_by, untracked_of
from tfinit.journal.entries import Journal
from tfinit.journal.reading import Source, StateReading
from tfinit.journal.statefile import Snapshot
from tfinit.records.store import Files
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop


class Audit:
    """It is best done under the run's lock, since the next run changes the state.

    A run that was compared before is compared afresh, since a person may have mended its state.
    """

    def __init__(
        self,
        observed: Observed,
        journal: Journal | None,
        source: Source,
        files: Files | None,
        has_just_ended: bool,
        dry_run: bool,
    ) -> None:
        self.was_disturbed = journal is not None and "disturbed" in journal.marks
        self.patience = limits.OUTAGE  # with a backend that is silent
        run = as_told_by(observed.run, journal)
        observed.note(**run._asdict())
        journal, earlier = journal if run.executes == "here" else None, run.untracked
        # A Lease keeps only a part of a long journal, which must not replace the whole account.
        is_partial = earlier and earlier.complete and journal and not journal.is_whole
        self._observed, self._journal = observed, None if is_partial else journal
        self._source, self._files, self._dry_run = source, files, dry_run
        self.had_no_writer = has_just_ended  # since the run's end; its kept lock shows that too
        self._was_compared = bool(earlier and earlier.compared)
        self._had_list = bool(earlier and earlier.imports)
        self._may_be_pushed = bool(observed.run.unsaved) and not has_just_ended
        self._state: Snapshot | None = None
        self._reading: StateReading | None = None
        self._noted: tuple[Untracked, bool] | None = None
        self._path, self._has_blocks = "", False  # of the list, as we have last written it

    async def before_release(self, decides_release: bool) -> None:
        """A release that does not depend on the state waits for it only briefly, if at all."""
        await self._note()
        reserve = limits.RELEASE + limits.MARGIN
        if decides_release or tasks.time_left() > reserve:
            with tasks.within(inf if decides_release else limits.REQUEST + reserve):
                await self._compare(reserve)
            await self._note()

    async def after_release(self, backend_answers: bool = True) -> None:
        """The lock has shown by now whether the engine made its last save."""
        first = self._reading
        has_more_time = first and first.ran_out_of == "time" and tasks.time_left() > first.took
        if not first or (has_more_time and backend_answers and first.took < limits.STATE_READ):
            await self._compare(limits.DISK_WRITE)
        await self._note()

    async def _compare(self, reserve: float) -> None:
        run, journal = self._observed.run, self._journal
        is_open = journal and not untracked_of(run, journal, None).compared
        # The serial that a failed upload has left shows later whether it may still be pushed.
        if not (is_open or run.unsaved):
            return
        self._reading = StateReading(reserve, self.patience)
        reminder = tasks.start(self._say_if_slow(), "service")
        try:
            await self._reading.read(self._source)
        finally:
            reminder.cancel()
        state = self._reading.state
        self._state = state = state if state and self._is_the_runs(state) else None
        with (
            log.contained("read the rescued state"),
            suppress(OSError),
            tasks.within(limits.REQUEST),
        ):
            if state and self._may_be_pushed and await off_loop(self._is_pushed, state):
                self._observed.note(unsaved=None, unsearched=False, unlocked=True)

    async def _say_if_slow(self) -> None:
        if await tasks.pause(limits.PROGRESS):
            log.info("waiting", "still reading the state", **self._observed.run.state_label)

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
        return (copy := reading.from_file(path)) is not None and state.includes(copy)

    async def _note(self) -> None:
        run = self._observed.run
        if self._state and run.serial is None and self.had_no_writer:
            self._observed.note(serial=self._state.serial)
        if not self._journal:
            return
        untracked = untracked_of(run, self._journal, self._state.objects if self._state else None)
        if not untracked.compared and self._reading:
            untracked = untracked._replace(unread=self._reading.ran_out_of)
        is_known = (untracked, run.still_locks) == self._noted  # the commands depend on the lock
        if is_known or (self._was_compared and not untracked.compared):
            return
        self._noted, advice = (untracked, run.still_locks), Advice(run, untracked)
        self._show(untracked)
        # An earlier list is replaced even by an empty one, since its advice is no longer true.
        is_needed = self._had_list or self._path or untracked.total > SHORT_LIST or advice.blocks()
        if is_needed and not self._dry_run:
            with log.contained("write the list of resources at risk"):
                text = await off_loop(advice.file)
                with tasks.within(limits.DISK_WRITE):
                    self._path = await off_loop(self._keep, run, text)
                self._has_blocks = "\nimport {" in text
                self._show(untracked)

    def _show(self, untracked: Untracked) -> None:
        if self._path and untracked.total:
            untracked = untracked._replace(imports=self._path, has_blocks=self._has_blocks)
        self._observed.note(untracked=untracked.bounded())

    def _keep(self, run: Run, text: str) -> str:
        with suppress(OSError):
            if self._files:
                return self._files.keep_imports(run, text)
        # The file gets a folder of its own, since the temporary directory may be the module.
        path = self._path or os.path.join(
            tempfile.mkdtemp(prefix="tfinit-imports-"), f"{run.id}.tf"
        )
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
        return path

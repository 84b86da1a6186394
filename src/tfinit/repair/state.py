"""The state under repair: reading it, backing it up, and all that is checked before a write."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from tfinit import backends
from tfinit.core import limits
from tfinit.core.address import split
from tfinit.core.verdict import by_hand
from tfinit.journal import mending
from tfinit.journal.mending import Command
from tfinit.journal.reading import Source, StateReading
from tfinit.journal.statefile import Snapshot
from tfinit.locks.errand import Errand
from tfinit.repair import checkout, telling
from tfinit.repair.engine import Engine, Stuck
from tfinit.repair.patient import Patient
from tfinit.system import log
from tfinit.system.jobs import Job, Result
from tfinit.system.threads import off_loop

_NEEDS_LOCKS_ID = re.compile(r"HTTP error: (400|409|412|423)")  # as GitLab's backend answers


class GuardedState:
    def __init__(self, errand: Errand, engine: Engine, patients: Sequence[Patient]) -> None:
        self.now = Snapshot()  # as it was last read
        self._errand, self._engine, self._has_backup = errand, engine, False
        self._client = backends.named(engine.access.type).client
        kept = (one for one in patients if one.run.still_locks and one.record.released is None)
        self._keeper = next(kept, None)  # the run whose lock keeps everybody else out

    async def read(self, text: bytearray | None = None) -> Snapshot:
        """With ``text``, all that the engine prints is kept in that."""
        engine = self._engine

        async def read(source: Source, adjust: Callable[[Job], Job]) -> str | None:
            return await source(adjust if text is None else lambda job: _keeping(text, adjust(job)))

        # The second way is for a local file that is encrypted.
        for source in (self._client(engine.own, engine.access).read_state, engine.pull):
            await (reading := StateReading(0, limits.OUTAGE)).read(partial(read, source))
            if reading.state or reading.ran_out_of:
                break
        if reading.state is None:
            cause = f" for lack of {reading.ran_out_of}" if reading.ran_out_of else ""
            command = by_hand(engine.own, "state", "list")
            raise Stuck(f"could not read the state{cause}; see what `{command}` says")
        self.now = reading.state
        return self.now

    async def let_engine_in(self, writes: bool = False) -> None:
        """On some backends no engine gets past a lock, so the one that is kept has to go."""
        locks_to_read = self._client.locks_to_pull and self._engine.own.workspace != "default"
        if self._keeper and (locks_to_read or (writes and self._keeper.run.bars_writes)):
            await self._give_up_lock(self._keeper)

    async def write(self, patient: Patient, command: Command, **notes: object) -> Result | None:
        """None if things are no longer as they were when the command was chosen.

        ``notes`` go into the run's record just before the command is run.
        """
        await self.let_engine_in(writes=True)
        before, keeper = self.now, self._keeper
        if not self._has_backup:
            await self._back_up(patient)
        is_locked = bool(keeper and await keeper.has_lock())
        if await self.read() != before:
            return None
        if not await off_loop(self._errand.store.renew_claim, patient.name):
            raise Stuck("another repair has taken over")
        # If we are killed in this step, our next call must not take its write for somebody else's.
        if (is_untouched := mending.is_untouched(patient.run, before)) and not patient.run.unsaved:
            patient.observed.note(serial=max(before.serial, 0) + 1)
        await patient.note(**notes)
        telling.of_step(patient, command.what, command.address)
        result = await self._engine.write(command.verb, command.words, locks=not is_locked)
        after = await self.read()
        if command.address and before.objects.keys() - after.objects.keys() - {
            split(command.words[0])
        }:
            raise Stuck(
                "other objects have left the state in that step. Compare it with the backup"
            )
        if is_untouched:
            patient.observed.note(serial=before.serial if result.code else after.serial)
            await patient.save()
        if keeper and is_locked and result.code and _NEEDS_LOCKS_ID.search(result.output):
            await self._give_up_lock(keeper)
            return None
        return result

    async def _give_up_lock(self, keeper: Patient) -> None:
        if self._errand.stop.settings.unlock == "never":
            raise Stuck("this backend lets no write pass the run's lock, and --unlock is never")
        what = "release the run's lock, since this backend lets no write pass it"
        telling.of_step(keeper, f"{what}. The run's record still refuses a retry")
        if not self._errand.dry_run:
            await keeper.give_up_lock()
        self._keeper = None

    async def _back_up(self, patient: Patient) -> None:
        engine, files, text = self._engine, self._errand.store.files, bytearray()
        self._has_backup = True
        if await off_loop(checkout.is_encrypted, engine.directory, engine.access.environ):
            line = "the state is encrypted, so tfinit makes no backup, which would be in the clear"
            log.warning("repair_step", line, **patient.run.state_label)
        elif (await self.read(text)).objects:
            if not files:
                raise Stuck("there is nowhere to keep a backup; name a directory with --state-dir")
            document = without_warnings(text.decode(errors="replace")).encode()
            path = await off_loop(files.back_up, patient.run, self.now.serial, document)
            log.info("repair_step", f"backed the state up to {path}", **patient.run.state_label)


def without_warnings(output: str) -> str:
    """The state in what an engine has printed. It is empty if there is none."""
    found = re.search(r"(?m)^\{.*\}$|^\{(?s:.*?)^\}$", output)
    return found[0] + "\n" if found else ""


def _keeping(text: bytearray, job: Job) -> Job:
    def take(data: bytes) -> None:
        text.extend(data)
        job.on_output(data)

    text.clear()
    return job._replace(on_output=take)

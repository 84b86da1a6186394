"""The steps of a repair on one state: back up, push, mend, ask and plan."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tfinit import backends
from tfinit.backends.access import Access
from tfinit.core import limits
from tfinit.core.address import split
from tfinit.core.run import Run
from tfinit.core.verdict import by_hand
from tfinit.journal import imports, mending
from tfinit.journal.mending import Command, Question, Scene, Survey
from tfinit.journal.reading import Source, StateReading
from tfinit.journal.statefile import Parser, Snapshot
from tfinit.locks.errand import Errand
from tfinit.outputs import asking
from tfinit.repair import checkout, telling
from tfinit.repair.engine import WHOLE, Engine, Stuck
from tfinit.repair.patient import Patient
from tfinit.repair.request import Request, plain_id
from tfinit.system import log
from tfinit.system.files import scratch_off_loop
from tfinit.system.jobs import Job, Result
from tfinit.system.threads import off_loop

# With one of these, no other resource would fare better.
_NOT_WRITTEN = re.compile(r"(?i)state lock|(writ|sav|persist|load|refresh)\w* (the )?state")
_NEEDS_LOCKS_ID = re.compile(r"HTTP error: (400|409|412|423)")  # as GitLab's backend answers


class Steps:
    """``patients`` are all the runs that block a retry on the state, with the oldest first."""

    def __init__(
        self, errand: Errand, request: Request, own: Run, way: Access, patients: Sequence[Patient]
    ) -> None:
        self._errand, self._request, self._own, self._way = errand, request, own, way
        self._patients, self.engine = patients, Engine(own, way, request.options)
        kept = (one for one in patients if one.run.still_locks and one.record.released is None)
        self._keeper = next(kept, None)  # the run whose lock keeps everybody else out
        client = backends.named(way.type).client
        self._locks_to_read = client.locks_to_pull and own.workspace != "default"
        self._scene, self._deposed = Scene(Snapshot()), list[str]()
        self._has_plan = self._has_backup = False
        self._refused: dict[str, tuple[str, int]] = {}  # why, and how many steps had been taken
        self._taken: list[Command] = []

    async def mend(self, patient: Patient) -> list[Question]:
        """Returns what is left for a person."""
        self._refused, self._taken = {}, []
        self.engine.secrets += mending.values_in(patient.journal)
        await self._read_state()
        await self._take_answers(patient)
        if patient.run.unsaved:
            await self._push(patient)
        survey, passed_over = await self._do_what_is_certain(patient), set[str]()
        while await self._ask(patient, self._left(survey), passed_over):
            survey = await self._do_what_is_certain(patient)
        left = self._left(survey)
        if not (left or self._scene.is_planned or self._errand.dry_run):
            try:
                await self._plan(patient)
            except Stuck as why:  # nothing was imported, so there is nothing that it has to check
                log.warning("repair_warning", str(why), **patient.run.state_label)
        if self._scene.is_planned and not self._errand.dry_run:
            telling.of_plan(patient, self._scene.plan, self._deposed, survey.lost)
        telling.of_lost_values(patient, survey.lost)
        return left

    async def _do_what_is_certain(self, patient: Patient) -> Survey:
        while True:
            survey = mending.survey(patient.run, patient.journal, self._scene)
            commands = [one for one in survey.commands if self._is_worth_trying(one)]
            # The first plan shows a missing variable or provider before anything is written.
            is_due = not self._has_plan or not (commands or self._scene.is_planned)
            if survey.wants_plan and is_due:
                await self._plan(patient)
            elif commands and not self._errand.dry_run:
                await self._take(patient, commands[0])
            else:
                for command in commands:
                    telling.of_step(patient, command.what, command.address)
                return survey

    def _is_worth_trying(self, command: Command) -> bool:
        """A `count` or a provider's setting can depend on an object that is imported later."""
        why, taken = self._refused.get(command.address, ("", -1))
        return not why or (why.startswith("Invalid") and taken < len(self._taken))

    def _left(self, survey: Survey) -> list[Question]:
        refused = {one.address: one for one in survey.commands if one.address in self._refused}
        left = [
            Question(at, f"is left as it is, since `{one.verb}` failed: {self._refused[at][0]}")
            for at, one in refused.items()
        ]
        are_absent = self._request.rest_are_absent
        return [one for one in survey.questions if not (are_absent and one.may_be_absent)] + left

    # A person's answers

    async def _take_answers(self, patient: Patient) -> None:
        request, known = self._request, {*patient.repair.found, *patient.repair.absent}
        if not (request.found or request.absent):
            return
        known |= {at for one in self._patients for at in mending.made_by(one.journal)}
        if any(mending.has_blind_spot(one.run, one.journal) for one in self._patients):
            await self._plan(patient)
            known |= {change.address for change in self._scene.plan.values()}
        await self._answer(patient, *request.answers(known))

    async def _answer(self, patient: Patient, found: dict[str, str], absent: list[str]) -> None:
        given = {at: key for at, key in {**self._scene.found, **found}.items() if at not in absent}
        self._scene = self._scene._replace(found=given)
        secrets = (key for at, key in found.items() if imports.id_may_be_secret(split(at).type))
        self.engine.secrets += secrets
        for at in (*found, *absent):
            self._refused.pop(at, None)
        self._taken = [one for one in self._taken if one.address not in found]
        now = tuple(
            at for at in dict.fromkeys([*patient.repair.absent, *absent]) if at not in found
        )
        if now != patient.repair.absent:
            await patient.note(absent=now)

    async def _ask(self, patient: Patient, left: list[Question], passed_over: set[str]) -> bool:
        """False if there is no new answer."""
        errand, has_answer = self._errand, False
        if errand.dry_run or not asking.is_possible(errand.environ):
            return False
        for question in (one for one in left if one.address not in passed_over):
            at, typed = question.address, await asking.ask(telling.prompt(question), errand.stop)
            if not (key := plain_id(typed)):
                passed_over.add(at)
            elif key.strip("`").lower() == "absent":
                await self._answer(patient, {}, [at])
            else:
                await self._answer(patient, {at: key}, [])
            has_answer |= bool(key)
        return has_answer

    # Reading

    async def _read_state(self, text: bytearray | None = None) -> Snapshot:
        """With ``text``, all that the engine prints is kept in that."""
        client = backends.named(self._way.type).client(self._own, self._way)

        async def read(source: Source, adjust: Callable[[Job], Job]) -> str | None:
            def keeping(job: Job) -> Job:
                job, kept = adjust(job), bytearray() if text is None else text
                kept.clear()
                keep = bool if text is None else kept.extend
                return job._replace(on_output=lambda data: [keep(data), job.on_output(data)])

            return await source(keeping)

        # Only the engine can read a local file that is encrypted.
        for source in (client.read_state, self.engine.pull):
            await (reading := StateReading(0, limits.OUTAGE)).read(partial(read, source))
            if reading.state or reading.ran_out_of:
                break
        if reading.state is None:
            cause = f" for lack of {reading.ran_out_of}" if reading.ran_out_of else ""
            command = by_hand(self._own, "state", "list")
            raise Stuck(f"could not read the state{cause}; see what `{command}` says")
        is_planned = self._scene.is_planned and reading.state == self._scene.state
        self._scene = self._scene._replace(state=reading.state, is_planned=is_planned)
        return reading.state

    async def _plan(self, patient: Patient) -> None:
        if self._keeper and self._locks_to_read:
            await self._give_up_lock(self._keeper)
        log.info("repair_step", "planning", **patient.run.state_label)
        plan, self._deposed = await self.engine.plan()
        retains = await off_loop(
            checkout.mentions_retaining, self.engine.directory, self._own.data_dir
        )
        self._scene = self._scene._replace(plan=plan, is_planned=True, may_be_retained=retains)
        self._has_plan = True

    # Writing

    async def _give_up_lock(self, keeper: Patient) -> None:
        if self._errand.stop.settings.unlock == "never":
            raise Stuck("this backend lets no write pass the run's lock, and --unlock is never")
        what = "release the run's lock, since this backend lets no write pass it"
        telling.of_step(keeper, f"{what}. The run's record still refuses a retry")
        if not self._errand.dry_run:
            await keeper.give_up_lock()
        self._keeper = None

    async def _back_up(self, patient: Patient) -> None:
        self._has_backup, files, label = True, self._errand.store.files, patient.run.state_label
        if await off_loop(checkout.is_encrypted, self.engine.directory, self._way.environ):
            line = "the state is encrypted, so tfinit makes no backup, which would be in the clear"
            return log.warning("repair_step", line, **label)
        state = await self._read_state(text := bytearray())
        if not (document := _document(text.decode(errors="replace"))):
            return None
        if not files:
            raise Stuck("there is nowhere to back the state up; name a directory with --state-dir")
        path = await off_loop(files.back_up, patient.run, state.serial, document.encode())
        log.info("repair_step", f"backed the state up to {path}", **label)

    async def _push(self, patient: Patient) -> None:
        run, store, state = patient.run, self._errand.store, self._scene.state
        paths = [store.files.rescued_path(run)] if store.files else []
        is_ours = run.unsaved == os.path.join(self.engine.directory, "errored.tfstate")
        paths += [run.unsaved] if run.unsaved and (store.is_trusted or is_ours) else []
        if not (path := next(filter(os.path.isfile, paths), None)):
            line = f"the state that failed to upload is not here, at {run.unsaved}"
            log.warning("repair_warning", f"{line}. Going by the journal", **run.state_label)
            patient.observed.note(unsaved=None, unsearched=True)
            return await patient.note(pushed=False)
        text = await off_loop(Path(path).read_text, "utf-8", "replace")
        if '"encrypted_data"' in text and not _parsed(text):
            text = _document(await self.engine.decrypt(path) or "")
        other_way = f"To have the journal used in its place, move {path} away"
        if not text.strip() or not (rescued := await off_loop(_parsed, text)):
            raise Stuck(f"the state that failed to upload cannot be read. {other_way}")
        if not state.includes(rescued):
            if not mending.may_push(run, patient.journal, state, rescued):
                line = "the state has changed since the run, so the one that failed to upload"
                raise Stuck(f"{line} is not pushed over it. Compare the two. {other_way}")
            if not await self._push_text(patient, path, text, rescued):
                return await self._push(patient)
        patient.observed.note(unsaved=None, unsearched=False)
        await patient.note(pushed=True)

    async def _push_text(self, patient: Patient, path: str, text: str, rescued: Snapshot) -> bool:
        """False if it has to be looked at anew."""
        what = f"push the state that failed to upload, from {path}"
        if self._errand.dry_run:
            self._scene = self._scene._replace(state=rescued)
            telling.of_step(patient, what)
            return True
        with await scratch_off_loop({"rescued.tfstate": text}) as folder:
            command = Command("state push", "", (os.path.join(folder, "rescued.tfstate"),), what)
            result = await self._write(patient, command, pushed=True)
        if result and not self._scene.state.includes(rescued):
            raise Stuck(f"could not push the state: {self.engine.complaint(result)}")
        return result is not None

    async def _take(self, patient: Patient, command: Command) -> None:
        at, repair = command.address, patient.repair
        if command in self._taken:
            raise Stuck(f"`{command.verb}` has succeeded for {at}, but the state does not show it")
        notes: dict[str, object] = {}
        if command.verb == "import":
            found = {other: mark for other, mark in repair.found.items() if other != at}
            found |= (
                {at: mending.mark_of(at, self._scene.found[at])} if command.note == "found" else {}
            )
            imported = dict.fromkeys([*repair.imported, *[at] * (command.note == "imported")])
            notes = {"found": found, "imported": tuple(imported)}
        if not (result := await self._write(patient, command, has_mended=True, **notes)):
            return
        if not result.code:
            self._refused.pop(at, None)
            return self._taken.append(command)
        why = self.engine.complaint(result)
        if _NOT_WRITTEN.search(why) or result.code != 1:
            hint = "; `tfinit status --lock` says who holds it" * ("acquiring" in why)
            raise Stuck(f"could not {command.what}: {why}{hint}")
        await patient.note(found=repair.found, imported=repair.imported)
        log.warning("repair_step", f"`{command.verb}` failed for {at}: {why}", address=at)
        self._refused[at] = why, len(self._taken)

    async def _write(self, patient: Patient, command: Command, **notes: object) -> Result | None:
        """None if things are no longer as they were when the command was chosen."""
        if self._keeper and (self._keeper.run.bars_writes or self._locks_to_read):
            await self._give_up_lock(self._keeper)
        before, keeper = self._scene.state, self._keeper
        if not self._has_backup:
            await self._back_up(patient)
        is_locked = bool(keeper and await keeper.has_lock())
        if await self._read_state() != before:
            return None
        if not await off_loop(self._errand.store.renew_claim, patient.name):
            raise Stuck("another repair has taken over")
        # If we are killed in this step, our next call must not take its write for somebody else's.
        if (is_untouched := mending.is_untouched(patient.run, before)) and not patient.run.unsaved:
            patient.observed.note(serial=max(before.serial, 0) + 1)
        await patient.note(**notes)
        telling.of_step(patient, command.what, command.address)
        result = await self.engine.write(command.verb, command.words, locks=not is_locked)
        after = await self._read_state()
        if is_untouched:
            patient.observed.note(serial=before.serial if result.code else after.serial)
            await patient.save()
        if keeper and is_locked and result.code and _NEEDS_LOCKS_ID.search(result.output):
            await self._give_up_lock(keeper)
            return None
        return result


def _document(output: str) -> str:
    """A state without the warnings around it."""
    found = re.search(r"(?ms)^\{.*^\}$|^\{.*\}$", output)
    return found[0] + "\n" if found else ""


def _parsed(text: str) -> Snapshot | None:
    parser = Parser(WHOLE)
    parser.feed(text.encode() + b"\n")
    return parser.finish()

"""The order of a run's repair: push, do what is certain, ask, and plan."""

import re
from collections.abc import Sequence

from tfinit.core.address import split
from tfinit.journal import imports, mending
from tfinit.journal.graph import Graph
from tfinit.journal.mending import Command, Question, Scene, Survey
from tfinit.journal.plan import Plan
from tfinit.journal.statefile import Snapshot
from tfinit.locks.errand import Errand
from tfinit.outputs import asking
from tfinit.repair import checkout, telling, upload
from tfinit.repair.engine import Engine, Stuck
from tfinit.repair.patient import Patient
from tfinit.repair.request import Request, plain_id
from tfinit.repair.state import GuardedState
from tfinit.system import log
from tfinit.system.threads import off_loop

# With one of these, no other resource would fare better.
_NOT_WRITTEN = re.compile(r"(?i)state lock|(writ|sav|persist|load|refresh)\w* (the )?state")
# The engine cannot evaluate a part of the configuration that depends on what is not in the state.
_UNKNOWN = tuple(f"Invalid {it}" for it in ("for_each", "count", "index", "provider", "function"))
_NOT_THE_ID = ". That is no fault of its ID. Write an import block for it, and accept the run"


class Steps:
    """``patients`` are all the runs that block a retry on the state."""

    def __init__(
        self, errand: Errand, request: Request, engine: Engine, patients: Sequence[Patient]
    ) -> None:
        self._errand, self._request, self._engine = errand, request, engine
        self._patients, self.state = patients, GuardedState(errand, engine, patients)
        self._plan: Plan = {}
        self._planned_for: Snapshot | None = None
        self._deposed: list[str] = []
        self._graph: Graph | None = None
        self._may_be_retained = False
        self._found: dict[str, str] = {}
        self._refused: dict[str, tuple[str, int]] = {}  # why, and how many steps had been taken
        self._taken: list[Command] = []

    @property
    def _is_planned(self) -> bool:
        return self._planned_for == self.state.now

    async def mend(self, patient: Patient) -> list[Question]:
        """Returns what is left for a person."""
        self._refused, self._taken = {}, []
        self._engine.secrets += mending.values_in(patient.journal)
        await self.state.read()
        await self._take_answers(patient)
        if patient.run.unsaved:
            await upload.push(patient, self.state, self._engine, self._errand.store)
        await self._check_variables(patient)
        survey, passed_over = await self._do_what_is_certain(patient), set[str]()
        while await self._ask(patient, self._left(survey), passed_over):
            survey = await self._do_what_is_certain(patient)
        left = self._left(survey)
        if not (left or self._is_planned or self._errand.dry_run):
            try:
                await self._make_plan(patient)
            except Stuck as why:  # nothing was imported, so there is nothing that it has to check
                log.warning("repair_warning", str(why), **patient.run.state_label)
        if self._is_planned and not self._errand.dry_run:
            in_question = {split(one.address) for one in left}
            settled = {at: change for at, change in self._plan.items() if at not in in_question}
            telling.of_plan(patient, settled, self._deposed, survey.lost)
        if self._engine.has_used_mirror:
            line = "until the next apply, the outputs in the state may be incomplete"
            log.warning("repair_warning", line, **patient.run.state_label)
        telling.of_lost_values(patient, survey.lost)
        return left

    async def _check_variables(self, patient: Patient) -> None:
        """Without the run's variables, a plan does not show what the run may have made."""
        run, engine = patient.run, self._engine
        unset = await off_loop(checkout.unset_among, run.variables, engine.directory, engine.access)
        unset = [] if engine.unit or patient.repair.pushed else unset  # Terragrunt gives its own
        line = f"the run had a value for {', '.join(unset)}. Add its -var or -var-file after --"
        if mending.has_blind_spot(run, patient.journal):
            if unset:
                raise Stuck(line)
            line = "the journal is not whole, so the repair goes by what a plan has yet to create"
            log.warning("repair_warning", line, **run.state_label)
        elif unset:
            log.warning("repair_warning", f"{line}, or the plan may differ", **run.state_label)

    async def _do_what_is_certain(self, patient: Patient) -> Survey:
        while True:
            await self._forget_what_is_not_there(patient)
            known = self._plan, self._is_planned, self._found, self._may_be_retained, self._graph
            survey = mending.survey(patient.run, patient.journal, Scene(self.state.now, *known))
            commands = [one for one in survey.commands if self._is_worth_trying(one)]
            # The first plan shows a missing variable or provider before anything is written.
            is_due = self._planned_for is None or not (commands or self._is_planned)
            if survey.wants_plan and is_due:
                await self._make_plan(patient)
            elif survey.wants_graph:
                self._graph = await self._engine.graph()
            elif commands and not self._errand.dry_run:
                await self._take(patient, commands[0], survey.moves)
            else:
                for command in commands:
                    telling.of_step(patient, command.what, command.address)
                return survey

    async def _forget_what_is_not_there(self, patient: Patient) -> None:
        """An object that comes to such an address later is not of our importing."""
        repair, objects = patient.repair, self.state.now.objects
        found = {at: mark for at, mark in repair.found.items() if split(at) in objects}
        imported = tuple(at for at in repair.imported if split(at) in objects)
        if (found, imported) != (repair.found, repair.imported):
            await patient.note(found=found, imported=imported)

    def _is_worth_trying(self, command: Command) -> bool:
        """A `count` or a provider's setting can depend on an object that is imported later."""
        why, taken = self._refused.get(command.address, ("", -1))
        return not why or (why.startswith(_UNKNOWN) and taken < len(self._taken))

    def _left(self, survey: Survey) -> list[Question]:
        refused = {one.address: one for one in survey.commands if one.address in self._refused}
        left = []
        for at, command in refused.items():
            why = self._refused[at][0]
            what = f"is left as it is, since `{command.verb}` failed: {why}"
            left.append(Question(at, what + (_NOT_THE_ID if why.startswith(_UNKNOWN) else "")))
        are_absent = self._request.rest_are_absent
        return [one for one in survey.questions if not (are_absent and one.may_be_absent)] + left

    async def _make_plan(self, patient: Patient) -> None:
        await self.state.let_engine_in()
        log.info("repair_step", "planning", **patient.run.state_label)
        (self._plan, self._deposed), own = await self._engine.plan(), self._engine.own
        self._planned_for, folder = self.state.now, self._engine.directory
        self._may_be_retained = await off_loop(checkout.mentions_retaining, folder, own.data_dir)

    async def _take(self, patient: Patient, command: Command, moves: dict[str, str]) -> None:
        at, found, imported = command.address, patient.repair.found, patient.repair.imported
        if command in self._taken:
            raise Stuck(f"`{command.verb}` has succeeded for {at}, but the state does not show it")
        if command.note == "found":
            found = found | {at: mending.mark_of(at, self._found[at])}
        elif command.note == "imported":
            imported = (*imported, at)
        notes = {"has_mended": True, "found": found, "imported": imported, "moves": moves}
        if not (result := await self.state.write(patient, command, **notes)):
            return
        if not result.code:
            self._refused.pop(at, None)
            return self._taken.append(command)
        why = self._engine.complaint(result)
        if moves and not _NOT_WRITTEN.search(why):
            await patient.note(moves={old: new for old, new in moves.items() if new != at})
        if _NOT_WRITTEN.search(why) or result.code != 1 or moves:
            hint = "; `tfinit status --lock` says who holds it" * ("acquiring" in why)
            raise Stuck(f"could not {command.what}: {why}{hint}")
        log.warning("repair_step", f"`{command.verb}` failed for {at}: {why}", address=at)
        self._refused[at] = why, len(self._taken)

    # A person's answers

    async def _take_answers(self, patient: Patient) -> None:
        request, known = self._request, {*patient.repair.found, *patient.repair.absent}
        if not (request.found or request.absent):
            return
        known |= {at for one in self._patients for at in mending.made_by(one.journal)}
        doubts = mending.has_blind_spot, mending.may_lack_last_line
        if any(doubt(one.run, one.journal) for one in self._patients for doubt in doubts):
            await self._make_plan(patient)
            known |= {change.address for change in self._plan.values()}
        await self._answer(patient, *request.answers(known))

    async def _answer(self, patient: Patient, found: dict[str, str], absent: list[str]) -> None:
        self._found = {at: key for at, key in (self._found | found).items() if at not in absent}
        if found and not self._is_planned:  # only a fresh plan shows the moves that must come first
            self._planned_for = None
        secrets = (key for at, key in found.items() if imports.id_may_be_secret(split(at).type))
        self._engine.secrets += secrets
        for at in (*found, *absent):
            self._refused.pop(at, None)
        self._taken = [one for one in self._taken if one.address not in (*found, *absent)]
        listed = dict.fromkeys([*patient.repair.absent, *absent])
        if (now := tuple(at for at in listed if at not in found)) != patient.repair.absent:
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

"""What it takes to get a run's objects into a state. It is pure, as the rules in ``core`` are.

``survey`` is asked again after each step, with the state as it is then. So a repair that is killed
needs nothing but its run's record to go on.
"""

import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tfinit.core.address import is_address, join, split, without_keys
from tfinit.core.run import Repair, Run
from tfinit.journal import imports
from tfinit.journal.compare import ending_of, old_id_of, untracked_of
from tfinit.journal.entries import Journal, Step
from tfinit.journal.graph import Graph, waiting_for
from tfinit.journal.plan import Plan
from tfinit.journal.statefile import Snapshot

Note = Literal["found", "imported"]  # a list in ``Repair``


class Command(NamedTuple):
    verb: str
    address: str
    words: tuple[str, ...]  # an ID among them may be a secret
    what: str  # for the log
    note: Note | None = None


class Question(NamedTuple):
    """Only a person can say which object belongs at this address, if any."""

    address: str
    what: str
    may_be_absent: bool = False  # nothing shows that there is an object
    began: int | None = None


class Scene(NamedTuple):
    state: Snapshot
    plan: Plan = {}
    is_planned: bool = False  # the plan is of this very state, and not of an earlier one
    found: Mapping[str, str] = {}  # the IDs that a person has given, by their addresses
    may_be_retained: bool = False  # the configuration has `destroy = false` somewhere
    graph: Graph | None = None


class Survey(NamedTuple):
    commands: list[Command]  # in their order
    questions: list[Question]
    lost: list[str]  # the addresses of values that cannot come back
    wants_plan: bool
    wants_graph: bool
    moves: dict[str, str]  # for ``Repair``


def made_by(journal: Journal | None) -> list[str]:
    """The addresses at which the run began to create."""
    return [step.address for step in (journal or Journal()).steps if step.action == "create"]


def values_in(journal: Journal | None) -> list[str]:
    """The IDs that no log may have."""
    steps = (one for one in (journal or Journal()).steps if not _may_show(one.address))
    return [value for step in steps for value in (step.id, step.old_id) if value]


def mark_of(at: str, given: str) -> str:
    """Tells an answer that is repeated from a new one, where the state has the ID in another form.

    It is short, and a random value has none, since a record is no place for a secret.
    """
    return (
        ""
        if imports.names_others(split(at).type)
        else f"{zlib.crc32(ascii(given).encode()) >> 12:x}"
    )


def has_blind_spot(run: Run, journal: Journal | None) -> bool:
    """Whether it may have made objects that neither its journal nor its state has."""
    if journal and journal.is_whole:
        return False
    ending = ending_of(run, journal or Journal())
    # No save has the object of a create that was cut off, and that create may be in the gap.
    may_hide_create = journal is not None and ending.cut_short
    return may_hide_create or not (ending.saved or (run.repair and run.repair.pushed))


def may_lack_last_line(run: Run, journal: Journal | None) -> bool:
    """An engine that dies with its journal's writer can begin a create that is never noted.

    It begins none while it has as many operations under way as it may.
    """
    if not journal or "closed" in journal.marks or (run.repair and run.repair.pushed):
        return False
    return sum(not step.done for step in journal.steps) < run.parallelism


def is_untouched(run: Run, state: Snapshot) -> bool:
    """Whether the state is shown to have had no writer since the run, but its repair."""
    return run.serial is not None and state.serial <= run.serial


def may_push(run: Run, journal: Journal | None, state: Snapshot, rescued: Snapshot) -> bool:
    """An engine refuses only a lower serial, but each upload that failed has raised the copy's.

    Both states need their checksums.
    """
    if state.serial >= rescued.serial:
        return False
    if run.serial is not None:
        return is_untouched(run, state)
    # The backend could not be read at the run's end, so the journal has to explain each difference.
    steps = (journal or Journal()).steps
    changed = {(split(one.address), one.old_id) for one in steps}
    unnamed = {split(one.address) for one in steps if one.action != "create" and not one.old_id}
    only_ours = dict(rescued.objects.items() - state.objects.items())
    only_theirs = dict(state.objects.items() - rescued.objects.items())
    # An object that is the same at another address has only been moved.
    moved = {saved for at, saved in only_ours.items() if at not in only_theirs}
    moved &= {saved for at, saved in only_theirs.items() if at not in only_ours}
    for at, saved in only_theirs.items():
        if not ((at, saved.id) in changed or at in unnamed or saved in moved):
            return False
    touched = {at for at, _ in changed}
    return not journal or all(at in touched or it in moved for at, it in only_ours.items())


def survey(run: Run, journal: Journal | None, scene: Scene) -> Survey:
    return _Surveyor(run, journal, scene).survey()


class _Surveyor:
    def __init__(self, run: Run, journal: Journal | None, scene: Scene) -> None:
        self._run, self._scene, self._repair = run, scene, run.repair or Repair()
        self._objects, self._journal = scene.state.objects, journal or Journal()
        self._steps = {(one.address, one.action): one for one in self._journal.steps}
        self._made = made_by(journal)
        deletes = (one for one in self._journal.steps if one.action == "delete" and one.done)
        # Where an ID is a name, a new object can have that of one which the run has destroyed.
        self._freed = {(split(one.address).type, one.old_id) for one in deletes if one.old_id}
        self._is_blind, self._wants_graph = has_blind_spot(run, journal), False
        self._wants_plan = self._is_blind or may_lack_last_line(run, journal)
        self._commands, self._questions, self._lost = list[Command](), list[Question](), list[str]()

    def survey(self) -> Survey:
        untracked = untracked_of(self._run, self._journal, self._objects)
        missing = {one.address for one in untracked.created}
        missing |= {one.address for one in untracked.replaced}
        missing |= {one.address for one in untracked.in_flight if one.action == "create"}
        # The journal has an object after those that it depends on, as an import needs them.
        wanted = [at for at in self._made if at in missing]
        for at in dict.fromkeys([*wanted, *self._unseen(), *self._repair.found]):
            self._see_to(self._steps.get((at, "create")) or Step(at, "create"))
        moves = self._move_first()
        for at in self._repair.absent:
            self._put_back(at)
        self._drop_doubles([one.other for one in untracked.doubled])
        for (at,) in untracked.unprovisioned:
            self._taint(at, "its provisioner was cut off")
        for at in self._repair.imported:
            self._rotate(at)
        self._ask_for_values()
        # While a person has yet to answer, a plan would only show what is missing.
        is_ripe = self._repair.has_mended and (self._repair.found or not self._questions)
        wants_plan = bool(self._wants_plan or self._commands or is_ripe)
        return Survey(
            self._commands, self._questions, self._lost, wants_plan, self._wants_graph, moves
        )

    def _move_first(self) -> dict[str, str]:
        """An engine skips a `moved` block whose destination exists, and destroys what it moves."""
        imports_to = [one.address for one in self._commands if one.verb == "import"]
        planned = self._scene.plan.values() if self._scene.is_planned else ()
        moves = {
            one.moved_from: one.address
            for one in planned
            if one.moved_from and _are_in_the_way(imports_to, one.moved_from, one.address)
        } | self._repair.moves
        taken = self._objects.keys()
        pending = {
            old: new
            for old, new in moves.items()
            if split(old) in taken and split(new) not in taken
        }
        if pending:  # the other steps are chosen anew, once the objects are where the run had them
            what = "move {} to {}, as a `moved` block or a new `count` has it"
            self._commands = [
                Command("state mv", new, (old, new), what.format(old, new))
                for old, new in pending.items()
            ]
        return moves if pending else {}

    def _put_back(self, at: str) -> None:
        """With no new object, the old one has to be replaced as its lifecycle says."""
        aside = imports.aside_of(at, self._run)
        if split(aside) in self._objects and split(at) not in self._objects:
            what = f"put the old object of {at} back"
            self._commands.append(Command("state mv", at, (aside, at), what))

    def _unseen(self) -> list[str]:
        """What the run may have made, though its journal does not say so."""
        planned = (one for one in self._scene.plan.values() if one.creates)
        new = [one for one in planned if (one.address, "create") not in self._steps]
        real = [one for one in new if imports.has_object(split(one.address).type)]
        given = [one.address for one in new if one.address in self._scene.found]
        if self._is_blind:
            return [one.address for one in real] + given
        if not (real and may_lack_last_line(self._run, self._journal)):
            return []
        if self._scene.graph is None:
            self._wants_graph = True
            return []
        # Only what had nothing left to wait for can have begun.
        steps = self._journal.steps
        unfinished = [one.address for one in steps if not one.done and one.action != "delete"]
        unfinished += [*(one.address for one in new), *self._repair.found]
        waiting = waiting_for(self._scene.graph, set(map(without_keys, unfinished)))
        ready = (one.address for one in real if one.creates_first)
        return [at for at in ready if without_keys(at) not in waiting] + given

    def _see_to(self, step: Step) -> None:
        at, kind = step.address, split(step.address).type
        saved, given = self._objects.get(split(at)), self._scene.found.get(at)
        if saved and at in self._repair.found:
            mark = given and mark_of(at, given)
            is_same = not given or given == saved.id or (mark and self._repair.found[at] == mark)
            if is_same and at not in self._repair.absent:
                return self._check_found(step)
            self._drop(at, "since you have taken its ID back")
        elif at in self._repair.absent:
            return
        elif given:
            self._take_answer(step, given)
        elif not imports.has_object(kind) and not self._is_worth_importing(step):
            is_due = not saved or not self._scene.is_planned or self._is_planned_anew(at)
            self._lost += [at] if is_due and (step.done or step.provisioning) else []
        elif step.id:
            self._import(step, step.id)
        elif step.done:
            self._ask(at, "was made, but its ID is not on record")
        else:
            is_noted = (at, "create") in self._steps
            what = "was being created, and may exist" if is_noted else "may have been created"
            if key := self._import_id(at, None):
                what += f". If so, its ID for an import is {key}"
            self._wants_plan |= imports.needs_arguments(kind)
            self._questions.append(Question(at, what, not step.provisioning, step.began))

    def _is_planned_anew(self, at: str) -> bool:
        change = self._scene.plan.get(split(at))
        return not change or change.creates or is_untouched(self._run, self._scene.state)

    def _is_worth_importing(self, step: Step) -> bool:
        kind, change = split(step.address).type, self._scene.plan.get(split(step.address))
        if kind != "terraform_data":
            return bool(step.id) and imports.takes_its_value_back(kind)
        # It has no object, but its provisioners would run again. An import leaves out its triggers.
        has_triggers = change and change.arguments.get("triggers_replace", True) is not None
        return bool(step.id) and not has_triggers

    def _take_answer(self, step: Step, given: str) -> None:
        at, instance = step.address, split(step.address)
        owners = [other for other, saved in self._objects.items() if saved.id == given]
        owners = [] if (instance.type, given) in self._freed else owners
        owners += [split(it.address) for it in self._journal.steps if it.id == given and it != step]
        owners = [one for one in owners if one.type == instance.type and _may_show(at)]
        if owners and given != step.id:
            whose = "the object to be replaced" if owners[0] == instance else join(owners[0])
            self._ask(at, f"cannot be {given}, which is {whose}")
        else:
            self._import(step, given, is_given=True)

    def _import(self, step: Step, printed: str, is_given: bool = False) -> None:
        at, kind = step.address, split(step.address).type
        is_whole = is_given and printed != step.id and imports.has_object(kind)
        if not (key := printed if is_whole else self._import_id(at, printed)):
            self._wants_plan = True
            if imports.has_object(kind):
                return self._ask(at, "was made, but no plan shows what it is imported by")
            return self._lost.append(at)
        if at.startswith("-"):
            return self._ask(at, "has an address that an engine would take for an option")
        if self._make_room(step, is_given):
            note: Note | None = "imported" if key != printed or imports.loses_secret(kind) else None
            what = f"import {at} [id={key}]" if _may_show(at) else f"import {at}"
            self._commands.append(
                Command("import", at, (at, key), what, "found" if is_given else note)
            )

    def _import_id(self, at: str, printed: str | None) -> str | None:
        change = self._scene.plan.get(split(at))
        return imports.import_id(split(at).type, printed, change.arguments if change else {})

    def _make_room(self, step: Step, is_given: bool) -> bool:
        """Free its address. False, with a question, if the way to do that is not certain."""
        at, run, state = step.address, self._run, self._scene.state
        saved, delete = self._objects.get(split(at)), self._steps.get((at, "delete"))
        aside, has_deposed = imports.aside_of(at, run), split(at) in state.deposed
        is_same = saved and saved.id and old_id_of(step, delete) == saved.id
        if saved and not (is_same or is_given or is_untouched(run, state)):
            made = f"was made as {step.id}" if _may_show(at) else "was made"
            self._ask(at, f"{made}, but the state has another object there, which may be newer")
            return False
        is_gone = saved and delete and delete.done and delete.old_id in (None, "", saved.id)
        if is_gone and not has_deposed:
            self._drop(at, "since the run has destroyed that object")
        elif saved and self._scene.may_be_retained and imports.may_retain(run):
            how = f"If so, `state rm` it, and if not, `state mv` it to {aside}. Then repair again"
            self._ask(at, f"has an old object, which `destroy = false` may retain. {how}")
            return False
        elif saved or has_deposed:
            what = f"set the old object of {at} aside as {aside}, for the next apply to destroy"
            self._commands.append(Command("state mv", at, (at, aside), what))
        return True

    def _check_found(self, step: Step) -> None:
        """With a wrong ID, the next apply could destroy somebody else's object."""
        at, change = step.address, self._scene.plan.get(split(step.address))
        if not (self._scene.is_planned and change and imports.has_object(split(at).type)):
            return
        if change.destroys and not change.is_tainted:
            why = f", since its {', '.join(change.attributes)} differs" * bool(change.attributes)
            self._ask(at, f"would be destroyed by the next apply{why}. Its ID may be wrong")
        elif not (
            (change.has_provisioner and not step.done) or imports.loses_secret(split(at).type)
        ):
            return
        elif change.attributes and not change.is_tainted:
            what = (
                f"has to be replaced, but its {', '.join(change.attributes)} is not as configured"
            )
            self._ask(at, f"{what}, so its ID may be wrong. If it is right, `taint` it yourself")
        elif change.has_provisioner:
            self._taint(at, "its provisioner has not finished")
        else:
            self._rotate(at)

    def _drop_doubles(self, others: list[str]) -> None:
        """To destroy an object at one of its addresses would destroy it at both."""
        for at in (*self._repair.found, *self._repair.imported):
            old = self._objects.get(split(aside := imports.aside_of(at, self._run)))
            new = self._objects.get(split(at))
            others += [aside] * bool(old and new and old.id and old.id == new.id)
        made = {at: self._objects.get(at) for at in map(split, self._made)}
        reused = {(at.type, saved.id) for at, saved in made.items() if saved} & self._freed
        stale = (at for at, saved in self._objects.items() if (at.type, saved.id) in reused)
        others += [join(at) for at in stale if at not in made]
        for at in filter(is_address, others):
            self._wants_plan, change = True, self._scene.plan.get(split(at))
            if change and change.destroys and not change.creates:
                self._drop(at, "which has that object at another address too")

    def _ask_for_values(self) -> None:
        """A Lease has no random value, but the run's output has. It matters if a name holds it."""
        changes = (self._scene.plan.get(split(at)) for at in self._made)
        replaced = (one for one in changes if one and one.destroys and one.creates)
        at_risk = next((one.address for one in replaced if not one.is_tainted), None)
        for at in self._lost if at_risk and self._scene.is_planned else ():
            if imports.takes_its_value_back(split(at).type) and not self._steps[at, "create"].id:
                what = f"is lost, and the next apply would replace {at_risk}"
                self._ask(at, f"{what}. Its ID is in the run's output")

    def _rotate(self, at: str) -> None:
        if imports.loses_secret(split(at).type):
            self._taint(at, "its secret is lost, so it has to be rotated")

    def _taint(self, at: str, why: str) -> None:
        if (saved := self._objects.get(split(at))) and not saved.tainted:
            what = f"taint {at}, so that the next apply replaces it: {why}"
            self._commands.append(Command("taint", at, (at,), what))

    def _drop(self, at: str, why: str) -> None:
        self._commands.append(Command("state rm", at, (at,), f"drop {at} from the state, {why}"))

    def _ask(self, at: str, what: str, may_be_absent: bool = False) -> None:
        self._questions.append(Question(at, what, may_be_absent))


def _are_in_the_way(addresses: list[str], old: str, new: str) -> bool:
    """Whether any is in a block of that move; or, if it is between modules, in one of those."""
    depth = None if split(old).module == split(new).module else 2
    blocks = [without_keys(at).split(".")[:depth] for at in (old, new)]
    return any(without_keys(at).split(".")[:depth] in blocks for at in addresses)


def _may_show(at: str) -> bool:
    return not imports.id_may_be_secret(split(at).type)

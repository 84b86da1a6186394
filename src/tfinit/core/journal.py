"""What a run did to its resources, and which of them its state lacks. Pure."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from tfinit.core.address import Instance, split

Action = Literal["create", "update", "delete"]
# gap        a line may have been missed
# closed     the output was read to its end
# finished   the engine said that it was done
# disturbed  it spoke of an interrupt, or of a provider that died
# elsewhere  it was given a file for its state
Mark = Literal["gap", "closed", "finished", "disturbed", "elsewhere"]
Objects = Mapping[Instance, str | None]  # a state: the ID at each address

MOST_TEXT = 64 << 10  # so that a verdict fits into a record, and into one message


class Step(NamedTuple):
    address: str
    action: Action
    done: bool = False
    id: str | None = None  # of what a create made
    old_id: str | None = None  # of the object that was at that address before
    provisioning: bool = False  # so the provider has answered


class Journal(NamedTuple):
    steps: tuple[Step, ...] = ()
    marks: frozenset[Mark] = frozenset()

    @classmethod
    def of(cls, entries: Iterable[Step | Mark]) -> "Journal":
        """A later entry on a step replaces the earlier."""
        steps: dict[tuple[str, str], Step] = {}
        marks: set[Mark] = set()
        for entry in entries:
            if isinstance(entry, Step):
                steps[entry.address, entry.action] = entry
            else:
                marks.add(entry)
        return cls(tuple(steps.values()), frozenset(marks))

    def with_gap(self) -> "Journal":
        return self._replace(marks=self.marks | {"gap"})


class Created(NamedTuple):
    address: str
    id: str | None


class InFlight(NamedTuple):
    address: str
    action: Action


class Replaced(NamedTuple):
    """The state has another object at its address."""

    address: str
    id: str | None
    # "unknown": nothing shows that the state's object is the one that was replaced.
    old: Literal["destroyed", "exists", "unknown"]


class Untracked(NamedTuple):
    created: tuple[Created, ...] = ()
    in_flight: tuple[InFlight, ...] = ()
    replaced: tuple[Replaced, ...] = ()
    imports: str | None = None  # the file with the import blocks
    compared: bool = True  # or `created` has all that the run made, whether saved or not
    complete: bool = True  # the journal has no gap
    omitted: int = 0  # these are only in that file

    @property
    def at_risk(self) -> bool:
        return bool(self.created or self.in_flight or self.replaced or self.omitted)

    @property
    def all_clear(self) -> bool:
        return self.complete and self.compared and not self.at_risk

    @property
    def cut_off(self) -> bool:
        return any(step.action == "create" for step in self.in_flight)

    def bounded(self) -> "Untracked":
        """Within ``MOST_TEXT``. What has no import block to speak for it comes first."""
        size = 0

        def fits(entry: tuple[object, ...]) -> bool:
            nonlocal size
            size += len(ascii(entry)) + 16
            return size < MOST_TEXT

        creates_first = sorted(self.in_flight, key=lambda step: step.action != "create")
        in_flight = tuple(filter(fits, creates_first))
        replaced, created = tuple(filter(fits, self.replaced)), tuple(filter(fits, self.created))
        omitted = sum(map(len, self[:3])) - len(in_flight) - len(replaced) - len(created)
        return Untracked(created, in_flight, replaced, *self[3:6], omitted)


def after_saving(journal: Journal, interrupted: bool) -> Untracked:
    """The engine saved all that its providers had told it. Without a stop, the rest just failed."""
    may_be_cut = interrupted or "disturbed" in journal.marks or "closed" not in journal.marks
    cut = [step for step in journal.steps if may_be_cut and not (step.done or step.provisioning)]
    in_flight = tuple(InFlight(step.address, step.action) for step in cut)
    return Untracked(in_flight=in_flight, complete="gap" not in journal.marks)


def compare(journal: Journal, state: Objects | None) -> Untracked:
    """``state`` is None if it could not be read."""
    made = [step for step in journal.steps if step.action == "create" and step.done]
    deletes = {step.address: step for step in journal.steps if step.action == "delete"}
    known = {(instance.type, saved) for instance, saved in (state or {}).items()}
    created, replaced = [], []
    for step in made:
        instance, delete = split(step.address), deletes.get(step.address)
        old_id = step.old_id or (delete and delete.old_id)
        if instance not in (state or {}) and old_id and (instance.type, old_id) in known:
            replaced.append(Replaced(step.address, step.id, "unknown"))  # and it was moved here
        elif state is None or instance not in state:
            created.append(Created(step.address, step.id))
        elif lost := _lost_replacement(step, delete, state[instance]):
            replaced.append(lost)
    in_flight = [InFlight(step.address, step.action) for step in journal.steps if not step.done]
    facts = state is not None or not made, "gap" not in journal.marks
    return Untracked(tuple(created), tuple(in_flight), tuple(replaced), None, *facts)


def _lost_replacement(step: Step, delete: Step | None, saved: str | None) -> Replaced | None:
    if step.id is None:  # so the two objects cannot be told apart
        was_there = delete is not None or step.old_id is not None
        return Replaced(step.address, None, "unknown") if was_there else None
    if step.id == saved:
        return None
    if saved and delete and delete.old_id == saved:
        return Replaced(step.address, step.id, "destroyed" if delete.done else "exists")
    return Replaced(
        step.address, step.id, "exists" if saved and step.old_id == saved else "unknown"
    )

"""What a run did to its resources, and which of them its state lacks. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tfinit.core.address import Instance, join, split

Action = Literal["create", "update", "delete"]
# gap        a line may have been missed
# closed     the output was read to its end
# finished   the engine said that it was done
# disturbed  it spoke of an interrupt, or of a provider that died
# cancelled  it spoke of a second interrupt, after which it may save nothing
# elsewhere  it was given a file for its state
# refreshed  it printed the objects that were there before, so any other is new
# old_taint  it replaces a tainted object, so a taint in the state may be older than the run
Mark = Literal[
    "gap", "closed", "finished", "disturbed", "cancelled", "elsewhere", "refreshed", "old_taint"
]

MOST_TEXT = 64 << 10  # so that a verdict fits into a record, and into one message


class Saved(NamedTuple):
    """An object in a state."""

    id: str | None
    tainted: bool = False


Objects = Mapping[Instance, Saved]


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


class Ending(NamedTuple):
    cut_short: bool  # or else an operation that did not finish has simply failed
    saved: bool  # the engine is shown to have made its last save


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


class Named(NamedTuple):
    """The state has it. Its ID is left out, since one that is read from there may be a secret."""

    address: str


class Doubled(NamedTuple):
    """The state has one object at two addresses, and deletes it when one of them goes."""

    address: str
    other: str


# The lists of ``Untracked``. What blocks a retry and has no import block comes first.
KINDS = ("in_flight", "doubled", "unprovisioned", "replaced", "created", "tainted")


class Untracked(NamedTuple):
    created: tuple[Created, ...] = ()
    in_flight: tuple[InFlight, ...] = ()
    replaced: tuple[Replaced, ...] = ()
    tainted: tuple[Named, ...] = ()  # their creates were cut off, but the state has them
    unprovisioned: tuple[Named, ...] = ()  # saved as whole, though a provisioner was cut off
    doubled: tuple[Doubled, ...] = ()
    imports: str | None = None  # the file with the import blocks
    compared: bool = True  # or the state was not read, and may have some of them
    complete: bool = True  # the journal has no gap
    were_absent: bool = False  # the state was seen with nothing where a create was cut off
    omitted: int = 0  # these are only in that file

    @property
    def total(self) -> int:
        return sum(len(getattr(self, kind)) for kind in KINDS) + self.omitted

    @property
    def harms_retry(self) -> bool:
        """Whether the next apply would duplicate, delete or skip something."""
        cut_off = any(step.action == "create" for step in self.in_flight)
        return bool(cut_off or self.created or self.replaced or self.unprovisioned or self.doubled)

    def bounded(self) -> "Untracked":
        """Within ``MOST_TEXT``. What harms a retry is the last to be left out."""
        creates = [step for step in self.in_flight if step.action == "create"]
        entries = [("in_flight", step) for step in creates]
        entries += [(kind, one) for kind in KINDS[1:] for one in getattr(self, kind)]
        entries += [("in_flight", step) for step in self.in_flight if step.action != "create"]
        kept, size = dict[str, Any](dict.fromkeys(KINDS, ())), 0
        for kind, entry in entries:
            if (size := size + len(ascii(entry)) + 16) < MOST_TEXT:
                kept[kind] += (entry,)
        return self._replace(**kept, omitted=self.total - sum(map(len, kept.values())))


def compare(
    journal: Journal, state: Objects | None, ending: Ending, were_absent: bool = False
) -> Untracked:
    """``state`` is None if it was not read. ``were_absent`` is what an earlier call found."""
    deletes = {step.address: step for step in journal.steps if step.action == "delete"}
    # An engine that has made its last save has saved all that it had finished.
    steps = [one for one in journal.steps if (not ending.saved if one.done else ending.cut_short)]
    updates = [step for step in steps if step.action == "update" and not ending.saved]
    creates = [step for step in steps if step.action == "create"]
    objects = state or {}
    known = {(instance.type, saved.id) for instance, saved in objects.items()}
    knows_old = were_absent or "refreshed" in journal.marks
    created, replaced, tainted, unprovisioned = [], [], [], []
    in_flight = [
        InFlight(one.address, one.action)
        for one in steps
        if not one.done and one.action != "create"
    ]
    for step in creates:
        instance, delete = split(step.address), deletes.get(step.address)
        saved, old_id = objects.get(instance), _old_id(step, delete)
        if not step.done:
            if step.provisioning and ending.saved:
                tainted.append(Named(step.address))
            elif not saved or not _is_new(saved, old_id, knows_old, journal):
                in_flight.append(InFlight(step.address, "create"))
            elif saved.tainted:
                tainted.append(Named(step.address))
            elif step.provisioning:
                unprovisioned.append(Named(step.address))
        elif not saved and old_id and (instance.type, old_id) in known:
            replaced.append(Replaced(step.address, step.id, "unknown"))  # and it was moved here
        elif not saved:
            created.append(Created(step.address, step.id))
        elif lost := _lost_replacement(step, delete, saved.id):
            replaced.append(lost)
    cut_off = [split(one.address) for one in in_flight if one.action == "create"]
    were_absent |= state is not None and bool(cut_off) and objects.keys().isdisjoint(cut_off)
    return Untracked(
        created=tuple(created),
        in_flight=tuple(in_flight),
        replaced=tuple(replaced),
        tainted=tuple(tainted),
        unprovisioned=tuple(unprovisioned),
        doubled=tuple(_doubled(updates, journal, objects)),
        compared=state is not None or len(creates) + len(updates) == len(tainted),
        complete="gap" not in journal.marks,
        were_absent=were_absent,
    )


def _old_id(step: Step, delete: Step | None) -> str | None:
    """Empty if there was an old object whose ID is not known, and None if none was seen."""
    return step.old_id or (delete.old_id or "" if delete else step.old_id)


def _is_new(saved: Saved, old_id: str | None, knows_old: bool, journal: Journal) -> bool:
    """Whether the object at the address of an unfinished create can only have come from it."""
    if old_id:
        return saved.id != old_id
    if old_id is None and knows_old:
        return True
    return saved.tainted and "old_taint" not in journal.marks


def _doubled(updates: list[Step], journal: Journal, state: Objects) -> Iterator[Doubled]:
    """When OpenTofu saves in mid-run, an object that it moved and updated is at both addresses."""
    touched = {split(step.address) for step in journal.steps} if updates else set()
    idle = {(at.type, saved.id): at for at, saved in state.items() if at not in touched}
    for step in updates:
        saved = state.get(instance := split(step.address))
        if saved and saved.id and (other := idle.get((instance.type, saved.id))):
            yield Doubled(step.address, join(other))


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

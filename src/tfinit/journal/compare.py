"""Which of the steps in a journal the state lacks. It is pure, as the rules in ``core`` are."""

from collections.abc import Iterator
from typing import NamedTuple

from tfinit.core.address import join, split
from tfinit.core.risk import ended_abruptly, has_unlocked
from tfinit.core.run import Repair, Run
from tfinit.core.untracked import Created, Doubled, InFlight, Named, Replaced, Untracked
from tfinit.journal.entries import Journal, Step
from tfinit.journal.imports import names_others
from tfinit.journal.statefile import Objects, Saved


class Ending(NamedTuple):
    cut_short: bool  # or else an operation that did not finish has simply failed
    saved: bool  # the engine is shown to have made its last save


def untracked_of(run: Run, journal: Journal, state: Objects | None) -> Untracked:
    """What the journal has that the state lacks. ``state`` is None if it was not read."""
    repair = run.repair or Repair()
    if run.succeeded or repair.is_done:  # even a journal with a gap has nothing to add
        return Untracked()
    answered = {*repair.absent}
    answered |= {at for at in (*repair.found, *repair.imported) if split(at) in (state or {})}
    steps = [one for one in journal.steps if one.action != "create" or one.address not in answered]
    were_absent = bool(run.untracked and run.untracked.were_absent)
    return compare(
        journal._replace(steps=tuple(steps)), state, ending_of(run, journal), were_absent
    )


def ending_of(run: Run, journal: Journal) -> Ending:
    is_abrupt = ended_abruptly(run) or "cancelled" in journal.marks
    is_disturbed = bool(run.interrupts or run.lost_providers or "disturbed" in journal.marks)
    cut_short = is_abrupt or is_disturbed or "closed" not in journal.marks
    has_uploaded = has_unlocked(run) and not (run.unsaved or run.read_only or run.unsearched)
    was_pushed = run.repair is not None and run.repair.pushed and not run.unsaved
    return Ending(cut_short, (has_uploaded or was_pushed) and not is_abrupt)


def as_told_by(run: Run, journal: Journal | None) -> Run:
    """The run, with what only its journal shows: where it executes, and that a provider died."""
    # A whole journal names each call that was cut off, so only one with a gap needs this.
    if journal and "disturbed" in journal.marks and not (journal.is_whole or run.interrupts):
        run = run._replace(lost_providers=True)
    if not journal or run.executes == "here":
        return run
    if "server" in journal.marks:
        interrupts = max(run.interrupts, int("disturbed" in journal.marks))
        return run._replace(seen_on="server", interrupts=interrupts)
    return run._replace(seen_on="here") if journal.steps and run.seen_holding else run


def at_a_glance(run: Run, journal: Journal | None) -> Run:
    """The run, with what can be said without reading the state."""
    run = as_told_by(run, journal)
    if run.untracked or not journal or run.executes != "here":
        return run
    return run._replace(untracked=untracked_of(run, journal, None).bounded())


def compare(
    journal: Journal, state: Objects | None, ending: Ending, were_absent: bool = False
) -> Untracked:
    """``state`` is None if it was not read. ``were_absent`` is what an earlier call found."""
    deletes = {step.address: step for step in journal.steps if step.action == "delete"}
    # An engine that has made its last save has saved all that it had finished.
    steps = [one for one in journal.steps if (not ending.saved if one.done else ending.cut_short)]
    updates = [step for step in steps if step.action == "update" and not ending.saved]
    creates = [step for step in steps if step.action == "create"]
    # The advice on all others depends on these, so no shortened list may leave them out.
    creates.sort(key=lambda step: not names_others(split(step.address).type))
    objects = state or {}
    known = {(instance.type, saved.id) for instance, saved in objects.items()}
    knows_old = were_absent or "refreshed" in journal.marks
    created, replaced, tainted, unprovisioned = [], [], [], []
    others = [step for step in steps if step.action != "create"]
    in_flight = [InFlight(step.address, step.action) for step in others if not step.done]
    for step in creates:
        instance, delete = split(step.address), deletes.get(step.address)
        saved, old_id = objects.get(instance), old_id_of(step, delete)
        shown = None if names_others(instance.type) else step.id  # a random value may be a secret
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
            replaced.append(Replaced(step.address, shown, "unknown"))  # and it was moved here
        elif not saved:
            created.append(Created(step.address, shown))
        elif lost := _lost_replacement(step, delete, saved.id):
            replaced.append(lost._replace(id=shown))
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
        complete=journal.is_whole,
        were_absent=were_absent,
    )


def old_id_of(step: Step, delete: Step | None) -> str | None:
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
    is_there = saved and step.old_id == saved
    return Replaced(step.address, step.id, "exists" if is_there else "unknown")

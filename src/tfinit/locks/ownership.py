"""Whose lock is it? The one place that decides.

This file knows what was seen of a run, and what a lock says of itself. It may not look at anything.
A lock has no pid and host names repeat, so a matching ``Who`` and a time inside the run's life
prove nothing: a twin that was waiting, or that we were waiting for, has both.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfinit.locks.backends import TRAITS, may_be_same
from tfinit.locks.holder import Holder
from tfinit.runs.invocation import LOCKS_AS
from tfinit.runs.run import Run

STRAIGHT_AFTER = 10.0  # seconds, for locks that name no holder


class Judgement(NamedTuple):
    owner: Literal["ours", "foreign", "unknown"]
    why: str
    may_change: bool = False  # worth asking again in a moment


def judge(run: Run, holder: Holder, all_dead: bool, others: Sequence[Run], now: float) -> Judgement:
    """``all_dead``: the run and its children are shown dead. ``others``: live runs in sight."""
    if not run.locking:
        return Judgement("foreign", "the run took no lock")
    if misfit := misfit_of(run, holder):
        return misfit
    if not all_dead or run.ended is None:
        return Judgement("unknown", "the run and its children are not shown to be dead")
    if run.backend_guessed:
        return Judgement("unknown", "the saved plan is unreadable, so its backend is not known")
    if rival := next((other for other in others if _could_own(other, run, holder)), None):
        return Judgement("unknown", f"another live engine (pid {rival.pid}) could own it", True)
    if run.lock_id == holder.id and _names_holder(run) and not run.succeeded:
        return Judgement("ours", "its ID is known to be the run's")
    if not run.died:
        why = "the run may have unlocked, and another with the same user and host taken over"
        return Judgement("unknown", why)
    if run.interrupts > 1:
        return Judgement("unknown", "after its second interrupt the run may have unlocked")
    just_killed = run.left_providers and not run.recovered and now - run.ended < STRAIGHT_AFTER
    if not _names_holder(run) and not just_killed:
        return Judgement("unknown", "it names no holder, and the run was not killed just now")
    return Judgement("ours", "the run was seen holding it, and died before it could unlock")


def misfit_of(run: Run, holder: Holder) -> Judgement | None:
    """Why this lock is not, or not surely, the one that the run was seen holding."""
    never_seen = Judgement("unknown", "the run was never seen holding a lock")
    if not _names_holder(run):
        return never_seen if run.seen_holding is None else None
    if holder.created is None:
        return Judgement("unknown", "it does not say when it was created")
    if holder.stamped_by_server:
        if run.seen_holding is None:
            return never_seen
        if not run.started <= holder.created <= run.seen_holding:
            return Judgement("unknown", "by the server's clock it is not from the run's beginning")
        return _other_id(run, holder)

    if holder.who not in run.who:
        return Judgement("foreign" if "@" in holder.who else "unknown", f"{holder.who} holds it")
    if holder.created < run.started:
        return Judgement("foreign", "it is older than the run")
    if run.ended is not None and holder.created > run.ended:
        return Judgement("foreign", "it was created after the run ended")
    if holder.operation != LOCKS_AS.get(run.operation):
        # Any command takes a lock as `init` while it creates a missing state.
        owner: Literal["foreign", "unknown"] = (
            "unknown" if holder.operation == "init" else "foreign"
        )
        return Judgement(owner, f"it is held for another operation ({holder.operation})")
    if run.seen_holding is None:
        return never_seen
    if holder.created > run.seen_holding:
        return _successor(run, "it was created after the run had its own")
    if not run.version:
        return Judgement("unknown", "the engine's version could not be read")
    if holder.version.partition("-")[0] != run.version.partition("-")[0]:
        return Judgement("foreign", f"it is held by another version ({holder.version})")
    return _other_id(run, holder)


def _other_id(run: Run, holder: Holder) -> Judgement | None:
    if run.lock_id in (None, holder.id):
        return None
    return _successor(run, "the run held its lock under another ID")


def _successor(run: Run, why: str) -> Judgement:
    relocks = run.backend is not None and TRAITS[run.backend.type].relocks
    return Judgement("unknown" if relocks else "foreign", why)


def _names_holder(run: Run) -> bool:
    return run.backend is None or TRAITS[run.backend.type].names_holder


def _could_own(other: Run, run: Run, holder: Holder) -> bool:
    if not other.locking or not may_be_same(other.backend, run.backend):
        return False
    if not _names_holder(run):  # one remote workspace goes by several local names
        return True
    same_workspace = other.backend is None or other.workspace == run.workspace
    old_enough = holder.stamped_by_server or other.started <= (holder.created or 0)
    return same_workspace and old_enough

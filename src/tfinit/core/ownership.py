"""Whose lock is it? The one place that decides.

This file is told what was observed of a run, and what a lock says of itself. It may not look at
anything. A lock has no pid and host names repeat, so a matching ``Who`` and a time inside the run's
life prove nothing: a twin that was queueing behind the run has both, and takes over the moment that
the run unlocks. The proof is the lock's ID, read while the run was still at work.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfinit.backends.base import TRAITS, keeps_locks, may_be_same
from tfinit.core.holder import Holder
from tfinit.core.invocation import LOCKS_AS
from tfinit.core.run import IdProof, Run

FRESH = 10.0  # seconds after the first sighting, in which any later one vouches for a read
LOCKS_WITHIN = 3.0  # seconds from its start until an engine asks for the lock, as a rule
STRAIGHT_AFTER = 10.0  # seconds after a kill, for locks that name no holder

# Where the knowledge of a run comes from:
#   watched       this tfinit saw it end
#   record        its record, in the very directory that it was written to
#   moved record  a record that may be a copy, whose original may have been settled
Source = Literal["watched", "record", "moved record"]


class Circumstances(NamedTuple):
    """What is known around a run when its lock is judged."""

    dead: bool  # it and its children, by proof
    source: Source = "watched"
    others: Sequence[Run] = ()  # live runs in sight
    since_end: float = 0.0
    doubt: str = ""  # why the lock that was read may be in another account or cluster


class Ownership(NamedTuple):
    owner: Literal["ours", "foreign", "unknown"]
    why: str
    may_change: bool = False  # worth asking again in a moment


class EarlyRead(NamedTuple):
    """Times here are seconds since the run was first seen holding its lock."""

    holder: Holder
    ended: float
    found_late: bool = False  # the run may have held its lock for long before that sighting


class Sighting(NamedTuple):
    at: float
    began: float | None  # when that provider or provisioner started, at the earliest


def may_read_early(run: Run) -> bool:
    """Whether a read could teach us the ID of this run's lock, and harm nobody."""
    backend = run.backend
    if not backend or not keeps_locks(backend):
        return False
    if TRAITS[backend.type].probe == "state-rm" or run.backend_guessed or run.clock_stepped:
        return False
    return run.seen_holding is not None and not run.interrupts and run.ended is None


def trusts(run: Run, read: EarlyRead, sighting: Sighting) -> IdProof | None:
    """How well the lock that was read is shown to be the run's.

    That the engine lives shows nothing, since it can linger after unlocking. An old provider shows
    little: it outlasts the lock if the run has failed, or is stuck after signals that we missed.
    """
    if not may_read_early(run) or _misfit(run, read.holder) or sighting.at < read.ended:
        return None
    if sighting.began is not None and sighting.began > read.ended:
        return "firm"
    late = read.found_late and (read.holder.created or 0) > run.started + LOCKS_WITHIN
    if read.ended > FRESH or late:
        return None
    if sighting.at > read.ended + FRESH:
        return "firm"
    return "prompt" if sighting.began is None else "provider"


def judge(run: Run, holder: Holder | None, around: Circumstances) -> Ownership | None:
    """None if there is no lock, and that is shown."""
    if around.doubt and not (holder and holder.id == run.lock_id and _names_holder(run)):
        return Ownership("unknown", around.doubt)
    if not around.dead and run.ended is None and run.seen_holding is None:
        return NOT_YET
    if holder is None:
        return None
    if not run.locking:
        return Ownership("foreign", "the run took no lock")
    unrecorded = around.source != "watched" and holder.operation == "state-rm"
    if unrecorded or (run.probe_id and may_be_a_probes(run, holder)):
        return Ownership("unknown", "it may be from a probe of tfinit's that was cut short", True)
    by_id = bool(run.lock_id) and _names_holder(run)
    misfit = None if by_id else _misfit(run, holder)
    if by_id and run.lock_id != holder.id:
        misfit = _successor(run, holder, "the run held its lock under another ID")
    if misfit and misfit.owner == "foreign":
        return misfit
    if heir := None if by_id else heir_of(run, around.others):
        return Ownership("foreign", f"another engine (pid {heir.pid}) has taken it since")
    if misfit:
        return misfit
    for other in around.others:
        if _is_rival(other, run, holder, by_id):
            return Ownership("unknown", f"another live engine (pid {other.pid}) could own it", True)
    return judge_end(run, around)


def judge_end(run: Run, around: Circumstances) -> Ownership:
    """Whether a lock that fits the run in every way would be its own."""
    if run.seen_holding is None:
        return _NEVER_SEEN
    if not around.dead:
        return Ownership("unknown", "the run and its children are not shown to be dead")
    if run.backend_guessed:
        return Ownership("unknown", "the saved plan is unreadable, so its backend is not known")
    if run.lock_id and _names_holder(run):
        if not has_sure_id(run):
            why = "the run failed so soon that it may have unlocked before its ID was read"
            return Ownership("unknown", why)
        return Ownership("ours", "it has the ID that the run held it under")
    if run.interrupts or not run.died:
        why = "its ID was not read in time, and the run may have unlocked and another taken over"
        return Ownership("unknown", why)
    if run.contested or around.source == "moved record":
        why = "its ID was not read in time, and another tfinit may have released the run's lock"
        return Ownership("unknown", why)
    just_now = around.source == "watched" and around.since_end < STRAIGHT_AFTER
    if not _names_holder(run) and not (just_now and run.left_providers):
        return Ownership("unknown", "it names no holder, and the run was not killed just now")
    return Ownership("ours", "the run was seen holding it, and died before it could unlock")


def has_sure_id(run: Run) -> bool:
    """Whether a lock with its ID can only be its own."""
    is_vouched_for = run.id_proof == "firm" or not _ended_by_itself(run)
    return bool(run.lock_id) and _names_holder(run) and is_vouched_for


def may_be_from(run: Run, holder: Holder) -> bool:
    """Enough to tell a person, and not for a release."""
    misfit = _misfit(run, holder)
    return run.locking and (not misfit or misfit.owner != "foreign")


def lock_as_left(run: Run) -> Holder:
    """What a probe would find if the run's own lock were still there."""
    who, operation = "".join(run.who[:1]), LOCKS_AS.get(run.operation, "")
    return Holder(run.lock_id or "0", who, operation, run.version, run.seen_holding or run.started)


def may_be_a_probes(run: Run, holder: Holder) -> bool:
    return holder.id == run.probe_id or holder.operation == "state-rm" or not _names_holder(run)


def may_share_state(one: Run, other: Run) -> bool:
    if not other.locking or not may_be_same(other.backend, one.backend):
        return False
    # One remote workspace goes by several local names.
    return other.backend is None or other.workspace == one.workspace or not _names_holder(one)


def heir_of(run: Run, others: Sequence[Run]) -> Run | None:
    """A run that was seen holding the very same lock after this one, which shows that it let go."""
    if not run.backend or not run.backend.marks or run.backend_guessed:
        return None
    since = run.seen_holding or run.ended
    for other in others:
        same = (other.backend, other.workspace) == (run.backend, run.workspace)
        sure = not (other.backend_guessed or other.clock_stepped)
        if same and sure and since and (other.seen_holding or 0) > since:
            return other
    return None


NOT_YET = Ownership("unknown", "the run is not shown to be dead, and may yet take the lock")
# The engine that came next in a script may hold it, and be seen or gone in a moment.
_NEVER_SEEN = Ownership("unknown", "the run was never seen holding a lock", True)


def _misfit(run: Run, holder: Holder) -> Ownership | None:
    """Why this lock is not, or not surely, the one that the run was seen holding."""
    if not _names_holder(run):
        return None if run.seen_holding else Ownership("unknown", _NEVER_SEEN.why)
    if holder.created is None:
        return Ownership("unknown", "it does not say when it was created")
    if holder.stamped_by_server:
        if run.started <= holder.created <= (run.seen_holding or 0) and not run.clock_stepped:
            return None
        return Ownership("unknown", "by the server's clock it is not from the run's beginning")

    if holder.who not in run.who:
        return Ownership("foreign" if "@" in holder.who else "unknown", f"{holder.who} holds it")
    if run.clock_stepped:
        return Ownership("unknown", "the clock was set while the run began")
    if holder.created < run.started:
        return Ownership("foreign", "it is older than the run")
    if run.seen_holding is None and holder.created > (run.ended or holder.created):
        return Ownership("foreign", "it was created after the run ended")
    if holder.operation != LOCKS_AS.get(run.operation):
        why = f"it is held for another operation ({holder.operation})"
        # Any command takes a lock as `init` while it creates a missing state.
        return Ownership("unknown" if holder.operation == "init" else "foreign", why)
    if run.seen_holding is None:
        return _NEVER_SEEN
    if holder.created > run.seen_holding:
        return _successor(run, holder, "it was created after the run had its own")
    if not run.version:
        return Ownership("unknown", "the engine's version could not be read")
    if holder.version.partition("-")[0] != run.version.partition("-")[0]:
        return Ownership("foreign", f"it is held by another version ({holder.version})")
    return None


def _ended_by_itself(run: Run) -> bool:
    killed_at_prompt = run.status is None and run.id_proof == "prompt"
    return run.ended is not None and not (run.interrupts or run.died or killed_at_prompt)


def _successor(run: Run, holder: Holder, why: str) -> Ownership:
    relocks = run.backend is not None and TRAITS[run.backend.type].relocks
    could_be_ours = relocks and (holder.who in run.who or not holder.who)
    return Ownership("unknown" if could_be_ours else "foreign", why)


def _names_holder(run: Run) -> bool:
    return run.backend is None or TRAITS[run.backend.type].names_holder


def _is_rival(other: Run, run: Run, holder: Holder, by_id: bool) -> bool:
    if not may_share_state(run, other):
        return False
    if by_id:
        return other.seen_holding is not None and other.lock_id in (None, holder.id)
    undated = holder.stamped_by_server or holder.created is None
    return undated or other.started <= (holder.created or 0)

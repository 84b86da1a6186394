"""Whose lock is it? This is the one place that decides.

A lock has no pid, and host names repeat. So a matching ``Who`` and a time inside the run's life
prove nothing: a twin that was queueing behind the run has both, and takes over the moment that the
run unlocks. The proof is the lock's ID, read while the run was still at work; ``trusts`` says when
such a read counts. Without an ID, a lock is the run's only if the run was seen holding it and was
killed before it could unlock.

``judge`` is told what was observed of a run and what a lock says, and looks at nothing itself.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfinit.core import invocation, limits
from tfinit.core.holder import Holder
from tfinit.core.reasons import Reason, Why, because
from tfinit.core.run import IdProof, Run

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
    doubt: Reason | None = None  # why the lock that was read may be in another account or cluster


class Ownership(NamedTuple):
    owner: Literal["ours", "foreign", "unknown"]
    why: Reason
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
    if not backend or not backend.keeps_locks:
        return False
    if not backend.shows_holder or run.clock_stepped:
        return False
    return run.seen_holding is not None and not run.interrupts and run.ended is None


def could_confirm_backend(run: Run, holder: Holder) -> bool:
    """Whether a guessed backend is the run's if its engine turns out to know this lock's ID."""
    is_unique = len(holder.id) >= 16  # a UUID, or the microsecond that gcs uses
    return run.backend_guessed and is_unique and not _misfit(run, holder)


def trusts(run: Run, read: EarlyRead, sighting: Sighting) -> IdProof | None:
    """How well the lock that was read is shown to be the run's.

    That the engine lives shows nothing, since it can linger after unlocking. An old provider shows
    little: it outlasts the lock if the run has failed, or is stuck after signals that we missed.
    """
    if not may_read_early(run) or run.backend_guessed:
        return None
    if _misfit(run, read.holder) or sighting.at < read.ended:
        return None
    if sighting.began is not None and sighting.began > read.ended:
        return "firm"
    late = read.found_late and (read.holder.created or 0) > run.started + limits.LOCKING
    if read.ended > limits.FRESH_EVIDENCE or late:
        return None
    if sighting.at > read.ended + limits.FRESH_EVIDENCE:
        return "firm"
    return "prompt" if sighting.began is None else "provider"


def judge(run: Run, holder: Holder | None, around: Circumstances) -> Ownership | None:
    """None if there is no lock, and that is shown."""
    if around.doubt and not (has_id_of(run, holder) and _names_holder(run)):
        return Ownership("unknown", around.doubt)
    if not around.dead and run.ended is None and run.seen_holding is None:
        return Ownership("unknown", Why.NOT_YET)
    if holder is None:
        return None
    if not run.locking:
        return Ownership("foreign", Why.TOOK_NO_LOCK)
    unrecorded = around.source != "watched" and holder.operation == "state-rm"
    if unrecorded or (run.probe_id and may_be_a_probes(run, holder)):
        return Ownership("unknown", Why.MAY_BE_A_PROBES, True)
    by_id = bool(run.lock_id) and _names_holder(run)
    misfit = None if by_id else _misfit(run, holder)
    if by_id and run.lock_id != holder.id:
        misfit = _successor(run, holder, Why.OTHER_ID)
    if misfit and misfit.owner == "foreign":
        return misfit
    if heir := None if by_id else heir_of(run, around.others):
        return Ownership("foreign", because(Why.HEIR, heir.pid))
    if misfit:
        return misfit
    for other in around.others:
        if _is_rival(other, run, holder, by_id):
            return Ownership("unknown", because(Why.RIVAL, other.pid), True)
    return judge_end(run, around)


def judge_end(run: Run, around: Circumstances) -> Ownership:
    """Whether a lock that fits the run in every way would be its own."""
    if run.seen_holding is None:
        return _NEVER_SEEN
    if not around.dead:
        return Ownership("unknown", Why.NOT_DEAD)
    if run.backend_guessed:
        return Ownership("unknown", Why.UNREADABLE_PLAN)
    if run.lock_id and _names_holder(run):
        if not has_sure_id(run):
            return Ownership("unknown", Why.FAILED_TOO_SOON)
        return Ownership("ours", Why.SAME_ID)
    if run.interrupts or not run.died:
        return Ownership("unknown", Why.MAY_HAVE_UNLOCKED)
    if run.contested or around.source == "moved record":
        return Ownership("unknown", Why.MAY_BE_RELEASED)
    just_now = around.source == "watched" and around.since_end < limits.FRESH_EVIDENCE
    if not _names_holder(run) and not (just_now and run.left_providers):
        return Ownership("unknown", Why.NAMES_NO_HOLDER)
    return Ownership("ours", Why.DIED_HOLDING)


def knows_id(run: Run) -> bool:
    return bool(run.lock_id)


def has_id_of(run: Run, holder: Holder | None) -> bool:
    return holder is not None and holder.id == run.lock_id


def has_sure_id(run: Run) -> bool:
    """Whether a lock with its ID can only be its own."""
    is_vouched_for = run.id_proof == "firm" or not _ended_by_itself(run)
    return bool(run.lock_id) and _names_holder(run) and is_vouched_for


def may_be_from(run: Run, holder: Holder) -> bool:
    """This is enough to tell a person about the run, and not enough for a release."""
    if run.lock_id:
        return has_id_of(run, holder)
    misfit = _misfit(run, holder)
    return run.locking and (not misfit or misfit.owner != "foreign")


def may_be_from_brief_command(run: Run, holder: Holder) -> bool:
    """For an ``init`` or ``workspace`` command, which has its own words for its locks."""
    others = set(invocation.LOCKS_AS.values())
    if run.operation == "workspace delete":  # it borrows that command's word
        others.remove(invocation.LOCKS_AS["state replace-provider"])
    is_other = holder.who not in run.who or holder.operation in others
    return not is_other and (holder.created or run.started) >= run.started


def lock_as_left(run: Run) -> Holder:
    """What a probe would find if the run's own lock were still there."""
    who, operation = "".join(run.who[:1]), invocation.LOCKS_AS.get(run.operation, "")
    return Holder(run.lock_id or "0", who, operation, run.version, run.seen_holding or run.started)


def probe_id_for(run: Run) -> str:
    """It follows from the record, so a recovery knows a stray probe even if that was not noted."""
    import uuid

    name = f"tfinit {run.key} {run.started} {run.who!a}"
    return run.probe_id or str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def may_be_a_probes(run: Run, holder: Holder) -> bool:
    return holder.id == run.probe_id or holder.operation == "state-rm" or not _names_holder(run)


def may_share_state(one: Run, other: Run) -> bool:
    differs = one.backend and other.backend and not other.backend.may_be(one.backend)
    if differs or not other.locking:
        return False
    # One remote workspace goes by several local names.
    return other.backend is None or other.workspace == one.workspace or not _names_holder(one)


def heir_of(run: Run, others: Sequence[Run]) -> Run | None:
    """A run that was seen holding the very same lock after this one, which shows that it let go."""
    if not run.backend or not run.backend.fingerprint or run.backend_guessed:
        return None
    since = run.seen_holding or run.ended
    for other in others:
        same = other.backend and other.backend.is_same(run.backend)
        same = same and other.workspace == run.workspace
        sure = not (other.backend_guessed or other.clock_stepped)
        if same and sure and since and (other.seen_holding or 0) > since:
            return other
    return None


# This is worth asking again: a script's next engine may hold the lock, and will soon be sighted.
_NEVER_SEEN = Ownership("unknown", Why.NEVER_SEEN, True)


def _misfit(run: Run, holder: Holder) -> Ownership | None:
    """Why this lock is not, or not surely, the one that the run was seen holding."""
    if not _names_holder(run):
        return None if run.seen_holding else Ownership("unknown", Why.NEVER_SEEN)
    if holder.created is None:
        return Ownership("unknown", Why.UNDATED)
    if holder.stamped_by_server:
        if run.started <= holder.created <= (run.seen_holding or 0) and not run.clock_stepped:
            return None
        return Ownership("unknown", Why.SERVERS_CLOCK)

    if holder.who not in run.who:
        is_named = "@" in holder.who
        return Ownership("foreign" if is_named else "unknown", because(Why.OTHER_USER, holder.who))
    if run.clock_stepped:
        return Ownership("unknown", Why.CLOCK_STEPPED)
    if holder.created < run.started:
        return Ownership("foreign", Why.OLDER)
    if run.seen_holding is None and holder.created > (run.ended or holder.created):
        return Ownership("foreign", Why.CREATED_AFTER_END)
    if holder.operation != invocation.LOCKS_AS.get(run.operation):
        why = because(Why.OTHER_OPERATION, holder.operation)
        # Any command takes a lock as `init` while it creates a missing state.
        return Ownership("unknown" if holder.operation == "init" else "foreign", why)
    if run.seen_holding is None:
        return _NEVER_SEEN
    if holder.created > run.seen_holding:
        return _successor(run, holder, Why.CREATED_AFTER_OURS)
    if not run.version:
        return Ownership("unknown", Why.NO_VERSION)
    if holder.version.partition("-")[0] != run.version.partition("-")[0]:
        return Ownership("foreign", because(Why.OTHER_VERSION, holder.version))
    return None


def _ended_by_itself(run: Run) -> bool:
    killed_at_prompt = run.status is None and run.id_proof == "prompt"
    return run.ended is not None and not (run.interrupts or run.died or killed_at_prompt)


def _successor(run: Run, holder: Holder, why: Why) -> Ownership:
    relocks = run.backend is not None and run.backend.relocks
    could_be_ours = relocks and (holder.who in run.who or not holder.who)
    return Ownership("unknown" if could_be_ours else "foreign", why)


def _names_holder(run: Run) -> bool:
    return run.backend is None or run.backend.names_holder


def _is_rival(other: Run, run: Run, holder: Holder, by_id: bool) -> bool:
    if not may_share_state(run, other):
        return False
    if by_id:
        return other.seen_holding is not None and other.lock_id in (None, holder.id)
    undated = holder.stamped_by_server or holder.created is None
    return undated or other.started <= (holder.created or 0)

"""Is a retry safe? This is the one place that decides.

An apply that ends badly can leave objects that its state lacks, and the next apply would make them
again. ``risk_of`` says whether that can happen. The word for the state, the release of the lock,
``status``, the exit code of ``recover`` and the admission of the next apply all read it.

An exit status is no proof of a save, since an engine exits 1 whether or not its upload worked.
There are three proofs: a success, the engine's own unlock, and a reading of the state.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

from tfinit.core import invocation, limits
from tfinit.core.run import Record, Run

State = Literal["saved", "uncertain", "errored", "unknown"]


class Cause(Enum):
    NONE = auto()
    NO_SIGN = auto()  # nothing shows a save, and nothing suggests a loss
    FAILED_UNSEEN = auto()  # it failed and saved, and no journal shows whether a provider died
    NOTHING_LOST = auto()  # it was cut short, but the state has all that the journal has
    TAINTED = auto()
    NEXT_PLAN_SHOWS = auto()  # it was cut short, but it creates nothing
    STOPPED_UNSEEN = auto()  # it was stopped and saved, and no journal shows what was cut off
    UNSEARCHED = auto()  # its upload may have failed, and we could not look for the file
    NOT_KNOWN = auto()  # the journal or the state is missing where it was needed
    RESOURCES = auto()  # the journal names them
    UPLOAD_FAILED = auto()
    HALF_REPAIRED = auto()  # no plan has yet shown that its repair is right
    LEFT_TO_SERVER = auto()  # its client was cut short, which does not stop a server's run
    FAILED_ON_SERVER = auto()  # its client has failed by itself, and has said why
    MAY_HAVE_MOVED = auto()  # a command that may copy, make or delete a state was cut short


class Risk(NamedTuple):
    state: State
    cause: Cause
    blocks_retry: bool = False

    @property
    def in_doubt(self) -> bool:
        """Whether a person should look at the state, even if a retry may go ahead."""
        harmless = Cause.NONE, Cause.NO_SIGN, Cause.FAILED_UNSEEN, Cause.NOTHING_LOST
        return self.cause not in (*harmless, Cause.FAILED_ON_SERVER)


def risk_of(run: Run) -> Risk:
    risk = _risk_of(run)
    return risk._replace(blocks_retry=False) if run.overruled else risk


def needs_repair(run: Run) -> bool:
    """That a person has removed its lock ends its block, but says nothing of its state."""
    return _risk_of(run).blocks_retry


def _risk_of(run: Run) -> Risk:
    if run.unsaved:
        return Risk("errored", Cause.UPLOAD_FAILED, True)
    if run.repair and run.repair.is_done:
        return Risk("saved", Cause.NONE)
    if run.repair:
        return Risk("uncertain", Cause.HALF_REPAIRED, True)
    if invocation.may_lock_briefly(run.operation) and (ended_abruptly(run) or run.forced):
        return Risk("uncertain", Cause.MAY_HAVE_MOVED)
    if not invocation.changes_resources(run.operation) or run.never_began:
        return Risk("saved", Cause.NONE)
    # A server's client exits 0 when it is interrupted. The server queues a retry behind its run.
    if run.executes != "here" and (run.interrupts or ended_abruptly(run)):
        return Risk("unknown", Cause.LEFT_TO_SERVER)
    if run.succeeded:
        return Risk("saved", Cause.NONE)
    if run.executes != "here":
        return Risk("unknown", Cause.FAILED_ON_SERVER if run.executes else Cause.NO_SIGN)
    known, creates = run.untracked, run.creates
    is_abrupt, may_hide_upload = ended_abruptly(run), run.read_only or run.unsearched
    is_unseen = run.ended is None or (may_hide_upload and not (is_abrupt or run.lost_providers))
    doubt: State = "unknown" if is_unseen else "uncertain"
    if known and known.harms_retry:
        return Risk(doubt, Cause.RESOURCES, creates)

    is_stopped = bool(run.interrupts or run.lost_providers)
    has_failed = is_stopped or run.status is not None
    # An engine that never had a provider or a provisioner has made nothing. A record with no end
    # may be a moment behind, and then only a lock that was left would show that.
    was_idle = run.locking and not run.seen_holding and bool(run.ended or lock_outlasts(run))
    is_whole = bool(known and known.complete and known.compared)
    if creates and known and is_whole:
        if known.tainted:
            return Risk(doubt if is_abrupt else "saved", Cause.TAINTED)
        if is_abrupt or run.lost_providers or run.unlocked is False:
            return Risk(doubt, Cause.NOTHING_LOST)
        return Risk("unknown", Cause.NO_SIGN) if may_hide_upload else Risk("saved", Cause.NONE)

    may_not_have_saved = run.unlocked is False or (has_failed and not has_unlocked(run))
    if may_hide_upload and has_failed and not (is_abrupt or was_idle):
        return Risk(doubt, Cause.UNSEARCHED, creates)
    if is_abrupt or (may_not_have_saved and not was_idle):
        cause = Cause.NOT_KNOWN if creates else Cause.NEXT_PLAN_SHOWS
        return Risk(doubt, cause, creates and not was_idle)
    if creates and is_stopped and known and not (known.complete or was_idle):
        return Risk(doubt, Cause.NOT_KNOWN, True)  # the create that was cut off may be in the gap
    if known and known.tainted:
        return Risk("saved" if run.unlocked else doubt, Cause.TAINTED)
    if run.lost_providers and not creates:
        return Risk(doubt, Cause.NEXT_PLAN_SHOWS)
    if creates and has_failed and not was_idle and not (known and known.complete):
        stopped, failed = Risk(doubt, Cause.STOPPED_UNSEEN), Risk("unknown", Cause.FAILED_UNSEEN)
        return stopped if is_stopped else failed
    is_shown = run.unlocked and not may_hide_upload
    return Risk("saved", Cause.NONE) if is_shown else Risk("unknown", Cause.NO_SIGN)


def is_in_force(warning: Record, now: float) -> bool:
    """A warning that blocks a retry does not lapse, unless its run was under ``--unlock own``."""
    lasts = warning.policy != "own" and risk_of(warning.run).blocks_retry
    return lasts or now - (warning.released or 0) < limits.WARNING_LIFE


def lock_outlasts(run: Run) -> bool:
    return bool(run.locking and run.backend and run.backend.keeps_locks)


def ended_abruptly(run: Run) -> bool:
    """Whether it may have ended before its last save. A second interrupt cancels that."""
    return run.ended is None or run.died or run.interrupts > 1


def has_unlocked(run: Run) -> bool:
    """An engine unlocks only after its last save. Where no lock outlasts it, it always unlocks."""
    return bool(run.unlocked) if lock_outlasts(run) else True

"""What became of a run's lock and state, and the rules that join the two.

The lock says something about the state: an engine unlocks only after its last save. And the state
decides about the lock: one that is the run's own still stays if a retry would not be safe.
"""

import os
import shlex
from typing import Literal, NamedTuple

from tfinit.core import invocation
from tfinit.core.holder import Holder
from tfinit.core.reasons import Reason, Why
from tfinit.core.risk import Risk, State, lock_outlasts, risk_of
from tfinit.core.run import Run
from tfinit.core.settings import Policy


class LockStatus(NamedTuple):
    word: Literal["free", "released", "kept", "foreign", "unknown", "unchecked"]
    why: Reason
    lock_id: str | None = None  # only of a lock that is or was ours
    holder: Holder | None = None
    manual: str | None = None  # the command that releases it
    life: Reason | None = None  # why its run is taken for dead or not, where that matters

    @property
    def remains(self) -> bool:
        return self.word in ("kept", "unknown")

    @property
    def was_the_runs(self) -> bool:
        return bool(self.lock_id)


GONE_EARLIER = LockStatus("unchecked", Why.GONE_EARLIER)


class Verdict(NamedTuple):
    run: Run
    lock: LockStatus
    settled: float | None = None
    calm: bool = False  # its lock could not be read, but nothing suggests that the run failed
    state_dir: str | None = None  # where its record is; or ``LEASES``

    @property
    def risk(self) -> Risk:
        return risk_of(self.run)

    @property
    def state(self) -> State:
        return self.risk.state

    @property
    def restore(self) -> str | None:
        """The command ignores the run's own lock, which goes on keeping everybody else out."""
        run, options = (
            self.run,
            ["-lock=false"] * (self.run.still_locks and not self.run.bars_writes),
        )
        return by_hand(run, "state", "push", *options, run.unsaved) if run.unsaved else None

    @property
    def needs_attention(self) -> bool:
        return self.lock.remains or self.risk.in_doubt or self.state == "uncertain"

    @property
    def is_news(self) -> bool:
        return self.lock.word == "released" or self.needs_attention

    @property
    def reason(self) -> str:
        """As a report on this run alone has it."""
        if self.run.forced:
            return "forced"
        if self.crashed or self.run.ended is None:
            return "crashed"
        return "stopped" if self.run.interrupts else "exited"

    @property
    def label(self) -> dict[str, object]:
        """With the lock that was found, if it is not the run's."""
        fields, holder = self.run.label, self.lock.holder
        if holder and holder.id != self.run.lock_id:
            fields |= {"lock_id": holder.id, "holder": holder.who or None}
        return fields

    @property
    def crashed(self) -> bool:
        run = self.run
        left_its_lock = run.status is None and not run.interrupts and self.lock.was_the_runs
        return (run.died or left_its_lock) and not run.forced


class VerdictReached(NamedTuple):
    """News for the supervisor. If the verdict is not ``settled``, it is the one so far."""

    key: str
    verdict: Verdict | None  # None if it was no run after all, but a version manager
    speak: bool = False
    ended_at: float | None = None  # by the monotonic clock, if the run is one that we watch


class ProblemFound(NamedTuple):
    """News for the report. ``blocks`` are the runs because of which an apply was refused."""

    text: str
    blocks: tuple[Verdict, ...] = ()


def taught_by(
    lock: LockStatus, run: Run, watched: bool, disturbed: bool, always_releases: bool
) -> Run:
    """The run, with what its lock shows of who unlocked.

    ``watched``: it ended just now, so nobody can have unlocked for it by hand.
    ``disturbed``: its journal tells of an interrupt.
    ``always_releases``: its own tfinit had ``--unlock own``.
    """
    if lock.was_the_runs:
        return run._replace(unlocked=False)
    is_gone = lock.word in ("free", "foreign") or lock.why is Why.PASSED_ON
    if not (is_gone and run.backend and lock_outlasts(run)):
        return run
    if watched:
        return run._replace(unlocked=True)
    if run.backend.lapses or run.unlock_sent:
        return run
    may_have_unlocked = run.interrupts or disturbed or run.unsaved
    if run.unlocked is False or (run.died and not may_have_unlocked):
        return run._replace(overruled=True)  # the engine cannot have unlocked, so a person did
    if run.ended is not None or may_have_unlocked:
        return run._replace(unlocked=True)
    # A record with no end may just be behind, as on a volume that hung.
    if always_releases:
        return run._replace(unlock_sent=True)
    known = run.untracked
    has_not_saved = bool(known.compared and known.created) if known else bool(run.why_no_journal)
    return run._replace(overruled=True) if has_not_saved else run


def why_unchecked(run: Run, troubled: bool) -> Why | None:
    """None if the run may have left a lock. ``troubled``: it was stopped, or died."""
    if run.died and invocation.may_lock_briefly(run.operation):
        return None
    if not run.locking:
        return Why.TAKES_NO_LOCK
    if run.never_began:
        return Why.NEVER_BEGAN
    shown = run.succeeded and run.operation in invocation.FAILS_IF_UNLOCK_DOES
    return Why.SUCCEEDED if shown and not troubled and not run.probe_id else None


def is_in_the_way(run: Run, lock: LockStatus) -> bool:
    """Whether the run has most likely failed on that lock."""
    if lock.word != "foreign" or not lock.holder or run.seen_holding:
        return False
    was_there_first = (lock.holder.created or run.started) < run.started
    return was_there_first if run.status is None else not run.succeeded


def why_kept(run: Run, policy: Policy) -> Why | None:
    """Why a lock that is the run's has to stay."""
    if run.unsaved and run.backend and not run.backend.names_holder:
        return Why.KEPT_BY_ENGINE
    if policy == "never":
        return Why.KEPT_BY_CHOICE
    if policy == "safe" and risk_of(run._replace(unlocked=False)).blocks_retry:
        return Why.KEPT_FROM_RETRY
    return None


def by_hand(run: Run, *arguments: str) -> str:
    """A shell command for any checkout that is initialised for the run's state."""
    return f"{run.engine} {shlex.join(arguments)}"


def from_anywhere(run: Run, command: str | None) -> str | None:
    """Such a command for programs: it runs in the run's own directory while that exists."""
    if not (command and run.directory and command.startswith(f"{run.engine} ")):
        return command
    data = shlex.quote(os.path.join(run.directory, run.data_dir or ".terraform"))
    words = [f"TF_DATA_DIR={shlex.quote(run.data_dir)} " if run.data_dir else ""]
    words += [run.engine.removesuffix(run.program), shlex.quote(run.executable)]
    there = f"cd {shlex.quote(run.directory)} && {''.join(words)}{command.removeprefix(run.engine)}"
    return f"if [ -d {data} ]; then {there}; else {command}; fi"

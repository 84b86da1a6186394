"""Settling a dead run's lock: probe, judge, unlock, verify."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from tfinit.locks import backends
from tfinit.locks.client import Access, Client, in_place
from tfinit.locks.clients import client_for
from tfinit.locks.engine import learn_version
from tfinit.locks.holder import Holder
from tfinit.locks.ownership import Judgement, judge
from tfinit.process import system
from tfinit.process.tasks import Task
from tfinit.runs.run import Run, State
from tfinit.settings import Policy

Lock = Literal["free", "released", "kept", "foreign", "unknown", "unchecked"]

PAUSE = 0.25
RIVAL_PATIENCE = 3.0  # an engine that lost the race for the lock is about to give up


class Outcome(NamedTuple):
    lock: Lock
    why: str
    lock_id: str | None = None  # only of a lock that is or was ours
    holder: Holder | None = None
    manual: str | None = None

    @property
    def remains(self) -> bool:
        return self.lock in ("kept", "unknown")


class Case(NamedTuple):
    run: Run
    access: Access | None
    state: State
    policy: Policy
    all_dead: bool
    others: Callable[[], Sequence[Run]]
    deadline: Callable[[], float]
    save: Callable[[], None]  # brings the run's record up to date
    retry: bool = True
    may_take_lock: bool = True  # a probe that does can collide with the next command
    dry_run: bool = False
    second: bool = False  # another tfinit has settled it, and may have released it


def unsettled(run: Run, why: str, access: Access | None = None) -> Outcome:
    """A lock that we could not look at. The engine's own lock error shows the missing ID."""
    lock_id = run.lock_id or "LOCK_ID"
    client = client_for(run, access, time.monotonic)
    manual = client.manual(lock_id) if client else in_place(run, "force-unlock", lock_id)
    return Outcome("unknown", why, manual=manual)


def settle(case: Case) -> Task[Outcome]:
    run = case.run
    if run.backend is None:
        return unsettled(run, "the run's directory or environment could not be read")
    if run.backend.type not in backends.TRAITS:
        return unsettled(run, f"tfinit does not know the {run.backend.type} backend")
    if backends.keeps_locks(run.backend):
        outcome = yield from _settle_alone(case)
    else:
        outcome = Outcome("free", f"this {run.backend.type} backend keeps no lock after a run")
    if run.backend_guessed and not outcome.remains:
        return unsettled(run, "the saved plan is unreadable, so its backend is not known")
    return outcome


def _settle_alone(case: Case) -> Task[Outcome]:
    """Nested tfinits see the same run, and only the first to get here may release."""
    client = client_for(case.run, case.access, case.deadline)
    if client is None:
        return unsettled(case.run, "the backend's full address is not in the record")
    if client.takes_lock and not case.may_take_lock:
        return Outcome("unchecked", "a probe would take the lock for a moment")
    waits = 0
    while not (give_up := system.claim(f"settle-{case.run.id}")):
        waits += 1
        if not (yield from _pause(case, 0.02)):
            return unsettled(case.run, "another tfinit is settling it", case.access)
    try:
        # `prestop --wait-only` holds the claim too, but only for an instant.
        return (yield from _settle(case._replace(second=waits > 1), client))
    finally:
        give_up()


def _settle(case: Case, client: Client) -> Task[Outcome]:
    run = case.run
    rivals_until = time.monotonic() + RIVAL_PATIENCE
    outcome: Outcome | None = None  # by the last good reading, unless we have unlocked since
    sent: Holder | None = None
    while True:
        holder, problem, _ = yield from client.read()
        verifying = sent is not None and outcome is None
        if problem and sent:
            why = f"the unlock could not be checked: {problem}"
            outcome = outcome or Outcome("unknown", why, sent.id, sent, client.manual(sent.id))
        elif problem:
            outcome = outcome or unsettled(run, f"it could not be read: {problem}", case.access)
        elif sent and (holder is None or holder.id != sent.id):
            return Outcome("released", "the run had left it", sent.id)
        elif holder is None:
            return Outcome("free", "the backend holds no lock")
        elif sent and not backends.TRAITS[client.access.type].names_holder:
            # Its ID is the same for every holder, so a second unlock could hit the next one.
            why = "it is held after the unlock, perhaps by a new run"
            return Outcome("unknown", why, holder=holder, manual=client.manual(holder.id))
        else:
            owner, why, may_change = yield from _judge(case, client, holder)
            manual = None if owner == "foreign" else client.manual(holder.id)
            if owner != "ours":
                outcome = Outcome(owner, why, holder=holder, manual=manual)
                if not may_change or time.monotonic() > rivals_until:
                    return outcome
            elif refusal := _refusal(case, why):
                return Outcome("kept", refusal, holder.id, holder, manual)
            elif verifying:  # pause and read afresh: nothing may come between reading and unlock
                outcome = Outcome("kept", "the unlock did not work", holder.id, holder, manual)
            else:
                yield from client.release(holder.id)
                sent, outcome = holder, None
                continue
        if not case.retry or not (yield from _pause(case, PAUSE)):
            return outcome


def _judge(case: Case, client: Client, holder: Holder) -> Task[Judgement]:
    run = case.run
    if run.seen_holding and not run.version:
        yield from learn_version(run, client.access, case.deadline)
    judgement = judge(run, holder, case.all_dead, case.others(), time.time())
    if judgement.owner != "ours" or run.lock_id:
        return judgement
    # Once our lock is gone, a twin that was queueing behind it fits the same evidence.
    if case.second:
        return Judgement("unknown", "another tfinit has already dealt with the run's lock")
    if not case.dry_run:
        run.lock_id = holder.id
        case.save()
    return judgement


def _refusal(case: Case, evidence: str) -> str | None:
    """Why a lock that is ours stays."""
    backend = case.run.backend
    if case.state == "errored" and backend and not backends.TRAITS[backend.type].names_holder:
        return "the engine keeps it on purpose after a failed upload"
    if case.policy == "never":
        return "it is the run's, but --unlock is never"
    if case.policy == "safe" and case.state != "saved":
        return f"it is the run's, but --unlock is safe and the state is {case.state}"
    return f"it would be released: {evidence}" if case.dry_run else None


def _pause(case: Case, seconds: float) -> Task[bool]:
    """False, at once, if no time would be left after it."""
    if time.monotonic() + seconds >= case.deadline():
        return False
    yield seconds
    return True

"""Settling a dead run's lock: probe, judge, unlock, verify."""

import time
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from tfinit.core import backends
from tfinit.core.holder import Holder, Reading
from tfinit.core.ownership import Judgement, Scene, judge, may_be_a_probes
from tfinit.core.run import Run
from tfinit.core.settings import Policy
from tfinit.locks.client import Access, Client, in_place, probe_id_for
from tfinit.locks.clients import client_for
from tfinit.locks.engine import learn_version
from tfinit.system import system, tree
from tfinit.system.portable import Process
from tfinit.system.tasks import Task
from tfinit.terraform.access import refreshed, why_none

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
    policy: Policy
    scene: Callable[[], Scene]
    deadline: Callable[[], float]
    # Brings the run's record up to date. False if one is left that could mislead a recovery.
    save: Callable[[], bool]
    retry: bool = True  # after a first read that failed
    dry_run: bool = False
    children: Collection[Process] = ()  # to be ended before its lock is released
    refusal: str = ""  # why we may only look


def unsettled(run: Run, why: str, access: Access | None = None) -> Outcome:
    """A lock that we could not look at. The engine's own lock error shows the missing ID."""
    lock_id = run.lock_id or "LOCK_ID"
    if run.backend and not access:  # enough for the words of the command
        access = Access(run.executable, {}, run.backend.type, run.backend.settings)
    client = client_for(run, access, time.monotonic)
    manual = client.manual(lock_id) if client else in_place(run, "force-unlock", lock_id)
    return Outcome("unknown", why, manual=manual)


def on_record(run: Run, read: Task[Reading], save: Callable[[], object]) -> Task[Reading]:
    """A read that takes a free lock, noted in the record for as long as it may hold it."""
    strayed = bool(run.probe_id)
    run.probe_id = run.probe_id or probe_id_for(run)
    save()
    reading = yield from read
    holder, problem, stray = reading
    if not stray and not (strayed and (problem or (holder and may_be_a_probes(run, holder)))):
        run.probe_id = None
        save()
    return reading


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
    """``prestop --pid`` can be pointed at an engine that has a tfinit of its own."""
    case = case._replace(access=case.access and refreshed(case.run, case.access))
    client = client_for(case.run, case.access, case.deadline)
    if client is None:
        return unsettled(case.run, why_none(case.run))
    if client.takes_lock and case.dry_run:
        holder = None if client.peek_takes_lock else (yield from client.peek(lambda: True)).holder
        if not holder:
            return Outcome("unchecked", "a probe would take the lock for a moment")
    waits = 0
    while not (give_up := system.claim(f"settle-{case.run.key}")):
        waits += 1
        if waits == 2:  # `prestop --wait-only` holds the claim too, but only for an instant
            case.run.contested = True
            case.save()
        if not (yield from _pause(case, 0.02)):
            return unsettled(case.run, "another tfinit is settling it", case.access)
    try:
        return (yield from _settle(case, client))
    finally:
        give_up()


def _settle(case: Case, client: Client) -> Task[Outcome]:
    run = case.run
    rivals_until = time.monotonic() + RIVAL_PATIENCE
    outcome: Outcome | None = None  # by the last good reading, unless we have unlocked since
    sent: Holder | None = None
    while True:
        read = client.read()
        if client.takes_lock:
            read = client.peek(lambda: True) if case.dry_run else on_record(run, read, case.save)
        holder, problem, stray = yield from read
        verifying = sent is not None and outcome is None
        if stray or (problem and run.probe_id and not sent):
            why = "tfinit took the lock to read it, and may not have given it back"
            outcome = Outcome("unknown", why, manual=client.manual(_probes_lock(client)))
        elif problem and sent:
            why = f"the unlock could not be checked: {problem}"
            outcome = outcome or Outcome("unknown", why, sent.id, sent, client.manual(sent.id))
        elif problem:
            if not outcome and not case.retry:
                return unsettled(run, f"it could not be read: {problem}", case.access)
            why, lock_id = f"it could not be read: {problem}", run.lock_id or "LOCK_ID"
            outcome = outcome or Outcome("unknown", why, manual=client.manual(lock_id))
        elif sent and (holder is None or holder.id != sent.id):
            return Outcome("released", "the run ended without unlocking", sent.id)
        elif sent and holder and not backends.TRAITS[client.access.type].names_holder:
            # Its ID is the same for every holder, so a second unlock could hit the next one.
            why = "it is held after the unlock, perhaps by a new run"
            return Outcome("unknown", why, holder=holder, manual=client.manual(holder.id))
        elif not (judgement := (yield from _judge(case, client, holder))):
            return Outcome("free", "the backend holds no lock")
        elif holder is None or (client.access.doubt and judgement.owner != "ours"):
            return unsettled(run, judgement.why, case.access)
        else:
            owner, why, may_change = judgement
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
        if not (yield from _pause(case, PAUSE)):
            return outcome


def _probes_lock(client: Client) -> str:
    """Only on http is a probe's lock taken under an ID that we chose."""
    return (client.access.type == "http" and client.run.probe_id) or "LOCK_ID"


def _judge(case: Case, client: Client, holder: Holder | None) -> Task[Judgement | None]:
    run = case.run
    if holder and run.seen_holding and not run.version and not run.lock_id:
        yield from learn_version(run, client.access, case.deadline)
    judgement = judge(run, holder, case.scene()._replace(doubt=client.access.doubt))
    if not holder or not judgement or judgement.owner != "ours" or case.dry_run:
        return judgement
    if any(system.presence(child) != "gone" for child in case.children):
        dead = yield from tree.end_all(case.children)
        return Judgement("unknown", "the run's children were not yet shown to be dead", dead)
    # Once our lock is gone, a twin that was queueing behind it fits the same evidence.
    known, sent = bool(run.lock_id), run.unlock_sent
    run.lock_id, run.unlock_sent = holder.id, sent or not _refusal(case, "")
    if (not known or run.unlock_sent != sent) and not case.save() and not known:
        run.lock_id, run.unlock_sent = None, False
        return Judgement("unknown", "its ID could not be put on the run's record")
    return judgement


def _refusal(case: Case, evidence: str) -> str | None:
    """Why a lock that is ours stays."""
    run, state = case.run, case.run.state(unlocked=False)
    if run.unsaved and run.backend and not backends.TRAITS[run.backend.type].names_holder:
        return "the engine keeps it on purpose after a failed upload"
    if case.policy == "never":
        return "it is the run's, but --unlock is never"
    if case.policy == "safe" and state != "saved":
        return f"it is the run's, but --unlock is safe and the state is {state}"
    if case.refusal:
        return f"it is the run's, but {case.refusal}"
    return f"it would be released: {evidence}" if case.dry_run else None


def _pause(case: Case, seconds: float) -> Task[bool]:
    """False, at once, if no time would be left after it."""
    if time.monotonic() + seconds >= case.deadline():
        return False
    yield seconds
    return True

"""Settling a dead run's lock: probe, judge, unlock, verify."""

import time
from contextlib import suppress

from tfinit.backends import base as backends
from tfinit.backends.access import why_none
from tfinit.backends.base import Access
from tfinit.backends.client import ATTEMPT, Client, may_pass
from tfinit.backends.engine_probe import version_of
from tfinit.core.holder import Holder
from tfinit.core.ownership import Ownership, heir_of, judge, may_share_state
from tfinit.core.run import Run
from tfinit.core.stop import Phase, Stop
from tfinit.core.verdict import PASSED_ON, WOULD_RELEASE, LockStatus, Verdict, by_hand, why_kept
from tfinit.locks.case import Case, client_for
from tfinit.system import host, log, tasks, tree

PAUSE, SLOW = 0.25, 4.0
QUIET, QUIET_AFTER_PROMPT = 47.0, 1.4  # not round, because a script's sleeps are
RIVAL_PATIENCE = 3.0  # an engine that lost the race for the lock is about to give up
GUESSED = "the saved plan is unreadable, so its backend is not known"


def unsettled(run: Run, why: str, access: Access | None = None) -> LockStatus:
    """A lock that we could not look at. The engine's own lock error shows the missing ID."""
    lock_id = run.lock_id or "LOCK_ID"
    if run.backend and not access:  # enough for the words of the command
        access = Access(run.executable, {}, run.backend.type, run.backend.settings)
    client = client_for(run, access)
    manual = client.manual(lock_id) if client else by_hand(run, "force-unlock", lock_id)
    return LockStatus("unknown", why, manual=manual)


def pending(run: Run, why: str, access: Access | None = None) -> Verdict:
    """What can be said before any probe."""
    takes_none = LockStatus("unchecked", "the run takes no lock")
    return Verdict(run, unsettled(run, why, access) if run.locking else takes_none)


async def wait_for_quiet(case: Case, stop: Stop) -> str | None:
    """A probe that takes the lock could fail a script's next step. Returns why none is due."""
    run, client, first_seen = case.run, None, dict[str, float]()
    with suppress(Exception), tasks.patience(ATTEMPT):  # settling meets the same, and says so
        client = await case.client()
        if client and client.takes_lock and run.lock_id and not client.peek_takes_lock:
            holder = (await client.peek()).holder
            client = None if holder and holder.id == run.lock_id else client
    quiet = QUIET_AFTER_PROMPT if run.id_proof == "prompt" else QUIET
    quiet_since = now = time.monotonic()
    while client and client.takes_lock and stop.phase is Phase.RUN and now < quiet_since + quiet:
        others = [one for one in (await case.circumstances()).others if may_share_state(run, one)]
        if heir_of(run, others):
            return PASSED_ON
        if others and not run.seen_holding:
            return "a probe could have got in the way of the next run"
        # One that has gone unsighted for this long waits for the lock, or has it.
        queues = any(now > first_seen.setdefault(one.key, now) + RIVAL_PATIENCE for one in others)
        if queues or not await tasks.pause(0.02):
            break
        quiet_since, now = now if others else quiet_since, time.monotonic()
    return None


async def settle(case: Case) -> LockStatus:
    backend = case.run.backend
    if backend is None:
        return unsettled(case.run, "the run's directory or environment could not be read")
    if backend.type not in backends.TRAITS:
        return unsettled(case.run, f"tfinit does not know the {backend.type} backend")
    status = LockStatus("free", f"this {backend.type} backend keeps no lock after a run")
    try:
        if backends.keeps_locks(backend):
            status = await _settle_alone(case)
    except TimeoutError:
        status = unsettled(case.run, "there was no time left to check it", case.access)
    except Exception as fault:
        log.fault("settle a lock", fault)
        status = unsettled(case.run, "tfinit failed while it was checking")
    run = case.run
    if not run.backend_guessed or status.remains:
        return status
    may_be_left = (run.died or run.ended is None) and not run.overruled
    return unsettled(run, GUESSED) if may_be_left else LockStatus("unchecked", GUESSED)


async def _settle_alone(case: Case) -> LockStatus:
    """``prestop --pid`` can be pointed at an engine that has a tfinit of its own."""
    if (client := await case.client()) is None:
        return unsettled(case.run, why_none(case.run))
    if client.takes_lock and not case.may_take_lock:
        return unsettled(case.run, "a probe could have got in the command's way", case.access)
    only_peek = client.takes_lock and case.dry_run
    if only_peek and (client.peek_takes_lock or not (await client.peek()).holder):
        return LockStatus("unchecked", "a probe would take the lock for a moment")
    waits = 0
    while not (give_up := host.claim(f"settle-{case.run.key}")):
        waits += 1
        if waits == 2:  # `prestop --wait-only` holds the claim too, but only for an instant
            case.learn(contested=True)
            await case.save()
        if not await tasks.pause(0.02):
            return unsettled(case.run, "another tfinit is settling it", case.access)
    reminder = tasks.start(_say_if_slow(case), "service")
    try:
        return await _settle(case, client)
    finally:
        reminder.cancel()
        give_up()


async def _say_if_slow(case: Case) -> None:
    if case.retry and await tasks.pause(SLOW):
        log.info("waiting", "still checking the lock; the backend may be down", **case.run.label)


async def _settle(case: Case, client: Client) -> LockStatus:
    rivals_until = time.monotonic() + RIVAL_PATIENCE
    hopes_until = time.monotonic() + case.hope
    status: LockStatus | None = None  # by the last good read, unless we have unlocked since
    sent: Holder | None = None
    while True:
        if client.takes_lock:
            read = client.peek() if case.dry_run else case.on_record(client.read())
        else:
            read = client.read()
        holder, problem, stray = await read
        run, verifying = case.run, sent is not None and status is None
        if stray or (problem and run.probe_id and not sent):
            why = "tfinit took the lock to read it, and may not have given it back"
            # Only on http is a probe's lock taken under an ID that we chose.
            lock_id = (client.access.type == "http" and run.probe_id) or "LOCK_ID"
            status = LockStatus("unknown", why, manual=client.manual(lock_id))
        elif problem and sent:
            why = f"the unlock could not be checked: {problem}"
            status = status or LockStatus("unknown", why, sent.id, sent, client.manual(sent.id))
        elif problem:
            if not status and not case.retry:
                return unsettled(run, f"it could not be read: {problem}", case.access)
            why, lock_id = f"it could not be read: {problem}", run.lock_id or "LOCK_ID"
            status = status or LockStatus("unknown", why, manual=client.manual(lock_id))
        elif sent and (holder is None or holder.id != sent.id):
            return LockStatus("released", "the run ended without unlocking", sent.id)
        elif sent and holder and not backends.TRAITS[client.access.type].names_holder:
            # Its ID is the same for every holder, so a second unlock could hit the next one.
            why = "it is held after the unlock, perhaps by a new run"
            return LockStatus("unknown", why, holder=holder, manual=client.manual(holder.id))
        elif not (ownership := await _judge(case, client, holder)):
            return LockStatus("free", "the backend holds no lock")
        elif holder is None or (client.access.doubt and ownership.owner != "ours"):
            return unsettled(run, ownership.why, case.access)
        else:
            owner, why, may_change = ownership
            manual = None if owner == "foreign" else client.manual(holder.id)
            if owner != "ours":
                status = LockStatus(owner, why, holder=holder, manual=manual)
                if not may_change or time.monotonic() > rivals_until:
                    return status
            elif refusal := _refusal(case, why):
                return LockStatus("kept", refusal, holder.id, holder, manual)
            elif verifying:  # pause and read afresh: nothing may come between reading and unlock
                status = LockStatus("kept", "the unlock did not work", holder.id, holder, manual)
            else:
                await client.release(holder.id)
                hopes_until = hopes_until if sent else time.monotonic() + case.hope
                sent, status = holder, None
                continue
        is_hopeless = time.monotonic() > hopes_until and not (problem and may_pass(problem))
        if is_hopeless or not await tasks.pause(PAUSE):
            return status


async def _judge(case: Case, client: Client, holder: Holder | None) -> Ownership | None:
    if holder and case.run.seen_holding and not case.run.version and not case.run.lock_id:
        case.learn(version=await version_of(client.access))
    around = (await case.circumstances())._replace(doubt=client.access.doubt)
    run = case.run
    ownership = judge(run, holder, around)
    if not holder or not ownership or ownership.owner != "ours" or case.dry_run:
        return ownership
    if any(host.presence(child) != "gone" for child in case.children):
        dead = await tree.end_all(case.children)
        return Ownership("unknown", "the run's children were not yet shown to be dead", dead)
    # Once our lock is gone, a twin that was queueing behind it fits the same evidence.
    case.learn(lock_id=holder.id, unlock_sent=run.unlock_sent or not _refusal(case, ""))
    put_on_record = case.save if run.lock_id else case.pin
    if case.run != run and not await put_on_record() and not run.lock_id:
        case.learn(lock_id=None, unlock_sent=False)
        return Ownership("unknown", "its ID could not be put on the run's record")
    return ownership


def _refusal(case: Case, evidence: str) -> str | None:
    if why := why_kept(case.run, case.policy):
        return why
    if case.refusal:
        return f"it is the run's, but {case.refusal}"
    return f"{WOULD_RELEASE}: {evidence}" if case.dry_run else None

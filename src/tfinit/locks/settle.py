"""Settling a dead run's lock: probe, judge, unlock, verify."""

import time
from collections.abc import Callable
from contextlib import suppress

from tfinit.backends import calling, identity, unknown
from tfinit.backends.client import Client, may_pass
from tfinit.core import invocation, limits
from tfinit.core.holder import Holder
from tfinit.core.ownership import (
    Ownership,
    has_id_of,
    has_sure_id,
    heir_of,
    judge,
    lock_as_left,
    may_share_state,
)
from tfinit.core.reasons import Reason, Why, because
from tfinit.core.risk import ended_abruptly
from tfinit.core.stop import Phase, Stop
from tfinit.core.verdict import LockStatus, ProblemFound, why_kept
from tfinit.journal.reading import StateReading
from tfinit.locks import brief
from tfinit.locks.case import Case
from tfinit.outputs.wording import words
from tfinit.system import host, log, tasks, tree
from tfinit.system.jobs import Job


async def wait_for_quiet(case: Case, stop: Stop) -> Why | None:
    """A probe that takes the lock could fail a script's next step. Returns why none is due."""
    run, client, first_seen = case.run, None, dict[str, float]()
    with suppress(Exception), tasks.within(limits.REQUEST):  # settling reports the same fault
        client = await case.client()
        if client and client.takes_lock and run.lock_id and not client.peek_takes_lock:
            client = None if has_id_of(run, (await client.peek()).holder) else client
    quiet = limits.QUIET_AFTER_PROMPT if run.id_proof == "prompt" else limits.QUIET_SCRIPT
    quiet_since = now = time.monotonic()
    while client and client.takes_lock and stop.phase is Phase.RUN and now < quiet_since + quiet:
        others = [one for one in (await case.circumstances()).others if may_share_state(run, one)]
        if heir_of(run, others):
            return Why.PASSED_ON
        if others and not run.seen_holding:
            return Why.NEXT_RUN_IN_THE_WAY
        # One that has gone unsighted for this long waits for the lock, or has it.
        queues = any(now > first_seen.setdefault(one.key, now) + limits.LOCKING for one in others)
        if queues or not await tasks.pause(limits.POLL):
            break
        quiet_since, now = now if others else quiet_since, time.monotonic()
    return None


async def settle(case: Case) -> LockStatus:
    if invocation.may_lock_briefly(case.run.operation):
        with log.contained("look for the locks of a killed command"), suppress(TimeoutError):
            return await brief.left_by(case)
        return unknown(case.run, Why.MAY_LOCK_BRIEFLY)
    if (backend := case.run.backend) is None:
        return unknown(case.run, Why.UNREADABLE_RUN)
    if not backend.is_known:
        return unknown(case.run, because(Why.UNKNOWN_BACKEND, backend.type))
    status = LockStatus("free", because(Why.NO_LASTING_LOCK, backend.type))
    try:
        if backend.keeps_locks:
            status = await _settle_alone(case)
    except TimeoutError:
        status = unknown(case.run, Why.OUT_OF_TIME, case.access)
    except Exception as fault:
        log.fault("settle a lock", fault)
        status = unknown(case.run, Why.FAULT)
    if not (run := case.run).backend_guessed or status.remains:
        return status
    if (run.died or run.ended is None) and not run.overruled:
        return unknown(run, Why.UNREADABLE_PLAN)
    return LockStatus("unchecked", Why.UNREADABLE_PLAN)


async def _settle_alone(case: Case) -> LockStatus:
    """``prestop --pid`` can be pointed at an engine that has a tfinit of its own."""
    if (client := await case.client()) is None:
        return unknown(case.run, identity.why_no_way(case.run))
    if client.takes_lock and not case.may_take_lock:
        return unknown(case.run, Why.COMMAND_IN_THE_WAY, case.access)
    only_peek = client.takes_lock and case.dry_run
    if only_peek and (client.peek_takes_lock or not (await client.peek()).holder):
        return LockStatus("unchecked", Why.PROBE_WOULD_LOCK)
    waits = 0
    while not (give_up := host.claim(f"settle-{case.run.key}")):
        waits += 1
        if waits == 2:  # `prestop --wait-only` holds the claim too, but only for an instant
            case.observed.note(contested=True)
            await case.save()
        if not await tasks.pause(limits.POLL):
            return unknown(case.run, Why.SETTLED_ELSEWHERE, case.access)
    reminder = tasks.start(_say_if_slow(case), "service")
    try:
        status = await _settle(case, client)
    finally:
        reminder.cancel()
        give_up()
    await _tell_of_damage(case, client, status)
    return status


async def _tell_of_damage(case: Case, client: Client, lock: LockStatus) -> None:
    async def check(adjust: Callable[[Job], Job]) -> None:
        if damage := await client.damage(adjust):
            tasks.post(ProblemFound(words(damage)))
            log.error("retry_blocked", words(damage), **run.state_label)

    run = case.run
    may_have_been_saving = invocation.writes_state(run.operation) and ended_abruptly(run)
    is_at_rest = lock.word != "foreign" and (lock.word != "unknown" or lock.holder)
    if client.saves_in_steps and may_have_been_saving and is_at_rest:
        await StateReading(limits.MARGIN, limits.REQUEST).read(check)


async def _say_if_slow(case: Case) -> None:
    if case.retry and await tasks.pause(limits.PROGRESS - limits.PROBE):
        log.info("waiting", "still checking the lock; the backend may be down", **case.run.label)


async def _settle(case: Case, client: Client) -> LockStatus:
    rivals_until = time.monotonic() + limits.LOCKING  # one that lost the race gives up by then
    hopes_until = time.monotonic() + case.hope
    status: LockStatus | None = None  # by the last good read, unless we have unlocked since
    sent = await _release_unread(case, client) if tasks.time_left() < limits.RELEASE else None
    while True:
        read = client.peek() if client.takes_lock and case.dry_run else client.read()
        needs_record = client.takes_lock and not case.dry_run
        holder, problem, stray = await (case.on_record(read) if needs_record else read)
        run, verifying = case.run, sent is not None and status is None
        if stray or (problem and run.probe_id and not sent):
            status = LockStatus("unknown", Why.STRAY_PROBE, manual=client.manual(client.prober))
        elif problem and sent:
            why: Reason = because(Why.UNLOCK_UNCHECKED, problem)
            status = status or LockStatus("unknown", why, sent.id, sent, client.manual(sent))
        elif problem:
            unread = unknown(run, because(Why.UNREADABLE, problem), client)
            if not status and not case.retry:
                return unread
            status = status or unread
        elif sent and (holder is None or holder.id != sent.id):
            return LockStatus("released", Why.RELEASED, sent.id)
        elif sent and holder and run.backend and not run.backend.names_holder:
            # Its ID is the same for every holder, so a second unlock could hit the next one.
            return LockStatus("unknown", Why.HELD_AFTER_UNLOCK, None, holder, client.manual(holder))
        elif not (ownership := await _judge(case, client, holder)):
            return LockStatus("free", Why.NO_LOCK)
        elif holder is None or (client.access.doubt and ownership.owner != "ours"):
            return unknown(run, ownership.why, case.access)
        else:
            owner, why, may_change = ownership
            manual = None if owner == "foreign" else client.manual(holder)
            if owner != "ours":
                status = LockStatus(owner, why, holder=holder, manual=manual)
                if not may_change or time.monotonic() > rivals_until:
                    return status
            elif refusal := _refusal(case, why):
                return LockStatus("kept", refusal, holder.id, holder, manual)
            elif verifying:  # we read again after the pause, since an unlock has to follow a read
                status = LockStatus("kept", Why.UNLOCK_FAILED, holder.id, holder, manual)
            else:
                await client.release(holder)
                hopes_until = hopes_until if sent else time.monotonic() + case.hope
                sent, status = holder, None
                continue
        is_hopeless = time.monotonic() > hopes_until and not may_pass(problem)
        if is_hopeless or not await tasks.pause(limits.ANSWER):
            return status


async def _release_unread(case: Case, client: Client) -> Holder | None:
    """After our own kill there may be time for only one call, so that is the unlock."""
    run = case.run
    if not (run.forced and run.died and has_sure_id(run) and case.has_just_ended):
        return None
    holder = lock_as_left(run)
    is_possible = client.unlock_compares_id and not client.access.doubt
    ownership = await _judge(case, client, holder) if is_possible else None
    if not ownership or ownership.owner != "ours" or _refusal(case, ownership.why):
        return None
    return holder if await client.release_unread(holder) else None


async def _judge(case: Case, client: Client, holder: Holder | None) -> Ownership | None:
    note = case.observed.note
    if holder and case.run.seen_holding and not case.run.version and not case.run.lock_id:
        note(version=await calling.version_of(client.access))
    around = (await case.circumstances())._replace(doubt=client.access.doubt)
    ownership = judge(run := case.run, holder, around)
    if not holder or not ownership or ownership.owner != "ours" or case.dry_run:
        return ownership
    if any(host.presence(child) != "gone" for child in case.children):
        return Ownership("unknown", Why.CHILDREN_LIVE, await tree.end_all(case.children))
    # Once our lock is gone, a twin that was queueing behind it fits the same evidence.
    note(lock_id=holder.id)
    if not _refusal(case, ownership.why):
        case.before_unlock()
    put_on_record = case.save if run.lock_id else case.pin
    if case.run != run and not await put_on_record() and not run.lock_id:
        note(lock_id=None, unlock_sent=False)
        return Ownership("unknown", Why.ID_NOT_RECORDED)
    return ownership


def _refusal(case: Case, evidence: Reason) -> Reason | None:
    if why := why_kept(case.run, case.policy) or case.refusal:
        return why
    return because(Why.WOULD_RELEASE, evidence) if case.dry_run else None

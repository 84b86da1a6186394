"""Who holds a state's lock: for `tfinit status --lock`, and for a run that has failed on it."""

import os
from contextlib import suppress

from tfinit import backends
from tfinit.backends.access import Located
from tfinit.core import liveness, ownership
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.reasons import Why, because
from tfinit.core.run import Run
from tfinit.core.settings import Settings
from tfinit.core.verdict import why_kept
from tfinit.engines.finder import runs_in_sight
from tfinit.journal import entries
from tfinit.journal.compare import at_a_glance
from tfinit.locks.errand import keeps_children
from tfinit.outputs import messages, wording
from tfinit.outputs.held_lock import HeldLock
from tfinit.records.life import LifeWatch
from tfinit.records.places import open_store
from tfinit.system import host
from tfinit.system.threads import off_loop


class Unreadable(Exception):
    """Its text is for the user."""


async def probe(own: Located, settings: Settings) -> HeldLock | None:
    """Read the lock of our own state. None if it is free."""
    run = own.run._replace(pid=os.getpid(), started=host.booted())  # for a probe ID of its own
    if not (client := backends.client_for(run, own.access)):
        kind = run.backend and run.backend.type
        raise Unreadable(f"on this {kind} backend, no lock outlasts its run or is to be read")
    may_peek = client.takes_lock and not client.peek_takes_lock
    result = await client.peek() if may_peek else ProbeResult()
    holder, problem, stray = result if result.holder else await client.read()
    if stray:
        line = "tfinit took it to read it, and may not have given it back. If so, run"
        raise Unreadable(f"{line}: {client.manual(client.prober)}")
    if problem:
        raise Unreadable(wording.words(problem))
    return holder and await look_up(run, holder, client.manual(holder), settings)


async def look_up(run: Run, holder: Holder, manual: str, settings: Settings) -> HeldLock:
    """``run`` is one of ours on the same state."""
    held = HeldLock(holder, manual)
    for source in (_in_records, _in_sight):
        try:
            if found := await off_loop(source, run, held, settings):
                return found
        except OSError as error:
            held = held._replace(why=because(Why.RECORDS_UNREADABLE, error.strerror or error))
    return held


def _in_records(run: Run, held: HeldLock, settings: Settings) -> HeldLock | None:
    found, store = None, open_store(settings, run.state_address, "status")
    for name in store.names() if store else ():
        with suppress(FileNotFoundError, ValueError):
            if not store or not _may_hold(theirs := store.load(name).run, run, held.holder):
                continue
            record, signs = LifeWatch(store, name).look()
            condition, why = liveness.judge(record, signs, settings.assume_dead_after)[:2]
            if condition == "dead" and keeps_children(store, record, signs):
                condition, why = "unsure", Why.CHILD_OUTLIVED
            if ownership.has_sure_id(theirs):
                left = at_a_glance(record.run, entries.of_dead_run(store, name, record, signs))
                is_kept = why_kept(left, record.policy_with(settings.unlock)) is Why.KEPT_FROM_RETRY
                if condition == "dead" and is_kept:
                    repair = messages.recover_command(store.path, "--repair", theirs.id)
                    held = held._replace(manual=repair, is_kept=True)
                kinds = {"dead": Why.RUN_IS_DEAD, "unsure": Why.RUN_MAY_BE_DEAD}
                why = because(kinds.get(condition, Why.RUN_LIVES), theirs.id, why)
                return held._replace(status=condition, why=why, run_id=theirs.id)
            if condition == "live" or not found:  # a twin fits as well, so this proves nothing
                found = held._replace(why=because(Why.RUN_MAY_HOLD, theirs.id, condition))
    return found


def _in_sight(run: Run, held: HeldLock, settings: Settings) -> HeldLock | None:
    for other in runs_in_sight(settings.engines, {}):
        if other.seen_holding and _may_hold(other, run, held.holder):
            return held._replace(status="live", why=because(Why.ENGINE_AT_WORK, other.pid))
    return None


def _may_hold(other: Run, ours: Run, holder: Holder) -> bool:
    return other.state_address == ours.state_address and ownership.may_be_from(other, holder)

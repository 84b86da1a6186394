"""Who holds a state's lock: for `tfinit status --lock`, and for a run that has failed on it."""

from contextlib import suppress

from tfinit.core import liveness, ownership
from tfinit.core.holder import Holder
from tfinit.core.run import Run
from tfinit.core.settings import Settings
from tfinit.core.verdict import KEPT_FROM_RETRY, why_kept
from tfinit.engines.finder import runs_in_sight
from tfinit.journal.audit import at_a_glance
from tfinit.locks.dead_run import keeps_children
from tfinit.outputs import messages
from tfinit.outputs.holders import Holding
from tfinit.records.store import LifeWatch, journal_of, open_store
from tfinit.system.threads import off_loop

_WORDS = {"live": "is alive", "orphaned": "is alive", "dead": "is dead", "unsure": "may be dead"}


async def look_up(run: Run, holder: Holder, manual: str | None, settings: Settings) -> Holding:
    """``run`` is one of ours on the same state."""
    holding = Holding(holder, manual)
    for source in (_in_records, _in_sight):
        try:
            if found := await off_loop(source, run, holding, settings):
                return found
        except OSError as error:
            why = f"the run records could not be read ({error.strerror or error})"
            holding = holding._replace(why=why)
    return holding


def _in_records(run: Run, holding: Holding, settings: Settings) -> Holding | None:
    found = None
    store = open_store(settings, run.state_address, "status")
    for name in store.names() if store else ():
        with suppress(FileNotFoundError, ValueError):
            if not store or not _may_hold(theirs := store.load(name).run, run, holding.holder):
                continue
            record, signs = LifeWatch(store, name).look()
            life = liveness.judge(record, signs, settings.assume_dead_after)
            if life.condition == "dead" and keeps_children(store, record, signs):
                life = liveness.Liveness(
                    "unsure", "its engine is gone, but a child of it still runs"
                )
            why = f"run {theirs.id} {_WORDS[life.condition]}: {life.why}"
            if ownership.has_sure_id(theirs):
                left = at_a_glance(record.run, journal_of(store, name, record, signs))
                is_kept = why_kept(left, record.policy_with(settings.unlock)) == KEPT_FROM_RETRY
                if life.condition == "dead" and is_kept:
                    accept = messages.accept_command(store.path, [theirs])
                    holding = holding._replace(manual=accept, is_kept=True)
                return holding._replace(status=life.condition, why=why, run_id=theirs.id)
            if life.condition == "live" or not found:  # a twin fits as well, so it proves nothing
                why = f"run {theirs.id} ({life.condition}) may hold it, but so may any later run"
                found = holding._replace(why=why)
    return found


def _in_sight(run: Run, holding: Holding, settings: Settings) -> Holding | None:
    for other in runs_in_sight(settings.engines, {}):
        if other.seen_holding and _may_hold(other, run, holding.holder):
            why = f"an engine here (pid {other.pid}) is at work on this state"
            return holding._replace(status="live", why=why)
    return None


def _may_hold(other: Run, ours: Run, holder: Holder) -> bool:
    if other.state_address != ours.state_address:
        return False
    return other.lock_id == holder.id if other.lock_id else ownership.may_be_from(other, holder)

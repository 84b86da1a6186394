"""The runs on record that block a retry, and looking whether a warning's cause is still there."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tfinit.backends.access import Located
from tfinit.backends.identity import is_same_state, with_settings_of
from tfinit.core import limits, liveness, risk
from tfinit.core.reasons import Why
from tfinit.core.run import Observed, Record, Run
from tfinit.core.untracked import MOST_TEXT
from tfinit.core.verdict import GONE_EARLIER, LockStatus, Verdict
from tfinit.journal import entries
from tfinit.journal.compare import at_a_glance
from tfinit.locks.case import Case
from tfinit.locks.errand import Errand
from tfinit.outputs import messages
from tfinit.records.life import LifeWatch
from tfinit.records.store import Store
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop


def blocks_in(store: Store, own: Located) -> tuple[list[Verdict], bool]:
    """Those of this state, as they are on record; and whether another run on it is alive.

    Our own run is left out. Call it off the loop.
    """
    found, has_rival = [], False
    for name in store.names():
        with suppress(FileNotFoundError, ValueError):
            if (run := store.load(name).run).id == own.run.id or not is_same_state(run, own):
                continue
            record, signs = LifeWatch(store, name).look()
            if liveness.judge(record, signs).condition in ("live", "orphaned"):
                has_rival = True
            else:
                run = at_a_glance(record.run, entries.of_dead_run(store, name, record, signs))
                found.append(Verdict(run, LockStatus("unchecked", Why.RECORD_UNSETTLED)))
    # These come second, since a record that is settled meanwhile becomes one of them.
    warned = [record.run for record in store.warnings().values()]
    found += [Verdict(run, GONE_EARLIER) for run in warned if is_same_state(run, own)]
    blocks = {one.run.id: one for one in found if one.risk.blocks_retry}.values()
    told = [one._replace(run=_shortened(one.run, len(blocks))) for one in blocks]
    return [one._replace(settled=time.time(), state_dir=store.path) for one in told], has_rival


def _shortened(run: Run, among: int) -> Run:
    """All the runs for which an apply is refused go to the tfinits above in one message."""
    return run._replace(untracked=run.untracked and run.untracked.bounded(MOST_TEXT // among))


async def review(errand: Errand, name: str, warning: Record) -> Verdict | None:
    """Look again at a run that left no lock. None if a retry would do no harm any more."""
    store = errand.store
    as_it_is = Verdict(warning.run, GONE_EARLIER, time.time(), state_dir=store.path)
    if errand.accepts(warning.run):
        return None if await _drop(errand, name, warning._replace(accepted=True)) else as_it_is
    with tasks.within(limits.OUTAGE):
        run, access = await off_loop(errand.way_to, warning.run)
        journal = await off_loop(entries.of_settled_run, store, name, warning)
    case = Case(Observed(run), access, errand.dry_run)
    await case.audit(journal, store).after_release()
    stored = warning.run if case.run == run else with_settings_of(warning.run, case.run)
    record, blocks = warning._replace(run=stored), risk.needs_repair(stored)
    untracked = record.run.untracked
    if untracked and untracked.tainted and risk.needs_repair(warning.run) and not blocks:
        # Its own tfinit could not read the state, and the next apply destroys these.
        for line in messages.resource_lines(case.run):
            log.warning("resource_at_risk", line, **stored.state_label)
    if not blocks and not (untracked and (untracked.tainted or not untracked.compared)):
        if not await _drop(errand, name, record):
            return as_it_is
    elif record != warning:
        await _alone(errand, name, warning, lambda: store.save(name, record))
    return as_it_is._replace(run=case.run) if blocks else None


async def _alone(errand: Errand, name: str, warning: Record, change: Callable[[], None]) -> bool:
    """Change a warning, unless a repair is at work on it or has changed it since we read it."""

    def attempt() -> bool:
        with suppress(FileNotFoundError), ExitStack() as claim:
            if not (give_up := errand.store.claim(name)):
                return False
            claim.callback(give_up)
            if now := errand.store.reload(name):
                if now.run.repair != warning.run.repair:
                    return False
                change()
        return True

    with tasks.within(limits.OUTAGE):
        if errand.dry_run or await off_loop(attempt):
            return True
        # Any other tfinit that reviews it has the claim for only a moment.
        return await tasks.pause(limits.SLOW_ANSWER) and await off_loop(attempt)


async def _drop(errand: Errand, name: str, warning: Record) -> bool:
    def remove() -> None:
        errand.store.remove(name)
        errand.store.drop_rescued(warning)

    if not await _alone(errand, name, warning, remove):
        log.info("run_alive", "a repair is at work on this run", **warning.run.state_label)
        return False
    line = f"{'would drop' if errand.dry_run else 'dropped'} the warning about run {warning.run.id}"
    line += "" if warning.accepted else ": the state now has all that was at risk"
    level = "info" if errand.on_demand and not warning.run.repair else "debug"
    log.emit(level, "warning_dropped", line, **warning.run.label)
    return True

"""The runs on record that block a retry, and looking whether a warning's cause is still there."""

import time
from contextlib import suppress

from tfinit.backends.access import Located
from tfinit.backends.identity import CHOSEN_BY_US, is_same_state
from tfinit.core import limits, liveness, risk
from tfinit.core.reasons import Why
from tfinit.core.run import Observed, Record, Run
from tfinit.core.untracked import MOST_TEXT
from tfinit.core.verdict import GONE_EARLIER, LockStatus, Verdict
from tfinit.journal import entries
from tfinit.journal.compare import at_a_glance
from tfinit.locks.case import Case
from tfinit.locks.errand import Errand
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
    if errand.accepts(warning.run):
        await _drop(errand, name, warning._replace(accepted=True), "")
        return None
    with tasks.within(limits.OUTAGE):
        run, access = await off_loop(errand.way_to, warning.run)
        journal = await off_loop(entries.load, store, name)
    # A Lease's journal may lag behind what the run's own tfinit knew.
    had_no_gap = store.is_trusted and run.untracked and run.untracked.complete
    if journal and "closed" not in journal.marks and not had_no_gap:
        journal = journal.with_gap()
    case = Case(Observed(run), access, errand.dry_run)
    await case.audit(journal, store).after_release()
    theirs = {name: getattr(warning.run, name) for name in CHOSEN_BY_US}
    record = warning if case.run == run else warning._replace(run=case.run._replace(**theirs))
    # That a person has removed its lock ends its block, but says nothing of its state.
    blocks = risk.risk_of(record.run._replace(overruled=False)).blocks_retry
    untracked = record.run.untracked
    if not blocks and not (untracked and (untracked.tainted or not untracked.compared)):
        await _drop(errand, name, record, ": the state now has all that was at risk")
    elif record != warning and not errand.dry_run:
        with tasks.within(limits.OUTAGE):
            await off_loop(store.save, name, record)
    return Verdict(case.run, GONE_EARLIER, time.time(), state_dir=store.path) if blocks else None


async def _drop(errand: Errand, name: str, record: Record, why: str) -> None:
    if not errand.dry_run:
        await off_loop(errand.store.remove, name)
        await off_loop(errand.store.drop_rescued, record)
    line = f"{'would drop' if errand.dry_run else 'dropped'} the warning about run {record.run.id}"
    level = "info" if errand.on_demand else "debug"
    log.emit(level, "warning_dropped", line + why, **record.run.label)

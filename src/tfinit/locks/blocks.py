"""The runs on record that block a retry, and looking whether a warning's cause is still there."""

import time
from contextlib import suppress

from tfinit.backends import access
from tfinit.backends.base import Access
from tfinit.core import liveness
from tfinit.core.ownership import Circumstances
from tfinit.core.risk import risk_of
from tfinit.core.run import Record
from tfinit.core.verdict import GONE_EARLIER, LockStatus, Verdict
from tfinit.journal.audit import Stocktake, at_a_glance
from tfinit.locks.case import Case
from tfinit.locks.dead_run import Errand, way_to
from tfinit.records.store import LifeWatch, Store, drop_rescued, journal_of
from tfinit.system import log
from tfinit.system.threads import off_loop


def blocks_in(store: Store, own: access.Own, but: str = "") -> tuple[list[Verdict], bool]:
    """Those of this state, as they are on record; and whether another run on it is alive.

    ``but`` is the ID of a run of ours. Call it off the loop.
    """
    found, has_rival = [], False
    for name in store.names():
        with suppress(FileNotFoundError, ValueError):
            if (run := store.load(name).run).id == but or not access.is_same_state(run, own):
                continue
            record, signs = LifeWatch(store, name).look()
            if liveness.judge(record, signs).condition in ("live", "orphaned"):
                has_rival = True
            else:
                run = at_a_glance(record.run, journal_of(store, name, record, signs))
                found.append(Verdict(run, LockStatus("unchecked", "its record is not settled")))
    # These come second, since a record that is settled meanwhile becomes one of them.
    warned = [record.run for record in store.warnings().values()]
    found += [Verdict(run, GONE_EARLIER) for run in warned if access.is_same_state(run, own)]
    blocks = {one.run.id: one for one in found if one.risk.blocks_retry}.values()
    return [one._replace(settled=time.time(), state_dir=store.path) for one in blocks], has_rival


class WarnedRun(Case):
    """A run that left no lock, so that only its warning stands between it and a retry."""

    def __init__(self, errand: Errand, name: str, record: Record) -> None:
        super().__init__(record.run, None, "safe")
        self._errand, self._name, self._record = errand, name, record
        self.dry_run = errand.dry_run

    async def review(self) -> Verdict | None:
        """None if it no longer blocks a retry."""
        errand, store, record = self._errand, self._errand.store, self._record
        if errand.accepts(self.run):
            await self._drop(record._replace(accepted=True), "")
            return None
        way = store, self.run, errand.environ, errand.stop.settings.engines, errand.own
        self.run, self.access = await off_loop(way_to, *way)
        journal = await off_loop(store.journal, self._name)
        # A Lease's journal may lag behind what the run's own tfinit knew.
        had_no_gap = store.is_trusted and self.run.untracked and self.run.untracked.complete
        if journal and "closed" not in journal.marks and not had_no_gap:
            journal = journal.with_gap()
        await Stocktake(self, journal, store).after_release()
        record = record._replace(run=record.run._replace(**self._learned))
        risk = risk_of(record.run)
        if not risk.blocks_retry and not (record.run.untracked and record.run.untracked.tainted):
            await self._drop(record, ": the state now has all that was at risk")
            return None
        if record != self._record and not self.dry_run:
            await off_loop(store.save, self._name, record)
        verdict = Verdict(self.run, GONE_EARLIER, time.time(), state_dir=store.path)
        return verdict if risk.blocks_retry else None

    async def _drop(self, record: Record, why: str) -> None:
        if not self.dry_run:
            await off_loop(self._errand.store.remove, self._name)
            await off_loop(drop_rescued, self._errand.store, record)
        verb = "would drop" if self.dry_run else "dropped"
        line = f"{verb} the warning about run {self.run.id}{why}"
        level = "info" if self._errand.on_demand else "debug"
        log.emit(level, "warning_dropped", line, **self.run.label)

    def way_to_lock(self) -> Access | None:
        return super().way_to_lock() if self._errand.store.is_trusted else self.access

    async def save(self) -> bool:
        return True

    async def circumstances(self) -> Circumstances:
        return Circumstances(dead=True)

"""A run under repair: its record, which we have claimed, and the lock that may be kept for it."""

from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.identity import with_settings_of
from tfinit.core import limits
from tfinit.core.ownership import Circumstances
from tfinit.core.run import Observed, Record, Repair
from tfinit.core.settings import Policy
from tfinit.core.verdict import LockStatus
from tfinit.engines.finder import runs_in_sight
from tfinit.journal.entries import Journal
from tfinit.locks.case import Case
from tfinit.locks.errand import Errand
from tfinit.locks.settle import settle
from tfinit.outputs import wording
from tfinit.repair.engine import Stuck
from tfinit.system import tasks
from tfinit.system.threads import off_loop


class Patient(Case):
    """Its lock is reached as the repair's engine reaches it: by the checkout's own settings."""

    def __init__(
        self, errand: Errand, name: str, record: Record, journal: Journal | None, way: Access
    ) -> None:
        run = with_settings_of(errand.own.run, record.run) if errand.own else record.run
        super().__init__(Observed(run._replace(probe_id=None)), way, errand.dry_run)
        self.name, self.record, self.journal, self._errand = name, record, journal, errand

    @property
    def repair(self) -> Repair:
        return self.run.repair or Repair()

    async def note(self, **facts: Any) -> None:
        """Of its repair. Raises OSError if the record cannot be written."""
        self.observed.note(repair=self.repair._replace(**facts))
        await self.save()

    async def save(self) -> bool:
        record = self.record._replace(run=with_settings_of(self.record.run, self.run))
        if record != self.record and not self.dry_run:
            await off_loop(self._errand.store.save, self.name, record)
        self.record = record
        return True

    async def circumstances(self) -> Circumstances:
        globs, environ = self._errand.stop.settings.engines, self._errand.environ
        return Circumstances(True, "record", await off_loop(runs_in_sight, globs, environ))

    async def has_lock(self) -> bool:
        """Whether the run's lock is there at this moment. Raises Stuck if that cannot be shown."""
        lock = await self._settle("never")
        if lock.word not in ("kept", "free"):
            raise LockInTheWay(lock)
        return lock.word == "kept"

    async def give_up_lock(self) -> None:
        """Its record goes on refusing a retry."""
        await self.note()
        if (lock := await self._settle("own")).word not in ("released", "free"):
            raise LockInTheWay(lock)

    async def _settle(self, policy: Policy) -> LockStatus:
        self.policy = policy
        with tasks.within(limits.OUTAGE):
            return await settle(self)


class LockInTheWay(Stuck):
    def __init__(self, lock: LockStatus) -> None:
        why = wording.words(lock.why, lock.life)
        line = f"the state's lock is not shown to be a dead run's: {why}"
        super().__init__(
            f"{line}. If it is stale, release it with: {lock.manual}" if lock.manual else line
        )

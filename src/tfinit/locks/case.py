"""One run's lock, as the task that reads or settles it sees it."""

import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from tfinit import backends
from tfinit.backends.access import Access
from tfinit.backends.client import Client
from tfinit.backends.identity import checked
from tfinit.core import limits
from tfinit.core.holder import ProbeResult
from tfinit.core.ownership import Circumstances, may_be_a_probes, probe_id_for
from tfinit.core.process import Process
from tfinit.core.reasons import Reason
from tfinit.core.run import Observed, Run
from tfinit.core.settings import Policy
from tfinit.core.verdict import LockStatus, taught_by
from tfinit.engines.directory import failed_upload, is_read_only
from tfinit.journal.audit import Audit
from tfinit.journal.entries import Journal
from tfinit.records.store import Store
from tfinit.system import log
from tfinit.system.jobs import Job
from tfinit.system.threads import off_loop


class Case:
    """By itself it is the case of a run that is over and has no record to keep up."""

    has_just_ended = False  # we saw it end, so nobody can have unlocked or mended by hand

    def __init__(self, observed: Observed, access: Access | None, dry_run: bool = False) -> None:
        self.observed, self.access, self.dry_run = observed, access, dry_run
        self.policy: Policy = "safe"
        self.had_own = False  # the run's own tfinit had that policy, whatever ours is
        self.retry = True  # after a first read that failed
        self.hope = limits.REQUEST  # how long to go on after a failure that is unlikely to pass
        self.may_take_lock = True  # for a moment, where that is the only way to read it
        self.children: Collection[Process] = ()  # to be ended before its lock is released
        self.refusal: Reason | None = None  # why we may only look

    @property
    def run(self) -> Run:
        return self.observed.run

    async def save(self) -> bool:
        """Bring the run's record up to date, and say whether that worked."""
        return True

    async def pin(self) -> bool:
        """As ``save``, but a failure is harmless unless the record could mislead a recovery."""
        return await self.save()

    def before_unlock(self) -> None:
        self.observed.note(unlock_sent=True)

    async def circumstances(self) -> Circumstances:
        return Circumstances(dead=True)

    def way_to_lock(self) -> Access | None:
        """It is called off the loop just before a probe, since files can change under a run."""
        return self.access and checked(self.run, self.access)

    def has_own_checkout(self) -> bool:
        """Whether the directory is as the run left it, so that a missing file was never there."""
        return True

    async def client(self) -> Client | None:
        return backends.client_for(self.run, await off_loop(self.way_to_lock))

    def audit(self, journal: Journal | None, store: Store | None) -> Audit:
        async def read_state(adjust: Callable[[Job], Job]) -> str | None:
            access = await off_loop(self.way_to_lock)
            if not access or access.doubt or not (kind := backends.named(access.type)).is_known:
                return None
            return await kind.client(self.run, access).read_state(adjust)

        files = store.files if store else None
        return Audit(self.observed, journal, read_state, files, self.has_just_ended, self.dry_run)

    async def learn_from(self, lock: LockStatus, audit: Audit) -> None:
        run = taught_by(lock, self.run, self.has_just_ended, audit.was_disturbed, self.had_own)
        self.observed.note(
            unlocked=run.unlocked, overruled=run.overruled, unlock_sent=run.unlock_sent
        )
        audit.had_no_writer |= lock.word == "kept"
        await audit.after_release(backend_answers=lock.word != "unknown")

    async def rescue_state(self, store: Store | None, since: float) -> None:
        """Note a state that the run could not upload, and copy it before its directory goes."""
        run, note, files = self.run, self.observed.note, store and store.files
        if run.unsaved or run.unlocked or run.repair:  # it has been looked for
            return
        with log.contained("look for an errored.tfstate, or copy it"):
            found, copy = None, files and files.rescued_path(run)
            # A tfinit can be killed between making the copy and noting it.
            if copy and not self.has_just_ended and await off_loop(os.path.isfile, copy):
                return note(unsaved=copy)
            with suppress(OSError):
                if found := await off_loop(failed_upload, run, since):
                    note(unsaved=found)
                elif await off_loop(self.has_own_checkout):
                    note(read_only=await off_loop(is_read_only, run), unsearched=False)
            if found and files and not self.dry_run:
                note(unsaved=await off_loop(files.rescue, run, found))

    async def on_record(self, read: Awaitable[ProbeResult]) -> ProbeResult:
        """A read that takes a free lock, noted in the record for as long as it may hold it."""
        strayed = bool(self.run.probe_id)
        self.observed.note(probe_id=probe_id_for(self.run))
        await self.save()
        holder, problem, stray = result = await read
        still = strayed and (problem or (holder and may_be_a_probes(self.run, holder)))
        if not stray and not still:
            self.observed.note(probe_id=None)
            await self.save()
        return result

"""One run's lock, as the task that reads or settles it sees it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection
from contextlib import suppress
from typing import Any

from tfinit.backends.access import refreshed
from tfinit.backends.base import TRAITS, Access, keeps_locks
from tfinit.backends.client import Client, probe_id_for
from tfinit.backends.engine_probe import AzureClient, EngineClient
from tfinit.backends.workdir import failed_upload, is_read_only
from tfinit.core.holder import ProbeResult
from tfinit.core.ownership import Circumstances, may_be_a_probes
from tfinit.core.process import Process
from tfinit.core.run import Run
from tfinit.core.settings import Policy
from tfinit.core.verdict import LockStatus, taught_by
from tfinit.journal.compare import Journal
from tfinit.records.store import Store
from tfinit.system import log
from tfinit.system.threads import off_loop


class Case(ABC):
    has_just_ended = False  # under our eyes, so nobody can have unlocked or mended by hand

    def __init__(self, run: Run, access: Access | None, policy: Policy) -> None:
        self.run, self.access, self.policy = run, access, policy
        self.retry = True  # after a first read that failed
        self.hope = 10.0  # seconds to go on after a failure that waiting is unlikely to cure
        self.may_take_lock = True  # for a moment, where that is the only way to read it
        self.dry_run = False
        self.is_refused = False  # it is an apply that we have interrupted as unsafe
        self.children: Collection[Process] = ()  # to be ended before its lock is released
        self.refusal = ""  # why we may only look
        self._learned: dict[str, Any] = {}

    def learn(self, **facts: Any) -> None:
        """Of its lock. What is seen of the engine itself is the tracker's to say."""
        self._learned |= facts
        self.run = self.run._replace(**facts)

    def learn_from(self, lock: LockStatus, journal: Journal | None) -> None:
        disturbed = journal is not None and "disturbed" in journal.marks
        run = taught_by(lock, self.run, self.has_just_ended, disturbed)
        self.learn(unlocked=run.unlocked, overruled=run.overruled)

    @abstractmethod
    async def save(self) -> bool:
        """Bring the run's record up to date, and say whether that worked."""

    async def pin(self) -> bool:
        """As ``save``, but a failure is harmless unless the record could mislead a recovery."""
        return await self.save()

    @abstractmethod
    async def circumstances(self) -> Circumstances: ...

    def way_to_lock(self) -> Access | None:
        """Called off the loop, just before probing."""
        return self.access and refreshed(self.run, self.access)

    async def client(self) -> Client | None:
        return client_for(self.run, await off_loop(self.way_to_lock))

    def has_own_checkout(self) -> bool:
        """Whether the directory is as the run left it, so that a missing file was never there."""
        return True

    async def rescue_state(self, store: Store | None, since: float) -> None:
        """Note a state that the run could not upload, and copy it before its directory goes."""
        if self.run.unsaved or self.run.unlocked:  # it has been looked for
            return
        with log.contained("look for an errored.tfstate, or copy it"):
            found, copy = None, store and store.files and store.files.rescued_path(self.run)
            # A tfinit can be killed between making the copy and noting it.
            if copy and not self.has_just_ended and await off_loop(os.path.isfile, copy):
                return self.learn(unsaved=copy)
            with suppress(OSError):
                if found := await off_loop(failed_upload, self.run, since):
                    self.learn(unsaved=found)
                elif await off_loop(self.has_own_checkout):
                    self.learn(read_only=await off_loop(is_read_only, self.run), unsearched=False)
            if found and store and store.files and not self.dry_run:
                self.learn(unsaved=await off_loop(store.files.rescue, self.run, found))

    async def on_record(self, read: Awaitable[ProbeResult]) -> ProbeResult:
        """A read that takes a free lock, noted in the record for as long as it may hold it."""
        strayed = bool(self.run.probe_id)
        self.learn(probe_id=probe_id_for(self.run))
        await self.save()
        result = await read
        holder, problem, stray = result
        still = strayed and (problem or (holder and may_be_a_probes(self.run, holder)))
        if not stray and not still:
            self.learn(probe_id=None)
            await self.save()
        return result


def client_for(run: Run, access: Access | None) -> Client | None:
    """None if there is no lock that we could read."""
    backend = run.backend
    if not (access and backend and keeps_locks(backend)):
        return None
    probe = TRAITS[backend.type].probe
    if probe == "http":
        from tfinit.backends.http import HttpClient

        return HttpClient(run, access)
    if probe == "consul":
        from tfinit.backends.consul import ConsulClient

        return ConsulClient(run, access)
    return AzureClient(run, access) if backend.type == "azurerm" else EngineClient(run, access)

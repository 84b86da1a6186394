"""The azurerm backend, whose lock is a lease on the state's blob.

``force-unlock`` reads only the holder's description, which is written after the lease is taken and
erased before it is released. The engine, which has the credentials, looks at the lease itself only
when it tries to lock.
"""

import shlex
from collections.abc import Callable

from tfinit.core.holder import Reading
from tfinit.core.run import Run
from tfinit.locks.client import Access
from tfinit.locks.engine import EngineClient
from tfinit.system.tasks import Result, Task


class AzureClient(EngineClient):
    def __init__(self, run: Run, access: Access, deadline: Callable[[], float]) -> None:
        super().__init__(run, access, deadline)
        self.takes_lock = True
        self._described = False  # without that, force-unlock cannot release the lease

    def release(self, lock_id: str) -> Task[None]:
        self._described = False
        yield from super().release(lock_id)

    def manual(self, lock_id: str) -> str:
        if self._described:
            return super().manual(lock_id)
        get, workspace = self.access.get, self.run.workspace
        blob = get("key") + ("" if workspace == "default" else f"env:{workspace}")
        words = ["--account-name", get("storage_account_name")]
        words += ["--container-name", get("container_name"), "--blob-name", blob]
        if str(get("use_azuread_auth", "ARM_USE_AZUREAD")).lower() in ("1", "true"):
            words += ["--auth-mode", "login"]
        return f"az storage blob lease break {shlex.join(words)}"

    def _understand(self, result: Result, locked: bool) -> Reading:
        reading = super()._understand(result, locked)
        self._described = reading.holder is not None
        if not reading.holder and "state blob is already locked" in result.output:
            return Reading(problem="the state's blob is leased, and nothing says by whom")
        if not locked and reading == Reading():
            return Reading(problem="nothing says who holds the state's blob")
        return reading

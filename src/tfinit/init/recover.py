"""``tfinit recover``."""

from collections.abc import Mapping
from typing import Any

from tfinit.core.run import Run
from tfinit.core.stop import Stop, World
from tfinit.init.supervisor import Driver
from tfinit.locks.recovery import Recovery
from tfinit.records.store import Store
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop


class Recover(Driver):
    def __init__(self, environ: Mapping[str, str], stop: Stop, store: Store, **how: Any) -> None:
        """``how`` is as for an ``Errand``."""
        super().__init__(environ, stop)
        self._recovery = recovery_for(self, store, on_demand=True, **how)
        self._failed = True
        tasks.start(self._begin(store), "settle")

    def world(self) -> World:
        return super().world()._replace(code=int(self._failed or self._recovery.unsettled > 0))

    async def _begin(self, store: Store) -> None:
        with log.contained("read the state directory" if store.is_trusted else "read the records"):
            # An empty one may be a new volume, which must not fail the first pod that has it.
            complaint, exists = await off_loop(store.complaint)
            if complaint:
                log.emit("warning" if exists else "error", "records_unavailable", complaint)
                self.results.problems.append(complaint)
            elif not await self._recovery.run():
                state = own[0].state_address if (own := self._recovery.own) else None
                only = f" for {state}; tfinit status lists other states" if state else ""
                log.info("nothing_to_recover", f"nothing to recover{only}")
            self._failed = not exists


def recovery_for(driver: Driver, store: Store, **how: Any) -> Recovery:
    def others() -> list[Run]:
        from tfinit.engines.finder import runs_in_sight

        return runs_in_sight(driver.settings.engines, driver.environ)

    return Recovery(store, driver.environ, driver.stop, others, **how)

"""``tfinit recover``, and the same work before an init starts its command."""

from collections.abc import Mapping
from typing import Any

from tfinit.core.run import Run
from tfinit.core.stop import Stop, World
from tfinit.locks.recover import BEFORE_COMMAND, Recovery
from tfinit.records.directory import Directory
from tfinit.supervisor.driver import Driver
from tfinit.system import log, tasks
from tfinit.system.threads import in_background, off_loop


class Recover(Driver):
    def __init__(self, environ: Mapping[str, str], stop: Stop, store: Directory, *how: Any) -> None:
        """``how``: whether it is a dry run, and the runs that are accepted."""
        super().__init__(environ, stop)
        self._recovery = _recovery(self, store, True, *how)
        self._failed = True
        tasks.start(self._begin(store), "settle")

    def world(self) -> World:
        return super().world()._replace(code=int(self._failed or self._recovery.unsettled > 0))

    async def _begin(self, store: Directory) -> None:
        with log.contained("read the state directory"):
            # An empty one may be a new volume, which must not fail the first pod that has it.
            complaint, exists = await off_loop(store.complaint)
            if complaint:
                log.emit("warning" if exists else "error", complaint)
                self.results.problems.append(complaint)
            elif not await self._recovery.run():
                log.info("nothing to recover")
            self._failed = not exists


def before_command(driver: Driver, state_dir: str) -> Recovery:
    """Starts the task that the command waits for."""

    async def recover() -> None:
        with log.contained("read the state directory"):
            in_background(store.mark_as_used)
            await recovery.run()

    recovery = _recovery(driver, store := Directory(state_dir))
    tasks.start(recover(), "settle", BEFORE_COMMAND + 1)
    return recovery


def _recovery(driver: Driver, store: Directory, *options: Any) -> Recovery:
    def others() -> list[Run]:
        from tfinit.watch.finder import runs_in_sight

        return runs_in_sight(driver.settings.engines, driver.environ)

    return Recovery(store, driver.environ, driver.stop, others, *options)

"""``tfinit recover``, and the same work before an init starts its command."""

import os
from collections.abc import Coroutine, Mapping
from typing import Any

from tfinit.core import invocation
from tfinit.core.run import Run
from tfinit.core.stop import Stop, World
from tfinit.locks.case import Case
from tfinit.locks.recover import FOR_LIST, Recovery, longest
from tfinit.records.directory import Directory
from tfinit.records.store import Store, open_store
from tfinit.supervisor.command import Program
from tfinit.supervisor.driver import Driver
from tfinit.system import log, tasks
from tfinit.system.threads import in_background, off_loop
from tfinit.terraform import access, lookup


class Recover(Driver):
    def __init__(self, environ: Mapping[str, str], stop: Stop, store: Store, **how: Any) -> None:
        """``how`` is as for an ``Errand``."""
        super().__init__(environ, stop)
        self._recovery = _recovery(self, store, on_demand=True, **how)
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


class Recoveries:
    """Those of an init. A state directory is seen to before the command starts.

    A Lease is settled only with our own settings, so that has to wait for an engine: before it
    starts if it is the command, and else beside it.
    """

    def __init__(self, driver: Driver, program: Program) -> None:
        self._driver, self._settings = driver, driver.settings
        self._under_way: list[Recovery] = []
        self._has_seen_to_command = False
        if self._settings.records == "directory":
            self._start(self._recover(Directory(self._settings.state_dir or "")))
        elif program.is_engine and program.locks and not self._settings.shield:
            self._has_seen_to_command = True
            self._start(self._before(program))

    def on_new_run(self, ours: Case) -> None:
        if self._settings.records == "kubernetes" and not self._has_seen_to_command:
            self._start(self._recover_state((ours.run, ours.access), ours))

    async def wind_up(self) -> None:
        for recovery in self._under_way:
            await recovery.wind_up()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        tasks.start(work, "settle", longest(is_trusted=self._settings.records == "directory"))

    async def _before(self, program: Program) -> None:
        env, file = dict(program.env), program.file or program.argv[0]
        asked = invocation.parse(program.argv[1:], env)
        with log.contained("read the engine's directory"):
            with tasks.patience(FOR_LIST):
                path = file if "/" in file else await off_loop(lookup.on_path, file, env)
                own = await off_loop(access.here, os.path.abspath(path or file), asked, env)
            await self._recover_state(own)

    async def _recover_state(self, own: access.Own, beside: Case | None = None) -> None:
        if own[1] and (store := open_store(self._settings, own[0].state_address)):
            await self._recover(store, own=own, beside=beside)

    async def _recover(self, store: Store, **ours: Any) -> None:
        recovery = _recovery(self._driver, store, **ours)
        self._under_way = [one for one in self._under_way if not one.is_over] + [recovery]
        with log.contained("read the state directory" if store.is_trusted else "read the records"):
            in_background(store.mark_as_used)
            await recovery.run()


def _recovery(driver: Driver, store: Store, **how: Any) -> Recovery:
    def others() -> list[Run]:
        from tfinit.watch.finder import runs_in_sight

        return runs_in_sight(driver.settings.engines, driver.environ)

    return Recovery(store, driver.environ, driver.stop, others, **how)

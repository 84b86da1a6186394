"""``tfinit status --lock``."""

import os
from collections.abc import Mapping

from tfinit.backends import base as backends
from tfinit.backends.access import Own
from tfinit.backends.client import probe_id_for
from tfinit.core.holder import ProbeResult
from tfinit.core.run import Run
from tfinit.core.settings import Settings
from tfinit.core.stop import Stop
from tfinit.init.supervisor import Driver
from tfinit.locks.case import client_for
from tfinit.locks.who_holds import look_up
from tfinit.outputs.holders import Holding
from tfinit.system import host, tasks

PATIENCE = 30.0


class LockQuery(Driver):
    """One probe of our own state."""

    def __init__(self, environ: Mapping[str, str], settings: Settings, own: Own) -> None:
        super().__init__(environ, Stop(settings._replace(hook=None, on_run=None, report=None)))
        self.problem: str | None = "the check did not finish"
        self.holding: Holding | None = None
        tasks.start(self._ask(*own), "settle", PATIENCE)

    async def _ask(self, run: Run, access: backends.Access | None) -> None:
        run = run._replace(pid=os.getpid(), started=host.booted())  # for a probe ID of its own
        if not (client := client_for(run, access)):
            kind = run.backend and run.backend.type
            self.problem = f"on this {kind} backend, no lock outlasts its run or is to be read"
            return
        may_peek = client.takes_lock and not client.peek_takes_lock
        result = await client.peek() if may_peek else ProbeResult()
        if not result.holder:
            result = await client.read()
        problem = result.problem
        if result.stray:
            lock_id = probe_id_for(run) if client.access.type == "http" else "LOCK_ID"
            problem = "tfinit took it to read it, and may not have given it back. If so, run"
            problem += f": {client.manual(lock_id)}"
        elif holder := result.holder:
            self.holding = await look_up(run, holder, client.manual(holder.id), self.settings)
        self.problem = problem  # only now, or a fault would pass for a free lock

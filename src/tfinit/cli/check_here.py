"""``tfinit check --here``: what would become of a run that was stopped or killed in this runner."""

import os
from collections.abc import Mapping
from signal import SIGTERM
from typing import Any

import click

from tfinit.check import answers, keeping, runner, timing
from tfinit.cli import no_effect
from tfinit.cli.configure import configure
from tfinit.cli.status import own_state
from tfinit.core import limits
from tfinit.core.settings import BadInput
from tfinit.core.stop import Stop
from tfinit.init.supervisor import Supervisor
from tfinit.shield.inherited import Above
from tfinit.system import host
from tfinit.system.threads import briefly


def examine(typed: Mapping[str, Any], as_json: bool) -> int:
    """``typed`` options are judged as if the runner had them."""
    if not host.sees_processes:
        raise BadInput("check --here needs /proc, and so does tfinit to find an engine; mount it")
    environ = host.own_environ()
    here = runner.look(environ)
    pid = here.tfinit.process.pid if here.tfinit else None
    above = Above(environ, None if pid == os.getpid() else pid)
    # A run behind the shield takes its settings from that tfinit in the very same way.
    settings = configure(typed, environ, "shield", above)
    if above.only_watches and not settings.shield:
        settings = settings._replace(shield=False)
    if above.drops_sigterm:
        settings = settings._replace(rewrites={SIGTERM: 0})
    why_no_leases = no_effect.why_no_leases(settings._replace(records="kubernetes"), environ)
    found = [
        *runner.supervision(here, settings),
        timing.grace(here, settings),
        *runner.engines(here, settings),
        *keeping.records(here, settings, why_no_leases),
    ]
    own = briefly(limits.DISK_HANG, own_state)
    backend = own.run.backend if own else None
    leaves_lock = not (backend and backend.is_known) or backend.keeps_locks

    async def probe_and_tell() -> int:
        found.append(await timing.lock(own, settings))
        click.echo(answers.render(found, settings, leaves_lock, as_json))
        return 1 if answers.problems(found) else 0

    stop = Stop(settings._replace(hook=None, on_run=None, report=None))
    return Supervisor(environ, stop).perform(probe_and_tell())

"""The user's hook: one command through ``sh -c``, told the verdict in variables."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from tfinit.core.settings import Settings
from tfinit.outputs.report import Ledger
from tfinit.system import log, tasks
from tfinit.system.files import scratch
from tfinit.system.tasks import Job, Task

_PER_RUN = ("LOCK", "LOCK_ID", "BACKEND", "WORKSPACE", "WORKDIR")


def run(
    settings: Settings,
    environ: Mapping[str, str],
    ledger: Ledger,
    reason: str,
    exit_code: int,
    deadline: Callable[[], float],
) -> Task[dict[str, Any]]:
    """Returns the report's entry on it."""
    stale = {f"TFINIT_{name}" for name in _PER_RUN}
    env = {name: value for name, value in environ.items() if name not in stale}
    env |= {"TFINIT_REASON": reason, "TFINIT_EXIT_CODE": str(exit_code), "TFINIT_VERDICT": ""}
    env |= _about_one_run(ledger)
    began = time.monotonic()
    with ExitStack() as cleanup:
        with log.contained("write the hook's copy of the report"):
            path = os.path.join(cleanup.enter_context(scratch()), "verdict.json")
            with open(path, "wb") as file:
                file.write(ledger.document(reason, exit_code, None))
            env["TFINIT_VERDICT"] = path
        argv = ["/bin/sh", "-c", settings.hook or ""]
        # Its output goes to stderr, since stdout is the command's.
        job = Job(argv, deadline, env, ".", settings.hook_timeout, output=2)
        code, _ = yield from tasks.run(job)
    seconds = round(time.monotonic() - began, 3)
    if code is None:
        log.warning(f"the hook ran out of time after {seconds:.1f}s and was killed")
    elif code:
        log.warning(f"the hook failed with exit code {code}")
    return {"exit_code": code, "timed_out": code is None, "seconds": seconds}


def _about_one_run(ledger: Ledger) -> dict[str, str]:
    verdicts = list(ledger.verdicts.values())
    chosen = [verdict for verdict in verdicts if verdict.outcome.remains] or verdicts
    if not chosen:
        return {}
    run, outcome = chosen[-1].run, chosen[-1].outcome
    values = {
        "TFINIT_LOCK": outcome.lock,
        "TFINIT_BACKEND": run.backend.type if run.backend else "",
        "TFINIT_WORKSPACE": run.workspace,
        "TFINIT_WORKDIR": run.directory or "",
    }
    if outcome.lock == "kept" and outcome.lock_id:
        values["TFINIT_LOCK_ID"] = outcome.lock_id
    return values

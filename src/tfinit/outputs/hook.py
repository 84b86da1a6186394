"""The user's hook: one command through ``sh -c``, told the verdict in variables."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tfinit.core.stop import Stop
from tfinit.core.verdict import Verdict
from tfinit.outputs.report import write
from tfinit.system import jobs, log
from tfinit.system.files import scratch_off_loop
from tfinit.system.threads import off_loop

Entry = dict[str, Any]
_PER_RUN = ("TFINIT_LOCK", "TFINIT_BACKEND", "TFINIT_WORKSPACE", "TFINIT_WORKDIR", "TFINIT_LOCK_ID")


async def run(environ: Mapping[str, str], runs: list[Verdict], stop: Stop, report: bytes) -> Entry:
    """Returns the report's entry on it."""
    env = {name: value for name, value in environ.items() if name not in _PER_RUN}
    env |= {"TFINIT_REASON": stop.reason, "TFINIT_EXIT_CODE": str(stop.exit_code)}
    env |= _about_one_run(runs) | {"TFINIT_VERDICT": ""}
    began = time.monotonic()
    with ExitStack() as cleanup:
        with log.contained("write the hook's copy of the report"):
            path = os.path.join(cleanup.enter_context(await scratch_off_loop({})), "verdict.json")
            await off_loop(write, path, report)
            env["TFINIT_VERDICT"] = path
        argv = ["/bin/sh", "-c", stop.settings.hook or ""]
        # Its output goes to stderr, since stdout is the command's.
        code, _ = await jobs.run(jobs.Job(argv, env, ".", stop.settings.hook_timeout, output=2))
    seconds = round(time.monotonic() - began, 3)
    if code is None:
        log.warning(f"the hook ran out of time after {seconds:.1f}s and was killed")
    elif code:
        log.warning(f"the hook failed with exit code {code}")
    return {"exit_code": code, "timed_out": code is None, "seconds": seconds}


def _about_one_run(verdicts: list[Verdict]) -> dict[str, str]:
    chosen = [verdict for verdict in verdicts if verdict.lock.remains] or verdicts
    if not chosen:
        return {}
    run, lock = chosen[-1].run, chosen[-1].lock
    backend = run.backend.type if run.backend else ""
    values = [lock.word, backend, run.workspace, run.directory or ""]
    values += [lock.lock_id] if lock.word == "kept" and lock.lock_id else []
    return dict(zip(_PER_RUN, values, strict=False))

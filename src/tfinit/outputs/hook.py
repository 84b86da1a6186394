"""`--hook` and `--on-run`: a command through ``sh -c``, with the verdict in variables."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tfinit.core.options import HOOK_MARK
from tfinit.core.verdict import Verdict
from tfinit.outputs.report import write
from tfinit.system import jobs, log
from tfinit.system.files import scratch_off_loop
from tfinit.system.threads import off_loop

Entry = dict[str, Any]

_PER_RUN = "LOCK BACKEND WORKSPACE WORKDIR STATE STATE_ADDRESS LOCK_ID"
# A record can hold what no environment can, and the hook must start all the same.
_UNFIT, LONGEST = re.compile("[\0\ud800-\udc7f\udd00-\udfff]"), 4096


def variables(
    environ: Mapping[str, str], reason: str, exit_code: int | None, verdicts: list[Verdict]
) -> dict[str, str]:
    names = [f"TFINIT_{name}" for name in _PER_RUN.split()]
    env = {name: value for name, value in environ.items() if name not in names}
    env |= {"TFINIT_REASON": reason, HOOK_MARK: ""}
    env["TFINIT_EXIT_CODE"] = "" if exit_code is None else str(exit_code)
    for verdict in ([one for one in verdicts if one.lock.remains] or verdicts)[-1:]:
        run, lock = verdict.run, verdict.lock
        values = [lock.word, run.backend.type if run.backend else "", run.workspace]
        values += [run.directory or "", verdict.state, run.state_address or ""]
        values += [lock.lock_id] if lock.word == "kept" and lock.lock_id else []
        env |= zip(names, (_UNFIT.sub("?", value[:LONGEST]) for value in values), strict=False)
    return env


async def run(name: str, line: str, env: dict[str, str], timeout: float, report: bytes) -> Entry:
    """Returns the report's entry on it."""
    began = time.monotonic()
    with ExitStack() as cleanup:
        with log.contained(f"write {name}'s copy of the report"):
            path = os.path.join(cleanup.enter_context(await scratch_off_loop({})), "verdict.json")
            await off_loop(write, path, report)
            env[HOOK_MARK] = path
        # Its output goes to stderr, since stdout is the command's.
        code = (await jobs.run(jobs.Job(["/bin/sh", "-c", line], env, ".", timeout, 2))).code
    seconds = round(time.monotonic() - began, 3)
    if code is None:
        log.warning("hook_failed", f"{name} ran out of time after {seconds:.1f}s and was killed")
    elif code:
        log.warning("hook_failed", f"{name} failed with exit code {code}")
    return {"exit_code": code, "timed_out": code is None, "seconds": seconds}

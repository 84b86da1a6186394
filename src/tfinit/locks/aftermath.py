"""What follows a run's end, seen live or found in a record: state first, then children, lock."""

import os
import time

from tfinit.core import backends
from tfinit.core.run import Run
from tfinit.locks.client import Access
from tfinit.locks.settle import Case, Outcome, settle, unsettled
from tfinit.outputs.report import Verdict
from tfinit.system import log
from tfinit.system.tasks import Task
from tfinit.terraform import workdir


def rescue_state(run: Run, state_dir: str | None, since: float, watched: bool) -> None:
    """Note and copy a state that was not uploaded. Do it at once: its directory may soon go."""
    if run.directory and not run.succeeded and os.path.isdir(run.directory) and watched:
        run.read_only = not os.access(run.directory, os.W_OK)
    if run.unsaved is None and (found := workdir.failed_upload(run, since)):
        run.unsaved = found
        if state_dir:
            with log.contained("copy errored.tfstate to the state directory"):
                run.unsaved = workdir.rescue(found, run, state_dir)


def pending(run: Run, why: str, access: Access | None = None) -> Verdict:
    """What can be said before any probe."""
    takes_none = Outcome("unchecked", "the run takes no lock")
    return Verdict(run, unsettled(run, why, access) if run.locking else takes_none, run.state())


def final_verdict(case: Case, watched: bool) -> Task[Verdict]:
    """``watched``: the run ended just now, so nobody can have unlocked for it by hand."""
    run = case.run
    try:
        outcome = yield from settle(case)
    except Exception as fault:
        log.fault("settle a lock", fault)
        outcome = unsettled(run, "tfinit failed while it was checking")
    unlocked = None
    if outcome.lock_id:
        unlocked = False
    elif watched and not outcome.remains and run.backend and backends.keeps_locks(run.backend):
        unlocked = True
    return Verdict(run, outcome, run.state(unlocked), time.time())

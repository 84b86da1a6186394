"""What follows a run's end, seen live or found in a record: state first, then children, lock."""

import signal
import time
from collections.abc import Collection

from tfinit import log
from tfinit.locks.client import Access
from tfinit.locks.release import Case, Outcome, settle, unsettled
from tfinit.process import tree
from tfinit.process.portable import Process
from tfinit.process.tasks import Task
from tfinit.report import Verdict
from tfinit.runs import workdir
from tfinit.runs.run import Run

TO_DIE = 2.0


def first_verdict(run: Run, state_dir: str | None) -> Verdict:
    """What can be said before any probe. Call it at once: the directory may be about to go."""
    unsaved = workdir.failed_upload(run)
    if unsaved and state_dir:
        with log.contained("copy errored.tfstate to the state directory"):
            unsaved = workdir.rescue(unsaved, run, state_dir)
    outcome = pending(run, "it has not been checked yet")
    return Verdict(run, outcome, run.state(upload_failed=bool(unsaved)), unsaved)


def pending(run: Run, why: str, access: Access | None = None) -> Outcome:
    if not run.locking:
        return Outcome("unchecked", "the run takes no lock")
    return unsettled(run, why, access)


def end_leftovers(members: Collection[Process]) -> Task[bool]:
    """Kill what a run left running. True once all of it is dead."""
    for member in members:
        with log.contained("end a process that a run left"):
            tree.send(member, signal.SIGKILL)
    patience = time.monotonic() + TO_DIE
    while any(map(tree.alive, members)):
        if time.monotonic() > patience:
            return False
        yield 0.002
    return True


def final_verdict(first: Verdict, case: Case) -> Task[Verdict]:
    try:
        outcome = yield from settle(case)
    except Exception as fault:
        log.fault("settle a lock", fault)
        outcome = unsettled(case.run, "tfinit failed while it was checking")
    return first._replace(outcome=outcome, settled=time.time())

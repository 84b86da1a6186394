"""Is a recorded run dead? The one place that decides.

This file is told what a record says and what could be seen of its run. It may not look at anything.
Silence, a missing file and "could not look" are never taken for death.
"""

from typing import Literal, NamedTuple

from tfinit.core import pod
from tfinit.core.ownership import Source
from tfinit.core.pod import PodSigns
from tfinit.core.process import HOST_PIDS, Place, Presence
from tfinit.core.run import Record

HEARTBEAT = 1.0
STILL = 3.0  # watched for this long, a heartbeat has stopped
LATELY = 30.0  # allows for clocks that differ
SOON = 10.0
LEASE, LEASE_HEARTBEAT = "lease", 10.0  # the identity of a Lease, as a life file

Condition = Literal["live", "orphaned", "dead", "unsure"]


class LifeFile(NamedTuple):
    """The file that a tfinit keeps locked and touches, as it was found."""

    identity: str
    locked: bool | None  # None if the attempt failed
    shares_locks: bool  # its filesystem is known to show every process the same locks
    touched: float  # by the wall clock
    still_for: float = 0.0  # how long we have seen it untouched
    beats: bool = False  # we saw it touched

    @property
    def stops_in(self) -> float:
        return 3 * LEASE_HEARTBEAT if self.identity == LEASE else STILL


class Signs(NamedTuple):
    here: Place
    now: float
    booted: float
    supervisor: Presence  # of whatever has that pid and birth time here
    engine: Presence
    file: LifeFile | None
    pod: PodSigns = PodSigns()


class Liveness(NamedTuple):
    condition: Condition
    why: str
    proof_due: bool = False  # a short wait may well show it dead
    provisional: bool = False  # a short wait will show whether it lives
    assumed: bool = False


def judge(record: Record, signs: Signs, assume_dead_after: float | None = None) -> Liveness:
    run, file = record.run, signs.file
    visible = in_sight(record.place, signs.here)
    if run.ended is not None and (record.given_up or record.outlived):
        return Liveness("dead", "its end is on record")
    settling = run.ended is not None and (run.died or bool(run.interrupts))
    if visible and signs.supervisor == "alive":
        return Liveness("live", "its tfinit is running", settling)
    if visible and signs.engine == "alive":
        # Whoever still holds the file has interrupted it.
        return Liveness("orphaned", "its engine outlived its tfinit", bool(file and file.locked))
    if record.pod and not (file and file.locked) and (life := _by_its_pod(record, signs)):
        return life
    if file and (file.locked or file.beats):
        if record.outlived or (visible and signs.supervisor == "gone"):
            return Liveness("orphaned", "its engine outlived its tfinit", True)
        return Liveness("live", "its tfinit is running elsewhere", settling)
    if visible and signs.supervisor == signs.engine == "gone":
        return Liveness("dead", "its processes are gone")
    if _rebooted(record, signs):
        return Liveness("dead", "the machine has restarted since")

    silent_for = signs.now - file.touched if file else 0.0
    still = file is not None and file.still_for >= file.stops_in
    unlocked = file is not None and file.locked is False and _same_file(record, signs)
    let_go = unlocked and bool(file and (file.shares_locks or still))
    if record.held_by_init and let_go:  # the kernel ends a PID namespace with its PID 1
        return Liveness("dead", "its container has ended")
    if record.held_by_init and unlocked:
        return Liveness("unsure", "this filesystem may not share file locks", True)
    may_beat = bool(file) and not still and silent_for < LATELY and not let_go
    if run.ended is not None and not may_beat:
        return Liveness("dead", "its end is on record")
    due = run.ended is not None
    if file and assume_dead_after is not None and run.lock_id:
        if still and silent_for >= assume_dead_after:
            why = f"it is assumed dead after {silent_for:.0f}s of silence (--assume-dead-after)"
            return Liveness("dead", why, assumed=True)
        due |= silent_for + SOON >= assume_dead_after
    if may_beat:
        return Liveness("live", "its tfinit was running elsewhere a moment ago", due, True)
    return Liveness("unsure", _no_proof(record, signs), due)


def _by_its_pod(record: Record, signs: Signs) -> Liveness | None:
    run, file = record.run, signs.file
    if why := record.pod and pod.why_dead(record.pod, run.started, signs.pod):
        return Liveness("dead", why)
    needs_its_token = run.backend is not None and run.backend.marks.get("login") == "pod"
    if not (needs_its_token and file and signs.pod.gone_for is not None) or run.backend_guessed:
        return None
    if pod.is_fenced(signs.pod, signs.now - file.touched):
        return Liveness("dead", "its pod is deleted, and that pod's token can no longer write")
    return Liveness("unsure", "its pod is deleted, but that pod's token may still work", True)


def source(record: Record, signs: Signs) -> Source:
    return "record" if _same_file(record, signs) else "moved record"


def in_sight(there: Place, here: Place) -> bool:
    """Whether pids mean the same in both."""
    return _same_kernel(there, here) and there.namespace == here.namespace


def _same_kernel(there: Place, here: Place) -> bool:
    # With no namespaces there is no boot ID either, only a time that machines can share.
    same_machine = bool(here.namespace) or there.machine == here.machine
    return bool(here.boot) and there.boot == here.boot and same_machine


def _same_file(record: Record, signs: Signs) -> bool:
    # A Lease is written late, and may come from a backup, so it counts as a copy does.
    if not signs.file or signs.file.identity == LEASE or not _same_kernel(record.place, signs.here):
        return False
    return signs.file.identity == record.life_file


def _rebooted(record: Record, signs: Signs) -> bool:
    there, here, file = record.place, signs.here, signs.file
    # In containers, host names and machine IDs repeat.
    on_host = there.namespace == here.namespace and here.namespace in (HOST_PIDS, "")
    on_host &= not file or file.identity != LEASE
    if not (file and on_host and here.machine and here.boot and there.machine == here.machine):
        return False
    # A clone has the same names, but not the same file. Device numbers change at a boot.
    same_inode = str(record.life_file).partition(":")[2] == file.identity.partition(":")[2]
    silent_since_boot = there.boot != here.boot and file.touched < signs.booted
    return silent_since_boot and same_inode


def _no_proof(record: Record, signs: Signs) -> str:
    if not signs.file:
        return "the file that shows whether its tfinit lives is missing"
    if signs.file.identity == LEASE or signs.pod.gone_for is not None:
        what = "is silent" if signs.pod.gone_for is None else "is deleted"
        return f"its pod {what}, but its container is not shown to have ended, and may still run"
    if not _same_kernel(record.place, signs.here):
        return "it ran on another machine, which is silent but may only be frozen or cut off"
    if not _same_file(record, signs):
        return "this state directory is not shown to be the one that it used, and may be a copy"
    return "its tfinit is gone, but its engine may still run where this tfinit cannot see it"

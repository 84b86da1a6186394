"""Is a recorded run dead? This is the one place that decides.

A record outlives its tfinit, and whoever finds it may be in another container or on another
machine. Releasing the lock of a run that is only frozen or cut off would let two runs write one
state. So death needs proof: the run's end on record, its processes seen gone, its container or
machine seen to have ended, or its credentials revoked. Silence and a missing file are no proof.

``judge`` is told what the record says and what could be seen, and looks at nothing itself.
"""

from typing import Literal, NamedTuple

from tfinit.core import limits, pod
from tfinit.core.ownership import Source
from tfinit.core.pod import PodSigns
from tfinit.core.process import HOST_PIDS, Place, Presence
from tfinit.core.reasons import Reason, Why, because
from tfinit.core.run import Record

LEASE = "lease"  # the identity of a life file that is really a Lease
MISSED_BEATS = 3  # then a heartbeat has stopped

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
        beat = limits.LEASE_HEARTBEAT if self.identity == LEASE else limits.HEARTBEAT
        return MISSED_BEATS * beat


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
    why: Reason
    proof_due: bool = False  # a short wait may well show it dead
    provisional: bool = False  # a short wait will show whether it lives
    assumed: bool = False


def judge(record: Record, signs: Signs, assume_dead_after: float | None = None) -> Liveness:
    run, file = record.run, signs.file
    visible = in_sight(record.place, signs.here)
    if run.ended is not None and (record.given_up or record.outlived):
        return Liveness("dead", Why.END_ON_RECORD)
    settling = run.ended is not None and (run.died or bool(run.interrupts))
    if visible and signs.supervisor == "alive":
        return Liveness("live", Why.TFINIT_RUNS, settling)
    if visible and signs.engine == "alive":
        # If the file is still locked, a canary has it, and has interrupted the engine.
        return Liveness("orphaned", Why.ENGINE_OUTLIVED, bool(file and file.locked))
    if record.pod and not (file and file.locked) and (life := _by_its_pod(record, signs)):
        return life
    if file and (file.locked or file.beats):
        if record.outlived or (visible and signs.supervisor == "gone"):
            return Liveness("orphaned", Why.ENGINE_OUTLIVED, True)
        return Liveness("live", Why.TFINIT_RUNS_ELSEWHERE, settling)
    if visible and signs.supervisor == signs.engine == "gone":
        return Liveness("dead", Why.PROCESSES_GONE)
    if _rebooted(record, signs):
        return Liveness("dead", Why.REBOOTED)

    silent_for = signs.now - file.touched if file else 0.0
    still = file is not None and file.still_for >= file.stops_in
    unlocked = file is not None and file.locked is False and _same_file(record, signs)
    let_go = unlocked and bool(file and (file.shares_locks or still))
    if record.held_by_init and let_go:  # the kernel ends a PID namespace with its PID 1
        return Liveness("dead", Why.CONTAINER_ENDED)
    if record.held_by_init and unlocked:
        return Liveness("unsure", Why.LOCKS_NOT_SHARED, True)
    may_beat = bool(file) and not still and silent_for < limits.SILENCE and not let_go
    if run.ended is not None and not may_beat:
        return Liveness("dead", Why.END_ON_RECORD)
    due = run.ended is not None
    if file and assume_dead_after is not None and run.lock_id:
        if still and silent_for >= assume_dead_after:
            return Liveness("dead", because(Why.ASSUMED_DEAD, silent_for), assumed=True)
        due |= silent_for + limits.RECOVERY >= assume_dead_after
    if may_beat:
        return Liveness("live", Why.TFINIT_RAN_LATELY, due, True)
    return Liveness("unsure", _no_proof(record, signs), due)


def _by_its_pod(record: Record, signs: Signs) -> Liveness | None:
    run, file = record.run, signs.file
    if why := record.pod and pod.why_dead(record.pod, run.started, signs.pod):
        return Liveness("dead", why)
    needs_its_token = run.backend is not None and run.backend.needs_pods_token
    if not (needs_its_token and file and signs.pod.gone_for is not None) or run.backend_guessed:
        return None
    if pod.is_fenced(signs.pod, signs.now - file.touched):
        return Liveness("dead", Why.TOKEN_LAPSED)
    return Liveness("unsure", Why.TOKEN_MAY_WORK, True)


def source(record: Record, signs: Signs) -> Source:
    return "record" if _same_file(record, signs) else "moved record"


def in_sight(there: Place, here: Place) -> bool:
    """Whether pids mean the same in both."""
    return _same_kernel(there, here) and there.namespace == here.namespace


def _same_kernel(there: Place, here: Place) -> bool:
    # A system with no namespaces has no boot ID either, and two machines can share a boot time.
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


def _no_proof(record: Record, signs: Signs) -> Reason:
    if not signs.file:
        return Why.NO_LIFE_FILE
    if signs.file.identity == LEASE or signs.pod.gone_for is not None:
        return Why.POD_SILENT if signs.pod.gone_for is None else Why.POD_DELETED
    if not _same_kernel(record.place, signs.here):
        return Why.OTHER_MACHINE
    if not _same_file(record, signs):
        return Why.MAY_BE_A_COPY
    return Why.OUT_OF_SIGHT

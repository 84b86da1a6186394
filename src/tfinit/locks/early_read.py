"""Reading a lock's ID while its run is at work, which is the only time that it proves anything."""

import time
from abc import abstractmethod

from tfinit.backends.client import Client, may_pass
from tfinit.backends.engine_probe import ENGINE_MEMORY, version_of
from tfinit.core.budget import release_time
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.ownership import EarlyRead, Sighting, may_read_early, trusts
from tfinit.core.run_events import ReleaseTimed
from tfinit.locks.case import Case
from tfinit.system import host, log, tasks

AFTER = 0.5  # a short run is over by then, and costs no probe
PATIENCE = 10.0  # for a read that may take the lock
# The pause before each try of any other, and its time: an engine starts slowly where CPU is short.
TRIES = ((0.0, 10.0), (0.5, 20.0), (2.0, 40.0))
FOR_VERSION = 60.0
POLL, SLOW_POLL = 0.02, 0.5

_under_way: set["LiveCase"] = set()


class LiveCase(Case):
    saved = True  # the last attempt worked

    @abstractmethod
    def sighting(self) -> Sighting | None:
        """What shows the run at work at this very moment, by the monotonic clock."""

    @abstractmethod
    def recount(self) -> None:
        """Bring the run's interrupts up to date."""


async def read_early(case: LiveCase, first: float, found_late: bool) -> None:
    """``first``: when the run was sighted. Cancel it when it is of no more use."""
    await tasks.until(seconds=0 if found_late else AFTER)
    # The kernel answers a full container by killing its largest process: the run's engine.
    while host.spare_memory() < ENGINE_MEMORY * (len(_under_way) + 1):
        if not _under_way or not await tasks.pause(POLL):
            log.debug(
                "lock_probed", "no memory to spare for reading the lock's ID", **case.run.label
            )
            return
    _under_way.add(case)
    try:
        holder = await _read(case)
    finally:
        _under_way.discard(case)
    log.debug("lock_probed", "probed the lock early", held=bool(holder), **case.run.label)
    if holder:
        await _vouch_for(case, EarlyRead(holder, time.monotonic() - first, found_late), first)


async def _read(case: LiveCase) -> Holder | None:
    sighted: list[bool] = []  # at each moment that a read was about to be sent

    def wanted() -> bool:
        sighted.append(bool(case.sighting()))
        case.recount()
        return sighted[-1] and case.saved and may_read_early(case.run)

    if not (client := await case.client()) or client.access.doubt:
        return None
    with tasks.patience(FOR_VERSION):
        case.learn(version=case.run.version or await version_of(client.access))
    if not client.peek_takes_lock:
        return await _peek(client)
    while await tasks.pause(POLL) and may_read_early(case.run):  # it may be between two providers
        if case.sighting():
            with tasks.patience(PATIENCE):
                holder = _timed(client, await case.on_record(client.peek(wanted)))
            if sighted[-1:] != [False]:
                return holder
    return None


async def _peek(client: Client) -> Holder | None:
    """One passing fault must not cost a long run its proof."""
    for pause, seconds in TRIES:
        await tasks.until(seconds=pause)
        client.to_answer, client.slowest = seconds, 0.0  # a try that failed is no measure
        with tasks.patience(seconds):
            result = await client.peek()
        if not (result.problem and may_pass(result.problem)):
            break
    return _timed(client, result)


def _timed(client: Client, result: ProbeResult) -> Holder | None:
    if result.holder:
        to_take_lock = client.to_take_lock if client.takes_lock else 0.0
        tasks.post(ReleaseTimed(release_time(client.slowest, to_take_lock)))
    return result.holder


async def _vouch_for(case: LiveCase, read: EarlyRead, first: float) -> None:
    while may_read_early(run := case.run) and not (run.lock_id and run.id_proof == "firm"):
        if seen := case.sighting():
            seen = Sighting(seen.at - first, None if seen.began is None else seen.began - first)
            proof = trusts(run, read, seen)
            if proof and not (run.lock_id and proof == run.id_proof):
                case.recount()  # after the sighting, so that it covers every signal before it
                if trusts(case.run, read, seen):
                    case.learn(lock_id=read.holder.id, id_proof=proof)
                    await case.save()
                    if not run.lock_id:
                        log.debug("lock_id_read", "read the lock's ID", **case.run.label)
        if tasks.time_left() <= 0:
            return
        await tasks.until(lambda: case.run is not run, SLOW_POLL if seen else 5 * POLL)

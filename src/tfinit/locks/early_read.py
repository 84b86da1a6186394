"""Reading a lock's ID while its run is at work, which is the only time that it proves anything."""

import time
from collections.abc import Awaitable, Callable

from tfinit.backends.calling import ENGINE_MEMORY, version_of
from tfinit.backends.client import Client, may_pass
from tfinit.core import limits
from tfinit.core.budget import Deadlines, release_time
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.ownership import EarlyRead, Sighting, may_read_early, trusts
from tfinit.engines.engine import Engine
from tfinit.locks import hidden_backend
from tfinit.locks.case import Case
from tfinit.system import host, log, tasks

_under_way: set[Case] = set()


class EarlyReader:
    """``recount`` brings the run's count of interrupts up to date."""

    def __init__(self, case: Case, engine: Engine, recount: Callable[[], Awaitable[None]]) -> None:
        self._case, self._engine, self._recount = case, engine, recount
        self._first = time.monotonic()  # it is made when the run is first sighted
        self.is_on_record = True  # the last attempt to save the run has worked

    async def read(self, found_late: bool, deadlines: Deadlines) -> None:
        """Cancel it when it is of no more use."""
        case = self._case
        # A short run is over after this pause, and costs no probe.
        await tasks.until(seconds=0 if found_late else limits.PROBE / 2)
        client = await case.client()
        holder = await self._read(client) if client and not client.access.doubt else None
        log.debug("lock_probed", "probed the lock early", held=bool(holder), **case.run.label)
        if client and holder:
            to_take_lock = client.to_take_lock if client.takes_lock else 0.0
            deadlines.release_time = release_time(client.slowest, to_take_lock)
            await hidden_backend.confirm(self._engine, holder)
            await self._vouch_for(EarlyRead(holder, time.monotonic() - self._first, found_late))

    async def _read(self, client: Client) -> Holder | None:
        """Later tries get more time, since engines start slowly if CPU is short."""
        case, peek = self._case, self._peek_by_locking if client.peek_takes_lock else _peek
        tried = 0
        while await self._wait_for_memory():
            client.to_answer, client.slowest = limits.REQUEST * 2 ** min(tried, 2), 0.0
            _under_way.add(case)
            try:
                with tasks.within(2 * limits.OUTAGE):
                    self._engine.note(version=case.run.version or await version_of(client.access))
                result = await peek(client)
            finally:
                _under_way.discard(case)
            if not may_pass(result.problem):
                return result.holder
            tried += 1
            rest = min(limits.SLOW_ANSWER * tried**2, limits.LONGEST_READ_REST)
            await tasks.until(lambda: not may_read_early(case.run), rest)
        return None

    async def _wait_for_memory(self) -> bool:
        """The kernel answers a full container by killing its largest process: the run's engine.

        False if a read is of no more use.
        """
        case, has_said = self._case, False
        while may_read_early(case.run) and tasks.time_left() > 0:
            if host.spare_memory() >= ENGINE_MEMORY * (len(_under_way) + 1):
                return True
            if not (has_said or _under_way):
                line, has_said = "no memory to spare yet for reading the lock's ID", True
                log.debug("lock_probed", line, **case.run.label)
            await tasks.until(seconds=limits.POLL if _under_way else limits.SLOW_ANSWER)
        return False

    async def _peek_by_locking(self, client: Client) -> ProbeResult:
        case, engine = self._case, self._engine
        sighted: list[bool] = []  # at each moment that a read was about to be sent

        def wanted() -> bool:
            sighted.append(bool(engine.take_sighting()))
            engine.count_interrupts()
            return sighted[-1] and self.is_on_record and may_read_early(case.run)

        while await tasks.pause(limits.POLL) and may_read_early(case.run):
            if engine.take_sighting():  # or else it may be between two providers
                with tasks.within(limits.REQUEST):
                    await self._recount()
                    result = await case.on_record(client.peek(wanted))
                if sighted[-1:] != [False]:
                    return result
        return ProbeResult()

    async def _vouch_for(self, read: EarlyRead) -> None:
        case, first = self._case, self._first
        while may_read_early(run := case.run) and not (run.lock_id and run.id_proof == "firm"):
            if seen := self._engine.take_sighting():
                seen = Sighting(seen.at - first, None if seen.began is None else seen.began - first)
                proof = trusts(run, read, seen)
                if proof and not (run.lock_id and proof == run.id_proof):
                    await self._recount()  # after the sighting, to cover every signal before it
                    if trusts(case.run, read, seen):
                        self._engine.note(lock_id=read.holder.id, id_proof=proof)
                        await case.save()
                        if not run.lock_id:
                            log.debug("lock_id_read", "read the lock's ID", **case.run.label)
            if tasks.time_left() <= 0:
                return
            rest = limits.SLOW_ANSWER if seen else limits.MOMENT
            await tasks.until(lambda: case.run is not run, rest)


async def _peek(client: Client) -> ProbeResult:
    with tasks.within(client.to_answer):
        return await client.peek()

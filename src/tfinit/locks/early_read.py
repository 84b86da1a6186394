"""Reading a lock's ID while its run is at work, which is the only time that it proves anything."""

from collections.abc import Callable
from math import inf

from tfinit.core import ownership
from tfinit.locks import settle as release
from tfinit.locks.client import Client
from tfinit.locks.clients import client_for
from tfinit.locks.engine import learn_version
from tfinit.outputs.report import subject
from tfinit.system import log, system
from tfinit.system.tasks import Task, Tasks
from tfinit.terraform.access import refreshed
from tfinit.watch.engine import Live

AFTER = 0.5  # a short run is over by then, and costs no probe
ENGINE_MEMORY = 90 << 20


class EarlyReads:
    """``recount`` brings the interrupts up to date; ``save`` the record, and says if it could."""

    def __init__(
        self,
        tasks: Tasks,
        deadline: Callable[[], Callable[[], float]],
        recount: Callable[[Live], None],
        save: Callable[[Live], bool],
    ) -> None:
        self.after = AFTER
        self._tasks, self._deadline, self._recount, self._save = tasks, deadline, recount, save
        self._under_way = 0

    def tick(self, live: Live) -> None:
        if not ownership.may_read_early(live.run):
            if live.run.seen_holding:
                live.wants_id = False
        elif live.early_read:
            self._confirm(live, live.early_read)
        elif live.wants_id and not live.was_read and live.held_for() >= self.after:
            self._begin(live)

    def _begin(self, live: Live) -> None:
        # The kernel answers a full container by killing its largest process: the run's engine.
        if system.spare_memory() < ENGINE_MEMORY * (self._under_way + 1):
            if not self._under_way:
                live.wants_id = False
                log.debug("no memory to spare for reading the lock's ID", **subject(live.run))
            return
        run, patience = live.run, self._deadline()

        def deadline() -> float:
            # Only a probe that could leave a lock is worth waiting for once it is of no use.
            useful = ownership.may_read_early(run) or run.probe_id
            return patience() if useful else -inf

        access = live.way_to_lock()
        if not (client := client_for(run, access and refreshed(run, access), deadline)):
            live.wants_id = False
        elif not client.peek_takes_lock or live.sighting():
            live.was_read = True
            self._tasks.add(self._read(live, client))

    def _read(self, live: Live, client: Client) -> Task[None]:
        run, on_record = live.run, True

        def save() -> None:
            nonlocal on_record
            on_record = self._save(live)

        def wanted() -> bool:
            seen = on_record and live.sighting()
            self._recount(live)
            return bool(seen) and ownership.may_read_early(run)

        self._under_way += 1
        live.probing = True
        try:
            yield from learn_version(run, client.access, client.deadline)
            read = client.peek(wanted)
            reading = (
                yield from release.on_record(run, read, save) if client.peek_takes_lock else read
            )
            if reading.holder and not client.access.doubt:
                live.early_read = ownership.EarlyRead(
                    reading.holder, live.held_for(), not self.after
                )
                self._confirm(live, live.early_read)
        finally:
            self._under_way -= 1
            live.probing = False
            live.wants_id &= live.early_read is not None

    def _confirm(self, live: Live, read: ownership.EarlyRead) -> None:
        run, sighting = live.run, live.sighting()
        proof = sighting and ownership.trusts(run, read, sighting)
        if not sighting or not proof or (run.lock_id and proof == run.id_proof):
            return
        self._recount(live)  # after the sighting, so that it covers every signal before it
        if ownership.trusts(run, read, sighting):
            first = not run.lock_id
            run.lock_id, run.id_proof, live.wants_id = read.holder.id, proof, proof != "firm"
            self._save(live)
            if first:
                log.debug("read the lock's ID", id=read.holder.id, **subject(run))

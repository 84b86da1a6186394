"""Looking for signs of a recorded run's life, and noting the end of an orphaned engine."""

import time

from tfinit.core.liveness import Signs
from tfinit.core.process import Process
from tfinit.core.run import Record, Run
from tfinit.records.cluster import PodWatch
from tfinit.records.store import Store
from tfinit.system import host


def note_outlived(store: Store, name: str) -> None:
    """Tell a later recovery that the engine did not die with its tfinit."""
    store.save(name, store.load(name)._replace(outlived=True))


def note_end(store: Store, name: str, status: int | None, interrupts: int) -> Run:
    """Whoever sees the end of an engine that has outlived its tfinit calls this."""
    record = store.load(name)
    run = record.run
    if run.ended is None:
        interrupts, left = max(run.interrupts, interrupts), any(map(host.exists, run.providers))
        run = run._replace(ended=time.time(), status=status, interrupts=interrupts)
        run = run._replace(left_providers=left)
        store.save(name, record._replace(run=run, outlived=True))
    return run


class LifeWatch:
    """Gathers the signs of one record's run, and remembers its heartbeat between looks."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._touched: float | None = None
        self._since = 0.0  # when we first saw that heartbeat
        self._moved, self._pod = False, PodWatch()

    def look(self) -> tuple[Record, Signs]:
        record = self._store.load(self._name)
        # Processes come first, since a tfinit that is gone by now has let go of its file too.
        supervisor = host.presence(record.supervisor)
        engine = host.presence(Process(record.run.pid, record.run.born))
        if file := self._store.life_file(self._name):
            if file.touched != self._touched:
                self._moved = self._touched is not None and not file.locked
                self._touched, self._since = file.touched, time.monotonic()
            still_for = max(file.still_for, time.monotonic() - self._since)
            beats = self._moved and still_for < file.stops_in
            file = file._replace(beats=beats, still_for=still_for)
        signs = Signs(host.place(), time.time(), host.booted(), supervisor, engine, file)
        if record.pod and not (file and file.locked):
            signs = signs._replace(pod=self._pod.look(record.pod))
        return self._store.load(self._name), signs  # it is read again for any last write

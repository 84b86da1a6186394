"""What tfinit needs of a place that keeps records. Each call may hang, so none runs on the loop."""

import os
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Literal, Protocol

from tfinit.core.liveness import LifeFile, Signs, source
from tfinit.core.process import Process
from tfinit.core.risk import risk_of
from tfinit.core.run import Record, Run
from tfinit.core.settings import LEASES, Settings
from tfinit.journal.compare import Journal
from tfinit.records import private
from tfinit.records.backlog import Entry
from tfinit.records.directory import Directory
from tfinit.records.pods import PodWatch
from tfinit.records.private import PrivateDirectory
from tfinit.system import host, log, tree
from tfinit.system.portable import attempt
from tfinit.system.threads import briefly

Use = Literal["run", "recover", "status"]
FOR_HOME = 2.0


class Store(Protocol):
    """Failures are OSError, and ValueError for a record that cannot be understood."""

    path: str  # of the directory, or ``LEASES``
    owner: str
    is_trusted: bool  # whoever can write a record may use our credentials anyway
    pause: float  # between two writes of one record, unless somebody waits for the second
    poll: float  # between two looks at one

    @property
    def fd(self) -> int | None:
        """Of our life file."""

    @property
    def files(self) -> Directory | None:
        """Where rescued state and import blocks go."""

    # Our own records

    def name_for(self, run: Run) -> str: ...

    def show_life(self) -> str:
        """Returns the life file's identity."""

    def is_beat_due(self, name: str) -> bool:
        """This one runs on the loop."""

    def beat(self, name: str) -> None: ...

    def close(self) -> None: ...

    # Anybody's

    def complaint(self) -> tuple[str, bool]:
        """Why it may be the wrong place, if it may, and whether it exists."""

    def mark_as_used(self) -> None: ...

    def names(self) -> list[str]: ...

    def backlog(self) -> list[Entry]:
        """Cheap even for thousands: no record is read."""

    def note_refusal(self, name: str) -> None:
        """A start has failed to settle it."""

    def load(self, name: str) -> Record: ...

    def save(self, name: str, record: Record) -> None: ...

    def remove(self, name: str) -> None: ...

    def claim(self, name: str) -> Callable[[], None] | None:
        """The sole right to settle a record, and how to give it up. None if somebody has it."""

    def life_file(self, name: str) -> LifeFile | None:
        """That of the tfinit which wrote the record."""

    def retire(self, name: str, warning: Record | None) -> None:
        """Remove a record, and keep this warning in its place."""

    def warnings(self) -> dict[str, Record]: ...

    def journal(self, name: str) -> Journal | None:
        """That of the record's run."""

    def tidy(self) -> None: ...


def retire(store: Store, name: str, record: Record) -> None:
    """Remove a settled record. If its state is in doubt, that is only once a warning is kept."""
    warns = risk_of(record.run).in_doubt and not record.accepted
    store.retire(name, record._replace(released=time.time()) if warns else None)
    drop_rescued(store, record)


def drop_rescued(store: Store, record: Record) -> None:
    """It holds secrets, so it goes once it has been pushed, or a person has given it up."""
    if store.files and (record.accepted or not record.run.unsaved):
        attempt(os.unlink, store.files.rescued_path(record.run))


def open_store(settings: Settings, state: str | None = None, use: Use = "run") -> Store | None:
    """``state``: the address of the only one whose Leases are of interest."""
    files = Directory(settings.state_dir) if settings.state_dir else _private_directory(state, use)
    if settings.records == "directory":
        return files
    from tfinit.records.leases import Leases

    return Leases(files, "", state, use)


def _private_directory(state: str | None, use: Use) -> Directory | None:
    """Records go to the first place with room, so one that blocks a retry may be in another."""
    usable, current = _private_places()
    if not current:
        return None
    others = usable if state else [] if use == "run" else usable[: usable.index(current)]
    for place in others:
        if place is not current and briefly(FOR_HOME, place.holds_block, state):
            return place
    return current


@cache
def _private_places() -> tuple[list[PrivateDirectory], PrivateDirectory | None]:
    # Any of them may be on a volume that hangs.
    paths = dict.fromkeys(private.places(_first_environ()))
    usable = [PrivateDirectory(one) for one in paths if briefly(FOR_HOME, private.may_use, one)]
    if not usable:
        log.warning(
            "records_unavailable",
            "there is nowhere to keep run records, so after a crash no retry is refused; "
            "name a directory with --state-dir",
        )
    with_room = (one for one in usable if briefly(FOR_HOME, one.has_room))
    return usable, next(with_room, usable[0] if usable else None)


def _first_environ() -> Mapping[str, str]:
    """That of this user's outermost tfinit, since a script may give each run a new HOME."""
    for process, launch in reversed(tree.tfinits_above()):
        is_here = not host.knows_mounts or host.shares_our_mounts(process.pid)
        if launch.environ is not None and launch.uid == os.getuid() and is_here:
            return launch.environ
    return host.own_environ()


def reopen_store(path: str, owner: str, fd: int | None, ours: Store | None) -> Store:
    """That of a dead tfinit, to go on with its records."""
    if path != LEASES:
        return Directory(path, owner, fd)
    from tfinit.records.leases import Leases

    return Leases(ours.files if ours else None, owner)


def journal_of(store: Store, name: str, record: Record, signs: Signs) -> Journal | None:
    """A dead run's. One that was not closed is whole only if the engine died with its reader."""
    journal = store.journal(name)
    if not journal or "closed" in journal.marks:
        return journal
    together = record.held_by_init and not record.outlived and source(record, signs) == "record"
    return journal if together else journal.with_gap()


def note_outlived(store: Store, name: str) -> None:
    """Tell a later recovery that the engine did not die with its tfinit."""
    store.save(name, store.load(name)._replace(outlived=True))


def note_end(store: Store, name: str, status: int | None, interrupts: int) -> Run:
    """For an engine that outlived its tfinit, by whoever saw it end."""
    record = store.load(name)
    run = record.run
    if run.ended is None:
        run = run._replace(
            ended=time.time(),
            status=status,
            interrupts=max(run.interrupts, interrupts),
            left_providers=any(map(host.exists, run.providers)),
        )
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
        # The processes first: a tfinit that is gone by now has let go of its file too.
        supervisor = host.presence(record.supervisor)
        engine = host.presence(Process(record.run.pid, record.run.born))
        if file := self._store.life_file(self._name):
            if file.touched != self._touched:
                self._moved = self._touched is not None and not file.locked
                self._touched, self._since = file.touched, time.monotonic()
            still_for = max(file.still_for, time.monotonic() - self._since)
            file = file._replace(
                beats=self._moved and still_for < file.stops_in, still_for=still_for
            )
        signs = Signs(host.place(), time.time(), host.booted(), supervisor, engine, file)
        if record.pod and not (file and file.locked):
            signs = signs._replace(pod=self._pod.look(record.pod))
        return self._store.load(self._name), signs  # whoever was seen gone has written its last

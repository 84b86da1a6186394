"""The state directory.

runs/TFINIT-RUN.json      a record
runs/TFINIT-RUN.claim     locked by whoever is settling that run
runs/TFINIT.alive         locked and touched for as long as that tfinit or its canary lives
warnings/TFINIT-RUN.json  the record of a released run whose state is in doubt
"""

import dataclasses
import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tfinit.core.liveness import HEARTBEAT, LATELY, STILL, LifeFile, Signs
from tfinit.core.run import Run
from tfinit.records.format import Record, decode, encode
from tfinit.system import log, system
from tfinit.system.files import read_small, replacing
from tfinit.system.portable import Process

WARN_FOR = 7 * 24 * 3600


def load(path: str) -> Record:
    return decode(read_small(path))


def save(path: str, record: Record, durable: bool = True) -> None:
    with replacing(path, 0o644, durable) as file:
        file.write(encode(record))


def listing(state_dir: str, suffix: str = ".json", kind: str = "runs") -> list[str]:
    folder = os.path.join(state_dir, kind)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        if kind == "runs" and not isinstance(error, FileNotFoundError):
            raise
        if not isinstance(error, FileNotFoundError):
            log.fault("read the warnings", error)
        return []
    return [os.path.join(folder, name) for name in names if name.endswith(suffix)]


def mark_as_used(state_dir: str) -> None:
    """So that an empty state directory can be told from a wrong one."""
    with suppress(OSError):
        os.makedirs(os.path.join(state_dir, "runs"), exist_ok=True)


def complaint_about(state_dir: str) -> str | None:
    if os.path.isdir(os.path.join(state_dir, "runs")):
        return None
    what = "has never been used by tfinit" if os.path.isdir(state_dir) else "does not exist"
    return f"the state directory {state_dir} {what}; check its path, and that it is mounted"


def note_end(path: str, status: int | None, interrupts: int) -> Record:
    """For an engine that outlived its tfinit, by whoever saw it end."""
    record = load(path)
    run = record.run
    if run.ended is None:
        record.outlived = True
        run.ended, run.status = time.time(), status
        run.interrupts = max(run.interrupts, interrupts)
        run.left_providers = any(map(system.exists, record.providers))
        save(path, record)
    return record


def claim(path: str) -> Callable[[], None] | None:
    """The sole right to settle a record, and how to give it up. None if somebody has it.

    It is a file of its own, because each save of the record makes a new one. Whoever may not make
    that file claims the whole folder, which the others share. Raises OSError if neither works.
    """
    name = path.removesuffix(".json") + ".claim"
    with ExitStack() as held:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        held.callback(os.close, folder)
        try:
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            return held.pop_all().close if _lock(folder, fcntl.LOCK_EX) else None
        held.callback(os.close, fd)
        with suppress(OSError):  # some network filesystems lock only files
            if not _lock(folder, fcntl.LOCK_SH):
                return None
        if not _lock(fd, fcntl.LOCK_EX) or not _leads_to(name, fd):
            return None
        held.callback(_remove, name)
        return held.pop_all().close


def _lock(fd: int, how: int) -> bool:
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _leads_to(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except FileNotFoundError:
        return False


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def retire(path: str, record: Record, warn: bool) -> None:
    """Remove a settled record. ``warn``: its lock was released with the state in doubt."""
    if warn:
        runs, name = os.path.split(path)
        with log.contained("keep a warning"):
            warning = dataclasses.replace(record, released=time.time())
            save(os.path.join(os.path.dirname(runs), "warnings", name), warning)
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def warnings(state_dir: str) -> dict[str, Record]:
    """Those that are not yet a week old."""
    found = {}
    for path in listing(state_dir, kind="warnings"):
        with suppress(OSError, ValueError):
            record = load(path)
            if time.time() - (record.released or 0) < WARN_FOR:
                found[path] = record
    return found


def tidy(state_dir: str) -> None:
    """Remove old warnings, and what dead supervisors with no record left behind."""
    for path in listing(state_dir, "", "warnings"):
        with suppress(OSError):
            if time.time() - os.stat(path).st_mtime > WARN_FOR:
                os.unlink(path)
    for path in listing(state_dir, ".claim"):
        with suppress(OSError):
            if give_up := claim(path.removesuffix(".claim")):
                give_up()
    needed = {_life_file(path) for path in listing(state_dir)}
    for path in listing(state_dir, ".tmp") + listing(state_dir, ".alive"):
        if _life_file(path) in needed:
            continue
        with suppress(OSError):
            file = _inspect(_life_file(path))
            sure = file and file.locked is False and file.shares_locks
            silent = time.time() - (file.touched if file else os.stat(path).st_mtime) > LATELY
            if sure or (silent and not (file and file.locked)):
                os.unlink(path)


class Watch:
    """Gathers the signs of one record's run, and remembers its heartbeat between looks."""

    def __init__(self, path: str) -> None:
        self._path = _life_file(path)
        self._touched: float | None = None
        self._since = 0.0  # when we first saw that heartbeat
        self._moved = False

    def signs(self, record: Record) -> Signs:
        # The processes first: a tfinit that is gone by now has let go of its file too.
        supervisor = system.presence(record.supervisor)
        engine = system.presence(Process(record.run.pid, record.run.born))
        if file := _inspect(self._path):
            if file.touched != self._touched:
                self._moved = self._touched is not None and not file.locked
                self._touched, self._since = file.touched, time.monotonic()
            still_for = time.monotonic() - self._since
            file = file._replace(beats=self._moved and still_for < STILL, still_for=still_for)
        return Signs(system.place(), time.time(), system.booted(), supervisor, engine, file)


def _life_file(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, re.split("[-.]", name.lstrip("."))[0] + ".alive")


def _identity(found: os.stat_result) -> str:
    return f"{found.st_dev}:{found.st_ino}"


def _inspect(path: str) -> LifeFile | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening makes NFS ask its server
    except OSError:
        return None
    try:
        found = os.fstat(fd)
        locked = None
        with suppress(OSError):
            locked = not _lock(fd, fcntl.LOCK_SH)
        return LifeFile(_identity(found), locked, system.shares_locks(fd), found.st_mtime)
    finally:
        os.close(fd)


class Keeper:
    """One tfinit's records and its life file. With ``name`` and ``fd``, a dead one's."""

    def __init__(self, state_dir: str, name: str = "", fd: int | None = None) -> None:
        self.state_dir, self.name, self.fd = state_dir, name or os.urandom(6).hex(), fd
        self._prefix = os.path.join(state_dir, "runs", self.name)
        me = system.look(os.getpid())
        self._me = me.process if me else Process(os.getpid(), 0)
        self._place = system.place()
        self._written: dict[str, Record] = {}
        self._kept = False
        self._beat = 0.0

    def path(self, run: Run) -> str:
        return f"{self._prefix}-{run.key}.json"

    def show_life(self) -> int:
        # While we had no record, a tfinit that could not see our lock may have tidied it away.
        if self.fd is None or not (self._written or _leads_to(self._prefix + ".alive", self.fd)):
            # Locked before it has its name, so that nobody can find it unlocked.
            with replacing(self._prefix + ".alive", 0o644, durable=False) as file:
                with suppress(OSError):  # then nobody can find it unlocked either
                    fcntl.flock(file, fcntl.LOCK_EX)
                fd = os.dup(file.fileno())
            if self.fd is not None:
                os.close(self.fd)
            self.fd = fd
        return self.fd

    def blank(self, run: Run) -> Record:
        life_file = _identity(os.fstat(self.show_life()))
        return Record(dataclasses.replace(run), self._me, self._place, life_file=life_file)

    def write(self, record: Record) -> None:
        """Bring a run's record up to date, if it is not."""
        run = record.run
        if record != self._written.get(run.key):
            # Wait for the disk only once a release could rest on it: a lost node tears the rest.
            save(self.path(run), record, durable=bool(run.seen_holding or run.probe_id))
            self._written[run.key] = record

    def misleads(self, run: Run) -> bool:
        """Whether the record on disk shows a kill, and not that its lock has been dealt with."""
        try:
            old = load(self.path(run)).run
        except (OSError, ValueError) as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError | ValueError)
        return old.died and not old.lock_id and not old.contested

    def give_up(self, record: Record) -> None:
        """Leave a run that could not be settled to a later recovery."""
        self._written.pop(record.run.key, None)
        self._kept = True
        save(self.path(record.run), dataclasses.replace(record, given_up=True))

    def retire(self, record: Record, warn: bool) -> None:
        self._written.pop(record.run.key, None)
        retire(self.path(record.run), record, warn)

    def beat(self) -> None:
        if self.fd is not None and self._written and time.monotonic() > self._beat + HEARTBEAT:
            self._beat = time.monotonic()
            os.utime(self.fd)

    def close(self) -> None:
        """A record that stays needs the life file, to show that it is not a copy."""
        if self.fd is not None and not self._kept and not self._written:
            with suppress(OSError):
                os.unlink(self._prefix + ".alive")

"""The state directory. A record's name is its path.

runs/TFINIT-RUN.json      a record
runs/TFINIT-RUN.journal   what the run did to its resources
runs/TFINIT-RUN.claim     locked by whoever is settling that run
runs/TFINIT-RUN.refused   as long in bytes as the number of starts that failed to settle it
runs/TFINIT.alive         locked and touched for as long as that tfinit or its canary lives
warnings/TFINIT-RUN.json  the record of a settled run whose state is in doubt, with its journal
imports/ID.tf             import blocks for what that state lacks
rescued/TIME-RUN.tfstate  a state that could not be uploaded
backups/ID-SERIAL.tfstate the state as a repair found it
backups/ID.repaired       that repair has ended, so a second call is no mistake
"""

import _thread
import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tfinit.core import limits, risk
from tfinit.core.liveness import LifeFile
from tfinit.core.run import Record, Run
from tfinit.records.backlog import Entry
from tfinit.records.format import decode, encode
from tfinit.records.store import Store
from tfinit.system import attempt, files, host, log

LARGEST_JOURNAL = 64 << 20


class Directory(Store):
    """With ``owner`` and ``fd``, we go on with the records and the life file of a dead tfinit."""

    is_trusted, pause, poll = True, 0.0, limits.ALERT_POLL

    def __init__(self, path: str, owner: str = "", fd: int | None = None) -> None:
        self.path, self.owner, self.fd = path, owner or os.urandom(6).hex(), fd
        self._prefix = os.path.join(path, "runs", self.owner)
        self._beaten = time.monotonic()  # when the life file was last touched
        self._making_life_file = _thread.allocate_lock()
        self.files = self

    def name_for(self, run: Run) -> str:
        return f"{self._prefix}-{run.key}.json"

    def show_life(self) -> str:
        """Returns the life file's identity."""
        path = self._prefix + ".alive"
        with self._making_life_file:
            self.make()
            # While we had no record, a tfinit that could not see our lock may have tidied it away.
            if self.fd is None or not _leads_to(path, self.fd):
                # It is locked before it has its name, so that nobody can find it unlocked.
                with files.replacing(path, 0o644, durable=False) as file:
                    attempt(fcntl.flock, file, fcntl.LOCK_EX)  # if this fails, it fails for all
                    fd = os.dup(file.fileno())
                self.fd = fd
            return _identity(os.fstat(self.fd))

    def claim_beat(self, name: str) -> bool:
        """All our runs share one life file, so only the first to ask is told so."""
        if is_due := time.monotonic() > self._beaten + limits.HEARTBEAT:
            self._beaten = time.monotonic()
        return is_due

    def beat(self, name: str) -> None:
        if self.fd is not None:
            os.utime(self.fd)

    def close(self) -> None:
        """A record that stays needs the life file, to show that it is not a copy."""
        if self.fd is not None and not any(name.startswith(self._prefix) for name in self.names()):
            attempt(os.unlink, self._prefix + ".alive")

    def make(self) -> None:
        """Before anything is written there."""
        os.makedirs(self.path, exist_ok=True)

    def mark_as_used(self) -> None:
        """So that an empty state directory can be told from a wrong one."""
        attempt(os.makedirs, os.path.join(self.path, "runs"))

    def complaint(self) -> tuple[str, bool]:
        """Why it may be the wrong one, if it may, and whether it exists."""
        if os.path.isdir(os.path.join(self.path, "runs")):
            return "", True
        exists = os.path.isdir(self.path)
        what = "has never been used by tfinit" if exists else "does not exist"
        advice = "check its path, and that it is mounted"
        return f"the state directory {self.path} {what}; {advice}", exists

    def names(self) -> list[str]:
        return self._list("runs", ".json")

    def backlog(self) -> list[Entry]:
        entries = []
        for name in self.names():
            if record := attempt(os.lstat, name):
                mark = attempt(os.lstat, _refusals_path(name))
                counts = mark and mark.st_mtime >= record.st_mtime
                refusals = (mark.st_size, mark.st_mtime) if mark and counts else ()
                entries.append(Entry(name, record.st_mtime, *refusals))
        return entries

    def note_refusal(self, name: str) -> None:
        with suppress(OSError):
            fd = os.open(_refusals_path(name), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            with open(fd, "wb") as mark:
                mark.truncate(os.fstat(fd).st_size + 1)  # this works on a full disk too

    def load(self, name: str) -> Record:
        return decode(files.read_small(name))

    def save(self, name: str, record: Record) -> None:
        # Only a record that a release could rest on is worth a wait for the disk.
        durable = any((record.run.seen_holding, record.run.probe_id, record.given_up))
        with files.replacing(name, 0o644, durable) as file:
            file.write(encode(record))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(name)
        attempt(os.unlink, _refusals_path(name))
        attempt(os.unlink, journal_path(name))

    def claim(self, name: str) -> Callable[[], None] | None:
        # The claim has a file of its own, because each save of the record makes a new one.
        # Whoever may not make that file claims the whole folder, which the others share.
        name = name.removesuffix(".json") + ".claim"
        with ExitStack() as held:
            folder = os.open(os.path.dirname(name), os.O_RDONLY)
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
            held.callback(attempt, os.unlink, name)
            return held.pop_all().close

    def life_file(self, name: str) -> LifeFile | None:
        # NFS asks its server only when a file is opened, and not for a stat.
        if (fd := attempt(os.open, _life_path(name), os.O_RDONLY | os.O_NONBLOCK)) is None:
            return None
        try:
            found, locked = os.fstat(fd), None
            with suppress(OSError):
                locked = not _lock(fd, fcntl.LOCK_SH)
            return LifeFile(_identity(found), locked, host.shares_locks(fd), found.st_mtime)
        finally:
            os.close(fd)

    def _replace_with(self, name: str, warning: Record | None) -> None:
        if warning:
            self.save(kept := os.path.join(self.path, "warnings", os.path.basename(name)), warning)
            attempt(os.replace, journal_path(name), journal_path(kept))
        self.remove(name)

    def warnings(self) -> dict[str, Record]:
        found = {}
        with log.contained("read the warnings"):
            for name in self._list("warnings", ".json"):
                with suppress(OSError, ValueError):
                    record = self.load(name)
                    if risk.is_in_force(record, time.time()):
                        found[name] = record
        return found

    def rescued_path(self, run: Run) -> str:
        return os.path.join(self.path, "rescued", f"{int(run.started)}-{run.key}.tfstate")

    def rescue(self, run: Run, source: str) -> str:
        self.make()
        with open(source, "rb") as state, files.replacing(target := self.rescued_path(run)) as copy:
            shutil.copyfileobj(state, copy)
        return target

    def journal(self, name: str) -> bytes:
        return attempt(files.read_small, journal_path(name), LARGEST_JOURNAL) or b""

    def keep_imports(self, run: Run, text: str) -> str:
        self.make()
        with files.replacing(path := os.path.join(self.path, "imports", f"{run.id}.tf")) as file:
            file.write(text.encode())
        return path

    def back_up(self, run: Run, serial: int, state: bytes) -> str:
        self.make()
        path = os.path.join(self.path, "backups", f"{run.id}-{serial}.tfstate")
        with files.replacing(path) as file:
            file.write(state)
        return path

    def note_repaired(self, run: Run) -> None:
        self.make()
        with files.replacing(os.path.join(self.path, "backups", f"{run.id}.repaired")):
            pass

    def was_repaired(self, run_id: str) -> bool:
        return f"{run_id}.repaired" in map(os.path.basename, self._list("backups", ".repaired"))

    def tidy(self) -> None:
        """Remove old warnings and backups, and what dead supervisors with no record left behind."""
        for path in self._list("backups", ""):
            with suppress(OSError):
                if os.lstat(path).st_mtime < time.time() - limits.WARNING_LIFE:
                    os.unlink(path)
        for name in self._list("warnings", ".json"):
            with suppress(OSError, ValueError):
                if not risk.is_in_force(self.load(name), time.time()):
                    self.remove(name)
        for path in self._list("runs", ".claim"):
            with suppress(OSError):
                if give_up := self.claim(path.removesuffix(".claim")):
                    give_up()
        extras, names = self._list("runs", (".refused", ".journal")), self.names()
        for path in set(extras) - {*map(_refusals_path, names), *map(journal_path, names)}:
            attempt(os.unlink, path)
        needed = set(map(_life_path, names))
        for path in self._list("runs", (".tmp", ".alive")):
            with suppress(OSError):
                if _life_path(path) not in needed and self._is_abandoned(path):
                    os.unlink(path)

    def _is_abandoned(self, path: str) -> bool:
        file = self.life_file(path)
        if file and (file.locked or (file.locked is False and file.shares_locks)):
            return not file.locked
        return time.time() - (file.touched if file else os.stat(path).st_mtime) > limits.SILENCE

    def _list(self, folder: str, suffix: str | tuple[str, ...]) -> list[str]:
        try:
            names = sorted(os.listdir(os.path.join(self.path, folder)))
        except FileNotFoundError:
            return []
        return [os.path.join(self.path, folder, name) for name in names if name.endswith(suffix)]


def _life_path(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, re.split("[-.]", name.lstrip("."))[0] + ".alive")


def journal_path(name: str) -> str:
    return name.removesuffix(".json") + ".journal"


def _refusals_path(name: str) -> str:
    return name.removesuffix(".json") + ".refused"


def _identity(found: os.stat_result) -> str:
    return f"{found.st_dev}:{found.st_ino}"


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

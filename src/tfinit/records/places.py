"""Which store a tfinit uses, and the state directory of a user who has named none.

A record says which program gets the backend's credentials, so no other user may write to that
directory.
"""

import _thread
import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from tfinit.core import limits, risk
from tfinit.core.run import Record
from tfinit.core.settings import LEASES, Settings
from tfinit.records.directory import Directory
from tfinit.records.store import Store, Use
from tfinit.system import attempt, log
from tfinit.system.threads import briefly

ROOM = 1 << 20  # for a record and the journal of some thousand resources

_choosing = _thread.allocate_lock()  # so that two threads do not both warn that there is no place


class PrivateDirectory(Directory):
    """It is not made until something is written there."""

    def make(self) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        attempt(os.mkdir, self.path, 0o700)
        if not _is_ours(self.path):
            raise OSError(errno.EACCES, "it cannot be made, or is another user's", self.path)
        os.chmod(self.path, 0o700)

    def load(self, name: str) -> Record:
        # Whoever may write to a folder above ours could have put another in its place.
        if os.lstat(name).st_uid != os.geteuid():
            raise ValueError("it was written by another user")
        return super().load(name)

    def has_room(self) -> bool:
        disk = os.statvfs(nearest(self.path))
        blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
        # A file system with no limit gives its size as 0.
        is_full = disk.f_blocks and blocks * disk.f_frsize < ROOM
        return not (is_full or (disk.f_files and not disk.f_ffree))

    def holds_block(self, state: str | None) -> bool:
        """Whether it has a run that blocks a retry on the state at that address, or on any."""
        records = list(self.warnings().values())
        for name in self.names():
            with suppress(OSError, ValueError):
                records.append(self.load(name))
        runs = (one.run for one in records if state in (None, one.run.state_address))
        return any(risk.risk_of(run).blocks_retry for run in runs)

    def complaint(self) -> tuple[str, bool]:
        return "", True

    def mark_as_used(self) -> None:
        pass


def open_store(settings: Settings, state: str | None = None, use: Use = "run") -> Store | None:
    """Call it off the loop. ``state`` is the address of the only one that is of interest."""
    files = Directory(settings.state_dir) if settings.state_dir else _default(settings, state, use)
    if settings.records == "directory":
        return files
    from tfinit.records.leases import Leases

    return Leases(files, "", state, use)


def reopen_store(path: str, owner: str, fd: int | None, ours: Store | None) -> Store:
    """That of a dead tfinit, to go on with its records."""
    if path != LEASES:
        return Directory(path, owner, fd)
    from tfinit.records.leases import Leases

    return Leases(ours.files if ours else None, owner)


def _default(settings: Settings, state: str | None, use: Use) -> Directory | None:
    """Records go to the first place with room, so one that blocks a retry may be in another."""
    with _choosing:
        usable, current = _usable(tuple(dict.fromkeys(_paths(settings.home))))
    if not current:
        return None
    others = usable if state else [] if use == "run" else usable[: usable.index(current)]
    for place in others:
        if place is not current and briefly(limits.WIND_UP, place.holds_block, state):
            return place
    return current


@cache
def _usable(paths: tuple[str, ...]) -> tuple[list[PrivateDirectory], PrivateDirectory | None]:
    # Any of them may be on a volume that hangs.
    usable = [PrivateDirectory(one) for one in paths if briefly(limits.WIND_UP, _may_use, one)]
    if not usable:
        line = "there is nowhere to keep run records, so after a crash no retry is refused; "
        line += "name a directory with --state-dir"
        log.warning("records_unavailable", line)
    with_room = (one for one in usable if briefly(limits.WIND_UP, one.has_room))
    return usable, next(with_room, usable[0] if usable else None)


def _paths(environ: Mapping[str, str]) -> list[str]:
    """In the order of preference."""
    home = environ.get("HOME") or os.path.expanduser("~")
    state_home = environ.get("XDG_STATE_HOME", "")
    base = state_home if os.path.isabs(state_home) else os.path.join(home, ".local", "state")
    found = [os.path.join(base, "tfinit")] if os.path.isabs(base) else []
    for folder in (environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        found += [os.path.join(folder, f"tfinit-{os.geteuid()}")] if os.path.isabs(folder) else []
    return found


def _may_use(path: str) -> bool:
    """Whether it is ours, or we could make it."""
    if os.path.lexists(path):
        return _is_ours(path) and is_writable(path)
    path = nearest(path)
    # With `sudo -E`, HOME is another user's, who could no longer use the folders that we made.
    return is_writable(path) and os.stat(path).st_uid in (0, os.geteuid())


def nearest(path: str) -> str:
    """Itself, or the closest folder above it that exists."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _is_ours(path: str) -> bool:
    """Another user's link to a folder of ours is not."""
    link, folder = attempt(os.lstat, path), attempt(os.stat, path)
    if not (link and folder and stat.S_ISDIR(folder.st_mode)):
        return False
    return link.st_uid == folder.st_uid == os.geteuid()


def is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)

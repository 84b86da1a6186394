"""The state directory of a user who has named none.

A record says which program gets the backend's credentials, so no other user may write there.
"""

import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from tfinit.core.risk import risk_of
from tfinit.core.run import Record
from tfinit.records.directory import Directory
from tfinit.system.portable import attempt

ROOM = 1 << 20  # for a record and the journal of some thousand resources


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
        disk = os.statvfs(_nearest(self.path))
        blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
        # A file system with no limit gives its size as 0.
        is_full = disk.f_blocks and blocks * disk.f_frsize < ROOM
        return not (is_full or (disk.f_files and not disk.f_ffree))

    def holds_block(self, state: str | None) -> bool:
        """On the state at that address, or on any."""
        records = list(self.warnings().values())
        for name in self.names():
            with suppress(OSError, ValueError):
                records.append(self.load(name))
        runs = (one.run for one in records if state in (None, one.run.state_address))
        return any(risk_of(run).blocks_retry for run in runs)

    def complaint(self) -> tuple[str, bool]:
        return "", True

    def mark_as_used(self) -> None:
        pass


def places(environ: Mapping[str, str]) -> list[str]:
    """In the order of preference."""
    home = environ.get("HOME") or os.path.expanduser("~")
    state_home = environ.get("XDG_STATE_HOME", "")
    base = state_home if os.path.isabs(state_home) else os.path.join(home, ".local", "state")
    found = [os.path.join(base, "tfinit")] if os.path.isabs(base) else []
    for folder in (environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        found += [os.path.join(folder, f"tfinit-{os.geteuid()}")] if os.path.isabs(folder) else []
    return found


def may_use(path: str) -> bool:
    """Whether it is ours, or we could make it."""
    if os.path.lexists(path):
        return _is_ours(path) and _is_writable(path)
    path = _nearest(path)
    # With `sudo -E`, HOME is another user's, who could no longer use the folders that we made.
    return _is_writable(path) and os.stat(path).st_uid in (0, os.geteuid())


def _nearest(path: str) -> str:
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


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)

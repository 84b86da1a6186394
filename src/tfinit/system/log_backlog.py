"""The lines of the log that its reader has had no room for yet. A thread writes them, in order."""

import _thread
import fcntl
import os
import select
from collections import deque
from contextlib import suppress

from tfinit.core import limits
from tfinit.system.posix import attempt, is_ready

MOST_LINES = 20_000  # beyond this the oldest go, since the newest have the verdicts
LARGEST_PIPE = 1 << 20  # that Linux allows an ordinary user


def enlarge(fd: int, more: int) -> bool:
    """True if it is a pipe, and has grown."""
    size = attempt(fcntl.fcntl, fd, fcntl.F_GETPIPE_SZ) if hasattr(fcntl, "F_GETPIPE_SZ") else None
    if not size or size >= LARGEST_PIPE:
        return False
    return bool(attempt(fcntl.fcntl, fd, fcntl.F_SETPIPE_SZ, min(size + more, LARGEST_PIPE)))


class Backlog:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self.pieces: deque[bytes] = deque(maxlen=MOST_LINES)
        self._turn, self._has_thread = _thread.allocate_lock(), False

    def put(self, line: bytes) -> None:
        with self._turn:
            size = select.PIPE_BUF  # a pipe takes this much whole, or not at all
            self.pieces += (line[at : at + size] for at in range(0, len(line), size))
            if self._write() or self._has_thread:
                return
            with suppress(RuntimeError):  # with no thread to be had, the next line tries again
                _thread.start_new_thread(self._write_all, ())
                self._has_thread = True

    def make_room(self) -> bool:
        """Enlarge a full pipe, which keeps our last lines after our exit. True if all are out."""
        with self._turn:
            if not self._write():
                enlarge(self.fd, sum(map(len, self.pieces)))
            return self._write()

    def _write(self) -> bool:
        """As much as there is room for. True if nothing is left."""
        try:
            while self.pieces and is_ready(
                self.fd, select.POLLOUT | select.POLLERR | select.POLLHUP
            ):
                self.pieces[0] = self.pieces[0][os.write(self.fd, self.pieces[0]) :]
                if not self.pieces[0]:
                    self.pieces.popleft()
        except BlockingIOError:
            pass
        except OSError:  # its reader is gone
            self.pieces.clear()
        return not self.pieces

    def _write_all(self) -> None:
        while self._has_thread:
            is_ready(self.fd, select.POLLOUT, limits.HEARTBEAT)
            with self._turn:
                if self._write():
                    self._has_thread = False
                    return

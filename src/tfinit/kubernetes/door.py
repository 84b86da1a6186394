"""The socket on which a supervisor hears from ``tfinit prestop``.

To connect is to ask for a stop. The supervisor answers with one byte when the engines and their
locks are settled, and learns from the hang-up that the hook has returned.
"""

import _socket  # `socket` itself would add milliseconds to every launch
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from tfinit.process import system
from tfinit.process.loop import Loop


class Door:
    def __init__(self, loop: Loop, on_call: Callable[[], None]) -> None:
        self.callers: dict[int, _socket.socket] = {}
        self.unanswered: set[int] = set()
        self._loop, self._on_call = loop, on_call
        if address := system.address(f"stop-{os.getpid()}"):
            self._listener = _socket.socket(_socket.AF_UNIX)
            self._listener.setblocking(False)
            self._listener.bind(address)
            self._listener.listen()
            loop.watch(self._listener.fileno(), self._accept)

    def answer(self) -> None:
        while self.unanswered:
            with suppress(OSError):
                self.callers[self.unanswered.pop()].send(b".")

    def _accept(self) -> None:
        fd, _ = self._listener._accept()  # type: ignore[attr-defined]
        caller = _socket.socket(fileno=fd)
        pid, uid = _peer(caller)
        # Only for those who could as well have sent us a signal.
        if not pid or uid not in (0, os.getuid()):
            caller.close()
            return
        self.callers[fd] = caller
        self.unanswered.add(fd)
        self._loop.watch(fd, lambda: self._hang_up(fd))
        self._on_call()

    def _hang_up(self, fd: int) -> None:
        self._loop.unwatch(fd)
        self.unanswered.discard(fd)
        self.callers.pop(fd).close()


def knock(pid: int) -> _socket.socket | None:
    """Ask the process to stop, if it is a supervisor."""
    if address := system.address(f"stop-{pid}"):
        line = _socket.socket(_socket.AF_UNIX)
        if line.connect_ex(address) == 0 and _peer(line)[0] == pid:
            return line
        line.close()
    return None


def _peer(line: _socket.socket) -> tuple[int, int]:
    credentials = line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid

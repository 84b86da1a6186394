"""The sockets on which a supervisor hears from ``tfinit prestop``, and from a tfinit above it.

For ``prestop``, to connect is to ask for a stop. The supervisor answers with one byte when the
engines and their locks are settled, and learns from the hang-up that the hook has returned.
"""

import _socket  # `socket` itself would add milliseconds to every launch
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from tfinit.system import system
from tfinit.system.loop import Loop

STOPPING, NESTING = ("stop", _socket.SOCK_STREAM), ("nest", _socket.SOCK_SEQPACKET)


class Door:
    def __init__(self, loop: Loop, on_call: Callable[[], None]) -> None:
        self.callers: dict[int, _socket.socket] = {}
        self.unanswered: set[int] = set()
        self._loop, self._on_call = loop, on_call
        listen(loop, STOPPING, self._admit)

    def answer(self) -> None:
        while self.unanswered:
            with suppress(OSError):
                self.callers[self.unanswered.pop()].send(b".")

    def _admit(self, fd: int) -> None:
        self.callers[fd] = _socket.socket(fileno=fd)
        self.unanswered.add(fd)
        self._loop.watch(fd, lambda: self._hang_up(fd))
        self._on_call()

    def _hang_up(self, fd: int) -> None:
        self._loop.unwatch(fd)
        self.unanswered.discard(fd)
        self.callers.pop(fd).close()


def listen(loop: Loop, purpose: tuple[str, int], admit: Callable[[int], None]) -> None:
    def accept() -> None:
        caller = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        pid, uid = peer(caller)
        # Only for those who could as well have sent us a signal.
        admit(caller.detach()) if pid and uid in (0, os.getuid()) else caller.close()

    if address := system.address(f"{purpose[0]}-{os.getpid()}"):
        listener = _socket.socket(_socket.AF_UNIX, purpose[1])
        listener.setblocking(False)
        listener.bind(address)
        listener.listen()
        loop.watch(listener.fileno(), accept)


def call(pid: int, purpose: tuple[str, int]) -> _socket.socket | None:
    """None unless the process is a supervisor."""
    if address := system.address(f"{purpose[0]}-{pid}"):
        line = _socket.socket(_socket.AF_UNIX, purpose[1])
        line.setblocking(False)
        if line.connect_ex(address) == 0 and peer(line)[0] == pid:
            return line
        line.close()
    return None


def peer(line: _socket.socket) -> tuple[int, int]:
    credentials = line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid

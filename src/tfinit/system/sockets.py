"""Named sockets by which one tfinit finds another, given only its pid."""

import _socket  # `socket` itself would add milliseconds to every launch
import os
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress

from tfinit.core.hints import Any
from tfinit.system import host, tasks

# A tfinit listens for `prestop`, for the tfinits above it, and for news from one below that it has
# not called. The number is that of the messages' form, so that two releases do not misread them.
STOPPING, NESTING, UNASKED, KEEPER = "stop", "nest2", "news3", "keep2"
BARRING = "bar"  # it listens there only once its stop bars applies
Serve = Callable[[int], Coroutine[Any, Any, None]]


def listen(purpose: str, serve: Serve) -> None:
    if address := host.address(f"{purpose}-{os.getpid()}"):
        listen_at(address, serve)


def listen_at(address: str, serve: Serve) -> None:
    async def accept() -> None:
        while True:
            await tasks.until(fd=listener.fileno())
            with suppress(BlockingIOError, ConnectionError):
                while True:  # all that was said before the command ended is heard in the same turn
                    admit(_socket.socket(fileno=listener._accept()[0]))  # type: ignore[attr-defined]

    def admit(caller: _socket.socket) -> None:
        pid, uid = peer(caller)
        if pid and uid in (0, os.getuid()):  # they could as well have sent us a signal
            tasks.start(serve(caller.detach()), "service")
        caller.close()

    listener = _socket.socket(_socket.AF_UNIX)
    listener.setblocking(False)
    listener.bind(address)
    listener.listen()
    tasks.start(accept(), "service")


def call(pid: int, purpose: str) -> _socket.socket | None:
    """None unless the process is a supervisor."""
    if address := host.address(f"{purpose}-{pid}"):
        line = _socket.socket(_socket.AF_UNIX)
        line.setblocking(False)
        if line.connect_ex(address) == 0 and peer(line)[0] == pid:
            return line
        line.close()
    return None


def is_keeper(pid: int) -> bool:
    return tell(pid, KEEPER, "hello")


def tell(pid: int, purpose: str, *message: object) -> bool:
    """One message, as a ``Channel`` reads it. False if that process does not listen."""
    if line := call(pid, purpose):
        import json

        with suppress(OSError):
            line.send(json.dumps(message).encode() + b"\n")
        line.close()
    return line is not None


def peer(line: _socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    credentials = line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid

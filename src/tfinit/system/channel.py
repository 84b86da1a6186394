"""A line between two of our processes, for messages in JSON. Sending never waits.

The kernel closes a line when the process at its other end dies, however that happens. This is how
each of our processes learns that a tfinit has died.
"""

import _socket  # `socket` itself would add a quarter of a megabyte to the shield's front
import json
import os
import select
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfinit.core import limits
from tfinit.system import spawn, tasks
from tfinit.system.posix import attempt, is_ready

_RIGHTS = _socket.SOL_SOCKET, _socket.SCM_RIGHTS
# A shorter message is a request, which must not come late. A longer one is news, such as a verdict.
NEWS, MOST_UNSENT = 512, 16 << 20  # bytes


class Channel:
    def __init__(self, fd: int) -> None:
        self.fd, self.open = fd, True
        self.received_fds: list[int] = []
        self.end = _socket.socket(fileno=fd)
        self.end.setblocking(False)
        self._partial, self._unsent = b"", bytearray()
        self._sent_fds: set[int | None] = {None}

    def send(self, *message: object, fd: int | None = None) -> bool:
        """True if it has gone out. If there is no room, news follows later, and a request never.

        The descriptor goes along, unless it has before.
        """
        data = json.dumps(message).encode() + b"\n"
        rights = [] if fd in self._sent_fds else [(*_RIGHTS, struct.pack("i", fd))]
        try:
            sent = 0 if self._unsent else self.end.sendmsg([data], rights)
        except BlockingIOError:
            sent = 0
        except OSError:
            return False
        if sent:
            self._sent_fds.add(fd)
        if sent < len(data) and (sent or len(data) > NEWS) and len(self._unsent) < MOST_UNSENT:
            if not self._unsent:
                tasks.start(self._send_later(), "record")  # so our exit waits for it, for a while
            self._unsent += data[sent:]
        return sent == len(data)

    async def _send_later(self) -> None:
        with suppress(OSError):
            while self._unsent and await tasks.pause(limits.POLL):
                with suppress(BlockingIOError):
                    del self._unsent[: self.end.send(self._unsent)]
        self._unsent.clear()

    def receive(self, seconds: float = 0) -> list[list[Any]]:
        """All that has arrived. It blocks for up to ``seconds`` until there is something."""
        if seconds:
            is_ready(self.fd, select.POLLIN | select.POLLHUP, seconds)
        while self.open:
            try:
                data, rights, _, _ = self.end.recvmsg(1 << 16, _socket.CMSG_LEN(4))
            except BlockingIOError:
                break
            except OSError:
                data, rights = b"", []
            for (fd,) in (struct.unpack("i", packed) for _, _, packed in rights if packed):
                os.set_inheritable(fd, False)
                self.received_fds.append(fd)
            self._partial, self.open = self._partial + data, bool(data)
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    async def listen(self, handle: Callable[..., object]) -> None:
        """Until the other side is gone."""
        try:
            while True:
                for message in self.receive():
                    handle(*message)
                if not self.open:
                    break
                await tasks.until(lambda: not self.open, fd=self.fd)
        finally:
            self.open = False
            self.end.close()

    def hang_up(self) -> None:
        attempt(self.end.shutdown, _socket.SHUT_RDWR)


def fork_with_line(child: Callable[[Channel], int | None]) -> tuple[int, Channel]:
    """Start a process that has the other end of the returned line."""
    ours, theirs = _socket.socketpair()

    def begin() -> int | None:
        ours.close()
        return child(Channel(theirs.detach()))

    try:
        return spawn.fork(begin), Channel(ours.detach())
    finally:
        theirs.close()

"""JSON messages between two of our processes. Sending never waits."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfinit.system import tasks


class Channel:
    def __init__(self, fd: int) -> None:
        self.fd, self.open = fd, True
        self.received_fds: list[int] = []
        self.end = socket.socket(fileno=fd)
        self.end.setblocking(False)
        self._partial = b""
        self._sent_fds: set[int] = set()

    def send(self, *message: object, fd: int | None = None) -> bool:
        """The descriptor goes along, unless it has before."""
        data, fds = json.dumps(message).encode() + b"\n", [] if fd is None else [fd]
        with suppress(OSError):
            if socket.send_fds(self.end, [data], list({*fds} - self._sent_fds)) == len(data):
                self._sent_fds.update(fds)
                return True
            self.end.shutdown(socket.SHUT_WR)  # nothing that follows half a line could be read
        return False

    def receive(self) -> list[list[Any]]:
        """All that has arrived."""
        while self.open:
            try:
                data, fds, _, _ = socket.recv_fds(self.end, 1 << 16, 1)
            except BlockingIOError:
                break
            except OSError:
                data, fds = b"", []
            for fd in fds:
                os.set_inheritable(fd, False)
            self.received_fds += fds
            self._partial, self.open = self._partial + data, bool(data)
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    async def listen(self, handle: Callable[..., object]) -> None:
        """Until the other side is gone."""
        try:
            while self.open:
                await tasks.until(lambda: not self.open, fd=self.fd)
                for message in self.receive():
                    handle(*message)
        finally:
            self.open = False
            self.end.close()

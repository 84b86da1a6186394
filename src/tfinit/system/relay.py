"""A pipe in place of a socket on our output, as a Node parent gives us.

Another process's socket cannot be reopened, so no spare end of one could be held. A helper process
copies the pipe to the socket. It outlives us for as long as anything still writes.
"""

import os
import select
import socket
from contextlib import suppress

from tfinit.system import host, log, tasks
from tfinit.system.portable import attempt, is_ready
from tfinit.system.spawn import close_all_but, fork

TO_EXIT = 0.1  # unless a daemon still has the pipe


class Relay:
    def __init__(self, fds: list[int]) -> None:
        """``fds`` all lead to one socket."""
        self._fds, self._socket, self._status = fds, os.dup(fds[0]), list[int]()
        reader, writer = os.pipe()
        self._line, theirs = socket.socketpair()
        with theirs:
            helper = fork(lambda: _copy(reader, self._socket, theirs.fileno()))
        tasks.helpers()[helper] = self._status
        for fd in fds:
            os.dup2(writer, fd)
        os.close(reader)
        os.close(writer)

    async def finish(self) -> None:
        """A container's end would take the helper with it. And our parent may not reap it."""
        for fd in self._fds:
            os.dup2(self._socket, fd)
        log.reopen()
        with suppress(OSError):
            self._line.send(b".")
            await tasks.until(fd=self._line.fileno())
        await tasks.until(lambda: self._status, TO_EXIT)


def start(fds: list[int]) -> list[Relay]:
    """For those of these sockets that are half of a pair. The journal's, for one, has a name."""
    by_socket: dict[int, list[int]] = {}
    for fd in fds:
        with socket.socket(fileno=os.dup(fd)) as end:
            is_stream = (end.family, end.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
            if is_stream and not end.getsockname() and attempt(end.getpeername) == "":
                by_socket.setdefault(os.fstat(fd).st_ino, []).append(fd)
    return [Relay(same) for same in by_socket.values()]


def leave_behind(source: int, target: int) -> None:
    """A helper that goes on copying after our exit."""
    fork(lambda: _copy(source, os.dup(target)))


def _copy(source: int, target: int, line: int = -1) -> None:
    """Ends with the last writer or the reader, whom the pipe's writers then find gone."""
    close_all_but([source, target, line])
    host.retitle("relay")
    poll = select.poll()
    for fd, event in ((source, select.POLLIN), (line, select.POLLIN), (target, 0)):
        if fd >= 0:
            poll.register(fd, event)
    while target not in (ready := dict(poll.poll())):
        if source in ready:
            if not (data := os.read(source, 1 << 20)):
                return
            while data:
                is_ready(target, select.POLLOUT, 3600)
                with suppress(BlockingIOError):
                    data = data[os.write(target, data) :]
        if line in ready:  # and all that was written before that is out
            poll.unregister(line)
            os.close(line)

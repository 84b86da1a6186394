"""Keeping an engine alive when the reader of its output is gone or stuck.

An engine dies of SIGPIPE whatever it inherited, and its first act on an interrupt is to write. So
we hold a spare end of each pipe that it writes to, and read from that only when nobody else will.
Holding it hides the real reader's departure from ``poll``; inotify still reports the close.
Only Linux can open another process's pipe, so elsewhere none is held and inotify is not called.
"""

import ctypes
import os
import select
import stat
import struct
import time
from contextlib import suppress
from math import inf

from tfinit.system import host, tasks
from tfinit.system.portable import is_ready

libc = ctypes.CDLL(None)

IN_CLOSE_NOWRITE = 0x10
UNREAD_FOR = 0.05  # after a reader closed, output that lies this long has no other


class Pipe:
    def __init__(self, key: tuple[int, int], fd: int, watch: int, reader_closed: bool) -> None:
        self.key, self.fd, self.watch = key, fd, watch
        self.reader_closed = reader_closed
        self.users = 0
        self.unread_since = inf
        self.draining: tasks.Task | None = None

    def drain(self) -> None:
        self.draining = self.draining or tasks.start(tasks.discard(self.fd), "service")


class Pipes:
    def __init__(self) -> None:
        self._pipes: dict[tuple[int, int], Pipe] = {}
        self._inotify = -1

    def hold(self, pid: int) -> list[Pipe]:
        held = []
        for path in filter(None, (host.descriptor_path(pid, fd) for fd in (1, 2))):
            with suppress(OSError):
                found = os.stat(path)
                if stat.S_ISFIFO(found.st_mode):
                    key = found.st_dev, found.st_ino
                    pipe = self._pipes[key] = self._pipes.get(key) or self._open(key, path)
                    pipe.users += 1
                    held.append(pipe)
        return held

    def let_go(self, pipes: list[Pipe]) -> None:
        while pipes:
            pipe = pipes.pop()
            pipe.users -= 1
            if not pipe.users:
                del self._pipes[pipe.key]
                if pipe.watch >= 0:
                    libc.inotify_rm_watch(self._inotify, pipe.watch)
                if pipe.draining:
                    pipe.draining.cancel()
                os.close(pipe.fd)

    def unblock(self, pipes: list[Pipe]) -> bool:
        """Discard the output of those that are full, from now on. True if any was."""
        full = [pipe for pipe in pipes if not (pipe.draining or is_ready(pipe.fd, select.POLLOUT))]
        for pipe in full:
            pipe.drain()
        return bool(full)

    def reader_lost(self) -> bool:
        """True, once, for a pipe that nobody reads. Call it every few hundredths of a second."""
        lost = False
        for pipe in list(self._pipes.values()):
            if pipe.draining or not pipe.reader_closed or not is_ready(pipe.fd, select.POLLIN):
                pipe.unread_since = inf
                continue
            pipe.unread_since = min(pipe.unread_since, time.monotonic())
            if time.monotonic() > pipe.unread_since + UNREAD_FOR:
                pipe.drain()
                lost = True
        return lost

    def _open(self, key: tuple[int, int], path: str) -> Pipe:
        # For writing too, so that our own close is not taken for a reader's by another tfinit.
        writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            watch = self._watch(writer)
            no_reader = is_ready(writer, select.POLLERR)
            if watch < 0 and not no_reader:
                # Never to learn of the reader's end would turn a SIGPIPE into a hang.
                raise OSError("inotify is not available")
            return Pipe(key, os.open(path, os.O_RDWR | os.O_NONBLOCK), watch, no_reader)
        finally:
            os.close(writer)

    def _watch(self, fd: int) -> int:
        if self._inotify < 0:
            self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._inotify < 0:
                return -1
            tasks.start(self._read_closes(), "service")
        path = b"/proc/self/fd/%d" % fd
        return int(libc.inotify_add_watch(self._inotify, path, IN_CLOSE_NOWRITE))

    async def _read_closes(self) -> None:
        while True:
            await tasks.until(fd=self._inotify)
            events = struct.iter_unpack("iIII", os.read(self._inotify, 4096))
            closed = {watch for watch, mask, _, _ in events if mask & IN_CLOSE_NOWRITE}
            for pipe in self._pipes.values():
                pipe.reader_closed |= pipe.watch in closed

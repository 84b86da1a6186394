"""Keeping an engine alive when the reader of its output is gone or stuck.

An engine dies of SIGPIPE whatever it inherited, and its first act on an interrupt is to write. So
we hold a spare end of each pipe that it writes to, and read from that only when nobody else will.
Holding it hides the real reader's departure from ``poll``; inotify still reports the close.
"""

import os
import select
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from tfinit.system import system
from tfinit.system.loop import Loop

UNREAD_FOR = 0.05  # after a reader closed, output that lies this long has no other


class Pipe:
    def __init__(self, key: tuple[int, int], fd: int) -> None:
        self.key = key
        self.fd = fd
        self.users = 0
        self.watch = -1
        self.reader_closed = False
        self.unread_since = inf
        self.draining = False


class Pipes:
    def __init__(self, loop: Loop, on_reader_lost: Callable[[], None]) -> None:
        self._loop = loop
        self._on_reader_lost = on_reader_lost
        self._pipes: dict[tuple[int, int], Pipe] = {}
        self._inotify = -1

    def hold(self, pid: int) -> list[Pipe]:
        held = []
        for path in filter(None, (system.descriptor_path(pid, fd) for fd in (1, 2))):
            with suppress(OSError):
                found = os.stat(path)
                if stat.S_ISFIFO(found.st_mode):
                    key = found.st_dev, found.st_ino
                    pipe = self._pipes[key] = self._pipes.get(key) or self._open(key, path)
                    pipe.users += 1
                    held.append(pipe)
        return held

    def let_go(self, pipes: list[Pipe]) -> None:
        for pipe in pipes:
            pipe.users -= 1
            if not pipe.users:
                del self._pipes[pipe.key]
                if pipe.watch >= 0:
                    system.unwatch_reader(self._inotify, pipe.watch)
                self._loop.close(pipe.fd)

    def unblock(self, pipes: list[Pipe]) -> bool:
        """Discard the output of those that are full, from now on. True if any was."""
        full = [pipe for pipe in pipes if is_full(pipe)]
        for pipe in full:
            self._drain(pipe)
        return bool(full)

    def check(self) -> None:
        """Called every few hundredths of a second."""
        for pipe in list(self._pipes.values()):
            if pipe.draining or not pipe.reader_closed or not _ready(pipe.fd, select.POLLIN):
                pipe.unread_since = inf
                continue
            pipe.unread_since = min(pipe.unread_since, time.monotonic())
            if time.monotonic() > pipe.unread_since + UNREAD_FOR:
                self._drain(pipe)
                self._on_reader_lost()

    def _open(self, key: tuple[int, int], path: str) -> Pipe:
        # For writing too, so that our own close is not taken for a reader's by another tfinit.
        writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            watch = self._watch(writer)
            no_reader = _ready(writer, select.POLLERR)
            if watch < 0 and not no_reader:
                # Never to learn of the reader's end would turn a SIGPIPE into a hang.
                raise OSError("inotify is not available")
            pipe = Pipe(key, os.open(path, os.O_RDWR | os.O_NONBLOCK))
        finally:
            os.close(writer)
        pipe.watch, pipe.reader_closed = watch, no_reader
        return pipe

    def _watch(self, fd: int) -> int:
        if self._inotify < 0:
            self._inotify = system.open_reader_watch()
            if self._inotify < 0:
                return -1
            self._loop.watch(self._inotify, self._read_closes)
        return system.watch_reader(self._inotify, fd)

    def _read_closes(self) -> None:
        closed = system.closed_readers(self._inotify)
        for pipe in self._pipes.values():
            pipe.reader_closed |= pipe.watch in closed

    def _drain(self, pipe: Pipe) -> None:
        def discard() -> None:
            with suppress(BlockingIOError):
                os.read(pipe.fd, 1 << 16)

        pipe.draining = True
        self._loop.watch(pipe.fd, discard)


def is_full(pipe: Pipe) -> bool:
    return not pipe.draining and not _ready(pipe.fd, select.POLLOUT)


def _ready(fd: int, event: int) -> bool:
    poll = select.poll()
    poll.register(fd, event)
    return any(events & event for _, events in poll.poll(0))

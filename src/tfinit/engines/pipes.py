"""Keeping an engine alive that has no tap of ours, when the reader of its output is gone or stuck.

An engine dies of SIGPIPE whatever it inherited, and its first act on an interrupt is to write. So
we hold a spare end of each pipe that it writes to, and read from that only when nobody else will.
Holding it hides the real reader's departure from ``poll``. inotify tells that some reader has
closed; whether another is left is checked when output lies unread. Only Linux can open another
process's pipe, so elsewhere none is held.
"""

import os
import select
import signal
import stat
import struct
import time
from contextlib import suppress
from math import inf

from tfinit.core import limits
from tfinit.system import attempt, host, linux, tasks, tree
from tfinit.system.posix import if_spare, is_ready, terminal_group
from tfinit.system.threads import off_loop

IN_CLOSE_NOWRITE = 0x10
# A spare is open for writing too, so that another tfinit does not take our close for a reader's.
# O_APPEND means nothing to a pipe, and marks this end as a spare.
SPARE = os.O_RDWR | os.O_NONBLOCK | os.O_APPEND
KEPT = 1 << 16


class Pipe:
    def __init__(self, name: str, fd: int, watch: int, in_doubt: bool) -> None:
        self.name, self.fd, self.watch = name, fd, watch
        self.in_doubt = in_doubt  # it may have no reader
        self.writers: list[int] = []
        self.unread_since = self.lost_at = inf
        self.discarded = b""  # the last of the output that we have discarded
        self.draining: tasks.Task | None = None

    @property
    def full(self) -> bool:
        return not (self.draining or is_ready(self.fd, select.POLLOUT))

    @property
    def is_in_trouble(self) -> bool:
        """Its reader is gone, or may be and has left output unread."""
        return self.lost_at < inf or (self.in_doubt and is_ready(self.fd, select.POLLIN))

    def drain(self) -> None:
        self.draining = self.draining or tasks.start(self._discard(), "service")

    async def _discard(self) -> None:
        while True:
            self.discarded = (self.discarded + (attempt(os.read, self.fd, KEPT) or b""))[-KEPT:]
            await tasks.until(fd=self.fd)


class Pipes:
    def __init__(self) -> None:
        self._pipes: dict[str, Pipe] = {}
        self._inotify = -1

    async def hold(self, pid: int, held: list[Pipe]) -> None:
        """Add that process's output pipes to ``held``."""
        for path in filter(None, (host.descriptor_path(pid, fd) for fd in (1, 2))):
            with suppress(OSError):
                if await _is_pipe(path, name := os.readlink(path)):
                    pipe = self._pipes[name] = self._pipes.get(name) or self._open(name, path)
                    pipe.writers.append(pid)
                    held.append(pipe)

    def let_go(self, pid: int, pipes: list[Pipe]) -> None:
        while pipes:
            pipe = pipes.pop()
            pipe.writers.remove(pid)
            if not pipe.writers:
                del self._pipes[pipe.name]
                if pipe.watch >= 0:
                    linux.libc("inotify_rm_watch", self._inotify, pipe.watch)
                if pipe.draining:
                    pipe.draining.cancel()
                os.close(pipe.fd)

    def unblock(self, pipes: list[Pipe]) -> bool:
        """Discard the output of those that are full, from now on. True if any was."""
        full = [pipe for pipe in pipes if pipe.full]
        for pipe in full:
            pipe.drain()
        return bool(full)

    def check_readers(self, alive: set[int]) -> None:
        """Call it every few hundredths of a second, with the writers that live."""
        now = time.monotonic()
        for pipe in list(self._pipes.values()):
            if pipe.draining or not pipe.in_doubt or not is_ready(pipe.fd, select.POLLIN):
                pipe.unread_since = inf
            elif pipe.unread_since == inf:
                pipe.unread_since = now
            elif now > pipe.unread_since + limits.ALERT_POLL:
                pipe.in_doubt, pipe.unread_since = pipe.watch < 0, now + limits.HEARTBEAT
                if not _has_reader(pipe, alive.intersection(pipe.writers)):
                    pipe.lost_at = now
                    pipe.drain()

    def _open(self, name: str, path: str) -> Pipe:
        writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            watch = self._watch(writer)
            in_doubt = watch < 0 or is_ready(writer, select.POLLERR)
            if (fd := if_spare(os.open(path, SPARE))) is None:
                raise OSError("no descriptor to spare")
            return Pipe(name, fd, watch, in_doubt)
        finally:
            os.close(writer)

    def _watch(self, fd: int) -> int:
        if self._inotify < 0:
            self._inotify = linux.libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
            if self._inotify < 0:
                return -1
            tasks.start(self._read_closes(), "service")
        path = b"/proc/self/fd/%d" % fd
        return linux.libc("inotify_add_watch", self._inotify, path, IN_CLOSE_NOWRITE)

    async def _read_closes(self) -> None:
        while True:
            await tasks.until(fd=self._inotify)
            events = struct.iter_unpack("iIII", os.read(self._inotify, 4096))
            closed = {watch for watch, mask, _, _ in events if mask & IN_CLOSE_NOWRITE}
            for pipe in self._pipes.values():
                if pipe.watch in closed:
                    pipe.in_doubt, pipe.unread_since = True, inf


async def _is_pipe(path: str, name: str) -> bool:
    if not name.startswith("/"):
        return name.startswith("pipe:")
    with tasks.within(limits.DISK_HANG):
        return stat.S_ISFIFO((await off_loop(os.stat, path)).st_mode)


def _has_reader(pipe: Pipe, writers: set[int]) -> bool:
    other_spares = False
    for pid in set(host.pids()) - {os.getpid()}:
        for fd, name in host.descriptors(pid).items():
            if name == pipe.name and (flags := host.open_flags(pid, fd)) is not None:
                if flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR | os.O_APPEND:
                    other_spares = True
                elif flags & os.O_ACCMODE != os.O_WRONLY:
                    return True
    if other_spares:  # they would pass for a reader, so the kernel cannot be asked
        return pipe.watch < 0 and host.in_container()
    return _kernel_has_reader(pipe, writers)


def _kernel_has_reader(pipe: Pipe, writers: set[int]) -> bool:
    """The kernel knows of readers that we cannot see, but we have to let go of our end to ask."""
    ours = [name for fd, name in host.descriptors(os.getpid()).items() if fd != pipe.fd]
    inherited = pipe.name in (*ours, *host.descriptors(1).values())
    if pipe.name.startswith("pipe:") and not inherited:
        return False  # all its readers would be in sight
    parents = tree.look_at(info.parent for info in tree.look_at(writers))
    if terminal_group() is not None or any(info.name in tree.FOLLOWERS for info in parents):
        return False  # the writers have to be paused meanwhile, and their parent would act on that
    writer = os.open(f"/proc/self/fd/{pipe.fd}", os.O_WRONLY | os.O_NONBLOCK)
    try:
        for pid in writers:
            attempt(os.kill, pid, signal.SIGSTOP)
        deadline = time.monotonic() + limits.ANSWER
        while not all(map(host.is_stopped, writers)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        os.dup2(writer, pipe.fd, inheritable=False)
        has_reader = not is_ready(writer, select.POLLERR)
        spare = os.open(f"/proc/self/fd/{writer}", SPARE)
        os.dup2(spare, pipe.fd, inheritable=False)
        os.close(spare)
        return has_reader
    finally:
        for pid in writers:
            attempt(os.kill, pid, signal.SIGCONT)
        os.close(writer)

"""A pipe or pseudo-terminal of our own in front of a child's output, and the copying from it.

An engine dies of SIGPIPE when its output has no reader, so as its parent we become that reader.
Threads do the copying, because a write to the real output can block, and making that descriptor
non-blocking would change it for everyone who shares it. Where the copying has to outlast us, it is
handed to a helper process.
"""

import _socket
import errno
import fcntl
import os
import select
import stat
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from tfinit.core import limits
from tfinit.system import host, log, spawn, tasks
from tfinit.system.channel import Channel, fork_with_line
from tfinit.system.posix import attempt, is_ready
from tfinit.system.threads import wake_loop

CAPACITY = 256 << 10  # of the pipe
AHEAD = 1 << 20  # how far we read ahead of a slow reader
# In a flood of short lines, waking for each would cost more than the copying does.
FLOOD, REST = 50, limits.POLL / 2
threading.excepthook = lambda it: log.fault("copy the output", it.exc_value or OSError())


class Spool:
    """Writes in order, from a thread. After a failure it discards."""

    def __init__(self, fd: int) -> None:
        self.fd, self.size, self.error = fd, 0, 0
        self.is_awaited = False  # if so, the loop is woken when all is written
        self._chunks: deque[bytes] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, daemon=True).start()

    def put(self, data: bytes) -> None:
        with self._changed:
            self._chunks.append(data)
            self.size += len(data)
            self._changed.notify_all()

    def wait_until_below(self, size: int, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.size < size, seconds)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = self._chunks.popleft()
            self._write(memoryview(data))
            with self._changed:
                self.size -= len(data)
                self._changed.notify_all()
            if self.is_awaited and not self.size:
                wake_loop()

    def _write(self, data: memoryview) -> None:
        while data and self.error not in (errno.EPIPE, errno.ECONNRESET):
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:
                is_ready(self.fd, select.POLLOUT, limits.FOREVER)
            except OSError as error:  # a full disk may have room again for the next
                self.error = error.errno or errno.EIO
                return wake_loop()


class Tap:
    spool: Spool

    def __init__(self, fds: list[int]) -> None:
        """``fds`` all lead to one file. The child is to get ``inlet`` in their place."""
        self.fds, self._is_terminal = fds, os.isatty(fds[0])
        self.observe: Callable[[bytes], object] = bool  # gets b"" when we have to stop reading
        self.glance: Callable[[bytes], object] = bool  # as that, but it may fail
        self._reading, self._is_finished = threading.Lock(), False
        self.source, self.inlet = os.openpty() if self._is_terminal else os.pipe()
        os.set_blocking(self.source, False)
        if self._is_terminal:
            modes = termios.tcgetattr(self.inlet)
            modes[1] &= ~termios.OPOST  # the real terminal does that
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self.resize()
        elif hasattr(fcntl, "F_SETPIPE_SZ"):
            attempt(fcntl.fcntl, self.source, fcntl.F_SETPIPE_SZ, CAPACITY)

    @property
    def has_lost_reader(self) -> bool:
        return self.spool.error in (errno.EPIPE, errno.ECONNRESET)

    @property
    def is_at_end(self) -> bool:
        """No writer is left, and nothing unread."""
        if not is_ready(self.source, select.POLLHUP):
            return False
        with suppress(OSError):
            return not any(fcntl.ioctl(self.source, termios.FIONREAD, bytes(4)))
        return True

    def close_inlet(self) -> None:
        if self.inlet >= 0:
            os.close(self.inlet)
        self.inlet = -1

    def resize(self) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self.source, termios.tcgetwinsize(self.fds[0]))

    def start(self) -> None:
        """Raises RuntimeError if there are no threads to be had."""
        self.spool = Spool(self.fds[0])
        threading.Thread(target=self._copy, daemon=True).start()

    def catch_up(self) -> None:
        """Take in all that has been written so far, however slow the reader."""
        room = CAPACITY
        while room > 0 and (count := self._take()):
            room -= count

    def finish(self) -> None:
        """What is written after this stays in the pipe."""
        self.catch_up()
        with self._reading:
            self._is_finished = True

    def leave_behind(self) -> None:
        """At our exit. A filter that a wrapper has started may still be writing."""
        if not self.is_at_end:
            attempt(self.hand_over)

    def hand_over(self) -> tuple[int, Channel]:
        """A helper copies from now on. It answers a message once all earlier output is out."""
        return fork_with_line(lambda line: _copy_alone(self.source, os.dup(self.fds[0]), line))

    def forked(self) -> list[int]:
        """Make it fit to be started in this new process. Returns the descriptors that it needs."""
        self.fds, self.observe, self.glance = [os.dup(self.fds[0])], bool, bool
        self._reading = threading.Lock()
        return [self.source, *self.fds]

    def _take(self) -> int | None:
        """How many bytes there were. None at the end."""
        with self._reading:
            try:
                data = b"" if self._is_finished else os.read(self.source, CAPACITY)
            except OSError as error:
                return 0 if isinstance(error, BlockingIOError) else None
            if data:
                self.observe(data)
                self.spool.put(data)
                with suppress(Exception):
                    self.glance(data)
            return len(data) or None

    def _copy(self) -> None:
        streak = 0
        while True:
            if self.spool.size >= AHEAD:
                self.observe(b"")
                self.spool.wait_until_below(AHEAD)
            streak = streak + 1 if is_ready(self.source, select.POLLIN, REST) else 0
            if not streak:
                is_ready(self.source, select.POLLIN, limits.FOREVER)
            if (count := self._take()) is None:
                return
            if streak > FLOOD and count < CAPACITY // 8 and not self._is_terminal:
                time.sleep(REST)


def in_front_of_output(wanted: Callable[[int], bool] = lambda _: True) -> list[Tap]:
    """A tap for each file that stdout and stderr lead to."""
    by_file: dict[tuple[int, int], list[int]] = {}
    with log.contained("put a pipe in front of the output"):
        for fd in filter(os.get_inheritable, (1, 2)):  # any other was closed when we started
            if wanted(fd):
                by_file.setdefault((os.fstat(fd).st_dev, os.fstat(fd).st_ino), []).append(fd)
        return [Tap(same) for same in by_file.values()]
    return []


def can_lose_reader(fd: int) -> bool:
    return stat.S_ISFIFO(mode := os.fstat(fd).st_mode) or stat.S_ISSOCK(mode)


def is_socket_pair(fd: int) -> bool:
    """A Node parent gives us one of these. A socket with a name, such as journald's, is none."""
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return False
    with closing(_socket.socket(fileno=os.dup(fd))) as end:
        is_stream = (end.family, end.type) == (_socket.AF_UNIX, _socket.SOCK_STREAM)
        return is_stream and not end.getsockname() and attempt(end.getpeername) == ""


async def replace_our_output(tap: Tap, until: Callable[[], object]) -> None:
    """Have all that we start write to a pipe, since no spare end of a socket can be held."""
    socket, status = os.dup(tap.fds[0]), list[int]()
    helper, line = tap.hand_over()
    tasks.helpers()[helper] = status
    for fd in tap.fds:
        os.dup2(tap.inlet, fd)
    tap.close_inlet()
    os.close(tap.source)
    log.reopen()
    await tasks.until(until)
    for fd in tap.fds:
        os.dup2(socket, fd)
    log.reopen()
    # The end of a container would take the helper with it, and our parent may not reap it.
    if line.send("flush"):
        await tasks.until(fd=line.fd)
    await tasks.until(lambda: status, limits.MOMENT)


def _copy_alone(source: int, target: int, line: Channel) -> None:
    """It ends with the last writer, or with the reader, whom the writers then find gone."""
    spawn.close_all_but([source, target, line.fd])
    host.retitle("relay")
    poll = select.poll()
    for fd, event in ((source, select.POLLIN), (line.fd, select.POLLIN), (target, 0)):
        poll.register(fd, event)
    while target not in (ready := dict(poll.poll())):
        if source in ready:
            if not (data := os.read(source, 1 << 20)):
                return
            while data:
                is_ready(target, select.POLLOUT, limits.FOREVER)
                with suppress(BlockingIOError):
                    data = data[os.write(target, data) :]
        if line.fd in ready:
            poll.unregister(line.fd)
            line.hang_up()

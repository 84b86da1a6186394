"""What tfinit needs from an operating system, done with psutil and POSIX alone.

``Linux`` overrides these methods with exact and cheaper ones. psutil is imported where it is
used, so that a launch on Linux does not pay for it.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import select
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from math import inf
from typing import TypeVar

from tfinit.core.events import Signal
from tfinit.core.process import Launch, Place, Presence, Process, ProcessInfo

CATCHABLE: set[int] = _signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH}
FROM_TERMINAL |= {signal.SIGTTIN, signal.SIGTTOU}

T = TypeVar("T")


def attempt(call: Callable[..., T], *arguments: object) -> T | None:
    """What the call returns, or None for an OSError."""
    try:
        return call(*arguments)
    except OSError:
        return None


def is_ready(fd: int, event: int, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(fd, event)
    return any(events & event for _, events in poll.poll(seconds * 1000))


def readable(fds: Collection[int]) -> set[int]:
    """Waits for one. Unlike ``select``, it takes any number, and passes over -1."""
    poll = select.poll()
    for fd in (fd for fd in fds if fd >= 0):
        poll.register(fd, select.POLLIN)
    return {fd for fd, _ in poll.poll()}


def terminal_group() -> int | None:
    """The foreground group of our controlling terminal, if we have one."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


class Portable:
    knows_keyboard = False  # whether `Signal.keyboard` is a fact rather than a guess
    knows_mounts = False  # whether `shares_our_mounts` can tell
    sees_processes = True

    # This process

    def own_environ(self) -> dict[str, str]:
        return dict(os.environ)

    def adopt_orphans(self) -> None:
        pass

    def signal_on_parent_death(self, number: int) -> bool:
        """False if the caller has to watch for that itself."""
        return False

    def retitle(self, title: str) -> None:
        pass

    def open_signals(self) -> int:
        """A descriptor for ``read_signals``. Every signal is blocked when this is called."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # A handler that returns from a fault loops, and we could not tell our own SIGPIPE.
        own = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
        heard = CATCHABLE - own - {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU}
        for number in heard:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, heard)
        return reader

    def read_signals(self, fd: int) -> list[Signal]:
        return [
            Signal(number, number in FROM_TERMINAL and terminal_group() == os.getpgrp(), True)
            for number in attempt(os.read, fd, 256) or b""
        ]

    def place(self) -> Place:
        return Place(os.uname().nodename, str(round(self.booted())), "")

    def booted(self) -> float:
        import psutil

        return psutil.boot_time()

    def spare_memory(self) -> float:
        """Bytes that this container may still use."""
        return inf

    def shares_locks(self, fd: int) -> bool:
        """Whether this file's filesystem is known to show every process the same locks."""
        return False

    # Other processes

    def presence(self, process: Process) -> Presence:
        if info := self.look(process.pid):
            return "alive" if info.process == process else "gone"
        if self._zombie(process.pid):
            return "hidden" if self._has_threads(process.pid) else "gone"
        try:
            os.kill(process.pid, 0)  # needs no descriptor, and no right to look
        except ProcessLookupError:
            return "gone"
        except OSError:
            pass
        return "hidden"

    def exists(self, process: Process) -> bool:
        """Whether it is seen alive, or dead and not yet collected."""
        return self.presence(process) == "alive" or self._zombie(process.pid) == process

    def _zombie(self, pid: int) -> Process | None:
        import psutil

        with suppress(psutil.Error):
            if (found := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
                return Process(pid, round(found.create_time() * 1000))
        return None

    def _has_threads(self, pid: int) -> bool:
        """Its first thread can be a zombie while others still run."""
        return False

    def open_executable(self, pid: int) -> int | None:
        """A descriptor for the program that it runs, whatever becomes of the file's name."""
        return None

    def pids(self) -> list[int]:
        import psutil

        return psutil.pids()

    def forks(self) -> object:
        """A value that changes when a process or thread is created; None if there is none."""
        return None

    def child_finder(self) -> Callable[[int], Collection[int]]:
        """A function from a pid to its children, good for one walk of the tree."""
        children: dict[int | None, list[int]] = {}
        for pid in self.pids():
            children.setdefault(self._parent_of(pid), []).append(pid)
        return lambda pid: children.get(pid, ())

    def _parent_of(self, pid: int) -> int | None:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(pid).ppid()
        return None

    def look(self, pid: int) -> ProcessInfo | None:
        import psutil

        with suppress(psutil.Error):
            found = psutil.Process(pid)
            if found.status() == psutil.STATUS_ZOMBIE:
                return None
            executable = ""
            with suppress(psutil.AccessDenied):
                executable = found.exe()
            with suppress(psutil.Error):  # a parent that ends just now says nothing about it
                parent = found.parent()
                if parent and (parent.cmdline(), parent.cwd()) == (found.cmdline(), found.cwd()):
                    executable = "" if parent.exe() == executable else executable
            process = Process(pid, round(found.create_time() * 1000))
            return ProcessInfo(process, found.ppid(), found.name(), executable)
        return None

    def program(self, pid: int) -> str:
        """Its executable, even if it has only forked."""
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(pid).exe()
        return ""

    def launch(self, pid: int) -> Launch | None:
        import psutil

        with suppress(psutil.Error):
            found = psutil.Process(pid)
            environ = None
            with suppress(psutil.AccessDenied):
                environ = found.environ()
            return Launch(found.cmdline(), environ, found.uids().real)
        return None

    def directory(self, pid: int) -> str | None:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(pid).cwd()
        return None

    def started_at(self, process: Process) -> float:
        """By the wall clock, and never later than the truth."""
        return process.born / 1000 - 0.001

    def started_by(self, process: Process) -> float:
        """By the wall clock, and never earlier than the truth."""
        return time.time()

    def age(self, process: Process) -> float:
        return time.time() - self.started_at(process)

    def reacts_to(self, pid: int, number: int) -> str | None:
        """``catch``, ``ignore`` or ``default``; None if we cannot tell."""
        return None

    def has_pending(self, pid: int, number: int) -> bool:
        return False

    def is_provisioner(self, engine: int, child: int) -> bool:
        return False

    def is_prompting(self, pid: int) -> bool:
        return False

    def is_writing(self, pid: int) -> bool | None:
        """Whether it is in a write to its output; None if we cannot tell."""
        return None

    def is_stopped(self, pid: int) -> bool:
        """All of its threads, or else it has ended."""
        return False

    def descriptors(self, pid: int) -> dict[int, str]:
        """What each one leads to."""
        return {}

    def open_flags(self, pid: int, fd: int) -> int | None:
        return None

    def listeners(self, pid: int) -> set[str]:
        """The listening sockets in that process's network, as ``descriptors`` has them."""
        return set()

    def open_process(self, process: Process) -> int | None:
        """A descriptor that becomes readable when the process has ended."""
        return None

    def exit_status(self, process: Process, fd: int | None) -> int | None:
        """The wait status of a process that has ended and is not our child."""
        return None

    def in_container(self) -> bool:
        return False

    def shares_our_mounts(self, pid: int) -> bool:
        return False

    def descriptor_path(self, pid: int, fd: int) -> str | None:
        """A path that opens what another process has open."""
        return None

    # Agreement between tfinits that see the same engine

    def interrupts(self, process: Process) -> int:
        """How many interrupts any tfinit has counted for this engine."""
        return sum(os.path.exists(_note(*process, nth)) for nth in (1, 2))

    def count_interrupt(self, process: Process, nth: int) -> bool:
        """Count the engine's first or second interrupt. False if that was done before."""
        try:
            open(_note(*process, nth), "x").close()
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def forget_interrupts(self, process: Process) -> None:
        for nth in (1, 2):
            attempt(os.unlink, _note(*process, nth))

    def address(self, name: str) -> str | None:
        """A Unix socket's name that needs no file."""
        return None

    def claim(self, name: str) -> Callable[[], None] | None:
        """Take a mutex that ends with its holder. Returns how to give it up; None if it is held."""
        path = _note(name)
        if (fd := attempt(os.open, path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) is None:
            return lambda: None
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.stat(path).st_ino != os.fstat(fd).st_ino:
                raise FileNotFoundError(path)  # the last holder removed it in between
        except OSError:
            os.close(fd)
            return None

        def give_up() -> None:
            attempt(os.unlink, path)
            os.close(fd)

        return give_up


def _note(*parts: object) -> str:
    name = "-".join(map(str, parts))
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f".tfinit-{os.getuid()}-{name}")

"""What tfinit needs from an operating system.

An implementation has to supply the methods that have no body. The others answer as a system does
that cannot tell, or do the job with POSIX alone.
"""

import fcntl
import os
import time
from collections.abc import Callable, Collection
from math import inf

from tfinit.core.events import Signal
from tfinit.core.hints import Literal, Protocol
from tfinit.core.process import Launch, Place, Presence, Process, ProcessInfo
from tfinit.system.posix import attempt

# When a listening socket had a caller from its own host, as an engine is and a kubelet is not.
Use = Literal["never", "lately", "now"]


class Host(Protocol):
    knows_keyboard: bool = False  # whether `Signal.keyboard` is a fact rather than a guess
    sees_processes: bool = True

    def open_signals(self) -> int:
        """A descriptor for ``read_signals``. Every signal is blocked when this is called."""

    def read_signals(self, fd: int) -> list[Signal]: ...
    def place(self) -> Place: ...
    def booted(self) -> float: ...
    def pids(self) -> list[int]: ...
    def look(self, pid: int) -> ProcessInfo | None: ...
    def launch(self, pid: int) -> Launch | None: ...

    def program(self, pid: int) -> str:
        """Its executable, even if it has only forked."""

    def directory(self, pid: int) -> str | None: ...

    def started_at(self, process: Process) -> float:
        """By the wall clock, and never later than the truth."""

    def parent_of(self, pid: int) -> int | None: ...
    def _zombie(self, pid: int) -> Process | None: ...

    def own_environ(self) -> dict[str, str]:
        return dict(os.environ)

    def adopt_orphans(self) -> None:
        return None

    def signal_on_parent_death(self, number: int) -> bool:
        """False if the caller has to watch for that itself."""
        return False

    def retitle(self, title: str) -> None:
        return None

    def spare_memory(self) -> float:
        """Bytes that this container may still use."""
        return inf

    def usage(self, pid: int) -> tuple[float, int]:
        """A process's seconds of CPU, and its bytes that no file backs. Zeros if not known."""
        return 0.0, 0

    def shares_locks(self, fd: int) -> bool:
        """Whether this file's filesystem is known to show every process the same locks."""
        return False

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

    def _has_threads(self, pid: int) -> bool:
        """Its first thread can be a zombie while others still run."""
        return False

    def open_executable(self, pid: int) -> int | None:
        """A descriptor for the program that it runs, whatever becomes of the file's name."""
        return None

    def forks(self) -> object:
        """A value that changes when a process or thread is created; None if there is none."""
        return None

    def child_finder(self) -> Callable[[int], Collection[int]]:
        """A function from a pid to its children, good for one walk of the tree."""
        children: dict[int | None, list[int]] = {}
        for pid in self.pids():
            children.setdefault(self.parent_of(pid), []).append(pid)
        return lambda pid: children.get(pid, ())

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

    def is_idle(self, pid: int) -> bool:
        """Whether none of its threads is at work, or waiting for a core or a disk."""
        return False

    def descriptors(self, pid: int) -> dict[int, str]:
        """What each one leads to."""
        return {}

    def open_flags(self, pid: int, fd: int) -> int | None:
        return None

    def listeners(self, pid: int) -> dict[str, Use]:
        """The listening sockets in that process's network, as ``descriptors`` has them."""
        return {}

    def open_process(self, process: Process) -> int | None:
        """A descriptor that becomes readable when the process has ended."""
        return None

    def exit_status(self, process: Process, fd: int | None) -> int | None:
        """The wait status of a process that has ended and is not our child."""
        return None

    def in_container(self) -> bool:
        return False

    def mounts_of(self, pid: int) -> str:
        """The name of its mount namespace. It is empty if we cannot tell."""
        return ""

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

"""Small things that are the same on every POSIX system: descriptors, signals and the terminal."""

import _signal  # type: ignore[import-not-found]
import os
import resource
import select
import signal
from collections.abc import Callable, Collection
from contextlib import suppress

from tfinit.core.hints import TypeVar

CATCHABLE: set[int] = _signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH}
FROM_TERMINAL |= {signal.SIGTTIN, signal.SIGTTOU}

JOB_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
DESCRIPTORS_FOR_WORK = 24  # to look at processes, import, start a probe and write a record

_first_limit: list[tuple[int, int]] = []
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


def give_terminal(group: int) -> None:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), group)


def stop_ourselves(number: int, target: int) -> None:
    """Stop as our child has, since the shell that waits for a job watches only us.

    With nobody to continue us (as PID 1, or in an orphaned group) the kernel discards the signal.
    """
    handler = signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    os.kill(target, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(number, handler)


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        _first_limit.append((soft, hard))


def restore_limit() -> None:
    """Call it in a fork, so that the new program gets the limit that we were started with."""
    with suppress(OSError, ValueError, IndexError):
        resource.setrlimit(resource.RLIMIT_NOFILE, _first_limit[0])


def check_descriptors() -> None:
    """Raises OSError if no file can be opened, since /proc would then seem to be empty."""
    try:
        os.close(os.open("/", os.O_RDONLY))
    except PermissionError:
        pass
    except OSError:
        raise_limit()
        os.close(os.open("/", os.O_RDONLY))


def if_spare(fd: int | None) -> int | None:
    """A new descriptor that we can do without; it is closed again if few are left."""
    if fd is None or fd + DESCRIPTORS_FOR_WORK < resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        return fd
    os.close(fd)
    return None

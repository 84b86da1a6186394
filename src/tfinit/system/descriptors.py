"""Not running out of file descriptors, without which we cannot even look at a process."""

import os
import resource
from contextlib import suppress

FOR_WORK = 24  # to look, to import, to start a probe and to write a record

_first_limit: list[tuple[int, int]] = []


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        _first_limit.append((soft, hard))


def restore_limit() -> None:
    """In a fork, for a program that would inherit ours."""
    with suppress(OSError, ValueError, IndexError):
        resource.setrlimit(resource.RLIMIT_NOFILE, _first_limit[0])


def check() -> None:
    """Raises OSError if no file can be opened, which must not be taken for there being none."""
    try:
        os.close(os.open("/", os.O_RDONLY))
    except PermissionError:
        pass
    except OSError:
        raise_limit()
        os.close(os.open("/", os.O_RDONLY))


def if_spare(fd: int | None) -> int | None:
    """A new descriptor that we can do without; it is closed again if few are left."""
    if fd is None or fd + FOR_WORK < resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        return fd
    os.close(fd)
    return None

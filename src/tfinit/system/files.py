"""Files that are whole or absent, and somewhere private to put them."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import BinaryIO

from tfinit.system.posix import attempt
from tfinit.system.threads import acquire, in_background

_ROOM = 1 << 16  # for what a hook or an engine is given, or writes, in a scratch directory


@contextmanager
def replacing(path: str, mode: int = 0o600, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it has been written without an error."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda file, flags: os.open(file, flags, mode)) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        attempt(os.unlink, draft)


@contextmanager
def scratch(secrets: Mapping[str, str] = {}) -> Iterator[str]:
    """A private directory in the first place with room. ``secrets`` are its files, by path."""
    for place in filter(None, ("/dev/shm", os.environ.get("TMPDIR"), "/tmp", "/var/tmp")):
        with ExitStack() as cleanup:
            try:
                folder = tempfile.mkdtemp(prefix="tfinit-", dir=place)
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                for name, text in secrets.items():
                    _hide(os.path.join(folder, name), text, cleanup)
                with tempfile.TemporaryFile(dir=folder) as trial:
                    trial.write(bytes(_ROOM))
            except OSError:
                continue
            yield folder
            return
    raise OSError(errno.ENOSPC, "no room for a scratch directory")


async def scratch_off_loop(secrets: Mapping[str, str]) -> AbstractContextManager[str]:
    """A ``scratch`` that is made and removed off the loop."""

    @contextmanager
    def made(folder: str) -> Iterator[str]:
        try:
            yield folder
        finally:
            in_background(cleanup.close)

    cleanup = ExitStack()
    make = partial(cleanup.enter_context, scratch(secrets))
    return made(await acquire(make, give_back=lambda _: cleanup.close()))


def _hide(path: str, text: str, cleanup: ExitStack) -> None:
    """Make ``path`` a link into our memory, so that not even SIGKILL leaves the text behind."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(AttributeError, OSError):  # without memfd or /proc, it is an ordinary file
        fd = os.memfd_create("tfinit")
        cleanup.callback(os.close, fd)
        link = f"{os.path.realpath('/proc/self')}/fd/{fd}"
        if os.lstat(link).st_uid == os.geteuid():  # or our children could not follow it
            os.symlink(link, path)
    with open(path, "w") as file:
        file.write(text)


def read_small(path: str, limit: int = 1 << 20) -> bytes:
    """The start of a file."""
    with _opened(path) as file:
        return file.read(limit) or b""


def pour(path: str, take: Callable[[bytes], object]) -> None:
    """A file of any size, piece by piece."""
    with _opened(path) as file:
        while data := file.read(1 << 16):
            take(data)


def _opened(path: str) -> BinaryIO:
    """A FIFO in its place cannot make us wait."""
    return open(path, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK))

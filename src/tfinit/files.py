"""Files that are whole or absent, and somewhere private to put them."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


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
        with suppress(OSError):
            os.unlink(draft)


@contextmanager
def scratch() -> Iterator[str]:
    """A private directory, in memory if possible: what goes into it can hold credentials."""
    try:
        folder = tempfile.mkdtemp(prefix="tfinit-", dir="/dev/shm")
    except OSError:
        folder = tempfile.mkdtemp(prefix="tfinit-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_small(path: str, limit: int = 1 << 20) -> bytes:
    """The start of a file. A FIFO in its place cannot make us wait."""
    with open(path, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK)) as file:
        return file.read(limit) or b""

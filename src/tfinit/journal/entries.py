"""A journal on disk: a line of JSON for each entry, in a file that is only appended to."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import get_args

from tfinit.core.address import is_address
from tfinit.journal.compare import Action, Journal, Mark, Step
from tfinit.system.files import read_small
from tfinit.system.portable import attempt

HEAD = b'{"journal": 1}\n'
LARGEST = 64 << 20


def encode(entries: Iterable[Step | Mark]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def create(path: str, entries: bytes) -> int:
    """Returns a descriptor to append to. A journal that is cut short shows as torn."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    if os.write(fd, HEAD + entries) < len(HEAD + entries):
        os.ftruncate(fd, 0)
    return fd


def note_gap(path: str) -> None:
    """Its run goes on unread. If even that cannot be written, it must not be believed at all."""
    with suppress(FileNotFoundError):
        try:
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
                file.write(encode(["gap"]))
        except OSError:
            os.unlink(path)


def bounded(journal: Journal, most: int) -> bytes:
    """What is under way comes first, then what was created last."""
    order = sorted(journal.steps, key=lambda step: (not step.done, step.action == "create"))[::-1]
    lines = [encode([step]) for step in order]
    kept = [
        line for line, size in zip(lines, accumulate(map(len, lines)), strict=True) if size < most
    ]
    marks = journal.marks if len(kept) == len(lines) else journal.with_gap().marks
    return b"".join([HEAD, *reversed(kept), encode(sorted(marks))])


def load(path: str) -> Journal | None:
    return decode(attempt(read_small, path, LARGEST) or b"")


def decode(data: bytes) -> Journal | None:
    if not data.startswith(HEAD):
        return None
    return Journal.of(map(_entry, data[len(HEAD) :].splitlines()))


def _entry(line: bytes) -> Step | Mark:
    with suppress(ValueError, TypeError, RecursionError):
        given: Mark = json.loads(line)
        if given in get_args(Mark):
            return given
        step = Step(*json.loads(line))
        has_ids = all(one is None or type(one) is str for one in (step.id, step.old_id))
        if is_address(step.address) and step.action in get_args(Action) and has_ids:
            return step
    return "gap"

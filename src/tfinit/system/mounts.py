"""What is mounted where, as Linux lists it for this process."""

import os
import re
from contextlib import suppress

from tfinit.core.hints import NamedTuple


class Mount(NamedTuple):
    id: str
    source: str  # the folder that it shows, within its own file system
    point: str
    kind: str


def listed() -> list[Mount]:
    """One that hides another comes after it. There are none without /proc."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as lines:
        return [_mount(line) for line in lines]
    return []


def _mount(line: bytes) -> Mount:
    number, _, _, source, point, *rest = line.split(b" ")
    return Mount(*map(_text, (number, source, point, rest[rest.index(b"-") + 1])))


def _text(field: bytes) -> str:
    """The kernel writes a blank in a name as an octal number."""
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda it: bytes([int(it[1], 8)]), field)
    return os.fsdecode(field)

"""Looking for a text in another process's memory. Linux lets its ancestors of the same user."""

import re
from contextlib import suppress

_PIECE = 1 << 20
_HEAP = r"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[anon:.*|\[heap\])?$"


def has(pid: int, text: bytes) -> bool:
    """False also if we may not look. Nothing of what is read is kept. Call it off the loop."""
    with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            regions = re.findall(_HEAP, maps.read())
        for start, end in ((int(start, 16), int(end, 16)) for start, end in regions):
            with suppress(OSError):  # it has been unmapped meanwhile
                for at in range(start, end, _PIECE):
                    memory.seek(at)
                    if text in memory.read(min(_PIECE + len(text), end - at)):
                        return True
    return False


def may_read(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0):
        return True
    return False

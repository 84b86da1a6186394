"""What ``apply PLAN`` takes from the saved plan: its backend, and what kind of plan it is.

A plan is a zip file whose ``tfplan`` is a protobuf message; the backend's settings in it are
MessagePack. No command prints them, and the init takes no dependency for a few fields.
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

PLAN_CHANGES, PLAN_BACKEND, PLAN_MODE = 3, 13, 17
CHANGE_REASON, TAINTED = 12, b"\x01"
DESTROY, REFRESH_ONLY = b"\x01", b"\x02"
BACKEND_TYPE, BACKEND_CONFIG, BACKEND_WORKSPACE = 1, 2, 3
LARGEST = 1 << 28


class Plan(NamedTuple):
    backend: str
    config: dict[str, Any]
    workspace: str
    adds_nothing: bool
    replaces_taint: bool


def read(path: str) -> Plan:
    """Raises ValueError, as for an encrypted plan."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("tfplan") as plan:
            message = plan.read(LARGEST)
        fields = dict(_fields(message))
        backend = dict(_fields(fields[PLAN_BACKEND]))
        config = _unpack(io.BytesIO(dict(_fields(backend[BACKEND_CONFIG]))[1]))
        kind, workspace = (backend[n].decode() for n in (BACKEND_TYPE, BACKEND_WORKSPACE))
        adds_nothing = fields.get(PLAN_MODE) in (DESTROY, REFRESH_ONLY)
        changes = (value for number, value in _fields(message) if number == PLAN_CHANGES)
        replaces_taint = any((CHANGE_REASON, TAINTED) in _fields(one) for one in changes)
        return Plan(kind, dict(config), workspace, adds_nothing, replaces_taint)
    except (
        *(OSError, LookupError, TypeError, EOFError, RuntimeError, OverflowError),
        *(struct.error, zlib.error, zipfile.BadZipFile),
    ) as error:
        raise ValueError("not a readable plan") from error


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with its number. A small integer is one byte."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, kind = divmod(_varint(stream), 8)
        if kind == 0:
            start = stream.tell()
            _varint(stream)
            yield number, message[start : stream.tell()]
        else:
            yield number, stream.read(_varint(stream) if kind == 2 else {1: 8, 5: 4}[kind])


_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {0xC4: ("bytes", "B"), 0xC5: ("bytes", "H"), 0xC6: ("bytes", "I")}
_SIZED |= {0xD9: ("text", "B"), 0xDA: ("text", "H"), 0xDB: ("text", "I")}
_SIZED |= {0xDC: ("list", "H"), 0xDD: ("list", "I"), 0xDE: ("map", "H"), 0xDF: ("map", "I")}


class _Type(str):
    """JSON that precedes the value of a setting which can have any type."""


def _unpack(stream: io.BytesIO) -> Any:
    def number(code: str) -> Any:
        return struct.unpack(">" + code, stream.read(struct.calcsize(">" + code)))[0]

    tag = number("B")
    if tag < 0x80 or tag >= 0xE0:
        return tag if tag < 0x80 else tag - 0x100
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _NUMBERS:
        return number(_NUMBERS[tag])
    if tag >= 0xC0:
        kind, size = _SIZED[tag][0], number(_SIZED[tag][1])
    elif tag >= 0xA0:
        kind, size = "text", tag & 0x1F
    else:
        kind, size = "list" if tag >= 0x90 else "map", tag & 0x0F
    if kind == "text":
        return stream.read(size).decode()
    if kind == "bytes":
        return _Type(stream.read(size).decode())
    if kind == "list":
        items = [_unpack(stream) for _ in range(size)]
        if size == 2 and isinstance(items[0], _Type):  # as the directory's own file has it
            return {"type": json.loads(items[0]), "value": items[1]}
        return items
    return {_unpack(stream): _unpack(stream) for _ in range(size)}

"""The backend that is stored in a saved plan, which ``apply PLAN`` uses in place of its own.

A plan is a zip file whose ``tfplan`` is a protobuf message; the backend's settings in it are
MessagePack. No command prints them, and the init takes no dependency for three fields.
"""

import io
import json
import struct
import zipfile
import zlib
from typing import Any

PLAN_BACKEND = 13
BACKEND_TYPE, BACKEND_CONFIG, BACKEND_WORKSPACE = 1, 2, 3
LARGEST = 1 << 28


def backend_of(path: str) -> tuple[str, dict[str, Any], str]:
    """Type, settings and workspace. Raises ValueError, as for an encrypted plan."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("tfplan") as plan:
            backend = _field(plan.read(LARGEST), PLAN_BACKEND)
        config = _unpack(io.BytesIO(_field(_field(backend, BACKEND_CONFIG), 1)))
        kind, workspace = (_field(backend, n).decode() for n in (BACKEND_TYPE, BACKEND_WORKSPACE))
        return kind, dict(config), workspace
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


def _field(message: bytes, wanted: int) -> bytes:
    stream = io.BytesIO(message)
    while True:
        number, kind = divmod(_varint(stream), 8)
        if kind == 0:
            _varint(stream)
            continue
        value = stream.read(_varint(stream) if kind == 2 else {1: 8, 5: 4}[kind])
        if number == wanted:
            return value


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

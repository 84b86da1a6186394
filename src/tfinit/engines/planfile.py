"""What ``apply PLAN`` takes from the saved plan: its backend, and what kind of plan it is.

A plan is a zip file whose ``tfplan`` is a protobuf message; the backend's settings in it are
MessagePack. No command prints them.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack  # type: ignore[import-untyped]

PLAN_VARIABLES, PLAN_CHANGES, PLAN_BACKEND, PLAN_MODE = 2, 3, 13, 17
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
    variables: tuple[str, ...]  # the names of those that were given a value


def read(path: str) -> Plan:
    """Raises ValueError, as for an encrypted plan."""
    try:
        file = path if os.path.isfile(path) else ""  # a pipe is left for the engine to read
        with zipfile.ZipFile(file) as archive, archive.open("tfplan") as plan:
            message = plan.read(LARGEST)
        fields = dict(_fields(message))
        backend = dict(_fields(fields[PLAN_BACKEND]))
        config = msgpack.unpackb(dict(_fields(backend[BACKEND_CONFIG]))[1], list_hook=_with_type)
        kind, workspace = (backend[n].decode() for n in (BACKEND_TYPE, BACKEND_WORKSPACE))
        adds_nothing = fields.get(PLAN_MODE) in (DESTROY, REFRESH_ONLY)
        changes = (value for number, value in _fields(message) if number == PLAN_CHANGES)
        replaces_taint = any((CHANGE_REASON, TAINTED) in _fields(one) for one in changes)
        pairs = (value for number, value in _fields(message) if number == PLAN_VARIABLES)
        names = tuple(sorted(dict(_fields(pair))[1].decode() for pair in pairs))
        return Plan(kind, dict(config), workspace, adds_nothing, replaces_taint, names)
    except (
        *(OSError, LookupError, TypeError, EOFError, RuntimeError, OverflowError),
        *(msgpack.UnpackException, zlib.error, zipfile.BadZipFile),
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


def _with_type(items: list[Any]) -> Any:
    """A setting that can have any type is a pair of that type, in JSON, and its value."""
    if len(items) == 2 and isinstance(items[0], bytes):  # as the directory's own file has it
        return {"type": json.loads(items[0]), "value": items[1]}
    return items

"""A lock's description of its holder, as engines print it and servers send it."""

import json
import re
from datetime import datetime

from tfinit.core.holder import Holder, is_id

_FIELDS = ("ID", "Who", "Operation", "Version", "Created")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d(?:\.\d+)?) ?(Z|UTC|[+-]\d\d:?\d\d)")


def from_output(output: str) -> Holder | None:
    """The first ``Lock Info:`` block in an engine's output."""
    fields: dict[str, str] = {}
    block = output.partition("Lock Info:")[2]
    for name, value in re.findall(r"(?m)^[│ ]+(\w+):[ \t]*(.*?)\r?$", block):
        fields.setdefault(name, value)  # `Info` is free text, and comes last
    return _holder(fields)


def from_json(text: str) -> Holder | None:
    try:
        fields = json.loads(text)
        return _holder({name: value for name, value in fields.items() if isinstance(value, str)})
    except (ValueError, AttributeError, RecursionError):
        return None


def _holder(fields: dict[str, str]) -> Holder | None:
    *texts, created = (fields.get(name, "")[:255] for name in _FIELDS)
    lock_id, who, operation, version = texts
    return Holder(lock_id, who, operation, version, _time(created)) if is_id(lock_id) else None


def _time(text: str) -> float | None:
    if not (match := _TIME.match(text)):
        return None
    try:
        stamp = datetime.fromisoformat(f"{match[1]}T{match[2]}{match[3].replace('UTC', 'Z')}")
        return stamp.timestamp() if 1970 < stamp.year < 3000 else None
    except ValueError:
        return None

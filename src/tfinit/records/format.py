"""The format that a record is stored in, and that nested tfinits speak.

The tables below are format 2. Renaming an attribute elsewhere must not change what is on disk, so
each field is listed with the check that its value has to pass.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from tfinit import backends
from tfinit.core import address, settings
from tfinit.core.backend import Backend
from tfinit.core.holder import Holder, is_id
from tfinit.core.pod import Pod
from tfinit.core.process import Place, Process
from tfinit.core.reasons import Detailed, Why
from tfinit.core.run import Host, IdProof, NoJournal, Record, Repair, Run
from tfinit.core.untracked import (
    Action,
    Created,
    Doubled,
    InFlight,
    Named,
    Replaced,
    Unread,
    Untracked,
)
from tfinit.core.verdict import LockStatus, Verdict

VERSION = 2

Check = Callable[[Any], Any]


def _check(passes: Callable[[Any], bool]) -> Check:
    def check(value: Any) -> Any:
        if not passes(value):
            raise TypeError
        return value

    return check


def _whole(low: int, high: int) -> Check:
    return _check(lambda value: type(value) is int and low <= value < high)


def _optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def _each(check: Check) -> Check:
    return lambda values: tuple(map(check, _check(lambda given: type(given) is list)(values)))


def _one_of(literal: Any) -> Check:
    return _check(get_args(literal).__contains__)


def _table(*rows: tuple[str, Check]) -> dict[str, Check]:
    return {name: check for names, check in rows for name in names.split()}


def _fields(table: Mapping[str, Check], given: Any) -> dict[str, Any]:
    return {name: check(given[name]) for name, check in table.items()}


_SWITCH = _check(lambda value: type(value) is bool)
_TEXT = _check(lambda value: type(value) is str and "\0" not in value)
_TIME = _check(lambda value: type(value) in (int, float) and 0 <= value < 2**33)
_PID, _TICKS = _whole(1, 2**31), _whole(0, 2**53)


def _process(pair: Any) -> Process:
    pid, born = pair
    return Process(_PID(pid), _TICKS(born))


def _backend(given: Any) -> Backend:
    # The settings are filtered again, since a record must not bring in any but an address.
    fingerprint = {name: _TEXT(part) for name, part in given["marks"].items()}
    return backends.of(_TEXT(given["type"]), given["settings"], fingerprint)


def _row(kind: Callable[..., Any], *checks: Check) -> Check:
    return lambda given: kind(*(check(one) for check, one in zip(checks, given, strict=True)))


_ADDRESS, _ID = _check(address.is_address), _optional(_TEXT)
_UNTRACKED = _table(
    ("created", _each(_row(Created, _ADDRESS, _ID))),
    ("in_flight", _each(_row(InFlight, _ADDRESS, _one_of(Action)))),
    ("replaced", _each(_row(Replaced, _ADDRESS, _ID, _TEXT))),
    ("tainted unprovisioned", _each(_row(Named, _ADDRESS))),
    ("doubled", _each(_row(Doubled, _ADDRESS, _TEXT))),
    ("imports", _optional(_TEXT)),
    ("unread", _optional(_one_of(Unread))),
    ("compared complete were_absent has_blocks", _SWITCH),
    ("omitted", _whole(0, 2**31)),
)
_REPAIR = _table(
    ("pushed has_mended is_done", _SWITCH),
    ("absent imported", _each(_ADDRESS)),
    ("found", lambda given: {_ADDRESS(at): _TEXT(mark) for at, mark in given.items()}),
    ("moves", lambda given: {_ADDRESS(old): _ADDRESS(new) for old, new in given.items()}),
)
_RUN = _table(
    ("pid", _PID),
    ("born", _TICKS),
    ("executable operation version workspace", _TEXT),
    ("directory data_dir unsaved", _optional(_TEXT)),
    ("started", _TIME),
    ("seen_holding interrupted forced ended", _optional(_TIME)),
    ("who", _each(_TEXT)),
    ("backend", _optional(_backend)),
    ("lock_id probe_id", _optional(_check(is_id))),
    ("id_proof", _one_of(IdProof)),
    ("interrupts parallelism", _whole(0, 2**31)),
    ("status", _optional(_whole(0, 2**16))),
    ("why_no_journal", _optional(_one_of(NoJournal))),
    ("seen_on", _optional(_one_of(Host))),
    ("unlocked", _optional(_SWITCH)),
    ("serial", _optional(_whole(-1, 2**64))),
    ("repair", _optional(lambda given: Repair(**_fields(_REPAIR, given)))),
    ("locking detailed_exit_code backend_guessed clock_stepped contested unlock_sent", _SWITCH),
    ("lost_providers left_providers read_only unsearched adds_nothing overruled", _SWITCH),
    ("variables", _each(_TEXT)),
)
# These fields joined format 2 later, so a record may lack them.
_RUN_UNLESS_GIVEN: dict[str, Any] = {"why_no_journal": None, "unlocked": None, "seen_on": None}
_RUN_UNLESS_GIVEN |= {"unsearched": False, "adds_nothing": False, "overruled": False}
_RUN_UNLESS_GIVEN |= {"variables": [], "parallelism": 10, "serial": None, "repair": None}
_UNTRACKED_UNLESS_GIVEN: dict[str, Any] = {"tainted": [], "unprovisioned": [], "doubled": []}
_UNTRACKED_UNLESS_GIVEN |= {"were_absent": False, "has_blocks": True, "unread": None}
_PROCESSES: dict[str, Check] = {"members": _each(_process), "providers": _each(_process)}
_NAME = _check(lambda value: bool(re.fullmatch(r"([a-z0-9][a-z0-9.-]{0,252})?", value)))
_POD = dict.fromkeys(("cluster", "namespace", "name", "uid", "container", "start"), _NAME)
_PLACE = {"machine": _TEXT, "boot": _TEXT, "namespace": _TEXT}
_RECORD = _table(
    ("supervisor", _process),
    ("place", lambda given: Place(**_fields(_PLACE, given))),
    ("life_file", _optional(_TEXT)),
    ("policy", _check(settings.POLICIES.__contains__)),
    ("held_by_init outlived given_up accepted", _SWITCH),
    ("released", _optional(_TIME)),
)


def run_to_json(run: Run) -> dict[str, Any]:
    backend = run.backend and dict(zip(("type", "settings", "marks"), run.backend, strict=True))
    fields = {name: getattr(run, name) for name in _RUN} | {"backend": backend}
    fields["repair"] = run.repair and run.repair._asdict()
    if run.untracked:
        fields["untracked"] = {name: getattr(run.untracked, name) for name in _UNTRACKED}
    return fields


def run_from_json(given: Any) -> Run:
    listed = given.get("untracked")
    untracked = listed and Untracked(**_fields(_UNTRACKED, _UNTRACKED_UNLESS_GIVEN | listed))
    return Run(**_fields(_RUN, _RUN_UNLESS_GIVEN | given), untracked=untracked or None)


def verdict_to_json(verdict: Verdict) -> list[Any]:
    lock = verdict.lock._replace(why=_plain(verdict.lock.why), life=_plain(verdict.lock.life))
    return [run_to_json(verdict.run), lock, *verdict[2:]]


def verdict_from_json(given: list[Any]) -> Verdict:
    run, (word, why, lock_id, held_by, manual, life), *rest = given
    holder = held_by and Holder(*held_by)
    lock = LockStatus(word, _reason(why), lock_id, holder, manual, _reason(life))
    return Verdict(run_from_json(run), lock, *rest)


def _plain(value: Any) -> Any:
    """A reason becomes a list of its name and its details."""
    if isinstance(value, Detailed):
        return [value.kind.name, *map(_plain, value.details)]
    return [value.name] if isinstance(value, Why) else value


def _reason(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return Detailed(Why[value[0]], tuple(map(_reason, value[1:]))) if value[1:] else Why[value[0]]


def encode(record: Record) -> bytes:
    document = {"version": VERSION, "run": run_to_json(record.run)}
    document |= {name: getattr(record, name) for name in _RECORD}
    document["from_format_1"] = False  # format 2 has this field, though no rule reads it
    document["place"] = record.place._asdict()
    document |= {name: getattr(record.run, name) for name in _PROCESSES}
    if record.pod:  # an older tfinit ignores it
        document["pod"] = {name: getattr(record.pod, name) for name in _POD}
    return json.dumps(document, indent=1).encode()


def decode(data: bytes) -> Record:
    """Raises ValueError, with a reason that is fit to show."""
    try:
        document = json.loads(data)
        version = document["version"]
        if version in (1, VERSION):
            document = _upgraded(document) if version == 1 else document
            run = run_from_json(document["run"])._replace(**_fields(_PROCESSES, document))
            pod = Pod(**_fields(_POD, document["pod"])) if document.get("pod") else None
            return Record(run, **_fields(_RECORD, document), pod=pod)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        version = None
    if type(version) is int and version > VERSION:
        raise ValueError(f"it is in format {version}, which needs a newer tfinit")
    raise ValueError("it is torn, or not a run record")


def _upgraded(old: Any) -> Any:
    run = old["run"] | {"id_proof": "firm", "probe_id": None, "unsaved": None}
    run |= dict.fromkeys(("clock_stepped", "contested", "unlock_sent", "read_only"), False)
    run["backend"] = run["backend"] and run["backend"] | {"marks": {}}
    if run["interrupts"]:  # the ID was read after the interrupt, and may be the next holder's
        run["lock_id"] = None
    if run["died_with_tfinit"]:  # a recovery guessed its end
        run["ended"] = None
    new = {"run": run, "life_file": None, "held_by_init": old["supervisor"][0] == 1}
    return old | new | {"policy": "own", "accepted": False, "released": None}

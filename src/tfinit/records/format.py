"""The format that a record is stored in, and that nested tfinits speak. Pure.

The tables below are format 2. Renaming an attribute elsewhere must not change what is on disk, so
each field is listed with the check that its value has to pass.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from tfinit.backends import base as backends
from tfinit.core import address, holder
from tfinit.core.holder import Holder
from tfinit.core.pod import Pod
from tfinit.core.process import Place, Process
from tfinit.core.run import Backend, IdProof, NoJournal, Record, Run
from tfinit.core.settings import POLICIES
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.journal.compare import Action, Created, Doubled, InFlight, Named, Replaced, Untracked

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


def _fields(table: Mapping[str, Check], given: Any) -> dict[str, Any]:
    return {name: check(given[name]) for name, check in table.items()}


_SWITCH = _check(lambda value: type(value) is bool)
_TEXT = _check(lambda value: type(value) is str and "\0" not in value)
_LOCK_ID = _check(holder.is_id)
_TIME = _check(lambda value: type(value) in (int, float) and 0 <= value < 2**33)
_PID, _TICKS = _whole(1, 2**31), _whole(0, 2**53)


def _process(pair: Any) -> Process:
    pid, born = pair
    return Process(_PID(pid), _TICKS(born))


def _backend(given: Any) -> Backend:
    # Through the allow-list again: a record must not bring in any other setting.
    address = backends.address_of(_TEXT(given["type"]), given["settings"])
    return address._replace(marks={name: _TEXT(mark) for name, mark in given["marks"].items()})


def _row(kind: Callable[..., Any], *checks: Check) -> Check:
    return lambda given: kind(*(check(one) for check, one in zip(checks, given, strict=True)))


_ADDRESS, _ID = _check(address.is_address), _optional(_TEXT)
_UNTRACKED: dict[str, Check] = {
    "created": _each(_row(Created, _ADDRESS, _ID)),
    "in_flight": _each(_row(InFlight, _ADDRESS, _check(get_args(Action).__contains__))),
    "replaced": _each(_row(Replaced, _ADDRESS, _ID, _TEXT)),
    "tainted": _each(_row(Named, _ADDRESS)),
    "unprovisioned": _each(_row(Named, _ADDRESS)),
    "doubled": _each(_row(Doubled, _ADDRESS, _TEXT)),
    "imports": _optional(_TEXT),
    "compared": _SWITCH,
    "complete": _SWITCH,
    "were_absent": _SWITCH,
    "omitted": _whole(0, 2**31),
}
_RUN: dict[str, Check] = {
    "pid": _PID,
    "born": _TICKS,
    "executable": _TEXT,
    "operation": _TEXT,
    "started": _TIME,
    "locking": _SWITCH,
    "detailed_exit_code": _SWITCH,
    "who": _each(_TEXT),
    "version": _TEXT,
    "directory": _optional(_TEXT),
    "data_dir": _optional(_TEXT),
    "workspace": _TEXT,
    "backend": _optional(_backend),
    "backend_guessed": _SWITCH,
    "seen_holding": _optional(_TIME),
    "clock_stepped": _SWITCH,
    "lock_id": _optional(_LOCK_ID),
    "id_proof": _check(lambda value: value in get_args(IdProof)),
    "probe_id": _optional(_LOCK_ID),
    "contested": _SWITCH,
    "unlock_sent": _SWITCH,
    "interrupts": _whole(0, 2**31),
    "interrupted": _optional(_TIME),
    "forced": _optional(_TIME),
    "lost_providers": _SWITCH,
    "ended": _optional(_TIME),
    "status": _optional(_whole(0, 2**16)),
    "left_providers": _SWITCH,
    "unsaved": _optional(_TEXT),
    "read_only": _SWITCH,
    "unsearched": _SWITCH,
    "why_no_journal": _optional(_check(get_args(NoJournal).__contains__)),
    "adds_nothing": _SWITCH,
    "unlocked": _optional(_SWITCH),
    "overruled": _SWITCH,
}
# These fields joined format 2 later, so a record may lack them.
_RUN_UNLESS_GIVEN: dict[str, Any] = {"why_no_journal": None, "unlocked": None}
_RUN_UNLESS_GIVEN |= {"unsearched": False, "adds_nothing": False, "overruled": False}
_UNTRACKED_UNLESS_GIVEN: dict[str, Any] = {"tainted": [], "unprovisioned": [], "doubled": []}
_UNTRACKED_UNLESS_GIVEN |= {"were_absent": False}
_PROCESSES: dict[str, Check] = {"members": _each(_process), "providers": _each(_process)}
_NAME = _check(lambda value: bool(re.fullmatch(r"([a-z0-9][a-z0-9.-]{0,252})?", value)))
_POD = dict.fromkeys(("cluster", "namespace", "name", "uid", "container", "start"), _NAME)
_PLACE = {"machine": _TEXT, "boot": _TEXT, "namespace": _TEXT}
_RECORD: dict[str, Check] = {
    "supervisor": _process,
    "place": lambda given: Place(**_fields(_PLACE, given)),
    "life_file": _optional(_TEXT),
    "held_by_init": _SWITCH,
    "policy": _check(lambda value: value in POLICIES),
    "outlived": _SWITCH,
    "given_up": _SWITCH,
    "accepted": _SWITCH,
    "released": _optional(_TIME),
}


def run_to_json(run: Run) -> dict[str, Any]:
    backend = run.backend and run.backend._asdict()
    fields = {name: getattr(run, name) for name in _RUN} | {"backend": backend}
    if run.untracked:
        fields["untracked"] = {name: getattr(run.untracked, name) for name in _UNTRACKED}
    return fields


def run_from_json(given: Any) -> Run:
    listed = given.get("untracked")
    untracked = listed and Untracked(**_fields(_UNTRACKED, _UNTRACKED_UNLESS_GIVEN | listed))
    return Run(**_fields(_RUN, _RUN_UNLESS_GIVEN | given), untracked=untracked or None)


def verdict_to_json(verdict: Verdict) -> list[Any]:
    return [run_to_json(verdict.run), *verdict[1:]]


def verdict_from_json(given: list[Any]) -> Verdict:
    run, (word, why, lock_id, held_by, manual), *rest = given
    lock = LockStatus(word, why, lock_id, held_by and Holder(*held_by), manual)
    return Verdict(run_from_json(run), lock, *rest)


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

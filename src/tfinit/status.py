"""``tfinit status``: the recorded runs, without asking any backend."""

from typing import Any

from tfinit import log
from tfinit.locks import backends
from tfinit.report import timestamp
from tfinit.runs import records
from tfinit.runs.records import Condition, Record
from tfinit.settings import Policy

_COLUMNS = ("status", "operation", "backend", "workspace", "directory", "started", "recover")


def rows(state_dir: str, policy: Policy) -> list[dict[str, Any]]:
    found = []
    for path in records.listing(state_dir):
        row: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"record": path}
        try:
            record = records.load(path)
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            found.append(row | {"status": "unreadable", "recover": f"keep {path}: {cause}"})
            continue
        run, condition = record.run, records.condition(path, record)
        row |= {"status": condition, "operation": run.operation, "workspace": run.workspace}
        row |= {"backend": run.backend and run.backend.type, "directory": run.directory}
        row |= {"started": timestamp(run.started), "recover": _plan(record, condition, policy)}
        found.append(row)
    return sorted(found, key=lambda row: row["started"] or "")


def table(found: list[dict[str, Any]]) -> str:
    if not found:
        return "No recorded runs."
    lines = [[column.upper() for column in _COLUMNS]]
    lines += [[log.printable(row[column] or "-") for column in _COLUMNS] for row in found]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plan(record: Record, condition: Condition, policy: Policy) -> str:
    run = record.run
    traits = backends.TRAITS.get(run.backend.type) if run.backend else None
    if condition == "live":
        return "leave it alone"
    if condition == "orphaned":
        return "wait for the engine"
    if not run.backend or not traits:
        return "report it: the backend is not known"
    if not backends.keeps_locks(run.backend):
        return "remove the record"
    died = run.died if run.ended else not record.outlived
    evidence = run.seen_holding and traits.names_holder and (run.lock_id or died)
    saved = run.ended and run.state(upload_failed=False) == "saved"
    if condition == "dead" and evidence and (policy == "own" or (policy == "safe" and saved)):
        return "release its lock, if that is still held"
    return "check its lock and report"

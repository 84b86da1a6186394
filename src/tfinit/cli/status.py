"""``tfinit status``: the recorded runs, without asking any backend."""

from typing import Any

from tfinit.core import backends, liveness, ownership
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.run import Record
from tfinit.core.settings import Settings
from tfinit.locks.stocktake import at_a_glance
from tfinit.outputs import messages
from tfinit.outputs.report import timestamp, untracked_as_json
from tfinit.records.store import LifeWatch, Store, journal_of
from tfinit.system import log

_RUN = ("operation", "backend", "workspace", "directory", "started")
_COLUMNS = ("status", *_RUN, "recover", "id")
_WARNING_COLUMNS = ("state", *_RUN, "released", "id")
_WARNING = "Warning: these runs' locks are gone, but their states may lack resources."
_ADVICE = "Check each state, then run: tfinit recover --accept ID"


def rows(store: Store, settings: Settings) -> list[dict[str, Any]]:
    found = []
    for path in store.names():
        row: dict[str, Any] = dict.fromkeys((*_COLUMNS, "why", "untracked"))
        row |= {"record": path, "advice": []}
        try:
            record, signs = LifeWatch(store, path).look()
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            found.append(row | {"status": "unreadable", "recover": f"keep {path}: {cause}"})
            continue
        life = liveness.judge(record, signs, settings.assume_dead_after)
        run, is_over = record.run, life.condition in ("dead", "unsure")
        if is_over and not run.untracked and (journal := journal_of(store, path, record, signs)):
            record = record._replace(
                run=run._replace(untracked=at_a_glance(run, journal).bounded())
            )
        row |= {"status": life.condition, "why": life.why}
        found.append(
            row | _about(record, is_over) | {"recover": _plan(record, signs, life, settings)}
        )
    return sorted(found, key=lambda row: row["started"] or "")


def warnings(store: Store) -> list[dict[str, Any]]:
    found = []
    for record in store.warnings().values():
        state = record.run.state(unlocked=False)
        row: dict[str, Any] = {"state": state, "why": messages.why(record.run, state)}
        row["unsaved_state"] = record.run.unsaved
        found.append(row | _about(record) | {"released": timestamp(record.released)})
    return sorted(found, key=lambda row: row["started"] or "")


def text(runs: list[dict[str, Any]], warned: list[dict[str, Any]]) -> str:
    parts = [_table(runs, _COLUMNS) if runs else "No recorded runs.", *_resources(runs)]
    if warned:
        parts += [_WARNING, _table(warned, _WARNING_COLUMNS), *_resources(warned), _ADVICE]
    return "\n\n".join(parts)


def _resources(found: list[dict[str, Any]]) -> list[str]:
    return [
        "\n  ".join([f"Run {row['id']}:", *map(log.printable, row["advice"])])
        for row in found
        if row["advice"]
    ]


def _about(record: Record, over: bool = True) -> dict[str, Any]:
    run = record.run
    row = {"id": run.id, "operation": run.operation, "backend": run.backend and run.backend.type}
    where = {"workspace": run.workspace, "directory": run.directory}
    state, lines = run.state(unlocked=False), messages.resource_lines(run)
    if over and run.in_doubt:
        lines.insert(0, f"state {state}: {messages.why(run, state)}")
    risks = {"untracked": untracked_as_json(run.untracked), "advice": lines}
    return row | where | {"started": timestamp(run.started)} | risks


def _table(found: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    lines = [[column.upper() for column in columns]]
    lines += [[log.printable(row[column] or "-") for column in columns] for row in found]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plan(record: Record, signs: Signs, life: Liveness, settings: Settings) -> str:
    run = record.run
    if life.condition == "orphaned":
        return "wait for the engine"
    if life.proof_due and life.condition == "unsure":
        return "watch its heartbeat, then settle it"
    if life.condition == "live":
        return "leave it alone"
    if not run.backend or run.backend.type not in backends.TRAITS:
        return "report it: the backend is not known"
    if not (run.locking and backends.keeps_locks(run.backend)):
        return "remove the record"
    scene = ownership.Circumstances(life.condition == "dead", liveness.source(record, signs))
    policy = record.policy_with(settings.unlock)
    if ownership.judge_end(run, scene).owner != "ours" or policy == "never":
        return "check its lock and report"
    if policy == "safe" and run.in_doubt:
        if (known := run.untracked) and known.complete and not (known.compared or known.in_flight):
            return "read its state, and keep its lock unless that has all that it created"
        return "keep its lock until it is accepted"
    return "release its lock, if that is still held"

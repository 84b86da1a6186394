"""``tfinit status``: the recorded runs, which asks no backend; and the words for ``--lock``."""

import time
from typing import Any

from tfinit.backends import base as backends
from tfinit.backends.access import Own, why_none
from tfinit.core import liveness, ownership
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.risk import risk_of
from tfinit.core.run import Record
from tfinit.core.settings import Settings
from tfinit.core.verdict import GONE_EARLIER, Verdict, why_kept
from tfinit.engines.finder import runs_in_sight
from tfinit.journal.audit import at_a_glance
from tfinit.locks.dead_run import keeps_children, way_to
from tfinit.outputs import messages
from tfinit.outputs.holders import Holding
from tfinit.outputs.report import timestamp, untracked_as_json
from tfinit.records.store import LifeWatch, Store, journal_of
from tfinit.system import host, log

_RUN = ("operation", "state_address", "started")
_COLUMNS = ("status", *_RUN, "recover", "id")
_WARNING_COLUMNS = ("state", *_RUN, "released", "id")
_WARNING = "Warning: these runs' locks are gone, but their states may lack resources."
_ADVICE = "Check each state, then run: tfinit recover --accept ID"


def rows(store: Store, settings: Settings, own: Own | None = None) -> list[dict[str, Any]]:
    found = []
    for path in store.names():
        row: dict[str, Any] = dict.fromkeys(
            (*_COLUMNS, "backend", "workspace", "directory", "why", "untracked")
        )
        row |= {"record": path, "advice": [], "blocks_retry": False}
        try:
            record, signs = LifeWatch(store, path).look()
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            found.append(row | {"status": "unreadable", "recover": f"keep {path}: {cause}"})
            continue
        life = liveness.judge(record, signs, settings.assume_dead_after)
        if is_over := life.condition in ("dead", "unsure"):
            journal = journal_of(store, path, record, signs)
            record = record._replace(run=at_a_glance(record.run, journal))
        row |= {"status": life.condition, "why": life.why}
        found.append(
            row
            | _about(record, is_over)
            | {"recover": _plan(store, record, signs, life, settings, own)}
        )
    return sorted(found, key=lambda row: row["started"] or "")


def warnings(store: Store) -> list[dict[str, Any]]:
    found = []
    for record in store.warnings().values():
        row: dict[str, Any] = {"state": risk_of(record.run).state, "why": messages.why(record.run)}
        row["unsaved_state"] = record.run.unsaved
        found.append(row | _about(record) | {"released": timestamp(record.released)})
    return sorted(found, key=lambda row: row["started"] or "")


def text(runs: list[dict[str, Any]], warned: list[dict[str, Any]]) -> str:
    parts = [_table(runs, _COLUMNS) if runs else "No recorded runs.", *_resources(runs)]
    if warned:
        parts = parts[not runs :]
        parts += [_WARNING, _table(warned, _WARNING_COLUMNS), *_resources(warned)]
    if warned or any(row["blocks_retry"] for row in runs):
        parts.append(_ADVICE)
    return "\n\n".join(parts)


def _resources(found: list[dict[str, Any]]) -> list[str]:
    return [
        f"Run {row['id']}{' blocks a retry' * row['blocks_retry']}:\n  "
        + "\n  ".join(map(log.printable, row["advice"]))
        for row in found
        if row["advice"]
    ]


def _about(record: Record, over: bool = True) -> dict[str, Any]:
    run = record.run
    row = {"id": run.id, "operation": run.operation, "backend": run.backend and run.backend.type}
    where = {
        "state_address": run.state_address,
        "workspace": run.workspace,
        "directory": run.directory,
    }
    risk, lines = risk_of(run), messages.resource_lines(run)
    if over and risk.in_doubt:
        lines.insert(0, messages.state_line(Verdict(run, GONE_EARLIER, settled=0.0)))
    risks: dict[str, Any] = {"untracked": untracked_as_json(run.untracked), "advice": lines}
    risks["blocks_retry"] = over and risk.blocks_retry
    return row | where | {"started": timestamp(run.started)} | risks


def _table(found: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    lines = [[column.upper() for column in columns]]
    lines += [[log.printable(row[column] or "-") for column in columns] for row in found]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plan(
    store: Store, record: Record, signs: Signs, life: Liveness, settings: Settings, own: Own | None
) -> str:
    """By the same rules as a recovery, supposing that the run's lock is still there."""
    if life.condition == "orphaned":
        return "wait for the engine"
    if life.proof_due and life.condition == "unsure":
        return "watch its heartbeat, then settle it"
    if life.condition == "live":
        return "leave it alone"
    environ = host.own_environ()
    run, way = way_to(store, record.run, environ, settings.engines, own)
    if not (way or store.is_trusted):
        return "leave it to the next engine on its state"
    if not run.backend or run.backend.type not in backends.TRAITS:
        return "report it: the backend is not known"
    if not (run.locking and backends.keeps_locks(run.backend)):
        return "remove the record"
    if not way:
        return f"report it: {why_none(run)}"
    run = run._replace(version=run.version or "as a recovery would read it")
    source, others = liveness.source(record, signs), runs_in_sight(settings.engines, environ)
    is_dead = life.condition == "dead" and not keeps_children(store, record, signs)
    scene = ownership.Circumstances(is_dead, source, others, doubt=way.doubt)
    owner = ownership.judge(run, ownership.lock_as_left(run), scene)
    policy = record.policy_with(settings.unlock)
    if not owner or owner.owner != "ours" or why_kept(run, "own" if policy == "safe" else policy):
        return "check its lock and report"
    if why_kept(run, policy):
        if (known := run.untracked) and known.complete and not (known.compared or known.in_flight):
            return "read its state, and keep its lock unless that has all that it created"
        return "keep its lock until it is accepted"
    return "release its lock, if that is still held"


def lock_as_json(address: str | None, holding: Holding | None) -> dict[str, Any]:
    if not holding:
        return {"state_address": address, "held": False}
    holder = holding.holder
    named = {name: getattr(holder, name) for name in ("id", "who", "operation")}
    return {
        "state_address": address,
        "held": True,
        "holder": named | {"created": timestamp(holder.created)},
        "status": holding.status,
        "why": holding.why,
        "run": holding.run_id,
        "manual_command": holding.manual,
    }


def lock_as_text(address: str | None, holding: Holding | None) -> str:
    if not holding:
        return log.printable(f"{address} is not locked.")
    holder, age = holding.holder, holding.age(time.time())
    facts = {
        "Holder": holder.who,
        "Operation": holding.operation,
        "Held for": age and f"{age}, since {timestamp(holder.created)}",
        "Lock ID": holder.id,
        "Alive?": holding.why,
    }
    lines = [f"  {name:<10} {value or 'not known'}" for name, value in facts.items()]
    lines = [f"{address} is locked.", *lines, f"{holding.advice}:", f"  {holding.manual}"]
    return "\n".join(map(log.printable, lines))

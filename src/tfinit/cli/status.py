"""``tfinit status``: the recorded runs, which asks no backend, and ``--lock``, which does."""

import json
import os
import time
from contextlib import suppress
from typing import Any

import click

from tfinit.backends import identity, workdir
from tfinit.backends.access import Located
from tfinit.core import limits, liveness, ownership
from tfinit.core.invocation import Invocation
from tfinit.core.liveness import Liveness, Signs
from tfinit.core.risk import risk_of
from tfinit.core.run import Record
from tfinit.core.settings import BadInput, Settings
from tfinit.core.stop import Stop
from tfinit.core.verdict import GONE_EARLIER, Verdict, why_kept
from tfinit.engines.directory import locate_here
from tfinit.engines.finder import runs_in_sight
from tfinit.init.supervisor import Supervisor
from tfinit.journal import compare, entries
from tfinit.locks import who_holds
from tfinit.locks.errand import Errand, keeps_children
from tfinit.outputs import messages, report, wording
from tfinit.records.life import LifeWatch
from tfinit.records.places import open_store
from tfinit.records.store import Store, Use
from tfinit.shield import lookup
from tfinit.system import host, log, tasks
from tfinit.system.threads import off_loop

_RUN = ("operation", "state_address", "started")
_COLUMNS = ("status", *_RUN, "recover", "id")
_DETAILS = ("backend", "workspace", "directory", "why", "untracked")
_WARNING_COLUMNS = ("state", *_RUN, "released", "id")
_WARNING = "Warning: these runs have left no lock of their own, but their states are in doubt."
_ADVICE = "If you have checked a state yourself, run: tfinit recover --accept ID"
_REPAIR = "To have a state mended, run this in an initialised checkout of it: "


def own_state(settings: Settings | None = None) -> Located | None:
    """That of the directory that we are in. With ``settings``, only if their records need it."""
    environ = host.own_environ()
    saved = workdir.data_path(".", environ.get("TF_DATA_DIR"), "terraform.tfstate")
    if (settings and settings.records != "kubernetes") or not os.path.exists(saved):
        return None
    is_tofus = "registry.opentofu.org" in workdir.text_of(".terraform.lock.hcl")
    names = ["tofu", "terraform"] if is_tofus else ["terraform", "tofu"]
    executable = next(filter(None, (lookup.on_path(name, environ) for name in names)), names[0])
    return locate_here(executable, Invocation("plan", locking=True), environ)


def store_for(settings: Settings, use: Use, own: Located | None) -> Store:
    if not (store := open_store(settings, own and own.run.state_address, use)):
        example = "--state-dir /var/lib/tfinit"
        raise BadInput(f"--state-dir or TFINIT_STATE_DIR is needed; write it like {example}")
    return store


def show_runs(settings: Settings, as_json: bool) -> int:
    store = store_for(settings, "status", None)
    if complaint := store.complaint()[0]:
        log.warning("records_unavailable", complaint)
    runs, warned = rows(store, settings, own_state(settings)), warnings(store)
    document = {"version": 1, "runs": runs, "warnings": warned}
    click.echo(json.dumps(document, indent=2) if as_json else text(runs, warned, store.path))
    return 0


def rows(store: Store, settings: Settings, own: Located | None = None) -> list[dict[str, Any]]:
    found, errand = [], Errand(store, host.own_environ(), Stop(settings), {}, own)
    for path in store.names():
        row: dict[str, Any] = dict.fromkeys((*_COLUMNS, *_DETAILS))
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
            journal = entries.of_dead_run(store, path, record, signs)
            record = record._replace(run=compare.at_a_glance(record.run, journal))
        row |= {"status": life.condition, "why": wording.words(life.why)}
        row["recover"] = _plan(errand, record, signs, life)
        found.append(row | _about(record, is_over))
    return sorted(found, key=lambda row: row["started"] or "")


def warnings(store: Store) -> list[dict[str, Any]]:
    found = []
    for record in store.warnings().values():
        row: dict[str, Any] = {"state": risk_of(record.run).state, "why": messages.why(record.run)}
        row["unsaved_state"] = record.run.unsaved
        found.append(row | _about(record) | {"released": report.timestamp(record.released)})
    return sorted(found, key=lambda row: row["started"] or "")


def text(runs: list[dict[str, Any]], warned: list[dict[str, Any]], store: str) -> str:
    parts = [_table(runs, _COLUMNS) if runs else "No recorded runs.", *_resources(runs)]
    if warned:
        parts = parts[not runs :]
        parts += [_WARNING, _table(warned, _WARNING_COLUMNS), *_resources(warned)]
    blocking = [row["id"] for row in runs + warned if row["blocks_retry"]]
    commands = [messages.recover_command(store, "--repair", one) for one in blocking]
    steps = [*(_REPAIR + log.printable(command) for command in commands), _ADVICE]
    parts += ["\n".join(steps)] if warned or blocking else []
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
    where = {name: getattr(run, name) for name in ("state_address", "workspace", "directory")}
    risk, lines = risk_of(run), messages.resource_lines(run)
    if over and risk.in_doubt:
        lines.insert(0, messages.state_line(Verdict(run, GONE_EARLIER, settled=0.0)))
    risks: dict[str, Any] = {"untracked": report.untracked_as_json(run.untracked), "advice": lines}
    risks["blocks_retry"] = over and risk.blocks_retry
    return row | where | {"started": report.timestamp(run.started)} | risks


def _table(found: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    lines = [[column.upper() for column in columns]]
    lines += [[log.printable(row[column] or "-") for column in columns] for row in found]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plan(errand: Errand, record: Record, signs: Signs, life: Liveness) -> str:
    """By the same rules as a recovery, supposing that the run's lock is still there."""
    if life.condition == "orphaned":
        return "wait for the engine"
    if life.proof_due and life.condition == "unsure":
        return "watch its heartbeat, then settle it"
    if life.condition == "live":
        return "leave it alone"
    if record.run.executes == "server":
        return "leave its lock to the server"
    store, environ, settings = errand.store, errand.environ, errand.stop.settings
    run, way = errand.way_to(record.run)
    if not (way or store.is_trusted):
        return "leave it to the next engine on its state"
    if not run.backend or not run.backend.is_known:
        return "report it: the backend is not known"
    if not (run.locking and run.backend.keeps_locks):
        return "remove the record"
    if not way:
        return f"report it: {wording.words(identity.why_no_way(run))}"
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


def show_lock(settings: Settings, as_json: bool) -> int:
    if not (own := own_state()) or not own.access:
        problem = "--lock needs a directory that is initialised for a backend"
        raise BadInput(f"{problem}; write it like: terraform init && tfinit status --lock")
    stop = Stop(settings._replace(hook=None, on_run=None, report=None))
    return Supervisor(host.own_environ(), stop).perform(_show_lock(own, settings, as_json))


def _has_servers_run(settings: Settings, address: str | None) -> bool:
    """Whether a run of this state is on record that a server executes, or may."""
    with suppress(OSError):
        if store := open_store(settings, address, "status"):
            runs = [record.run for record in store.warnings().values()]
            for name in store.names():
                with suppress(FileNotFoundError, ValueError):
                    runs.append(compare.as_told_by(store.load(name).run, entries.load(store, name)))
            return any(run.state_address == address and run.executes != "here" for run in runs)
    return False


async def _show_lock(own: Located, settings: Settings, as_json: bool) -> int:
    address = own.run.state_address
    try:
        with tasks.within(limits.OUTAGE):
            held = await who_holds.probe(
                Located(own.run._replace(seen_on="here"), own[1]), settings
            )
            if held and not own.run.executes:
                is_servers = await off_loop(_has_servers_run, settings, address)
                held = held._replace(manual="" if is_servers else held.manual, may_be_servers=True)
    except Exception as error:
        if not (is_expected := isinstance(error, who_holds.Unreadable)):
            log.fault("read the lock", error)
        line = f"could not read the lock: {error if is_expected else 'the check did not finish'}"
        log.error("lock_unknown", line, state_address=address)
        return 1
    if as_json:
        lock = {"state_address": address, "held": bool(held), **(held.as_json() if held else {})}
        click.echo(json.dumps({"version": 1, "lock": lock}, indent=2))
    else:
        lines = [f"{address} is {'' if held else 'not '}locked."]
        lines += held.as_lines(time.time()) if held else []
        click.echo("\n".join(map(log.printable, lines)))
    return 0

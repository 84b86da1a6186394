"""Which runs a call of ``--repair`` means, and where each of their states is mended."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from tfinit.backends.access import Access
from tfinit.core import liveness
from tfinit.core.risk import risk_of
from tfinit.core.run import Run
from tfinit.core.settings import USAGE_ERROR, BadInput
from tfinit.core.verdict import ProblemFound
from tfinit.locks.errand import Errand
from tfinit.outputs import messages
from tfinit.records.life import LifeWatch
from tfinit.records.places import open_store
from tfinit.records.store import Store
from tfinit.repair import checkout, telling
from tfinit.repair.one_state import StateRepair, on_record
from tfinit.repair.request import Request
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop


class Place(NamedTuple):
    own: Run  # the state, as its checkout has it
    access: Access


async def repair(errand: Errand, request: Request) -> int:
    """Returns the exit code."""
    try:
        complaint, exists = await off_loop(errand.store.complaint)
        if complaint:
            log.emit("warning" if exists else "error", "records_unavailable", complaint)
            return int(not exists)
        places, is_clear = await off_loop(_choose, errand, request)
        if len(places) > 1 and (request.found or request.absent or request.rest_are_absent):
            raise BadInput("--found and --absent are for one state; name its run after --repair")
        for own, access in places:
            store = await off_loop(open_store, errand.stop.settings, own.state_address, "recover")
            work = StateRepair(errand._replace(store=store or errand.store), own, access, request)
            is_clear &= errand.stop.began is None and await work.run()
        if is_clear and not places:
            telling.of_nothing(request)
        return int(not is_clear)
    except BadInput as error:
        _complain(str(error))
        return USAGE_ERROR
    except OSError as error:
        _complain(f"could not read {errand.store.title}: {error}")
        return 1


def _choose(errand: Errand, request: Request) -> tuple[list[Place], bool]:
    """The states to see to, and whether that leaves out no run that is meant."""
    store, environ = errand.store, errand.environ
    unreadable: list[str] = []
    records = on_record(store, unreadable)
    _check_names(store, request.runs - {"all"} - {one.run.id for one in records.values()})
    places, elsewhere, is_clear = dict[str | None, Place](), list[Run](), True
    for name, record in records.items():
        run = record.run
        if request.names(run.id) and run.state_address not in places:
            found = checkout.find(run, environ, store.is_trusted, selects=run.id in request.runs)
            if found and found.access:
                places[run.state_address] = Place(found.run, found.access)
            elif run.id in request.runs or (risk_of(run).blocks_retry and not _lives(store, name)):
                elsewhere.append(run)
    for run in (one for one in elsewhere if one.state_address not in places):
        is_meant = run.id in request.runs or _may_be_next(run, errand)
        command = messages.recover_command(store.path, "--repair", run.id)
        line = f"run {run.id} is not repaired, since its state is not the one that is in use here. "
        line += f"Run this in {(run.directory or '').partition(f'/{checkout.CACHE}/')[0]}"
        line += ", or another initialised checkout"
        log.emit(
            "error" if is_meant else "warning",
            "repair_left",
            f"{line}: `{command}`",
            **run.state_label,
        )
        is_clear &= not is_meant
    for problem in unreadable:
        _complain(problem)
        is_clear &= "all" not in request.runs
    return list(places.values()), is_clear


def _lives(store: Store, name: str) -> bool:
    with suppress(FileNotFoundError, ValueError):
        record, signs = LifeWatch(store, name).look()
        return record.released is None and liveness.judge(record, signs).condition == "live"
    return False


def _may_be_next(run: Run, errand: Errand) -> bool:
    """Whether an apply here may be of its state. One that is blocked must not hold up the rest."""
    environ, here = errand.environ, os.getcwd()
    if found := checkout.find(run, environ, errand.store.is_trusted, selects=True):
        return not checkout.has_selected_workspace(found.run.directory or here, environ)
    if checkout.is_initialised(here, environ.get("TF_DATA_DIR")):
        return False
    return not checkout.units(here) or f"{run.directory}/".startswith(f"{here}/")


def _check_names(store: Store, strays: Collection[str]) -> None:
    for stray in sorted(strays):
        if not (store.files and store.files.was_repaired(stray)):
            problem = f"--repair: no run {stray!r} is recorded in {store.path}"
            raise BadInput(f"{problem}; write it like an ID that tfinit status shows, or all")


def _complain(problem: str) -> None:
    log.error("repair_left", problem)
    tasks.post(ProblemFound(problem))

"""``tfinit recover``, with or without ``--repair``."""

from collections.abc import Collection, Sequence

from tfinit.cli import status
from tfinit.core.process import ProcessInfo
from tfinit.core.settings import BadInput, Settings, split_list
from tfinit.core.stop import Stop
from tfinit.init.supervisor import Supervisor
from tfinit.locks.errand import Errand
from tfinit.locks.recovery import recover
from tfinit.system import host, tasks, tree


def settle(settings: Settings, accept: Sequence[str], dry_run: bool) -> int:
    own = status.own_state(settings)
    store, accepted = status.store_for(settings, "recover", own), _runs_in(accept)
    if accepted - {"all"}:
        known = {row["id"] for row in status.rows(store, settings) + status.warnings(store)}
        for stray in sorted(accepted - known - {"all"}):
            problem = f"--accept: no run {stray!r} is recorded in {store.path}"
            raise BadInput(f"{problem}; write it like an ID that tfinit status shows, or all")
    errand = Errand(store, host.own_environ(), Stop(settings), {}, own, on_demand=True)
    errand = errand._replace(dry_run=dry_run, accept=accepted)
    return Supervisor(errand.environ, errand.stop).perform(recover(errand))


def repair(
    settings: Settings,
    runs: Sequence[str],
    found: Sequence[str],
    absent: Sequence[str],
    words: Sequence[str],
    dry_run: bool,
) -> int:
    from tfinit.repair import command, request

    asked = request.read(_runs_in(runs), found, absent, words)
    store = status.store_for(settings, "recover", None)
    errand = Errand(store, host.own_environ(), Stop(settings), {}, on_demand=True, dry_run=dry_run)
    # A step that takes the lock is a run like any other, so it needs a tfinit to watch over it.
    supervisor = Supervisor(errand.environ, errand.stop, None if tree.tfinits_above() else _steps)
    return supervisor.perform(command.repair(errand, asked))


def _steps(helpers: Collection[int]) -> list[ProcessInfo]:
    return [it for pid in list(tasks.runs()) for it in tree.look_at([pid]) + tree.below(pid)]


def _runs_in(given: Sequence[str]) -> set[str]:
    return {word.lower() for one in given for word in split_list(one) or [""]}

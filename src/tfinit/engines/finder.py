"""Sorting one walk of the process tree into engines and what belongs to each."""

from collections.abc import Mapping, Sequence

from tfinit.backends.calling import HELPER
from tfinit.core.options import HOOK_MARK
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.run import Run
from tfinit.engines import directory, names
from tfinit.engines.engine import Engine
from tfinit.system import host, tree

# An engine that has one of these, other than from us, is some tfinit's probe or its hook's.
_HELPER_VARIABLES = (HELPER, HOOK_MARK)


class Finder:
    def __init__(self, globs: Sequence[str], own_environ: Mapping[str, str]) -> None:
        self._globs, self._environ = globs, own_environ
        self._passed_over: set[Process] = set()

    def sort(self, walk: list[ProcessInfo], known: dict[Process, Engine]) -> dict[Process, Engine]:
        """The engines now: ``known`` and the new ones, less those that were only shims."""
        self._passed_over &= {info.process for info in walk}
        engines = dict(known)
        owners: dict[int, Engine] = {}
        below: dict[Process, list[ProcessInfo]] = {}
        for info in walk:  # parents first
            owner = owners.get(info.parent)
            if engine := self._engine_at(info, owner, engines):
                owners[info.process.pid], engine.parent = engine, info.parent
            elif owner:
                owners[info.process.pid] = owner
                below.setdefault(owner.process, []).append(info)
        for process, engine in engines.items():
            engine.observe(below.get(process, []))
        return engines

    def strays(self, run: Run, walk: list[ProcessInfo]) -> set[Process]:
        """The providers that a run started after the last walk, and left behind."""
        engines = {engine.pid for engine in names.engines_among(walk, self._globs)}
        loose = [it.process for it in walk if names.is_provider(it) and it.parent not in engines]
        newer = [process for process in loose if process.born >= run.born]
        return {process for process in newer if host.directory(process.pid) == run.directory}

    def _engine_at(
        self, info: ProcessInfo, outer: Engine | None, engines: dict[Process, Engine]
    ) -> Engine | None:
        if known := engines.get(info.process):
            # One that is exiting no longer shows its executable.
            same = info.executable in (known.run.executable, "", *known.launch.argv[:1])
            if (same or known.runs_same_file()) and info.name != "tfinit":
                return known
            del engines[info.process]  # a shim, which has executed the real thing
        wanted = names.runs_engine(info, self._globs)
        wanted &= info.process not in self._passed_over
        if not wanted or not (launch := host.launch(info.process.pid)):
            return None
        environ = launch.environ or {}
        if any(environ.get(one) not in (None, self._environ.get(one)) for one in _HELPER_VARIABLES):
            self._passed_over.add(info.process)
            return None
        engine = engines[info.process] = Engine(info, launch)
        if outer and _is_shim_for(outer, engine):
            self._passed_over.add(outer.process)
            engines.pop(outer.process, None)
            outer = outer.outer
        engine.outer = outer
        return engine


def runs_in_sight(globs: Sequence[str], own_environ: Mapping[str, str]) -> list[Run]:
    """The runs of all engines that can be seen from here. It reads their directories."""
    engines = Finder(globs, own_environ).sort(tree.look_at(host.pids()), {}).values()
    return [directory.locate(one.run, one.launch, one.asked).run for one in engines]


def _is_shim_for(outer: Engine, inner: Engine) -> bool:
    """A version manager is called ``terraform`` too, and passes its arguments to the real one."""
    same_place = inner.asked.chdir or outer.run.directory == inner.run.directory
    same_call = outer.launch.argv[1:] == inner.launch.argv[1:] and bool(same_place)
    return same_call and outer.run.seen_holding is None

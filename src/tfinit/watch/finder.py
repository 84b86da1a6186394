"""Sorting one walk of the process tree into engines and what belongs to each."""

from collections.abc import Callable, Mapping, Sequence

from tfinit.core.run import Run
from tfinit.locks.client import HELPER
from tfinit.system import system
from tfinit.system.portable import Launch, Process, Sight
from tfinit.terraform import names
from tfinit.watch.engine import Live

# An engine that has one of these, other than from us, is some tfinit's probe or its hook's.
_MARKS = (HELPER, "TFINIT_VERDICT")


class Census:
    def __init__(
        self,
        globs: Sequence[str],
        own_environ: Mapping[str, str],
        on_found: Callable[[Live], None] = lambda live: None,
        on_shim: Callable[[Live], None] = lambda live: None,
    ) -> None:
        self.live: dict[Process, Live] = {}
        self._globs, self._own_environ = globs, own_environ
        self._on_found, self._on_shim = on_found, on_shim
        self._passed_over: set[Process] = set()

    def runs(self) -> list[Run]:
        return [live.run for live in self.live.values()]

    def take(self, sights: list[Sight]) -> list[Live]:
        """``sights`` has parents first. Returns the runs of which we learned something."""
        self._passed_over &= {sight.process for sight in sights}
        owners: dict[int, Live] = {}
        below: dict[Process, list[Sight]] = {}
        for sight in sights:
            owner = owners.get(sight.parent)
            if live := self._engine_at(sight, owner):
                owners[sight.process.pid], live.parent = live, sight.parent
            elif owner:
                owners[sight.process.pid] = owner
                below.setdefault(owner.process, []).append(sight)
        return [live for process, live in self.live.items() if live.observe(below.get(process, []))]

    def adopt_strays(self, ended: Live, sights: list[Sight]) -> None:
        """Give a run the providers that it started after the last walk, and left behind."""
        directory = ended.run.directory
        if any(live.run.directory == directory for live in self.live.values()):
            return
        engines = {engine.pid for engine in names.engines_among(sights, self._globs)}
        for sight in sights:
            process = sight.process
            stray = names.is_provider(sight) and sight.parent not in engines
            if (
                stray
                and process.born >= ended.run.born
                and system.directory(process.pid) == directory
            ):
                ended.providers.add(process)
                ended.workers.add(process)
                ended.members.add(process)

    def _engine_at(self, sight: Sight, outer: Live | None) -> Live | None:
        known = self.live.get(sight.process)
        if known and (known.run.executable == sight.executable or known.runs_same_file()):
            return known
        if known and sight.executable and sight.executable != known.argv0:
            self._drop_shim(known)  # it has executed the real thing
        elif known:
            return known  # it is exiting, and no longer shows its executable
        if sight.process in self._passed_over:
            return None
        if not names.is_engine(sight.executable, self._globs, sight.name):
            return None
        if not (launch := system.launch(sight.process.pid)):
            return None
        if self._is_helper(launch):
            self._passed_over.add(sight.process)
            return None
        live = self.live[sight.process] = Live(sight, launch)
        if outer and _is_shim_for(outer, live):
            self._passed_over.add(outer.process)
            self._drop_shim(outer)
            outer = outer.outer
        live.outer = outer
        self._on_found(live)
        return live

    def _drop_shim(self, shim: Live) -> None:
        if self.live.pop(shim.process, None):
            self._on_shim(shim)

    def _is_helper(self, launch: Launch) -> bool:
        environ = launch.environ or {}
        return any(environ.get(it) not in (None, self._own_environ.get(it)) for it in _MARKS)


def _is_shim_for(outer: Live, inner: Live) -> bool:
    """A version manager is called ``terraform`` too, and passes its arguments to the real one."""
    same_call = (outer.arguments, outer.run.directory) == (inner.arguments, inner.run.directory)
    return same_call and outer.run.seen_holding is None

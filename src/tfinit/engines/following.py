"""What is set up beside an engine when it is found, kept up while it lives, and ended with it."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tfinit.backends import access, workdir
from tfinit.core import invocation
from tfinit.core.process import ProcessInfo
from tfinit.core.run import Run
from tfinit.core.run_events import RunEnded, RunSeen
from tfinit.core.stop import Do, Stop
from tfinit.engines.canary import Canaries
from tfinit.engines.engine import Engine
from tfinit.engines.finder import Finder
from tfinit.engines.pause import Pauses
from tfinit.engines.pipes import Pipes
from tfinit.shield.below import Inners
from tfinit.system import descriptors, host, log, tasks
from tfinit.system.threads import off_loop

if TYPE_CHECKING:
    from tfinit.system.taps import Tap

FOR_FILES = 2.0  # after an engine's end, for reading its directory
INTERRUPT_NOTICE, FOR_NOTICE = b"Interrupt received", 0.2


class Following:
    def __init__(self, environ: Mapping[str, str], stop: Stop, taps: "Sequence[Tap]") -> None:
        self.finder, self.inners = Finder(stop.settings.engines, environ), Inners(stop)
        self.canaries, self.pipes, self.pauses = Canaries(taps), Pipes(), Pauses()
        self._stop, self._kept_open = stop, list[Engine]()
        descriptors.raise_limit()
        self.by_key: dict[str, Engine] = {}  # until the run is settled

    def begin(self, engine: Engine, command_group: int | None, title: str) -> None:
        run = engine.run
        self.by_key[run.key] = engine
        self._locate(engine)
        with log.contained("hold on to an engine and its output"):
            engine.pidfd = host.open_process(engine.process)
            engine.binary = host.open_executable(run.pid)
            if run.locking or invocation.changes_resources(run.operation):
                engine.pipes = self.pipes.hold(run.pid)
        self.inners.find_above(engine, command_group)
        self.guard(engine, command_group, title)

    def guard(self, engine: Engine, command_group: int | None, title: str) -> None:
        """Post a canary, unless it has one. A shielded engine has its keeper's while that lives."""
        if not engine.has_canary and not self.inners.has_keeper(engine):
            engine.has_canary = True
            with log.contained("start the canary"):
                self.canaries.guard(engine, command_group, title)

    def publish(self, engine: Engine) -> None:
        """Tell the supervisor, if there is anything new."""
        if engine.run.seen_holding and engine.asked.chdir and engine.run.ended is None:
            # By now it has obeyed -chdir, so our guess can be checked.
            engine.asked = engine.asked._replace(chdir=None)
            directory = host.directory(engine.run.pid)
            if directory and (directory != engine.run.directory or engine.locating):
                engine.note(directory=directory)
                self._locate(engine)
        ownership = engine.owned, engine.policy, engine.inherited
        seen = RunSeen(engine.run, engine.access, engine.binary, *ownership)
        if not engine.locating and seen != engine.published:
            engine.published = seen
            tasks.post(seen)

    def tick(self, engine: Engine) -> list[Do]:
        """Returns the steps that we passed down and now have to take ourselves."""
        engine.count_interrupts()
        may_count = engine.prompts_count is not False and not engine.locating
        if engine.unsighted and may_count and engine.run.directory and engine.is_prompting():
            if engine.prompts_count:
                engine.sight(time.time())
            else:
                engine.prompts_count = False
                tasks.start(self._check_prompts(engine), "service")
        overdue = self.inners.follow(engine)
        self.publish(engine)
        return overdue

    def needs_watching(self, engine: Engine) -> bool:
        """Whether something is under way that only polling shows."""
        is_losing_reader = any(pipe.is_in_trouble for pipe in engine.pipes)
        ends_unseen = engine.owned and engine.pidfd is None and engine.parent != os.getpid()
        is_orphaned = self.inners.is_orphaned(engine)
        return (is_losing_reader and not engine.lost_reader) or ends_unseen or is_orphaned

    def has_lost_reader(self, engine: Engine) -> bool:
        """Whether to interrupt it for that. Who closed its output may have done so already."""
        for pipe in engine.pipes:
            is_its_own = set(pipe.writers) == {engine.run.pid}
            if is_its_own and INTERRUPT_NOTICE in pipe.discarded and not engine.run.interrupts:
                engine.hear(signal.SIGINT)
                log.debug(
                    "engine_interrupted",
                    "the engine has been interrupted by another",
                    **engine.run.label,
                )
        if any(time.monotonic() > pipe.lost_at + FOR_NOTICE for pipe in engine.pipes):
            return True
        return engine.outer is not None and self.has_lost_reader(engine.outer)

    def _locate(self, engine: Engine) -> None:
        async def locate() -> None:
            with log.contained("read an engine's directory"):
                known = engine.run, engine.launch, engine.asked
                run, engine.access = await off_loop(access.for_engine, *known)
                engine.note(**{name: getattr(run, name) for name in access.LOCATED})
            engine.locating = None
            self.publish(engine)

        engine.stop_locating()
        engine.locating = tasks.start(locate(), "service")

    async def _check_prompts(self, engine: Engine) -> None:
        """OpenTofu asks for a variable in a backend block or module source before it locks."""
        with suppress(OSError):
            declares = await off_loop(workdir.declares_variables, engine.run.directory or "")
            engine.prompts_count = not declares

    # For the task that sees to a run's lock

    def recount(self, key: str) -> Run | None:
        """The run, with every interrupt that has reached it by now. None if it has ended."""
        self.canaries.ask()
        if (engine := self.by_key[key]).run.ended is not None:
            return None
        engine.count_interrupts()
        self.publish(engine)
        return engine.run

    def entrust(self, key: str, record: tuple[str, str] | None, life_file: int | None) -> None:
        if engine := self.by_key.get(key):
            self.canaries.entrust(engine, record, life_file)

    def let_go(self, key: str) -> None:
        """Not before the state is rescued: a parent that sees the pipe close may remove it."""
        engine = self.by_key[key]
        if self._stop.pausing and not engine.outer:  # or a reader would take its next step
            self._kept_open.append(engine)
        else:
            self.pipes.let_go(engine.run.pid, engine.pipes)

    async def resume(self) -> None:
        engines, self._kept_open = self._kept_open, []
        with tasks.vital("resume the scripts"):
            await self.pauses.resume(self._stop.heard)
        for engine in engines:
            self.pipes.let_go(engine.run.pid, engine.pipes)

    def forget(self, key: str) -> None:
        self.let_go(key)
        self.inners.forget(self.by_key.pop(key))

    # Its end

    def drop(self, shim: Engine) -> None:
        shim.stop_locating()
        self.canaries.forget(shim)
        self.forget(shim.run.key)
        if shim.published:
            tasks.post(RunEnded(shim.run.key, was_shim=True))
        elif shim.binary is not None:
            os.close(shim.binary)

    def end(self, engine: Engine, status: int | None, walk: list[ProcessInfo], pid: int) -> None:
        """``pid`` is the command's."""
        try:
            strays = self.finder.strays(engine.run, walk)
            engine.workers |= strays
            engine.note(members=tuple(sorted({*engine.run.members, *strays})))
            if engine.run.seen_holding and status != 0:
                self.canaries.ask()  # for a signal that came just before
        finally:
            engine.end(status)
            self.canaries.forget(engine)
            tasks.start(self._see_off(engine, engine.run.pid == pid), "settle")

    async def _see_off(self, engine: Engine, was_command: bool) -> None:
        at = time.monotonic()
        if not engine.owned or engine.run.succeeded:
            self.let_go(engine.run.key)
        await tasks.until(lambda: not engine.locating, FOR_FILES)
        engine.stop_locating()
        self.publish(engine)
        below, was_said = await self.inners.verdict_on(engine)
        self.publish(engine)
        tasks.post(RunEnded(engine.run.key, False, was_command, at, below, was_said))

"""What is set up beside an engine when it is found, kept up while it lives, and ended with it."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from tfinit.core import invocation, limits
from tfinit.core.process import ProcessInfo
from tfinit.core.stop import Do, Stop
from tfinit.core.verdict import Verdict
from tfinit.engines import directory
from tfinit.engines.canary import Canaries
from tfinit.engines.engine import Engine
from tfinit.engines.finder import Finder
from tfinit.engines.pause import Pauses
from tfinit.engines.pipes import Pipes
from tfinit.system import host, log, tasks
from tfinit.system.posix import raise_limit
from tfinit.system.taps import Tap
from tfinit.system.threads import off_loop

INTERRUPT_NOTICE = b"Interrupt received"


class EngineChanged(NamedTuple):
    """News that an engine was found, or that more is known of it."""

    engine: Engine


class EngineEnded(NamedTuple):
    engine: Engine
    was_shim: bool = False  # it was a version manager, and so no run at all
    was_command: bool = False
    at: float = 0.0  # by the monotonic clock
    verdict: Verdict | None = None  # if a tfinit below us owned the run
    was_said: bool = False  # that tfinit has logged it where we would


class Owners(Protocol):
    """The tfinits between us and the engines. ``shield/below.py`` says what each call does."""

    def find_above(self, engine: Engine, command_group: int | None) -> None: ...
    def has_keeper(self, engine: Engine) -> bool: ...
    def is_orphaned(self, engine: Engine) -> bool: ...
    def pass_down(self, engine: Engine, step: Do) -> bool: ...
    def follow(self, engine: Engine) -> list[Do]: ...
    async def verdict_on(self, engine: Engine) -> tuple[Verdict | None, bool]: ...
    def tend(self) -> None: ...
    def forget(self, engine: Engine) -> None: ...


class Following:
    def __init__(
        self, environ: Mapping[str, str], stop: Stop, taps: Sequence[Tap], owners: Owners
    ) -> None:
        self.finder, self.owners = Finder(stop.settings.engines, environ), owners
        self.canaries, self.pipes, self.pauses = Canaries(taps), Pipes(), Pauses()
        self._stop, self._kept_open = stop, list[Engine]()
        self.by_key: dict[str, Engine] = {}  # until the run is settled
        raise_limit()

    def begin(self, engine: Engine, command_group: int | None, title: str) -> None:
        run = engine.run
        self.by_key[run.key] = engine
        self._locate(engine)
        with log.contained("hold on to an engine and its output"):
            engine.pidfd = host.open_process(engine.process)
            engine.binary = host.open_executable(run.pid)
            if run.locking or invocation.changes_resources(run.operation):
                holding = self.pipes.hold(run.pid, engine.pipes)
                engine.holding_pipes = tasks.start(holding, "service")
        self.owners.find_above(engine, command_group)
        self.guard(engine, command_group, title)

    def guard(self, engine: Engine, command_group: int | None, title: str) -> None:
        """Post a canary, unless it has one. A shielded engine has its keeper's while that lives."""
        if not engine.has_canary and not self.owners.has_keeper(engine):
            engine.has_canary = True
            with log.contained("start the canary"):
                self.canaries.guard(engine, command_group, title)

    def publish(self, engine: Engine) -> None:
        """Tell the supervisor, if there is anything new."""
        if engine.run.seen_holding and engine.asked.chdir and engine.run.ended is None:
            # By now it has obeyed -chdir, so our guess can be checked.
            engine.asked = engine.asked._replace(chdir=None)
            now_in = host.directory(engine.run.pid)
            if now_in and (now_in != engine.run.directory or engine.locating):
                engine.note(directory=now_in)
                self._locate(engine)
        known = engine.run, engine.access, engine.owned, engine.policy, engine.inherited
        if not engine.locating and known != engine.published:
            engine.published = known
            tasks.post(EngineChanged(engine))

    def tick(self, engine: Engine) -> list[Do]:
        """Returns the steps that we passed down and now have to take ourselves."""
        engine.count_interrupts()
        may_count = engine.prompts_count is not False and not engine.locating
        if engine.unsighted and may_count and engine.run.directory and engine.check_for_prompt():
            if engine.prompts_count:
                engine.sight(time.time())
            else:
                engine.prompts_count = False
                tasks.start(self._check_prompts(engine), "service")
        overdue = self.owners.follow(engine)
        self.publish(engine)
        return overdue

    def needs_watching(self, engine: Engine) -> bool:
        """Whether something is under way that only polling shows."""
        is_losing_reader = any(pipe.is_in_trouble for pipe in engine.pipes)
        ends_unseen = engine.owned and engine.pidfd is None and engine.parent != os.getpid()
        is_orphaned = self.owners.is_orphaned(engine)
        return (is_losing_reader and not engine.lost_reader) or ends_unseen or is_orphaned

    def check_reader(self, engine: Engine) -> bool:
        """True if its output has no reader. Whoever closed that may have interrupted it too."""
        for pipe in engine.pipes:
            is_its_own = set(pipe.writers) == {engine.run.pid}
            if is_its_own and INTERRUPT_NOTICE in pipe.discarded and not engine.run.interrupts:
                engine.hear(signal.SIGINT)
                line = "the engine has been interrupted by another"
                log.debug("engine_interrupted", line, **engine.run.label)
        if any(time.monotonic() > pipe.lost_at + limits.ANSWER for pipe in engine.pipes):
            return True
        return engine.outer is not None and self.check_reader(engine.outer)

    def _locate(self, engine: Engine) -> None:
        async def locate() -> None:
            with log.contained("read an engine's directory"):
                known = engine.run, engine.launch, engine.asked
                run, engine.access = await off_loop(directory.locate, *known)
                engine.note(**{name: getattr(run, name) for name in directory.LOCATED.split()})
            engine.locating = None
            self.publish(engine)

        engine.stop_locating()
        engine.locating = tasks.start(locate(), "service")

    async def _check_prompts(self, engine: Engine) -> None:
        """OpenTofu asks for a variable in a backend block or module source before it locks."""
        with suppress(OSError):
            declares = await off_loop(directory.declares_variables, engine.run.directory or "")
            engine.prompts_count = not declares

    async def recount(self, engine: Engine) -> None:
        """Count every interrupt that has reached it by now."""
        await self.canaries.ask()
        if engine.run.ended is None:
            engine.count_interrupts()

    def let_go(self, engine: Engine) -> None:
        """Call it only once its state is rescued, which a parent may remove when a pipe closes."""
        if engine.holding_pipes:
            engine.holding_pipes.cancel()
        if self._stop.pausing and not engine.outer:  # or a reader would take its next step
            self._kept_open.append(engine)
        else:
            self.pipes.let_go(engine.run.pid, engine.pipes)

    async def resume(self) -> None:
        engines, self._kept_open, sent = self._kept_open, [], self._stop.command
        with tasks.vital("resume the scripts"):
            await self.pauses.resume(sent.first.number if sent.went_to_group else None)
        for engine in engines:
            self.pipes.let_go(engine.run.pid, engine.pipes)

    def forget(self, engine: Engine) -> None:
        self.let_go(engine)
        engine.provisioners.close()
        self.owners.forget(self.by_key.pop(engine.run.key))

    def drop(self, shim: Engine) -> None:
        shim.stop_locating()
        self.canaries.forget(shim)
        self.forget(shim)
        if shim.published:
            tasks.post(EngineEnded(shim, was_shim=True))
        elif shim.binary is not None:
            os.close(shim.binary)

    def end(self, engine: Engine, status: int | None, walk: list[ProcessInfo], pid: int) -> None:
        """``pid`` is the command's."""
        tasks.start(self._see_off(engine, status, engine.run.pid == pid), "settle")
        engine.note_left_behind(self.finder.strays(engine.run, walk))

    async def _see_off(self, engine: Engine, status: int | None, was_command: bool) -> None:
        at = time.monotonic()
        with tasks.vital("see an engine end"):
            if engine.run.seen_holding and status != 0:
                await self.canaries.ask()  # a signal may have come just before
            engine.end(status)
            self.canaries.forget(engine)
        if not engine.owned or engine.run.succeeded:
            self.let_go(engine)
        await tasks.until(lambda: not engine.locating, limits.WIND_UP)
        engine.stop_locating()
        self.publish(engine)
        verdict, was_said = await self.owners.verdict_on(engine)
        self.publish(engine)
        tasks.post(EngineEnded(engine, False, was_command, at, verdict, was_said))

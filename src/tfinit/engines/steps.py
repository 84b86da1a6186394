"""The steps of a stop against engines and the scripts above them.

A step may have to wait for a canary or a helper. So the steps are taken by tasks, one after the
other, and the loop goes on meanwhile.
"""

import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf

from tfinit.core import limits
from tfinit.core.address import listed
from tfinit.core.process import ProcessInfo
from tfinit.core.run import Run
from tfinit.core.stop import Action, Do, Stop
from tfinit.engines import finishing
from tfinit.engines.engine import Engine
from tfinit.engines.following import Following
from tfinit.system import attempt, host, log, tasks, tree


class Steps:
    def __init__(self, following: Following, stop: Stop, group: Callable[[], int | None]) -> None:
        """``group`` gives the command's."""
        self._following, self._stop, self._command_group = following, stop, group
        self.on_hold: Callable[[Engine], object] = bool  # what it is held for has changed
        self._last: tasks.Task | None = None

    def take(
        self, actions: list[Action], before_log: Callable[[], object] = bool, why: str | None = ""
    ) -> tasks.Task:
        """``why`` is added to their lines in the log. With None they get no line."""

        async def take_all() -> None:
            if any(one.do in (Do.FINISH, Do.INTERRUPT, Do.INTERRUPT_AGAIN) for one in actions):
                await self._following.canaries.ask()  # a signal that has reached one counts too
            # We act first and speak afterwards, since the first log line has to import its library.
            taken = list(filter(None, map(self._take_or_pass_down, actions)))
            before_log()
            for step, line, run in taken if why is not None else ():
                if step is Do.INTERRUPT:
                    log.info("engine_interrupted", f"{line}{why}", **run.label)
                else:
                    log.warning("engine_forced", line, **run.label)

        return self._in_turn(take_all, "service")

    def pause_above(self, actions: Sequence[Action], walk: Sequence[ProcessInfo]) -> None:
        async def pause() -> None:
            engines = list(filter(None, (self._alive(one.engine) for one in actions)))
            number = actions[0].signal.number
            with log.contained("pause the scripts above the engines"):
                await self._following.pauses.pause_above(engines, walk, self._stop, number)

        self._in_turn(pause, "service")

    def wake_managers(self, action: Action, walk: Sequence[ProcessInfo], command: int) -> None:
        async def wake() -> None:
            with log.contained("pass the signal to a script that manages its engine"):
                from tfinit.engines.managers import Managers

                engines = list(filter(None, map(self._alive, self._following.by_key)))
                managers = Managers(self._following, self._stop, action.signal.number)
                await managers.wake(engines, walk, command)

        self._in_turn(wake, "service")

    def resume(self) -> None:
        self._in_turn(self._following.resume, "settle")

    def count_ctrl_c(self) -> None:
        """The terminal sent one to our group. An engine found just now has no canary to say so."""

        async def count() -> None:
            await self._following.canaries.ask()
            for engine in filter(None, map(self._alive, self._following.by_key)):
                if not engine.run.interrupts and tree.group_of(engine.run.pid) == os.getpgrp():
                    engine.hear(signal.SIGINT)

        self._in_turn(count, "service")

    def _in_turn(self, work: Callable[[], Awaitable[None]], kind: tasks.Kind) -> tasks.Task:
        async def wait_and_work(earlier: tasks.Task | None) -> None:
            await tasks.until(lambda: not earlier or earlier.done)
            with tasks.vital("stop the engines"):
                await work()

        self._last = tasks.start(wait_and_work(self._last), kind)
        return self._last

    def _alive(self, key: str) -> Engine | None:
        engine = self._following.by_key.get(key)
        return engine if engine and not engine.run.ended and tree.may_live(engine.process) else None

    def _take_or_pass_down(self, action: Action) -> tuple[Do, str, Run] | None:
        step, line = action.do, None
        with tasks.vital(step.name.lower().replace("_", " ")):
            if engine := self._alive(action.engine):
                if not self._following.owners.pass_down(engine, step):
                    if step is Do.FINISH and self._hold(engine):
                        return None
                    step = Do.INTERRUPT if step is Do.FINISH else step
                    line = self._take(step, engine)
                engine.let_on()
                if line and step is not Do.INTERRUPT:
                    engine.note(forced=engine.run.forced or time.time())
                self._following.publish(engine)
                return (step, line, engine.run) if line else None
        return None

    def _hold(self, engine: Engine) -> bool:
        """False if it is to be interrupted at once."""
        given = self._stop.settings.finish
        engine.count_interrupts()
        if engine.held_until < inf:  # our own stop and that of a tfinit above both ask for it
            return True
        seconds = limits.FINISH if given is None else given
        if not seconds or engine.run.interrupts:
            return False
        with log.contained("hold the engine"):
            if why := finishing.obstacle(engine, self._command_group()):
                self._say_not_held(engine, why)
            elif finishing.providers_of(engine):
                hold = finishing.Hold(engine, seconds, partial(self.on_hold, engine))
                tasks.start(self._see_through(hold, engine), "service")
        return engine.held_until < inf

    def _say_not_held(self, engine: Engine, why: str) -> None:
        line = f"--finish has no effect on this run, since {why}"
        say = log.warning if self._stop.settings.finish else log.debug
        self.take([], before_log=partial(say, "setting_ignored", line, **engine.run.label))

    async def _see_through(self, hold: finishing.Hold, engine: Engine) -> None:
        async def interrupt() -> None:
            step = self.take([Action(Do.INTERRUPT, engine.run.key)])
            await tasks.until(lambda: step.done)

        times = self._stop.times
        left = min(times.force, times.finish) - min(engine.held_until, times.last_interrupt)
        # All of it is used if we miss the sign, and by default a SIGKILL may be 2 s away.
        patience = min(limits.SLOW_FIRST_SAVE, left / 2) if self._stop.settings.finish else 0
        patience = max(limits.FIRST_SAVE, patience)
        with log.contained("hold the engine"):
            return await hold.carry_out(interrupt, patience)
        await interrupt()

    def _take(self, step: Do, engine: Engine) -> str | None:
        if not engine.reachable and step is not Do.UNBLOCK:
            return None
        if step is Do.INTERRUPT and self._interrupt(engine, 1):
            cut_off = f", though {listed(engine.awaited)} had not finished" * bool(engine.awaited)
            return f"interrupted the engine{cut_off}"
        was_to_be_held = self._stop.settings.finish and engine.held_until == inf
        is_forestalled = step is Do.INTERRUPT and not engine.has_our_interrupt
        if is_forestalled and was_to_be_held and engine.in_flight and engine.in_flight():
            self._say_not_held(engine, "a signal has reached the engine itself")
        if step is Do.UNBLOCK and self._following.pipes.unblock(engine.pipes):
            return "nobody reads the engine's output, so it is discarded"
        if step is Do.KILL_PROVIDERS and any(map(tree.alive, engine.run.providers)):
            engine.note(lost_providers=True)
            for provider in engine.run.providers:
                tree.send(provider, signal.SIGKILL)
            return "killed the engine's providers"
        if step is Do.INTERRUPT_AGAIN and self._interrupt(engine, 2):
            return "interrupted the engine again"
        if step is Do.KILL:
            attempt(os.kill, engine.process.pid, signal.SIGKILL)
            return "killed the engine"
        return None

    def _interrupt(self, engine: Engine, nth: int) -> bool:
        """Send its first or second interrupt, unless something else has."""
        engine.count_interrupts()
        ours = engine.run.interrupts < nth and host.count_interrupt(engine.process, nth)
        if ours:
            tree.interrupt(engine.process)
        engine.count_interrupts(sent=ours, at_least=nth)
        return ours

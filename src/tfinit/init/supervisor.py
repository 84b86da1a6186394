"""The loop's one turn: take the news, ask the stop what follows, and carry that out.

``Driver`` is all that ``recover`` needs. ``EngineDriver`` adds the engines, for ``prestop`` and for
the init.
"""

import gc
import os
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from tfinit.core.events import DeadlineGiven, Failed, Reaped, Signal, SignalHeard, StopRequested
from tfinit.core.stop import Action, Do, Phase, Stop, World
from tfinit.engines.tracker import Find, Tracker
from tfinit.system import host, log, tasks
from tfinit.system.loop import Loop

if TYPE_CHECKING:
    from tfinit.locks.case import Case
    from tfinit.locks.live_run import Runs
    from tfinit.outputs.results import Results

FOR_RESULTS = 10.0  # on a volume that hangs, if no deadline is nearer
VITAL = {Do.START_COMMAND, Do.FORWARD, Do.LET_THROUGH, Do.RESUME, Do.KILL_COMMAND}


class Driver:
    def __init__(self, environ: Mapping[str, str], stop: Stop) -> None:
        self.settings, self.environ, self.stop = stop.settings, environ, stop
        self.loop = Loop()
        self.handlers: dict[type, Callable[[Any], object]] = {Signal: self._on_signal}
        self.actions: dict[Do, Callable[[Action], object]] = {
            Do.RUN_HOOK: lambda _: tasks.start(self.results.run_hook(), "hook"),
            Do.REPORT: lambda _: tasks.start(self._finish(), "results", FOR_RESULTS),
            Do.SHOW_PROGRESS: lambda _: self._show_progress(),
        }
        self._reported = False
        self._announced, self._times = False, stop.times
        if self.settings.report:  # at the deadline there would be no time for its imports
            _ = self.results

    def run(self) -> int:
        gc.freeze()  # what the launch has imported stays, so no collection need look at it
        gc.enable()
        while self.stop.phase is not Phase.EXIT:
            for event in self.loop.events(self.stop.wake):
                if isinstance(event, Failed):
                    raise event.cause
                if handle := self.handlers.get(type(event)):
                    handle(event)
                else:
                    with log.contained("handle news of a run"):
                        self._on_run_event(event)
            self._advance()
        return self.stop.exit_code or 0

    def world(self) -> World:
        return World(tasks=self.busy())

    def busy(self) -> int:
        return tasks.count("settle", "hook", "results") + self._reported * tasks.count("news")

    def look(self) -> None:
        """Before the stop acts on what is alive."""

    def _on_signal(self, received: Signal) -> None:
        now = time.monotonic()
        self.look()
        self.carry_out(self.stop.on_signal(received, self.world(), now))

    def _advance(self) -> None:
        self.carry_out(self.stop.advance(self.world(), time.monotonic()))

    def carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            try:
                self.actions.get(action.do, bool)(action)
            except Exception as fault:
                if action.do in VITAL:
                    raise
                log.fault(action.do.name.lower().replace("_", " "), fault)
        if (times := self.stop.times) is not self._times:
            self._times = times
            self.loop.limit(settle=times.finish, probe=times.finish)
            self.loop.limit(hook=times.exit, news=times.exit, results=times.last)
        # The first log line has to import its library, which must not delay the interrupt.
        is_due = not self._announced and self.stop.phase is not Phase.RUN
        if is_due and any(one.do is not Do.PAUSE for one in actions):
            with log.contained("announce the stop"):
                self.announce()

    # Results

    @cached_property
    def results(self) -> "Results":
        from tfinit.outputs.results import Results

        return Results(self.environ, self.stop)

    def _on_run_event(self, event: object) -> None:
        from tfinit.core.run_events import ProblemFound, ReleaseTimed, VerdictReached

        if isinstance(event, ProblemFound):
            self.results.problems.append(event.text)
        elif isinstance(event, ReleaseTimed):
            self.stop.on_release_time(event.seconds)
        elif isinstance(event, VerdictReached):
            if event.verdict and event.ended_at is not None:
                crash = event.ended_at if event.verdict.crashed else -inf
                self.stop.on_run_news(forced=bool(event.verdict.run.forced), crashed_at=crash)
            self.results.note(event.key, event.verdict, event.speak)

    async def _finish(self) -> None:
        with tasks.patience(self.stop.times.exit - time.monotonic()):
            await self.wind_up()
        if "results" in vars(self):
            await self.results.finish()
        with tasks.patience(self.stop.times.exit - time.monotonic()):
            await self.close()
        await self.flush()
        self._reported = True

    async def wind_up(self) -> None:
        """Before the report."""

    async def flush(self) -> None:
        """After our last word."""

    async def close(self) -> None:
        await tasks.until(lambda: not tasks.count("record"))

    # What a person is told of the stop

    def announce(self) -> None:
        cause, grace = self.stop.cause, self.settings.grace
        if self._announced or not cause:
            return
        self._announced = True
        if self.stop.had_engines:
            log.info(
                "stopping",
                f"stopping: {cause}" + (f", with {grace:g}s to do it in" if grace else ""),
            )
        for line in self.warnings():
            log.warning("engine_out_of_reach", line)
        if grace is None and os.getpid() == 1:
            log.warning(
                "no_deadline",
                "this stop has no deadline; to be done before the platform's SIGKILL, "
                "set --grace or TFINIT_GRACE to its grace period, such as 30s",
            )

    def warnings(self) -> list[str]:
        return []

    def _show_progress(self) -> None:
        self.announce()
        world, times = self.world(), self.stop.times
        who = f"{len(world.engines)} engines"
        if len(world.engines) == 1:
            who = f"the engine (pid {world.engines[0].key.partition('-')[0]})"
        if self.stop.lets_finish(world):
            what, then, at = f"{who} to finish", "interrupting", times.interrupt_answer
        elif world.engines and self.stop.phase is Phase.DRAIN:
            what, then, at = f"{who} to finish", "interrupting", times.interrupt
        elif world.engines:
            what, then, at = f"{who} to stop", "forcing", times.force
        elif world.tasks:
            what, then, at = "the backend", "giving up", times.finish
        elif world.keepers:
            what = "a shield to end, or for its output to be read"
            then, at = "giving up", self.stop.keepers_until
        else:
            what, then, at = "the command to exit", "killing it", times.finish
        left = f"{then} in {at - time.monotonic():.0f}s" if at < inf else "no deadline"
        log.info("waiting", f"waiting for {what}; {left}")


class EngineDriver(Driver):
    found_late = False  # the engines were at work before we came
    pauses = True

    def __init__(self, environ: Mapping[str, str], stop: Stop, find: Find) -> None:
        super().__init__(environ, stop)
        self.tracker = Tracker(environ, self.loop, stop, find)
        self.handlers |= {
            Reaped: self.on_reaped,
            SignalHeard: self._on_heard,
            StopRequested: self._on_request,
            DeadlineGiven: lambda event: stop.limit(event.finish),
        }
        if host.knows_keyboard:
            self.actions[Do.COUNT_CTRL_C] = lambda _: self.tracker.note_ctrl_c()

    @cached_property
    def runs(self) -> "Runs":
        from tfinit.locks.live_run import Runs

        return Runs(self.stop, self.tracker, self.found_late, self.on_new_run)

    def on_new_run(self, ours: "Case") -> None:
        """One of our own that takes a lock."""

    def world(self) -> World:
        return super().world()._replace(engines=self.tracker.summary())

    def look(self) -> None:
        self.tracker.make_sure()

    def warnings(self) -> list[str]:
        return self.tracker.out_of_reach()

    def _on_request(self, event: StopRequested) -> None:
        self.tracker.look()
        self.stop.on_request(event.cause, self.world(), time.monotonic())

    def on_reaped(self, event: Reaped) -> None:
        self.tracker.on_reaped(event.statuses)

    def _on_heard(self, event: SignalHeard) -> None:
        self.carry_out(self.stop.on_heard(event.signal, self.world(), time.monotonic()))

    def _advance(self) -> None:
        if self.stop.began is None or not self.tracker.engines:
            self.look()
        super()._advance()

    def carry_out(self, actions: list[Action]) -> None:
        if not actions or not self.tracker.engines:
            return super().carry_out(actions)
        # Act first and speak afterwards: the first log line has to import its library.
        if self.pauses and (above := [action for action in actions if action.do is Do.PAUSE]):
            with log.contained("pause the scripts above the engines"):
                self.tracker.pause_above({one.engine for one in above}, above[0].signal.number)
        steps = [(one.do, one.engine) for one in actions if one.engine and one.do is not Do.PAUSE]
        lines = self.tracker.take(steps) if steps else []
        super().carry_out(actions)
        for say in lines:
            say()

    def _on_run_event(self, event: object) -> None:
        super()._on_run_event(event)
        self.runs.handle(event)

    async def close(self) -> None:
        self.tracker.close()
        await (self.runs.close() if "runs" in vars(self) else super().close())

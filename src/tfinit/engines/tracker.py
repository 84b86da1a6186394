"""The live engines: finding them, signalling them and seeing them end.

Only the tracker changes what is known of an engine. The supervisor gets frozen snapshots, as
events. Most of this package is imported at the first engine, so a plain command pays nothing.
"""

import os
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tfinit.core.events import StopRequested
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.stop import Do, EngineSummary, Stop
from tfinit.engines import names, schedule
from tfinit.system import host, log, tasks, tree
from tfinit.system.loop import Loop
from tfinit.system.portable import attempt, terminal_group

if TYPE_CHECKING:
    from tfinit.engines.engine import Engine
    from tfinit.engines.following import Following
    from tfinit.system.taps import Tap

# Lists the processes to look at, parents first, without the given helpers and all below them.
Find = Callable[[Collection[int]], list[ProcessInfo]]

NO_READER = "the reader of an engine's output is gone"
TO_EXECUTE = 0.1


class Tracker:
    def __init__(self, environ: Mapping[str, str], loop: Loop, stop: Stop, find: Find) -> None:
        self.processes: list[ProcessInfo] = []  # at the last walk
        self.engines: dict[Process, Engine] = {}
        self._environ, self._loop, self._stop, self._find = environ, loop, stop, find
        self.taps: Sequence[Tap] = ()  # for the canary to go on copying from, if we are killed
        self._globs = stop.settings.engines
        self._schedule = schedule.Schedule()
        self._command_pid, self._title = 0, "canary"
        # All groups from outside our PID namespace read as 0. Only what we start is known to share.
        self._command_group = os.getpgrp() or None
        self._expecting = False  # the command is an engine, and should be found at once
        self._had_engines = self._found_one = False
        tasks.start(self._poll(), "service")

    @cached_property
    def following(self) -> "Following":
        from tfinit.engines.following import Following

        return Following(self._environ, self._stop, self.taps)

    def summary(self) -> tuple[EngineSummary, ...]:
        return tuple(map(self._summarise, self.engines.values())) if self.engines else ()

    def _summarise(self, engine: "Engine") -> EngineSummary:
        has_inner = any(other.outer is engine for other in self.engines.values())
        facts = engine.is_rescue, has_inner, engine.saving, engine.reachable
        return EngineSummary(engine.run.key, *facts, engine.unguarded, engine.sweep)

    def follows(self, key: str) -> bool:
        """Whether that run is ours, and not yet settled."""
        if key not in self.following.by_key:
            self.look()
        return key in self.following.by_key

    # Finding

    def command_started(self, pid: int, group: int, argv: Sequence[str], is_engine: bool) -> None:
        self._command_pid, self._command_group, self._expecting = pid, group, is_engine
        self._title = " ".join((self._title, *argv))
        self.look()
        # A plan that fails can be over in a moment. It is hidden only until exec has finished.
        deadline = time.monotonic() + TO_EXECUTE
        while is_engine and not self.engines and time.monotonic() < deadline:
            if host.launch(pid):
                return self.look()
            time.sleep(0.0005)

    def make_sure(self) -> None:
        """Before acting on there being no engine: one may have been started just now."""
        if self._had_engines or self._globs or self._schedule.stale():
            self.look()

    def look(self) -> None:
        with tasks.vital("look for engines"):
            cpu = time.process_time()
            self.processes = self._walk()
            self._schedule.walked(cpu)
            if not self._had_engines:
                if not names.engines_among(self.processes, self._globs):
                    return
                self._had_engines = bool(self.following)
                self.processes = self._walk()  # the imports took a while
            self._poll_for_ends()
            before = self.engines
            self.engines = self.following.finder.sort(self.processes, before)
            for process, engine in before.items():
                if self.engines.get(process) is not engine:
                    self.following.drop(engine)
            for process, engine in self.engines.items():
                if before.get(process) is not engine:
                    self._begin(engine)
                self.following.publish(engine)
            self.following.canaries.count_sweep(self.processes)

    def _walk(self) -> list[ProcessInfo]:
        return self._find(tasks.helpers().keys())

    async def _poll(self) -> None:
        ticked = 0.0
        while True:
            tempo, self._found_one = self._tempo(), False
            with log.contained("watch the engines"):
                # There is no use in walking over zombies.
                if walks := not self._loop.reap_due and self._schedule.due(tempo):
                    self.look()
                is_due = time.monotonic() > ticked + schedule.TICK_WHEN_CALM
                if self._had_engines and (
                    walks or is_due or tempo.interval < schedule.CALM.interval
                ):
                    ticked = time.monotonic()
                    self._tick()
            await tasks.until(lambda: self._found_one, tempo.interval)

    def _tempo(self) -> schedule.Tempo:
        engines = self.engines.values()
        if any(engine.eager for engine in engines) or (self._expecting and not engines):
            return schedule.EAGER
        is_calm = engines and self._stop.began is None
        is_calm = is_calm and not any(map(self.following.needs_watching, engines))
        if is_calm and any(process.pid == self._command_pid for process in self.engines):
            return schedule.ALONE
        return schedule.CALM if is_calm else schedule.ALERT

    def _tick(self) -> None:
        self._poll_for_ends()
        for engine in list(self.engines.values()):
            for step in self.following.tick(engine):
                for say in self.take([(step, engine.run.key)]):
                    say()
            self.following.guard(engine, self._command_group, self._title)
        self.following.inners.tend(self._stop.times.finish)
        self.following.pauses.relieve(self.engines.values())
        self.following.pauses.keep()
        self.following.pipes.check_readers({process.pid for process in self.engines})
        for engine in list(self.engines.values()):
            if not engine.lost_reader and self.following.has_lost_reader(engine):
                self._on_lost_reader(engine)
        self.following.canaries.replace_dead()

    def _on_lost_reader(self, engine: "Engine") -> None:
        """It would have died of SIGPIPE. Nothing else would, so nothing else is stopped."""
        if engine.process.pid == self._command_pid:
            tasks.post(StopRequested(NO_READER))
        elif self._summarise(engine).has_inner:
            return
        elif not engine.is_rescue:
            for say in self.take([(Do.INTERRUPT, engine.run.key)], f": {NO_READER}"):
                say()
        engine.lost_reader = True

    def _begin(self, engine: "Engine") -> None:
        self._found_one = True
        self.following.begin(engine, self._command_group, self._title)
        if engine.pidfd is not None:
            tasks.start(self._wait_for_end(engine, engine.pidfd), "service")

    # A stop

    def take(self, steps: Sequence[tuple[Do, str]], why: str = "") -> list[Callable[[], None]]:
        """Take steps against engines. Returns a call that logs it, for each that did anything."""
        self.following.canaries.ask()  # a signal that has reached one counts as its interrupt
        lines: list[Callable[[], None]] = []
        for step, key in steps:
            engine = self.following.by_key.get(key)
            if not engine or engine.run.ended or not tree.may_live(engine.process):
                continue
            with tasks.vital(step.name.lower().replace("_", " ")):
                passed_down = self.following.inners.pass_down(engine, step)
                if not passed_down and (line := self._take(step, engine)):
                    gentle = step is Do.INTERRUPT
                    say = partial(log.warning, "engine_forced")
                    say = partial(log.info, "engine_interrupted") if gentle else say
                    lines.append(partial(say, line + why, **engine.run.label))
                    engine.note(forced=engine.run.forced or (None if gentle else time.time()))
                self.following.publish(engine)
        return lines

    def _take(self, step: Do, engine: "Engine") -> str | None:
        if not engine.reachable and step is not Do.UNBLOCK:
            return None
        if step is Do.INTERRUPT and self._interrupt(engine, 1):
            return "interrupted the engine"
        if step is Do.UNBLOCK and self.following.pipes.unblock(engine.pipes):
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

    def _interrupt(self, engine: "Engine", nth: int) -> bool:
        """Send its first or second interrupt, unless something else has."""
        engine.count_interrupts()
        ours = engine.run.interrupts < nth and host.count_interrupt(engine.process, nth)
        if ours:
            with suppress(ProcessLookupError):
                os.kill(engine.process.pid, signal.SIGINT)
        engine.count_interrupts(sent=ours, at_least=nth)
        return ours

    def hold(self, key: str) -> None:
        """Stop an engine until ``let_on``, unless its parent would act on that."""
        engine = self.following.by_key.get(key)
        parent = engine and host.look(engine.parent)
        if engine and parent and parent.name not in tree.FOLLOWERS:
            group = tree.group_of(engine.run.pid)
            is_shells_job = terminal_group() == group and group != self._command_group
            if not is_shells_job:
                engine.is_held = True
                attempt(tree.send, engine.process, signal.SIGSTOP)

    def let_on(self, key: str) -> None:
        if (engine := self.following.by_key.get(key)) and engine.is_held:
            engine.is_held = False
            attempt(tree.send, engine.process, signal.SIGCONT)

    def pause_above(self, keys: Collection[str], number: int) -> None:
        engines = [engine for engine in self.engines.values() if engine.run.key in keys]
        self.following.pauses.pause_above(engines, self.processes, self._stop, number)

    def out_of_reach(self) -> list[str]:
        """What a person has to know at a stop."""
        lines = [
            f"{info.executable} (pid {info.process.pid}) has providers but is no known engine, so "
            "it is not interrupted and its lock may stay; if it is one, name it with --engine"
            for info in names.unknown_engines(self.processes, self._globs)
        ]
        return lines + [
            f"the engine (pid {engine.run.pid}) is another user's, so it cannot be interrupted; "
            "the command gets the signal instead. To protect it, run tfinit as that user"
            for engine in self.engines.values()
            if not engine.reachable
        ]

    def note_ctrl_c(self) -> None:
        """The terminal sent one to our group. An engine found just now has no canary to say so."""
        self.following.canaries.ask()
        for engine in self.engines.values():
            if not engine.run.interrupts and tree.group_of(engine.run.pid) == os.getpgrp():
                engine.hear(signal.SIGINT)

    # Ends

    def on_reaped(self, statuses: dict[int, int]) -> None:
        def ended(pid: int) -> bool:
            return pid in statuses and not os.WIFSTOPPED(statuses[pid])

        self._expecting &= not ended(self._command_pid)
        for engine in list(self.engines.values()):
            if any(ended(worker.pid) for worker in engine.workers):  # only as an orphan is it ours
                engine.note(left_providers=True)
            if ended(engine.process.pid):
                self._end(engine, statuses[engine.process.pid])

    async def _wait_for_end(self, engine: "Engine", pidfd: int) -> None:
        def is_over() -> bool:
            return self.engines.get(engine.process) is not engine

        with tasks.vital("see an engine end"):
            if not await tasks.until(is_over, fd=pidfd):
                self._end(engine, host.exit_status(engine.process, pidfd))
        engine.pidfd = None
        os.close(pidfd)

    def _poll_for_ends(self) -> None:
        """Where there is no pidfd. Our own children are left to the reaper, which has more."""
        for engine in list(self.engines.values()):
            unwatched = engine.pidfd is None and engine.parent != os.getpid()
            if unwatched and host.presence(engine.process) == "gone":
                self._end(engine, host.exit_status(engine.process, None))

    def _end(self, engine: "Engine", status: int | None) -> None:
        del self.engines[engine.process]
        alone = all(other.run.directory != engine.run.directory for other in self.engines.values())
        unclear = bool(engine.run.seen_holding) and status != 0
        walk = (attempt(self._walk) or []) if unclear and alone else []
        self.following.end(engine, status, walk, self._command_pid)

    def close(self) -> None:
        for engine in self.engines.values():
            self.let_on(engine.run.key)
            self.following.canaries.forget(engine)

"""The live engines: finding them, and seeing them end.

The rest of this package is imported at the first engine, so that a plain command pays nothing.
"""

import os
import time
from collections.abc import Callable, Collection, Sequence
from math import inf

from tfinit.core import limits
from tfinit.core.events import StopRequested, Trigger
from tfinit.core.hints import TYPE_CHECKING
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.stop import Action, Do, EngineSummary, Phase, Stop
from tfinit.engines import names
from tfinit.system import attempt, host, log, tasks, tree
from tfinit.system.loop import Loop

if TYPE_CHECKING:
    from tfinit.engines.engine import Engine
    from tfinit.engines.following import Following
    from tfinit.engines.steps import Steps

# Lists the processes to look at, parents first, without the given helpers and all below them.
Find = Callable[[Collection[int]], list[ProcessInfo]]
Follow = Callable[[], "Following"]


class Tempo:
    """``share`` of a core is the most that walking the tree may take."""

    def __init__(self, interval: float, share: float, full_walk: float = limits.FULL_WALK) -> None:
        self.interval, self.share, self.full_walk = interval, share, full_walk


EAGER = Tempo(limits.EAGER_POLL, 0.2)  # a run is yet to be seen with its lock
ALERT = Tempo(limits.ALERT_POLL, 0.01)
CALM = Tempo(5 * ALERT.interval, 0.005, 5 * limits.FULL_WALK)  # all is known about the engines
ALONE = Tempo(2 * CALM.interval, CALM.share, CALM.full_walk)  # and the command is one of them


class Schedule:
    """When to walk the process tree. No event says that a descendant was started, so we poll.

    Most polls only ask whether the kernel has handed out a pid since the last one. An engine or
    provider cannot start without that, since it makes threads.
    """

    def __init__(self) -> None:
        self._forks: object = None
        self._forked = self._walked = self._cost = 0.0

    def poll(self, tempo: Tempo) -> bool:
        """True if it is time to walk the tree."""
        now = time.monotonic()
        if now < self._walked + min(self._cost / tempo.share, CALM.interval):
            return False
        return self.poll_forks() or now > self._walked + tempo.full_walk

    def poll_forks(self) -> bool:
        """True if a program can have started since the last walk."""
        forks = host.forks()
        if forks is None or forks != self._forks:
            self._forks, self._forked = forks, time.monotonic()
        return self._walked < self._forked + limits.EXEC

    def note_walk(self, cpu_before: float) -> None:
        self._walked = time.monotonic()
        self._cost = time.process_time() - cpu_before


class Tracker:
    following: "Following"  # these two exist after ``prepare``
    steps: "Steps"

    def __init__(self, loop: Loop, stop: Stop, find: Find, follow: Follow) -> None:
        self.processes: list[ProcessInfo] = []  # at the last walk
        self.engines: dict[Process, Engine] = {}
        # Every group from outside our PID namespace reads as 0, so ours is then no guide.
        self.command_group = os.getpgrp() or None
        self._loop, self._stop, self._find, self._follow = loop, stop, find, follow
        self._globs, self._schedule = stop.settings.engines, Schedule()
        self.command_pid, self._title = 0, "canary"
        self._failed_at = -inf  # when an engine last ended, other than well
        self._expecting = False  # the command is an engine, and should be found at once
        self._is_prepared = self._had_engines = self._found_one = self._sees_visitors = False
        tasks.start(self._poll(), "service")

    def prepare(self) -> None:
        if not self._is_prepared:
            from tfinit.engines.steps import Steps

            self.following = self._follow()
            self.steps = Steps(self.following, self._stop, lambda: self.command_group)
            self._is_prepared = True

    def after_steps(self, speak: Callable[[], None]) -> None:
        """The first log line has to import its library, which must not delay an interrupt."""
        if self.engines:
            self.steps.take([], before_log=speak)
        else:
            speak()

    def summary(self) -> tuple[EngineSummary, ...]:
        return tuple(map(self._summarise, self.engines.values())) if self.engines else ()

    def _summarise(self, engine: "Engine") -> EngineSummary:
        has_inner = any(other.outer is engine for other in self.engines.values())
        facts = engine.is_rescue, has_inner, engine.saving, engine.reachable
        is_unread = engine.asked.plan_file and engine.locating  # it may be a plan to destroy
        effect = "" if is_unread else names.effect_of(engine.run.operation, engine.run.creates)
        more = engine.unguarded, engine.sweep, effect, self.following.owners.has_keeper(engine)
        hold = engine.may_finish, engine.awaited, engine.held_until
        return EngineSummary(engine.run.key, *facts, *more, *hold)

    @property
    def has_just_lost_one(self) -> bool:
        """A signal to our whole group can end an engine before we have read that signal."""
        return time.monotonic() < self._failed_at + limits.MOMENT

    def include_visitors(self) -> None:
        """The end of PID 1 kills what `exec` has started too, so a stop has to look there."""
        if os.getpid() == 1 and self.command_pid and not self._sees_visitors:
            below, self._sees_visitors = self._find, True
            self._find = lambda helpers: below(helpers) + tree.visitors()
            self.look()

    def command_started(self, pid: int, group: int, argv: Sequence[str], is_engine: bool) -> None:
        self.command_pid, self.command_group, self._expecting = pid, group, is_engine
        self._title = " ".join((self._title, *argv))
        self.look()
        # A plan that fails can be over in a moment, so we look again as soon as exec has finished.
        deadline = time.monotonic() + limits.MOMENT
        while is_engine and not self.engines and time.monotonic() < deadline:
            if host.launch(pid):
                return self.look()
            time.sleep(0.0005)

    def make_sure(self) -> None:
        """Call it before acting on there being no engine, since one may have just started."""
        if self._had_engines or self._globs or self._schedule.poll_forks():
            self.look()

    def look(self) -> None:
        with tasks.vital("look for engines"):
            cpu = time.process_time()
            self.processes = self._find(tasks.helpers())
            self._schedule.note_walk(cpu)
            if not self._had_engines:
                if any(info.name == "tfinit" for info in self.processes):
                    self.prepare()  # a shield is about to start an engine, which may be brief
                if not names.engines_among(self.processes, self._globs):
                    return
                self.prepare()
                self._had_engines = True
                self.processes = self._find(tasks.helpers())  # the imports took a while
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

    async def _poll(self) -> None:
        ticked = 0.0
        while True:
            tempo, self._found_one = self._tempo(), False
            with log.contained("watch the engines"):
                # There is no use in walking over zombies.
                if walks := not self._loop.reap_due and self._schedule.poll(tempo):
                    self.look()
                is_due = time.monotonic() > ticked + limits.FULL_WALK
                is_calm = tempo in (CALM, ALONE)
                if self._had_engines and (walks or is_due or not is_calm):
                    ticked = time.monotonic()
                    self._tick()
            await tasks.until(lambda: self._found_one, tempo.interval)

    def _tempo(self) -> Tempo:
        engines = self.engines.values()
        is_expecting = self._expecting or (
            self._stop.bars_applies and self._stop.phase is Phase.RELEASE
        )
        if any(engine.eager for engine in engines) or (is_expecting and not engines):
            return EAGER
        is_calm = engines and self._stop.began is None
        is_calm = is_calm and not any(map(self.following.needs_watching, engines))
        if is_calm and any(process.pid == self.command_pid for process in self.engines):
            return ALONE
        return CALM if is_calm else ALERT

    def _tick(self) -> None:
        self._poll_for_ends()
        for engine in list(self.engines.values()):
            if engine.asked.creates and not (engine.run.creates or engine.run.seen_holding):
                # It was held as a barred apply, but its plan has turned out to be a teardown.
                engine.let_on()
            for step in self.following.tick(engine):
                self.steps.take([Action(step, engine.run.key)])
            self.following.guard(engine, self.command_group, self._title)
        self.following.owners.tend()
        self.following.pauses.relieve(self.engines.values())
        self.following.pauses.keep()
        self.following.pipes.check_readers({process.pid for process in self.engines})
        for engine in list(self.engines.values()):
            if not engine.lost_reader and self.following.check_reader(engine):
                self._on_lost_reader(engine)
        self.following.canaries.replace_dead()

    def _on_lost_reader(self, engine: "Engine") -> None:
        """Without us only this engine would have died of SIGPIPE, so only it is stopped."""
        if engine.process.pid == self.command_pid:
            tasks.post(StopRequested(Trigger.NO_READER))
        elif self._summarise(engine).has_inner:
            return
        elif not engine.is_rescue:
            why = ": the reader of an engine's output is gone"
            self.steps.take([Action(Do.INTERRUPT, engine.run.key)], why=why)
        engine.lost_reader = True

    def _begin(self, engine: "Engine") -> None:
        self._found_one = True
        above = (one.process.pid for one in tree.ancestors(engine.parent))
        engine.is_visitor = not self.command_pid or (
            self._sees_visitors and os.getpid() not in above
        )
        if self._stop.bars_applies and self._stop.command.is_through and engine.run.creates:
            engine.hold(self.command_group)  # a saved plan would be under way in a moment
        self.following.begin(engine, self.command_group, self._title)
        if engine.pidfd is not None:
            tasks.start(self._wait_for_end(engine, engine.pidfd), "service")

    def on_reaped(self, statuses: dict[int, int]) -> None:
        def ended(pid: int) -> bool:
            return pid in statuses and not os.WIFSTOPPED(statuses[pid])

        self._expecting &= not ended(self.command_pid)
        for engine in list(self.engines.values()):
            if any(ended(worker.pid) for worker in engine.workers):  # so it was orphaned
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
        """A pidfd's news can come after that of the script's end. Children go to the reaper."""
        walked = {info.process for info in self.processes}
        for process, engine in list(self.engines.items()):
            in_doubt = engine.pidfd is None or process not in walked
            if in_doubt and engine.parent != os.getpid() and host.presence(process) == "gone":
                self._end(engine, host.exit_status(process, engine.pidfd))

    def _end(self, engine: "Engine", status: int | None) -> None:
        del self.engines[engine.process]
        self._failed_at = time.monotonic() if status != 0 else self._failed_at
        alone = all(other.run.directory != engine.run.directory for other in self.engines.values())
        unclear = bool(engine.run.seen_holding) and status != 0
        walk = (attempt(self._find, tasks.helpers()) or []) if unclear and alone else []
        self.following.end(engine, status, walk, self.command_pid)

    def close(self) -> None:
        for engine in self.engines.values():
            engine.let_on()
            self.following.canaries.forget(engine)

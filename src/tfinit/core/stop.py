"""The stop, as a state machine: what a signal means, the phases, the reason and the exit code.

This file knows the settings, the time that it is told, and a summary of what is alive. It may not
know a pid or a file, and it does nothing: it says what is to be done, and when to ask again. It
reacts to how things stand rather than to what just happened, so a missed turn loses nothing.
"""

from collections.abc import Iterator
from enum import Enum
from math import inf
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM
from typing import Literal, NamedTuple

from tfinit.core.budget import Budget, share_out
from tfinit.core.events import Signal
from tfinit.core.settings import Settings, signal_name

STOP_SIGNALS = {SIGTERM, SIGINT, SIGHUP, SIGQUIT}
PRE_STOP = "preStop"
TERM = Signal(SIGTERM)

IMPATIENCE = 2.0  # a Ctrl-C this long after the first is not part of the same burst
SWEEP_GAP = 0.02  # a sender that signals every process in turn reaches the engine within this
SWEEP_STEP = 0.06  # a slow one, in our PID namespace, takes this much more for each process
DOUBT = 1.0  # the longest wait to see whether the signal reaches the engines too
CANCEL = 1.0  # for an engine to unlock by itself between a second Ctrl-C and the kill of a third
FORCE_BY_HAND = 4.0  # the forcing steps after a second Ctrl-C spread over this
PROGRESS_EVERY = 5.0
READ = 1.0  # the most that a standalone `prestop` spends on reading lock IDs
LEFTOVER = 0.1  # for a leftover to end by itself, and again after it was asked to
FOR_KEEPERS = 10.0  # if the stop has no deadline
TO_REPORT = 0.25  # even if we come to it late
LINGER = 2.0  # for the SIGTERM that follows a preStop hook


# A phase is carried out by the method of its name.
Phase = Enum("Phase", "RUN DRAIN INTERRUPT FORCE RELEASE SWEEP HOOK LINGER EXIT")
Do = Enum(
    "Do",
    "INTERRUPT UNBLOCK KILL_PROVIDERS INTERRUPT_AGAIN KILL COUNT_CTRL_C "  # to engines
    "PAUSE RESUME "  # the scripts above engines
    "START_COMMAND FORWARD LET_THROUGH KILL_COMMAND "  # LET_THROUGH: the signal that began the stop
    "SHOW_PROGRESS ANSWER_CALLERS END_KEEPERS END_LEFTOVERS KILL_LEFTOVERS RUN_HOOK REPORT",
)
# Each step begins at this share of the time for forcing; the kill comes at its end.
FORCING = ((0.0, Do.UNBLOCK), (0.3, Do.KILL_PROVIDERS), (0.65, Do.INTERRUPT_AGAIN))


class Action(NamedTuple):
    do: Do
    engine: str = ""
    signal: Signal = TERM


class EngineSummary(NamedTuple):
    key: str
    rescue: bool = False  # ignores interrupts, and is left to finish
    has_inner: bool = False  # another engine runs inside it
    saving: bool = False  # its providers are gone, so only the upload and the unlock are left
    reachable: bool = True  # we may signal it
    unguarded: tuple[float, float] = (inf, inf)  # when a signal could have reached it unnoticed
    sweep: int = 0  # how many processes a signal to each in turn takes to reach its canary


class World(NamedTuple):
    engines: tuple[EngineSummary, ...] = ()
    command: Literal["none", "waiting", "running", "ended"] = "none"
    code: int | None = 0  # the command's; with none, the one that we would exit with
    tasks: int = 0  # releases under way, the hook, or the writing of results
    leftovers: bool = False
    callers: int = 0  # preStop hooks that have not returned
    unanswered: bool = False  # one of them is still waiting for us
    reading: bool = False  # a lock's ID is being read, by a `prestop` that came only now
    keepers: bool = False  # of shields below us: they may still have output to pass on


class Stop:
    def __init__(self, settings: Settings, under_nohup: bool = False) -> None:
        self.settings = settings
        self.phase = Phase.RUN
        self.began: float | None = None
        self.cause = ""  # empty if no request came while there was something to stop
        self.first = TERM  # the signal that began it, or that stands for its cause
        self.held = False  # the first request's signal has not taken effect on the command
        self.heard: int | None = None  # that signal, if it also went to the group or to everyone
        self.pausing = False  # scripts are kept from their next step
        self.wake = 0.0  # ask again at this time, or when anything changes
        self.times = Budget()
        self.cut_off = inf  # a deadline from outside our own budget
        self.keepers_until = inf
        self.exit_code: int | None = None  # until it is decided
        self.has_command = True  # or the exit code is only our own
        self.stands_for_engine = False  # the command does, so no engine is its answer to a signal
        self._under_nohup = under_nohup
        self._later: list[Signal] = []  # other signals that were held back
        self._earlier: set[str] | None = None  # the engines from before the command had its signal
        self._is_through = False  # the command has had the first one
        self._came_back = False  # an engine turned up after the last had ended
        self._release_time: float | None = None
        self._term_seen = False
        self._term_due = False  # a preStop hook called, and the SIGTERM after it has not come
        self._forced = False
        self._now = self._entered = 0.0
        self._runs = 0
        self._last_crash = -inf
        self._next_progress = inf
        self._first_press = self._forced_by_hand = self._killed_by_hand = inf
        self._done: set[tuple[Do, str]] = set()

    @property
    def had_engines(self) -> bool:
        return self._runs > 0

    @property
    def reason(self) -> str:
        began = self.began if self.cause else None
        if self._forced:
            return "forced"
        # A crash long before the stop is in its run's verdict, but is not why we exit.
        if self._last_crash > (-inf if began is None else began - 1):
            return "crashed"
        return "exited" if began is None else "stopped"

    # News

    def is_plain(self, received: Signal, has_engines: bool) -> bool:
        """Whether this signal is simply for the command."""
        if received.number in self.settings.rewrites:
            return False
        is_repeat = self._term_seen and self._is_through and not received.keyboard
        return received.number not in STOP_SIGNALS or (is_repeat and not has_engines)

    def _is_request(self, received: Signal) -> bool:
        """Whether this signal could begin a stop."""
        becomes = self._rewritten(received).number
        if not becomes or (received.number == SIGHUP and self._under_nohup):
            return False
        return received.number in STOP_SIGNALS or becomes in STOP_SIGNALS

    def on_signal(self, received: Signal, world: World, now: float) -> list[Action]:
        forward = Action(Do.FORWARD, signal=self._rewritten(received))
        if not self._is_request(received):
            return [forward] if forward.signal.number else []
        is_term = SIGTERM in (received.number, forward.signal.number)
        after_prestop = is_term and self._term_due  # that call stood for it
        if is_term:
            self._term_seen, self._term_due = True, False
        begun, actions = self.began is not None, []
        is_ctrl_c = received.number == SIGINT and received.keyboard
        is_for_us = world.engines or world.command != "running" or self.stands_for_engine
        if not begun and (is_for_us or is_term):
            self.request(signal_name(received.number), world, now, received)
        elif begun and not self._is_through:
            known = {held.number for held in (self.first, *self._later)}
            self._later += [] if received.number in known or received.keyboard else [received]
        elif not after_prestop and (not world.engines or self.lets_finish(world)):
            actions.append(forward)
        return actions + (self.on_ctrl_c(world, now) if is_ctrl_c else [])

    def on_heard(self, received: Signal, world: World, now: float) -> list[Action]:
        """A signal reached the engines, and perhaps not us."""
        self.request(signal_name(received.number), world, now, received)
        if received.number == self.first.number and self._earlier is None:
            self.heard, self._earlier = received.number, {one.key for one in world.engines}
        return self.on_ctrl_c(world, now) if received.keyboard and self.settings.group else []

    def on_request(self, cause: str, world: World, now: float) -> None:
        self.request(cause, world, now)
        self._term_due |= cause == PRE_STOP and world.command != "none" and not self._term_seen

    def on_command_answers(self) -> None:
        """It handles the held signal, or is an engine, so its own exit code stands."""
        self.held = False

    def on_release_time(self, seconds: float) -> None:
        self._release_time = seconds

    def on_run_news(self, forced: bool, crashed_at: float) -> None:
        self._forced |= forced
        self._last_crash = max(self._last_crash, crashed_at)

    def request(self, cause: str, world: World, now: float, signal: Signal = TERM) -> None:
        """Begin the stop. Later requests change nothing."""
        if self.began is None:
            self.began, self._next_progress = now, now + 1
            self.first, self.held = signal, bool(world.engines)
            self.cause = cause if world.engines or world.command != "ended" else ""
            if signal.keyboard:  # the command has it already
                self._earlier = {engine.key for engine in world.engines}
            self._plan()

    def lets_finish(self, world: World) -> bool:
        """Whether there are engines, and all are the command's answer to its signal."""
        return bool(world.engines) and all(self._is_answer(one, world) for one in world.engines)

    def _is_answer(self, engine: EngineSummary, world: World) -> bool:
        is_new = self._earlier is not None and engine.key not in self._earlier
        return is_new and world.command == "running" and not self.stands_for_engine

    def set_budget(self, grace: float, reserve: float | None) -> None:
        self.settings = self.settings._replace(grace=grace, reserve=reserve)
        self._plan()

    def limit(self, finish: float) -> None:
        """Releases have to end by then, whatever our own budget."""
        self.cut_off, self.wake = min(self.cut_off, finish), self._now
        self.times = self.times._replace(finish=min(self.times.finish, finish))

    def on_ctrl_c(self, world: World, now: float) -> list[Action]:
        if self._earlier is not None:
            self._earlier |= {engine.key for engine in world.engines}
        if world.engines and self._first_press < inf:
            self._forced = True
            if self._forced_by_hand == inf:
                self._forced_by_hand = now
            elif self._killed_by_hand == inf:
                self._killed_by_hand = max(now, self._forced_by_hand + CANCEL)
        elif now > self._first_press + IMPATIENCE and world.command != "running":
            self.limit(now)  # a person will not wait for the releases
        if self.began is not None:
            self._first_press = min(self._first_press, now)
        return [Action(Do.COUNT_CTRL_C)] if world.engines and not self.settings.group else []

    def _rewritten(self, received: Signal) -> Signal:
        number = self.settings.rewrites.get(received.number)
        return received if number is None else received._replace(number=number)

    # What follows

    def advance(self, world: World, now: float) -> list[Action]:
        self._now, self.wake = now, inf
        if world.engines and world.command == "ended" and self.began is None:
            self.request("the command exited and left an engine", world, now)
            self.held = False
        if len(world.engines) > self._runs and self.began is not None:
            self._runs = len(world.engines)
            self._plan()
        if self._first_press < inf and self.lets_finish(world):  # those presses were not for it
            self._first_press = self._forced_by_hand = self._killed_by_hand = inf
            self._enter(Phase.DRAIN)
        while (phase := self.phase) is not Phase.EXIT:
            if actions := list(getattr(self, f"_{phase.name.lower()}")(world)):
                self.wake = now  # they change the world, so look at it again before going on
                return actions
            if self.phase is phase:
                break
        return []

    # One method for each phase.

    def _run(self, world: World) -> Iterator[Action]:
        if self.began is not None:
            self._enter(Phase.DRAIN)
        elif world.command == "waiting":
            if not world.tasks:
                yield Action(Do.START_COMMAND)
        elif world.command != "running" and not world.engines:
            self._enter(Phase.RELEASE)

    def _drain(self, world: World) -> Iterator[Action]:
        if self.settings.forward_first:
            yield from self._let_through(world)
        yield from self._pause(world)
        wait = min(READ, (self.times.force - self._entered) / 3) if world.reading else SWEEP_GAP
        drained = min(self.times.interrupt, self._forced_by_hand)
        if not world.engines:
            self._enter(Phase.RELEASE)
        elif self._reached(self._entered + wait) and self._reached(drained):
            self._enter(Phase.INTERRUPT)
        else:
            yield from self._progress()

    def _interrupt(self, world: World) -> Iterator[Action]:
        times = self.times
        if not world.engines:
            self._enter(Phase.RELEASE)
        elif self._reached(min(times.force, self._forced_by_hand)):
            self._enter(Phase.FORCE)
        else:
            yield from self._pause(world)
            for engine in world.engines:
                due = self._interrupt_due(engine, world)
                # An interrupted engine kills its provisioners, and an inner engine with them.
                if not engine.rescue and not engine.has_inner and self._reached(due):
                    yield from self._once(Do.INTERRUPT, engine.key)
                    if self._reached((max(due, times.interrupt) + times.force) / 2):
                        yield from self._once(Do.UNBLOCK, engine.key, tag="early")
            if not _any_reachable(world):  # but their parents may be
                yield from self._let_through(world)
            yield from self._progress()

    def _force(self, world: World) -> Iterator[Action]:
        if not world.engines:
            self._enter(Phase.RELEASE)
            return
        yield from self._pause(world)
        times = self.times
        last_call = self._reached(min(times.finish, self._killed_by_hand))
        for engine in world.engines:
            kill = times.kill_saving if engine.saving else times.kill
            if last_call or (not engine.rescue and self._reached(kill)):
                yield from self._once(Do.KILL, engine.key)
            elif not engine.rescue:
                yield from self._once(Do.INTERRUPT, engine.key)
                for share, step in FORCING:
                    by_clock = times.force + (kill - times.force) * share if kill < inf else inf
                    if engine.saving and step is not Do.UNBLOCK:  # it would cancel the upload
                        by_clock = inf
                    if self._reached(min(by_clock, self._forced_by_hand + FORCE_BY_HAND * share)):
                        yield from self._once(step, engine.key)
        if self._reached(times.finish):  # not even SIGKILL ends a process that hangs in the kernel
            self._enter(Phase.RELEASE)

    def _release(self, world: World) -> Iterator[Action]:
        late = self._reached(self.times.finish)
        if world.engines and self.began is not None and not late:
            self._came_back = self._runs > 0
            self._enter(Phase.DRAIN)
            return
        # A parent that hears of the stop may remove an unsaved state, or close a tunnel. But one
        # that keeps starting engines has to hear of it, and any needs some time to answer.
        settling = self._runs and world.tasks and not (late or self._came_back)
        halfway = (self._entered + self.times.finish) / 2
        if self.began is not None and (not settling or self._reached(halfway)):
            yield from self._let_through(world)
        if world.unanswered and not world.tasks:
            yield Action(Do.ANSWER_CALLERS)
        running = world.command == "running"
        if running and late:
            self._forced = True
            yield from self._once(Do.KILL_COMMAND)
        if late or not (running or world.tasks or world.engines):
            self._enter(Phase.SWEEP)
        elif self._runs:
            yield from self._progress()

    def _sweep(self, world: World) -> Iterator[Action]:
        late = self._reached(self.times.finish)
        if (world.engines or world.tasks) and not late:
            self._enter(Phase.RELEASE)
        elif world.keepers and not self._reached(self._give_keepers_time()):
            if self._reached(self._entered + LEFTOVER):
                yield from self._once(Do.END_KEEPERS)
                yield from self._once(Do.END_LEFTOVERS)
            yield from self._progress()
        elif not world.leftovers:
            self._enter(Phase.HOOK)
        elif late or self._reached(self._entered + 2 * LEFTOVER):
            yield Action(Do.KILL_LEFTOVERS)
            self._enter(Phase.HOOK)
        elif self._reached(self._entered + LEFTOVER):
            yield from self._once(Do.END_LEFTOVERS)

    def _give_keepers_time(self) -> float:
        until = self.times.finish if self.times.finish < inf else self._now + FOR_KEEPERS
        self.keepers_until = min(self.keepers_until, until)
        return self.keepers_until

    def _hook(self, world: World) -> Iterator[Action]:
        self.exit_code = self._decide_exit_code(world) if self.exit_code is None else self.exit_code
        # Each task keeps to its own deadline.
        if world.tasks and not self._reached(self.times.last):
            return
        if self.settings.hook and (Do.RUN_HOOK, "") not in self._done:
            yield from self._once(Do.RUN_HOOK)
        elif (Do.REPORT, "") not in self._done:
            self.times = self.times._replace(last=max(self.times.last, self._now + TO_REPORT))
            yield from self._once(Do.REPORT)
        else:
            self._enter(Phase.LINGER)

    def _linger(self, world: World) -> Iterator[Action]:
        # If the container ends while its preStop hook runs, the pod gets a warning.
        if world.unanswered:
            yield Action(Do.ANSWER_CALLERS)
        waiting = world.callers or self._term_due
        if not waiting or self._reached(min(self._entered + LINGER, self.times.exit)):
            self._enter(Phase.EXIT)

    # What the phases have in common.

    def _pause(self, world: World) -> Iterator[Action]:
        is_told = self.settings.forward_first or self.first.keyboard
        is_told |= self.stands_for_engine and self._is_through  # or its trap would run again
        for engine in () if is_told and world.command == "running" else world.engines:
            if engine.reachable and not self._is_answer(engine, world):
                # A drain pauses less than an interrupt does.
                tag = "drain" if self.phase is Phase.DRAIN else ""
                for action in self._once(Do.PAUSE, engine.key, tag):
                    self.pausing = True
                    yield action

    def _let_through(self, world: World) -> Iterator[Action]:
        if self._earlier is None:
            self._earlier = {engine.key for engine in world.engines}
        if not self._is_through:
            self._is_through = True
            yield Action(Do.LET_THROUGH, signal=self._rewritten(self.first))
        while self._later:
            yield Action(Do.FORWARD, signal=self._rewritten(self._later.pop(0)))
        # A script could pass its signal on, as a second interrupt.
        if self.pausing and (self.phase is Phase.RELEASE or not _any_reachable(world)):
            self.pausing = False
            yield Action(Do.RESUME)

    def _interrupt_due(self, engine: EngineSummary, world: World) -> float:
        if self._is_answer(engine, world):
            return self.times.interrupt_answer
        began = self.began or 0.0
        if not self.first.nearby:
            return began
        # Its sender may signal the engine too, or have done so, and two interrupts lose state.
        unseen = engine.unguarded[0] <= began <= engine.unguarded[1]
        wait = DOUBT if unseen else SWEEP_GAP + SWEEP_STEP * engine.sweep
        return began + min(wait, DOUBT, (self.times.force - began) / 8)

    def _decide_exit_code(self, world: World) -> int:
        if world.command == "none":
            self.has_command = False
            return world.code or 0
        code = 128 + SIGKILL if world.code is None else world.code
        if world.command == "waiting" or (code == 0 and self.held):
            code = 128 + self.first.number
        return 0 if code in self.settings.successes else code

    def _plan(self) -> None:
        if self.began is not None:
            began, shares = self.began, share_out(self.settings, self._runs, self._release_time)
            self.times = Budget(*(began + time for time in shares))
            self.limit(self.cut_off)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._entered = phase, self._now

    def _reached(self, time: float) -> bool:
        """Whether it is that late; if not, we are woken then."""
        if self._now < time:
            self.wake = min(self.wake, time)
        return self._now >= time

    def _once(self, do: Do, engine: str = "", tag: str = "") -> Iterator[Action]:
        if (do, engine + tag) not in self._done:
            self._done.add((do, engine + tag))
            yield Action(do, engine, self._rewritten(self.first))

    def _progress(self) -> Iterator[Action]:
        if self._reached(self._next_progress):
            self._next_progress = self._now + PROGRESS_EVERY
            yield Action(Do.SHOW_PROGRESS)


def _any_reachable(world: World) -> bool:
    return any(engine.reachable for engine in world.engines)

"""The stop, as a state machine: what a signal means, the phases, the reason and the exit code.

This file knows the settings, the time that it is told, and a summary of what is alive. It may not
know a pid or a file, and it does nothing: it says what is to be done, and when to ask again. It
reacts to how things stand rather than to what just happened, so an engine that turns up late needs
no rule of its own.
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
CANCEL = 1.0  # for an engine to unlock by itself between a second Ctrl-C and the kill of a third
FORCE_BY_HAND = 4.0  # the forcing steps after a second Ctrl-C spread over this
PROGRESS_EVERY = 5.0
READ = 1.0  # the most that a standalone `prestop` spends on reading lock IDs
LEFTOVER = 0.1  # for a leftover to end by itself, and again after it was asked to
TO_REPORT = 0.25  # even if we come to it late
LINGER = 2.0  # for the SIGTERM that follows a preStop hook


# A phase is carried out by the method of its name.
Phase = Enum("Phase", "RUN DRAIN INTERRUPT FORCE RELEASE SWEEP HOOK LINGER EXIT")
Do = Enum(
    "Do",
    "INTERRUPT UNBLOCK KILL_PROVIDERS INTERRUPT_AGAIN KILL COUNT_CTRL_C "  # to engines
    "START_COMMAND FORWARD LET_THROUGH KILL_COMMAND "  # LET_THROUGH: the signal that began the stop
    "SHOW_PROGRESS ANSWER_CALLERS END_LEFTOVERS KILL_LEFTOVERS RUN_HOOK REPORT",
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


class World(NamedTuple):
    engines: tuple[EngineSummary, ...] = ()
    command: Literal["none", "waiting", "running", "ended"] = "none"
    code: int | None = 0  # the command's; with none, the one that we would exit with
    tasks: int = 0  # releases under way, the hook, or the writing of results
    leftovers: bool = False
    callers: int = 0  # preStop hooks that have not returned
    unanswered: bool = False  # one of them is still waiting for us
    reading: bool = False  # a lock's ID is being read, by a `prestop` that came only now


class Stop:
    def __init__(self, settings: Settings, under_nohup: bool = False) -> None:
        self.settings = settings
        self.phase = Phase.RUN
        self.began: float | None = None
        self.cause = ""  # empty if no request came while there was something to stop
        self.held = False  # the first request's signal has not taken effect on the command
        self.wake = 0.0  # ask again at this time, or when anything changes
        self.times = Budget(inf, inf, inf, inf, inf, inf)
        self.exit_code: int | None = None  # until it is decided
        self._under_nohup = under_nohup
        self._first = TERM
        self._term_seen = False
        self._term_due = False  # a preStop hook called, and the SIGTERM after it has not come
        self._forced = False
        self._now = self._entered = 0.0
        self._runs = 0
        self._last_crash = -inf
        self._limit = self._next_progress = inf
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

    def is_request(self, received: Signal) -> bool:
        """Whether this signal could begin a stop."""
        becomes = self._rewritten(received).number
        if not becomes or (received.number == SIGHUP and self._under_nohup):
            return False
        return received.number in STOP_SIGNALS or becomes in STOP_SIGNALS

    def on_signal(self, received: Signal, world: World, now: float) -> list[Action]:
        forward = Action(Do.FORWARD, signal=self._rewritten(received))
        if not self.is_request(received):
            return [forward] if forward.signal.number else []
        is_term = SIGTERM in (received.number, forward.signal.number)
        after_prestop = is_term and self._term_due  # that call stood for it
        if is_term:
            self._term_seen, self._term_due = True, False
        begun, actions = self.began is not None, []
        if world.engines or world.command != "running" or (is_term and not begun):
            self.request(signal_name(received.number), world, now, received)
        elif not after_prestop and (not begun or (Do.LET_THROUGH, "") in self._done):
            actions.append(forward)
        if received == (SIGINT, True):
            actions += self._on_ctrl_c(world, now)
        return actions

    def on_heard(self, received: Signal, world: World, now: float) -> list[Action]:
        """A signal reached the engines, and perhaps not us."""
        self.request(signal_name(received.number), world, now, received)
        return self._on_ctrl_c(world, now) if received.keyboard and self.settings.group else []

    def on_request(self, cause: str, world: World, now: float) -> None:
        self.request(cause, world, now)
        self._term_due |= cause == PRE_STOP and world.command != "none" and not self._term_seen

    def on_command_answers(self) -> None:
        """It handles the held signal, or is an engine, so its own exit code stands."""
        self.held = False

    def on_run_news(self, forced: bool, crashed_at: float) -> None:
        self._forced |= forced
        self._last_crash = max(self._last_crash, crashed_at)

    def request(self, cause: str, world: World, now: float, signal: Signal = TERM) -> None:
        """Begin the stop. Later requests change nothing."""
        if self.began is None:
            self.began, self._next_progress = now, now + 1
            self._first, self.held = signal, bool(world.engines)
            self.cause = cause if world.engines or world.command != "ended" else ""
            self._plan()

    def limit(self, finish: float) -> None:
        """Releases have to end by then, whatever our own budget."""
        self._limit, self.wake = min(self._limit, finish), self._now
        self.times = self.times._replace(finish=min(self.times.finish, finish))

    def _on_ctrl_c(self, world: World, now: float) -> list[Action]:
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
        number = self.settings.rewrites.get(received.number, received.number)
        return Signal(number, received.keyboard)

    # What follows

    def advance(self, world: World, now: float) -> list[Action]:
        self._now, self.wake = now, inf
        if world.engines and world.command == "ended" and self.began is None:
            self.request("the command exited and left an engine", world, now)
            self.held = False
        if len(world.engines) > self._runs and self.began is not None:
            self._runs = len(world.engines)
            self._plan()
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
            yield from self._once(Do.LET_THROUGH)
        wait = min(READ, (self.times.force - self._entered) / 3) if world.reading else SWEEP_GAP
        drained = min(self.times.interrupt, self._forced_by_hand)
        if not world.engines:
            self._enter(Phase.RELEASE)
        elif self._reached(self._entered + wait) and self._reached(drained):
            self._enter(Phase.INTERRUPT)
        else:
            yield from self._progress()

    def _interrupt(self, world: World) -> Iterator[Action]:
        if not world.engines:
            self._enter(Phase.RELEASE)
        elif self._reached(min(self.times.force, self._forced_by_hand)):
            self._enter(Phase.FORCE)
        else:
            for engine in world.engines:
                # An interrupted engine kills its provisioners, and an inner engine with them.
                if not engine.rescue and not engine.has_inner:
                    yield from self._once(Do.INTERRUPT, engine.key)
            yield from self._progress()

    def _force(self, world: World) -> Iterator[Action]:
        if not world.engines:
            self._enter(Phase.RELEASE)
            return
        times = self.times
        steps = [Do.INTERRUPT]
        for share, step in FORCING:
            by_clock = times.force * (1 - share) + times.kill * share if times.kill < inf else inf
            if self._reached(min(by_clock, self._forced_by_hand + FORCE_BY_HAND * share)):
                steps.append(step)
        kill = self._reached(min(times.kill, self._killed_by_hand))
        last_call = self._reached(min(times.finish, self._killed_by_hand))
        for engine in world.engines:
            if last_call or (kill and not engine.rescue):
                yield from self._once(Do.KILL, engine.key)
            elif not engine.rescue:
                for step in steps:
                    yield from self._once(step, engine.key)
        if self._reached(times.finish):  # not even SIGKILL ends a process that hangs in the kernel
            self._enter(Phase.RELEASE)

    def _release(self, world: World) -> Iterator[Action]:
        late = self._reached(self.times.finish)
        if world.engines and self.began is not None and not late:
            self._enter(Phase.DRAIN)
            return
        # A parent that hears of the stop may remove an unsaved state, or close a tunnel.
        settling, halfway = self._runs and world.tasks, (self._entered + self.times.finish) / 2
        if self.began is not None and (not settling or late or self._reached(halfway)):
            yield from self._once(Do.LET_THROUGH)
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
        elif not world.leftovers:
            self._enter(Phase.HOOK)
        elif late or self._reached(self._entered + 2 * LEFTOVER):
            yield Action(Do.KILL_LEFTOVERS)
            self._enter(Phase.HOOK)
        elif self._reached(self._entered + LEFTOVER):
            yield from self._once(Do.END_LEFTOVERS)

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

    def _decide_exit_code(self, world: World) -> int:
        if world.command == "none":
            return world.code or 0
        code = 128 + SIGKILL if world.code is None else world.code
        if world.command == "waiting" or (code == 0 and self.held):
            code = 128 + self._first.number
        return 0 if code in self.settings.successes else code

    def _plan(self) -> None:
        if self.began is not None:
            began = self.began
            self.times = Budget(*(began + time for time in share_out(self.settings, self._runs)))
            self.limit(self._limit)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._entered = phase, self._now

    def _reached(self, time: float) -> bool:
        """Whether it is that late; if not, we are woken then."""
        if self._now < time:
            self.wake = min(self.wake, time)
        return self._now >= time

    def _once(self, do: Do, engine: str = "") -> Iterator[Action]:
        if (do, engine) not in self._done:
            self._done.add((do, engine))
            yield Action(do, engine, self._rewritten(self._first))

    def _progress(self) -> Iterator[Action]:
        if self._reached(self._next_progress):
            self._next_progress = self._now + PROGRESS_EVERY
            yield Action(Do.SHOW_PROGRESS)

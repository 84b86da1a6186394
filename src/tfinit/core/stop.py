"""The stop, as a state machine.

This file knows the settings, the time that it is told, and a summary of what is alive. It may not
know a pid, a signal or a file, and it does nothing: it says what is to be done, and when to ask
again. It reacts to how things stand rather than to what just happened, so an engine that turns up
late needs no rule of its own.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from tfinit.core.budget import Budget, share_out
from tfinit.core.settings import Settings

SWEEP_GAP = 0.02  # a sender that signals every process in turn reaches the engine within this
CANCEL = 1.0  # for an engine to unlock by itself between a second Ctrl-C and the kill of a third
FORCE_BY_HAND = 4.0  # the forcing steps after a second Ctrl-C spread over this
PROGRESS_EVERY = 5.0
READ = 1.0  # the most that a standalone `prestop` spends on reading lock IDs
LEFTOVER = 0.1  # for a leftover to end by itself, and again after it was asked to
LINGER = 2.0  # for the SIGTERM that follows a preStop hook


class Phase(Enum):
    RUN = auto()
    DRAIN = auto()
    INTERRUPT = auto()
    FORCE = auto()
    RELEASE = auto()
    SWEEP = auto()
    HOOK = auto()
    LINGER = auto()
    EXIT = auto()


class Do(Enum):
    INTERRUPT = auto()
    UNBLOCK = auto()
    KILL_PROVIDERS = auto()
    INTERRUPT_AGAIN = auto()
    KILL = auto()
    FORWARD = auto()
    SHOW_PROGRESS = auto()
    ANSWER_CALLERS = auto()
    KILL_COMMAND = auto()
    END_LEFTOVERS = auto()
    KILL_LEFTOVERS = auto()
    RUN_HOOK = auto()
    REPORT = auto()


# Each step begins at this share of the time for forcing; the kill comes at its end.
FORCING = ((0.0, Do.UNBLOCK), (0.3, Do.KILL_PROVIDERS), (0.65, Do.INTERRUPT_AGAIN))


class Action(NamedTuple):
    do: Do
    engine: str = ""


class Engine(NamedTuple):
    id: str
    rescue: bool = False  # ignores interrupts, and is left to finish
    has_inner: bool = False  # another engine runs inside it
    reading: bool = False  # its lock's ID is being read, by a `prestop` that came only now


class World(NamedTuple):
    engines: tuple[Engine, ...] = ()
    command: bool = False  # it lives, or is yet to be started
    tasks: int = 0  # releases under way, or the hook
    leftovers: bool = False
    callers: int = 0  # preStop hooks that have not returned
    unanswered: bool = False  # one of them is still waiting for us


class Shutdown:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.phase = Phase.RUN
        self.began: float | None = None
        self.wake = inf  # ask again at this time, or when anything changes
        self.times = Budget(inf, inf, inf, inf, inf)
        self.term_due = False  # a preStop hook called, and the SIGTERM after it has not come
        self._now = 0.0
        self._entered = 0.0
        self._runs = 0
        self._limit = inf
        self._forced_by_hand = inf
        self._killed_by_hand = inf
        self._next_progress = inf
        self._done: set[Action] = set()

    @property
    def has_forwarded(self) -> bool:
        return Action(Do.FORWARD) in self._done

    def request(self, now: float) -> None:
        """Begin the stop. Later requests change nothing."""
        if self.began is None:
            self.began = now
            self._next_progress = now + 1
            self._plan()

    def insist(self, now: float) -> None:
        """A person pressed Ctrl-C again."""
        if self._forced_by_hand == inf:
            self._forced_by_hand = now
        elif self._killed_by_hand == inf:
            self._killed_by_hand = max(now, self._forced_by_hand + CANCEL)

    def give_up(self, now: float) -> None:
        """A person will not wait for the releases."""
        self.limit(now)

    def limit(self, finish: float) -> None:
        """Releases have to end by then, whatever our own budget."""
        self._limit = min(self._limit, finish)
        self.times = self.times._replace(finish=min(self.times.finish, finish))

    def advance(self, world: World, now: float) -> list[Action]:
        self._now, self.wake = now, inf
        if len(world.engines) > self._runs:
            self._runs = len(world.engines)
            self._plan()
        while True:
            phase = self.phase
            actions = list(_PHASES[phase](self, world))
            if actions:
                self.wake = now  # they change the world, so look at it again before going on
            if actions or self.phase is phase:
                return actions

    # One method for each phase.

    def _run(self, world: World) -> Iterator[Action]:
        if self.began is not None:
            self._enter(Phase.DRAIN)
        elif not world.command and not world.engines:
            self._enter(Phase.RELEASE)
        yield from ()

    def _drain(self, world: World) -> Iterator[Action]:
        if self.settings.forward_first:
            yield from self._once(Do.FORWARD)
        reading = any(engine.reading for engine in world.engines)
        wait = min(READ, (self.times.force - self._entered) / 3) if reading else SWEEP_GAP
        if not world.engines:
            self._enter(Phase.RELEASE)
        elif self._reached(self._entered + wait) and self._reached(
            min(self.times.interrupt, self._forced_by_hand)
        ):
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
                    yield from self._once(Do.INTERRUPT, engine.id)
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
                yield from self._once(Do.KILL, engine.id)
            elif not engine.rescue:
                for step in steps:
                    yield from self._once(step, engine.id)
        if self._reached(times.finish):  # not even SIGKILL ends a process that hangs in the kernel
            self._enter(Phase.RELEASE)

    def _release(self, world: World) -> Iterator[Action]:
        late = self._reached(self.times.finish)
        if world.engines and self.began is not None and not late:
            self._enter(Phase.DRAIN)
            return
        if self.began is not None:
            yield from self._once(Do.FORWARD)
        if world.unanswered and not world.tasks:
            yield Action(Do.ANSWER_CALLERS)
        if world.command and late:
            yield from self._once(Do.KILL_COMMAND)
        if late or not (world.command or world.tasks or world.engines):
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
        if self.settings.hook and Action(Do.RUN_HOOK) not in self._done:
            yield from self._once(Do.RUN_HOOK)
        elif not world.tasks:  # the hook's task keeps to `times.exit` by itself
            yield Action(Do.REPORT)
            self._enter(Phase.LINGER)

    def _linger(self, world: World) -> Iterator[Action]:
        # If the container ends while its preStop hook runs, the pod gets a warning.
        if world.unanswered:
            yield Action(Do.ANSWER_CALLERS)
        waiting = world.callers or self.term_due
        if not waiting or self._reached(min(self._entered + LINGER, self.times.exit)):
            self._enter(Phase.EXIT)

    def _exit(self, world: World) -> Iterator[Action]:
        yield from ()

    # What the phases have in common.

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
        action = Action(do, engine)
        if action not in self._done:
            self._done.add(action)
            yield action

    def _progress(self) -> Iterator[Action]:
        if self._reached(self._next_progress):
            self._next_progress = self._now + PROGRESS_EVERY
            yield Action(Do.SHOW_PROGRESS)


_PHASES: dict[Phase, Callable[[Shutdown, World], Iterator[Action]]] = {
    Phase.RUN: Shutdown._run,
    Phase.DRAIN: Shutdown._drain,
    Phase.INTERRUPT: Shutdown._interrupt,
    Phase.FORCE: Shutdown._force,
    Phase.RELEASE: Shutdown._release,
    Phase.SWEEP: Shutdown._sweep,
    Phase.HOOK: Shutdown._hook,
    Phase.LINGER: Shutdown._linger,
    Phase.EXIT: Shutdown._exit,
}

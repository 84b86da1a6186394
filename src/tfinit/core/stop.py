"""The stop, as a state machine.

A stop goes through the phases in ``PHASES``, at the end of this file. Each phase has what is to be
done in it, and the conditions on which it gives way to another. An ordinary exit takes the same
path, with nothing left to do in most of the phases.

The machine does nothing itself. On each turn it is given the time and a ``World``, which sums up
what is alive, and it answers with actions and with when to ask again. It reacts to how things stand
and not to what has just happened, so a turn that is missed loses nothing.

The signal that begins a stop is held back from the command until the engines have ended, because
many commands would kill their engine on hearing it. Only one that manages its engines hears early.
An engine that the command starts after it has had its signal is the command's answer, such as a
teardown, and may run while there is time. But if the stop found the command in a call of an
engine, a later apply is only its next step, and is barred.
"""

from collections.abc import Callable, Iterator
from enum import Enum
from math import inf
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM

from tfinit.core import limits
from tfinit.core.budget import Budget, Deadlines
from tfinit.core.events import Signal, Trigger
from tfinit.core.hints import Literal, NamedTuple
from tfinit.core.settings import Settings

STOP_SIGNALS = {SIGTERM, SIGINT, SIGHUP, SIGQUIT}
TERM = Signal(SIGTERM)

Phase = Enum("Phase", "RUN DRAIN INTERRUPT FORCE RELEASE CLEAN_UP HOOK LINGER EXIT")
Do = Enum(
    "Do",
    "FINISH INTERRUPT UNBLOCK KILL_PROVIDERS INTERRUPT_AGAIN KILL COUNT_CTRL_C "  # to engines
    "PAUSE WAKE_MANAGERS RESUME BAR_APPLIES "  # the scripts above engines
    "START_COMMAND FORWARD LET_THROUGH KILL_COMMAND "  # LET_THROUGH: the signal that began the stop
    "SHOW_PROGRESS ANSWER_CALLERS END_KEEPERS END_LEFTOVERS KILL_LEFTOVERS RUN_HOOK REPORT",
)
# Each step begins at this share of the time for forcing. The kill comes at the end of that time.
FORCING = ((0.0, Do.UNBLOCK), (0.3, Do.KILL_PROVIDERS), (0.65, Do.INTERRUPT_AGAIN))


class Action(NamedTuple):
    do: Do
    engine: str = ""
    signal: Signal = TERM


class EngineSummary(NamedTuple):
    key: str
    rescue: bool = False  # it ignores interrupts, and is left to finish
    has_inner: bool = False  # another engine runs inside it
    saving: bool = False  # its providers are gone, so only the upload and the unlock are left
    reachable: bool = True  # we may signal it
    unguarded: tuple[float, float] = (inf, inf)  # when a signal could have reached it unnoticed
    sweep: int = 0  # how many processes a signal to each in turn passes up to its canary
    operation: str = ""  # "apply" only if it is known to add something
    shielded: bool = False
    may_finish: bool = False  # it changes resources, and has had no interrupt
    awaited: tuple[str, ...] = ()  # it is held until the operations at these addresses have ended
    held_until: float = inf  # at the latest


class World(NamedTuple):
    engines: tuple[EngineSummary, ...] = ()
    command: Literal["none", "waiting", "running", "ended"] = "none"
    code: int | None = 0  # the command's; with no command, the one that we would exit with
    tasks: int = 0  # releases under way, the hook, or the writing of results
    leftovers: bool = False
    callers: int = 0  # preStop hooks that have not returned
    unanswered: bool = False  # one of them is still waiting for us
    reading: bool = False  # we are reading the lock's ID of an engine that was found late
    calling: bool = False  # a shield has been called, though it may have no engine just now
    keepers: bool = False  # shields below us may still have output to pass on


class CommandSignals:
    """What the command has been sent in this stop, and what it is still owed."""

    def __init__(self, first: Signal = TERM) -> None:
        self.first = first  # the signal that began the stop, or SIGTERM for any other trigger
        self.is_through = False  # it has been let through
        self.is_manager = False  # it may have its signals while engines live
        self.went_to_group = False  # so the command has had it from the sender
        self.later: list[Signal] = []  # other signals that came while the first was held
        self.engines_before: set[str] | None = None  # those from before the command had a signal

    def mark_as_told(self, world: World) -> None:
        if self.engines_before is None:
            self.engines_before = {engine.key for engine in world.engines}


class Presses:
    """When Ctrl-C was first pressed, and when the later presses end a hold, force and kill."""

    first = interrupt = force = kill = inf


class Turn:
    def __init__(self, world: World, now: float) -> None:
        self.world, self.now, self.wake = world, now, inf

    def wait_for(self, time: float) -> bool:
        """True if that time has come. Otherwise it asks for another turn then."""
        self.wake = min(self.wake, time if self.now < time else inf)
        return self.now >= time


class Stop:
    """``stands_for``: the operation that a shield was called for, whose engine is no answer."""

    def __init__(
        self, settings: Settings, under_nohup: bool = False, stands_for: str | None = None
    ) -> None:
        self.settings, self._under_nohup, self._stands_for = settings, under_nohup, stands_for
        self.phase, self._entered = Phase.RUN, {Phase.RUN: [0.0]}  # with each time it was entered
        self.began: float | None = None
        self.cause: Trigger | Signal | None = None  # None if there was nothing left to stop
        self.deadlines, self.command = Deadlines(settings), CommandSignals()
        self._presses = Presses()
        self.wake = 0.0  # ask again at this time, or when anything changes
        self.pausing = False  # scripts are kept from their next step
        self.exit_code: int | None = None  # until it is decided
        self._term: Literal["not yet", "after preStop", "seen"] = "not yet"
        self._forced, self._last_crash = False, -inf
        self._held_at = -inf  # when an engine was last seen to be held
        self._was_in_call = False  # the stop found an engine, or a shield about to start one
        self._cut_short: dict[str, bool] = {}  # the runs, and whether each changes anything
        self._done: dict[tuple[Do, str], float] = {}  # when each action was last taken

    @property
    def times(self) -> Budget:
        return self.deadlines.times

    @property
    def reason(self) -> str:
        """The word for the report."""
        began = self.began if self.cause else None
        if self._forced:
            return "forced"
        # A crash long before the stop is in its run's verdict, but is not why we exit.
        if self._last_crash > (-inf if began is None else began - limits.LONGEST_SIGNAL_SPREAD):
            return "crashed"
        return "exited" if began is None else "stopped"

    @property
    def keepers_until(self) -> float:
        since = self._entered[Phase.CLEAN_UP][0] if Phase.CLEAN_UP in self._entered else inf
        return self.times.finish if self.times.finish < inf else since + limits.LAST_OUTPUT

    @property
    def bars_applies(self) -> bool:
        return (Do.BAR_APPLIES, "") in self._done

    def lets_finish(self, world: World) -> bool:
        """Whether there are engines, and all of them are the command's answer to its signal."""
        return bool(world.engines) and all(self._is_answer(one, world) for one in world.engines)

    def is_plain(self, received: Signal, has_engines: bool) -> bool:
        """Whether this signal is simply for the command."""
        if received.number in self.settings.rewrites:
            return False
        is_repeat = self._term == "seen" and self.command.is_through and not received.keyboard
        return received.number not in STOP_SIGNALS or (is_repeat and not has_engines)

    # Events

    def begin(self, cause: Trigger | Signal, world: World, now: float) -> None:
        """Only the first call counts."""
        if self.began is None:
            first = cause if isinstance(cause, Signal) else TERM
            self.began, self.wake = now, now
            self._was_in_call = bool(world.engines) or world.calling
            self.cause = cause if self._was_in_call or world.command != "ended" else None
            self.command = CommandSignals(first)
            if first.keyboard:
                self.command.mark_as_told(world)
            self.deadlines.begin(now)
        if cause is Trigger.PRE_STOP and world.command != "none" and self._term == "not yet":
            self._term = "after preStop"

    def on_signal(self, received: Signal, world: World, now: float) -> list[Action]:
        forward = Action(Do.FORWARD, signal=self._rewritten(received))
        numbers = {received.number, forward.signal.number}
        is_ignored = 0 in numbers or (received.number == SIGHUP and self._under_nohup)
        if is_ignored or not numbers & STOP_SIGNALS:
            return [forward] if forward.signal.number else []
        # The command has had a SIGTERM for the preStop hook, and must not get this one as well.
        is_repeat = SIGTERM in numbers and self._term == "after preStop"
        self._term = "seen" if SIGTERM in numbers else self._term
        is_for_us = world.engines or world.calling or world.command != "running" or self._stands_for
        actions = []
        if self.began is None and (is_for_us or SIGTERM in numbers):
            self.begin(received, world, now)
        elif self.began is not None and not self.command.is_through:
            known = {held.number for held in (self.command.first, *self.command.later)}
            if received.number not in known and not received.keyboard:
                self.command.later.append(received)
        elif not is_repeat and (
            not world.engines or self.command.is_manager or self.lets_finish(world)
        ):
            actions.append(forward)
        is_ctrl_c = received.number == SIGINT and received.keyboard
        return actions + (self.on_ctrl_c(world, now) if is_ctrl_c else [])

    def on_heard(self, received: Signal, world: World, now: float) -> list[Action]:
        """A signal has reached the engines, and perhaps not us."""
        self.begin(received, world, now)
        if received.number == self.command.first.number and self.command.engines_before is None:
            self.command.went_to_group = True
            self.command.mark_as_told(world)
        return self.on_ctrl_c(world, now) if received.keyboard and self.settings.group else []

    def on_shield_signalled(self, number: int, now: float) -> None:
        """If we had the same signal at the same moment, it went to the whole group."""
        is_same = self.cause == self.command.first and number == self.command.first.number
        is_fresh = now < (self.began or -inf) + limits.SLOW_ANSWER
        self.command.went_to_group |= is_same and is_fresh and not self.command.is_through

    def on_ctrl_c(self, world: World, now: float) -> list[Action]:
        presses = self._presses
        if self.command.engines_before is not None:
            self.command.engines_before |= {engine.key for engine in world.engines}
        finish = self.settings.finish  # news of a hold below us can come after the next press
        is_holding = any(one.awaited or (finish and one.may_finish) for one in world.engines)
        if is_holding and presses.first < inf and presses.interrupt == inf:
            presses.interrupt = now
        elif world.engines and presses.first < inf:
            self._forced = True
            if presses.force == inf:
                presses.force = now
            elif presses.kill == inf:  # the engine gets time to unlock after the second press
                presses.kill = max(now, presses.force + limits.PROBE)
        elif now > presses.first + limits.CTRL_C_BURST and world.command != "running":
            self.limit(now)  # this person will not wait for the releases
        if self.began is not None:
            presses.first = min(presses.first, now)
        return [Action(Do.COUNT_CTRL_C)] if world.engines and not self.settings.group else []

    def on_manager_found(self) -> None:
        self.command.is_manager, self.wake = True, 0.0

    def on_run(self, key: str, is_cut_short: bool, writes: bool) -> None:
        """The latest on one run. One that was interrupted may still succeed."""
        self._cut_short.pop(key, None)
        if is_cut_short and self.began is not None:
            self._cut_short[key] = writes

    def on_verdict(self, forced: bool, crashed_at: float) -> None:
        self._forced |= forced
        self._last_crash = max(self._last_crash, crashed_at)

    def limit(self, finish: float) -> None:
        """Releases have to end by then, whatever our own budget is."""
        self.deadlines.limit(finish)
        self.wake = 0.0

    # A turn

    def advance(self, world: World, now: float) -> list[Action]:
        turn = Turn(world, now)
        if (world.engines or world.calling) and world.command == "ended":
            self.begin(Trigger.ENGINE_LEFT, world, now)
        if self.began is not None:
            self.deadlines.count_runs(len(world.engines))
        if self._presses.first < inf and self.lets_finish(world):  # they were for an earlier engine
            self._presses = Presses()
            self._enter(Phase.DRAIN, now)
        if self._must_bar(turn) and (actions := list(self._once(turn, Do.BAR_APPLIES))):
            self.wake = now
            return actions
        while self.phase is not Phase.EXIT:
            act, exits = PHASES[self.phase]
            if actions := list(act(self, turn)):
                self.wake = now  # they change the world, so it is looked at again at once
                return actions
            if not (following := next((to for is_due, to in exits if is_due(self, turn)), None)):
                break
            self._enter(following, now)
        actions = list(self._show_progress(turn))
        self.wake = now if actions else turn.wake
        return actions

    def _enter(self, phase: Phase, now: float) -> None:
        self.phase = phase
        self._entered[phase] = [*self._entered.get(phase, [])[:1], now]

    @property
    def _since(self) -> float:
        return self._entered[self.phase][-1]

    # What is done in each phase

    def _start_command(self, turn: Turn) -> Iterator[Action]:
        if self.began is None and turn.world.command == "waiting" and not turn.world.tasks:
            yield Action(Do.START_COMMAND)

    def _drain(self, turn: Turn) -> Iterator[Action]:
        if self.settings.forward_first:
            yield from self._let_through(turn)
        yield from self._pause(turn)

    def _interrupt(self, turn: Turn) -> Iterator[Action]:
        yield from self._pause(turn)
        yield from self._wake_managers(turn)
        for engine in turn.world.engines:
            due = self._interrupt_due(engine, turn.world)
            # An interrupted engine kills its provisioners, so an engine inside one goes first.
            if engine.rescue or engine.has_inner or not turn.wait_for(due):
                continue
            # The tfinit that keeps its journal interrupts it once nothing is left to wait for.
            last = min(self.times.last_interrupt, self._presses.interrupt, self._presses.force)
            may_finish = engine.may_finish and not self._is_barred(engine, turn.world)
            if may_finish and not turn.wait_for(last):
                yield from self._once(turn, Do.FINISH, engine.key)
            else:
                yield from self._once(turn, Do.INTERRUPT, engine.key)
                if turn.wait_for((max(due, self.times.interrupt) + self.times.force) / 2):
                    yield from self._once(turn, Do.UNBLOCK, engine.key)
        # The parents of engines that we may not signal may pass it on.
        if turn.world.engines and (self.command.is_manager or not _any_reachable(turn)):
            yield from self._let_through(turn)

    def _force(self, turn: Turn) -> Iterator[Action]:
        yield from self._pause(turn)
        if self.command.is_manager:  # every step against an engine is queued behind its signal
            yield from self._let_through(turn)
        times, presses = self.times, self._presses
        is_last_call = turn.wait_for(min(times.finish, presses.kill))
        for engine in turn.world.engines:
            kill = times.kill_saving if engine.saving else times.kill
            if is_last_call or (not engine.rescue and turn.wait_for(kill)):
                yield from self._once(turn, Do.KILL, engine.key)
            elif not engine.rescue:
                yield from self._once(turn, Do.INTERRUPT, engine.key)
                for share, step in FORCING:
                    by_clock = times.force + (kill - times.force) * share if kill < inf else inf
                    if engine.saving and step is not Do.UNBLOCK:  # it would cancel the upload
                        by_clock = inf
                    if turn.wait_for(min(by_clock, presses.force + limits.FORCING * share)):
                        yield from self._once(turn, step, engine.key)

    def _release(self, turn: Turn) -> Iterator[Action]:
        if self._has_new_engine(turn):
            return
        # A command that hears of the stop may remove an unsaved state or close a tunnel, so it
        # waits for the releases. It waits for only half of the time, so that it can still answer,
        # and not at all if it keeps starting engines.
        world, is_late = turn.world, self._is_late(turn)
        keeps_starting = len(self._entered.get(Phase.DRAIN, ())) > 1
        waits = self.deadlines.runs and world.tasks and not (is_late or keeps_starting)
        halfway = (self._since + self.times.finish) / 2
        if self.began is not None and (not waits or turn.wait_for(halfway)):
            yield from self._let_through(turn)
        if world.unanswered and not world.tasks:
            yield Action(Do.ANSWER_CALLERS)
        if world.command == "running" and is_late:
            self._forced = True
            yield from self._once(turn, Do.KILL_COMMAND)

    def _clean_up(self, turn: Turn) -> Iterator[Action]:
        if self._has_new_work(turn):
            return
        has_had_a_moment = turn.wait_for(self._since + limits.MOMENT)
        if self._awaits_keepers(turn):
            for do in (Do.END_KEEPERS, Do.END_LEFTOVERS) if has_had_a_moment else ():
                yield from self._once(turn, do)
        elif turn.world.leftovers:
            if self._is_late(turn) or turn.wait_for(self._since + 2 * limits.MOMENT):
                yield from self._once(turn, Do.KILL_LEFTOVERS)
            elif has_had_a_moment:
                yield from self._once(turn, Do.END_LEFTOVERS)

    def _conclude(self, turn: Turn) -> Iterator[Action]:
        if self.exit_code is None:
            self.exit_code = self._decide_exit_code(turn.world)
        if self._tasks_are_done(turn):
            if self.settings.hook and (Do.RUN_HOOK, "") not in self._done:
                yield from self._once(turn, Do.RUN_HOOK)
            else:
                yield from self._once(turn, Do.REPORT)

    def _answer_callers(self, turn: Turn) -> Iterator[Action]:
        if turn.world.unanswered:
            yield Action(Do.ANSWER_CALLERS)

    # When a phase ends

    def _has_begun(self, _: Turn) -> bool:
        return self.began is not None

    def _has_no_engine(self, turn: Turn) -> bool:
        return not turn.world.engines

    def _has_all_ended(self, turn: Turn) -> bool:
        return turn.world.command in ("none", "ended") and not turn.world.engines

    def _has_drained(self, turn: Turn) -> bool:
        for_ids = min(limits.PROBE, (self.times.force - self._since) / 3)
        wait = for_ids if turn.world.reading else limits.SIGNAL_SPREAD
        drained = min(self.times.interrupt, self._presses.interrupt, self._presses.force)
        if any(self._is_barred(engine, turn.world) for engine in turn.world.engines):
            return True
        return turn.wait_for(max(self._since + wait, drained))

    def _must_force(self, turn: Turn) -> bool:
        return turn.wait_for(min(self.times.force, self._presses.force))

    def _is_late(self, turn: Turn) -> bool:
        return turn.wait_for(self.times.finish)

    def _has_new_engine(self, turn: Turn) -> bool:
        return bool(turn.world.engines) and self.began is not None and not self._is_late(turn)

    def _is_settled(self, turn: Turn) -> bool:
        return not (turn.world.command == "running" or turn.world.tasks or turn.world.engines)

    def _has_new_work(self, turn: Turn) -> bool:
        return bool(turn.world.engines or turn.world.tasks) and not self._is_late(turn)

    def _awaits_keepers(self, turn: Turn) -> bool:
        return turn.world.keepers and not turn.wait_for(self.keepers_until)

    def _is_clean(self, turn: Turn) -> bool:
        has_leftovers = turn.world.leftovers and (Do.KILL_LEFTOVERS, "") not in self._done
        return not has_leftovers and not self._awaits_keepers(turn)

    def _tasks_are_done(self, turn: Turn) -> bool:
        """The report gets a moment even if we come to it after the deadline."""
        for_report = self._done.get((Do.REPORT, ""), -inf) + limits.ANSWER
        return not turn.world.tasks or turn.wait_for(max(self.times.last, for_report))

    def _have_callers_left(self, turn: Turn) -> bool:
        """A pod gets a warning if its container ends while its preStop hook runs."""
        is_waiting = turn.world.callers or self._term == "after preStop"
        until = min(self._since + limits.TERM_AFTER_PRESTOP, self.times.exit)
        return not is_waiting or turn.wait_for(until)

    # What the phases have in common

    def _pause(self, turn: Turn) -> Iterator[Action]:
        world, is_told = turn.world, self.settings.forward_first or self.command.first.keyboard
        # To resume a script that has had its signal would run its trap a second time.
        is_told |= self.command.is_through and not self.pausing
        for engine in () if is_told and world.command == "running" else world.engines:
            if engine.reachable and not self._is_new(engine, world):
                for action in self._once(turn, Do.PAUSE, engine.key):
                    self.pausing = True
                    yield action

    def _wake_managers(self, turn: Turn) -> Iterator[Action]:
        """A shielded engine gets a moment for its first save. A drain is the user's own plan."""
        engines, began, command = turn.world.engines, self.began or 0.0, self.command
        is_waiting = turn.world.command == "running" and not command.is_through
        if any(engine.awaited for engine in engines):
            self._held_at = turn.now
        elif engines and is_waiting and not (self.settings.drain or command.first.keyboard):
            moment = min(limits.FIRST_SAVE, (self.times.force - began) / 8)
            moment *= all(engine.shielded for engine in engines)
            if turn.wait_for(max(began, self._held_at) + moment):
                yield from self._once(turn, Do.WAKE_MANAGERS)

    def _must_bar(self, turn: Turn) -> bool:
        """A command that drains by itself goes on with its work for as long as the drain lasts."""
        is_told = self.command.engines_before is not None and not self.settings.forward_first
        return self._was_in_call and (is_told or turn.now >= self.times.interrupt)

    def _let_through(self, turn: Turn) -> Iterator[Action]:
        self.command.mark_as_told(turn.world)
        if self._must_bar(turn):
            yield from self._once(turn, Do.BAR_APPLIES)
        if not self.command.is_through:
            self.command.is_through = True
            yield Action(Do.LET_THROUGH, signal=self._rewritten(self.command.first))
        while self.command.later:
            yield Action(Do.FORWARD, signal=self._rewritten(self.command.later.pop(0)))
        # Any earlier, a script could pass its signal on to its engine as a second interrupt.
        if self.pausing and (self.phase is Phase.RELEASE or not _any_reachable(turn)):
            self.pausing = False
            yield Action(Do.RESUME)

    def _show_progress(self, turn: Turn) -> Iterator[Action]:
        waits = self.deadlines.runs and self.phase in (Phase.DRAIN, Phase.INTERRUPT, Phase.RELEASE)
        if waits or (self.phase is Phase.CLEAN_UP and turn.world.keepers):
            last = self._done.get((Do.SHOW_PROGRESS, ""))
            is_holding = any(engine.awaited for engine in turn.world.engines)
            first = (self.began or 0.0) + (0 if is_holding else limits.PROGRESS / 5)
            if turn.wait_for(first if last is None else last + limits.PROGRESS):
                self._done[Do.SHOW_PROGRESS, ""] = turn.now
                yield Action(Do.SHOW_PROGRESS)

    def _once(self, turn: Turn, do: Do, engine: str = "") -> Iterator[Action]:
        # A drain pauses less than an interrupt does, and a pipe can fill up after an early look.
        again = (do, self.phase) in ((Do.PAUSE, Phase.DRAIN), (Do.UNBLOCK, Phase.INTERRUPT))
        if (key := (do, engine + " early" * again)) not in self._done:
            self._done[key] = turn.now
            yield Action(do, engine, self._rewritten(self.command.first))

    def _is_new(self, engine: EngineSummary, world: World) -> bool:
        before = self.command.engines_before
        return before is not None and engine.key not in before and world.command == "running"

    def _is_barred(self, engine: EngineSummary, world: World) -> bool:
        return self.bars_applies and engine.operation == "apply" and self._is_new(engine, world)

    def _is_answer(self, engine: EngineSummary, world: World) -> bool:
        is_the_call = engine.operation == self._stands_for
        return self._is_new(engine, world) and not (is_the_call or self._is_barred(engine, world))

    def _interrupt_due(self, engine: EngineSummary, world: World) -> float:
        if self._is_answer(engine, world):
            return self.times.interrupt_answer
        began = self.began or 0.0
        if not self.command.first.nearby or self._is_barred(engine, world):
            return began
        # The sender may signal the engine too, or have done so, and two interrupts lose state.
        wait = limits.SIGNAL_SPREAD + limits.SLOW_SIGNAL_SPREAD * engine.sweep
        wait = inf if engine.unguarded[0] <= began <= engine.unguarded[1] else wait
        return began + min(wait, limits.LONGEST_SIGNAL_SPREAD, (self.times.force - began) / 8)

    def _decide_exit_code(self, world: World) -> int:
        if world.command == "none":
            return world.code or 0
        code = 128 + SIGKILL if world.code is None else world.code
        # A command that leaves a mere reader of the state behind has cancelled nothing.
        is_left = self.cause in (Trigger.ENGINE_LEFT, Trigger.NO_READER)
        is_cancelled = any(writes or not is_left for writes in self._cut_short.values())
        if world.command == "waiting" or (code == 0 and is_cancelled):
            code = 128 + self.command.first.number
        return 0 if code in self.settings.successes else code

    def _rewritten(self, received: Signal) -> Signal:
        number = self.settings.rewrites.get(received.number)
        return received if number is None else received._replace(number=number)


def _any_reachable(turn: Turn) -> bool:
    return any(engine.reachable for engine in turn.world.engines)


Act = Callable[[Stop, Turn], Iterator[Action]]
Condition = Callable[[Stop, Turn], bool]

# When nothing is due in a phase, the first of its conditions that holds leads to the next one.
# fmt: off
PHASES: dict[Phase, tuple[Act, list[tuple[Condition, Phase]]]] = {
    # phase           what is done           it ends when             and is followed by
    Phase.RUN:       (Stop._start_command,  [(Stop._has_begun,         Phase.DRAIN),
                                             (Stop._has_all_ended,     Phase.RELEASE)]),
    Phase.DRAIN:     (Stop._drain,          [(Stop._has_no_engine,     Phase.RELEASE),
                                             (Stop._has_drained,       Phase.INTERRUPT)]),
    Phase.INTERRUPT: (Stop._interrupt,      [(Stop._has_no_engine,     Phase.RELEASE),
                                             (Stop._must_force,        Phase.FORCE)]),
    Phase.FORCE:     (Stop._force,          [(Stop._has_no_engine,     Phase.RELEASE),
                                             (Stop._is_late,           Phase.RELEASE)]),
    Phase.RELEASE:   (Stop._release,        [(Stop._has_new_engine,    Phase.DRAIN),
                                             (Stop._is_settled,        Phase.CLEAN_UP),
                                             (Stop._is_late,           Phase.CLEAN_UP)]),
    Phase.CLEAN_UP:  (Stop._clean_up,       [(Stop._has_new_work,      Phase.RELEASE),
                                             (Stop._is_clean,          Phase.HOOK)]),
    Phase.HOOK:      (Stop._conclude,       [(Stop._tasks_are_done,    Phase.LINGER)]),
    Phase.LINGER:    (Stop._answer_callers, [(Stop._have_callers_left, Phase.EXIT)]),
}
# fmt: on

"""tfinit around a command: as PID 1, or as a wrapper."""

import os
import signal
import stat
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING

from tfinit.core.events import Reaped, Signal, StopRequested
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.settings import Settings
from tfinit.core.stop import PRE_STOP, STOP_SIGNALS, Action, Do, Stop, World
from tfinit.init.command import Command
from tfinit.init.fallback import as_tini
from tfinit.init.supervisor import EngineDriver
from tfinit.system import host, log, sockets, tasks, tree
from tfinit.system.portable import attempt
from tfinit.system.sockets import KEEPER

if TYPE_CHECKING:
    from tfinit.backends.access import Own
    from tfinit.init.admission import Gate
    from tfinit.init.output import Output
    from tfinit.locks.case import Case
    from tfinit.system.relay import Relay


def supervise(
    settings: Settings,
    environ: Mapping[str, str],
    command: Command,
    kind: "Callable[[Mapping[str, str], Stop, Command], Init] | None" = None,
) -> int:
    init = None
    stop = Stop(settings, under_nohup=signal.SIGHUP in command.ignored)
    try:
        init = (kind or Init)(environ, stop, command)
        return init.run()
    except Exception as fault:
        log.fault("supervise the command", fault)
        if init:  # or their canaries would take this for our death
            with log.contained("let go of the engines"):
                runs = [engine.run for engine in init.tracker.engines.values()]
                command.signalled |= any(run.pid == command.pid and run.interrupts for run in runs)
                init.tracker.close()
        return as_tini(command, stop)


class Init(EngineDriver):
    has_front = False  # which goes on copying the output if we are killed

    def __init__(self, environ: Mapping[str, str], stop: Stop, command: Command) -> None:
        self.command, settings = command, stop.settings
        super().__init__(environ, stop, lambda helpers: tree.below(os.getpid(), helpers))
        self._callers = Callers()
        self._relays: list[Relay] = []
        self._output: Output | None = None
        self.actions |= {
            Do.START_COMMAND: self._start_command,
            Do.FORWARD: self._forward,
            Do.LET_THROUGH: self._let_through,
            Do.RESUME: lambda _: tasks.start(self.tracker.following.resume(), "settle"),
            Do.ANSWER_CALLERS: lambda _: self._callers.answer(),
            Do.KILL_COMMAND: self._kill_command,
            Do.END_KEEPERS: self._end_keepers,
            Do.END_LEFTOVERS: lambda _: self._signal_leftovers(signal.SIGTERM),
            Do.KILL_LEFTOVERS: lambda _: self._signal_leftovers(signal.SIGKILL),
        }
        self._become_init()
        if command.taps:
            from tfinit.init import output

            self._output = output.Output(command, stop, self.has_front)
            self.tracker.taps = () if self.has_front else command.taps
            self.runs.scribe = self._output.scribe
        if command.program.uses_state:  # it could be over before these imports are
            _ = self.runs
        if command.program.uses_state or (settings.state_dir and settings.recovers_all):
            self.gate.before_command(self.take_turn)

    @cached_property
    def gate(self) -> "Gate":
        from tfinit.init.admission import Gate

        return Gate(self, self.command)

    async def take_turn(self, own: "Own") -> None:
        """Before the command, if that is an engine which uses this state."""

    def _become_init(self) -> None:
        host.adopt_orphans()
        if not host.sees_processes:
            log.warning(
                "engine_out_of_reach",
                "/proc is not this PID namespace's, so no engine can be found",
            )
        if number := self.settings.parent_death:
            parent = os.getppid()
            # If the parent died before the kernel was told, the poll notices.
            if not host.signal_on_parent_death(number) or os.getppid() != parent:
                tasks.start(_poll_parent(parent, number), "service")
        may_relay = not (self.has_front or self.command.taps) and host.descriptor_path(
            os.getpid(), 1
        )
        outputs = (1, 2) if may_relay else ()
        if on_sockets := [fd for fd in outputs if stat.S_ISSOCK(os.fstat(fd).st_mode)]:
            with log.contained("put a pipe in front of the output's socket"):
                from tfinit.system import relay

                self._relays = relay.start(on_sockets)
        with log.contained("listen for `tfinit prestop`"):
            sockets.listen(sockets.STOPPING, self._callers.serve)
            sockets.listen(sockets.NESTING, lambda fd: self.runs.outers.serve(fd))
            sockets.listen(sockets.REFUSING, lambda fd: self.gate.hear_from_below(fd))

    def world(self) -> World:
        command, callers = self.command, self._callers
        present = bool(self._leftovers()), len(callers.all), bool(callers.waiting)
        world = World(self.tracker.summary(), command.state, command.code, self.busy(), *present)
        # A shell that dies of its signal does not wait for a shield, so that falls to us.
        if self.stop.began is not None and world.command == "ended" and not world.engines:
            return world._replace(keepers=bool(self._tell_keepers("")))
        return world

    def look(self) -> None:
        # While it answers its signal, nothing hangs on there being no engine, so polling will do.
        if self.command.pid and not (self.command.signalled and self.command.alive):
            super().look()

    def _on_signal(self, received: Signal) -> None:
        if self._output:
            self._output.on_signal(received.number)
        if self.stop.is_plain(received, bool(self.tracker.engines)):  # this has to be quick
            self._forward(Action(Do.FORWARD, "", received))
        else:
            super()._on_signal(received)

    def _advance(self) -> None:
        if self.stop.began is not None or self.stop.wake < inf or not self.command.alive:
            super()._advance()

    def on_reaped(self, event: Reaped) -> None:
        command = self.command
        if self.settings.warn_reaped:
            for pid, status in event.statuses.items():
                if pid != command.pid and not os.WIFSTOPPED(status):
                    log.warning("orphan_reaped", "reaped an orphan", pid=pid)
        if command.alive and command.pid in event.statuses:
            if command.program.is_front or any(
                process.pid == command.pid for process in self.tracker.engines
            ):
                self.stop.on_command_answers()
            command.on_status(event.statuses[command.pid])
            if self._output and not command.alive:
                self._output.on_end()
        super().on_reaped(event)

    async def wind_up(self) -> None:
        if "gate" in vars(self):
            await self.gate.wind_up()

    def on_new_run(self, ours: "Case") -> None:
        self.gate.on_new_run(ours)

    async def flush(self) -> None:
        for relay in self._relays:
            await relay.finish()
        if self._output:
            await self._output.flush()
        for tap in self.command.taps if self.command.pid and not self.has_front else ():
            tap.leave_behind()

    # The command

    def _start_command(self, _: Action) -> None:
        command = self.command
        command.start()
        if command.pid and command.taps:
            self.runs.command_pid = command.pid
        if command.pid:
            argv, is_engine = command.program.argv, command.program.is_engine
            self.tracker.command_started(command.pid, command.group, argv, is_engine)
            log.debug("command_started", "started the command", pid=command.pid)

    def _let_through(self, action: Action) -> None:
        """Give the command the signal that began the stop, unless it is only a zombie."""
        command = self.command
        self._tell_keepers("stop if waiting")  # theirs would be an engine that we did not stop
        if not command.alive or (self.stop.held and not host.look(command.pid)):
            return
        for engine in self.tracker.engines.values():
            if engine.process.pid == command.pid:
                self.tracker.take([(Do.INTERRUPT, engine.run.key)])  # the only one that it may get
                return
        # A wrapper with no handler that still exits 0 was on its way out before the signal.
        held = self.stop.held and not command.already_got(action.signal)
        if held and host.reacts_to(command.pid, action.signal.number) != "default":
            self.stop.on_command_answers()
        number, is_with_us = action.signal.number, tree.group_of(command.pid) == os.getpgrp()
        if (
            self.stop.heard == number
            and is_with_us
            and host.reacts_to(command.pid, number) == "catch"
        ):
            command.signalled = True  # by the sender; ours would run its trap a second time
        else:
            self._forward(action)

    def _forward(self, action: Action) -> None:
        command, members = self.command, None
        if not command.alive or command.already_got(action.signal):
            return
        if self.stop.pausing and action.signal.number == signal.SIGCONT:
            if command.own_group:  # Ctrl-Z may have stopped its engines too
                command.send(signal.SIGCONT)
            return self.tracker.following.pauses.keep()
        if self.tracker.engines and action.signal.number in STOP_SIGNALS:
            runs = [engine.run for engine in self.tracker.engines.values()]
            spared = {run.pid for run in runs} | {one.pid for run in runs for one in run.members}
            for keeper in self._tell_keepers("") if command.own_group else ():
                spared |= {keeper.process.pid, keeper.parent} - {command.pid}
            members = {info.process.pid for info in self.tracker.processes} - spared
        command.send(command.as_heard(action.signal.number), members)
        command.signalled |= self.stop.began is not None

    def _tell_keepers(self, *message: object) -> list[ProcessInfo]:
        """Returns the shield's keepers that are below us."""
        ours = [info for info in self.tracker.processes if info.name == "tfinit"]
        return [one for one in ours if attempt(sockets.tell, one.process.pid, KEEPER, *message)]

    def _end_keepers(self, _: Action) -> None:
        self._tell_keepers("stop within", self.stop.keepers_until - time.monotonic())

    def _kill_command(self, _: Action) -> None:
        self.command.send(signal.SIGKILL)
        log.warning("command_killed", "killed the command, which did not exit in time")

    def _leftovers(self) -> list[Process]:
        """What a stop of engines would leave behind. A daemon with its own session is not that."""
        found = self.tracker.processes if self.stop.had_engines else ()
        return [one.process for one in found if attempt(os.getsid, one.process.pid) == os.getsid(0)]

    def _signal_leftovers(self, number: int) -> None:
        for process in self._leftovers():
            with log.contained("end a leftover process"):
                tree.send(process, number)


class Callers:
    """Of ``tfinit prestop``. To connect is to ask for a stop; to hang up, to have returned."""

    def __init__(self) -> None:
        self.waiting: set[int] = set()
        self.all: set[int] = set()

    def answer(self) -> None:
        """The engines and their locks are settled."""
        while self.waiting:
            attempt(os.write, self.waiting.pop(), b".")

    async def serve(self, fd: int) -> None:
        self.waiting.add(fd)
        self.all.add(fd)
        tasks.post(StopRequested(PRE_STOP))
        await tasks.until(fd=fd)
        self.waiting.discard(fd)
        self.all.discard(fd)
        os.close(fd)


async def _poll_parent(parent: int, number: int) -> None:
    while os.getppid() == parent:
        await tasks.pause(0.05)
    os.kill(os.getpid(), number)

"""The signals that go to the command, to the shields below it, and to what it leaves behind."""

import os
import signal
import time
from collections.abc import Callable

from tfinit.core import limits
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.stop import STOP_SIGNALS, Action, Do, Stop
from tfinit.engines import names
from tfinit.engines.tracker import Tracker
from tfinit.init.command import Command
from tfinit.system import attempt, host, log, sockets, tree


class Delivery:
    def __init__(self, command: Command, stop: Stop, tracker: Tracker) -> None:
        self._command, self._stop, self._tracker = command, stop, tracker
        self.actions: dict[Do, Callable[[Action], object]] = {
            Do.FORWARD: self._forward,
            Do.LET_THROUGH: self._let_through,
            Do.BAR_APPLIES: self._bar_applies,
            Do.RESUME: lambda _: tracker.steps.resume(),
            Do.KILL_COMMAND: self._kill_command,
            Do.END_KEEPERS: self._end_keepers,
            Do.END_LEFTOVERS: lambda _: self._signal_leftovers(signal.SIGTERM),
            Do.KILL_LEFTOVERS: lambda _: self._signal_leftovers(signal.SIGKILL),
        }

    def keepers(self) -> list[ProcessInfo]:
        """Those of the shields below us."""
        ours = [info for info in self._tracker.processes if info.name == "tfinit"]
        return [one for one in ours if attempt(sockets.is_keeper, one.process.pid)]

    def shields(self) -> list[ProcessInfo]:
        """Their fronts and keepers, also those that are only just starting."""
        globs, walk = self._stop.settings.engines, self._tracker.processes
        found = [one for one in walk if names.is_shield(one, globs) and tree.alive(one.process)]
        return found or self.keepers()  # a link may go by a name that we do not know

    def leftovers(self) -> list[Process]:
        """What a stop of engines would leave behind. A daemon with its own session is not that."""
        found = self._tracker.processes if self._stop.deadlines.runs else ()
        return [one.process for one in found if attempt(os.getsid, one.process.pid) == os.getsid(0)]

    def _bar_applies(self, _: Action) -> None:
        from tfinit.init import barring

        barring.bar(self._stop)
        self._tell_keepers("stop if waiting")

    def _let_through(self, action: Action) -> None:
        """Give the command the signal that began the stop, unless it is only a zombie."""
        command, owed, number = self._command, self._stop.command, action.signal.number
        self._tell_keepers("stop if waiting")  # or they would start an engine that nobody stops
        if not command.alive or (self._stop.deadlines.runs and not host.look(command.pid)):
            return
        for engine in self._tracker.engines.values():
            if engine.process.pid == command.pid:  # an interrupt is the only signal that it may get
                self._tracker.steps.take([Action(Do.INTERRUPT, engine.run.key)])
                return
        has_had_it = owed.went_to_group and number == owed.first.number
        has_had_it = has_had_it and tree.group_of(command.pid) == os.getpgrp()
        if has_had_it and host.reacts_to(command.pid, number) == "catch":
            command.signalled = True  # a signal from us would run its trap a second time
        else:
            self._forward(action)

    def _forward(self, action: Action) -> None:
        command, tracker, members = self._command, self._tracker, None
        if not command.alive or command.already_got(action.signal):
            return
        if self._stop.pausing and action.signal.number == signal.SIGCONT:
            if command.own_group:  # Ctrl-Z may have stopped its engines too
                command.send(signal.SIGCONT)
            return tracker.following.pauses.keep()
        if tracker.engines and action.signal.number in STOP_SIGNALS:
            runs = [engine.run for engine in tracker.engines.values()]
            spared = {run.pid for run in runs} | {one.pid for run in runs for one in run.members}
            for keeper in self.keepers() if command.own_group else ():
                spared |= {keeper.process.pid, keeper.parent} - {command.pid}
            members = {info.process.pid for info in tracker.processes} - spared
        command.send(command.as_heard(action.signal.number), members)
        command.signalled |= self._stop.began is not None

    def _tell_keepers(self, *message: object) -> None:
        for keeper in self.keepers():
            attempt(sockets.tell, keeper.process.pid, sockets.KEEPER, *message)

    def _end_keepers(self, _: Action) -> None:
        """They need a moment to leave, and nothing of theirs may follow our last line."""
        left = self._stop.keepers_until - time.monotonic()
        self._tell_keepers("stop within", max(left / 2, left - limits.DISK_WRITE))

    def _kill_command(self, _: Action) -> None:
        self._command.send(signal.SIGKILL)
        log.warning("command_killed", "killed the command, which did not exit in time")

    def _signal_leftovers(self, number: int) -> None:
        for process in self.leftovers():
            with log.contained("end a leftover process"):
                tree.send(process, number)

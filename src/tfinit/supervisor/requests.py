"""Requests to stop: which signals are one, and when the command gets its signal."""

import signal
import time
from math import inf

from tfinit.core.settings import Settings, signal_name
from tfinit.core.stop import Shutdown
from tfinit.supervisor.command import Command
from tfinit.system import system
from tfinit.system.portable import Received
from tfinit.watch.lookout import Lookout

TERM, INT = int(signal.SIGTERM), int(signal.SIGINT)
STOPS = {TERM, INT, int(signal.SIGHUP), int(signal.SIGQUIT)}
IMPATIENCE = 2.0  # a Ctrl-C this long after the first is not part of the same burst


class Requests:
    def __init__(
        self, settings: Settings, shutdown: Shutdown, lookout: Lookout, command: Command | None
    ) -> None:
        self.cause = ""  # empty if no request came while there was something to stop
        self.first = Received(TERM, keyboard=False)
        self.held = False  # the first request's signal has not taken effect on the command
        self.insisted = False
        self._settings, self._shutdown = settings, shutdown
        self._lookout, self._command = lookout, command
        self._term_seen = False
        self._first_press = inf

    def stop(self, cause: str, request: Received | None = None, hold: bool = True) -> None:
        if self._shutdown.began is None:
            engines, command = bool(self._lookout.live), self._command
            self._shutdown.request(time.monotonic())
            self.first, self.held = request or self.first, hold and engines
            if engines or not command or command.code is None:
                self.cause = cause
        self._lookout.pace.wake = 0

    def on_signal(self, received: Received) -> None:
        number, command, shutdown = received.number, self._command, self._shutdown
        becomes = self._rewritten(received)
        if not becomes:
            return
        under_nohup = number == signal.SIGHUP and command and number in command.ignored
        if under_nohup or (number not in STOPS and becomes not in STOPS):
            self._forward(received)
            return

        self._lookout.make_sure()
        is_term = TERM in (number, becomes)
        after_prestop = is_term and shutdown.term_due  # that call stood for it
        if is_term:
            self._term_seen, shutdown.term_due = True, False
        begun = shutdown.began is not None
        if self._lookout.live or not (command and command.alive) or (is_term and not begun):
            self.stop(signal_name(number), received)
        elif not after_prestop and (not begun or shutdown.has_forwarded):
            self._forward(received)
        if received.keyboard and number == INT:
            self._on_ctrl_c()

    def on_heard(self, received: Received) -> None:
        """A signal reached the engines, and perhaps not us."""
        self.stop(signal_name(received.number), received)
        if received.keyboard and self._settings.group:
            self._on_ctrl_c()

    def on_prestop(self) -> None:
        self._lookout.scan()
        self.stop("preStop")
        self._shutdown.term_due = not self._term_seen

    def let_through(self) -> None:
        """Give the command the signal that began the stop."""
        command = self._command
        if not command or not command.alive:
            return
        for live in self._lookout.live:
            if live.process.pid == command.pid:
                live.interrupt(1)  # the only signal that an engine may get
                return
        if self.held and not command.already_got(self.first):
            # A wrapper with no handler that still exits 0 was on its way out before the signal.
            self.held = system.reacts_to(command.pid, self._rewritten(self.first)) == "default"
        self._forward(self.first)

    def _on_ctrl_c(self) -> None:
        now, fleet = time.monotonic(), self._lookout.fleet
        if fleet and fleet.live:
            if self._first_press < inf:
                self.insisted = True
                self._shutdown.insist(now)
            fleet.after_ctrl_c(reached_our_group=not self._settings.group)
        elif now > self._first_press + IMPATIENCE and not (self._command and self._command.alive):
            self._shutdown.give_up(now)
        if self._shutdown.began is not None:
            self._first_press = min(self._first_press, now)

    def _rewritten(self, received: Received) -> int:
        return self._settings.rewrites.get(received.number, received.number)

    def _forward(self, received: Received) -> None:
        command, number = self._command, self._rewritten(received)
        if not command or not command.alive or command.already_got(received):
            return
        members = None
        if number in STOPS and (live := self._lookout.live):
            spared = {it for engine in live for it in (engine.process, *engine.members)}
            members = [it.process.pid for it in self._lookout.sights if it.process not in spared]
        command.send(command.as_heard(number), members)

"""The shield's keeper: the ordinary supervisor, as the engine's parent and its output's reader."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from tfinit.backends.access import Own
from tfinit.core.events import Reaped, Signal, SignalHeard, StopRequested
from tfinit.core.run_events import OuterLeft, OuterSettings
from tfinit.core.stop import Action, Stop
from tfinit.init.as_init import Init
from tfinit.init.command import Command
from tfinit.shield import turns
from tfinit.shield.front import DONE, ENDED, STARTED
from tfinit.system import log, sockets, tasks
from tfinit.system.channel import Channel
from tfinit.system.portable import attempt

# The budget when nobody is left to give up on the engine. Without us it would be dead already.
ABANDONED = 300.0
ABOVE_STOPS = "the tfinit above is stopping"


class Keeper(Init):
    has_front = True

    def __init__(
        self,
        line: int,
        is_left_behind: Callable[[], bool],
        environ: Mapping[str, str],
        stop: Stop,
        command: Command,
    ) -> None:
        stop.stands_for_engine = True
        super().__init__(environ, stop, command)
        self._line, self._is_left_behind = line, is_left_behind
        self._has_own_budget = stop.settings.grace is not None
        self.handlers |= {OuterSettings: self._adopt, OuterLeft: self._on_outer_gone}
        tasks.start(self._watch_front(), "service")
        with log.contained("listen for a stop"):
            sockets.listen(sockets.KEEPER, lambda fd: Channel(fd).listen(self._on_message))

    def run(self) -> int:
        code = super().run()
        if not self.command.pid and code > 128:  # so early, the signal would have killed it
            self._tell(ENDED, code - 128)
        self._tell(DONE, 0)
        return code

    def _tell(self, word: bytes, number: int) -> None:
        attempt(os.write, self._line, b"%s %d\n" % (word, number))

    async def take_turn(self, own: Own) -> None:
        await turns.take(own[0], self.stop, self._is_finishing, self._is_finished)

    def _is_finishing(self) -> bool:
        runs = [engine.run for engine in self.tracker.engines.values()]
        has_ended = self.command.state == "ended" or any(run.interrupts for run in runs)
        return has_ended or self.stop.began is not None

    def _is_finished(self) -> bool:
        return self.command.state == "ended" and not self.tracker.following.by_key

    # The command

    def _start_command(self, action: Action) -> None:
        if self._is_left_behind():
            return self._stop_if_waiting("the tfinit above has ended")
        super()._start_command(action)
        if self.command.pid:
            self._tell(STARTED, self.command.pid)

    def on_reaped(self, event: Reaped) -> None:
        was_alive = self.command.alive
        super().on_reaped(event)
        if was_alive and not self.command.alive:
            self._tell(ENDED, event.statuses[self.command.pid])

    def _on_heard(self, event: SignalHeard) -> None:
        super()._on_heard(event)
        self.runs.outers.tell_heard(event.signal)

    # What stops the run

    async def _watch_front(self) -> None:
        while not await tasks.until(fd=self._line) and (key := attempt(os.read, self._line, 1)):
            self._on_key(key[0])
        self._abandon("the engine's caller has killed it, or died")

    def _on_key(self, number: int) -> None:
        """We miss it if it came before our start, or if we have a session of our own."""
        if self.stop.began is None:
            self._on_signal(Signal(number, nearby=True))
        if number == signal.SIGINT and os.getsid(0) == os.getpid():
            self.stop.on_ctrl_c(self.world(), time.monotonic())

    def _on_message(self, kind: str, *details: Any) -> None:
        if kind == "stop if waiting":
            self._stop_if_waiting(ABOVE_STOPS)
        elif kind == "stop within":
            tasks.post(StopRequested(ABOVE_STOPS))
            self.stop.limit(time.monotonic() + details[0])
        elif kind == "budget":
            self._adopt(OuterSettings(details[0], details[1], *log.style()))

    def _stop_if_waiting(self, cause: str) -> None:
        if self.command.state == "waiting":
            self.stop.request(cause, self.world(), time.monotonic())

    def _on_outer_gone(self, _: OuterLeft) -> None:
        self._abandon("the tfinit above was killed")

    def _abandon(self, cause: str) -> None:
        if self.stop.settings.grace is None:
            self._set_budget(ABANDONED, None)
        tasks.post(StopRequested(cause))

    # Settings

    def _adopt(self, outer: OuterSettings) -> None:
        """Where no variable has spoken. The nearest tfinit need not be the first to call."""
        if outer.grace and not self._has_own_budget:
            self._has_own_budget = True
            self._set_budget(outer.grace, outer.reserve)
        log.inherit(outer.verbosity, outer.json)

    def _set_budget(self, grace: float, reserve: float | None) -> None:
        self.stop.set_budget(grace, self.stop.settings.reserve or reserve)
        self.settings = self.stop.settings

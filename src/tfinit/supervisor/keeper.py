"""The shield's keeper: the ordinary supervisor, as the engine's parent and its output's reader."""

import os
import signal
from collections.abc import Mapping

from tfinit.core.events import Reaped, Signal, StopRequested
from tfinit.core.invocation import Invocation, has_journal
from tfinit.core.run_events import OuterLeft, OuterSettings
from tfinit.core.stop import Action, Stop
from tfinit.supervisor import turns
from tfinit.supervisor.command import Command
from tfinit.supervisor.front import DONE, ENDED, STARTED
from tfinit.supervisor.init import Init
from tfinit.supervisor.scribe import Scribe
from tfinit.system import log, tasks
from tfinit.system.portable import attempt
from tfinit.system.taps import Tap
from tfinit.system.threads import prepare_alarm
from tfinit.watch.tracker import NO_READER

# The budget when nobody is left to give up on the engine. Without us it would be dead already.
ABANDONED = 300.0


class Keeper(Init):
    relays_sockets = False

    def __init__(
        self,
        asked: Invocation,
        taps: list[Tap],
        line: int,
        environ: Mapping[str, str],
        stop: Stop,
        command: Command,
    ) -> None:
        super().__init__(environ, stop, command)
        self._taps, self._line = taps, line
        self._has_own_budget = stop.settings.grace is not None
        self.handlers |= {OuterSettings: self._adopt, OuterLeft: self._on_outer_gone}
        prepare_alarm()
        if taps and has_journal(asked.operation):
            self.runs.scribe = Scribe(taps, asked.concise)
        for tap in taps:
            tap.start()
        tasks.start(self._watch_front(), "service")
        tasks.start(self._watch_readers(), "service")
        tasks.start(turns.take(asked, command.program, stop, self._is_finishing), "settle")

    def run(self) -> int:
        code = super().run()
        if not self.command.pid and code > 128:  # so early, the signal would have killed it
            self._tell(ENDED, code - 128)
        self._tell(DONE, 0)
        return code

    def _tell(self, word: bytes, number: int) -> None:
        attempt(os.write, self._line, b"%s %d\n" % (word, number))

    def _is_finishing(self) -> bool:
        runs = [engine.run for engine in self.tracker.engines.values()]
        has_ended = self.command.state == "ended" or any(run.interrupts for run in runs)
        return has_ended or self.stop.began is not None

    # The command

    def _start_command(self, action: Action) -> None:
        super()._start_command(action)
        self.runs.command_pid = self.command.pid
        if self.command.pid:
            self._tell(STARTED, self.command.pid)

    def _on_signal(self, received: Signal) -> None:
        for tap in self._taps if received.number in (signal.SIGWINCH, signal.SIGCONT) else ():
            tap.resize()
        super()._on_signal(received)

    def on_reaped(self, event: Reaped) -> None:
        was_alive = self.command.alive
        super().on_reaped(event)
        if was_alive and not self.command.alive:
            self._tell(ENDED, event.statuses[self.command.pid])
            tasks.start(self._flush(), "settle")

    async def _flush(self) -> None:
        for tap in self._taps:
            tap.spool.is_awaited = True
            tap.catch_up()
        await tasks.until(lambda: not any(tap.spool.size for tap in self._taps))

    # What stops the run

    async def _watch_front(self) -> None:
        await tasks.until(fd=self._line)
        self._abandon("the engine's caller has killed it, or died")

    async def _watch_readers(self) -> None:
        await tasks.until(lambda: any(tap.has_lost_reader for tap in self._taps))
        tasks.post(StopRequested(NO_READER))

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

"""Copying an engine's output through the taps in front of it, and keeping its journal."""

import re
import signal
import time
from collections.abc import Callable
from math import inf

from tfinit.core import invocation, limits
from tfinit.core.events import StopRequested, Trigger
from tfinit.core.stop import Stop
from tfinit.engines.tracker import Tracker
from tfinit.init.command import Command
from tfinit.journal.writer import JournalWriter
from tfinit.system import log, tasks
from tfinit.system.taps import Tap
from tfinit.system.threads import prepare_alarm, wake_loop

# It begins a line or a message. A provisioner's output has a prefix, and a plan's is indented.
_NOTICE = rb'(?:\n|"@message":"(?:\\n)?)(?:\x1b\[[0-9;]*m)*Interrupt received'


class Output:
    def __init__(self, command: Command, stop: Stop, has_front: bool) -> None:
        self._has_front, self._ended, self._has_notice = has_front, inf, False
        self._stop, self._taps, asked = stop, command.taps, command.asked
        self.journal: JournalWriter | None = None
        command.taps = []  # if this fails, the engine would hang at a tap that nobody reads
        try:
            prepare_alarm()
            if asked and invocation.has_journal(asked.operation):
                self.journal = JournalWriter(self._taps, asked)
            for tap in self._taps:
                tap.glance = self._look_for_notice
                tap.start()
        except RuntimeError:
            log.warning("shield_unavailable", "no thread is to be had, so this run has no journal")
            for tap in self._taps:
                tap.close_inlet()
            self.journal, self._taps = None, []
        command.taps = self._taps
        tasks.start(self._watch_readers(), "service")
        if self.journal and stop.settings.finish:
            command.spare_keys()
            tasks.start(_take_terminal_back(command, self.journal), "service")

    async def count_notices(self, tracker: Tracker) -> None:
        """An interrupt that is sent to the engine's own pid shows only in its output."""
        while await tasks.until(lambda: self._has_notice):
            self._has_notice = False
            for engine in tracker.engines.values():
                if not engine.outer:
                    engine.count_first_interrupt()
                    tracker.following.publish(engine)

    def _look_for_notice(self, data: bytes) -> None:
        if b"Interrupt received" in data and re.search(_NOTICE, data):
            self._has_notice = True
            wake_loop()

    def on_signal(self, number: int) -> None:
        for tap in self._taps if number in (signal.SIGWINCH, signal.SIGCONT) else ():
            tap.resize()

    def on_end(self) -> None:
        self._ended = time.monotonic()
        tasks.start(self._empty(Tap.catch_up), "settle")

    async def flush(self) -> None:
        with tasks.within(max(limits.ANSWER, self._stop.deadlines.cut_off - time.monotonic())):
            await self._empty(Tap.finish)
        for tap in self._taps if self._ended < inf and not self._has_front else ():
            tap.leave_behind()

    async def _empty(self, take: Callable[[Tap], None]) -> None:
        for tap in self._taps:
            tap.spool.is_awaited = True
            take(tap)
        while not await tasks.until(self._is_out, limits.MOMENT) and tasks.time_left() > 0:
            if time.monotonic() > self._give_up_at():
                return

    def _is_out(self) -> bool:
        return not any(tap.spool.size for tap in self._taps)

    def _give_up_at(self) -> float:
        """A stuck reader gets half of a stop. For a shield, the tfinit above sets the limit."""
        if self._has_front or self._stop.began is None:
            return inf
        return max((self._stop.began + self._stop.times.force) / 2, self._ended + limits.DISK_WRITE)

    async def _watch_readers(self) -> None:
        await tasks.until(lambda: any(tap.has_lost_reader for tap in self._taps))
        tasks.post(StopRequested(Trigger.NO_READER))


async def _take_terminal_back(command: Command, journal: JournalWriter) -> None:
    """An engine has had the answer that it asked for once it goes on with its operations."""
    while command.borrows_terminal and command.state != "ended":
        length = journal.length
        await tasks.until(lambda: journal.length > length, limits.ALERT_POLL)  # noqa: B023
        if journal.length > length and journal.in_flight() is not None:
            command.take_terminal_back()

"""Reading a state within the time and the memory that there are.

An engine needs several times a state's size to print it, and nothing says that size beforehand. The
kernel may answer a full container by killing all of it. So the engine is watched while it works,
and is killed before the memory is used up.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from math import inf

from tfinit.core import limits
from tfinit.core.untracked import Unread
from tfinit.journal.statefile import Parser, Snapshot
from tfinit.system import host, log, tasks
from tfinit.system.files import pour
from tfinit.system.jobs import Job

# It has the state printed by jobs that the given function has adjusted. None is a failure.
Source = Callable[[Callable[[Job], Job]], Awaitable[str | None]]

MEGABYTE = 1 << 20
TO_START = 40 * MEGABYTE  # an engine was measured to need 22 MiB of its own for an empty state
RESERVE = 16 * MEGABYTE  # for what an engine can take between two looks at it
AMPLE = 4096 * MEGABYTE  # with less to spare, states are read one at a time, and watched closely
DECODED = 16  # how many times larger than its text an object may be, once it is decoded


class StateReading:
    """One attempt. It leaves ``reserve`` seconds, or half of its time if that is less.

    ``patience`` is how long the engine may go without using more time or memory.
    """

    def __init__(self, reserve: float, patience: float) -> None:
        self.state: Snapshot | None = None
        self.ran_out_of: Unread | None = None
        self.took = 0.0
        self._reserve, self._patience = reserve, patience
        self._began = self._moved = time.monotonic()
        self._room, self._headway = host.spare_memory(), (0, 0)
        self._parser, self._pid = _parser(), 0

    async def read(self, source: Source) -> None:
        task = tasks.start(self._read(source), "probe")
        rest = limits.EAGER_POLL if self._room < AMPLE else limits.ALERT_POLL
        try:
            while self._may_go_on() and not await tasks.until(lambda: task.done, rest):
                pass
        finally:
            task.cancel()

    async def _read(self, source: Source) -> None:
        with log.contained("read the state"), suppress(OSError), ExitStack() as turn:
            while self._room < AMPLE and tasks.time_left() > 0:
                if give_up := host.claim("read-state"):
                    turn.callback(give_up)
                    break
                await tasks.until(seconds=limits.POLL)
            if await source(self._adjust) is not None:
                self.state = self._parser.finish()
            self._fits(not self._parser.is_too_large)

    def _adjust(self, job: Job) -> Job:
        self._room, self._moved, self._parser = host.spare_memory(), time.monotonic(), _parser()
        # Go collects its garbage more often as it nears this limit, which halves what it needs.
        limit = {"GOMEMLIMIT": str(int(max(self._room, 0) / 2))} if self._room < inf else {}
        return job._replace(
            env={**job.env, **limit},
            timeout=inf,
            admit=lambda: self._fits(host.spare_memory() > TO_START) and job.admit(),
            on_start=lambda pid: setattr(self, "_pid", pid),
            on_output=self._parser.feed,
        )

    def _may_go_on(self) -> bool:
        now, is_running = time.monotonic(), self._pid in tasks.helpers()
        self.took, (seconds, memory) = now - self._began, host.usage(self._pid * is_running)
        if (headway := (int(seconds), memory // (4 * MEGABYTE))) != self._headway:
            self._headway, self._moved = headway, now
        # The more that it holds, the more it takes at once, as when it copies a buffer.
        spare = min(host.spare_memory(), self._room - memory) if is_running else inf
        self._fits(spare > max(RESERVE, memory / 4) and not self._parser.is_too_large)
        # This is asked each time, since a stop can bring the deadline forward.
        if tasks.time_left() <= min(self._reserve, self.took) or self.took > limits.STATE_READ:
            self.ran_out_of = "time"
        return not self.ran_out_of and now < self._moved + self._patience

    def _fits(self, fits: bool) -> bool:
        self.ran_out_of = self.ran_out_of if fits else "memory"
        return fits


def from_file(path: str) -> Snapshot | None:
    """Call it off the loop."""
    parser = _parser()
    pour(path, parser.feed)
    return parser.finish()


def _parser() -> Parser:
    return Parser(int(min(host.spare_memory(), AMPLE) / DECODED))

"""Watching the process tree for engines.

Whatever has to do with engines is imported when the first one is found, so that a plain command
pays for none of it.
"""

import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from tfinit.system import log, tree
from tfinit.system.portable import Sight
from tfinit.system.tasks import Tasks
from tfinit.terraform import names
from tfinit.watch import schedule as pace

if TYPE_CHECKING:
    from tfinit.watch.engine import Live
    from tfinit.watch.tracker import Fleet

# Lists the processes to look at, parents first, without the given helpers and all below them.
Find = Callable[[Collection[int]], list[Sight]]


def descendants(helpers: Collection[int]) -> list[Sight]:
    return tree.below(os.getpid(), helpers)


class Lookout:
    def __init__(
        self, find: Find, globs: Sequence[str], tasks: Tasks, make_fleet: Callable[[], "Fleet"]
    ) -> None:
        self.fleet: Fleet | None = None
        self.sights: list[Sight] = []
        self.pace = pace.Pace()
        self._find, self._globs, self._tasks, self._make_fleet = find, globs, tasks, make_fleet

    @property
    def live(self) -> list["Live"]:
        return self.fleet.live if self.fleet else []

    def poll(self, now: float, expecting: bool, stopping: bool) -> None:
        """``expecting``: an engine has been started, and should be found at once."""
        live = self.live
        tempo = pace.CALM if live and not stopping else pace.ALERT
        if any(engine.eager for engine in live) or (expecting and not live):
            tempo = pace.EAGER
        if self.pace.due(now, tempo):
            self.scan()
        if self.fleet:
            try:
                self.fleet.tick()
            except Exception as fault:
                log.fault("watch the engines", fault)

    def make_sure(self) -> None:
        """Before acting on there being no engine: one may have been started just now."""
        if self.fleet or self._globs or self.pace.stale():
            self.scan()

    def prepare(self) -> "Fleet":
        self.fleet = self.fleet or self._make_fleet()
        return self.fleet

    def walk(self) -> list[Sight]:
        return self._find(self._tasks.pids | (self.fleet.canaries.pids if self.fleet else set()))

    def scan(self) -> None:
        try:
            cpu = time.process_time()
            self.sights = self.walk()
            self.pace.walked(cpu)
            if not self.fleet and names.engines_among(self.sights, self._globs):
                self.prepare()
                self.sights = self.walk()  # the imports took a while
            if self.fleet and self.fleet.update(self.sights):
                self.pace.wake = 0
        except Exception as fault:
            log.fault("look for engines", fault)

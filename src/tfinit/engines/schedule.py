"""When to look at the process tree.

No event says that a descendant was started, so we poll. Most polls only ask whether the kernel
has handed out a pid since the last; an engine or provider cannot start without that, since it
makes threads.
"""

import time
from typing import NamedTuple

from tfinit.system import host


class Tempo(NamedTuple):
    interval: float
    share: float  # of a core, at most, for walking the tree
    regardless: float = 2.0  # the longest time between two walks


EAGER = Tempo(0.005, 0.2)  # a run is yet to be seen with its lock, and a provider can be brief
ALERT = Tempo(0.05, 0.01)
CALM = Tempo(0.25, 0.005, 10.0)  # engines are at work, and all is known about them
ALONE = CALM._replace(interval=0.5)  # the same, and no other can start but in a provisioner

TO_EXECUTE = 0.03  # what had only forked at one walk has executed by this much later
LONGEST_REST = 0.25
TICK_WHEN_CALM = 2.0


class Schedule:
    def __init__(self) -> None:
        self._forks: object = None
        self._forked = self._walked = self._cost = 0.0

    def due(self, tempo: Tempo) -> bool:
        """Whether to walk the tree now."""
        now = time.monotonic()
        if now < self._walked + min(self._cost / tempo.share, LONGEST_REST):
            return False
        return self.stale() or now > self._walked + tempo.regardless

    def stale(self) -> bool:
        """Whether a program can have started since the last walk."""
        forks = host.forks()
        if forks is None or forks != self._forks:
            self._forks, self._forked = forks, time.monotonic()
        return self._walked < self._forked + TO_EXECUTE

    def walked(self, cpu_before: float) -> None:
        self._walked = time.monotonic()
        self._cost = time.process_time() - cpu_before

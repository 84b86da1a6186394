"""When to look at the process tree.

No event says that a descendant was started, so we poll. Most polls only ask whether the kernel
has handed out a pid since the last; an engine or provider cannot start without that, since it
makes threads.
"""

import time

from tfinit.process import system

EAGER, CALM = 0.005, 0.05
SHARE_EAGER, SHARE_CALM = 0.2, 0.01  # of a core, at most, for walking the tree
LONGEST_REST = 0.25
REGARDLESS = 2.0


class Pace:
    def __init__(self) -> None:
        self.wake = 0.0
        self._forks: object = None
        self._repeat = True
        self._walked = 0.0
        self._cost = 0.0

    def due(self, now: float, eager: bool) -> bool:
        """Whether to walk the tree now. ``eager`` while a run is yet to be seen with its lock."""
        self.wake = now + (EAGER if eager else CALM)
        rest = min(self._cost / (SHARE_EAGER if eager else SHARE_CALM), LONGEST_REST)
        if now < self._walked + rest:
            return False
        forks = system.forks()
        changed = forks is None or forks != self._forks
        # Once more after a change: what had only forked may have executed since.
        due = changed or self._repeat or now > self._walked + REGARDLESS
        self._forks, self._repeat = forks, changed
        return due

    def walked(self, cpu_before: float) -> None:
        self._walked = time.monotonic()
        self._cost = time.process_time() - cpu_before

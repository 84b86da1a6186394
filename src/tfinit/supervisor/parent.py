"""``-p SIGNAL``: a signal for us when our parent dies."""

import os

from tfinit.system import system


class ParentWatch:
    def __init__(self, number: int) -> None:
        self._number, self._parent = number, os.getppid()
        # If the parent died before the kernel was told, the poll notices.
        told = system.signal_on_parent_death(number)
        self._polling = not told or os.getppid() != self._parent

    def poll(self) -> None:
        if self._polling and os.getppid() != self._parent:
            self._polling = False
            os.kill(os.getpid(), self._number)

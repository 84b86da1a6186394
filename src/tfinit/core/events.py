"""News for the supervisor. All of it arrives through one queue, in order.

News of verdicts is in ``verdict.py``, which a plain command never imports. Most of these are plain
classes, because a launch would take 0.15 ms longer for each NamedTuple.
"""

from enum import Enum

from tfinit.core.hints import NamedTuple

# Why a stop began, apart from a signal.
Trigger = Enum(
    "Trigger", "PRE_STOP ENGINE_LEFT NO_READER CALLER_GONE ABOVE_STOPS ABOVE_ENDED ABOVE_KILLED"
)


class Signal(NamedTuple):
    number: int
    keyboard: bool = False  # the terminal sent it, to its whole foreground group
    nearby: bool = False  # a process in our PID namespace sent it, and may signal the engines too


class SignalHeard(Signal):
    """It reached the engines, and perhaps not us."""


class KeyPressed(Signal):
    """It reached the shield's front from the terminal, and perhaps not us."""


class Reaped(dict[int, int]):
    """The wait statuses of children, by pid. Some of them may only have been stopped."""


class StopRequested:
    def __init__(self, trigger: Trigger, only_before_start: bool = False) -> None:
        self.trigger, self.only_before_start = trigger, only_before_start


class Failed:
    """A fault after which engines can no longer be followed or stopped."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause

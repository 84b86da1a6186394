"""News for the supervisor. All of it arrives through one queue, in order.

News of runs is in ``run_events``, which a plain command never imports.
"""

from typing import NamedTuple


class Signal(NamedTuple):
    number: int
    keyboard: bool = False  # the terminal sent it, to its whole foreground group
    nearby: bool = False  # a process in our PID namespace sent it, and may signal the engines too


class SignalHeard(NamedTuple):
    """It reached the engines, and perhaps not us."""

    signal: Signal


class Reaped(NamedTuple):
    statuses: dict[int, int]  # by pid; also of children that were only stopped


class StopRequested(NamedTuple):
    cause: str


class Failed(NamedTuple):
    """A fault after which engines can no longer be followed or stopped."""

    cause: Exception


class DeadlineGiven(NamedTuple):
    """By a tfinit above us."""

    finish: float

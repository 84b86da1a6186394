"""How a grace period is shared out. Pure arithmetic, in seconds from the first stop request."""

from math import inf
from typing import NamedTuple

from tfinit.core.settings import Settings

# What each part of the reserve would like to have.
FORCE = 4.0
RELEASE = 5.0
RELEASE_PER_FURTHER_RUN = 0.25
MARGIN = 1.0

LONGEST_RESERVE = 45.0
LONGEST_STOP = 120.0  # the slowest graceful stop that a drain leaves room for


class Budget(NamedTuple):
    interrupt: float  # the drain ends
    force: float  # forcing begins
    kill: float  # an engine that still lives is killed
    finish: float  # releases end, the command is killed, the hook begins
    exit: float  # the hook is killed
    last: float  # we leave, even if the report is not written


def share_out(settings: Settings, runs: int) -> Budget:
    grace, drain = settings.grace, settings.drain
    if drain is None:
        drain = inf if settings.forward_first else 0.0
    if grace is None:
        return Budget(drain, inf, inf, inf, inf, inf)

    release = RELEASE + RELEASE_PER_FURTHER_RUN * max(0, runs - 1)
    wanted = FORCE + release + MARGIN
    # A long grace period can afford a slow backend more time.
    reserve = min(max(wanted, grace / 10), LONGEST_RESERVE)
    hook = min(settings.hook_timeout, grace / 5) if settings.hook else 0.0
    squeeze = min(1.0, grace / 2 / (reserve + hook))
    scale = squeeze * reserve / wanted

    leave = grace - MARGIN * scale
    finish = leave - hook * squeeze
    kill = finish - release * scale
    force = kill - FORCE * scale
    interrupt = min(drain, force - min(force / 3, LONGEST_STOP))
    return Budget(interrupt, force, kill, finish, leave, (leave + grace) / 2)

"""How a grace period is shared out. Pure arithmetic, in seconds from the first stop request."""

from math import inf
from typing import NamedTuple

from tfinit.core.settings import Settings

# What each part of the reserve would like to have.
FORCE = 4.0
RELEASE = 5.0  # unless a probe has shown what one takes
RELEASE_PER_FURTHER_RUN = 0.25
MARGIN = 1.0

# The most that the reserve may take, as a share of the budget.
FOR_ONE_RUN, PER_FURTHER_RUN, WITH_THE_HOOK = 0.2, 0.03, 0.5
LONGEST_RESERVE = 45.0
LONGEST_STOP = 120.0  # the slowest graceful stop that a drain leaves room for


class Budget(NamedTuple):
    interrupt: float = inf  # the drain ends
    interrupt_answer: float = inf  # for an engine that the command started after its signal
    force: float = inf  # forcing begins
    kill: float = inf  # an engine that still lives is killed
    kill_saving: float = inf  # and so is one that is saving its state
    finish: float = inf  # releases end, the command is killed, the hook begins
    exit: float = inf  # the hook is killed
    last: float = inf  # we leave, even if the report is not written


def release_time(probe: float, to_take_lock: float) -> float:
    """To read, unlock and read again, with room to spare, if one read took ``probe`` seconds."""
    return 0.5 + 5 * probe + to_take_lock


def share_out(settings: Settings, runs: int, measured: float | None = None) -> Budget:
    """``measured`` is a ``release_time``."""
    grace, drain = settings.grace, settings.drain
    if drain is None:
        drain = inf if settings.forward_first else 0.0
    if grace is None:
        return Budget(drain)

    further, one = max(0, runs - 1), measured or RELEASE
    releases = min(one, RELEASE) + RELEASE_PER_FURTHER_RUN * further
    # A long grace period can afford a slow backend more time.
    wanted = min(max(FORCE + releases + MARGIN, grace / 10), LONGEST_RESERVE)
    hook = min(settings.hook_timeout, grace / 5) if settings.hook or settings.on_run else 0.0
    if settings.reserve is None:
        squeeze = min(1.0, grace * WITH_THE_HOOK / (wanted + hook))
        reserve = min(wanted * squeeze, grace * (FOR_ONE_RUN + PER_FURTHER_RUN * further))
        hook *= squeeze
    else:
        reserve = min(settings.reserve, grace * 0.95)
        hook = min(hook, (grace - reserve) / 2)

    margin = min(reserve / 5, max(MARGIN, reserve / 10))
    usable = reserve - margin
    release = max(usable * releases / (FORCE + releases), min(one, usable * 0.6))
    if measured and measured > 3 * usable:  # not even the unlock would fit, so the state wins
        release = usable / 20
    force, finish = grace - reserve - hook, grace - margin - hook
    last_drain = force - min(force / 3, LONGEST_STOP)
    return Budget(
        interrupt=min(drain, last_drain),
        interrupt_answer=min(force, max(last_drain, grace * (1 - FOR_ONE_RUN) - hook)),
        force=force,
        kill=finish - release,
        kill_saving=finish - min(release, max(one, release / 2)),
        finish=finish,
        exit=grace - margin,
        last=grace - margin / 2,
    )

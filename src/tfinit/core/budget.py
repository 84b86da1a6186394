"""How a grace period is shared out.

The engines get as much of it as can be spared. Its end is a reserve, in which an engine that has
not stopped is forced, the locks are released, and the hook runs. A ``Budget`` has the moment at
which each of those steps is due.

The reserve would like the times for forcing, a release and a margin that ``limits`` has, and less
for the release once a probe has shown that the backend is quick. What one step does not use, the
next may. A drain or a hold ends in time to leave the interrupt a third of the engines' share.
"""

from math import inf

from tfinit.core import limits
from tfinit.core.hints import NamedTuple
from tfinit.core.settings import Settings

# The most that the reserve may take, as a share of the grace period.
FOR_ONE_RUN, PER_FURTHER_RUN, WITH_THE_HOOK = 0.2, 0.03, 0.5


class Budget(NamedTuple):
    interrupt: float = inf  # the drain ends
    last_interrupt: float = inf  # a hold ends, whatever is still in flight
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
    """In seconds from the beginning of the stop. ``measured`` is a ``release_time``."""
    grace, drain = settings.grace, settings.drain
    if grace is None:
        return Budget(inf if drain is None and settings.forward_first else drain or 0.0)

    further, one = max(0, runs - 1), measured or limits.RELEASE
    releases = min(one, limits.RELEASE) + limits.FURTHER_RELEASE * further
    # A long grace period can afford a slow backend more time.
    wanted = min(max(limits.FORCING + releases + limits.MARGIN, grace / 10), limits.LONGEST_RESERVE)
    hook = min(settings.hook_timeout, grace / 5) if settings.hook or settings.on_run else 0.0
    if settings.reserve is None:
        squeeze = min(1.0, grace * WITH_THE_HOOK / (wanted + hook))
        reserve = min(wanted * squeeze, grace * (FOR_ONE_RUN + PER_FURTHER_RUN * further))
        hook *= squeeze
    else:
        reserve = min(settings.reserve, grace * 0.95)
        hook = min(hook, (grace - reserve) / 2)

    margin = min(reserve / 5, max(limits.MARGIN, reserve / 10))
    usable = reserve - margin
    release = max(usable * releases / (limits.FORCING + releases), min(one, usable * 0.6))
    if measured and measured > 3 * usable:  # not even the unlock would fit, so the state wins
        release = usable / 20
    force, finish = grace - reserve - hook, grace - margin - hook
    last_drain = force - min(force / 3, limits.SLOWEST_STOP)
    if drain is None:
        drain = max(0.0, last_drain - (settings.finish or 0.0)) if settings.forward_first else 0.0
    return Budget(
        interrupt=min(drain, last_drain),
        last_interrupt=last_drain,
        interrupt_answer=min(force, max(last_drain, grace * (1 - FOR_ONE_RUN) - hook)),
        force=force,
        kill=finish - release,
        kill_saving=finish - min(release, max(one, release / 2)),
        finish=finish,
        exit=grace - margin,
        last=grace - margin / 2,
    )


class Deadlines:
    """The budget of a stop by the clock, which is worked out again whenever more is known."""

    def __init__(self, settings: Settings) -> None:
        self.times = Budget()
        self.cut_off = inf  # a deadline from outside, which holds whatever our own budget is
        self.runs = 0  # the most that were alive at once
        # Only the platform's stop has the platform's deadline, and the tfinit above leads that.
        self.settings = settings._replace(grace=None) if settings.grace_is_from_above else settings
        self._given, self._has_grace = settings, self.settings.grace is not None
        self._began = inf
        self.release_time: float | None = None  # once a probe has shown it

    def begin(self, now: float) -> None:
        self._began = now
        self._plan()

    def count_runs(self, runs: int) -> None:
        if runs > self.runs:
            self.runs = runs
            self._plan()

    def take_over(self) -> None:
        """The tfinit above is gone or may not have heard, so we keep to its grace period."""
        if self._given.grace:
            self.settings, self._has_grace = self._given, True
            self._plan()

    def offer_grace(self, grace: float, reserve: float | None = None) -> None:
        """It is taken only if the user has given none."""
        if not self._has_grace and grace < (self.settings.grace or inf):
            reserve = self.settings.reserve or reserve
            self.settings = self.settings._replace(grace=grace, reserve=reserve)
            self._plan()

    def limit(self, finish: float) -> None:
        self.cut_off = min(self.cut_off, finish)
        self.times = self.times._replace(finish=min(self.times.finish, finish))

    def _plan(self) -> None:
        if self._began < inf:
            shares = share_out(self.settings, self.runs, self.release_time)
            self.times = Budget(*(self._began + time for time in shares))
            self.limit(self.cut_off)

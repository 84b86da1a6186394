"""The state machine and the budget, on a clock that the test drives."""

from math import inf

from hypothesis import given
from hypothesis import strategies as st

from tfinit.core.budget import share_out
from tfinit.core.settings import Settings
from tfinit.core.stop import Do, Engine, Phase, Shutdown, World

settings = st.builds(
    Settings,
    grace=st.floats(0.5, 86400),
    drain=st.none() | st.floats(0, 86400),
    forward_first=st.booleans(),
    hook=st.sampled_from([None, "true"]),
    hook_timeout=st.floats(0.1, 3600),
)


def play(shutdown, world, react=lambda world, action: world, now=0.0):
    """Run a stop until it ends or only an event could move it. Returns (time, do, engine)."""
    done = []
    shutdown.request(now)
    while shutdown.phase is not Phase.EXIT and now < inf and len(done) < 50_000:
        for action in shutdown.advance(world, now):
            world = react(world, action)
            done.append((now, *action))
        now = shutdown.wake
    return [step for step in done if step[1] is not Do.SHOW_PROGRESS]


def ends_on(fatal):
    def react(world, action):
        if action.do in (fatal, Do.KILL):
            left = [it._replace(has_inner=False) for it in world.engines if it.id != action.engine]
            return world._replace(engines=tuple(left))
        return world._replace(command=False) if action.do is Do.FORWARD else world

    return react


def order(steps):
    return [do for _, do, _ in steps]


ONE = World((Engine("a"),), command=True)


@given(settings, st.integers(1, 500))
def test_the_budget_is_in_order_and_engines_get_at_least_half(settings, runs):
    times = share_out(settings, runs)
    assert 0 <= times.interrupt < times.force < times.kill < times.finish <= times.exit
    assert times.exit < settings.grace
    assert times.force >= settings.grace / 2 * 0.999999


def test_engines_get_all_but_a_minute_of_an_hour():
    assert share_out(Settings(grace=3600, hook="true"), 50).force >= 3540


def test_the_time_for_releases_grows_with_their_number():
    few, many = (share_out(Settings(grace=30), runs) for runs in (1, 50))
    assert many.finish - many.kill > 2 * (few.finish - few.kill)


@given(settings, st.booleans(), st.booleans())
def test_a_stop_ends_inside_the_budget_even_if_nothing_ever_dies(settings, rescue, leftovers):
    shutdown = Shutdown(settings._replace(grace=min(settings.grace, 600)))
    steps = play(shutdown, World((Engine("a", rescue),), command=True, leftovers=leftovers))
    assert shutdown.phase is Phase.EXIT
    assert steps[-1][0] < settings.grace
    assert len(set(order(steps))) == len(steps), "nothing is done twice"
    assert (Do.INTERRUPT in order(steps)) != rescue


def test_the_commands_signal_is_held_until_the_engine_has_ended():
    steps = play(Shutdown(Settings()), ONE, ends_on(Do.INTERRUPT))
    assert order(steps) == [Do.INTERRUPT, Do.FORWARD, Do.REPORT]


def test_each_forcing_step_comes_only_if_the_last_did_not_do():
    ladder = [Do.INTERRUPT, Do.UNBLOCK, Do.KILL_PROVIDERS, Do.INTERRUPT_AGAIN, Do.KILL]
    for count, fatal in enumerate(ladder, 1):
        steps = play(Shutdown(Settings(grace=10)), ONE, ends_on(fatal))
        assert order(steps) == [*ladder[:count], Do.FORWARD, Do.REPORT]


def test_with_no_deadline_nothing_is_forced():
    assert order(play(Shutdown(Settings()), ONE)) == [Do.INTERRUPT]


def test_a_later_request_does_not_restart_the_clock():
    shutdown = Shutdown(Settings(grace=10))
    shutdown.request(0.0)
    assert play(shutdown, ONE, now=4.0)[-1][0] < 10


def test_the_inner_engine_goes_first():
    world = World((Engine("outer", has_inner=True), Engine("inner")))
    steps = play(Shutdown(Settings()), world, ends_on(Do.INTERRUPT))
    assert [engine for _, _, engine in steps[:2]] == ["inner", "outer"]


def test_with_no_engine_the_signal_goes_at_once_whatever_the_drain():
    assert play(Shutdown(Settings(drain=60)), World(command=True))[0][:2] == (0, Do.FORWARD)


def test_a_second_ctrl_c_forces_but_only_a_third_kills():
    shutdown = Shutdown(Settings(drain=60))
    shutdown.insist(0.0)
    assert order(play(shutdown, ONE))[-1] is Do.INTERRUPT_AGAIN
    shutdown.insist(9.0)
    assert play(shutdown, ONE, now=9.0) == [(9.0, Do.KILL, "a")]

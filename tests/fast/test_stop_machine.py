"""The state machine and the budget, on a clock that the test drives."""

from math import inf
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit.core.budget import share_out
from tfinit.core.events import Signal, Trigger
from tfinit.core.settings import Settings
from tfinit.core.stop import Do, EngineSummary, Phase, Stop, World

settings = st.builds(
    Settings,
    grace=st.floats(0.5, 86400),
    reserve=st.none(),
    drain=st.none() | st.floats(0, 86400),
    forward_first=st.booleans(),
    hook=st.sampled_from([None, "true"]),
    hook_timeout=st.floats(0.1, 3600),
)


def play(stop, world, react=lambda world, action: world, now=0.0):
    """Run a stop until it ends or only an event could move it. Returns (time, do, engine)."""
    done = []
    stop.begin(Trigger.NO_READER, world, now)
    while stop.phase is not Phase.EXIT and now < inf and len(done) < 50_000:
        for action in stop.advance(world, now):
            world = react(world, action)
            done.append((now, action.do, action.engine))
        now = stop.wake
    return [step for step in done if step[1] is not Do.SHOW_PROGRESS]


def ends_on(fatal):
    def react(world, action):
        if action.do in (fatal, Do.KILL):
            left = [
                one._replace(has_inner=False) for one in world.engines if one.key != action.engine
            ]
            return world._replace(engines=tuple(left))
        return world._replace(command="ended") if action.do is Do.LET_THROUGH else world

    return react


def order(steps):
    return [do for _, do, _ in steps if do not in FOR_SCRIPTS]


FOR_SCRIPTS = Do.BAR_APPLIES, Do.PAUSE, Do.WAKE_MANAGERS, Do.RESUME
CTRL_C = Signal(SIGINT, keyboard=True)
ONE = World((EngineSummary("a"),), command="running")


measured = st.none() | st.floats(0.5, 60)


@given(settings, st.integers(1, 500), measured, st.none() | st.floats(0.01, 86400))
def test_the_budget_is_in_order_and_engines_get_at_least_half(settings, runs, measured, reserve):
    times = share_out(settings._replace(reserve=reserve), runs, measured)
    assert 0 <= times.interrupt <= times.interrupt_answer <= times.force < times.kill
    assert (
        times.kill <= times.kill_saving < times.finish <= times.exit < times.last < settings.grace
    )
    assert reserve or times.force >= settings.grace / 2 * 0.999999


@given(settings, measured)
def test_a_lone_engine_gets_80_percent_and_no_less_than_in_the_first_release(settings, measured):
    grace, times = settings.grace, share_out(settings, 1, measured)
    assert times.force + (times.exit - times.finish) >= 0.799999 * grace
    hook = min(settings.hook_timeout, grace / 5) if settings.hook or settings.on_run else 0
    assert times.force >= 0.999999 * max(grace / 2, grace - hook - min(max(10, grace / 10), 45))


def test_a_quick_probe_leaves_the_engine_more_and_a_hopeless_one_all():
    quick, unknown = (share_out(Settings(grace=60), 1, measured) for measured in (1.0, None))
    assert quick.force > unknown.force
    hopeless = share_out(Settings(grace=10), 1, 20.0)
    assert hopeless.finish - hopeless.kill < 0.1


def test_a_reserve_is_taken_as_it_is():
    assert share_out(Settings(grace=30, reserve=12), 50, 1.0).force == 18


def test_engines_get_all_but_a_minute_of_an_hour():
    assert share_out(Settings(grace=3600, hook="true"), 50).force >= 3540


def test_the_time_for_releases_grows_with_their_number():
    few, many = (share_out(Settings(grace=30), runs) for runs in (1, 50))
    assert many.finish - many.kill > 2 * (few.finish - few.kill)


@given(settings, st.booleans(), st.booleans())
def test_a_stop_ends_inside_the_budget_even_if_nothing_ever_dies(settings, rescue, leftovers):
    stop = Stop(settings._replace(grace=min(settings.grace, 600)))
    steps = play(stop, World((EngineSummary("a", rescue),), command="running", leftovers=leftovers))
    assert stop.phase is Phase.EXIT
    assert steps[-1][0] < settings.grace
    once = [do for do in order(steps) if do is not Do.UNBLOCK]
    assert len(set(once)) == len(once), "nothing is done twice"
    assert (Do.INTERRUPT in order(steps)) != rescue


def test_the_commands_signal_is_held_until_the_engine_has_ended():
    steps = play(Stop(Settings()), ONE, ends_on(Do.INTERRUPT))
    assert order(steps) == [Do.INTERRUPT, Do.LET_THROUGH, Do.REPORT]


def test_each_forcing_step_comes_only_if_the_last_did_not_do():
    ladder = [Do.INTERRUPT, *[Do.UNBLOCK] * 2, Do.KILL_PROVIDERS, Do.INTERRUPT_AGAIN, Do.KILL]
    for fatal in ladder:
        count = ladder.index(fatal) + 1
        steps = play(Stop(Settings(grace=10)), ONE, ends_on(fatal))
        assert order(steps) == [*ladder[:count], Do.LET_THROUGH, Do.REPORT]


def test_with_no_deadline_nothing_is_forced():
    assert order(play(Stop(Settings()), ONE)) == [Do.INTERRUPT]


def test_a_later_request_does_not_restart_the_clock():
    stop = Stop(Settings(grace=10))
    stop.begin(Trigger.NO_READER, ONE, 0.0)
    assert play(stop, ONE, now=4.0)[-1][0] < 10


def test_the_inner_engine_goes_first():
    world = World((EngineSummary("outer", has_inner=True), EngineSummary("inner")))
    steps = play(Stop(Settings()), world, ends_on(Do.INTERRUPT))
    assert [engine for _, do, engine in steps if do is Do.INTERRUPT] == ["inner", "outer"]


def test_with_no_engine_the_signal_goes_at_once_whatever_the_drain():
    assert play(Stop(Settings(drain=60)), World(command="running"))[0][:2] == (0, Do.LET_THROUGH)


def test_a_second_ctrl_c_forces_but_only_a_third_kills():
    stop = Stop(Settings(drain=60))
    for _ in range(2):
        stop.on_signal(CTRL_C, ONE, 0.0)
    assert order(play(stop, ONE))[-1] is Do.INTERRUPT_AGAIN
    stop.on_signal(CTRL_C, ONE, 9.0)
    assert play(stop, ONE, now=9.0) == [(9.0, Do.KILL, "a")]


@pytest.mark.parametrize(
    ("number", "engines", "how", "begins", "forwarded"),
    [
        (SIGTERM, True, {}, True, None),
        (SIGTERM, False, {}, True, None),
        (SIGINT, True, {}, True, None),
        (SIGINT, False, {}, False, SIGINT),
        (SIGUSR1, True, {}, False, SIGUSR1),
        (SIGHUP, True, {"under_nohup": True}, False, SIGHUP),
        (SIGUSR1, True, {"rewrites": {SIGUSR1: SIGTERM}}, True, None),
        (SIGTERM, True, {"rewrites": {SIGTERM: 0}}, False, None),
    ],
)
def test_which_signals_begin_a_stop(number, engines, how, begins, forwarded):
    stop = Stop(Settings(rewrites=how.get("rewrites", {})), how.get("under_nohup", False))
    actions = stop.on_signal(Signal(number), ONE if engines else ONE._replace(engines=()), 0.0)
    assert (stop.began is not None) == begins
    assert [action.signal.number for action in actions] == ([forwarded] if forwarded else [])


@pytest.mark.parametrize(
    ("cause", "cut_short", "writes", "code", "successes", "expected"),
    [
        (Signal(SIGTERM), True, True, 0, (), 143),
        (Signal(SIGINT), True, False, 0, (), 130),
        (Trigger.ENGINE_LEFT, True, True, 0, (), 143),
        (Trigger.ENGINE_LEFT, True, False, 0, (), 0),
        (Signal(SIGTERM), False, True, 0, (), 0),
        (Signal(SIGTERM), True, True, 3, (), 3),
        (Signal(SIGTERM), True, True, 0, (143,), 0),
    ],
)
def test_a_run_that_was_cut_short_is_no_success(
    cause, cut_short, writes, code, successes, expected
):
    stop = Stop(Settings(successes=successes))
    stop.on_run("before the stop", True, True)
    stop.begin(cause, ONE, 0.0)
    stop.on_run("a", True, writes)
    stop.on_run("a", cut_short, writes)
    play(stop, ONE._replace(code=code), ends_on(Do.INTERRUPT))
    assert (stop.exit_code, stop.reason) == (expected, "stopped")


@pytest.mark.parametrize(
    ("found", "operation", "is_barred"),
    [
        (ONE, "apply", True),
        (World(command="running", calling=True), "apply", True),
        (ONE, "destroy", False),
        (World(command="running"), "apply", False),
    ],
)
def test_an_apply_is_barred_only_if_the_stop_found_a_run(found, operation, is_barred):
    def answer(world, action):
        if action.do is Do.LET_THROUGH:
            return ONE._replace(engines=(EngineSummary("next", operation=operation),))
        return world._replace(engines=()) if action.do is Do.INTERRUPT else world

    steps = play(Stop(Settings()), found, answer)
    assert ((Do.INTERRUPT, "next") in [step[1:] for step in steps]) == is_barred


def test_a_command_that_drains_by_itself_may_apply_until_the_drain_is_over():
    steps = play(Stop(Settings(grace=30, forward_first=True)), ONE, ends_on(Do.KILL_PROVIDERS))
    assert [round(at) for at, do, _ in steps if do is Do.BAR_APPLIES] == [16]


@pytest.mark.parametrize(
    ("forced", "crashed_at", "reason"),
    [(False, 5.0, "stopped"), (False, 9.5, "crashed"), (True, 9.5, "forced")],
)
def test_a_crash_long_before_the_stop_is_not_its_reason(forced, crashed_at, reason):
    stop = Stop(Settings())
    stop.begin(Trigger.NO_READER, ONE, 10.0)
    stop.on_verdict(forced, crashed_at)
    assert stop.reason == reason


def test_scripts_are_paused_first_and_resumed_last():
    steps = [do for _, do, _ in play(Stop(Settings()), ONE, ends_on(Do.INTERRUPT))]
    drain, interrupt = [Do.BAR_APPLIES, Do.PAUSE], [Do.PAUSE, Do.WAKE_MANAGERS, Do.INTERRUPT]
    assert steps == [*drain, *interrupt, Do.LET_THROUGH, Do.RESUME, Do.REPORT]


def test_a_manager_that_is_found_only_when_forcing_begins_gets_its_signal():
    stop = Stop(Settings(grace=10))
    stop.begin(Signal(SIGTERM), ONE, 0.0)
    for now in (0.0, 1.0, stop.times.force):
        while stop.advance(ONE, now):
            pass
    assert stop.phase is Phase.FORCE
    stop.on_manager_found()
    assert Do.LET_THROUGH in [action.do for action in stop.advance(ONE, stop.times.force)]


def test_a_release_that_hangs_leaves_the_command_half_of_the_time():
    steps = play(Stop(Settings(grace=30)), ONE._replace(tasks=1), ends_on(Do.INTERRUPT))
    assert [round(at) for at, do, _ in steps if do is Do.LET_THROUGH] == [15]


@pytest.mark.parametrize(("grace", "when"), [(None, []), (10, [8]), (60, [48]), (3600, [3435])])
def test_the_commands_answer_runs_for_as_long_as_the_budget_allows(grace, when):
    def tear_down(world, action):
        return ONE if action.do is Do.LET_THROUGH else world

    steps = play(Stop(Settings(grace=grace)), World(command="running"), tear_down)
    assert [round(at) for at, do, _ in steps if do is Do.INTERRUPT] == when


def test_an_engine_that_is_saving_is_only_killed_and_after_the_others():
    engines = tuple(EngineSummary(str(key), saving=not key) for key in range(20))
    steps = play(Stop(Settings(grace=30)), World(engines), ends_on(Do.KILL))
    assert {do for _, do, key in steps if key == "0"}.isdisjoint(
        {Do.KILL_PROVIDERS, Do.INTERRUPT_AGAIN}
    )
    assert [key for _, do, key in steps if do is Do.KILL][-1] == "0"


def test_presses_that_forced_a_run_do_not_force_the_teardown():
    stop = Stop(Settings())
    for _ in range(2):
        stop.on_signal(CTRL_C, ONE, 0.0)
    play(stop, ONE)
    teardown = World((EngineSummary("b"),), command="running")
    assert play(stop, teardown, now=9.0) == []
    stop.on_signal(CTRL_C, teardown, 10.0)
    assert order(play(stop, teardown, now=10.0)) == [Do.INTERRUPT]

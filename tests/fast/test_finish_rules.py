"""What a hold waits for, what it counts, and when the stop ends it."""

import json
import os
import signal
import subprocess
import sys
from math import inf

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.running import thread_states
from lab.waiting import until
from tfinit.core.budget import share_out
from tfinit.core.events import Signal, Trigger
from tfinit.core.settings import Settings
from tfinit.core.stop import Do, EngineSummary, Stop, World
from tfinit.engines.provider_log import Answers
from tfinit.journal.progress import Progress

BEGIN = "a_b.c: Creating...\n"
CTRL_C = Signal(signal.SIGINT, keyboard=True)
HELD = World((EngineSummary("a", may_finish=True, awaited=("a_b.c",)),), command="running")


def in_flight(*happenings):
    """Each is some output, or the seconds that pass."""
    now = [1000]
    progress = Progress(clock=lambda: now[0])
    for one in happenings:
        if isinstance(one, str):
            assert "gap" not in progress.feed(one.encode())
        else:
            now[0] += one
    return progress.in_flight()


def message(kind, words):
    hook = {"resource": {"addr": "a_b.c"}, "action": "create"}
    return json.dumps({"@message": f"a_b.c: {words}", "type": kind, "hook": hook}) + "\n"


STARTS = message("apply_start", "Creating...")
PROVISIONS = "a_b.c: Provisioning with 'local-exec'...\n"
CASES = {
    "a plan": (["a_b.c: Refreshing state... [id=x]\n"], None),
    "a create": ([BEGIN], ["a_b.c"]),
    "between two operations": ([BEGIN, "a_b.c: Creation complete after 1s [id=x]\n"], []),
    "after the end": ([BEGIN, "Error: x\n"], None),
    "a slow one": ([BEGIN, 10, "a_b.c: Still creating... [00m10s elapsed]\n", 10], ["a_b.c"]),
    "a slow delete": (
        ["a_b.c: Destroying... [id=x]\n", 10, "a_b.c: Still destroying... [id=x, 10s]\n", 10],
        ["a_b.c"],
    ),
    "one that is no longer mentioned": ([BEGIN, 20], []),
    "a provisioner": ([BEGIN, PROVISIONS, "a_b.c: Still creating... [10s elapsed]\n"], []),
    "a delete's provisioner": (["a_b.c: Destroying... [id=x]\n", PROVISIONS], ["a_b.c"]),
    "an apply that is stopping": (["Stopping operation...\n"], []),
    "the same in JSON": (['{"@message":"Stopping operation...","type":"log"}\n'], []),
    "one that needs no provider": (["terraform_data.a: Creating...\n"], []),
    "a data source": ([BEGIN, "data.a_b.d: Still reading... [10s elapsed]\n"], ["a_b.c"]),
    "a slow one in JSON": (
        [STARTS, 10, message("apply_progress", "Still creating"), 10],
        ["a_b.c"],
    ),
    "a failure in JSON": ([STARTS, message("apply_errored", "Creation errored after 1s")], []),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_in_flight(case):
    happenings, expected = CASES[case]
    assert in_flight(*happenings) == expected


def test_only_answers_count_and_a_logged_value_cannot_pass_for_one():
    def line(text, call):
        fields = {"@message": text, "tf_resource_type": "a_b", "tf_rpc": call}
        return json.dumps(fields, separators=(",", ":"))

    answers, answer = Answers(), line("Served request", "ApplyResourceChange")
    others = [line(text, "ApplyResourceChange") for text in ("Received request", answer)]
    answers.count("\n".join([answer, *others, line("Served request", "ReadResource")]).encode())
    assert (answers.applied, answers.has_prepared) == ({"a_b": 1}, False)
    for call in "PlanResourceChange", "UpgradeResourceState", "UpgradeResourceIdentity":
        answers = Answers()
        answers.count(line("Served request", call).encode())
        assert (answers.applied.total(), answers.has_prepared) == (0, True)


def steps_until(stop, end, now=0.0):
    steps = {}
    while now < end:
        steps |= {action.do: now for action in stop.advance(HELD, now)}
        now = stop.wake
    return steps


@given(st.floats(1, 3600), st.none() | st.floats(0, 3600), st.floats(0, 3600), st.booleans())
def test_a_hold_leaves_the_engine_its_time_to_stop(grace, drain, finish, forward_first):
    settings = Settings(grace, drain=drain, finish=finish, forward_first=forward_first)
    stop, times = Stop(settings), share_out(settings, 1)
    stop.begin(Trigger.NO_READER, HELD, 0)
    steps = steps_until(stop, times.force)
    assert times.interrupt <= steps.get(Do.FINISH, steps[Do.INTERRUPT]) <= steps[Do.INTERRUPT]
    assert times.force - steps[Do.INTERRUPT] >= min(times.force / 3, 120) - 1e-6


def test_a_command_that_drains_by_itself_leaves_time_for_the_hold():
    times = share_out(Settings(grace=900, finish=300, forward_first=True), 1)
    assert times.last_interrupt - times.interrupt == 300


def test_the_second_ctrl_c_ends_a_hold_and_only_the_third_forces():
    stop = Stop(Settings())
    for now, expected in (0, Do.FINISH), (100, Do.INTERRUPT), (200, Do.KILL_PROVIDERS):
        assert stop.reason != "forced"
        stop.on_signal(CTRL_C, HELD, now)
        steps = steps_until(stop, now + 50, now)
        assert steps.keys() & {Do.FINISH, Do.INTERRUPT, Do.KILL_PROVIDERS} == {expected}


def test_a_script_that_manages_its_engine_hears_only_after_the_hold_and_the_first_save():
    stop = Stop(Settings())
    stop.begin(Signal(signal.SIGTERM), HELD, 0)
    assert Do.WAKE_MANAGERS not in steps_until(stop, 60)
    stop.advance(HELD, 60)
    saving, now = HELD._replace(engines=(EngineSummary("a", shielded=True),)), 60
    while Do.WAKE_MANAGERS not in [action.do for action in stop.advance(saving, now)]:
        now = stop.wake
        assert now < inf
    assert now == 61


def test_the_kernel_resumes_what_a_killed_tfinit_had_paused():
    code = """if True:
        import sys, time
        from tfinit.system import host
        from tfinit.system.pausing import Pausing
        Pausing().pause([host.look(int(sys.argv[1])).process])
        time.sleep(600)
    """
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as other:
        try:
            with subprocess.Popen([sys.executable, "-c", code, str(other.pid)]) as pauser:
                try:
                    assert os.WIFSTOPPED(os.waitpid(other.pid, os.WUNTRACED)[1])
                finally:
                    pauser.kill()
            until(lambda: thread_states(psutil.Process(other.pid)) == {"S"})
        finally:
            other.kill()

"""A real apply on MinIO survives being stopped, with tfinit as PID 1."""

import json
import signal

import pytest

from lab import wrappers
from lab.running import freeze
from lab.sites import FORCING, MID_APPLY

pytestmark = [pytest.mark.promise(3), pytest.mark.each_kernel]


def assert_clean(site, running, reason="stopped"):
    assert site.backend.lock() is None
    assert "time_static" in site.saved()
    assert running.took < 10
    assert (site.report()["reason"], site.stopped_well()) == (reason, True)


def test_an_engine_that_takes_a_while_is_waited_for(each_site):
    running = each_site.supervise().holding()
    providers = running.freeze_providers()
    running.signal().wait_for("waiting for the engine")
    for provider in providers:
        provider.resume()
    assert running.wait() == 1
    assert_clean(each_site, running)
    assert "forcing in" in running.output()
    resource_line, lock_line, state_line, _ = running.output().splitlines()[-4:]
    assert "lock free" in lock_line
    assert "1 resource at risk" in state_line and "time_sleep.slow" in resource_line


def test_an_engine_behind_a_shell_is_reached_and_the_shell_does_not_look_successful(each_site):
    running = each_site.supervise(*wrappers.shell()).holding()
    assert running.signal().wait() == 143
    assert_clean(each_site, running)


@pytest.mark.parametrize("on_term", ["kill", "interrupt"])
def test_a_controller_hears_of_the_stop_only_after_its_engine_has_ended(each_site, on_term):
    running = each_site.supervise(*wrappers.controller(each_site, on_term)).holding()
    assert running.signal().wait() == 143  # the controller itself exits 0
    assert_clean(each_site, running)
    assert "parent: got TERM" in running.output()
    assert "engine ended with 1" in running.output()
    assert running.interrupts() == 1


def test_a_controller_that_never_exits_is_killed_in_time(each_site):
    running = each_site.supervise(*wrappers.controller(each_site, "ignore")).holding()
    assert running.signal().wait() == 137
    assert_clean(each_site, running, "forced")


def test_an_engine_behind_terragrunt_is_interrupted_directly(make_site, engine):
    site = make_site(engine)
    site.write()
    running = site.supervise(*wrappers.terragrunt(site)).holding()
    assert running.signal().wait() != 0
    assert_clean(site, running)
    assert ".terragrunt-cache" in site.verdict()["directory"]


def test_three_terms_are_one_interrupt(each_site):
    running = each_site.supervise().holding()
    providers = running.freeze_providers()
    running.signal().wait_for("Interrupt received")
    running.signal().wait_for("waiting for the engine")
    running.signal()
    for provider in providers:
        provider.resume()
    running.wait()
    assert running.interrupts() == 1
    assert_clean(each_site, running)


def test_a_provider_that_never_stops_is_killed(each_site):
    running = each_site.supervise(options=FORCING).holding()
    running.freeze_providers()
    assert running.signal().wait() == 1
    assert_clean(each_site, running, "forced")
    assert running.took > 5
    assert running.interrupts() == 1


def test_a_server_that_drains_lets_a_short_apply_finish(make_site, engine):
    site = make_site(engine, seconds=1).init()
    server = wrappers.controller(site, "drain", site.link_engine(f"{engine}1.5.7"))
    running = site.supervise(*server, options=["--grace=10", "--forward-first"]).holding()
    assert running.signal().wait() == 0
    assert (site.report()["reason"], site.verdict()["state"]) == ("stopped", "saved")
    assert (site.backend.lock(), site.saved()) == (None, {"time_static", "time_sleep"})
    assert (running.interrupts(), running.took < 10) == (0, True)


def test_a_server_that_drains_has_a_long_apply_interrupted_in_time(each_site):
    server = wrappers.controller(each_site, "drain", each_site.link_engine("terraform1.5.7"))
    running = each_site.supervise(*server, options=["--grace=10", "--forward-first"]).holding()
    assert running.signal().wait() == 143
    assert_clean(each_site, running)
    assert running.output().index("got TERM") < running.output().index("Interrupt received")


def test_drain_lets_the_engine_finish_and_keeps_its_exit_code(make_site):
    site = make_site(seconds=1).init()
    running = site.supervise(options=["--drain=1m"]).holding()
    assert running.signal().wait() == 0
    assert site.saved() == {"time_static", "time_sleep"}


def test_an_engine_that_answers_nothing_is_killed_and_its_lock_released(each_site):
    # The reserve leaves three probes enough time on a machine that is busy with other tests.
    # test_budget.py has the same stop with too little time.
    running = each_site.supervise(options=["--grace=20s", "--reserve=17s"]).identified()
    lock = each_site.backend.lock()
    freeze(running.engine)
    assert running.signal().wait() == 137
    assert running.took < 20
    assert each_site.backend.lock() is None
    verdict = each_site.verdict()
    assert (verdict["lock"], verdict["lock_id"]) == ("released", lock)
    assert (each_site.report()["reason"], verdict["state"]) == ("forced", "uncertain")


def test_a_killed_engine_has_its_lock_released_and_its_state_called_uncertain(each_site):
    running = each_site.supervise(options=["--log-format=json"]).holding()
    running.engine.kill()
    assert running.wait() == 137
    assert each_site.backend.lock() is None
    assert each_site.report()["reason"] == "crashed"
    assert (each_site.verdict()["lock"], each_site.verdict()["state"]) == ("released", "uncertain")
    lock_line, state_line = map(json.loads, running.output().splitlines()[-3:-1])
    assert lock_line["event"].startswith("lock released")
    assert state_line["level"] == "error"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_other_stop_signals_become_one_interrupt_too(site, number):
    running = site.supervise().holding()
    assert running.signal(number).wait() == 1
    assert_clean(site, running)


def test_an_engine_that_the_command_leaves_behind_is_stopped(site):
    running = site.supervise(*wrappers.shell(f"{wrappers.SCRIPT} & read line; exit 7"), stdin=-1)
    running.holding().popen.stdin.close()
    assert running.wait() == 7
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})


def test_an_engine_that_starts_during_the_stop_is_interrupted_in_time(site):
    script = f"trap '' TERM; {wrappers.SCRIPT}; {wrappers.SCRIPT}; echo both ended"
    running = site.supervise(*wrappers.shell(script), options=FORCING).holding()
    running.signal().wait()
    assert "both ended" in running.output()
    assert site.report()["reason"] == "stopped"
    assert site.backend.lock() is None


def test_an_engine_inside_a_provisioner_is_interrupted_first(make_site):
    inner, outer = make_site().init(), make_site()
    provisioner = {"command": f"cd {inner.folder} && {wrappers.SCRIPT}"}
    outer.resources = {"terraform_data": {"run": {"provisioner": {"local-exec": provisioner}}}}
    running = outer.init().supervise().wait_for(MID_APPLY).wait_for("holding its lock", 2)
    running.signal().wait()
    assert (inner.backend.lock(), outer.backend.lock()) == (None, None)
    assert inner.saved() == {"time_static"}
    assert [run["lock"] for run in outer.report()["runs"]] == ["free", "free"]


def test_a_program_named_by_engine_is_interrupted(site):
    command = f"{site.link_engine('deployer')} apply -auto-approve -no-color; echo done"
    running = site.supervise(*wrappers.shell(command), options=["--engine", "deploy*"]).holding()
    running.signal().wait()
    assert_clean(site, running)


def test_what_a_stopped_run_left_running_is_ended(make_site):
    site = make_site()
    provisioner = {"command": "setsid sleep 600 >/dev/null 2>&1 & echo begun; sleep 600"}
    site.resources = {"terraform_data": {"run": {"provisioner": {"local-exec": provisioner}}}}
    running = site.init().supervise(namespace=False)
    running.wait_for("(local-exec): begun").wait_for("holding its lock").signal().wait()
    assert running.survivors() == []


def test_a_stop_with_no_deadline_as_pid_1_says_how_to_set_one(site):
    running = site.supervise(options=[]).holding()
    running.signal().wait()
    assert "TFINIT_GRACE" in running.output()

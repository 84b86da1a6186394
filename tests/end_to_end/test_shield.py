"""The shield keeps the state and frees the lock, whatever the engine's parent does."""

import contextlib
import os
import signal
import subprocess

import pytest

from lab import wrappers
from lab.running import freeze, is_alive
from lab.sites import APPLY, FORCING, MID_APPLY, TFINIT, patched
from lab.waiting import until

pytestmark = pytest.mark.promise(3)

MANNERS = ["kill", "kill-group", "interrupt-close", "interrupt", "close", "die"]


def called(site, manner, options=("--grace=30s",)):
    site.put_on_path()
    command = wrappers.caller(manner, site.name)
    return site.supervise(*command, options=["--shield", *options]).holding()


def assert_saved(site):
    verdict = site.report()["runs"][0]
    assert (site.backend.lock(), verdict["lock"], verdict["interrupts"]) == (None, "free", 1)
    assert "time_static" in site.saved()
    return verdict


def finish(running):
    until(lambda: not running.engines())
    running.wait_for("caller: idle").signal().wait()


@pytest.mark.each_kernel
@pytest.mark.parametrize("manner", MANNERS)
def test_the_state_is_saved_however_the_parent_cancels(site, manner):
    running = called(site, manner)
    running.main.send_signal(signal.SIGUSR1)
    running.wait() if manner == "die" else finish(running)
    in_flight = [{"address": "time_sleep.slow", "action": "create"}]
    assert assert_saved(site)["untracked"]["in_flight"] == in_flight


def test_with_no_tfinit_above(each_site):
    site = each_site
    site.env |= {"TFINIT_VERBOSE": "1", "TFINIT_REPORT": str(site.report_file)}
    running = site.start(site.shield(), *APPLY).holding()
    running.signal_group(signal.SIGKILL)
    until(lambda: not running.survivors())
    assert_saved(site)
    assert running.interrupts() == 1


def test_without_the_shield_the_same_kill_loses_the_state(site):
    running = site.supervise(*wrappers.caller("kill", site.engine)).identified()
    running.main.send_signal(signal.SIGUSR1)
    finish(running)
    assert (site.saved(), site.verdict()["untracked"]) == (set(), None)
    assert "not called through the shield" in running.output()


def test_an_interrupt_by_pid_and_then_the_pods_sigterm_count_as_one(each_site):
    running = called(each_site, "interrupt")
    providers = running.freeze_providers()
    running.main.send_signal(signal.SIGUSR1)
    running.wait_for("Interrupt received").signal().wait_for("waiting for the engine", 2)
    for provider in providers:
        provider.resume()
    finish(running)
    assert_saved(each_site)
    assert running.interrupts() == 1


def test_a_sigterm_to_the_group_does_not_reach_the_providers(site):
    running = site.supervise(options=["--shield", "--grace=30s"], namespace=False).holding()
    providers = running.freeze_providers()
    running.signal_group(signal.SIGTERM)
    running.wait_for("Interrupt received")
    for provider in providers:
        assert provider.status() == "stopped"
        with open(f"/proc/{provider.pid}/status") as status:
            assert "ShdPnd:\t0000000000000000" in status.read()
        provider.resume()
    assert (running.wait(), running.interrupts()) == (1, 1)
    assert_saved(site)


@pytest.mark.parametrize("manner", ["kill", "interrupt"])
def test_a_cancelled_jobs_hung_provider_is_forced_when_the_tfinit_above_stops(site, manner):
    running = called(site, manner, FORCING)
    running.freeze_providers()
    running.main.send_signal(signal.SIGUSR1)
    running.wait_for("caller: cancelled").signal().wait()
    assert running.took < 10
    assert assert_saved(site)["times"]["forced"]


def test_a_hung_provider_is_forced_after_the_tfinit_above_was_killed(site):
    running = site.supervise(options=["--shield", *FORCING], namespace=False).holding()
    running.freeze_providers()
    running.signal(signal.SIGKILL).wait_for("killed the engine's providers")
    until(lambda: not running.survivors())
    assert (site.backend.lock(), site.saved() >= {"time_static"}) == (None, True)


def test_the_caller_sees_the_end_only_once_the_lock_is_released(each_site):
    site = each_site
    site.put_on_path()
    script = f"{site.name} apply -auto-approve -no-color || {site.name} plan -no-color"
    running = site.supervise("sh", "-c", script, options=["--shield"]).identified()
    running.engine.kill()
    assert running.wait() == 0, running.output()
    assert running.output().index("lock released") < running.output().rindex("Plan: 2 to add")


def test_a_run_waits_for_an_earlier_one_that_is_finishing(site):
    running = called(site, "kill-retry")
    providers = running.freeze_providers()
    running.main.send_signal(signal.SIGUSR1)
    running.wait_for("waiting for an earlier run")
    assert len(running.engines()) == 1
    for provider in providers:
        provider.resume()
    running.wait_for("plan ended with 0").wait_for("Plan: 1 to add")


def test_a_run_does_not_wait_for_one_that_is_at_work_or_on_another_state(site, make_site):
    site.env["TFINIT_VERBOSE"] = "1"
    link, other = site.shield(), make_site(seconds=0).init()
    first = site.start(link, *APPLY).holding()
    second = site.start(link, "plan")
    assert (second.wait(), "Error acquiring the state lock" in second.output()) == (1, True)
    first.freeze_providers()
    first.signal().wait_for("Interrupt received")
    assert other.start(other.shield(), "plan").wait() == 0
    waiting = site.start(link, "plan").wait_for("waiting for an earlier run")
    assert waiting.signal().wait() == -signal.SIGTERM


@pytest.mark.each_kernel
def test_the_engine_survives_its_keeper(site):
    site.put_on_path()
    running = site.supervise(options=["--shield", "--state-dir", site.state_dir]).identified()
    running.engine.parent().kill()
    assert running.wait() == 1
    assert (running.interrupts(), "execution halted" in running.output()) == (1, True)
    assert (site.backend.lock(), site.records(), "time_static" in site.saved()) == (None, [], True)
    assert (site.verdict()["state"], site.verdict()["untracked"]["complete"]) == (
        "uncertain",
        False,
    )


def test_the_tfinit_above_releases_the_lock_if_keeper_and_engine_die(site):
    running = site.supervise(options=["--shield", "--state-dir", site.state_dir]).identified()
    engine = running.engine
    freeze(keeper := engine.parent())
    engine.kill()
    keeper.kill()
    assert running.wait() == 137
    verdict = site.verdict()
    assert (site.backend.lock(), verdict["lock"]) == (None, "released")
    assert [one["address"] for one in verdict["untracked"]["created"]] == ["time_static.done"]


def test_a_fault_in_the_keeper_leaves_the_output_and_the_exit_code(make_site):
    site = make_site(seconds=1).init()
    link = site.shield()
    patch = f"""import sys; sys.argv[0] = {link!r}
from tfinit.init.supervisor import Supervisor
Supervisor._on_signal = lambda *_: 1 / 0"""
    running = site.start(*patched(patch), *APPLY).wait_for(MID_APPLY)
    assert running.signal(signal.SIGWINCH).wait() == 0
    assert "as tini does" in running.output()
    assert "Apply complete!" in running.output()


def test_an_engine_in_a_provisioner_has_a_shield_of_its_own(make_site):
    inner, outer = make_site().init(), make_site()
    outer.put_on_path()
    command = f"cd {inner.folder} && terraform {' '.join(APPLY)}"
    outer.resources = {
        "terraform_data": {"x": {"provisioner": {"local-exec": {"command": command}}}}
    }
    running = outer.init().supervise(options=["--shield", "--grace=30s"]).wait_for(MID_APPLY)
    engines = running.wait_for("holding its lock", 2).engines()
    running.signal().wait()
    assert not any(map(is_alive, engines))
    assert (inner.backend.lock(), outer.backend.lock()) == (None, None)
    assert "time_static" in inner.saved()
    assert [run["interrupts"] <= 1 for run in outer.report()["runs"]] == [True, True]


def test_without_the_option_the_command_stays_in_our_group(start):
    running = start(TFINIT, "sh", "-c", "cut -d' ' -f5 /proc/$$/stat")
    assert (running.wait(), int(running.output())) == (0, running.popen.pid)


@pytest.mark.parametrize("portable", [None, "1"])
def test_the_policy_of_the_tfinit_above_holds(site, portable):
    options, env = ["--shield", "--unlock=never"], {"TFINIT_PORTABLE": portable}
    running = site.supervise(options=options, env=env | {"TFINIT_VERBOSE": "1"}).identified()
    running.engine.kill()
    running.wait()
    assert site.backend.lock() is not None


def test_forward_first_to_a_group_leaves_the_engine_its_drain(make_site):
    site = make_site(seconds=4).init()
    site.put_on_path()
    line = f"trap : TERM; {site.name} {' '.join(APPLY)}"
    options = ["--shield", "-g", "--forward-first", "--grace=60s"]
    running = site.supervise("sh", "-c", line, options=options).holding()
    running.signal().wait()
    assert running.interrupts() == 0


@pytest.mark.parametrize("options", [[], ["--state-dir=state"]])
def test_the_state_directory_is_that_of_the_tfinit_above(site, options):
    line = f"cd work && {site.shield()} {' '.join(APPLY)}"
    env = {"TFINIT_STATE_DIR": "overridden" if options else "state"}
    site.supervise("sh", "-c", line, options=options, env=env, cwd=site.root).identified()
    assert list(site.root.glob("**/runs/*.json")) == site.records() != []


@pytest.mark.parametrize(
    ("trap", "env"), [("", {}), ("trap : TERM;", {}), ("", {"TFINIT_PORTABLE": "1"})]
)
def test_a_run_that_waits_its_turn_is_stopped_with_the_rest(site, trap, env):
    site.put_on_path()
    how = {"options": ["--shield", "--grace=120s"], "namespace": False}
    first = site.supervise(**how).holding()
    providers = first.freeze_providers()
    first.signal().wait_for("Interrupt received")
    line = f"{trap} TFINIT_PORTABLE= {site.name} {' '.join(APPLY)}; echo next"
    second = site.supervise("sh", "-c", line, env=env, **how)
    second.wait_for("waiting for an earlier run").signal().wait(30)
    for provider in providers:
        provider.resume()
    first.wait()
    until(lambda: not second.survivors(), timeout=30)
    assert "Creating..." not in second.output()


def test_a_run_does_not_wait_for_a_pager_once_the_lock_is_free(make_site):
    site = make_site()
    site.resources = {"terraform_data": {"x": {"input": "x" * 200_000}}}
    link = site.init().shield()
    first = site.start(link, "plan", stdout=subprocess.PIPE)
    until(first.engines)
    until(lambda: not first.engines())
    assert site.start(link, "plan").wait(30) == 0


def stop_with_a_full_pipe(site, **how):
    """Below a shell, which dies of its signal and so waits for nobody."""
    site.put_on_path()
    script = f"{site.name} {' '.join(APPLY)}; echo next"
    running = site.supervise("sh", "-c", script, stdout=subprocess.PIPE, **how)
    assert any(MID_APPLY.encode() in line for line in running.popen.stdout)
    running.wait_for("holding its lock")
    pipe = os.open(f"/proc/self/fd/{running.popen.stdout.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError), open(pipe, "wb", buffering=0):
        while True:
            os.write(pipe, b"\n")
    return running.signal()


def test_a_stop_waits_for_the_last_output_to_reach_a_slow_reader(site):
    running = stop_with_a_full_pipe(site, options=["--shield", "--grace=60s"])
    running.wait_for("its output to be read")
    assert b"Interrupt received" in running.popen.stdout.read()
    running.wait(30)
    assert_saved(site)


@pytest.mark.only_from("pairs")
def test_a_keeper_whose_reader_is_stuck_leaves_with_the_tfinit_above(site):
    site.env["TFINIT_GRACE"] = "300s"  # the keeper's own
    running = stop_with_a_full_pipe(site, options=["--shield", *FORCING], namespace=False)
    running.wait()
    until(lambda: not running.survivors(), timeout=3)
    assert_saved(site)


@pytest.mark.only_from("pairs")
def test_a_stuck_reader_does_not_hold_up_a_stop_that_has_no_deadline(site):
    running = stop_with_a_full_pipe(site, options=["--shield"], namespace=False)
    running.wait(30)
    until(lambda: not running.survivors(), timeout=3)
    assert_saved(site)


def test_a_stop_waits_for_the_output_of_an_engine_that_had_already_ended(make_site):
    site = make_site()
    site.resources = {"terraform_data": {"wordy": {"input": "x" * 200_000}}}
    site.init().put_on_path()
    script = f"{site.name} {' '.join(APPLY)}; echo next"
    running = site.supervise("sh", "-c", script, options=["--shield"], stdout=subprocess.PIPE)
    until(lambda: "terraform_data" in site.saved() and not running.engines())
    running.signal().wait_for("its output to be read")
    assert b"Apply complete" in running.popen.stdout.read()


@pytest.mark.parametrize("beside", ["", f"terraform {' '.join(APPLY)};"], ids=["alone", "beside"])
def test_a_stop_does_not_wait_for_a_wrapper_that_has_started_no_engine(site, beside):
    wrapper = f'[ "$1" = plan ] && echo downloading && exec sleep 300\nexec {site.engine} "$@"'
    site.put_on_path(wrappers.script(site, wrapper))
    script = f"terraform plan & {beside} wait"
    running = site.supervise("sh", "-c", script, options=["--shield", "--grace=300s"])
    running.wait_for("downloading")
    if beside:
        running.holding()
    assert running.signal().wait(30) == 143


def test_a_standalone_prestop_keeps_to_its_budget(site):
    running = site.start(site.shield(), *APPLY, env={"TFINIT_VERBOSE": "1"}).identified()
    running.freeze_providers()
    hook = site.start(TFINIT, "prestop", "--pid", str(running.popen.pid), *FORCING)
    assert (hook.wait(30), site.backend.lock()) == (0, None)

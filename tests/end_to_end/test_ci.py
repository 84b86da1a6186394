"""Each CI platform's way of stopping a step, replayed."""

import json
import signal
import subprocess

import pytest

from lab import wrappers
from lab.running import attempt, freeze, is_alive
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.waiting import until


def step(site, *command, options=("--grace=10s",), **how):
    return site.supervise(*command, options=options, namespace=False, **how).holding()


def finish_slowly(running, providers):
    """The stop lasts long enough for a second interrupt to show, if one was sent."""
    running.wait_for("waiting for the engine")
    for provider in providers:
        attempt(provider.resume)
    until(lambda: not running.survivors(), running.output)


def assert_one_interrupt(site, running):
    assert running.interrupts() == 1
    assert site.backend.lock() is None
    assert "time_static" in site.saved()


@pytest.fixture(params=["", "1"], ids=["linux", "portable"])
def either_path(request, site):
    site.env["TFINIT_PORTABLE"] = request.param
    return site


@pytest.mark.promise(3)
def test_github_sends_int_and_then_term_to_the_step(either_path):
    running = step(either_path, *wrappers.shell())
    providers = running.freeze_providers()
    running.signal(signal.SIGINT).wait_for("Interrupt received").signal(signal.SIGTERM)
    finish_slowly(running, providers)
    assert_one_interrupt(either_path, running)


@pytest.mark.promise(3)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_whole_group(either_path, number):
    running = step(either_path)
    providers = running.freeze_providers()
    running.signal_group(number)
    finish_slowly(running, providers)
    assert_one_interrupt(either_path, running)
    assert either_path.stopped_well()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_a_group_whose_leader_is_outside_the_pid_namespace(site, number):
    # The engine's notice has to show while tfinit is frozen, so tfinit must not be copying it.
    running = site.supervise(env={"TFINIT_SHIELD": "false"}).holding()
    providers = running.freeze_providers()
    freeze(running.main)
    running.signal_group(number)
    running.wait_for("Interrupt received").main.resume()
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


@pytest.mark.parametrize("command", [(), wrappers.shell(f"trap : INT; {wrappers.SCRIPT}; true")])
def test_a_signal_to_the_group_counts_even_if_the_canary_gets_no_cpu(site, command):
    running = step(site, *command, options=["--grace=60s"])
    providers = running.freeze_providers()
    canary = running.canaries()[0]
    freeze(canary)
    running.signal_group(signal.SIGINT)
    running.wait_for("waiting for the engine")
    canary.resume()
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)
    assert site.stopped_well()


def test_a_signal_that_waits_for_the_canary_does_not_count_for_a_later_engine(make_site):
    first, second = make_site().init(), make_site().init()
    later = f"cd {second.folder}; {wrappers.SCRIPT}"
    script = f"trap : INT; env --default-signal {wrappers.SCRIPT} & read line; {later}; wait"
    running = step(first, "sh", "-c", script, options=["--grace=60s"], stdin=subprocess.PIPE)
    providers = running.freeze_providers()
    freeze(running.canaries()[0])
    freeze(running.main)
    running.signal_group(signal.SIGINT)
    running.wait_for(MID_APPLY, 2).holding().main.resume()
    running.wait_for("Interrupt received", 2, timeout=30)
    for provider in providers:
        provider.resume()
    running.wait()
    assert running.interrupts() == 2
    assert [first.stopped_well(run) for run in first.report()["runs"]] == [True, True]


def test_a_canary_that_gets_no_cpu_does_not_keep_the_interrupt_from_the_engine(site):
    running = step(site, options=["--grace=60s"])
    freeze(running.canaries()[0])
    running.signal().wait(30)
    assert_one_interrupt(site, running)


def test_a_signal_to_the_group_that_misses_the_engine(site):
    running = step(site, *wrappers.shell(f"trap : TERM; setsid {wrappers.SCRIPT} & wait; wait"))
    providers = running.freeze_providers()
    running.signal_group(signal.SIGTERM)
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


@pytest.mark.parametrize(("options", "saves"), [([], False), (["-g"], True)])
def test_only_a_group_of_its_own_keeps_a_group_signal_from_a_controller(site, options, saves):
    running = step(site, *wrappers.controller(site, "kill"), options=options)
    running.signal_group(signal.SIGTERM)
    running.wait()
    assert (site.backend.lock(), site.stopped_well()) == (None, saves)


@pytest.mark.promise(3)
@pytest.mark.parametrize("order", ["lowest first", "highest first", "all but pid 1"])
@pytest.mark.parametrize("own_group", [False, True])
def test_a_signal_to_every_process_in_turn(site, order, own_group):
    command = wrappers.controller(site, "drain") if own_group else ()
    running = site.supervise(*command).holding()
    providers = running.freeze_providers()
    everyone = sorted([running.main, *running.main.children(recursive=True)], key=lambda p: p.pid)
    running.main.suspend()  # so that the test's own pauses do not count as the platform's gap
    for process in everyone if order == "lowest first" else everyone[::-1]:
        if process != running.main or order != "all but pid 1":
            attempt(process.terminate)  # a probe may have ended
    running.main.resume()
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


def test_a_sweep_that_takes_seconds_to_reach_tfinit(site):
    running = step(site)
    providers = running.freeze_providers()
    for process in sorted(running.main.children(recursive=True), key=lambda process: -process.pid):
        attempt(process.terminate)
    running.wait_for("waiting for the engine").signal().wait_for("killed the engine's providers")
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


def test_gnu_timeout(proxied, proxy):
    running = proxied.start("timeout", "600", TFINIT, "-v", proxied.engine, *APPLY).holding()
    # It follows TERM with CONT, so here the backend makes the stop slow.
    proxy.fault = lambda request: (
        request.method == "PUT" and not running.wait_for("waiting for the engine")
    )
    assert running.signal(signal.SIGALRM).wait() == 124  # its time is up
    assert_one_interrupt(proxied, running)


def test_the_death_of_the_parent(either_path):
    site = either_path
    running = site.start("sh", "-c", f"tfinit -v -p TERM {wrappers.SCRIPT}; true").holding()
    providers = running.freeze_providers()
    running.signal(signal.SIGKILL)
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


@pytest.mark.parametrize(
    "env",
    [
        {"ARGO_TERMINATION_GRACE_PERIOD_SECONDS": "7"},
        {"BUILDKITE_CANCEL_SIGNAL_TIMEOUT": "7s"},
        {"BUILDKITE_SIGNAL_GRACE_PERIOD_SECONDS": "7"},
    ],
)
def test_the_budget_comes_from_the_platform(site, env):
    running = step(site, options=["--reserve=3.5s"], env=env)
    running.freeze_providers()  # so that only a deadline can end the stop
    running.signal().wait(timeout=20)
    assert 7 / 2 <= running.took < 7
    assert (site.report()["reason"], site.backend.lock()) == ("forced", None)


@pytest.mark.promise(3)
def test_an_engine_stops_gracefully_if_tfinit_alone_is_killed(either_path):
    running = step(either_path, *wrappers.shell())
    running.signal(signal.SIGKILL)
    until(lambda: not running.survivors(), running.output)
    assert_one_interrupt(either_path, running)


def test_an_engine_that_is_stopping_gets_no_more_if_tfinit_is_killed(either_path):
    site = either_path
    running = step(site, options=["--state-dir", site.state_dir])
    providers = running.freeze_providers()
    running.signal().wait_for("Interrupt received").signal(signal.SIGKILL)
    until(lambda: '"outlived": true' in site.records()[0].read_text())
    for provider in providers:
        provider.resume()
    until(lambda: not running.survivors(), running.output)
    assert_one_interrupt(site, running)


def test_the_canary_does_not_go_by_tfinits_name_and_leaves_with_the_last_engine(site):
    running = step(site, *wrappers.shell(f"{wrappers.SCRIPT}; echo ended; sleep 600"))
    (canary,) = [child for child in running.main.children() if child.name() == "canary"]
    assert "tfinit" not in " ".join(canary.cmdline())
    running.engine.send_signal(signal.SIGINT)
    running.wait_for("ended")
    until(lambda: not is_alive(canary))


NESTED = {"direct": ["tfinit", "-v"], "behind a shell": ["sh", "-c", 'tfinit -v "$@"; true', "-"]}


@pytest.mark.promise(3)
@pytest.mark.parametrize("inner", NESTED)
@pytest.mark.parametrize("target", ["outer", "group"])
def test_nested_tfinits_give_one_interrupt_and_one_hook(either_path, inner, target):
    site = either_path
    env = {"TFINIT_HOOK": "echo the hook ran"}
    running = step(site, *NESTED[inner], site.engine, *APPLY, env=env)
    providers = running.wait_for("holding its lock", 2).freeze_providers()
    running.signal() if target == "outer" else running.signal_group(signal.SIGTERM)
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)
    assert running.output().count("the hook ran") == 1


def test_nested_tfinits_give_one_interrupt_when_the_inner_is_killed_mid_stop(site):
    running = step(site, "tfinit", "-v", site.engine, *APPLY).wait_for("holding its lock", 2)
    providers = running.freeze_providers()
    inner = running.engine.parent()
    inner.terminate()
    running.wait_for("Interrupt received")
    inner.kill()
    running.wait_for("left an engine")
    finish_slowly(running, providers)
    assert_one_interrupt(site, running)


def test_the_portable_path_releases_a_killed_engines_lock(each_site):
    running = step(each_site, env={"TFINIT_PORTABLE": "1"})
    running.engine.kill()
    assert running.wait() == 137
    assert (each_site.verdict()["lock"], each_site.backend.lock()) == ("released", None)


def test_without_an_exit_status_the_providers_left_behind_show_the_crash(site):
    options = ["--state-dir", site.state_dir]
    running = step(site, *wrappers.shell(), options=options, env={"TFINIT_PORTABLE": "1"})
    (provider,) = running.freeze_providers()
    until(lambda: provider.pid in dict(json.loads(site.records()[0].read_text())["providers"]))
    running.engine.kill()
    running.wait()
    assert (site.verdict()["exit_code"], site.verdict()["lock"]) == (None, "released")
    assert running.survivors() == []

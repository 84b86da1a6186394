"""Engines are found whatever they are called, and get one interrupt however they are signalled."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from lab import wrappers
from lab.running import attempt, freeze, is_alive
from lab.scripts import GATED
from lab.sites import APPLY, MID_APPLY
from lab.waiting import until


def assert_one_interrupt(site, running):
    assert (running.interrupts(), site.backend.lock()) == (1, None)
    assert "time_static" in site.saved()


@pytest.mark.parametrize("behind_a_shell", [False, True])
def test_behind_a_setup_actions_wrapper(each_site, behind_a_shell):
    site = each_site
    site.env["ENGINE"] = wrappers.setup_action(site)
    command = wrappers.shell() if behind_a_shell else [site.env["ENGINE"], *APPLY]
    running = site.supervise(*command, namespace=False).holding()
    assert running.signal(signal.SIGINT).wait() != 0
    assert_one_interrupt(site, running)
    assert site.verdict()["executable"].endswith("-bin")


def test_a_killed_engine_behind_a_setup_actions_wrapper(each_site):
    running = each_site.supervise(wrappers.setup_action(each_site), *APPLY).identified()
    running.engine.kill()
    running.wait()
    assert (each_site.verdict()["lock"], each_site.backend.lock()) == ("released", None)


@pytest.mark.parametrize("fate", ["opentofu_1.11.5", "a link to it", "renamed", "deleted"])
def test_whatever_has_become_of_its_file(site, fate):
    file = Path(site.link_engine({"a link to it": "blob"}.get(fate, "opentofu_1.11.5")))
    site.env["ENGINE"] = str(file.with_name("terraform") if fate == "a link to it" else file)
    if fate == "a link to it":
        os.symlink(file, site.env["ENGINE"])
    running = site.supervise(
        *wrappers.shell(f"echo ready; read go; {wrappers.SCRIPT}; :"), stdin=-1
    )
    freeze(running.wait_for("ready").main)
    running.popen.stdin.close()
    running.wait_for(MID_APPLY)
    if fate in ("renamed", "deleted"):
        file.rename(file.with_name("old")) if fate == "renamed" else file.unlink()
    running.main.resume()
    running.holding().signal().wait()
    assert_one_interrupt(site, running)
    assert site.verdict()["lock"] == "free"


def test_a_stop_that_meets_providers_of_no_known_engine_says_so(site):
    running = site.supervise(site.link_engine("deployer"), *APPLY).wait_for(MID_APPLY)
    running.signal().wait()
    assert "deployer" in running.output() and "name it with --engine" in running.output()


def test_a_plan_that_fails_at_once_is_always_in_the_report(make_site):
    site = make_site(backend="local")
    (site.folder / "main.tf").write_text("not a configuration")
    for _ in range(10):
        assert site.supervise(site.engine, "plan").wait() == 1
        assert [run["operation"] for run in site.report()["runs"]] == ["plan"]


def test_fmt_on_a_bad_file_is_no_crash(site):
    script = '(until [ -e found ]; do sleep 0.01; done; echo "{") | "$ENGINE" fmt -'
    running = site.supervise(*wrappers.shell(script)).wait_for("found an engine")
    (site.folder / "found").touch()
    assert (running.wait(), site.report()["reason"]) == (2, "exited")


def test_a_killed_test_is_not_said_to_be_saved(make_site):
    site = make_site()
    site.resources = GATED
    (site.folder / "main.tftest.hcl").write_text('run "slow" {}')
    running = site.init().supervise(site.engine, "test").wait_for("found an engine")
    until((site.folder / "at-gate").exists)
    running.engines()[0].kill()
    running.wait()
    assert site.report()["runs"][0]["state"] == "uncertain"
    assert "resources may be untracked" in running.output()


def slowly_stopping(proxied, proxy, *command, **how):
    """Its upload waits until the test says so, which leaves time for a second interrupt."""
    running = proxied.supervise(*command, namespace=False, options=["--grace=1m"], **how)
    running.holding()
    proxy.fault = lambda request: (
        request.method == "PUT" and not running.wait_for("waiting for the engine", 2)
    )
    return running


def test_a_term_to_tfinit_and_its_children_still_reaches_a_grandchild(site):
    running = site.supervise(*wrappers.shell(), namespace=False, options=[]).holding()
    for process in [*running.main.children(), running.main]:
        attempt(process.terminate)
    running.wait()
    assert_one_interrupt(site, running)


@pytest.mark.parametrize("command", [(), wrappers.shell()], ids=["engine", "script"])
def test_a_term_to_every_process_by_rising_pid_with_pauses(proxied, proxy, command):
    running = slowly_stopping(proxied, proxy, *command)
    everyone = [running.main, *running.main.children(recursive=True)]
    began = time.monotonic()
    for step, process in enumerate(sorted(everyone, key=lambda process: process.pid)):
        time.sleep(max(0, began + step * 0.04 - time.monotonic()))
        attempt(process.terminate)
    running.wait()
    assert_one_interrupt(proxied, running)


def test_a_canary_that_was_killed_is_replaced(proxied, proxy):
    running = slowly_stopping(proxied, proxy)
    (old,) = running.canaries()
    old.kill()
    until(lambda: not is_alive(old) and running.canaries())
    running.signal_group(signal.SIGTERM)
    running.wait()
    assert_one_interrupt(proxied, running)


def test_a_group_signal_that_comes_before_the_engine_is_found(site):
    script = f"trap : TERM; echo ready; read go; {wrappers.SCRIPT}; :"
    how = {"namespace": False, "stdin": -1, "options": ["--grace=1m"]}
    running = site.supervise(*wrappers.shell(script), **how)
    freeze(running.wait_for("ready").main)
    running.popen.stdin.close()
    engine = running.wait_for(MID_APPLY).engine
    freeze(engine)  # so that it is still there when tfinit first looks
    running.signal_group(signal.SIGTERM)
    running.main.resume()
    running.wait_for("found an engine")
    engine.resume()
    running.wait()
    assert_one_interrupt(site, running)
    assert "interrupted the engine" not in running.output()


def test_an_engine_that_has_ended_is_not_left_behind_if_its_scripts_end_is_heard_first(site):
    late = """
from tfinit.engines.tracker import Tracker, tasks
wait = Tracker._wait_for_end
async def wait_late(self, engine, pidfd):
    await tasks.until(lambda: engine.run.ended, 5)
    await wait(self, engine, pidfd)
Tracker._wait_for_end = wait_late"""
    running = site.supervise(*wrappers.shell('"$ENGINE" plan; true'), patch=late)
    assert (running.wait(), site.report()["reason"]) == (0, "exited")


SLOW_LOGGER = """
import sys
sys.addaudithook(lambda name, args: name == "import" and args[0] == "structlog" and time.sleep(3))
"""


def test_the_first_line_of_a_verbose_log_does_not_hide_a_short_run(site):
    shim = site.root / "terraform"
    shim.write_text(f'#!/bin/sh\nsleep 0.1\nexec {site.engine} "$@"\n')
    shim.chmod(0o755)
    assert site.supervise(shim, "plan", patch=SLOW_LOGGER).wait() == 0
    assert site.verdict()["executable"] == site.engine


def test_the_uname_that_an_engine_runs_before_it_locks_is_no_sighting(make_site):
    # On a busy machine the engine keeps both ends of that child's pipe for a while, as it does
    # for a provisioner. Only a provisioner of that name shows this every time.
    site = make_site()
    shutil.copy("/bin/sh", uname := site.root / "uname")
    slow = {"interpreter": [str(uname), "-c"], "command": "sleep 1; :"}
    site.resources = {"terraform_data": {"one": {"provisioner": {"local-exec": slow}}}}
    running = site.init().supervise()
    assert (running.wait(), "holding its lock" in running.output()) == (0, False)

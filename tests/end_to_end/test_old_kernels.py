"""Before Linux 6.15 the exit status of an engine behind a wrapper is seldom to be had.

Here it never is: the wrapper has the kernel discard it.
"""

import signal
import subprocess
import sys

import pytest

from lab.kernels import KERNELS
from lab.pod import with_termination_log
from lab.recovering import record_of
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.waiting import until

pytestmark = [pytest.mark.promise(4), pytest.mark.parametrize("kernel", KERNELS[1:])]

WRAPPER = """
import os, signal, subprocess, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
subprocess.run(sys.argv[1:], process_group=0)
"""


def wrapped(site, *arguments):
    return [sys.executable, "-ISc", WRAPPER, site.engine, *(arguments or APPLY)]


def is_known(site, provider):
    with open(f"/proc/{provider.pid}/stat") as stat:
        born = int(stat.read().rpartition(") ")[2].split()[19])
    return born in dict(record_of(site)["providers"]).values()


def assert_released(site, running):
    running.wait()
    verdict = site.verdict()
    assert (verdict["exit_code"], verdict["lock"], site.backend.lock()) == (None, "released", None)
    assert (site.report()["reason"], verdict["state"]) == ("crashed", "uncertain")
    assert "lock released" in running.output()


@pytest.mark.parametrize("early", ["", "1"], ids=["with its ID", "without"])
@pytest.mark.parametrize("with_providers", [False, True])
def test_a_killed_engine(site, early, with_providers):
    options, env = ["--state-dir", site.state_dir], {"TFINIT_NO_EARLY_PROBE": early}
    running = site.supervise(*wrapped(site), options=options, env=env)
    (running.holding() if early else running.identified()).wait_for(MID_APPLY)
    engine, providers = running.engine, running.providers()
    until(lambda: is_known(site, providers[0]))
    running.main.suspend()  # all of it is over before tfinit looks
    for process in [engine, *providers * with_providers]:
        process.kill()
    running.main.resume()
    assert_released(site, running)


@pytest.mark.parametrize("kind", ["s3", "http-strict"])
def test_an_engine_killed_at_its_prompt_with_no_provider_to_show_it(make_site, kind):
    site = make_site(backend=kind).init()
    options = ["--state-dir", site.state_dir]
    running = site.supervise(*wrapped(site, "apply"), options=options, stdin=subprocess.PIPE)
    running.wait_for("Enter a value").wait_for("read the lock's ID")
    # An ID that was read during the plan counts only once tfinit has seen the prompt too.
    until(lambda: record_of(site)["run"]["id_proof"] != "provider")
    running.engine.kill()
    assert_released(site, running)


def test_an_unclear_end_with_no_id_is_reported_and_its_record_kept(site):
    options = ["--state-dir", site.state_dir]
    env = {"TFINIT_NO_EARLY_PROBE": "1"}
    running = site.supervise(*wrapped(site, "apply"), options=options, env=env, stdin=-1)
    running.wait_for("Enter a value").wait_for("holding its lock")
    running.engine.kill()
    running.wait()
    assert f"force-unlock {site.backend.lock()}" in running.output()
    assert (site.verdict()["lock"], len(site.records())) == ("unknown", 1)


@pytest.mark.parametrize("kind", ["s3", "http-strict", "local"])
def test_a_success_is_no_alarm(make_site, kind):
    site = make_site(backend=kind, seconds=1).init()
    message = site.root / "termination-log"
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    argv = [*with_termination_log(message), TFINIT, *options, *wrapped(site)]
    running = site.start(*argv, namespace=True)
    assert (running.wait(), "tfinit" in running.output(), message.read_text()) == (0, False, "")
    # A local lock ends with its process, so its absence shows nothing.
    assert site.verdict()["state"] == ("unknown" if kind == "local" else "saved")
    assert site.records() == []


def test_a_clean_stop_blocks_no_retry(each_site):
    running = each_site.supervise(*wrapped(each_site)).holding()
    running.signal(signal.SIGTERM).wait()
    assert (each_site.verdict()["lock"], each_site.stopped_well()) == ("free", True)
    assert "retry" not in running.output().replace(str(each_site.root), "")


def test_one_successful_step_after_another_is_no_alarm(make_site):
    site = make_site(seconds=0).init()
    script = 'for step in plan plan plan; do "$@" $step; done'
    running = site.start(TFINIT, "sh", "-ec", script, "-", *wrapped(site, "-chdir=."))
    assert (running.wait(), "tfinit" in running.output()) == (0, False)


def test_a_provisioner_that_outlives_its_engine_is_ended_before_the_release(make_site):
    site = make_site()
    provisioner = {"local-exec": {"command": "exec sleep 600"}}
    site.resources = {"terraform_data": {"one": {"provisioner": provisioner}}}
    command = ["sh", "-c", '"$@"; read line', "-", *wrapped(site)]
    running = site.init().supervise(*command, stdin=-1).wait_for("read the lock's ID")
    running.engine.kill()
    running.wait_for("lock released")
    assert running.below("sleep") == []


def test_no_probe_takes_the_lock_between_a_scripts_steps(make_site):
    site = make_site(backend="http-strict", seconds=0).init()
    script = '"$@" plan; sleep 2; "$@" plan; echo both ran; read line'
    command = ["sh", "-c", script, "-", *wrapped(site, "-chdir=.")]
    running = site.supervise(*command, options=["--no-early-probe"], stdin=-1).wait_for("both ran")
    ours = [
        request for request in site.backend.server.requests if site.backend.name in request.path
    ]
    assert not any(b"tfinit-probe" in request.body for request in ours)
    running.popen.stdin.close()
    running.wait()
    assert "error" not in running.output()


def test_a_success_whose_lock_cannot_be_read_afterwards_is_a_note_and_a_record(proxied, proxy):
    def go_down_after_the_unlock(request):
        if request.method == "DELETE":
            proxy.fault = lambda request: 403

    proxy.fault = go_down_after_the_unlock
    running = proxied.start(TFINIT, "--state-dir", proxied.state_dir, *wrapped(proxied, "plan"))
    assert (running.wait(), len(proxied.records())) == (0, 1)
    assert ("lock unknown" in running.output(), "error" in running.output()) == (True, False)

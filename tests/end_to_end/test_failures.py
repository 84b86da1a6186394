"""Crashes under a long-lived parent, backends that fail, and states that are not uploaded."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lab import wrappers
from lab.recovering import edit_record, kill_container, record_of
from lab.running import is_alive
from lab.servers import SECRET
from lab.sites import APPLY, FORCING, HUNG_DIRECTORY, MID_APPLY, TFINIT
from lab.waiting import until

pytestmark = [pytest.mark.promise(4), pytest.mark.each_kernel]


def test_a_crash_under_a_long_lived_parent_is_settled_while_the_rest_runs_on(make_site, engine):
    one, other = make_site(engine).init(), make_site(engine).init()
    env = {"LAB_DIRS": f"{one.folder}:{other.folder}"}
    running = one.supervise(*wrappers.controller(one, "drain"), env=env)
    running.wait_for(MID_APPLY, 2).wait_for("holding its lock", 2)
    victim, sibling = running.engines()
    victim.kill()
    until(lambda: one.backend.lock() is None, running.output, timeout=5)
    running.wait_for("lock released")
    assert is_alive(sibling) and other.backend.lock()
    assert "parent: got TERM" not in running.output()
    assert running.signal().wait() == 143
    assert [run["lock"] for run in one.report()["runs"]] == ["released", "free"]


def test_an_engine_that_panics_has_its_lock_released(each_site):
    running = each_site.supervise().holding()
    running.engine.send_signal(signal.SIGQUIT)  # Go dumps its goroutines and exits 2
    assert running.wait() == 2
    assert (each_site.report()["reason"], each_site.verdict()["lock"]) == ("crashed", "released")


def test_a_successful_run_prints_nothing_and_causes_no_extra_request(proxied, proxy):
    def requests_of(*wrapper):
        proxy.requests.clear()
        running = proxied.start(*wrapper, proxied.engine, "plan", "-no-color")
        assert running.wait() == 0
        return [request.method for request in proxy.requests], running.output()

    assert (
        requests_of(TFINIT, "--no-early-probe", "--state-dir", proxied.state_dir) == requests_of()
    )
    assert list(proxied.state_dir.glob("runs/*")) == []


def refuse(method, times=10**6):
    left = [times]

    def fault(request):
        if request.method == method and left[0]:
            left[0] -= 1
            return 403

    return fault


def test_a_failed_unlock_after_a_quick_stop_is_reported(proxied, proxy):
    running = proxied.supervise(options=["--no-early-probe"]).holding()
    # Only the engine's own unlock works on the lock before the engine has ended.
    engine = running.engine
    proxy.fault = lambda request: ".tflock" in request.target and is_alive(engine) and 403
    running.signal().wait()
    assert (proxied.verdict()["lock"], proxied.stopped_well()) == ("unknown", True)
    assert f"force-unlock {proxied.backend.lock()}" in running.output()


@pytest.mark.parametrize("policy", ["own", "safe"])  # nothing is lost, so safe releases too
def test_a_failed_unlock_is_made_good_if_the_id_was_read_in_time(proxied, proxy, policy):
    waits = {"local-exec": {"command": "sleep 300"}}
    proxied.resources["time_sleep"]["slow"] |= {"create_duration": "0s", "provisioner": waits}
    proxied.write()
    running = proxied.supervise(options=["--unlock", policy]).identified().wait_for("Executing:")
    proxy.fault = refuse("DELETE", times=1)
    running.signal().wait()
    assert "Error releasing the state lock" in running.output()
    assert (proxied.verdict()["lock"], proxied.backend.lock()) == ("released", None)


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_a_backend_that_fails_for_a_moment_is_retried(proxied, proxy, method):
    running = proxied.supervise().holding()
    proxy.fault = refuse(method, times=3)
    running.engine.kill()
    running.wait()
    assert (proxied.verdict()["lock"], proxied.backend.lock()) == ("released", None)


@pytest.mark.only_from("pairs")
def test_a_lock_is_read_though_that_takes_longer_than_a_first_try_may(proxied, proxy):
    running = proxied.supervise(options=["--grace=30s"]).identified()
    engine = running.engine
    proxy.fault = lambda it: ".tflock" in it.target and not is_alive(engine) and time.sleep(11)
    running.signal().wait(60)
    assert (proxied.verdict()["lock"], proxied.backend.lock()) == ("free", None)


@pytest.mark.parametrize("answer", [403, 204])
def test_released_is_only_said_after_a_check(proxied, proxy, answer):
    running = proxied.supervise(options=["--grace=4s"]).holding()
    proxy.fault = lambda request: request.method == "DELETE" and answer
    running.engine.kill()
    until(lambda: "DELETE" in [request.method for request in proxy.requests])
    running.signal().wait()
    assert proxied.verdict()["lock"] in ("kept", "unknown")
    assert proxied.verdict()["lock_id"] == proxied.backend.lock()


def test_a_backend_that_hangs_cannot_hold_tfinit_past_the_budget(proxied, proxy):
    running = proxied.supervise(options=["--grace=10s", "--hook", "echo hook ran"]).holding()
    proxy.fault = lambda request: proxy.hang()
    assert running.signal().wait() != 0
    assert running.took < 10
    assert (proxied.verdict()["lock"], proxied.verdict()["state"]) == ("unknown", "uncertain")
    assert "hook ran" in running.output()


def test_an_upload_that_hangs_ends_with_the_lock_released(proxied, proxy):
    running = proxied.supervise(options=FORCING).identified()
    proxy.fault = lambda request: request.method == "PUT" and proxy.hang()
    running.signal().wait()
    assert running.took < 10
    assert (proxied.verdict()["lock"], proxied.verdict()["state"]) == ("released", "uncertain")


def test_a_probe_that_takes_the_lock_is_not_started_without_time_to_finish(make_site):
    site = make_site(backend="http-strict").init()
    running = site.supervise(options=["--grace=0.5s", "--no-early-probe"]).holding()
    running.signal().wait()
    probes = [
        request for request in site.backend.server.requests if site.backend.name in request.path
    ]
    assert not [request for request in probes if b"tfinit-probe" in request.body]
    assert site.verdict()["lock"] == "unknown"


def test_a_state_that_was_not_uploaded_is_rescued_and_never_pushed(proxied, proxy):
    site = proxied
    running = site.supervise(options=["--state-dir", site.state_dir]).holding()
    proxy.fault = refuse("PUT")
    running.signal().wait_for("state errored")
    proxy.fault = lambda request: None
    running.wait()
    verdict = site.verdict()
    (copy,) = site.state_dir.glob("rescued/*")
    assert (verdict["state"], verdict["unsaved_state"]) == ("errored", str(copy))
    assert copy.stat().st_mode & 0o777 == 0o600
    assert site.saved() == set()
    (site.folder / "errored.tfstate").unlink()
    subprocess.run(["sh", "-c", verdict["restore_command"]], env=site.env, check=True)
    assert "time_static" in site.saved()


def test_a_state_is_rescued_before_a_parent_that_cleans_up_hears_of_the_stop(proxied, proxy):
    parent = """import os, shutil, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: (shutil.rmtree(os.getcwd()), os._exit(143)))
subprocess.Popen(sys.argv[1:])
signal.pause()"""
    command = sys.executable, "-c", parent, proxied.engine, *APPLY
    running = proxied.supervise(*command, options=["--state-dir", proxied.state_dir]).holding()
    proxy.fault = lambda request: request.method == "PUT" and 403
    running.signal().wait()
    assert not proxied.folder.exists()
    assert list(proxied.state_dir.glob("rescued/*.tfstate"))


# For ``patched``. In the first, any other file call is answered before it could time out.
SEARCH_FAULTS = {
    "hangs": f"""{HUNG_DIRECTORY}
from tfinit.system import threads
start = threads._start
threads._start = lambda call: (start(call), time.sleep(0.005))""",
    "fails": """stat = os.stat
def stale(path, *more, **how):
    if str(path).endswith("errored.tfstate"):
        raise OSError(116, "Stale file handle")
    return stat(path, *more, **how)
os.stat = stale""",
    "is removed": "",
}


@pytest.mark.parametrize("fault", SEARCH_FAULTS)
def test_a_state_is_not_called_saved_if_its_directory_cannot_be_searched(proxied, proxy, fault):
    options = ["--grace=10s", "--on-run=echo news of a run"]
    running = proxied.supervise(options=options, patch=SEARCH_FAULTS[fault]).holding()
    proxy.fault = lambda request: request.method == "PUT" and 403
    if fault == "is removed":
        shutil.rmtree(proxied.folder)
    running.signal().wait()
    assert (proxied.saved(), proxied.verdict()["state"]) == (set(), "unknown")
    assert "errored.tfstate" in running.output().partition("state unknown")[2]
    assert "news of a run" in running.output()


@pytest.mark.parametrize("place", ["a machine", "a container"])
def test_a_recovery_in_a_new_checkout_does_not_call_an_unsearched_state_saved(
    proxied, proxy, place
):
    options = ["--state-dir", proxied.state_dir, "--unlock=safe"]
    how = {"namespace": place == "a container"}
    running = proxied.supervise(options=options, patch=HUNG_DIRECTORY, **how).identified()
    proxy.fault = lambda request: request.method in ("PUT", "DELETE") and 403
    running.signal()
    until(lambda: record_of(proxied)["run"]["ended"])
    kill_container(running)
    proxy.fault = lambda request: None
    (proxied.folder / "errored.tfstate").unlink()
    if place == "a container":  # its image holds the directory, which is older than the run's end
        edit_record(proxied, lambda record: record["run"].update(ended=time.time()))
    # The kernel often gives a new PID namespace the number of a dead one.
    reuse = """sed -i "s/pid:.[0-9]*./$(readlink /proc/self/ns/pid)/" "$0"; exec "$@" """
    recovery = [TFINIT, *options, "--report", proxied.report_file, "recover"]
    proxied.start("sh", "-c", reuse, *proxied.records(), *recovery, **how).wait()
    assert (proxied.verdict()["state"], proxied.verdict()["lock"]) == ("unknown", "kept")


def test_an_old_errored_state_is_not_taken_for_this_runs(site):
    (site.folder / "errored.tfstate").write_text("{}")
    subprocess.run(["touch", "-d", f"@{time.time() - 5}", site.folder / "errored.tfstate"])
    site.supervise().holding().signal().wait()
    assert site.stopped_well()


@pytest.mark.parametrize(
    ("policy", "lock"), [("safe", "kept"), ("never", "kept"), ("own", "released")]
)
def test_the_policy_decides_about_a_killed_apply(site, policy, lock):
    running = site.supervise(options=["--unlock", policy]).holding()
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], bool(site.backend.lock())) == (lock, lock == "kept")


def test_no_secret_reaches_a_log_report_or_record(make_site):
    site = make_site(backend="http-strict")
    login = f"://{site.env.pop('TF_HTTP_USERNAME')}:{site.env.pop('TF_HTTP_PASSWORD')}@"
    site.config = {k: v.replace("://", login) + f"?token={SECRET}" for k, v in site.config.items()}
    (site.folder / "variables.tf").write_text('variable "password" {}')
    options = ["--unlock=never", "--state-dir", site.state_dir, "--log-format=json"]
    running = site.init().supervise(site.engine, *APPLY, f"-var=password={SECRET}", options=options)
    running.holding().engine.kill()
    running.wait()
    assert site.verdict()["lock"] == "kept"
    (record,) = site.records()
    assert SECRET not in running.output() + json.dumps(site.report()) + record.read_text()


def test_a_failed_upload_in_a_read_only_directory_is_not_called_saved(proxied, proxy):
    read_only = ["sh", "-ec", 'mount --bind -o ro "$PWD" "$PWD"; cd "$PWD"; exec "$@"', "-"]
    running = proxied.supervise(before=read_only).holding()
    proxy.fault = refuse("PUT")
    running.signal().wait()
    assert (proxied.saved(), proxied.verdict()["state"]) == (set(), "unknown")


def test_a_state_command_that_is_killed_at_the_deadline_has_its_lock_logged(proxied, proxy):
    proxied.run("apply", "-auto-approve", "-target=time_static.done")
    proxy.fault = lambda request: (
        request.method == "PUT" and ".tflock" not in request.target and proxy.hang()
    )
    command = proxied.engine, "state", "rm", "time_static.done"
    running = proxied.supervise(*command, options=["--grace=2s"]).wait_for("found an engine")
    until(proxied.backend.lock)
    running.signal().wait()
    assert "force-unlock" in running.output()


def test_an_early_failure_whose_lock_cannot_be_read_gets_a_line(proxied, proxy):
    proxy.fault = lambda request: bool(proxied.backend.lock()) and 403
    running = proxied.supervise()
    assert (running.wait(), "could not check" in running.output()) == (1, True)


def test_a_migration_that_is_killed_is_not_said_to_take_no_lock(site):
    site.run("apply", "-auto-approve", "-target=time_static.done")
    site.config["key"] += "-new"
    site.write()
    running = site.supervise(site.engine, "init", "-migrate-state", stdin=subprocess.PIPE)
    running.wait_for("Enter a value").wait_for("found an engine").engine.kill()
    running.wait()
    assert "can hold the lock" in running.output()

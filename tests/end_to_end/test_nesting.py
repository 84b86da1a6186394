"""Of nested tfinits the innermost owns a run, and those above it take over if it dies."""

import shutil

import pytest

from lab import wrappers
from lab.recovering import kill_container, record_of, recover
from lab.running import freeze
from lab.sites import APPLY, TFINIT, patched
from lab.waiting import until

pytestmark = pytest.mark.each_kernel


def nested(site, *inner, options=(), depth=1, **how):
    """Returns the outermost, whose command outlives the others, and the innermost's process."""
    script = ["sh", "-c", '"$@"; echo inner ended; sleep 600', "-"]
    below = [*[TFINIT] * (depth - 1), TFINIT, "-v", *inner, site.engine, *APPLY]
    options = ["--state-dir", site.state_dir, *options]
    running = site.supervise(*script, *below, options=options, **how).identified()
    return running, running.engine.parent()


@pytest.mark.promise(5)
@pytest.mark.parametrize("depth", [1, 2])
def test_one_record_one_read_one_release_and_the_verdict_in_the_outer_report(proxied, proxy, depth):
    running, _ = nested(proxied, depth=depth)
    lock = proxied.backend.lock()
    assert len(proxied.records()) == 1
    running.engine.kill()
    running.wait_for("inner ended").signal().wait()
    assert (proxied.verdict()["lock"], proxied.verdict()["lock_id"]) == ("released", lock)
    assert [request.method for request in proxy.requests].count("DELETE") == 1
    assert running.output().count("read the lock's ID") == running.output().count("lock rel") == 1
    assert proxied.records() == []


def test_the_outer_budget_holds_for_an_inner_one_that_has_none(site):
    running, _ = nested(site, options=["--grace=8s", "--reserve=5s"])
    freeze(running.engine)
    running.signal().wait()
    assert (running.took < 8, site.backend.lock()) == (True, None)
    assert (site.report()["reason"], site.verdict()["lock"]) == ("forced", "released")


def test_the_outer_deadline_ends_the_inner_ones_wait_for_a_backend(proxied, proxy):
    running, _ = nested(proxied, options=["--grace=3s"])
    proxy.fault = lambda request: proxy.hang()
    running.engine.kill()
    running.signal().wait()
    assert "time left" in proxied.verdict()["why"]


def test_the_stricter_policy_holds(site):
    running, _ = nested(site, options=["--unlock=never"])
    running.engine.kill()
    running.wait_for("inner ended").signal().wait()
    assert (site.verdict()["lock"], bool(site.backend.lock())) == ("kept", True)


READ_ONLY = "mount -t tmpfs -o ro none /dev/shm; mount --rbind -o ro /var/tmp /var/tmp; "
READ_ONLY += 'mount --rbind /tmp /tmp; mount --bind "$0" "$0"; mount -o remount,bind,ro /tmp'
HIDINGS = {
    "its own /dev/shm": (
        "true",
        ["unshare", "-m", "sh", "-c", 'mount -t tmpfs t /dev/shm; "$@"', "-"],
    ),
    "nowhere to write": (READ_ONLY, []),
}


@pytest.mark.parametrize("how", HIDINGS)
def test_never_holds_for_an_inner_tfinit_that_cannot_see_the_outers_files(site, how):
    setup, between = HIDINGS[how]
    before = ["sh", "-ec", f'{setup}; cd "$PWD"; exec "$@"', site.root]
    inner = ["env", f"TMPDIR={site.root}", TFINIT, "-v", "--unlock=own", site.engine, *APPLY]
    options = ["--unlock=never", "--state-dir", site.state_dir]
    running = site.supervise(*between, *inner, options=options, before=before).identified()
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], bool(site.backend.lock())) == ("kept", True)
    assert ("are lost" in running.output()) == (how == "nowhere to write")


def test_a_relative_state_directory_engine_names_and_no_early_probe_go_down_as_they_are(site):
    script = ["sh", "-c", f'cd {site.folder}; TFINIT_NO_EARLY_PROBE=false "$@"; true', "-"]
    inner = [TFINIT, "-v", site.link_engine("deployer"), *APPLY]
    how = {"cwd": site.root, "env": {"TFINIT_STATE_DIR": site.state_dir.name}}
    options = ["--engine=deployer", "--no-early-probe"]
    running = site.supervise(*script, *inner, options=options, **how).holding()
    running.wait_for("Still creating").signal().wait()
    assert "probed the lock early" not in running.output()
    assert site.verdict()["untracked"]["in_flight"]
    assert list(site.state_dir.glob("warnings/*.json"))


def test_the_inner_record_is_recovered_after_the_container_is_killed(site):
    kill_container(nested(site)[0])
    assert (recover(site)[0], site.backend.lock(), site.records()) == (0, None, [])


@pytest.mark.promise(5)
def test_the_outer_takes_over_a_run_whose_tfinit_is_killed(site):
    running, inner = nested(site)
    running.freeze_providers()
    engine, (path,) = running.engine, site.records()
    inner.kill()
    until(lambda: record_of(site)["supervisor"][0] == 1, running.output)
    assert (site.records(), recover(site)[0], bool(site.backend.lock())) == ([path], 0, True)
    engine.kill()
    running.wait_for("lock released").signal().wait()
    assert (site.verdict()["lock"], site.backend.lock(), site.records()) == ("released", None, [])


def test_the_outer_takes_over_a_release_whose_tfinit_is_killed(proxied, proxy):
    running, inner = nested(proxied)

    def kill_inner(request):
        proxy.fault = lambda request: None
        inner.kill()
        return 403

    proxy.fault = kill_inner
    running.engine.kill()
    running.wait_for("lock released").signal().wait()
    assert (proxied.backend.lock(), proxied.records()) == (None, [])


def test_a_run_is_reported_as_forced_if_the_outer_had_to_do_that_for_a_slow_inner_one(site):
    running, inner = nested(site, options=["--grace=12s", "--reserve=10s"])
    running.freeze_providers()
    freeze(inner)
    running.signal().wait_for("killed the engine's providers")
    until(lambda: not running.engines())
    inner.resume()
    running.wait()
    assert site.report()["reason"] == "forced" and site.verdict()["times"]["forced"]


def test_an_inner_tfinit_that_is_stuck_does_not_keep_the_interrupt_from_the_engine(site):
    site.env["TFINIT_SHIELD"] = "false"  # or the engine's notice would be stuck in the inner one
    running, inner = nested(site, options=["--grace=4s"])
    freeze(inner)
    running.signal().wait()
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})


def test_an_inner_tfinit_in_another_pid_namespace_is_left_to_settle_alone(proxied, proxy):
    below = ["unshare", "--pid", "--fork", "--mount-proc", TFINIT, "-v", *wrappers.shell()]
    running = proxied.supervise(*below).identified()
    running.engine.kill()
    running.wait()
    assert (proxied.verdict()["lock"], proxied.backend.lock()) == ("free", None)
    assert running.output().count("lock released") == 1


def test_the_lock_of_an_unreachable_inner_tfinit_that_is_killed_is_reported(site):
    below = ["unshare", "--pid", "--fork", "--mount-proc", TFINIT, "-v", site.engine, *APPLY]
    running = site.supervise(*below).identified()
    running.engine.parent().kill()
    running.wait()
    assert f"force-unlock {site.backend.lock()}" in running.output()


def test_the_lock_of_an_inner_tfinit_that_is_stuck_is_reported(site):
    running, inner = nested(site, options=["--grace=2s"])
    freeze(inner)
    running.engine.kill()
    running.signal().wait()
    assert f"force-unlock {site.backend.lock()}" in running.output()


def test_the_inner_policy_outlives_the_inner_tfinit(site):
    running, inner = nested(site, "--unlock=safe")
    running.freeze_providers()
    engine = running.engine
    inner.kill()
    until(lambda: record_of(site)["supervisor"][0] == 1, running.output)
    engine.kill()
    running.wait_for("lock kept")
    assert (record_of(site)["policy"], bool(site.backend.lock())) == ("safe", True)


def test_a_shim_that_becomes_the_engine_has_one_owner(site):
    shim = shutil.copy("/bin/sh", site.root / "terraform")
    command = [TFINIT, "-v", "--unlock=never", shim, "-c", f"read line; exec {wrappers.SCRIPT}"]
    running = site.supervise(*command, stdin=-1).wait_for("found an engine", 2)
    running.popen.stdin.close()
    running.identified().engine.kill()
    running.wait()
    assert (site.verdict()["lock"], bool(site.backend.lock())) == ("kept", True)


def test_a_program_that_only_the_outer_takes_for_an_engine_is_the_outers(site):
    options = ["--engine=deployer", "--state-dir", site.state_dir]
    inner = ["env", "TFINIT_ENGINE=another", TFINIT]
    site.supervise(*inner, site.link_engine("deployer"), *APPLY, options=options).identified()
    assert record_of(site)["supervisor"][0] == 1


def test_the_outer_deadline_reaches_an_inner_whose_command_lives_on(proxied, proxy):
    script = ["sh", "-c", '"$@"; sleep 600', "-"]
    inner = [TFINIT, "-v", *script, proxied.engine, *APPLY]
    running = proxied.supervise(*script, *inner, options=["--grace=3s"]).identified()
    proxy.fault = lambda request: proxy.hang()
    running.engine.kill()
    running.signal().wait()
    assert "no answer in the time left" in proxied.verdict()["why"]


def test_a_run_that_is_taken_over_late_gets_no_id_from_an_old_provider(site):
    script = ["sh", "-c", '"$@"; sleep 600', "-"]
    inner = [TFINIT, "-v", "--no-early-probe", site.engine, *APPLY]
    patch = "from tfinit.core import limits; limits.FRESH_EVIDENCE = 2"
    running = site.supervise(*script, *inner, patch=patch).holding().wait_for("Still creating")
    engine = running.engine
    for process in [*set(engine.parent().children()) - {engine}, engine.parent()]:
        process.kill()  # its canary too, which would interrupt the engine
    running.wait_for("probed the lock early").signal().wait()
    assert "read the lock's ID" not in running.output()


def test_a_run_that_ends_while_its_cut_probe_is_taken_over_does_not_hold_up_the_exit(make_site):
    site = make_site(backend="http-strict").init()
    stuck = """from tfinit.backends.http import HttpClient, ProbeResult, Why
FAILED = ProbeResult(problem=Why.SERVER_ERROR)
HttpClient._probe = lambda *_: (open("probing", "w").close(), time.sleep(2), FAILED)[2]"""
    script = ["sh", "-c", '"$@"; read line', "-", *patched(stuck), site.engine, *APPLY]
    running = site.supervise(*script, options=[], stdin=-1)
    until((site.folder / "probing").exists)
    engine = running.engine
    running.freeze_providers()
    engine.parent().kill()
    running.wait_for("Interrupt received")
    engine.kill()
    running.popen.stdin.close()
    assert running.wait() == 1

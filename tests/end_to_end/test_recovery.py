"""After SIGKILL of everything: run records, `recover` and `status`."""

import json
import os
import shutil
import signal
import sys

import pytest

from lab import wrappers
from lab.recovering import (
    evict,
    in_new_container,
    kill_tfinit_and_canary,
    recorded,
    recover,
    status,
)
from lab.running import attempt
from lab.servers import KEY, SECRET
from lab.sites import TFINIT
from lab.waiting import until

pytestmark = [pytest.mark.promise(5), pytest.mark.each_kernel]


@pytest.mark.parametrize("kind", ["s3", "dynamodb", "kubernetes", "consul", "http-gitlab"])
def test_the_next_tfinit_settles_first_with_a_new_host_name_and_checkout(make_site, engine, kind):
    site = make_site(engine, kind).init()
    evict(site)
    shutil.rmtree(site.folder)
    site.folder.mkdir()
    site.write()
    rename = '"$0" -c "import socket; socket.sethostname(\'other\')" && exec "$@"'
    script = '"$ENGINE" init && "$ENGINE" plan -lock-timeout=0s'
    script = script.replace("0s", "30s") if kind == "consul" else script  # its lock delay
    command = [
        TFINIT,
        "--state-dir",
        site.state_dir,
        "--report",
        site.report_file,
        "sh",
        "-c",
        script,
    ]
    renamed = "unshare", "--uts", "sh", "-c", rename, sys.executable
    running = site.start(*renamed, *command, namespace=True)
    assert running.wait() == 0
    first = site.report()["runs"][0]
    assert (first["lock"], first["state"]) == ("released", "unknown")
    assert list(site.state_dir.glob("runs/*")) == []


def test_status_and_dry_run_say_what_recover_then_does(site):
    evict(site)
    assert status(site) == [("dead", "release its lock, if that is still held")]
    table = in_new_container(site, "status")
    table.wait()
    heading, row = table.output().splitlines()[:2]
    assert row.index("s3://") == heading.index("STATE_ADDRESS")
    assert "would be released" in recover(site, "--dry-run")[1]
    assert site.backend.lock() and site.records()
    assert recover(site)[0] == 0
    assert (site.backend.lock(), status(site)) == (None, [])
    assert recover(site, "--accept=all")[0] == 0
    assert recover(site) == (0, "tfinit: nothing to recover\n")


def test_a_live_run_in_another_container_is_left_alone(site):
    recorded(site)
    assert status(site) == [("live", "leave it alone")]
    assert recover(site)[0] == 0
    assert in_new_container(site, "true").wait() == 0
    assert site.backend.lock() and site.records()


@pytest.mark.parametrize("namespace", [False, True], ids=["same container", "another container"])
@pytest.mark.parametrize(("end", "lock"), [("stops", "free"), ("is killed", "released")])
def test_recover_waits_for_an_engine_that_outlived_its_tfinit(site, namespace, end, lock):
    running = recorded(site, namespace=False)
    providers, engine = running.freeze_providers(), running.engine
    until(lambda: providers[0].pid in dict(json.loads(site.records()[0].read_text())["providers"]))
    running.signal(signal.SIGKILL).wait_for("Interrupt received")
    assert status(site, namespace=namespace) == [("orphaned", "wait for the engine")]
    waiting = in_new_container(site, "recover", namespace=namespace).wait_for(
        "waiting for an engine"
    )
    assert site.backend.lock()
    engine.kill() if end == "is killed" else providers[0].resume()
    assert waiting.wait() == 0
    assert (site.verdict()["lock"], site.backend.lock()) == (lock, None)


def test_a_dead_tfinit_that_was_not_pid_1_proves_nothing_from_elsewhere(site):
    kill_tfinit_and_canary(recorded(site, namespace=False))
    code, output = recover(site)
    assert (code, "not shown to be dead" in output) == (1, True)
    assert site.backend.lock() and site.records()


def test_recover_gives_up_on_an_orphan_when_its_budget_ends(site):
    kill_tfinit_and_canary(recorded(site, namespace=False))
    assert recover(site, "--grace=500ms", namespace=False)[0] == 1
    assert site.backend.lock()


def test_a_ci_job_whose_processes_were_all_killed_is_recovered(site):
    running = recorded(site, *wrappers.shell(), namespace=False)
    running.signal_group(signal.SIGKILL)
    until(lambda: not running.survivors())
    assert recover(site, namespace=False)[0] == 0
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_a_record_is_kept_until_somebody_with_credentials_settles_it(make_site):
    site = make_site()
    secrets = {name: site.env.pop(name) for name in site.backend.env()}
    site.init(f"-backend-config=access_key={KEY}", f"-backend-config=secret_key={SECRET}")
    evict(site)
    assert SECRET not in site.records()[0].read_text()
    shutil.rmtree(site.folder / ".terraform")
    code, output = recover(site, "--grace=2s")
    assert (code, "lock unknown" in output, len(site.records())) == (1, True, 1)
    assert recover(site, env=secrets)[0] == 0
    assert site.backend.lock() is None


def test_credentials_from_backend_config_are_used_if_the_directory_still_has_them(make_site):
    site = make_site()
    site.env = {name: value for name, value in site.env.items() if name not in site.backend.env()}
    site.init(f"-backend-config=access_key={KEY}", f"-backend-config=secret_key={SECRET}")
    evict(site)
    assert (recover(site)[0], site.backend.lock()) == (0, None)


def test_the_recorded_address_wins_over_the_recovering_environment(make_site):
    site = make_site(backend="http-strict")
    address = {f"TF_HTTP_{name.upper()}": url for name, url in site.config.items()}
    site.env, site.config = site.env | address, {}
    evict(site.init())
    elsewhere = {name: url.replace(site.backend.name, "other") for name, url in address.items()}
    assert (recover(site, env=elsewhere)[0], site.backend.lock()) == (0, None)


def test_a_recovery_with_another_engine_version_still_knows_the_lock(make_site):
    site = make_site("terraform-1.5", "kubernetes").init()
    old = site.engine = site.link_engine("terraform")
    evict(site)
    os.unlink(old)
    make_site().link_engine(old)
    assert (recover(site)[0], site.backend.lock()) == (0, None)


def test_two_recoveries_at_once_unlock_once(proxied, proxy):
    evict(proxied)
    both = [in_new_container(proxied, "recover"), in_new_container(proxied, "recover")]
    assert [running.wait() for running in both] == [0, 0]
    assert [request.method for request in proxy.requests].count("DELETE") == 1


def test_what_a_living_supervisor_left_unsettled_can_be_recovered(site):
    options = ["--state-dir", site.state_dir, "--unlock=never"]
    running = site.supervise(*wrappers.controller(site, "ignore"), options=options).holding()
    running.engine.kill()
    running.wait_for("lock kept")
    assert (recover(site)[0], site.backend.lock()) == (0, None)


def test_safe_keeps_the_lock_of_a_run_whose_end_was_not_seen(site):
    evict(site)
    assert recover(site, "--unlock=safe")[0] == 1
    assert (site.verdict()["lock"], site.verdict()["lock_id"]) == ("kept", site.backend.lock())


@pytest.mark.parametrize("mount", ["-o ro", "-o size=4k"])
def test_a_full_or_read_only_state_directory_stops_nothing(site, mount):
    site.state_dir.mkdir()
    setup = f'mount -t tmpfs {mount} none "$0"; cat /dev/zero >"$0/fill"; exec "$@"'
    command = [TFINIT, "-v", "--state-dir", site.state_dir, *wrappers.shell()]
    running = site.start("sh", "-c", setup, site.state_dir, *command, namespace=True).holding()
    attempt(running.engine.kill)
    running.wait()
    assert running.output().count("could not write a run record") == 1
    assert site.backend.lock() is None

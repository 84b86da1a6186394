"""A recorded run is dead only by proof, and a record's lock is released only on evidence."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from lab import standins, wrappers
from lab.backends import Http
from lab.recovering import (
    edit_record,
    evict,
    in_new_container,
    kill_container,
    listed,
    record_of,
    recorded,
    recover,
    status,
)
from lab.running import freeze
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.waiting import until

NO_EARLY_READ = {"TFINIT_NO_EARLY_PROBE": "1"}


def life_file(site):
    (path,) = site.state_dir.glob("runs/*.alive")
    return path


def use_a_copy(site):
    site.state_dir = shutil.copytree(site.state_dir, site.root / "copy")


def as_if_on_another_node(site, silent_for):
    use_a_copy(site)
    edit_record(site, lambda record: record["place"].update(boot="other", machine="other"))
    os.utime(life_file(site), (0, time.time() - silent_for))


def assert_left_alone(site, lock, named=None):
    code, output = recover(site)
    assert (site.backend.lock(), len(site.records())) == (lock, 1)
    assert (code, f"force-unlock {named or lock}" in output) == (1, True)


@pytest.mark.promise(1)
@pytest.mark.parametrize("life", ["copied", "missing"])
def test_a_copy_of_a_live_runs_directory_proves_nothing(site, life):
    recorded(site)
    lock = site.backend.lock()
    use_a_copy(site)
    if life == "missing":
        life_file(site).unlink()
    assert_left_alone(site, lock)


@pytest.mark.promise(1)
def test_the_silence_of_another_node_proves_nothing(site):
    running = recorded(site)
    lock = site.backend.lock()
    for process in (running.main, running.engine):
        freeze(process)
    as_if_on_another_node(site, silent_for=3600)
    assert_left_alone(site, lock)
    assert status(site) == [("unsure", "check its lock and report")]


def test_a_container_is_not_judged_by_a_reboot(site):
    recorded(site)
    lock = site.backend.lock()
    use_a_copy(site)
    edit_record(site, lambda record: record["place"].update(boot="before"))
    os.utime(life_file(site), (0, 0))
    assert_left_alone(site, lock)


def test_a_heartbeat_from_another_node_shows_a_live_run_and_a_start_says_so(site):
    recorded(site)
    beating = life_file(site)
    as_if_on_another_node(site, silent_for=0)
    done = threading.Event()

    def relay():
        while not done.wait(0.05):
            os.utime(life_file(site), (0, beating.stat().st_mtime))

    threading.Thread(target=relay).start()
    try:
        assert recover(site, "--assume-dead-after=1s")[0] == 0
        start = in_new_container(site, "true")
        assert (start.wait(), "left a live run and its lock alone" in start.output()) == (0, True)
    finally:
        done.set()
    assert site.backend.lock()


def test_assume_dead_after_releases_by_id_once_that_long_has_passed(site):
    evict(site)
    as_if_on_another_node(site, silent_for=600)
    assert (recover(site, "--assume-dead-after=1h")[0], bool(site.backend.lock())) == (1, True)
    assert in_new_container(site, "true", env={"TFINIT_ASSUME_DEAD_AFTER": "5m"}).wait() == 0
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)
    assert "assumed dead" in site.verdict()["why"]


def test_an_assumption_is_not_kept_as_proof_and_needs_the_id(site):
    evict(site)
    as_if_on_another_node(site, silent_for=600)
    assert recover(site, "--assume-dead-after=5m", "--unlock=never")[0] == 1
    assert (recover(site)[0], site.verdict()["lock"]) == (1, "unknown")
    edit_record(site, lambda record: record["run"].update(lock_id=None))
    assert (recover(site, "--assume-dead-after=5m")[0], bool(site.backend.lock())) == (1, True)


def test_on_a_filesystem_that_may_not_share_locks_a_start_watches_the_heartbeat(site):
    site.state_dir.mkdir()
    # ramfs stands for any filesystem that tfinit does not know. Two containers share it in turn.
    container = f"unshare --pid --fork --mount-proc {TFINIT} -v --state-dir {site.state_dir}"
    script = (
        f"mount -t ramfs none {site.state_dir}; {container} {wrappers.SCRIPT}; {container} true"
    )
    running = site.start("sh", "-c", script, namespace=True).identified()
    # Held open, or the next container could get its number, which would be proof enough.
    with open(f"/proc/{running.engine.pid}/ns/pid"):
        running.engine.parent().kill()
        assert (running.wait(), "waiting for" in running.output()) == (0, True)
    assert site.backend.lock() is None


def test_a_start_waits_for_an_engine_that_its_canary_is_stopping(site):
    running = recorded(site, namespace=False)
    providers = running.freeze_providers()
    running.signal(signal.SIGKILL).wait_for("Interrupt received")
    start = in_new_container(site, site.engine, "plan").wait_for("waiting for an engine")
    providers[0].resume()
    assert start.wait() == 0


@pytest.mark.promise(1)
def test_a_second_recovery_waits_while_the_first_ones_unlock_is_under_way(proxied, proxy):
    site, deletes = proxied, []
    running = site.supervise(options=["--state-dir", site.state_dir], env=NO_EARLY_READ).holding()
    proxy.fault = lambda request: 403
    running.engine.kill()
    until(lambda: record_of(site)["run"]["ended"] and record_of(site)["run"]["version"])
    kill_container(running)

    def start_the_second(request):
        if request.method == "DELETE":
            deletes.append(request)
            if len(deletes) == 1:
                second = in_new_container(site, "recover")
                until(lambda: "another tfinit" in second.output() or len(deletes) > 1)

    proxy.fault = start_the_second
    assert (recover(site)[0], site.started[-1].wait()) == (0, 0)
    assert (len(deletes), site.backend.lock()) == (1, None)


def test_a_recovery_that_never_gets_its_turn_does_not_report_success(site):
    evict(site)
    with open(site.records()[0].with_suffix(".claim"), "w") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        assert recover(site, "--grace=1s")[0] == 1
    assert site.backend.lock()


def test_with_no_id_and_no_kill_on_record_the_lock_is_only_reported(site):
    options = ["--state-dir", site.state_dir]
    kill_container(site.supervise(options=options, env=NO_EARLY_READ).holding())
    assert_left_alone(site, site.backend.lock())


@pytest.mark.parametrize(("folder", "code"), [("absent", 1), ("empty", 0), ("used", 0)])
def test_a_wrong_state_directory_is_named(tfinit, tmp_path, folder, code):
    (tmp_path / "empty").mkdir()
    tfinit("--state-dir=used", "true")
    done = tfinit("recover", "--state-dir", folder)
    assert (done.returncode, "nothing to recover" in done.stderr) == (code, folder == "used")
    assert ("mounted" in tfinit("status", "--state-dir", folder).stderr) == (folder != "used")


@pytest.mark.promise(1)
def test_a_clone_of_the_machine_is_not_taken_for_its_restart(site):
    site.engine = site.link_engine("deployer")  # so that the recovery has it out of sight
    site.env["PATH"] += f":{site.root}/bin"
    recorded(site, options=["--engine=deployer"], namespace=False)
    use_a_copy(site)
    edit_record(site, lambda record: record["place"].update(boot="before"))
    os.utime(life_file(site), (0, 0))
    assert (recover(site, namespace=False)[0], bool(site.backend.lock())) == (1, True)


def test_a_heartbeat_that_stops_during_the_wait_ends_it(site):
    as_if_on_another_node(evict(site), silent_for=0)
    edit_record(site, lambda record: record["run"].update(ended=time.time(), status=9))
    waiting = in_new_container(site, "recover").wait_for("waiting for")
    os.utime(life_file(site))
    assert (waiting.wait(), site.backend.lock()) == (0, None)


def test_a_life_file_that_was_tidied_away_is_made_anew(site):
    script = f'"$ENGINE" plan; echo idle; read line; {wrappers.SCRIPT}'
    options = ["--state-dir", site.state_dir]
    running = site.supervise(*wrappers.shell(script), options=options, stdin=-1).wait_for("idle")
    until(lambda: not site.records())
    life_file(site).unlink()
    running.popen.stdin.close()
    running.wait_for("holding its lock", 2)
    until(lambda: site.records())
    assert status(site) == [("live", "leave it alone")]


def test_a_run_that_may_yet_take_the_lock_stays_on_record_until_it_is_accepted(site):
    twin = site.twin().wait_for(MID_APPLY)
    command = site.engine, *APPLY, "-lock-timeout=10m"
    running = site.supervise(*command, options=["--state-dir", site.state_dir])
    until(site.records)
    kill_container(running)
    twin.signal(signal.SIGINT).wait()
    as_if_on_another_node(site, silent_for=600)
    code, output = recover(site)
    assert (code, f"--accept {site.verdict()['id']}" in output) == (1, True)
    assert (recover(site, "--accept", site.verdict()["id"])[0], site.records()) == (0, [])


def test_a_read_only_state_directory_still_gets_its_lock_released(site):
    evict(site)
    script = 'mount --bind -o ro "$0" "$0" && exec tfinit recover --state-dir "$0"'
    site.start("sh", "-c", script, site.state_dir, namespace=True).wait()
    assert site.backend.lock() is None


def test_warnings_that_cannot_be_read_or_written_stop_no_recovery(site):
    evict(site)
    (site.state_dir / "warnings").touch()
    assert (recover(site, "--accept=all")[0], site.backend.lock()) == (0, None)


@pytest.mark.parametrize("kind", ["azurerm", "http-strict"])
def test_a_dry_run_does_not_report_success_with_the_lock_held(make_site, kind):
    site = evict(make_site(backend=kind).init())
    code, output = recover(site, "--dry-run")
    assert (code, "would be released" in output) == (1, kind == "azurerm")


def test_a_stray_probe_is_known_though_it_could_not_be_put_on_record(make_site):
    with standins.HttpState("strict") as web:
        site = evict(make_site(backend=Http(web)).init())
        as_if_on_another_node(site, silent_for=600)  # so the record is not ours to write
        web.locks.clear()
        web.fault = lambda request: request.method == "UNLOCK" and (502, b"")
        assert (recover(site, "--grace=3s")[0], bool(site.backend.lock())) == (1, True)
        web.fault = lambda request: None
        assert (recover(site)[0], site.backend.lock()) == (0, None)


def test_the_manual_command_fits_the_backend_even_with_no_way_to_it(make_site):
    site = evict(make_site(backend="http-strict").init())
    assert recover(site, env={"TF_HTTP_USERNAME": "another"})[0] == 1
    assert site.verdict()["manual_command"].startswith("curl")


# --unlock safe, warnings and --accept


@pytest.mark.parametrize("killed", ["the engine", "everything"])
def test_what_safe_keeps_stays_until_it_is_accepted(site, killed):
    running = recorded(site, options=["--unlock=safe"])
    (running.engine if killed == "the engine" else running.main).kill()
    running.wait()
    until(lambda: not running.survivors())
    lock = site.backend.lock()
    assert (in_new_container(site, "true").wait(), recover(site, "--unlock=own")[0]) == (0, 1)
    assert (site.verdict()["lock"], site.backend.lock()) == ("kept", lock)
    (run,) = listed(site)["runs"]
    assert f"--accept {run['id']}" in site.started[-2].output()
    code, output = recover(site, "--accept=0000")
    assert (code, "'0000'" in output) == (125, True)
    assert recover(site, "--accept", run["id"], "--dry-run")[0] == 1
    assert (recover(site)[0], site.backend.lock()) == (1, lock)
    assert (recover(site, "--accept", run["id"].upper())[0], site.backend.lock()) == (0, None)
    assert listed(site) == {"version": 1, "runs": [], "warnings": []}


def test_safe_remembers_a_failed_upload_after_its_directory_is_gone(proxied, proxy):
    running = recorded(proxied, options=["--unlock=safe"])
    proxy.fault = lambda request: request.method in ("PUT", "DELETE") and 403
    running.signal().wait()
    proxy.fault = lambda request: None
    (proxied.folder / "errored.tfstate").unlink()
    assert recover(proxied)[0] == 1
    assert (proxied.verdict()["lock"], proxied.verdict()["state"]) == ("kept", "errored")


@pytest.mark.parametrize("ending", ["accepted", "a week old"])
@pytest.mark.parametrize("killed", ["the engine", "everything"])
def test_a_release_with_the_state_in_doubt_stays_as_a_warning(site, killed, ending):
    running = recorded(site)
    (running.engine if killed == "the engine" else running.main).kill()
    running.wait()
    until(lambda: not running.survivors())
    assert (recover(site)[0], recover(site)[0], site.backend.lock()) == (0, 0, None)
    (warning,) = listed(site)["warnings"]
    assert (listed(site)["runs"], warning["directory"]) == ([], str(site.folder))
    table = in_new_container(site, "status")
    assert (table.wait(), warning["id"] in table.output()) == (0, True)
    if ending == "accepted":
        assert recover(site, "--accept=all")[0] == 0
    else:
        (path,) = site.state_dir.glob("warnings/*.json")
        then = time.time() - 7 * 24 * 3600 - 1
        path.write_text(json.dumps(json.loads(path.read_text()) | {"released": then}))
        os.utime(path, (then, then))
        assert listed(site)["warnings"] == []
        assert in_new_container(site, "true").wait() == 0
    assert list(site.state_dir.glob("warnings/*")) == []


def test_an_unlock_that_could_not_be_checked_still_leaves_its_warning(proxied, proxy):
    def go_down_after_the_unlock(request):
        if request.method == "DELETE":
            proxy.fault = lambda request: 403

    evict(proxied)
    proxy.fault = go_down_after_the_unlock
    assert recover(proxied, "--grace=3s")[0] == 1
    proxy.fault = lambda request: None
    assert (recover(proxied)[0], len(listed(proxied)["warnings"])) == (0, 1)


# Records that the first release wrote


@pytest.fixture(scope="session")
def first_release(tmp_path_factory, system_tool):
    system_tool("git")
    folder = tmp_path_factory.mktemp("release")
    root = Path(__file__).parents[2]
    source = subprocess.run(["git", "archive", "4efd429", "src"], cwd=root, capture_output=True)
    if source.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the git history is not here")
    subprocess.run(["tar", "-x"], input=source.stdout, cwd=folder, check=True)
    return ["env", f"PYTHONPATH={folder}/src", sys.executable, "-m", "tfinit"]


def in_format_1(site, first_release, *options):
    argv = [*first_release, "-v", "--state-dir", site.state_dir, *options, site.engine, *APPLY]
    running = site.start(*argv, namespace=True).holding()
    until(lambda: record_of(site)["run"]["version"])
    assert record_of(site)["version"] == 1
    return running


@pytest.mark.parametrize("kind", ["s3", "dynamodb", "kubernetes", "http-strict"])
def test_a_format_1_record_with_no_proof_of_death_is_reported(make_site, first_release, kind):
    site = make_site(backend=kind).init()
    kill_container(in_format_1(site, first_release))
    lock = site.backend.lock()
    assert (recover(site)[0], site.verdict()["lock"]) == (1, "unknown")
    assert (site.backend.lock(), len(site.records())) == (lock, 1)


@pytest.mark.promise(1)
def test_a_lock_that_the_first_release_kept_is_released_by_its_id(site, first_release):
    running = in_format_1(site, first_release, "--unlock=never")
    running.engine.kill()
    running.wait()
    assert (recover(site)[0], site.backend.lock()) == (0, None)


def test_a_format_1_record_lacks_an_empty_key_prefix(site, first_release):
    site.config["workspace_key_prefix"] = ""
    site.init("-reconfigure").run("workspace", "new", "blue")
    running = in_format_1(site, first_release, "--unlock=never")
    running.engine.kill()
    running.wait()
    assert (recover(site)[0], site.verdict()["lock"]) == (1, "unknown")  # and not "free"


def test_a_format_1_id_that_was_read_after_an_interrupt_does_not_count(site, first_release):
    running = in_format_1(site, first_release)
    running.freeze_providers()
    kill_container(running.signal().wait_for("read the lock's ID"))
    assert_left_alone(site, site.backend.lock(), named="LOCK_ID")

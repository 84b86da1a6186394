"""News of each run as it happens, and who holds a lock."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from lab import recovering, standins
from lab.running import freeze
from lab.sites import APPLY, MID_APPLY, TFINIT, patched
from lab.waiting import until

WEBHOOK = Path(__file__).parents[2] / "examples/webhook.sh"
SERVER = f"terraform {' '.join(APPLY)}; terraform plan; echo serving; sleep 600"


def lock_status(site, *options, **how):
    done = site.start(TFINIT, "status", "--lock", *options, namespace=True, **how)
    return done.wait(), done.output()


@pytest.mark.parametrize("shield", [[], ["--shield"]])
def test_a_crash_under_a_server_is_posted_at_once_and_once(site, minio, system_tool, shield):
    system_tool("curl"), site.put_on_path()
    with standins.Proxy(minio.url) as receiver:
        posts = []
        receiver.fault = lambda request: posts.append(json.loads(request.body)) or 200
        env = {
            "WEBHOOK_URL": receiver.url,
            "TFINIT_ON_RUN": f"{WEBHOOK}; echo posted $TFINIT_STATE",
        }
        running = site.supervise("sh", "-c", SERVER, options=shield, env=env).identified()
        lock = site.backend.lock()
        running.engine.kill()
        running.wait_for("posted uncertain")
        running.wait_for("serving").signal().wait()
    ((run,),) = [post["runs"] for post in posts]
    assert (run["lock"], run["lock_id"], posts[0]["reason"]) == ("released", lock, "crashed")
    assert run["state_address"] == f"s3://state/{site.config['key']}"


def test_a_release_is_posted_though_the_run_that_made_it_was_too_brief_to_be_seen(site):
    site.put_on_path()
    site.state_dir = site.root / ".local/state/tfinit"
    options = ["--on-run=echo posted $TFINIT_LOCK"]
    script = "echo ready; read go; terraform plan; echo planned"
    running = site.supervise("sh", "-c", script, options=options, stdin=subprocess.PIPE)
    freeze(running.wait_for("ready").main)
    recovering.evict(site)
    running.popen.stdin.close()
    running.wait_for("planned").main.resume()
    assert (running.wait(), site.backend.lock()) == (0, None)
    assert running.output().count("posted released") == 1
    assert [run["lock"] for run in site.report()["runs"]] == ["released"]


def test_a_crash_is_posted_though_the_run_was_too_brief_to_be_seen(site):
    site.put_on_path()
    options = ["--on-run=echo posted $TFINIT_LOCK", "--hook=echo ended as $TFINIT_REASON"]
    script = f"echo ready; read go; terraform {' '.join(APPLY)}; echo applied"
    running = site.supervise("sh", "-c", script, options=options, stdin=subprocess.PIPE)
    freeze(running.wait_for("ready").main)
    running.popen.stdin.close()
    running.identified().engine.kill()
    running.wait_for("applied").main.resume()
    assert (running.wait(), site.backend.lock()) == (0, None)
    assert running.output().count("posted released") == 1
    assert "ended as crashed" in running.output()
    assert [run["lock"] for run in site.report()["runs"]] == ["released"]


def test_a_crash_that_is_heard_of_late_is_no_part_of_a_stop_that_came_after_it(site):
    site.put_on_path()
    script = f"echo ready; read go; terraform {' '.join(APPLY)}; echo applied"
    script = f"{script}; trap 'exit 0' TERM; echo serving; sleep 600 & wait"
    running = site.supervise("sh", "-c", script, stdin=subprocess.PIPE)
    freeze(running.wait_for("ready").main)
    running.popen.stdin.close()
    running.identified().engine.kill()
    killed = time.monotonic()
    running.wait_for("serving")
    until(lambda: time.monotonic() > killed + 2)  # a crash just before a stop counts as its cause
    running.signal().main.resume()
    assert (running.wait(), site.report()["reason"]) == (0, "stopped")


def test_a_run_that_an_apply_behind_the_shield_is_refused_for_is_posted_once(site):
    site.with_defaults().state_dir = site.root / ".local/state/tfinit"
    recovering.evict(site)
    script = f"terraform {' '.join(APPLY)}; :"
    running = site.supervise("sh", "-c", script, options=["--on-run=echo posted $TFINIT_LOCK"])
    assert running.wait() == 0
    assert re.findall(r"posted (\w+)", running.output()) == ["kept"]


def test_a_run_that_a_hook_makes_is_none_of_the_commands(site):
    site.put_on_path()
    hook = f"{TFINIT} -v -- terraform {' '.join(APPLY)}; echo applied"
    running = site.supervise("true", options=["--hook-timeout=1m", f"--hook={hook}"])
    running.identified().engine.kill()
    assert (running.wait_for("applied").wait(), site.backend.lock()) == (0, None)
    assert site.report()["runs"] == []


def test_a_command_that_hangs_delays_no_release_and_is_waited_for_only_so_long(site):
    running = site.supervise(options=["--on-run=echo told; sleep 600", "--hook-timeout=2s"])
    running.identified().engine.kill()
    running.wait_for("told")
    assert (site.backend.lock(), running.wait(30)) == (None, 137)
    assert "--on-run ran out of time" in running.output()


def test_the_json_log_is_an_audit_trail(site):
    running = site.supervise(options=["--log-format=json"]).identified()
    lock = site.backend.lock()
    running.engine.kill()
    running.wait()
    lines = [json.loads(line) for line in running.output().splitlines() if line.startswith("{")]
    by_code = {line["code"]: line for line in lines}
    for line in (by_code["lock_id_read"], by_code["lock_released"]):
        assert (line["lock_id"], "@" in line["holder"]) == (lock, True)
        assert line["state_address"] == site.verdict()["state_address"]
    assert by_code["state_uncertain"]["run_id"] == site.verdict()["id"]


def test_a_manual_command_works_in_another_checkout_on_another_workspace(each_site):
    site = each_site
    site.run("workspace", "new", "blue")
    shutil.copytree(site.folder, other := site.root / "other", symlinks=True)
    site.run("workspace", "select", "default")
    site.put_on_path()
    for field in ("manual_command", "portable_command"):
        running = site.supervise(options=["--unlock=never"]).identified()
        running.engine.kill()
        running.wait()
        site.folder.rename(away := site.root / "away")
        command = site.report()["runs"][-1][field]
        subprocess.run(command, shell=True, cwd=other, env=site.env, input=b"yes\n", check=True)
        assert site.backend.lock() is None
        away.rename(site.folder)


@pytest.mark.parametrize(
    "backend", ["s3", "dynamodb", "kubernetes", "consul", "http-strict", "azurerm"]
)
def test_status_names_a_holder_that_never_used_tfinit(make_site, backend):
    site = make_site(backend=backend).init()
    site.put_on_path()
    code, output = lock_status(site)
    assert (code, output.endswith(" is not locked.\n"), site.backend.lock()) == (0, True, None)
    twin = site.twin().wait_for(MID_APPLY)
    lock = json.loads(lock_status(site, "--json")[1])["lock"]
    assert (lock["held"], lock["status"], "@" in lock["holder"]["who"]) == (True, None, True)
    code, output = lock_status(site)
    assert all(
        word in output for word in ("apply", "Held for", "cannot tell", lock["holder"]["id"])
    )
    recovering.kill_container(twin)
    command = output.splitlines()[-1]
    subprocess.run(command, shell=True, cwd=site.folder, env=site.env, input=b"yes\n", check=True)
    assert site.backend.lock() is None


def test_status_and_a_failed_run_say_whether_the_holder_lives(each_site):
    site, option = each_site, f"--state-dir={each_site.state_dir}"
    site.put_on_path()
    holder = recovering.recorded(site)
    assert json.loads(lock_status(site, option, "--json")[1])["lock"]["status"] == "live"
    failed = site.start(TFINIT, option, site.engine, "plan", namespace=True)
    assert failed.wait() == 1
    (line,) = [line for line in failed.output().splitlines() if "the lock is held by" in line]
    assert all(word in line for word in ("for apply", "is alive", site.backend.lock()))
    recovering.kill_container(holder)
    assert "is dead: " in lock_status(site, option)[1]


def test_status_sees_a_holder_on_this_machine(site):
    site.put_on_path()
    script = (
        f"terraform {' '.join(APPLY)} & until [ -e go ]; do sleep 0.05; done; tfinit status --lock"
    )
    running = site.start("sh", "-c", script, namespace=True).wait_for(MID_APPLY)
    (site.folder / "go").touch()
    running.wait_for("is at work on this state")


def test_status_says_when_it_cannot_read_the_lock(proxied, proxy):
    proxied.put_on_path()
    assert lock_status(proxied, cwd=proxied.root)[0] == 125
    proxy.fault = lambda request: 403
    code, output = lock_status(proxied)
    assert (code, "could not read the lock: the backend refused access" in output) == (1, True)


CHANGES = {
    "nothing": lambda record: None,
    "no ID": lambda record: record["run"].update(lock_id=None),
    "a guessed backend": lambda record: record["run"].update(backend_guessed=True),
    "another address": lambda record: record["run"]["backend"]["marks"].update(address="x"),
    "safe": lambda record: record.update(policy="safe"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_status_and_a_dry_run_promise_only_what_recover_does(site, change):
    recovering.evict(site)
    recovering.edit_record(site, CHANGES[change])
    promised = recovering.status(site)[0][1].startswith("release")
    rehearsed = "would be released" in recovering.recover(site, "--dry-run")[1]
    recovering.recover(site)
    assert promised == rehearsed == (site.backend.lock() is None) == (change == "nothing")


def test_a_start_that_waits_for_a_backend_says_so(proxied, proxy):
    recovering.evict(proxied)
    proxy.fault = lambda request: proxy.hang()
    recovering.in_new_container(proxied, "true").wait_for("the backend may be down")


def test_status_of_a_lock_creates_no_state(make_site):
    site = make_site(backend="kubernetes").init()
    site.put_on_path()
    site.backend.workspace = "typo"
    assert site.backend.state() is None
    site.start(TFINIT, "status", "--lock", env={"TF_WORKSPACE": "typo"}, namespace=True).wait()
    assert site.backend.state() is None


def test_status_does_not_call_a_live_holder_dead_where_all_locks_have_one_id(make_site):
    site = make_site(backend="remote").init()
    site.put_on_path()
    option = f"--state-dir={site.state_dir}"
    running = site.supervise(options=[option, "--unlock=never"]).holding()
    running.engine.kill()
    running.wait()
    site.run("force-unlock", "-force", site.backend.lock())
    site.twin().wait_for(MID_APPLY)
    status = site.start(TFINIT, "status", "--lock", option, namespace=True)
    assert (status.wait(), "is dead:" in status.output()) == (0, False)


def test_a_fault_in_naming_the_holder_is_not_a_free_lock(site):
    site.put_on_path()
    site.twin().wait_for(MID_APPLY)
    patch = "from tfinit.locks import who_holds; who_holds.runs_in_sight = None"
    status = site.start(*patched(patch), "status", "--lock", namespace=True)
    status.wait()
    assert "is not locked" not in status.output()


def test_status_does_not_call_a_live_twin_dead_by_a_provisional_id(site):
    """The record is that of a run which failed, unlocked and lingered, and read its twin's ID."""
    site.put_on_path()
    option = f"--state-dir={site.state_dir}"
    running = recovering.recorded(site, options=["--unlock=never"])
    running.engine.kill()
    running.wait()
    site.run("force-unlock", "-force", site.backend.lock())
    site.twin().wait_for(MID_APPLY)
    facts = {"lock_id": site.backend.lock(), "id_proof": "provider", "status": 256}
    recovering.edit_record(site, lambda record: record["run"].update(facts, left_providers=False))
    assert "may have unlocked before its ID was read" in recovering.recover(site)[1]
    status = site.start(TFINIT, "status", "--lock", option, namespace=True)
    assert (status.wait(), "is dead:" in status.output()) == (0, False), status.output()

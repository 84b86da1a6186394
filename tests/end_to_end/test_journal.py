"""After a bad end, a shielded run names every resource at risk."""

import itertools
import json
import os
import re
import stat
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from lab import recovering, wrappers
from lab.pod import with_termination_log
from lab.sites import APPLY, ENCRYPTION, FORCING, MID_APPLY, TFINIT
from lab.waiting import until

SLOW = {"address": "time_sleep.slow", "action": "create"}
BACKENDS = ["s3", "s3+dynamodb", "kubernetes", "consul", "pg", "local", "gcs", "azurerm"]
READ_ONLY = ["sh", "-ec", 'mount --bind -o ro "$PWD" "$PWD"; cd "$PWD"; exec "$@"', "-"]
STATES = [*itertools.product(BACKENDS, ["default", "blue"]), ("http-strict", "default")]


def shielded(site, *arguments, options=(), **how):
    command = (site.engine, *arguments) if arguments else ()
    options = ["--shield", "--state-dir", site.state_dir, *options]
    return site.supervise(*command, options=options, **how)


def crash(running):
    running.engine.kill()
    assert running.wait() == 137
    return running.output()


def addresses(entries):
    return [entry["address"] for entry in entries]


def journalled(site, text):
    until(lambda: any(text in path.read_text() for path in site.state_dir.glob("runs/*.journal")))


@pytest.mark.promise(4)
def test_a_crash_is_told_in_the_log_the_report_the_message_and_status(each_site, tmp_path):
    site, message = each_site, tmp_path / "termination-log"
    output = crash(shielded(site, before=with_termination_log(message)).identified())
    made = re.search(r"time_static.done: Creation complete after \w+ \[id=(.*)\]", output)[1]
    untracked = site.verdict()["untracked"]
    assert untracked["created"] == [{"address": "time_static.done", "id": made}]
    assert (untracked["in_flight"], untracked["imports"]) == ([SLOW], None)
    (warning,) = recovering.listed(site)["warnings"]
    assert warning["untracked"] == untracked
    status = recovering.in_new_container(site, "status")
    assert status.wait() == 0
    for text in (output, message.read_text(), status.output()):
        assert f"created but not in the state: time_static.done [id={made}]. The next" in text
        assert "in flight: the create of time_sleep.slow was cut off" in text
    assert list(site.state_dir.glob("runs/*")) == []


@pytest.mark.parametrize(("backend", "workspace"), STATES)
def test_what_the_state_has_is_not_named(make_site, backend, workspace):
    site = make_site(backend=backend).init()
    if workspace != "default":
        site.run("workspace", "new", workspace)
        site.backend.workspace = workspace
    site.run(*APPLY, "-target=time_static.done")
    site.resources["terraform_data"] = {"new": {}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["terraform_data.new"]
    site.write()
    running = shielded(site, *APPLY, "-replace=time_static.done").holding()
    crash(running if backend in ("pg", "local") else running.identified())
    untracked = site.verdict()["untracked"]
    assert (untracked["compared"], untracked["in_flight"]) == (True, [SLOW])
    if backend != "local":  # which may have saved after each step
        assert addresses(untracked["created"]) == ["terraform_data.new"]
        assert {one["old"] for one in untracked["replaced"]} <= {"destroyed"}


def test_a_create_that_a_graceful_stop_cut_off_leaves_a_warning_and_no_lock(each_site):
    site = each_site
    running = shielded(site, options=["--unlock=safe"]).holding()
    assert running.signal().wait() == 1
    verdict = site.verdict()
    assert (verdict["lock"], verdict["state"], site.backend.lock()) == ("free", "uncertain", None)
    assert (verdict["untracked"]["created"], verdict["untracked"]["in_flight"]) == ([], [SLOW])
    assert [one["id"] for one in recovering.listed(site)["warnings"]] == [verdict["id"]]
    assert recovering.recover(site, "--accept", verdict["id"])[0] == 0
    assert recovering.listed(site)["warnings"] == []


def test_a_stop_in_a_provisioner_is_no_alarm_since_the_object_is_saved(make_site):
    site = make_site()
    site.resources = {
        "terraform_data": {"x": {"provisioner": {"local-exec": {"command": "sleep 99"}}}}
    }
    shielded(site.init()).wait_for("Executing:").signal().wait()
    assert (site.verdict()["state"], site.saved()) == ("saved", {"terraform_data"})


def test_a_create_that_fails_by_itself_is_no_alarm(make_site):
    site = make_site()
    site.resources["time_sleep"]["slow"] = {"create_duration": "999999999999999999999h"}
    running = site.init().start(site.shield(), *APPLY)
    assert (running.wait(), MID_APPLY in running.output()) == (1, True)
    assert "tfinit" not in running.output()


def test_a_provider_that_dies_has_cut_off_its_create(each_site):
    running = shielded(each_site).holding()
    for provider in running.providers():
        provider.kill()
    assert running.wait() == 1
    verdict = each_site.verdict()
    assert (verdict["state"], verdict["untracked"]["in_flight"]) == ("uncertain", [SLOW])


def test_a_forced_stop_names_what_was_in_flight(site):
    running = shielded(site, options=FORCING).holding()
    running.freeze_providers()
    running.signal().wait()
    untracked = site.verdict()["untracked"]
    assert (untracked["created"], untracked["in_flight"], untracked["compared"]) == (
        [],
        [SLOW],
        True,
    )


def test_a_cancelled_destroy_names_what_was_in_flight_and_its_state_is_saved(make_site):
    site = make_site()
    site.resources["time_sleep"]["slow"] = {"destroy_duration": "300s"}
    site.init().run(*APPLY)
    running = shielded(site, "destroy", *APPLY[1:]).wait_for("time_static.done: Destruction")
    running.wait_for("time_sleep.slow: Destroying").signal().wait()
    assert site.verdict()["untracked"]["in_flight"] == [SLOW | {"action": "delete"}]
    assert (site.verdict()["state"], "the delete of time_sleep.slow" in running.output()) == (
        "saved",
        True,
    )


@pytest.mark.promise(4)
@pytest.mark.parametrize("style", ["-no-color", "-json"])
def test_a_recovery_reads_the_journal_which_alone_has_a_random_value(make_site, engine, style):
    site = make_site(engine)
    site.mirror("providers", "random-provider")
    sources = {
        name: {"source": f"registry.terraform.io/hashicorp/{name}"} for name in ("time", "random")
    }
    site.terraform["required_providers"] = sources
    site.resources["random_string"] = {"key": {"length": 30, "special": False}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["random_string.key"]
    running = shielded(site.init(), "apply", "-auto-approve", style).identified()
    secret = re.search(r"random_string.key: Creation complete.*?\[id=(\w+)\]", running.output())[1]
    journalled(site, "time_sleep.slow")
    recovering.kill_container(running)
    (journal,) = site.state_dir.glob("runs/*.journal")
    assert (stat.S_IMODE(journal.stat().st_mode), secret in journal.read_text()) == (0o600, True)
    (run,) = recovering.listed(site)["runs"]
    assert (run["untracked"]["compared"], run["untracked"]["in_flight"]) == (False, [SLOW])

    code, output = recovering.recover(site)
    untracked = site.verdict()["untracked"]
    assert (code, untracked["complete"], untracked["in_flight"]) == (0, True, [SLOW])
    assert {"address": "random_string.key", "id": None} in untracked["created"]
    others = (path for path in site.state_dir.rglob("*.*") if path.suffix != ".journal")
    kept = [path.read_text() for path in others]
    assert not any(secret in text for text in (output, site.report_file.read_text(), *kept))


def at_the_prompt(site, *arguments):
    running = shielded(site, "apply", *arguments, options=["--unlock=safe"], stdin=-1)
    running.wait_for("Enter a value").wait_for("read the lock's ID")
    journalled(site, "journal")
    return running


@pytest.mark.parametrize("victim", ["engine", "container"])
def test_safe_releases_when_nothing_is_at_risk(site, victim):
    running = at_the_prompt(site)
    if victim == "engine":
        assert "no resource at risk" in crash(running)
    else:
        recovering.kill_container(running)
        assert recovering.status(site) == [("dead", "release its lock, if that is still held")]
        assert recovering.recover(site)[0] == 0
    assert (site.backend.lock(), recovering.listed(site)["warnings"]) == (None, [])


@pytest.mark.parametrize("damage", ["missing", "torn", "outlived", "concise"])
def test_safe_does_not_trust_a_journal_that_may_lack_something(make_site, damage):
    site = make_site("tofu").init()
    recovering.kill_container(at_the_prompt(site, *["-concise"] * (damage == "concise")))
    (journal,) = site.state_dir.glob("runs/*.journal")
    if damage == "missing":
        journal.unlink()
    elif damage == "torn":
        journal.write_text(journal.read_text() + '["time_sleep.sl')
    elif damage == "outlived":
        recovering.edit_record(
            site, lambda record: record.update(held_by_init=False, outlived=True)
        )
        recovering.edit_record(site, lambda record: record["run"].update(ended=1.0, status=9))
    code, output = recovering.recover(site)
    assert (code, site.verdict()["lock"]) == (1, "kept")
    assert ("no journal" if damage == "missing" else "has gaps") in output


@pytest.mark.parametrize("victim", ["engine", "container"])
def test_safe_keeps_the_lock_until_what_is_at_risk_is_accepted(site, victim):
    running = shielded(site, options=["--unlock=safe"]).identified()
    journalled(site, "time_sleep.slow")
    crash(running) if victim == "engine" else recovering.kill_container(running)
    code, output = recovering.recover(site)
    assert (code, site.verdict()["lock"], "not in the state: time_static" in output) == (
        1,
        "kept",
        True,
    )
    assert recovering.status(site) == [("dead", "keep its lock until it is accepted")]
    assert recovering.recover(site, "--accept", site.verdict()["id"])[0] == 0
    assert (site.backend.lock(), list(site.state_dir.glob("runs/*.j*"))) == (None, [])


def test_a_state_that_cannot_be_read_is_said_to_be_so(proxied, proxy):
    running = shielded(proxied).identified()
    proxy.fault = lambda request: 403 if "tflock" not in request.target else None
    assert "The state was not read" in crash(running)
    untracked = proxied.verdict()["untracked"]
    assert (untracked["compared"], addresses(untracked["created"])) == (False, ["time_static.done"])


def job_pod(site, number):
    path = Path(__file__).parents[2] / "examples/kubernetes/job.yaml"
    job = list(yaml.safe_load_all(path.read_text()))[1]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    env = {one["name"]: one["value"] for one in container["env"]}
    env |= {"MODULE": str(site.folder), "TFINIT_STATE_DIR": str(site.state_dir)}
    env["TFINIT_FINISH"] = "1s"  # the create outlasts the example's time too
    (workspace := site.root / f"pod{number}").mkdir()
    argv = TFINIT, "-v", "--", *container["args"]
    return site.start(*argv, env=env, cwd=workspace, namespace=True)


def on_another_node(site, silent_for):
    recovering.edit_record(site, lambda record: record["place"].update(boot="b", machine="b"))
    for path in site.state_dir.glob("runs/*.alive"):
        os.utime(path, (time.time() - silent_for,) * 2)


@pytest.mark.promise(4)
@pytest.mark.parametrize(
    ("end", "backend"),
    [("killed", "s3"), ("stopped", "s3"), ("no room for a warning", "s3"), ("node lost", "pg")],
)
def test_the_job_example_does_not_duplicate(make_site, end, backend):
    site = make_site(backend=backend).with_defaults()
    site.write()
    first = job_pod(site, 1).holding() if backend == "pg" else job_pod(site, 1).identified()
    journalled(site, "time_sleep.slow")
    if end == "no room for a warning":
        (site.state_dir / "warnings").symlink_to("nowhere")
    recovering.kill_container(first) if end in ("killed", "node lost") else first.signal().wait()
    if end == "node lost":
        on_another_node(site, silent_for=600)
    site.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    site.write()
    retry = job_pod(site, 2)
    assert (retry.wait(), "Creating..." in retry.output()) == (125, False)
    assert "the create of time_sleep.slow was cut off" in retry.output()
    assert recovering.recover(site, "--accept=all")[0] == 0
    assert job_pod(site, 3).wait() == 0
    assert len(json.loads(site.backend.state())["resources"]) == 2


def named(site):
    untracked = site.verdict()["untracked"]
    return [
        one["address"] for key in ("created", "replaced", "in_flight") for one in untracked[key]
    ]


def test_a_journal_from_another_node_is_not_deleted_unread(site):
    running = shielded(site).identified()
    journalled(site, "time_sleep.slow")
    recovering.kill_container(running)
    on_another_node(site, silent_for=600)
    output = recovering.recover(site)[1]
    site.run("force-unlock", "-force", site.backend.lock())  # as it advises
    output += recovering.recover(site, "--accept=all")[1]
    assert ("time_static.done" in output, "There is no journal" in output) == (True, False)


def test_a_graceful_stop_with_a_gap_in_the_journal_is_not_called_saved(make_site):
    site = make_site("tofu").init()
    running = shielded(site, *APPLY, "-concise", options=["--unlock=safe"])
    running.wait_for("read the lock's ID").wait_for("Plan: 2 to add")
    running.signal().wait()
    assert site.verdict()["state"] != "saved" and recovering.listed(site)["warnings"]


def test_a_lost_replacement_of_a_moved_resource_is_not_called_a_plain_create(each_site):
    site, slow = each_site, each_site.resources["time_sleep"]["slow"]
    site.resources["terraform_data"] = {"old": {"triggers_replace": 1}}
    site.write()
    site.run(*APPLY, "-target=terraform_data.old", "-target=time_static.done")
    site.resources["terraform_data"] = {"new": {"triggers_replace": 2}}
    site.blocks["moved"] = [{"from": "terraform_data.old", "to": "terraform_data.new"}]
    slow["depends_on"] += ["terraform_data.new"]
    site.write()
    crash(shielded(site).identified())
    untracked = site.verdict()["untracked"]
    assert (untracked["created"], len(untracked["replaced"])) == ([], 1)


def test_a_command_that_edits_the_state_names_the_runs_workspace(site):
    site.run(*APPLY, "-target=time_static.done")
    site.run("workspace", "new", "blue")
    site.run(*APPLY, "-target=time_static.done")
    site.run("workspace", "select", "default")
    site.backend.workspace = "blue"
    running = shielded(site, *APPLY, "-replace=time_static.done", env={"TF_WORKSPACE": "blue"})
    command = crash(running.identified()).split("drop it from the state: `")[1].split("`")[0]
    site.put_on_path()
    subprocess.run(command, shell=True, cwd=site.folder, env=site.env, check=True)
    site.backend.workspace = "default"
    assert site.saved() == {"time_static"}


def test_a_create_that_fails_by_itself_in_a_read_only_directory_is_no_alarm(make_site):
    site = make_site()
    site.resources["time_sleep"]["slow"] = {"create_duration": "999999999999999999999h"}
    running = shielded(site.init(), before=READ_ONLY)
    assert running.wait() == 1
    assert ("cut off" in running.output(), recovering.listed(site)["warnings"]) == (False, [])


def test_a_warning_that_quotes_an_error_does_not_end_the_journal(make_site, engine):
    site = make_site(engine)
    site.blocks["variable"] = {"up": {"default": False}}
    failing = {"condition": "${var.up}", "error_message": "Error: the site is down"}
    site.blocks["check"] = {"health": {"assert": failing}}
    running = shielded(site.init(), "apply", "-no-color", stdin=-1).wait_for("Enter a value")
    running.popen.stdin.write(b"yes\n")
    running.popen.stdin.flush()
    crash(running.identified())
    assert named(site) == ["time_static.done", "time_sleep.slow"]


def test_a_run_that_takes_no_lock_leaves_its_warning_too(site):
    crash(shielded(site, *APPLY, "-lock=false").wait_for("time_sleep.slow: Creating..."))
    assert recovering.listed(site)["warnings"]


def test_a_local_state_is_looked_for_where_the_run_kept_it(make_site):
    site = make_site(backend="local").init()
    running = shielded(site, *APPLY, "-state=other.tfstate").holding()
    until(lambda: "time_static" in (site.folder / "other.tfstate").read_text())
    crash(running)
    untracked = site.verdict()["untracked"]
    assert not (untracked["compared"] and untracked["created"])


def test_a_name_with_a_combining_mark_is_named(site):
    site.resources["terraform_data"] = {"नाम": {}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["terraform_data.नाम"]
    site.write()
    crash(shielded(site).identified())
    assert "terraform_data.नाम" in named(site)


def test_an_encrypted_state_is_compared_too(make_site):
    site = make_site("tofu")
    site.terraform["encryption"] = ENCRYPTION
    site.init().run(*APPLY, "-target=time_static.done")
    site.resources["terraform_data"] = {"new": {}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["terraform_data.new"]
    site.write()
    site.run("plan", "-out=p")
    crash(shielded(site, "apply", "-no-color", "p").identified())
    assert site.verdict()["untracked"]["compared"] and len(named(site)) == 2


def test_recover_keeps_the_journal_of_a_lockless_run_that_may_be_alive(site):
    options = ["--shield", "--state-dir", site.state_dir]
    running = site.supervise(site.engine, *APPLY, "-lock=false", options=options)
    running.wait_for("time_sleep.slow: Creating...")
    until(lambda: any("slow" in one.read_text() for one in site.state_dir.glob("runs/*.journal")))
    recovering.kill_container(running)
    on_another_node(site, silent_for=600)  # "may only be frozen or cut off"
    code, output = recovering.recover(site)[:2]
    assert (code, len(site.records())) == (1, 1), output


@pytest.mark.parametrize(
    "text", ['exec "$ENGINE" "$@" -concise', 'TF_CLI_ARGS_apply=-concise exec "$ENGINE" "$@"']
)
def test_a_concise_that_a_wrapper_adds_is_a_gap(make_site, text):
    site = make_site("tofu").init()
    site.put_on_path(wrappers.script(site, text))
    running = site.supervise("tofu", *APPLY, options=["--shield", "--unlock=safe"])
    crash(running.wait_for("read the lock's ID"))
    assert (site.verdict()["lock"], site.verdict()["untracked"]["complete"]) == ("kept", False)

"""Stops by the real go-task, Nomad and act."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from lab.enclosure import enclosed
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until

ROOT = Path(__file__).parents[2]
LINE = f"terraform {' '.join(APPLY)}"
STEP = '          terraform apply -input=false -auto-approve\n          touch "$NEXT"\n'
deepest = pytest.mark.only_from("all")


@pytest.fixture
def site(make_site):
    site = make_site().init().with_defaults()
    site.env |= {"TFINIT_VERBOSE": "1", "NEXT": str(site.root / "next-step")}
    return site


def assert_cancelled(site):
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert not Path(site.env["NEXT"]).exists()


TASKS = {
    "two steps": {"cmds": [LINE, 'touch "$NEXT"']},
    "a step that ignores errors": {"cmds": [{"cmd": LINE, "ignore_error": True}]},
    "a next stack after such a step": {
        "cmds": [{"cmd": LINE, "ignore_error": True}, "terraform -chdir=$OTHER apply -auto-approve"]
    },
}
GOES_ON = pytest.param(
    {"cmds": [{"cmd": LINE, "ignore_error": True}, 'touch "$NEXT"']},
    id="any other step after it",
    marks=pytest.mark.xfail(strict=True, reason="go-task only logs a signal, and then goes on"),
)


@pytest.mark.parametrize("task", [*(pytest.param(TASKS[one], id=one) for one in TASKS), GOES_ON])
def test_a_cancelled_go_task_fails_and_takes_no_next_step(site, make_site, task):
    other = make_site(seconds=0).init()
    tasks = {"version": "3", "tasks": {"default": task}}
    (site.folder / "Taskfile.yml").write_text(yaml.safe_dump(tasks))
    running = site.supervise(tool("task"), env={"OTHER": str(other.folder)}).holding()
    assert (running.signal().wait() != 0, running.interrupts()) == (True, 1)
    assert (other.backend.lock(), other.saved()) == (None, set())
    assert_cancelled(site)


NOMAD = """
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
client {
  cpu_total_compute = 1000
  options = {
    "driver.allowlist"      = "raw_exec"
    "fingerprint.allowlist" = "arch,cpu,host,memory,network,nomad,signal,storage"
  }
}
"""


@deepest
@pytest.mark.parametrize("kill_signal", ["SIGINT", "SIGTERM"])
def test_nomad_stops_a_job(site, minio, kill_signal):
    (site.root / "agent.hcl").write_text(NOMAD)
    script = f'trap : INT TERM; cd {site.folder}; {LINE} && touch "$NEXT"; true'
    config = {"command": TFINIT, "args": ["--grace=20s", "--", "sh", "-c", script]}
    task = {"Name": "apply", "Driver": "raw_exec", "Config": config, "Env": site.env}
    task |= {"KillSignal": kill_signal, "KillTimeout": 20 * 10**9}
    job = {"ID": "apply", "Type": "batch", "TaskGroups": [{"Name": "apply", "Tasks": [task]}]}
    (site.root / "job.json").write_text(json.dumps({"Job": job}))
    agent = tool("nomad"), "agent", "-dev", f"-config={site.root}/agent.hcl"
    with enclosed(
        site, urlsplit(minio.url).port, *agent, f"-data-dir={site.root}/nomad"
    ) as running:
        running.wait_for("node registration complete")

        def nomad(*words):
            inside = "nsenter", f"--target={running.main.pid}", "--net", tool("nomad")
            return subprocess.check_output([*inside, *words], env=site.env, text=True)

        def log():
            return "".join(one.read_text() for one in site.root.glob("nomad/**/logs/apply.std*.0"))

        def ends():
            (allocation,) = json.loads(nomad("job", "allocs", "-json", "apply"))
            events = allocation["TaskStates"]["apply"]["Events"]
            return [event for event in events if event["Type"] == "Terminated"]

        nomad("job", "run", "-detach", "-json", site.root / "job.json")
        until(lambda: MID_APPLY in log() and "read the lock's ID" in log(), running.output)
        nomad("job", "stop", "-detach", "apply")
        (end,) = until(ends, log)
        assert end["ExitCode"] == 128 + signal.Signals[kill_signal], log()
        until(lambda: "time_sleep.slow was cut off" in log(), log)
        assert log().count("Interrupt received") == 1
    assert_cancelled(site)


@pytest.fixture(scope="module")
def actions(tmp_path_factory):
    """act's options for our real action, which installs from wheels, and stand-ins for the rest."""
    folder = tmp_path_factory.mktemp("actions")
    shutil.copytree(ROOT / "src", folder / "ours/src")
    for name in ("action.yml", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "ours")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = *project["build-system"]["requires"], *project["project"]["dependencies"]
    download = sys.executable, "-m", "pip", "download", "--quiet", "-c", ROOT / "constraints.txt"
    subprocess.run([*download, "--dest", folder / "wheels", *needed], check=True)
    (folder / "idle").mkdir()
    idle = {"runs": {"using": "composite", "steps": [{"run": "true", "shell": "sh"}]}}
    (folder / "idle/action.yml").write_text(yaml.safe_dump(idle))
    steps = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())["jobs"]["apply"]
    used = [step["uses"] for step in steps["steps"] if "uses" in step]
    places = {one: folder / ("ours" if "tfinit" in one else "idle") for one in used}
    options = [f"--local-repository={one}={place}" for one, place in places.items()]
    return [*options, "--env=PIP_NO_INDEX=1", f"--env=PIP_FIND_LINKS={folder}/wheels"]


@deepest
@pytest.mark.xdist_group("act")
@pytest.mark.parametrize("is_cancelled", [False, True], ids=["to its end", "cancelled"])
def test_the_github_recipe_under_act(site, minio, actions, is_cancelled):
    site.resources["time_sleep"]["slow"]["create_duration"] = "300s" if is_cancelled else "0s"
    site.write()
    shutil.rmtree(site.folder / ".terraform")
    recipe = (ROOT / "examples/github-actions.yml").read_text()
    (site.root / "apply.yml").write_text(
        recipe.replace("run: terraform apply -input=false -auto-approve\n", f"run: |\n{STEP}")
    )
    (python := site.root / "python").mkdir()  # with no tfinit beside it
    (python / "python3").symlink_to(os.path.realpath(sys.executable))
    site.env["PATH"] = f"{Path(site.engine).parent}:{python}:/usr/bin:/bin"
    site.env["ACT_DISABLE_VERSION_CHECK"] = "1"
    act = [tool("act"), "push", f"--workflows={site.root}/apply.yml", *actions]
    act += ["--platform=ubuntu-latest=-self-hosted", "--container-daemon-socket=-"]
    act += ["--no-cache-server", "--artifact-server-addr=127.0.0.1", "--action-offline-mode"]
    with enclosed(site, urlsplit(minio.url).port, *act) as running:
        if is_cancelled:
            running.wait_for(MID_APPLY).wait_for("read the lock's ID")
            running.children()[0].send_signal(signal.SIGINT)
        assert (running.wait() != 0) == is_cancelled
    if is_cancelled:
        assert_cancelled(site)
        assert "time_sleep.slow was cut off" in running.output().partition("tfinit recover")[2]
    else:
        assert (site.backend.lock(), site.saved()) == (None, {"time_static", "time_sleep"})
        assert Path(site.env["NEXT"]).exists()

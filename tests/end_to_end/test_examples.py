"""The recipes in examples/ are valid."""

import configparser
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from lab import recovering, servers
from lab.pod import exec_in
from lab.sites import MID_APPLY, TFINIT
from lab.tools import tool
from tfinit.core.settings import parse_duration

EXAMPLES = Path(__file__).parents[2] / "examples"
MANIFESTS = sorted(EXAMPLES.glob("kubernetes/*.yaml"))


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_check_passes_each_manifest(tfinit, path):
    done = tfinit("check", "--json", path)
    assert (done.returncode, json.loads(done.stdout)["containers"]) == (0, 1), done.stdout


def test_a_real_api_server_accepts_the_built_in_kinds(server):
    url = server(servers.Kubernetes).url
    objects = [item for path in MANIFESTS for item in yaml.safe_load_all(path.read_text())]
    built_in = [item for item in objects if "." not in item["apiVersion"]]
    assert {item["kind"] for item in built_in} >= {"Job", "StatefulSet", "Pod"}
    for item in built_in:
        api = ("apis/" if "/" in item["apiVersion"] else "api/") + item["apiVersion"]
        target = f"{url}/{api}/namespaces/default/{item['kind'].lower()}s"
        target += "?dryRun=All&fieldValidation=Strict"
        assert servers.fetch(target, "POST", json.dumps(item).encode()), item["kind"]
        item["spec"]["noSuchField"] = 1
        assert not servers.fetch(target, "POST", json.dumps(item).encode())


@pytest.mark.parametrize(
    "path",
    [
        "github-actions.yml",
        "github-container.yml",
        "../.github/workflows/release.yml",
        "../.github/workflows/ci.yml",
    ],
)
def test_actionlint_accepts_the_workflow(path):
    done = subprocess.run([tool("actionlint"), EXAMPLES / path], stdout=-1)
    assert (done.returncode, done.stdout) == (0, b"")


def commands():
    workflow = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())
    job = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["apply"]
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES / "tfinit-apply.service")
    lines = [step.get("run", "") for step in workflow["jobs"]["apply"]["steps"]]
    lines += [*job["script"], *job["after_script"], unit["Service"]["ExecStart"]]
    lines.append(unit["Service"]["ExecStopPost"].removeprefix("-"))
    for line in lines:
        words = shlex.split(line.removeprefix("exec "))
        if words and Path(words[0]).name == "tfinit":
            yield words[1:]


def test_every_tfinit_command_in_the_ci_recipes_runs(make_site):
    site = make_site(seconds=0).init()
    (site.state_dir / "runs").mkdir(parents=True)
    folder = Path(site.link_engine("terraform")).parent
    env = {"PATH": f"{folder}:{site.env['PATH']}", "TFINIT_STATE_DIR": str(site.state_dir)}
    assert [site.start(TFINIT, *words, env=env).wait() for words in commands()] == [0] * 5


def test_systemd_accepts_the_unit(system_tool, tmp_path):
    unit = tmp_path / "apply.service"
    text = (EXAMPLES / "tfinit-apply.service").read_text()
    unit.write_text(text.replace("/usr/local/bin/tfinit", TFINIT))
    done = subprocess.run([system_tool("systemd-analyze"), "verify", unit], stdout=-1, stderr=-2)
    assert (done.returncode, b"apply.service" in done.stdout) == (0, False), done.stdout


def test_gitlabs_last_step_releases_from_a_new_container(site):
    job = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["apply"]
    site.put_on_path()
    env = {"TFINIT_STATE_DIR": str(site.state_dir), "TFINIT_VERBOSE": "1"}
    script = site.start("sh", "-c", job["script"][-1] + " -no-color; :", env=env, namespace=True)
    with open(f"/proc/{script.identified().main.pid}/ns/pid"):  # so that its number is not reused
        recovering.kill_container(script)
        last = site.start("sh", "-c", job["after_script"][0], env=env, namespace=True)
        assert (last.wait(), site.backend.lock()) == (0, None)


def test_gitlabs_last_step_and_its_artifacts_fit_inside_the_jobs_timeout():
    job = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["apply"]
    names = "RUNNER_SCRIPT_TIMEOUT", "RUNNER_AFTER_SCRIPT_TIMEOUT"
    script, after = (parse_duration(job["variables"][name]) for name in names)
    words = job["after_script"][0].split()
    assert parse_duration(words[words.index("--grace") + 1]) < after
    assert script + after < parse_duration(job["timeout"])


def test_githubs_last_step_stops_the_step_that_a_cancel_left_in_its_container(make_site):
    """A cancel ends only `docker exec`, so the step in the container gets no signal."""
    job = yaml.safe_load((EXAMPLES / "github-container.yml").read_text())["jobs"]["apply"]
    site = make_site().with_defaults()
    site.write()
    site.env |= {"TFINIT_STATE_DIR": str(site.state_dir), "TFINIT_VERBOSE": "1"}
    container = site.start("sh", "-c", "echo ready; exec tail -f /dev/null", namespace=True)
    container.wait_for("ready")

    def run(step):
        script = site.root / f"step-{len(site.started)}"
        script.write_text(f"cd {site.folder}\n{step['run']}\necho next line")
        shell = step.get("shell", job["defaults"]["run"]["shell"])
        return exec_in(site, container, *shlex.split(shell.format(script)))

    init, apply, last = [step for step in job["steps"] if "run" in step]
    assert run(init).wait() == 0
    applying = run(apply).wait_for(MID_APPLY).holding()
    cleaning = run(last)
    assert (cleaning.wait(), "time_sleep.slow" in cleaning.output()) == (1, True)
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert (applying.wait() != 0, applying.interrupts()) == (True, 1)
    assert "next line" not in applying.output()

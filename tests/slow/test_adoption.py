"""The recipes for GitHub Actions and for a laptop, carried out as written."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lab.sites import APPLY, MID_APPLY
from lab.terminal import Terminal
from lab.waiting import until

pytestmark = pytest.mark.only_from("pairs")

ROOT = Path(__file__).parents[2]


def install_action(site):
    """As at the start of a job, whose RUNNER_TEMP is new."""
    shutil.rmtree(temp := site.root / "temp", ignore_errors=True)
    temp.mkdir()
    files = {name: temp / name for name in ("GITHUB_PATH", "GITHUB_ENV")}
    env = os.environ | files | {"RUNNER_TEMP": temp, "GITHUB_ACTION_PATH": ROOT}
    env |= {"XDG_STATE_HOME": site.root / "kept", "GITHUB_REPOSITORY": "team/infra"}
    (install,) = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    subprocess.run(["bash", "-eo", "pipefail", "-c", install["run"]], env=env, check=True)
    site.env["PATH"] = f"{files['GITHUB_PATH'].read_text().strip()}:/usr/bin:/bin"
    site.env |= dict([files["GITHUB_ENV"].read_text().strip().split("=")])
    assert (temp / "tfinit/state").samefile(site.env["TFINIT_STATE_DIR"])  # the example uploads it
    site.put_on_path()


def test_the_next_job_on_that_runner_is_refused_after_a_cancel_in_a_create(site):
    install_action(site.with_defaults())
    site.start("tfinit", "-v", "terraform", *APPLY).holding().signal().wait()
    install_action(site)
    retry = site.start("tfinit", "terraform", *APPLY)
    until(lambda: retry.popen.poll() is not None or MID_APPLY in retry.output())
    assert retry.popen.poll() == 125


def test_the_action_installs_and_the_shell_line_survives_a_cancel(site):
    install_action(site)
    job = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())["jobs"]["apply"]

    def run(step):
        (script := site.root / "step").write_text(step["run"] + "\necho next line")
        shell = "bash -e {0}" if "shell" in step else job["defaults"]["run"]["shell"]
        return site.start(*shlex.split(shell.format(script)))

    init, apply, recover = [step for step in job["steps"] if "run" in step]
    assert run(init).wait() == 0
    running = run(apply).wait_for(MID_APPLY)
    providers = running.freeze_providers()
    running.signal(signal.SIGINT).wait_for("Interrupt received")
    running.signal(signal.SIGTERM).signal(signal.SIGKILL).wait()
    last = run(recover).wait_for("waiting for")
    for provider in providers:
        provider.resume()
    assert last.wait() == 0, last.output()
    assert (site.backend.lock(), "time_static" in site.saved()) == (None, True)
    assert (running.interrupts(), "next line" in running.output()) == (1, False)


@pytest.mark.parametrize(("installer", "shell"), [("pipx", "bash"), ("uv", "zsh")])
def test_a_laptop_gets_the_shield_and_keeps_its_completion(site, system_tool, installer, shell):
    system_tool(shell)
    text = (ROOT / "docs/setup.md").read_text().partition("## On a laptop")[2]
    install, link = re.search(r"(?s)```sh\n(.*?)```", text)[1].splitlines()
    home, tools = site.root, Path(sys.executable).parent
    command = install.partition(" # or: ")[2 if installer == "uv" else 0]
    env = {k: v for k, v in os.environ.items() if not k.startswith("XDG_")} | {"HOME": str(home)}
    env |= {"PATH": f"{tools}:{env['PATH']}", "UV_PYTHON": sys.executable, "UV_NATIVE_TLS": "1"}
    subprocess.run(["sh", "-ec", f"{command}\n{link}"], cwd=ROOT, env=env, check=True)

    # What `terraform -install-autocomplete` writes. That ignores HOME, so it must not be run.
    start = "autoload -U compinit bashcompinit; compinit -u; bashcompinit\n" * (shell == "zsh")
    (home / f".{shell}rc").write_text(
        f"{start}complete -o nospace -C $(command -v terraform) terraform\n"
    )
    site.env["PATH"] = f"{home}/.local/bin:{Path(site.engine).parent}:/usr/bin:/bin"
    terminal = Terminal(site)
    try:
        terminal.enter(f"exec {shell} -i")
        terminal.enter("echo ready$((6 * 7))").wait_for("ready42")
        terminal.enter("TFINIT_VERBOSE=1; export TFINIT_VERBOSE")
        terminal.enter("terraform appl\t -auto-approve -no-color").holding()
    finally:
        terminal.close()

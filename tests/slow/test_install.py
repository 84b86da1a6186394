"""Installing tfinit as a user would."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab.sites import TFINIT

pytestmark = pytest.mark.only_from("pairs")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    def run(*argv, cwd=tmp_path):
        return subprocess.run(argv, cwd=cwd, check=True, stdout=-1, text=True).stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=lab", "-c", "user.email=lab@example.com"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
            run("git", *command, cwd=copy)
        requirement = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(*pip, "--python", "venv/bin/python", "install", requirement)
    shutil.rmtree(copy)
    assert run("venv/bin/tfinit", "-q", "echo", "script") == "script\n"
    assert run("venv/bin/python", "-m", "tfinit", "--version") == run(TFINIT, "--version")

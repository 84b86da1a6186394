"""Dockerfile.runner, built with podman on stand-in bases, around a real apply."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from lab import janitor, tools
from lab.podman import private_podman
from lab.sites import APPLY, MID_APPLY
from lab.tools import tool
from lab.waiting import until

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.only_from("pairs"),
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("image"),
]


@pytest.fixture(scope="module")
def podman(system_tool, tmp_path_factory):
    with private_podman(system_tool) as podman:
        base, archive = (
            tools.HOME / "python-base.tar",
            tmp_path_factory.mktemp("image") / "image.tar",
        )
        if not base.exists():
            draft, packages = (
                base.with_name("draft.tar"),
                "--include=python3,python3-pip,python3-venv",
            )
            argv = [system_tool("mmdebstrap"), "-q", "--variant=apt", packages, "bookworm", draft]
            subprocess.run(argv, check=True)
            draft.rename(base)
        shutil.copy(base, archive)
        trusted = {"trusted.pem": os.environ.get("PIP_CERT") or _system_certificates()}
        path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        podman.load("python:lab", archive, trusted, "ENV PIP_CERT=/trusted.pem", path)
        podman.load("terraform:lab", archive, {"bin/terraform": tool("terraform")})
        podman.load("tofu:lab", archive, {"usr/local/bin/tofu": tool("tofu")})
        for tag, more in (("terraform", []), ("tofu", ["ENGINE_PATH=/usr/local/bin/tofu"])):
            bases = ["PYTHON_IMAGE=localhost/python:lab", f"ENGINE_IMAGE=localhost/{tag}:lab"]
            podman.build(f"runner:{tag}", ROOT / "Dockerfile.runner", ROOT, *bases, *more)
        yield podman


def _system_certificates():
    return ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"


def launch(podman, site, *command):
    """The site's directories are the container's volumes."""
    site.state_dir.mkdir(exist_ok=True)
    (site.root / "message").touch()
    subprocess.run(["chmod", "-R", "a+rwX", site.root], check=True)
    env = site.backend.env() | {"CHECKPOINT_DISABLE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"TFINIT_GRACE": "10s", "TFINIT_STATE_DIR": "/var/lib/tfinit", "TFINIT_VERBOSE": "1"}
    env |= {"PYTHONPATH": "/workspace"} | janitor.marks()
    volumes = {site.folder: "/workspace", site.state_dir: "/var/lib/tfinit"}
    volumes |= {site.root / "message": "/dev/termination-log"}
    return podman.run(
        "--detach",
        *(f"--env={name}={value}" for name, value in env.items()),
        *(f"--volume={outside}:{inside}" for outside, inside in volumes.items()),
        *(f"runner:{site.name}", *command),
    )


@pytest.fixture
def applying(podman, make_site, engine):
    site = make_site(engine).init()
    (link,) = site.folder.glob(".terraform/providers/*/*/*/*/linux_*[0-9]")
    provider = link.resolve()
    link.unlink()
    shutil.copytree(provider, link)
    (site.folder / "click.py").write_text("raise SystemExit('PYTHONPATH shadowed a module')")
    container = launch(podman, site, "sh", "-c", f"{engine} {' '.join(APPLY)}; echo done")

    def log():
        return podman("logs", container)

    until(lambda: MID_APPLY in log() and "holding its lock" in log(), log)
    return site, container


def test_stop(podman, applying):
    site, container = applying
    podman("stop", "--time=10", container)
    assert podman("wait", container) == "143"
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert "lock free" in (site.root / "message").read_text()


def test_prestop(podman, applying):
    site, container = applying
    podman("exec", container, "tfinit", "prestop")
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert podman("wait", container) == "143"


def test_kill_and_recovery_from_the_volume(podman, applying):
    site, container = applying
    until(lambda: json.loads(site.records()[0].read_text())["run"]["lock_id"])
    podman("kill", container)
    assert podman("wait", container) == "137"
    assert site.backend.lock()
    retry = launch(podman, site, site.name, *APPLY)
    assert podman("wait", retry) == "125", podman("logs", retry)
    (run_id,) = set(re.findall(r"--accept (\w+)", podman("logs", retry)))
    accept = launch(podman, site, "tfinit", "recover", "--accept", run_id)
    assert podman("wait", accept) == "0", podman("logs", accept)
    assert "lock released" in podman("logs", accept)
    successor = launch(podman, site, site.name, "plan")
    assert podman("wait", successor) == "0", podman("logs", successor)


def test_what_the_image_holds(podman, make_site):
    script = """
        git --version && ssh -V && test -s /etc/ssl/certs/ca-certificates.crt
        ls /opt/tfinit/lib/*/site-packages/tfinit/__pycache__/__main__.*.pyc
        ! command -v tofu
    """
    container = launch(podman, make_site(), "sh", "-ec", script)
    assert podman("wait", container) == "0", podman("logs", container)
    assert podman("inspect", "--format={{.Config.User}}", "runner:terraform") == "65532"


@pytest.mark.parametrize(
    "file",
    [ROOT / "Dockerfile.runner", ROOT / "binary/Dockerfile", *ROOT.glob("examples/images/*")],
    ids=lambda path: path.name,
)
def test_hadolint_finds_nothing(file):
    done = subprocess.run([Path(sys.executable).with_name("hadolint"), file], stdout=-1)
    assert (done.returncode, done.stdout) == (0, b"")

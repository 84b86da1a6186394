"""Dockerfile.runner, built with podman on stand-in bases, around a real apply."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from lab import janitor, tools
from lab.sites import APPLY, MID_APPLY
from lab.tools import tool
from lab.waiting import until

ROOT = Path(__file__).parents[2]
LOCKED_DOWN = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--user=4321:0"]

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("image")]


class Podman:
    """With storage and mounts of its own, so that it leaves nothing on the machine."""

    def __init__(self, folder):
        hybrid = "/sys/fs/cgroup/unified"  # crun refuses hybrid cgroups
        script = f"if mountpoint -q {hybrid}; then umount {hybrid}; fi; echo; exec cat"
        self.holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script], stdin=-1, stdout=-1
        )
        self.holder.stdout.readline()
        self.argv = [
            "nsenter",
            f"--target={self.holder.pid}",
            "--mount",
            "podman",
            "--runtime=crun",
        ]
        self.argv += [f"--{name}={folder}/{name}" for name in ("root", "runroot", "tmpdir")]
        self.argv += ["--cgroup-manager=cgroupfs", "--events-backend=none"]

    def __call__(self, *arguments, check=True):
        done = subprocess.run([*self.argv, *map(str, arguments)], stdout=-1, stderr=-2, text=True)
        assert done.returncode == 0 or not check, done.stdout
        return done.stdout.strip()

    def load(self, name, archive, files, *changes):
        with tarfile.open(archive, "a", dereference=True) as tar:
            for inside, source in files.items():
                tar.add(source, inside)
        self("import", *(f"--change={change}" for change in changes), archive, name)
        os.unlink(archive)

    def close(self):
        self("rm", "--all", "--force", "--time=0", check=False)
        self.holder.communicate()


@pytest.fixture(scope="module")
def podman(system_tool):
    for name in ("podman", "crun", "mmdebstrap"):
        system_tool(name)
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the image is built as root")
    base = tools.HOME / "python-base.tar"
    if not base.exists():
        draft = base.with_name("draft.tar")
        packages = "--include=python3,python3-pip,python3-venv"
        subprocess.run(
            ["mmdebstrap", "-q", "--variant=apt", packages, "bookworm", draft], check=True
        )
        draft.rename(base)
    with tempfile.TemporaryDirectory(prefix="lab-") as folder:
        podman, archive = Podman(folder), f"{folder}/image.tar"
        try:
            shutil.copy(base, archive)
            trusted = {"trusted.pem": os.environ.get("PIP_CERT") or _system_certificates()}
            path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
            podman.load("python:lab", archive, trusted, "ENV PIP_CERT=/trusted.pem", path)
            podman.load("terraform:lab", archive, {"bin/terraform": tool("terraform")})
            podman.load("tofu:lab", archive, {"usr/local/bin/tofu": tool("tofu")})
            for tag, more in (("terraform", []), ("tofu", ["ENGINE_PATH=/usr/local/bin/tofu"])):
                bases = ["PYTHON_IMAGE=localhost/python:lab", f"ENGINE_IMAGE=localhost/{tag}:lab"]
                podman(
                    *(
                        "build",
                        "--isolation=chroot",
                        "--pull=never",
                        "--layers",
                        f"--tag=runner:{tag}",
                    ),
                    *(f"--build-arg={argument}" for argument in bases + more),
                    *("--file", ROOT / "Dockerfile.runner", ROOT),
                )
            yield podman
        finally:
            podman.close()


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
    return podman(
        *("run", "--detach", "--cgroups=disabled", "--network=host", *LOCKED_DOWN),
        *("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096", "--log-driver=k8s-file"),
        *(f"--env={name}={value}" for name, value in env.items()),
        *(f"--volume={outside}:{inside}" for outside, inside in volumes.items()),
        *(f"runner:{site.name}", *command),
    ).splitlines()[-1]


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
    until(lambda: json.loads(site.records()[0].read_text())["run"]["version"])
    podman("kill", container)
    assert podman("wait", container) == "137"
    assert site.backend.lock()
    successor = launch(podman, site, site.name, "plan")
    assert podman("wait", successor) == "0", podman("logs", successor)
    assert "lock released" in podman("logs", successor)


def test_what_the_image_holds(podman, make_site):
    script = """
        git --version && ssh -V && test -s /etc/ssl/certs/ca-certificates.crt
        ls /opt/tfinit/lib/*/site-packages/tfinit/__pycache__/__main__.*.pyc
        ! command -v tofu
    """
    container = launch(podman, make_site(), "sh", "-ec", script)
    assert podman("wait", container) == "0", podman("logs", container)
    assert podman("inspect", "--format={{.Config.User}}", "runner:terraform") == "65532"


@pytest.mark.parametrize("file", ["Dockerfile.runner", "examples/images/Dockerfile.alpine"])
def test_hadolint_finds_nothing(file):
    done = subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / file], stdout=-1)
    assert (done.returncode, done.stdout) == (0, b"")

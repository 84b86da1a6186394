"""The single file, and the recipes that put it into an image. `make test-binary` does the rest."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from lab import backends, janitor, roots, standins
from lab.podman import private_podman
from lab.sites import APPLY
from lab.waiting import until

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples/images"
SLOW = {"provisioner": {"local-exec": {"command": "sleep 300"}}, "depends_on": ["terraform_data.a"]}
# In place of the two servers: each finds its engine on PATH, and does not pass a signal on.
SERVER = "#!/bin/sh\ntrap : TERM\ntofu apply -auto-approve -no-color &\nwait\nwait\n"

pytestmark = [
    pytest.mark.only_from("pairs"),
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("binary"),
]


def build(folder, *options):
    argv = [sys.executable, "-m", "binary.build", "--into", folder, *options]
    subprocess.run(argv, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory, system_tool, pytestconfig):
    if pytestconfig.getoption("depth") == "all":
        system_tool("aarch64-linux-gnu-gcc")
        return build(tmp_path_factory.mktemp("dist"))
    native = subprocess.check_output([system_tool("dpkg"), "--print-architecture"], text=True)
    return build(tmp_path_factory.mktemp("dist"), "--only", native.strip())


@pytest.fixture(scope="module")
def podman(system_tool, dist, tmp_path_factory):
    system_tool("busybox"), system_tool("musl-ldd")
    with private_podman(system_tool) as podman:
        podman.build("tfinit:lab", ROOT / "binary/Dockerfile", dist)
        for number, kind in enumerate(roots.KINDS):
            roots.make(root := tmp_path_factory.mktemp("root"), kind)
            for name in ("tf-runner", "docker-entrypoint.sh"):
                (root / "bin" / name).write_text(SERVER)
                (root / "bin" / name).chmod(0o755)
            with tarfile.open(archive := f"{root}.tar", "w") as tar:
                root.chmod(0o755)
                tar.add(root, ".")
            podman.load(f"root{number}:lab", archive, {}, "ENV PATH=/usr/local/bin:/bin")
        yield podman


def image_from(podman, recipe, kind):
    base = f"root{roots.KINDS.index(kind)}"
    bases = ["TFINIT=localhost/tfinit:lab", f"BASE=localhost/{base}:lab"]
    podman.build(tag := f"{base}:{recipe}", RECIPES / f"Dockerfile.{recipe}", RECIPES, *bases)
    return tag


def applying(podman, site, *arguments):
    """A container whose first resource is done, and whose lock's ID is known."""
    site.resources = {"terraform_data": {"a": {}, "b": SLOW}}
    site.init()
    (site.folder / "click.py").write_text("raise SystemExit('PYTHONPATH shadowed a module')")
    subprocess.run(["chmod", "-R", "a+rwX", site.root], check=True)
    env = site.backend.env() | {"CHECKPOINT_DISABLE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"TFINIT_VERBOSE": "1", "HOME": "/tmp"} | roots.HOSTILE | janitor.marks()
    env.pop("SSL_CERT_FILE", None)
    container = podman.run(
        *("--detach", f"--volume={site.folder}:/workspace", "--workdir=/workspace"),
        *(f"--env={name}={value}" for name, value in env.items()),
        *arguments,
    )
    until(
        lambda: "read the lock's ID" in podman("logs", container), lambda: podman("logs", container)
    )
    return container


@pytest.mark.only_from("all")
def test_two_builds_are_identical_and_say_what_is_inside(dist, tmp_path):
    assert (build(tmp_path) / "SHA256SUMS").read_text() == (dist / "SHA256SUMS").read_text()
    sums = dict(line.split()[::-1] for line in (dist / "SHA256SUMS").read_text().splitlines())
    assert {"tfinit-linux-amd64", "tfinit-linux-arm64"} < sums.keys()
    for name, digest in sums.items():
        assert hashlib.sha256((dist / name).read_bytes()).hexdigest() == digest
    for word in ("click ", "structlog ", "libc6-dev:arm64 ", "libssl-dev:amd64 "):
        assert word in (dist / "CONTENTS").read_text()
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in (dist / "NOTICES").read_text()


@pytest.mark.only_from("all")
def test_the_arm64_file_runs_on_an_emulator(dist, system_tool, start):
    program = system_tool("qemu-aarch64-static"), dist / "tfinit-linux-arm64"
    running = start(*program, "-v", "sh", "-c", "trap 'exit 7' TERM; echo ready; sleep 600 & wait")
    assert running.wait_for("ready").signal().wait() == 7


def test_the_command_gets_the_environment_and_the_mask_unchanged(dist, start):
    env = roots.HOSTILE | {"LD_PRELOAD": None, "LC_ALL": "C", "ODD": os.fsdecode(b"\xff")}
    before = ["env", "--block-signal=USR1", "--ignore-signal=USR2", "LAB_RUN="]
    for command in (["env"], ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]):
        pair = [start(*before, *init, *command, env=env) for init in ([], [dist / "tfinit"])]
        assert [one.wait() for one in pair] == [0, 0]
        assert pair[0].log.read_bytes() == pair[1].log.read_bytes()


@pytest.mark.parametrize("fd", [0, 1, 2])
def test_a_directory_as_a_standard_stream_is_the_commands(dist, start, tmp_path, fd):
    script = f"exec {dist}/tfinit sh -c '[ -d /dev/fd/{fd} ] && exit 7' {fd}<{tmp_path}"
    running = start("sh", "-c", script)
    assert (running.wait(), running.output()) == (7, "")


@pytest.fixture
def without_dev(dist, start):
    """Starts the single file as PID 1, with an empty /dev."""
    setup = "sh", "-c", 'mount -t tmpfs none /dev && exec "$@"', "-", dist / "tfinit"
    return lambda *words, start=start: start(*setup, *words, namespace=True)


def test_with_no_dev_null_the_command_runs_and_finds_its_closed_input_closed(without_dev, dist):
    inner = f"exec {dist}/tfinit sh -c '[ -e /proc/self/fd/0 ] || exit 7' <&-"
    running = without_dev("sh", "-c", inner)
    assert (running.wait(), running.output()) == (7, "")


@pytest.mark.only_from("all")
def test_with_no_dev_null_an_apply_is_stopped(without_dev, site):
    running = without_dev("-v", site.engine, *APPLY, start=site.start).holding()
    assert running.canaries()
    assert (running.signal().wait(), running.interrupts()) == (1, 1)
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})


def test_with_no_dev_null_the_hook_runs(without_dev):
    running = without_dev("--hook=echo ran", "true")
    assert (running.wait(), running.output()) == (0, "ran\n")


@pytest.mark.parametrize("kind", roots.KINDS)
def test_it_stops_an_apply_as_pid_1_with_any_uid_in_a_read_only_root(podman, make_site, kind):
    site = make_site()
    container = applying(podman, site, image_from(podman, "terraform", kind), *APPLY)
    podman("stop", "--time=30", container)
    assert podman("wait", container) == "1"
    assert (site.backend.lock(), site.saved()) == (None, {"terraform_data"})


def test_tofu_controllers_runner_with_the_shield(podman, make_site):
    site = make_site("tofu")
    container = applying(podman, site, image_from(podman, "tofu-controller", "musl"))
    kill = (
        'for p in /proc/[0-9]*; do read n <$p/comm && [ "$n" = tofu ] && kill -9 ${p#/proc/}; done'
    )
    podman("exec", container, "sh", "-c", kill, check=False)
    podman("wait", container)
    assert "created but not in the state: terraform_data.a" in podman("logs", container)
    assert "it stops a retry that would not be safe" in podman("logs", container)
    assert site.backend.lock()


def test_a_stock_atlantis_gets_it_from_an_init_container(podman, make_site):
    manifest = yaml.safe_load((ROOT / "examples/kubernetes/atlantis.yaml").read_text())
    pod, site = manifest["spec"]["template"]["spec"], make_site("tofu")

    def options(container):
        mounts = [(site.root / one["name"], one["mountPath"]) for one in container["volumeMounts"]]
        for outside, _ in mounts:
            outside.mkdir(exist_ok=True)
            outside.chmod(0o777)
        volumes = [f"--volume={outside}:{inside}" for outside, inside in mounts]
        return [*volumes, f"--entrypoint={json.dumps(container['command'])}"]

    for _ in range(2):  # a pod's init containers can run again
        podman.run("--rm", *options(pod["initContainers"][0]), "tfinit:lab")
    assert os.readlink(site.root / "tools/shims/tofu") == "../tfinit"
    (server,) = pod["containers"]
    container = applying(
        podman, site, "--env=TFINIT_DRAIN=1s", *options(server), "root1:lab", *server["args"]
    )
    assert list((site.root / "data").glob("tfinit/runs/*.journal"))
    podman("stop", "--time=30", container)
    assert (site.backend.lock(), site.saved()) == (None, {"terraform_data"})


def test_installed_shims_work_and_a_bad_place_is_named(dist, start, tmp_path, make_site):
    assert start(dist / "tfinit", "--install", "tools").wait() == 0
    site = make_site(seconds=0).init()
    site.put_on_path(), site.put_on_path(tmp_path / "tools/shims/terraform")
    running = site.start("terraform", *APPLY, env={"TFINIT_VERBOSE": "1"})
    assert (running.wait(), "found an engine" in running.output()) == (0, True)
    refused = start(dist / "tfinit", "--install", "tools/tfinit/below")
    assert refused.wait() == 125
    assert f"cannot write to {tmp_path}/tools/tfinit/below" in refused.output()


def test_a_copy_under_the_engines_name_is_not_taken_for_one(dist, site):
    (copy := site.root / "terraform").write_bytes((dist / "tfinit").read_bytes())
    copy.chmod(0o755)
    site.put_on_path()
    running = site.supervise(copy, *APPLY).identified()
    assert (running.signal().wait(), running.interrupts()) == (1, 1)
    assert (site.verdict()["executable"], site.backend.lock()) == (site.engine, None)


@pytest.mark.parametrize("bundle", ["/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt"])
def test_an_https_probe_finds_the_images_certificates(podman, make_site, bundle):
    with standins.HttpState("gitlab") as server:
        site = make_site(backend=backends.Http(server))
        server.certificate.chmod(0o644)
        del site.config["client_ca_certificate_pem"]
        site.env["SSL_CERT_FILE"] = str(server.certificate)  # for `init`, outside the image
        image, volume = image_from(podman, "terraform", "no libc"), f"{server.certificate}:{bundle}"
        container = applying(podman, site, f"--volume={volume}", image, *APPLY)
        podman("stop", "--time=30", container)
        assert "lock free" in podman("logs", container)


def test_under_another_name_it_is_still_the_tfinit_above_the_shield(dist, make_site):
    site = make_site(seconds=0).init()
    site.put_on_path()
    init, env = shutil.copy(dist / "tfinit", site.root / "tini"), {"TFINIT_HOOK": "echo hook-ran"}
    running = site.start(init, "--shield", "terraform", *APPLY, env=env, namespace=True)
    assert (running.wait(), running.output().count("hook-ran")) == (0, 1)


def test_check_reads_a_manifest_that_windows_saved(dist, start, tmp_path):
    job = (ROOT / "examples/kubernetes/job.yaml").read_bytes()
    (tmp_path / "job.yaml").write_bytes(b"# caf\xe9\n" + job)
    assert start(dist / "tfinit", "check", "job.yaml").wait() == 0

"""Every backend's lock, with each engine."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab import backends, standins
from lab.backends import NAMED, NAMELESS
from lab.sites import APPLY, ENGINES, TFINIT

pytestmark = pytest.mark.promise(5)


def matrix(kinds):
    """Terraform 1.5 has no S3 lock file, and an Azure client that the stand-in does not serve."""
    old = [("terraform-1.5", kind) for kind in kinds if not kind.startswith(("s3", "azurerm"))]
    return [(engine, kind) for engine in ENGINES for kind in kinds] + old


@pytest.mark.each_kernel
@pytest.mark.every_backend
@pytest.mark.parametrize(("engine", "kind"), matrix(NAMED + NAMELESS))
def test_a_killed_runs_lock_is_released(make_site, engine, kind):
    site = make_site(engine, kind).init()
    running = site.supervise().holding()
    lock = site.backend.lock()
    running.freeze_providers()  # or one that logs dies with the engine, and shows nothing
    running.engine.kill()
    running.wait()
    assert lock
    assert (site.verdict()["lock"], site.verdict()["lock_id"]) == ("released", lock)
    assert site.backend.lock() is None


@pytest.mark.parametrize(("engine", "kind"), matrix([*NAMED, *NAMELESS, "pg"]))
def test_a_stopped_run_is_found_to_have_unlocked(make_site, engine, kind):
    site = make_site(engine, kind).init()
    site.supervise().holding().signal().wait()
    assert (site.verdict()["lock"], site.stopped_well()) == ("free", True)
    assert site.backend.lock() is None
    assert "time_static" in site.saved()


@pytest.mark.every_backend
@pytest.mark.parametrize(("engine", "kind"), matrix(NAMED + NAMELESS))
def test_a_twins_lock_stays_when_our_waiting_run_is_killed(make_site, engine, kind):
    site = make_site(engine, kind).init()
    site.twin().wait_for("time_sleep.slow: Creating")
    lock = site.backend.lock()
    running = site.supervise(site.engine, *APPLY, "-lock-timeout=5m").wait_for("Acquiring state")
    running.wait_for("found an engine").engine.kill()
    running.wait()
    names_holder = kind not in ("http-gitlab", *NAMELESS)
    assert site.verdict()["lock"] == ("foreign" if names_holder else "unknown")
    assert site.backend.lock() == lock


@pytest.mark.each_kernel
@pytest.mark.every_backend
@pytest.mark.parametrize(("engine", "kind"), matrix(["local", "pg"]))
def test_a_lock_that_dies_with_the_engine_needs_no_release(make_site, engine, kind):
    site = make_site(engine, kind).init()
    running = site.supervise().holding()
    running.engine.kill()
    running.wait()
    assert site.verdict()["lock"] == "free"
    site.run("plan", "-lock-timeout=10s")


@pytest.mark.parametrize("kind", ["consul", "kubernetes", "dynamodb"])
def test_a_workspaces_lock_is_released(make_site, engine, kind):
    site = make_site(engine, kind).init()
    site.run("workspace", "new", "blue")
    site.backend.workspace = "blue"
    running = site.supervise().holding()
    assert site.backend.lock()
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_one_half_of_a_double_lock_is_released(make_site, engine, minio):
    site = make_site(engine, "s3+dynamodb").init()
    running = site.supervise().holding()
    minio.s3.delete_object(Bucket="state", Key=site.backend.key + ".tflock")
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


@pytest.mark.parametrize("kind", ["s3", "consul", "http-strict"])
def test_the_manual_command_releases_a_kept_lock(make_site, kind, system_tool):
    site = make_site("terraform", kind)
    site.folder = site.folder.rename(site.root / "it's $(a) dir")
    running = site.init().supervise(options=["--unlock=never"]).holding()
    running.engine.kill()
    running.wait()
    verdict = site.verdict()
    assert (verdict["lock"], verdict["lock_id"]) == ("kept", site.backend.lock())
    assert verdict["portable_command"] in running.output()
    if verdict["portable_command"].startswith("curl"):
        system_tool("curl")
    subprocess.run(
        ["sh", "-c", verdict["manual_command"]], env=site.env, input=b"yes\n", check=True
    )
    assert site.backend.lock() is None


@pytest.mark.parametrize("kind", NAMELESS)
def test_a_lock_with_no_holder_is_never_released_by_a_later_recovery(make_site, kind):
    site = make_site("terraform", kind).init()
    running = site.supervise(options=["--state-dir", site.state_dir]).holding()
    running.main.kill()
    running.wait()
    recover = site.start(TFINIT, "recover", "--state-dir", site.state_dir)
    assert recover.wait() == 1
    assert f"force-unlock {site.backend.lock()}" in recover.output()
    assert site.backend.lock()


@pytest.mark.parametrize("kind", NAMELESS)
def test_a_stop_whose_upload_fails_is_reported_with_the_lock_that_it_keeps(make_site, kind):
    with standins.Cloud() as cloud:
        site = make_site(
            "terraform", {"remote": backends.Remote, "cloud": backends.Cloud}[kind](cloud)
        )
        running = site.init().supervise().holding()
        cloud.refuse_uploads = True
        running.signal().wait()
        assert site.verdict()["state"] == "errored"
        assert site.verdict()["lock"] == "unknown"
        assert site.backend.lock()


@pytest.mark.parametrize("kind", NAMELESS)
def test_a_lock_with_no_holder_is_never_released_after_a_failed_upload(make_site, kind):
    # Only a kill in mid-work shows such a lock to be ours, so only then does the upload decide.
    # The file is all that differs from test_a_killed_runs_lock_is_released.
    site = make_site("terraform", kind).init()
    running = site.supervise().holding()
    running.freeze_providers()
    (site.folder / "errored.tfstate").write_text("{}")
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.verdict()["state"]) == ("kept", "errored")
    assert site.backend.lock()


def test_an_unknown_backend_is_reported_and_left_to_the_hook(site):
    # No released engine has a backend that tfinit lacks, so a shell plays the engine.
    (site.folder / ".terraform/terraform.tfstate").write_text('{"backend": {"type": "future"}}')
    (site.folder / "apply").write_text("read line")
    shell = shutil.copy("/bin/sh", site.root / "terraform")
    hook = Path(__file__).parents[2] / "examples/hook.py"
    options = ["--hook", f"{sys.executable} {hook}"]
    running = site.supervise(shell, "apply", options=options, stdin=subprocess.PIPE)
    running.wait_for("found an engine").engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.verdict()["backend"]) == ("unknown", "future")
    line = f"ATTENTION future:/{site.folder}/default: lock unknown: tfinit does not know the future"
    assert line in running.output()

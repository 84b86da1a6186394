"""The ways in which people really call an engine. In each, a killed run's lock is released."""

import json
import os
import shutil
import subprocess

import pytest

from lab import wrappers
from lab.probing import kill
from lab.servers import KEY, SECRET
from lab.sites import APPLY, ENCRYPTION, MID_APPLY
from lab.waiting import until

LONG = pytest.mark.only_from("all")


def assert_released(site, running, after=MID_APPLY):
    running.wait_for(after).wait_for("holding its lock")
    lock = site.backend.lock()
    running.engine.kill()
    running.wait_for("tfinit: lock").wait_for("state ")
    assert lock
    assert "lock released" in running.output()
    assert site.backend.lock() is None


@pytest.mark.parametrize("selected", [True, False])
def test_a_workspace(each_site, selected):
    site = each_site
    site.run("workspace", "new", "blue")
    site.run("workspace", "select", "blue" if selected else "default")
    site.backend.workspace = "blue"
    running = site.supervise(env={} if selected else {"TF_WORKSPACE": "blue"})
    assert_released(site, running)
    running.wait()
    assert site.verdict()["workspace"] == "blue"
    assert site.run("workspace", "list").replace("*", "").split() == ["default", "blue"]


def test_chdir_with_a_data_directory(make_site, engine):
    site = make_site(engine)
    site.env["TF_DATA_DIR"] = "data"
    (site.folder / "work").mkdir()  # so that the path also exists from where it leads
    site.init()
    assert_released(site, site.supervise(site.engine, "-chdir=work", *APPLY, cwd=site.root))


def test_arguments_from_variables(each_site):
    env = {"TF_CLI_ARGS": "-no-color -lock=false", "TF_CLI_ARGS_apply": "-auto-approve"}
    command = each_site.engine, "apply", "-lock=true", "-lock-timeout", "30s"
    assert_released(each_site, each_site.supervise(*command, env=env))


@pytest.mark.parametrize("engine", ["terraform", "tofu", "terraform-1.5"])
def test_a_saved_plan_uses_its_own_backend(make_site, make_backend, engine):
    site = make_site(engine, "dynamodb").init()
    site.run("plan", "-out=plan")
    site.config = make_backend("dynamodb").config(engine)
    site.init("-reconfigure")
    assert_released(site, site.supervise(site.engine, "apply", "-no-color", "plan"))


def test_a_partial_configuration_with_the_credentials_in_it(make_site, engine):
    site = make_site(engine)
    for name in site.backend.env():
        del site.env[name]
    given = {"key": site.config.pop("key"), "access_key": KEY, "secret_key": SECRET}
    site.init(*(f"-backend-config={name}={value}" for name, value in given.items()))
    assert_released(site, site.supervise())


def test_credentials_that_only_the_engine_has(each_site):
    secrets = each_site.backend.env()
    script = (
        " ".join(f"{name}={value}" for name, value in secrets.items()) + f" {wrappers.SCRIPT}; :"
    )
    assert_released(
        each_site, each_site.supervise(*wrappers.shell(script), env=dict.fromkeys(secrets))
    )


@pytest.mark.parametrize("where", ["block", "variable", "helper"])
def test_credentials_on_a_relative_path(make_site, engine, where):
    site = make_site(engine)
    for name in site.backend.env():
        del site.env[name]
    (site.root / "keys").write_text(
        f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    )
    if where == "block":
        site.config["shared_credentials_files"] = ["../keys"]
    elif where == "variable":
        site.env["AWS_SHARED_CREDENTIALS_FILE"] = "../keys"
    else:
        answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
        (site.folder / "answer").write_text(json.dumps(answer))
        (site.root / "aws").write_text("[default]\ncredential_process = cat answer\n")
        site.env["AWS_CONFIG_FILE"] = "../aws"
    assert_released(site, site.init().supervise())


@pytest.mark.parametrize("kind", ["s3", "kubernetes"])
def test_opentofus_state_encryption(make_site, kind):
    site = make_site("tofu", kind)
    site.terraform["encryption"] = ENCRYPTION
    site.init().run("apply", "-auto-approve", "-target=time_static.done")
    assert b"encrypted_data" in site.backend.state()
    assert_released(site, site.supervise())


def with_encrypted_plan(site):
    site.terraform["encryption"] = ENCRYPTION | {"plan": ENCRYPTION["state"]}
    site.init().run("plan", "-out=plan")
    return site


def test_an_encrypted_plan_whose_lock_was_not_read_early_is_only_reported(make_site):
    site = with_encrypted_plan(make_site("tofu"))
    kill(site.supervise(site.engine, "apply", "-no-color", "plan", options=["--no-early-probe"]))
    assert site.verdict()["lock"] == "unknown"
    assert site.backend.lock() in site.verdict()["manual_command"]


@pytest.mark.parametrize(
    "kind", ["s3", *(pytest.param(kind, marks=LONG) for kind in ("gcs", "http-strict"))]
)
def test_an_encrypted_plan(make_site, kind):
    site = with_encrypted_plan(make_site("tofu", kind))
    running = site.supervise(site.engine, "apply", "-no-color", "plan").holding()
    assert_released(site, running.wait_for("read the lock's ID", timeout=10))


def test_an_encrypted_plan_for_another_backend_does_not_release_a_twin(make_site, make_backend):
    """The directory's lock fits the run in every way, and is a live run's."""
    site = with_encrypted_plan(make_site("tofu"))
    theirs = make_backend("s3")
    site.config = theirs.config("tofu")
    site.init("-reconfigure")
    os.mkfifo(gate := site.root / "gate.tfvars")
    command = site.engine, "apply", "-no-color", f"-var-file={gate}", "plan"
    running = site.supervise(*command).wait_for("found an engine")
    site.twin().wait_for(MID_APPLY)
    with open(gate, "w"):
        gate.unlink()  # the engine reads it again
        gate.touch()
    lock = theirs.lock()
    running.wait_for("probed the lock early (held=True").wait_for("Still creating")
    kill(running)
    assert (site.verdict()["lock"], theirs.lock()) == ("unknown", lock)
    assert site.backend.lock()


def test_terragrunts_cache_directory(make_site, engine):
    site = make_site(engine)
    site.write()
    assert_released(site, site.supervise(*wrappers.terragrunt(site)))


def test_a_directory_that_the_parent_removes(each_site):
    command = wrappers.controller(each_site, "drain")
    running = each_site.supervise(*command, env={"LAB_REMOVE": "1"}, cwd=each_site.folder)
    assert_released(each_site, running)
    until(lambda: not each_site.folder.exists())


@pytest.mark.parametrize("shim", ["script", "binary"])
def test_a_versioned_executable_behind_a_shim(each_site, shim):
    site = each_site
    real = site.link_engine(f"{site.name}_1.2.3")
    path = site.root / "bin" / site.name
    if shim == "script":  # as tfenv's
        path.write_text(f'#!/bin/sh\n{real} "$@"\nexit $?\n')
        path.chmod(0o755)
    else:  # as tenv's: a program with the engine's name, which passes its arguments on
        shutil.copy("/bin/sh", path)
        (site.folder / "apply").write_text(f'sleep 0.2; {real} apply "$@"; exit $?')
    running = site.supervise(path, *APPLY)
    assert_released(site, running)
    running.wait()
    assert site.verdict()["executable"] == real


def test_an_engine_killed_at_its_approval_prompt(each_site):
    running = each_site.supervise(each_site.engine, "apply", stdin=subprocess.PIPE)
    assert_released(each_site, running, after="Enter a value")


def test_an_engine_with_no_provider_killed_at_its_approval_prompt(make_site, engine):
    site = make_site(engine)
    site.resources = {"terraform_data": {"one": {}}}
    running = site.init().supervise(site.engine, "apply", stdin=subprocess.PIPE)
    assert_released(site, running, after="Enter a value")


def test_an_engine_with_no_provider_killed_in_a_provisioner(make_site, engine):
    site = make_site(engine)
    provisioner = {"local-exec": {"command": "echo begun; sleep 600"}}
    site.resources = {"terraform_data": {"one": {"provisioner": provisioner}}}
    running = site.init().supervise(namespace=False)
    assert_released(site, running, after="(local-exec): begun")
    running.wait()
    assert running.survivors() == []


@pytest.mark.parametrize(
    ("command", "state"),
    [
        (["plan"], "saved"),
        (["refresh"], "uncertain"),
        (["destroy", "-auto-approve"], "uncertain"),
        (["import", "time_static.done", "2020-01-01T00:00:00Z"], "uncertain"),
    ],
)
def test_other_commands(make_site, engine, command, state):
    site = make_site(engine)
    site.init()
    (provider,) = site.folder.glob(".terraform/providers/*/*/*/*/linux_*[0-9]")
    provider.unlink()  # in its place goes one that never answers
    provider.mkdir()
    stuck = provider / "terraform-provider-time"
    shutil.copy("/usr/bin/tac", stuck)
    (site.folder / ".terraform.lock.hcl").write_text(
        'provider "registry.terraform.io/hashicorp/time" {\n version = "0.13.1"\n}\n'
    )
    running = site.supervise(site.engine, *command, stdin=subprocess.PIPE)
    assert_released(site, running, after="found an engine")
    running.wait()
    assert site.verdict()["state"] == state


def test_a_user_with_no_passwd_entry(site):
    user = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    running = site.start(*user, "tfinit", "-v", site.engine, *APPLY, env={"USER": "ghost"})
    running.holding()
    assert site.backend.holder()["Who"].startswith(("ghost@", "@"))
    assert_released(site, running)


def test_an_engine_whose_environment_is_unreadable_is_still_interrupted(site):
    hidden = site.root / "terraform"
    shutil.copy(site.engine, hidden)
    hidden.chmod(0o111)  # a program that its user cannot read cannot be inspected either
    user = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    options = ["-v", "--report", site.report_file]
    running = site.start(
        *user, "tfinit", *options, *wrappers.shell(f"{hidden} {' '.join(APPLY)}; :")
    )
    running.wait_for(MID_APPLY).signal().wait()
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert site.verdict()["lock"] == "unknown"

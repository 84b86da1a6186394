"""A stop reaches every engine of its container once, and goes no further than its cause."""

import signal
import sys
import time

import pytest

from lab import wrappers
from lab.pod import exec_in, prestop
from lab.running import freeze, is_alive
from lab.sites import APPLY, MID_APPLY, TFINIT, patched
from lab.waiting import until

pytestmark = pytest.mark.promise(3)

GO = " ".join(APPLY)
# As a container runtime does, and nsenter does not: its child's pause is nothing to it.
RUNTIME = "import os, sys; os.waitpid(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"


def visit(site, running, script):
    argv = "--no-fork", sys.executable, "-c", RUNTIME, "sh", "-c", f"cd {site.folder}; {script}"
    return exec_in(site, running, *argv).wait_for(MID_APPLY)


@pytest.mark.each_kernel
@pytest.mark.parametrize("how", ["alone", "in a script", "under a tfinit", "behind a link"])
def test_an_engine_that_exec_started_is_stopped_with_the_container(site, how):
    running = site.supervise("sh", "-c", "echo ready; exec sleep 600").wait_for("ready")
    script = {
        "alone": f'exec "$ENGINE" {GO}',
        "in a script": f'"$ENGINE" {GO}; touch promoted',
        "under a tfinit": f'exec {TFINIT} "$ENGINE" {GO}',
        "behind a link": f"{site.shield()} {GO}; touch promoted",
    }[how]
    visitor = visit(site, running, script)
    assert running.signal().wait() == 143
    assert (site.backend.lock(), site.saved(), visitor.interrupts()) == (None, {"time_static"}, 1)
    assert "lock free" in running.output() and not (site.folder / "promoted").exists()


@pytest.mark.parametrize("end", ["SIGINT", "preStop", "the command exits"])
def test_however_the_container_ends(site, end):
    command = "sh", "-c", "trap 'exit 0' TERM INT USR1; echo ready; sleep 600 & wait"
    running = site.supervise(*command).wait_for("ready")
    visit(site, running, f'exec "$ENGINE" {GO}')
    if end == "preStop":
        prestop(site, running).wait()
    else:
        running.signal(signal.SIGINT if end == "SIGINT" else signal.SIGUSR1)
    assert running.wait() == 143
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})


def test_a_tfinit_that_exec_started_keeps_its_records_where_pid_1_does(site):
    options = ["--state-dir", site.state_dir]
    running = site.supervise("sh", "-c", "echo ready; exec sleep 600", options=options)
    visit(site, running.wait_for("ready"), f'exec {TFINIT} "$ENGINE" {GO}')
    until(lambda: list(site.root.glob("**/runs/*.json")))
    assert site.records()


def test_a_signal_that_only_asks_for_a_reload_leaves_it_alone(site):
    server = "trap 'echo reloaded' HUP; echo ready; while :; do sleep 600 & wait; done"
    running = site.supervise("sh", "-c", server).wait_for("ready")
    visit(site, running, f'exec "$ENGINE" {GO}')
    running.signal(signal.SIGHUP).wait_for("reloaded")
    assert "stopping" not in running.output() and site.backend.lock()


@pytest.mark.only_from("pairs")
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="only its output shows an interrupt")
def test_an_interrupt_that_it_has_had_from_its_user_counts(site):
    running = site.supervise("sh", "-c", "echo ready; exec sleep 600").wait_for("ready")
    visitor = visit(site, running, f'exec "$ENGINE" {GO}')
    visitor.freeze_providers()
    visitor.engine.send_signal(signal.SIGINT)
    visitor.wait_for("Interrupt received")
    running.signal().wait()
    assert visitor.interrupts() == 1


@pytest.mark.only_from("pairs")
def test_its_lock_is_released_if_it_is_stuck(site):
    # The drain gives the read of the lock's ID time on a machine that is busy with other tests.
    options = ["--grace=30s", "--reserve=21s", "--drain=6s"]
    running = site.supervise("sh", "-c", "echo ready; exec sleep 600", options=options)
    freeze(visit(site, running.wait_for("ready"), f'exec "$ENGINE" {GO}').engine)
    running.signal().wait()
    assert (site.backend.lock(), site.verdict()["lock"]) == (None, "released")


@pytest.mark.parametrize("how", ["the command", "shielded", "shielded, with -json"])
def test_an_interrupt_to_the_engines_own_pid_counts(each_site, how):
    site, script = each_site.with_defaults(), f"{each_site.name} {GO} {'-json' * ('json' in how)}"
    running = site.supervise(*([] if how == "the command" else wrappers.shell(f"{script}; true")))
    providers = running.holding().freeze_providers()
    running.engine.send_signal(signal.SIGINT)
    running.wait_for("Interrupt received").signal().wait_for("waiting for the engine")
    for provider in providers:
        provider.resume()
    running.wait()
    assert (running.interrupts(), site.verdict()["interrupts"]) == (1, 1)


@pytest.mark.parametrize("manner", ["interrupt", "kill"])
@pytest.mark.parametrize("source", ["--grace", "TFINIT_GRACE", "the platform", "no link"])
def test_the_cancel_of_one_job_does_not_have_the_pods_deadline(site, manner, source):
    site.put_on_path()
    variable = "ARGO_TERMINATION_GRACE_PERIOD_SECONDS" if "platform" in source else "TFINIT_GRACE"
    how = {"options": ["--grace=2s"]} if source == "--grace" else {"env": {variable: "2"}}
    job = ["interrupt", TFINIT, site.engine, *APPLY] if source == "no link" else [manner, site.name]
    running = site.supervise(*wrappers.caller(*job), **{"options": []} | how)
    providers = running.holding().freeze_providers()
    running.signal(signal.SIGUSR1).wait_for("caller: cancelled")
    until(lambda: time.monotonic() > running.signalled_at + 3)  # by then it would have been forced
    assert all(map(is_alive, providers))
    for provider in providers:
        provider.resume()
    until(lambda: site.backend.lock() is None)


HELM = """trap 'echo rolling back; (sleep 1; echo done; touch rolled-back) & exit' TERM
echo begun; while :; do echo working; sleep 0.02; done"""


@pytest.mark.parametrize("end", ["a stop", "a stop behind the shield", "a crash"])
def test_a_provisioners_child_is_asked_to_end_and_given_time(make_site, end):
    site = make_site().with_defaults()
    (site.folder / "helm").write_text(HELM)
    provisioner = {"local-exec": {"command": "sh helm; true"}}
    site.resources = {"terraform_data": {"release": {"provisioner": provisioner}}}
    command = wrappers.shell(f"terraform {GO}; true") if "shield" in end else []
    running = site.init().supervise(*command, options=["--grace=30s"])
    running.wait_for("(local-exec): begun").wait_for("read the lock's ID")
    running.engine.kill() if end == "a crash" else running.signal()
    running.wait()
    assert (site.folder / "rolled-back").exists()


SLOW_WALKS = """import os, types
from tfinit.engines import provisioners
from tfinit.system import tree
def below(root, *skip):
    found = tree.below(root, *skip)
    if root == os.getpid() and not os.path.exists("walked"):
        open("walked", "w").close()
        while any(info.name == "sh" and tree.alive(info.process) for info in found):
            time.sleep(0.01)
    return found
provisioners.tree = types.SimpleNamespace(**vars(tree) | {"below": below})"""


def test_so_is_one_whose_parent_forks_it_and_exits_while_tfinit_looks(make_site):
    site = make_site().with_defaults()
    helm = HELM.replace("echo rolling back;", "until [ -e walked ]; do sleep 0.02; done;")
    (site.folder / "helm").write_text(helm.replace("sleep 1;", "sleep 4;"))
    provisioner = {"local-exec": {"command": "sh helm; true"}}
    site.resources = {"terraform_data": {"release": {"provisioner": provisioner}}}
    running = site.init().supervise(options=["--grace=60s"], patch=SLOW_WALKS)
    running.wait_for("(local-exec): begun").wait_for("read the lock's ID").signal().wait()
    assert (site.folder / "walked").exists() and (site.folder / "rolled-back").exists()


def test_one_that_ignores_that_is_killed_in_time_for_the_release(make_site):
    site = make_site()
    provisioner = {"local-exec": {"command": "trap '' TERM; echo begun; sleep 600; true"}}
    site.resources = {"terraform_data": {"release": {"provisioner": provisioner}}}
    running = site.init().supervise(namespace=False).wait_for("read the lock's ID")
    running.wait_for("(local-exec): begun").signal().wait()
    assert (running.took < 10, running.survivors(), site.verdict()["lock"]) == (True, [], "free")


def test_a_fault_in_a_shield_that_is_pid_1_leaves_the_engine_its_output(site):
    patch = f"""import sys; sys.argv[0] = {site.shield()!r}
from tfinit.init.supervisor import Supervisor
Supervisor._on_signal = lambda *_: 1 / 0"""
    running = site.start(*patched(patch), *APPLY, namespace=True).wait_for(MID_APPLY)
    assert (running.signal().wait(), running.interrupts()) == (1, 1)
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})

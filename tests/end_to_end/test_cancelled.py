"""A cancelled run is no success and starts no further apply, whatever its command does."""

import signal
import subprocess
import sys

import pytest

from lab import wrappers
from lab.running import attempt
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until

pytestmark = pytest.mark.promise(4)

SHIELDED, BY_PATH = "terraform", '"$ENGINE"'
EITHER_WAY = pytest.mark.parametrize("called", [SHIELDED, BY_PATH], ids=["shielded", "by path"])
GO = " ".join(APPLY)
CARELESS = "trap 'echo cleaning up' EXIT INT TERM"


@pytest.fixture
def staging(make_site):
    return make_site().with_defaults().init()


@pytest.fixture
def prod(make_site):
    return make_site(seconds=0).init()


def is_untouched(site):
    return (site.saved(), site.backend.lock()) == (set(), None)


@EITHER_WAY
@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGINT to the group", "nested", "drained"])
def test_a_loop_with_a_trap_does_not_apply_its_next_stack(staging, prod, called, how):
    script = f"{CARELESS}; for d in . {prod.folder}; do {called} -chdir=$d {GO}; done; true"
    command = [TFINIT] * (how == "nested") + ["bash", "-c", script]
    options = ["--drain=0.5s"] * (how == "drained")
    running = staging.supervise(*command, options=options, namespace=False).holding()
    number = signal.SIGINT if "SIGINT" in how else signal.SIGTERM
    running.signal_group(number) if "group" in how else running.signal(number)
    assert running.wait() == 128 + number
    assert is_untouched(prod) and staging.saved() == {"time_static"}
    if called == SHIELDED:
        assert running.output().count("apply not started") == 1


def test_nor_in_the_background_where_an_engine_starts_deaf_to_an_interrupt(staging, prod):
    script = f"{CARELESS}; terraform {GO}; {BY_PATH} -chdir={prod.folder} {GO} & wait"
    assert staging.supervise("bash", "-c", script).holding().signal().wait() == 143
    assert is_untouched(prod)


def test_the_apply_after_a_cancelled_plan_does_not_start(staging):
    staging.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    staging.blocks = {"variable": {"answer": {}}}
    staging.write()
    script = f"{CARELESS}; terraform plan; terraform {GO} -var answer=1; true"
    running = staging.supervise("bash", "-c", script, stdin=-1).wait_for("Enter a value")
    assert (running.signal().wait(), is_untouched(staging)) == (143, True)


def test_nor_after_a_signal_to_the_group_that_has_killed_the_engine(staging, prod):
    script = f"trap : HUP; {BY_PATH} {GO}; terraform -chdir={prod.folder} {GO}; true"
    running = staging.supervise("bash", "-c", script, namespace=False).holding()
    running.signal_group(signal.SIGHUP)
    assert (running.wait(), is_untouched(prod)) == (129, True)


def test_a_saved_plan_that_bypasses_the_shield_makes_nothing(staging, prod):
    prod.run("plan", "-out=saved")
    script = f"{CARELESS}; terraform {GO}; {BY_PATH} -chdir={prod.folder} apply saved; true"
    assert staging.supervise("bash", "-c", script).holding().signal().wait() == 143
    assert is_untouched(prod)


@EITHER_WAY
def test_the_next_stack_does_not_start_after_a_drain_that_ended_well(make_site, prod, called):
    staging = make_site(seconds=2).with_defaults().init()
    script = f"{CARELESS}; {called} {GO}; {called} -chdir={prod.folder} {GO}; true"
    running = staging.supervise("bash", "-c", script, options=["--drain=1m"]).holding()
    assert (running.signal().wait(), is_untouched(prod)) == (143, True)
    assert staging.saved() == {"time_static", "time_sleep"}


@EITHER_WAY
@pytest.mark.parametrize(
    "teardown",
    [f"{GO} -destroy", "plan -destroy -out=down && {called} apply down"],
    ids=["apply -destroy", "a saved plan"],
)
def test_any_kind_of_destroy_is_a_teardown(staging, called, teardown):
    script = f"trap '{called} {teardown.format(called=called)}; exit 0' TERM; {called} {GO}"
    running = staging.supervise("sh", "-c", f"{script}; true", options=["--grace=1m"]).holding()
    assert (running.signal().wait(), running.interrupts()) == (143, 1)
    assert is_untouched(staging)


@pytest.mark.parametrize("sender", ["the platform", "its caller"])
def test_a_wrapper_by_the_engines_name_may_tear_down(staging, sender):
    slow_to_go = {"destroy_duration": "2s"}
    staging.resources["time_sleep"]["slow"]["depends_on"] += ["time_sleep.first"]
    staging.resources["time_sleep"]["first"] = slow_to_go
    staging.write()
    trap = f"trap '{staging.engine} destroy -auto-approve; exit 3' INT TERM"
    staging.put_on_path(wrappers.script(staging, f'{trap}\n{staging.engine} "$@"'))
    command = wrappers.caller("interrupt", "terraform")
    running = staging.supervise(*command, options=["--grace=1m"]).holding()
    running.signal(signal.SIGTERM if sender == "the platform" else signal.SIGUSR1)
    assert running.wait_for("apply ended with 3").interrupts() == 1
    assert is_untouched(staging)


def test_a_hook_may_still_apply(staging, prod):
    hook = f"--hook={TFINIT} terraform -chdir={prod.folder} {GO}"
    running = staging.supervise("sh", "-c", f"terraform {GO}; true", options=[hook]).holding()
    assert running.signal().wait() == 143
    assert prod.saved() == {"time_static", "time_sleep"}


def test_a_cancelled_terragrunt_is_no_success_and_leaves_its_next_unit(make_site, engine):
    first, second = make_site(engine).with_defaults(), make_site(engine, seconds=0)
    after = 'dependencies {\n paths = ["../first"]\n}\n'
    for name, site, more in (("first", first, ""), ("second", second, after)):
        site.write()
        (unit := first.root / "units" / name).mkdir(parents=True)
        (unit / "terragrunt.hcl").write_text(f'terraform {{\n source = "{site.folder}"\n}}\n{more}')
    env = {"TG_TF_PATH": engine, "TG_NON_INTERACTIVE": "true"}
    command = tool("terragrunt"), "run", "--all", "--", "apply", "-no-color"
    running = first.supervise(*command, env=env, cwd=first.root / "units").holding()
    assert running.signal().wait() != 0
    assert (first.backend.lock(), first.saved(), running.interrupts()) == (None, {"time_static"}, 1)
    assert is_untouched(second)


@EITHER_WAY
def test_a_step_that_leaves_an_apply_behind_is_no_success(staging, called):
    running = staging.supervise("sh", "-c", f"{called} {GO} & read line; true", stdin=-1)
    running.holding().popen.stdin.close()
    assert (running.wait(), staging.backend.lock()) == (143, None)


def test_nor_is_one_whose_apply_had_yet_to_start(staging):
    has_begun = "until grep -qs -e terraform -e tfinit /proc/$!/comm; do :; done"
    running = staging.supervise("sh", "-c", f"terraform {GO} & {has_begun}")
    assert (running.wait(), staging.backend.lock()) == (143, None)


def test_a_step_that_leaves_only_a_reader_of_the_state_behind_keeps_its_code(staging):
    script = "sleep 600 | terraform console & read line; true"
    running = staging.supervise("sh", "-c", script, stdin=-1).wait_for("found an engine")
    running.popen.stdin.close()
    assert running.wait() == 0


def test_an_idle_server_still_exits_0_though_it_once_cancelled_a_job(staging):
    job = f"terraform {GO} & trap 'kill $!' USR1; wait; wait; echo idle"
    script = f"trap 'exit 0' TERM; {job}; sleep 600 & wait"
    running = staging.supervise("sh", "-c", script).holding().signal(signal.SIGUSR1)
    assert running.wait_for("idle\n").signal().wait() == 0


PYTHON = """import socket, subprocess, sys
health = socket.create_server(("127.0.0.1", 0))
subprocess.run(sys.argv[1:]); open("promoted", "w")"""
NODE = """require("net").createServer().listen(0, "127.0.0.1");
require("child_process").spawn(process.argv[1], process.argv.slice(2), {stdio: "inherit"})
    .on("exit", () => require("fs").writeFileSync("promoted", ""))"""


@pytest.mark.parametrize(
    "kind", ["Python", "Python, by path", "Node", "Node below a shell", "Node below a runner"]
)
def test_a_script_with_a_health_port_and_no_handler_takes_no_next_step(staging, kind):
    command = [sys.executable, "-c", PYTHON] if "Python" in kind else [tool("node"), "-e", NODE]
    command += [staging.engine if "by path" in kind else "terraform", *APPLY]
    if "shell" in kind:
        command = ["sh", "-c", '"$@"; true', "-", *command]
    elif "runner" in kind:
        command = ["timeout", "--foreground", "600", *command]
    assert staging.supervise(*command).holding().signal().wait() == 143
    assert attempt((staging.folder / "promoted").stat) is None
    assert (staging.backend.lock(), staging.saved()) == (None, {"time_static"})


@pytest.mark.parametrize("operation", [GO, "plan"])
def test_a_run_that_waits_for_an_earlier_one_of_the_same_command_never_starts(staging, operation):
    script = f"{CARELESS}; terraform {GO} & read line; kill -9 $!; terraform {operation}; true"
    running = staging.supervise("bash", "-c", script, stdin=subprocess.PIPE, bufsize=0).holding()
    providers = running.freeze_providers()
    running.popen.stdin.write(b"\n")
    running.wait_for("waiting for an earlier run").signal().wait_for("stopping: SIGTERM")
    for provider in providers:
        provider.resume()
    assert running.wait() == 143
    until(lambda: not running.survivors())
    assert (running.output().count(MID_APPLY), len(staging.report()["runs"])) == (1, 1)

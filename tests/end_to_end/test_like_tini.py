"""The same scripts under tini and under tfinit: the same exit code, and the same steps."""

import sys

import psutil
import pytest

from lab import wrappers
from lab.running import attempt, has_handled_its_signals
from lab.scripts import GATED, SCRIPTS
from lab.sites import APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until

# The only differences, apart from the lock and the state. docs/reference.md lists them.
# Under tini the inner script never hears of the stop, and goes on.
FEWER_STEPS = {"sh: script under a trap": "inner", "bash: script under a trap": "inner"}
HEARS_TOO_LATE = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="it ignores its engine's failure, which under tini comes only after its own end",
)
CASES = [
    *(
        pytest.param(name, True, marks=[HEARS_TOO_LATE] * (name == "node: handler"))
        for name in SCRIPTS
    ),
    *(pytest.param(name, False, marks=pytest.mark.only_from("all")) for name in SCRIPTS),
]


def gated(make_site):
    site = make_site()
    site.resources = GATED
    return site.init()


def steps(site):
    return attempt((site.folder / "steps").read_text, "").splitlines()


def has_delivered(running):
    return all(map(has_handled_its_signals, [running.main, *running.main.children()]))


def play(sites, init, command, stop, waits=False):
    ours = ["-v", "--grace=60s"] if init == TFINIT else []
    for site in () if stop else sites:
        (site.folder / "open").touch()
    running = sites[0].start(init, *ours, "--", *command, namespace=True)
    if stop:
        until(lambda: all((site.folder / "at-gate").exists() for site in sites), running.output)
        running.wait_for("holding its lock", len(sites) if ours else 0).signal()
        if waits and not ours:
            until(lambda: has_delivered(running))
            (sites[0].folder / "open").touch()
    return running


@pytest.mark.promise(2)
@pytest.mark.parametrize(("name", "stop"), CASES)
def test_a_script_does_the_same(make_site, name, stop):
    script, outcomes = SCRIPTS[name], []
    for init in (tool("tini"), TFINIT):
        site = gated(make_site)
        code = play([site], init, script.command(site), stop, script.waits).wait()
        outcomes.append((code, steps(site)))
    if stop and name in FEWER_STEPS:
        outcomes[0][1].remove(FEWER_STEPS[name])
    assert outcomes[1] == outcomes[0]
    assert stop or outcomes[1][0] == 0
    assert site.backend.lock() is None
    assert site.saved() == (set() if stop and "teardown" in name else {"terraform_data"})


@pytest.mark.promise(2)
@pytest.mark.parametrize("stop", [False, True], ids=["no fault", "TERM"])
def test_a_server_with_several_runs_does_the_same(make_site, stop):
    outcomes = []
    for init in (tool("tini"), TFINIT):
        sites = [gated(make_site) for _ in range(3)]
        sites[0].env["LAB_DIRS"] = ":".join(str(site.folder) for site in sites)
        running = play(sites, init, wrappers.controller(sites[0], "interrupt"), stop)
        if not stop:
            running.wait_for("engine ended with 0", 3).signal()
        code, said = running.wait(), running.output().splitlines()
        ends = sorted(line for line in said if line.startswith("parent:"))
        left = [(site.backend.lock(), site.saved()) for site in sites]
        outcomes.append((code, ends, left, running.interrupts()))
    assert (outcomes[0][0], outcomes[1][0]) == (0, 143 if stop else 0)
    assert outcomes[1][1:] == outcomes[0][1:]
    assert outcomes[1][2] == [(None, {"terraform_data"})] * 3


def test_a_reader_that_has_seen_enough_ends_only_its_engine(make_site):
    script = f"{wrappers.SCRIPT} | grep -q 'done: Creating'; echo next >> steps"
    for init in (tool("tini"), TFINIT):
        site = make_site(seconds=1)
        site.resources["time_sleep"]["last"] = {"create_duration": "300s"}
        assert site.init().start(init, "--", "sh", "-c", script, namespace=True).wait() == 0
        assert steps(site) == ["next"]
    assert site.backend.lock() is None


CLOSES_AND_INTERRUPTS = """
import os, signal, subprocess, sys
folders, command = sys.argv[1:3], sys.argv[3:]
one, other = (subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) for folder in folders)
for engine in (one, other):
    while b"slow: Creating" not in engine.stdout.readline():
        pass
print("both are at work", flush=True)
sys.stdin.readline()
one.stdout.close()
one.send_signal(signal.SIGINT)
print("the first ended with", one.wait(), flush=True)
sys.stdin.readline()
"""


def test_a_server_that_cancels_one_run_lives_on_with_the_others(make_site):
    one, other = make_site().init(), make_site().init()
    server = sys.executable, "-c", CLOSES_AND_INTERRUPTS, one.folder, other.folder
    running = one.supervise(*server, one.engine, *APPLY, stdin=-1, bufsize=0)
    running.wait_for("both are at work").wait_for("read the lock's ID", 2)
    providers = running.freeze_providers()
    running.popen.stdin.write(b"\n")
    running.wait_for("the engine has been interrupted by another")
    for provider in providers:
        provider.resume()
    running.wait_for("the first ended with 1").wait_for("lock free")
    assert "interrupted the engine" not in running.output()
    assert (one.backend.lock(), one.saved()) == (None, {"time_static"})
    assert other.backend.lock() and running.engine.status() != psutil.STATUS_STOPPED

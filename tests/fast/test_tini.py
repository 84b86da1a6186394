"""A drop-in for tini, compared with the real one; and what is taken from dumb-init."""

import os
import signal

import pytest

from lab.sites import TFINIT
from lab.waiting import until
from lab.wrappers import WITNESS

FAMILY = [
    "sh",
    "-c",
    'trap "echo parent got it" USR1; "$@" & while :; do wait; done',
    "-",
    *WITNESS,
]


@pytest.fixture(params=["tini", "tfinit"])
def init(request, system_tool):
    """Every test with this fixture holds for both."""
    return TFINIT if request.param == "tfinit" else system_tool("tini")


@pytest.mark.parametrize(
    ("options", "script", "code"),
    [
        (["-s"], "exit 3", 3),
        (["-s", "-e", "3"], "exit 3", 0),
        (["-s", "-e", "3"], "exit 4", 4),
        (["-se3", "-e", "143"], "kill $$", 0),
        (["-vvv", "-sgw"], "kill -9 $$", 137),
    ],
)
def test_exit_codes(start, init, options, script, code):
    assert start(init, *options, "--", "sh", "-c", script).wait() == code


@pytest.mark.parametrize("flag", ["-h", "--version"])
def test_help_and_version_succeed(start, init, flag):
    running = start(init, flag)
    assert running.wait() == 0
    assert os.path.basename(init) in running.output()


@pytest.mark.parametrize(("options", "env"), [(["-g"], {}), ([], {"TINI_KILL_PROCESS_GROUP": ""})])
def test_the_whole_group_is_signalled_on_request(start, init, options, env):
    running = start(init, "-s", *options, "--", *FAMILY, env=env).wait_for("ready")
    (command,) = running.main.children()
    assert os.getpgid(command.pid) == command.pid
    running.signal(signal.SIGUSR1).wait_for("parent got it").wait_for("got 10")


def assert_only_the_child_is_signalled(running):
    running.wait_for("ready").signal(signal.SIGUSR1).wait_for("parent got it")
    witness = running.children(recursive=True)[-1]
    witness.send_signal(signal.SIGUSR2)  # comes after a USR1, if there was one
    assert "got 10" not in running.wait_for("got 12").output()


def test_by_default_only_the_child_is_signalled(start, init):
    assert_only_the_child_is_signalled(start(init, "-s", "--", *FAMILY))


def test_single_child_overrides_the_group(start):
    env = {"TINI_KILL_PROCESS_GROUP": "1"}
    assert_only_the_child_is_signalled(start(TFINIT, "--single-child", *FAMILY, env=env))


@pytest.mark.parametrize(("options", "env"), [(["-s"], {}), ([], {"TINI_SUBREAPER": "1"})])
def test_a_subreaper_warns_of_orphans_on_request(start, init, options, env):
    script = "(sleep 600 &); echo ready; exec sleep 700"
    running = start(init, "-w", *options, "--", "sh", "-c", script, env=env).wait_for("ready")
    until(lambda: len(running.main.children()) == 2)
    running.children()[-1].kill()
    assert "pid=" in running.wait_for("eaped").output()


@pytest.mark.parametrize(("verbosity", "speaks"), [("0", False), ("1", False), ("2", True)])
def test_verbosity(start, init, verbosity, speaks):
    running = start(init, "-s", "--", "true", env={"TINI_VERBOSITY": verbosity})
    running.wait()
    assert bool(running.output()) == speaks


@pytest.mark.parametrize("portable", ["", "1"])
def test_the_parents_death_is_a_signal(start, init, portable):
    parent = ["sh", "-c", '"$@"; true', "-", init, "-s", "-p", "SIGUSR1", "--", *WITNESS]
    running = start(*parent, env={"TFINIT_PORTABLE": portable}).wait_for("ready")
    running.signal(signal.SIGKILL).wait_for("got 10")


@pytest.mark.parametrize("rule", ["TERM:QUIT", "15:3", "sigterm:SIGQUIT"])
def test_rewrite_changes_a_signal(start, rule):
    running = start(TFINIT, "--rewrite", rule, *WITNESS).wait_for("ready")
    assert "got 15" not in running.signal().wait_for("got 3\n").output()


def test_rewrite_to_0_drops_a_signal(start):
    running = start(TFINIT, "-r", "15:0", *WITNESS).wait_for("ready")
    running.signal().signal(signal.SIGRTMAX).wait()
    assert running.output() == "ready\n"

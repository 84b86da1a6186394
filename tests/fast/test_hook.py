"""The hook and the report, with no engine."""

import json

from lab.sites import TFINIT
from lab.waiting import until


def test_a_hook_that_fails_changes_nothing(tfinit, tmp_path):
    done = tfinit("--hook=echo out; exit 9", "--report=new/r.json", "sh", "-c", "exit 3")
    assert (done.returncode, done.stdout) == (3, "")
    assert "out\n" in done.stderr
    report = json.loads((tmp_path / "new/r.json").read_text())
    assert (report["reason"], report["exit_code"], report["hook"]["exit_code"]) == ("exited", 3, 9)


def test_a_hook_that_hangs_is_killed_with_its_children(start):
    running = start(TFINIT, "--hook=sleep 600 & sleep 600", "--hook-timeout=200ms", "false")
    assert running.wait() == 1
    until(lambda: not running.survivors())


def test_a_stop_during_the_hook_brings_its_deadline(start):
    options = ["--grace=1s", "--hook=echo began; sleep 600", "--hook-timeout=1h"]
    assert start(TFINIT, *options, "true").wait_for("began").signal().wait(timeout=20) == 0


def test_the_hook_runs_even_if_the_command_cannot(tfinit):
    assert "code 127" in tfinit("--hook=echo code $TFINIT_EXIT_CODE", "absent").stderr


def test_a_tfinit_inside_the_hook_does_not_run_it_again(tfinit):
    assert tfinit("true", env={"TFINIT_HOOK": "echo ran; tfinit true"}).stderr == "ran\n"


def test_a_nested_tfinit_runs_a_hook_of_its_own(tfinit):
    done = tfinit("tfinit", "--hook=echo inner", "true", env={"TFINIT_HOOK": "echo outer"})
    assert done.stderr == "inner\nouter\n"


def test_a_nested_tfinit_leaves_the_report_to_the_outer(tfinit):
    script = "tfinit true; test ! -e r.json"
    assert tfinit("sh", "-c", script, env={"TFINIT_REPORT": "r.json"}).returncode == 0


def test_a_report_that_cannot_be_written_changes_nothing(tfinit):
    done = tfinit("--report=/proc/r.json", "sh", "-c", "exit 3")
    assert (done.returncode, "could not" in done.stderr) == (3, True)


def test_a_report_can_go_to_a_stream(tfinit):
    assert json.loads(tfinit("--report=/dev/stdout", "true").stdout)["version"] == 1

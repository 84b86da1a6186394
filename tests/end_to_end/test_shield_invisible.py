"""With the shield, a real engine looks and behaves as it does without."""

import re
import subprocess

import pytest

from lab import wrappers
from lab.sites import APPLY, MID_APPLY
from lab.terminal import Terminal
from lab.waiting import until

CTRL_C, CTRL_Z = "\x03", "\x1a"


@pytest.fixture
def open_terminal():
    opened = []

    def open_terminal(site, **env):
        site.env |= {"SHIELD": site.shield(), "TFINIT_REPORT": str(site.report_file)} | env
        opened.append(Terminal(site))
        return opened[-1]

    yield open_terminal
    for terminal in opened:
        terminal.close()


@pytest.mark.parametrize("columns", [60, 150])
def test_a_terminal_shows_the_same_bytes(make_site, engine, open_terminal, columns):
    site = make_site(engine)
    site.resources = {"terraform_data": {"x": {"input": "y"}}}
    terminal, screens = open_terminal(site.init()), []
    terminal.resize(40, columns)
    for times, program in enumerate(("$ENGINE", "$SHIELD"), 1):
        terminal.enter(f"echo begin$?; {program} apply; echo code=$?")
        terminal.running.wait_for("Enter a value", times)
        terminal.enter("no").wait_for("code=1", times)
        screen = terminal.running.log.read_bytes().rpartition(b"begin0")[2].partition(b"code=1")[0]
        screens.append(re.sub(rb"(Acquir|Releas)ing state lock.*\n", b"", screen))
    assert screens[0] == screens[1]
    assert b"\x1b[32m" in screens[0]
    assert (b"Resource actions are indicated with the following symbols" in screens[0]) == (
        columns == 150
    )


def test_a_resize_reaches_the_engine(make_site, open_terminal):
    site = make_site()
    (site.folder / "apply").write_text("echo ready$?; read _; stty size <&1; echo over$?")
    site.engine = "/bin/sh"
    terminal = open_terminal(site)
    terminal.enter("$SHIELD apply").wait_for("ready0")
    terminal.resize(11, 77)
    shell = terminal.running.below("dash")[-1]
    until(lambda: "11 77" in _size_of(f"/proc/{shell.pid}/fd/1"))
    terminal.enter("").wait_for("11 77")


def _size_of(path):
    return subprocess.run(["stty", "-F", path, "size"], capture_output=True, text=True).stdout


def test_the_console_works(each_site, open_terminal):
    terminal = open_terminal(each_site)
    terminal.enter("$SHIELD console; echo code=$?").wait_for("> ", 2)
    terminal.press("6 * 7\r").wait_for("42")
    terminal.press("exit\r").wait_for("code=0")


@pytest.mark.parametrize("line", ["$SHIELD", "tfinit --shield $ENGINE"])
def test_ctrl_z_then_fg_then_ctrl_c(site, open_terminal, line):
    terminal = open_terminal(site, TFINIT_VERBOSE="1")
    running = terminal.enter(f"{line} apply -auto-approve -no-color").holding()
    engine = running.engine
    terminal.press(CTRL_Z).wait_for("Stopped")
    assert engine.status() == "stopped"
    terminal.enter("fg; echo code=$?")
    until(lambda: engine.status() != "stopped")
    terminal.press(CTRL_C).wait_for("code=1\n")
    assert (running.interrupts(), site.backend.lock()) == (1, None)
    assert "time_static" in site.saved()
    assert site.verdict()["times"]["forced"] is None


def test_a_closed_terminal_saves_the_state(site, open_terminal):
    terminal = open_terminal(site, TFINIT_VERBOSE="1")
    terminal.enter("$SHIELD apply -auto-approve -no-color").holding()
    terminal.close()
    until(site.report_file.exists)
    assert (site.backend.lock(), "time_static" in site.saved()) == (None, True)


def behind(site, kind):
    if kind == "terragrunt":
        command = wrappers.terragrunt(site)
        site.env["TG_TF_PATH"] = site.name
        site.put_on_path()
        return command
    if kind == "versioned":
        site.put_on_path(site.link_engine("terraform1.15.5"))
        return wrappers.shell("terraform1.15.5 apply -auto-approve -no-color; exit $?")
    make = wrappers.version_manager if kind == "tfenv" else wrappers.setup_action
    site.put_on_path(make(site))
    return ["env", site.name, *APPLY]


KINDS = ["terragrunt", "tfenv", "setup", "versioned"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_good_run_behind_a_wrapper_gets_no_word_from_tfinit(make_site, kind):
    site = make_site(seconds=0).init()
    running = site.start("tfinit", "--shield", *behind(site, kind), namespace=True)
    assert (running.wait(), "tfinit:" in running.output()) == (0, False), running.output()
    assert site.saved() == {"time_static", "time_sleep"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_crash_behind_a_wrapper_has_a_journal(site, kind):
    running = site.supervise(*behind(site, kind), options=["--shield"])
    running.wait_for(MID_APPLY).wait_for("read the lock's ID").engine.kill()
    assert running.wait() != 0
    untracked = site.verdict()["untracked"]
    assert [one["address"] for one in untracked["created"]] == ["time_static.done"]
    # That wrapper copies the output, so it could have lost some.
    assert (site.backend.lock(), untracked["complete"]) == (None, kind != "setup")

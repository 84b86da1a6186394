"""`alias terraform='tfinit terraform'`, under an interactive shell on a real pty."""

import re
import shlex

import pytest

from lab.running import freeze, has_handled_its_signals, is_alive
from lab.sites import MID_APPLY
from lab.terminal import Terminal
from lab.waiting import until
from lab.wrappers import SCRIPT, WITNESS

pytestmark = pytest.mark.promise(7)

LONG_OUTPUT = ("long " * 60 + "line\n") * 1000  # several pipes full
CTRL_C, CTRL_Z = "\x03", "\x1a"
WITNESS = shlex.join(map(str, WITNESS))


@pytest.fixture
def open_terminal():
    opened = []

    def open_terminal(site, **env):
        site.env |= {"TFINIT_REPORT": str(site.report_file), "TFINIT_VERBOSE": "1"} | env
        opened.append(Terminal(site))
        return opened[-1]

    yield open_terminal
    for terminal in opened:
        terminal.close()


@pytest.fixture
def terminal(site, open_terminal):
    return open_terminal(site)


def assert_safe(site):
    until(site.report_file.exists, site.started[-1].output)
    assert (site.backend.lock(), site.stopped_well()) == (None, True)
    assert "time_static" in site.saved()


@pytest.mark.parametrize("options", ["", "-g"])
def test_the_approval_prompt_and_colours_work(make_site, engine, open_terminal, options):
    site = make_site(engine, seconds=0).init()
    terminal = open_terminal(site, TFINIT_VERBOSE="")
    terminal.enter(f"tfinit {options} $ENGINE apply; echo code=$?").wait_for("Enter a value")
    screen = terminal.enter("yes").wait_for("code=0").output()
    assert "\x1b[32m" in screen
    assert "tfinit:" not in screen


def test_the_console_works(terminal):
    terminal.enter("tfinit -q $ENGINE console; echo code=$?").wait_for("> ", 2)
    terminal.press("6 * 7\r").wait_for("42")
    terminal.press("exit\r").wait_for("code=0")


def test_json_and_detailed_exit_codes_pass_through(site):
    plan = [site.engine, "plan", "-json", "-detailed-exitcode"]
    plain = site.start(*plan)
    assert plain.wait() == 2
    wrapped = site.start("tfinit", "--report", site.report_file, *plan)
    assert wrapped.wait() == 2
    stamps = re.compile(r'"@timestamp":"[^"]*"')
    assert stamps.sub("", wrapped.output()) == stamps.sub("", plain.output())
    assert (site.report()["reason"], site.verdict()["lock"]) == ("exited", "unchecked")


@pytest.mark.parametrize("options", ["", "-g"])
def test_what_the_terminal_sends_arrives_once(terminal, options):
    screen = terminal.enter(f"tfinit {options} {WITNESS}").wait_for("ready")
    (supervisor,) = screen.main.children()
    terminal.resize(30, 100)
    screen.wait_for("got 28")
    terminal.press(CTRL_C).wait_for("got 2\n")
    supervisor.send_signal(34)  # forwarded after any duplicate would have been
    assert re.findall(r"got (\d+)", screen.wait_for("got 34").output()) == ["28", "2", "34"]


@pytest.mark.parametrize(("options", "portable"), [("", ""), ("-g", ""), ("", "1")])
def test_ctrl_z_and_fg_work(make_site, open_terminal, options, portable):
    site = make_site(seconds=0).init()
    terminal = open_terminal(site, TFINIT_PORTABLE=portable)
    screen = terminal.enter(f"tfinit {options} $ENGINE apply").wait_for("Enter a value")
    engine = screen.engine
    for times in (1, 2):
        terminal.press(CTRL_Z).wait_for("Stopped", times).wait_for("prompt> ", times + 1)
        assert engine.status() == "stopped"
        terminal.enter("fg")
        until(lambda: engine.status() != "stopped")
        # A SIGCONT that tfinit has yet to pass on would undo the next Ctrl-Z.
        until(lambda: has_handled_its_signals(engine.parent()))
    terminal.enter("yes").wait_for("Apply complete")


@pytest.mark.parametrize(
    ("command", "portable"),
    [(SCRIPT, ""), (f"-g {SCRIPT}", ""), (f"bash -c '{SCRIPT}; true'", ""), (SCRIPT, "1")],
)
def test_one_ctrl_c_is_one_interrupt(each_site, open_terminal, command, portable):
    terminal = open_terminal(each_site, TFINIT_PORTABLE=portable)
    screen = terminal.enter(f"tfinit {command}").holding()
    providers = screen.freeze_providers()
    terminal.press(CTRL_C).wait_for("waiting for the engine")
    for provider in providers:
        provider.resume()
    assert_safe(each_site)
    assert screen.interrupts() == 1
    assert each_site.report()["exit_code"] != 0


def test_a_second_ctrl_c_forces(each_site, open_terminal):
    terminal = open_terminal(each_site)
    screen = terminal.enter(f"tfinit {SCRIPT}").holding()
    screen.freeze_providers()
    # Until tfinit has read the first, the kernel would merge a second with it.
    terminal.press(CTRL_C).wait_for("Interrupt received").wait_for("stopping: SIGINT")
    terminal.press(CTRL_C).wait_for("Two interrupts").wait_for("prompt> ", 2)
    assert (each_site.backend.lock(), each_site.report()["reason"]) == (None, "forced")


@pytest.mark.parametrize("options", ["", "-g"])
def test_a_third_ctrl_c_kills_and_the_lock_is_released(site, terminal, options):
    screen = terminal.enter(f"tfinit {options} {SCRIPT}").identified()
    freeze(screen.engine)
    terminal.press(CTRL_C).wait_for("stopping: SIGINT")
    terminal.press(CTRL_C).wait_for("killed the engine's providers")
    terminal.press(CTRL_C).wait_for("prompt> ", 2)
    assert (site.backend.lock(), site.verdict()["lock"]) == (None, "released")
    assert site.report()["exit_code"] == 137


@pytest.mark.parametrize("command", [SCRIPT, f"sh -c '{SCRIPT}; true'"])
def test_closing_the_terminal_is_a_graceful_stop(each_site, open_terminal, command):
    terminal = open_terminal(each_site)
    screen = terminal.enter(f"tfinit {command}").holding()
    terminal.close()
    assert_safe(each_site)
    until(lambda: not screen.survivors())


def test_closing_the_terminal_still_ends_a_plain_command(terminal):
    screen = terminal.enter("tfinit sleep 600").wait_for("started the command")
    terminal.close()
    until(lambda: not screen.survivors())


def test_under_nohup_closing_the_terminal_is_no_stop(make_site, open_terminal):
    site = make_site(seconds=2).init()
    terminal = open_terminal(site)
    terminal.enter(f"nohup tfinit {SCRIPT} >>{terminal.running.log} 2>&1").holding()
    terminal.close()
    until(site.report_file.exists)
    assert (site.report()["reason"], site.saved()) == ("exited", {"time_static", "time_sleep"})


PIPELINES = ["tfinit {apply} | {reader}", 'tfinit sh -c "{apply} | {reader}; true"']


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_ctrl_c_through_tee_loses_nothing(each_site, open_terminal, pipeline):
    terminal = open_terminal(each_site)
    terminal.enter(pipeline.format(apply=SCRIPT, reader="tee log")).holding()
    terminal.press(CTRL_C).wait_for("prompt> ", 2)
    assert_safe(each_site)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_reader_that_quits_loses_nothing(make_site, engine, open_terminal, pipeline):
    site = make_site(engine, seconds=1)
    site.resources["time_sleep"]["last"] = {
        "create_duration": "300s",
        "depends_on": ["time_sleep.slow"],
    }
    terminal = open_terminal(site.init())
    reader = f"sed '/{MID_APPLY}/q'"  # as head does, at a known line
    terminal.enter(pipeline.format(apply=SCRIPT, reader=reader)).wait_for("prompt> ", 2)
    assert_safe(site)
    assert "reader of an engine's output is gone" in terminal.running.output()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_head_on_a_plan_leaves_no_lock(terminal, site, pipeline):
    terminal.enter(pipeline.format(apply="$ENGINE plan", reader="head -1")).wait_for("prompt> ", 2)
    assert (site.backend.lock(), site.verdict()["state"]) == (None, "saved")


def test_a_pager_that_stalls_and_then_quits_loses_nothing(site, open_terminal, system_tool):
    system_tool("less")
    site.resources["terraform_data"] = {"big": {"input": LONG_OUTPUT}}
    terminal = open_terminal(site.init())
    screen = terminal.enter(f"tfinit {SCRIPT} | less").wait_for("+ create")
    engine = screen.engine
    assert is_alive(engine) and site.backend.lock()
    terminal.press("q").wait_for("prompt> ", 2)
    assert (site.backend.lock(), site.verdict()["state"]) == (None, "saved")


def test_a_reader_that_is_only_slow_loses_no_output(site):
    site.resources["terraform_data"] = {"big": {"input": LONG_OUTPUT}}
    running = site.init().supervise(site.engine, "plan", "-no-color", stdout=-1)
    running.wait_for("holding its lock")
    until(lambda: "pipe_write" in "".join(_waits(running.engine)))
    assert running.popen.stdout.read().count(b" line\n") == 1000
    assert (running.wait(), site.report()["reason"]) == (0, "exited")


def _waits(process):
    for thread in process.threads():
        with open(f"/proc/{process.pid}/task/{thread.id}/wchan") as wchan:
            yield wchan.read()


def test_a_reader_that_is_stuck_cannot_keep_the_state_from_being_saved(site):
    running = site.supervise(stdout=-1).wait_for("holding its lock")
    while MID_APPLY.encode() not in running.popen.stdout.readline():
        pass
    with open(f"/proc/{running.engine.pid}/fd/1", "wb", buffering=0) as pipe:
        pipe.write(b"x" * 65536)
    running.signal().wait()
    assert running.took < 10
    assert_safe(site)

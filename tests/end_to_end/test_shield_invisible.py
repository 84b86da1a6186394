"""With the shield, a real engine looks and behaves as it does without."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab import wrappers
from lab.running import FOREGROUND_GROUP, attempt, stat_field
from lab.sites import APPLY, MID_APPLY
from lab.terminal import Terminal
from lab.waiting import until

CTRL_C, CTRL_Z = "\x03", "\x1a"
LINE = "$SHIELD apply -auto-approve -no-color"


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


@pytest.mark.promise(7)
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


@pytest.mark.promise(7)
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


def blocks_sigint(process):
    status = attempt(Path(f"/proc/{process.pid}/status").read_text, "SigBlk:\t0\n")
    return int(status.partition("SigBlk:")[2].split()[0], 16) & 2


def test_a_ctrl_c_while_the_front_starts_is_not_lost(make_site, open_terminal):
    site = make_site(seconds=1).init()
    terminal = open_terminal(site)
    running = terminal.enter(LINE)
    until(lambda: any(map(blocks_sigint, running.below(("python", "tfinit")))))
    terminal.press(CTRL_C)
    until(lambda: not running.main.children())
    assert "Apply complete" not in running.output()


def test_a_controller_that_relays_the_output_is_not_paused(site):
    site.put_on_path()
    relay = f"""import os, signal, subprocess
signal.signal(signal.SIGTERM, lambda *_: None)
engine = subprocess.Popen({[site.name, *APPLY]}, stdout=-1, stderr=-2)
while data := os.read(engine.stdout.fileno(), 9999):
    os.write(1, data)
engine.wait()"""
    running = site.supervise(
        sys.executable, "-c", relay, options=["--shield", "--grace=60s", "--drain=20s"]
    )
    running.holding().signal().wait_for("waiting for the engine")
    controller = running.children()[0]
    assert controller.status() != "stopped"


@pytest.mark.parametrize("behind", ["engine", "wrapper"])
def test_a_hook_can_call_the_engine_on_the_same_state(make_site, behind):
    site = make_site(seconds=0).init()
    real = wrappers.version_manager(site) if behind == "wrapper" else None
    link = site.shield(real=real)
    words = "version" if real else "plan -no-color"
    hook = f"{link} {words}; echo hook-ended-$?"
    running = site.start(link, *APPLY, env={"TFINIT_HOOK": hook})
    running.wait()
    assert "hook-ended-0" in running.output()


def test_output_that_a_wrapper_filters_is_not_cut_off(make_site):
    site = make_site(seconds=0).init()
    stamp = 'while read -r line; do sleep 0.05; echo "$(date +%T) $line"; done'
    site.put_on_path(wrappers.script(site, f'exec "$ENGINE" "$@" > >({stamp})'))
    line = f"{site.name} {' '.join(APPLY)} | cat"
    running = site.supervise("sh", "-c", line, options=["--shield"])
    assert (running.wait(), "Apply complete" in running.output()) == (0, True)


def test_a_wrapper_may_call_itself_by_name(make_site):
    site = make_site(seconds=0).init()
    text = '[ "$1" != apply ] || terraform validate || exit\nexec "$ENGINE" "$@"'
    site.put_on_path(wrappers.script(site, text))
    assert site.supervise("env", site.name, *APPLY, options=["--shield"]).wait() == 0


def test_a_provisioner_may_call_an_engine_of_another_name(make_site):
    site = make_site()
    site.put_on_path(site.link_engine("mytf"))
    provisioner = {"local-exec": {"command": "mytf version"}}
    site.resources = {"terraform_data": {"x": {"provisioner": provisioner}}}
    running = site.init().supervise("mytf", *APPLY, options=["--shield", "--engine=mytf"])
    assert running.wait() == 0


def test_a_caller_may_leave_many_descriptors_open(make_site):
    site = make_site(seconds=0).init()
    many = 'ulimit -n 2048; for fd in $(seq 3 1100); do eval "exec $fd</dev/null"; done; exec "$@"'
    assert site.start("bash", "-c", many, "-", site.shield(), *APPLY).wait() == 0


def test_an_engine_of_another_name_is_one_run(make_site):
    site = make_site(seconds=1).init()
    site.put_on_path(site.link_engine("mytf"))
    assert site.supervise("mytf", *APPLY, options=["--shield", "--engine=mytf"]).wait() == 0
    assert len(site.report()["runs"]) == 1, site.report()["runs"]


def test_a_sigint_that_a_wrapper_forgets_stops_the_engine_that_it_starts(site):
    install = 'sh -c "echo installing; until [ -e go ]; do sleep 0.05; done"'
    wrapper = wrappers.script(site, f'{install}\nexec "$ENGINE" "$@"')
    running = site.start(site.shield(real=wrapper), *APPLY, env={"TFINIT_GRACE": "600"})
    running.wait_for("installing").signal_group(signal.SIGINT)
    (site.folder / "go").touch()
    assert (running.wait(30) != 0, site.backend.lock()) == (True, None)


def test_terragrunt_shows_the_engines_last_words(site):
    command = wrappers.terragrunt(site)
    site.env["TG_TF_PATH"] = site.name
    site.put_on_path()
    running = site.supervise(*command, options=["--shield", "--grace=120s"]).holding()
    running.freeze_providers()
    assert running.signal().wait_for("Interrupt received", timeout=30).interrupts() == 1


@pytest.mark.parametrize("line", [LINE, f"{LINE} </dev/null & wait_for_lock; fg"])
def test_a_second_ctrl_c_forces(site, open_terminal, line):
    terminal = open_terminal(site, TFINIT_VERBOSE="1")
    line = line.replace("wait_for_lock", "until [ -e go ]; do sleep 0.05; done")
    running = terminal.enter(f"{line}; echo code=$?").identified()
    running.freeze_providers()
    (site.folder / "go").touch()
    front = running.children()[0]
    until(lambda: stat_field(running.main, FOREGROUND_GROUP) == front.pid)
    terminal.press(CTRL_C).wait_for("waiting for the engine")
    assert running.interrupts() == 1
    terminal.press(CTRL_C).wait_for("code=1", timeout=30)
    assert site.backend.lock() is None


def test_a_sigint_by_pid_at_a_terminal_is_not_lost_in_portable_mode(site, open_terminal):
    running = open_terminal(site, TFINIT_PORTABLE="1").enter(LINE).wait_for(MID_APPLY)
    running.children()[0].send_signal(signal.SIGINT)
    assert running.wait_for("execution halted", timeout=30).interrupts() == 1


def test_the_providers_of_an_engine_that_a_wrapper_renamed_get_no_signal(site):
    site.put_on_path(wrappers.script(site, f'exec {site.link_engine("terraform.orig")} "$@"'))
    running = site.supervise(site.name, *APPLY, options=["--shield"]).wait_for(MID_APPLY)
    running.signal().wait()
    assert ("Plugin did not respond" in running.output(), running.interrupts()) == (False, 1)


def test_a_wrappers_trap_can_call_the_engine_by_name(make_site):
    site = make_site(seconds=0).init()
    site.put_on_path()
    text = """[ "$1" = apply ] || exec "$ENGINE" "$@"
trap 'terraform plan -no-color; echo cleaned-$?; exit' TERM
echo ready; sleep 99 & wait"""
    site.put_on_path(wrappers.script(site, text))
    running = site.supervise("terraform", *APPLY, options=["--shield"])
    running.wait_for("ready").signal().wait(30)
    assert (running.output().count("cleaned-"), site.backend.lock()) == (1, None)


def test_a_shorter_grace_below_a_reserve_still_runs(make_site):
    site = make_site(seconds=0).init()
    site.put_on_path()
    options = ["--shield", "--grace=60s", "--reserve=15s"]
    assert (
        site.supervise(
            "sh", "-c", "TFINIT_GRACE=10s terraform plan; exit $?", options=options
        ).wait()
        == 0
    )


def test_the_engine_runs_in_the_directory_that_it_was_called_in(make_site):
    site = make_site(seconds=0).init()
    site.put_on_path()
    private = site.root / "private"
    (private / "other").mkdir(parents=True)  # it has no configuration, so an apply there fails
    script = f"cd {private}/other; chmod 0 {private}; terraform {' '.join(APPLY)}; exit $?"
    before = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    running = site.supervise(
        "sh", "-c", script, options=["--shield"], before=before, namespace=False
    )
    running.wait()
    private.chmod(0o700)
    assert site.saved() == set()

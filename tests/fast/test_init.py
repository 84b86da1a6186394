"""A correct and invisible init for any command."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from lab.running import UNSHARE, freeze
from lab.sites import TFINIT, base_env, patched
from lab.waiting import until
from lab.wrappers import WITNESS

UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}


@pytest.mark.parametrize("portable", ["", "1"])
@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 2", 2), ("exit 255", 255), ("kill -9 $$", 137)]
)
def test_the_exit_code_is_the_commands_own(tfinit, script, code, portable):
    done = tfinit("sh", "-c", script, env={"TFINIT_PORTABLE": portable})
    assert (done.returncode, done.stdout, done.stderr) == (code, "", "")


def test_a_command_that_cannot_start_gives_126_or_127(tfinit, tmp_path):
    (tmp_path / "plain").touch()
    for command, code in (("absent", 127), ("", 127), ("./plain", 126), ("/", 126)):
        done = tfinit("--", command)
        assert done.returncode == code
        assert f"cannot run {command!r}" in done.stderr


def test_a_script_with_no_interpreter_line_runs_as_it_would_from_a_shell(tfinit, tmp_path):
    (tmp_path / "script").write_text("echo $1")
    (tmp_path / "script").chmod(0o755)
    assert tfinit("./script", "word").stdout == "word\n"


def test_every_catchable_signal_is_forwarded_as_pid_1(start):
    running = start(TFINIT, *WITNESS, namespace=True).wait_for("ready")
    for number in signal.valid_signals() - UNCATCHABLE - {signal.SIGCHLD, signal.SIGRTMAX}:
        running.signal(number).wait_for(f"got {int(number)}\n")
    assert running.signal(signal.SIGRTMAX).wait() == 0


@pytest.mark.parametrize("portable", ["", "1"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_with_no_engine_a_stop_signal_is_forwarded_every_time(start, number, portable):
    running = start(TFINIT, *WITNESS, env={"TFINIT_PORTABLE": portable}).wait_for("ready")
    for times in (1, 2, 3):
        running.signal(number).wait_for(f"got {int(number)}\n", times)
    assert running.signal(signal.SIGRTMAX).wait() == 0


def test_being_stopped_and_continued_invents_no_signal(start):
    running = start(TFINIT, "--grace=1h", *WITNESS).wait_for("ready")
    freeze(running.main)
    subprocess.run(["sleep", "0.2"], check=True)  # past the loop's timeout, which is the trap
    running.main.resume()
    running.wait_for("got 18\n").signal(signal.SIGRTMAX).wait()
    assert running.output() == "ready\ngot 18\n"


def test_a_term_that_came_before_the_command_keeps_it_from_starting(start, tmp_path):
    early = "import os, sys; os.kill(1, 15); os.execv(sys.argv[1], sys.argv[1:])"
    running = start(
        *("env", "--block-signal=TERM", sys.executable, "-c", early),
        *(TFINIT, "--hook", "echo hook ran", "touch", "ran"),
        namespace=True,
    )
    assert running.wait() == 143
    assert not (tmp_path / "ran").exists()
    assert "hook ran" in running.output()


def test_signals_are_blocked_before_the_heavy_imports(tmp_path):
    (tmp_path / "contextlib.py").write_text(
        "import os, signal\nos._exit(7 * (signal.SIGTERM in signal.pthread_sigmask(0, [])))"
    )
    env = base_env(tmp_path) | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run([TFINIT, "true"], env=env).returncode == 7


@pytest.mark.parametrize("namespace", [True, False])
def test_orphans_are_adopted_and_reaped(start, namespace):
    script = "(sleep 600 &); for i in $(seq 50); do (true &); done; echo ready; exec sleep 700"
    running = start(TFINIT, "sh", "-c", script, namespace=namespace).wait_for("ready")
    until(lambda: [child.name() for child in running.main.children()] == ["sleep", "sleep"])
    assert running.signal().wait() == 143


def test_the_command_shares_our_group_and_outlives_us(start):
    running = start(TFINIT, *WITNESS).wait_for("ready")
    (command,) = running.main.children()
    assert os.getpgid(command.pid) == running.main.pid
    running.signal(signal.SIGKILL).wait()
    command.send_signal(signal.SIGUSR1)
    running.wait_for("got 10")


SHOW = [
    ["grep", "-E", "^(Sig(Blk|Ign)|Umask)", "/proc/self/status"],
    ["ls", "/proc/self/fd"],
    ["cat", "/proc/self/environ", "-"],
]


@pytest.mark.parametrize(
    "setup",
    [
        "exec",
        "exec env --ignore-signal=HUP,CHLD,USR2 --block-signal=USR1",
        "exec 7</dev/null; exec",
        "exec 2>&-; exec",
        "exec <&-; exec",
        "exec env -i PATH=$PATH LANG=C 'ODD=\udcff' 'two words=1'",
    ],
)
def test_the_command_inherits_what_it_would_without_us(tmp_path, setup):
    def inherited(*command):
        argv = ["sh", "-c", f'{setup} "$@"', "-", *command]
        return subprocess.run(argv, env=base_env(tmp_path), input=b"in", capture_output=True).stdout

    for show in SHOW:
        assert inherited(TFINIT, *show) == inherited(*show) != b""


def test_the_mask_is_inherited_except_for_term(start):
    status = ("grep", "SigBlk", "/proc/self/status")
    running = start("env", "--block-signal=TERM,USR1", TFINIT, *status)
    running.wait()
    assert int(running.output().split()[1], 16) == 1 << signal.SIGUSR1 - 1


def test_an_ignored_sigchld_does_not_lose_the_exit_code(start):
    assert start("env", "--ignore-signal=CHLD", TFINIT, "sh", "-c", "exit 5").wait() == 5


def test_arguments_need_not_be_utf8(tfinit):
    assert tfinit("printf", "%s", b"\xff\xfe", text=False, input=b"").stdout == b"\xff\xfe"


def test_option_parsing_ends_at_the_command(tfinit):
    done = tfinit("echo", "-lock=false", "--help", "--", "-v")
    assert done.stdout == "-lock=false --help -- -v\n"


def test_after_two_dashes_a_subcommands_name_is_a_program(tfinit, tmp_path):
    (tmp_path / "status").symlink_to("/bin/echo")
    assert tfinit("--", "status", "hi", env={"PATH": str(tmp_path)}).stdout == "hi\n"


def test_a_closed_stderr_sends_no_log_to_stdout(start):
    running = start("sh", "-c", 'exec "$0" -v sh -c "exit 3" 2>&-', TFINIT)
    assert (running.wait(), running.output()) == (3, "")


@pytest.mark.parametrize("reader", ["gone", "stuck"])
def test_a_broken_stderr_changes_nothing(start, reader):
    read, write = os.pipe()
    os.set_blocking(write, False)
    while reader == "stuck" and _fill(write):
        pass
    os.set_blocking(write, True)
    if reader == "gone":
        os.close(read)
    running = start(TFINIT, "-v", *WITNESS, stderr=write).wait_for("ready")
    assert running.signal(signal.SIGRTMAX).wait() == 0
    assert running.output() == "ready\n"


def _fill(fd):
    try:
        return os.write(fd, b"x" * 4096)
    except BlockingIOError:
        return 0


LISTING_IMPORTS = [sys.executable, "-X", "importtime", "-m", "tfinit"]
ONLY_FOR_ENGINES = {"tfinit.engines.engine", "tfinit.locks", "tfinit.records", "tfinit.outputs"}


def imported(running):
    lines = running.output().splitlines()
    return {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}


def test_an_idle_init_sleeps(start):
    running = start(TFINIT, *WITNESS).wait_for("ready")
    states = []
    until(lambda: states.append(running.main.status()) or states[-20:] == ["sleeping"] * 20)
    assert running.main.num_threads() == 1


def test_with_no_engine_there_is_no_helper_and_no_heavy_import(start):
    running = start(*LISTING_IMPORTS, *WITNESS).wait_for("ready")
    running.signal().wait_for("got 15")  # before it passes a stop on, it looks for engines
    assert len(running.main.children(recursive=True)) == 1
    assert running.signal(signal.SIGRTMAX).wait() == 0
    assert "tfinit.core.stop" in imported(running)
    heavy = {"click", "structlog", "psutil", "typing", "ctypes", "urllib3", "yaml"}
    assert imported(running) & (ONLY_FOR_ENGINES | heavy) == set()


def test_with_an_engine_those_modules_are_imported(start, tmp_path):
    engine = shutil.copy("/bin/sh", tmp_path / "terraform")
    (tmp_path / "apply").write_text("read line")
    options = ["-v", "--state-dir=state"]
    running = start(*LISTING_IMPORTS, *options, engine, "apply", stdin=subprocess.PIPE)
    running.wait_for("found an engine").engine.kill()
    running.wait()
    assert imported(running) >= ONLY_FOR_ENGINES | {"structlog"}


def test_a_command_that_ignores_term_is_killed_inside_the_budget(start, tmp_path):
    running = start(TFINIT, "--grace=2s", "--report=r.json", *WITNESS).wait_for("ready")
    assert running.signal().wait() == 137
    assert json.loads((tmp_path / "r.json").read_text())["reason"] == "forced"


def test_a_foreign_proc_is_noticed_and_signals_still_go_through(start):
    unshare = [word for word in UNSHARE if word != "--mount-proc"]
    running = start(*unshare, TFINIT, "sh", "-c", "kill 1; exec sleep 600")
    assert running.wait() == 143
    assert "no engine can be found" in running.output()


TUNABLES = "glibc.malloc.check=0:glibc.malloc.perturb=0"


@pytest.mark.parametrize("env", [{"GLIBC_TUNABLES": TUNABLES}, {"LC_CTYPE": "C"}, {}])
@pytest.mark.parametrize("patch", ["", "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"])
def test_the_environment_is_passed_on_even_if_the_kernels_copy_is_no_good(start, env, patch):
    """The patch hides tfinit's own /proc files from it, unless it is root."""
    nobody = "from tfinit.cli import launch, main\nimport ctypes, encodings.ascii\n"
    nobody += "os.geteuid() or os.setuid(65534)\n"
    program = patched(nobody + patch) if patch else [TFINIT]
    direct, wrapped = (start(*before, "env", env=env) for before in ([], program))
    assert (direct.wait(), wrapped.wait()) == (0, 0)
    ignored = ("LAB_RUN=", "LC_CTYPE=") if patch else "LAB_RUN="
    lines = [
        [line for line in running.output().splitlines() if not line.startswith(ignored)]
        for running in (direct, wrapped)
    ]
    assert lines[1] == lines[0]


def test_the_interrupt_does_not_wait_for_the_loggers_import(start, tmp_path):
    engine = shutil.copy("/bin/sh", tmp_path / "terraform")
    (tmp_path / "apply").write_text(
        "trap 'echo got INT' INT; echo ready; while sleep 0.05; do :; done"
    )
    (tmp_path / "structlog.py").write_text("import time; time.sleep(600)")
    running = start(*patched("import sys; sys.path.insert(0, '.')"), engine, "apply")
    until(running.wait_for("ready").canaries)
    assert "tfinit" not in running.signal().wait_for("got INT").output()

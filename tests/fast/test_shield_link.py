"""A link to tfinit under an engine's name. The engine here is a shell, to need no backend."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from lab.sites import TFINIT, base_env
from lab.waiting import until
from tfinit.engines import names
from tfinit.system import host


@pytest.fixture
def bin_of(tmp_path):
    """A folder with one program: a link to tfinit, a copy of the shell, or a script."""

    def make(folder, what, name="terraform"):
        (path := tmp_path / folder / name).parent.mkdir(exist_ok=True)
        if what == "link":
            path.symlink_to(TFINIT)
        elif what in ("engine", "compiled wrapper"):
            shutil.copy("/bin/sh", path)
            os.truncate(path, path.stat().st_size + (64 << 20) * (what == "engine"))
        else:
            path.write_text(f"#!/bin/sh\n{what}\n")
            path.chmod(0o755)
        return path

    return make


@pytest.fixture
def call(tmp_path):
    """`terraform apply` has the shell run the file `apply`."""

    def call(path, script, *words, env=(), **how):
        for name in ("apply", "plan", "version"):
            (tmp_path / name).write_text(script)
        folders = [str(tmp_path / folder) for folder in path.split()]
        env = base_env(tmp_path) | {"PATH": ":".join([*folders, "/usr/bin:/bin"])} | dict(env)
        how = {"stdout": -1, "stderr": -1, "stdin": subprocess.DEVNULL} | how
        return subprocess.Popen(words, cwd=tmp_path, env=env, start_new_session=True, **how)

    return call


@pytest.fixture
def shielded(bin_of, call):
    bin_of("a", "link"), bin_of("b", "engine")
    return lambda script, command="apply", **how: call("a b", script, "terraform", command, **how)


def result(process):
    return *process.communicate(timeout=60), process.returncode


@pytest.mark.parametrize("command", ["apply", "plan", "version"])
@pytest.mark.parametrize(
    ("end", "code"), [("exit 0", 0), ("exit 2", 2), ("exit 137", 137), ("kill -USR2 $$", -12)]
)
def test_output_input_and_end_are_the_engines(shielded, command, end, code):
    script = f"cat; printf 'no \\377 newline' >&2; {end}"
    process = shielded(script, command, stdin=-1, env={"TFINIT_QUIET": "1"})
    output, errors = process.communicate(bytes(range(256)))
    assert (output, process.returncode) == (bytes(range(256)), code)
    assert errors.partition(b"tfinit:")[0] == b"no \xff newline"


@pytest.mark.parametrize("kind", ["pipe", "socket", "file"])
def test_two_outputs_in_one_keep_their_order(shielded, tmp_path, kind):
    script = "for n in $(seq 2000); do echo $n; echo -$n >&2; done"
    if kind == "file":
        ends = [os.open(tmp_path / "out", os.O_CREAT | mode) for mode in (os.O_RDONLY, os.O_WRONLY)]
    else:
        ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    process = shielded(script, stdout=ends[1], stderr=ends[1])
    os.close(ends[1])
    assert kind != "file" or process.wait() == 0
    with open(ends[0]) as output:
        assert output.read() == "".join(f"{n}\n-{n}\n" for n in range(1, 2001))
    assert process.wait() == 0


@pytest.mark.parametrize("command", ["apply", "version"])
def test_the_environment_descriptors_and_signals_are_the_callers(shielded, call, command):
    script = "env | sort; ls /proc/$$/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status"
    how = {
        "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
        "pass_fds": os.pipe(),
    }
    bare = result(call("a b", script, "b/terraform", command, **how))
    assert result(shielded(script, command, **how)) == bare


@pytest.mark.parametrize(("command", "cache"), [("init", ""), ("version", "cache")])
def test_only_an_init_with_a_plugin_cache_leaves_the_quick_path(shielded, tmp_path, command, cache):
    (tmp_path / "init").write_text("")
    env = {"PYTHONPROFILEIMPORTTIME": "1", "TFINIT_PLUGIN_CACHE": cache}
    _, imports, code = result(shielded("", command, env=env))
    assert (code, b"tfinit.core" in imports) == (0, False)


def test_a_command_that_takes_no_lock_is_simply_executed(shielded):
    process = shielded("echo $$", "version")
    assert result(process) == (b"%d\n" % process.pid, b"", 0)


def test_a_slow_reader_loses_nothing_and_costs_bounded_memory(shielded):
    process = shielded("head -c 60000000 /dev/zero")
    (keeper,) = until(psutil.Process(process.pid).children)

    def is_blocked():
        writers = [one for one in keeper.children(recursive=True) if one.name() == "head"]
        return writers and writers[0].io_counters().write_chars > 1 << 20

    until(is_blocked)
    most = total = 0
    while total < 55_000_000:
        total += len(process.stdout.read(1 << 20))
        most = max(most, keeper.memory_info().rss)
    assert total + len(process.stdout.read()) == 60_000_000
    assert (process.wait(), most < 40 << 20) == (0, True)


@pytest.mark.parametrize("name", ["tofu", "terraform1.5.7", "terraform_1.9.0", "other"])
def test_the_real_engine_is_beside_the_link_or_next_on_path(bin_of, call, name):
    for folder in "acd":
        bin_of(folder, f"echo {folder}", name)
    link, env = bin_of("b", "link", name), {"TFINIT_ENGINE": "oth*"}
    assert result(call("a b c d", "", link, "version", env=env))[0] == b"c\n"
    assert result(call("d c", "", link, "version", env=env))[0] == b"d\n"
    bin_of("b", "echo beside", f"{name}.real")
    assert result(call("b c", "", name, "version", env=env))[0] == b"beside\n"


LOOPS = {
    "nothing": [],
    "another link": ["link"],
    "a wrapper that executes the first on PATH": ['exec terraform "$@"'],
    "a wrapper that calls it, with more arguments": ['terraform "$@" -no-color'],
    "two wrappers": ['exec terraform "$@"', 'terraform "$@"; exit $?'],
}


@pytest.mark.parametrize("command", ["apply", "version"])
@pytest.mark.parametrize("after", LOOPS)
def test_it_never_calls_itself_in_a_loop(bin_of, call, command, after):
    for folder, what in zip("abc", ["link", *LOOPS[after]], strict=False):
        bin_of(folder, what)
    _, errors, code = result(call("a b c a", "", "terraform", command))
    assert (code, b"no real one is to be found" in errors) == (127, True)
    bin_of("z", "engine")
    assert result(call("a b c a z", "echo real", "terraform", command)) == (b"real\n", b"", 0)


def test_an_engines_own_call_goes_through_the_same_wrapper(bin_of, call, tmp_path):
    bin_of("a", "link"), bin_of("b", f'echo wrapper; exec {bin_of("z", "engine")} "$@"')
    script = '[ "$INNER" ] || INNER=1 terraform version; true'
    assert result(call("a b", script, "terraform", "apply")) == (b"wrapper\nwrapper\n", b"", 0)


def test_a_bad_variable_is_named(shielded):
    _, errors, code = result(shielded("", env={"TFINIT_GRACE": "soon"}))
    assert (code, errors.startswith(b"tfinit: TFINIT_GRACE: 'soon'")) == (125, True)


@pytest.mark.parametrize("words", ["terraform apply", "b/terraform apply", "env terraform apply"])
def test_the_option_shields_the_command_and_what_is_on_its_path(bin_of, call, tmp_path, words):
    bin_of("b", "engine")
    script = "echo ${PATH%%:*}; command -v tofu; echo 'x.y: Creating...'; sleep 0.5; kill -9 $$"
    options = [TFINIT, "--shield", "--report=report"]
    output, _, code = result(call("b", script, *options, *words.split()))
    shims, _ = output.decode().splitlines()
    (run,) = json.loads((tmp_path / "report").read_text())["runs"]
    assert run["untracked"]["in_flight"] == [{"address": "x.y", "action": "create"}]
    assert (code, os.path.exists(shims)) == (137, False)


@pytest.mark.parametrize("how", ["exec", ""])
def test_a_compiled_wrapper_that_looks_on_path_is_no_loop(bin_of, call, how):
    bin_of("a", "link"), bin_of("b", "compiled wrapper"), bin_of("c", "echo real")
    script = f"[ $N ] && exit 9; export N=1; {how} terraform version; exit"
    assert result(call("a b c", script, "terraform", "version")) == (b"real\n", b"", 0)


@pytest.mark.parametrize("command", ["version", "apply"])
@pytest.mark.parametrize("setting", ["PYTHONHOME=/opt", "PYTHONPATH=lib", "PYTHONIOENCODING=x"])
def test_a_scripts_settings_for_python_are_not_the_shields(
    bin_of, call, tmp_path, setting, command
):
    bin_of("b", "engine"), bin_of("lib", "raise SystemExit(9)", "enum.py")
    words = TFINIT, "env", setting, "terraform", command
    output, errors, code = result(call("b", "env", *words))
    assert (setting.encode() in output.splitlines(), errors, code) == (True, b"", 0)


@pytest.mark.parametrize("alias", ["terraform", "tf"])
@pytest.mark.parametrize("command", ["version", "apply"])
def test_a_script_may_give_an_engine_another_name(bin_of, call, alias, command):
    bin_of("b", "engine", "tofu")
    script = f'ln -s "$(command -v tofu)" {alias}; ./{alias} {command}'
    assert result(call("b", "echo real", TFINIT, "sh", "-c", script)) == (b"real\n", b"", 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_who_cannot_run_tfinit_gets_the_engine_itself(call, tmp_path):
    """As when root has installed it with a Python in its own home."""
    tmp_path.chmod(0o700)
    (tmp_path / "venv").symlink_to(sys.prefix)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (public := Path(name)).chmod(0o755)
        (public / "terraform").symlink_to(shutil.which("basename"))
        script = f"#!{tmp_path}/venv/bin/python\nfrom tfinit.__main__ import main\nmain()\n"
        (public / "tfinit").write_text(script)
        (public / "tfinit").chmod(0o755)
        drop = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
        words = public / "tfinit", *drop, "bash", "-c", "terraform version; exit"
        assert result(call(name, "", *words))[::2] == (b"version\n", 0)


def test_the_settings_for_tfinits_below_have_no_secret_and_go_at_the_exit(start, tmp_path):
    (tmp_path / "shm").mkdir()
    own_shm = ["sh", "-c", 'mount --bind shm /dev/shm && exec "$@"', "-"]
    options = ["--grace=1m", "--on-run=echo SECRET", "sh", "-c", "cat /dev/shm/.tfinit-*"]
    running = start(*own_shm, TFINIT, *options, env={"TFINIT_HOOK": ": SECRET"}, namespace=True)
    assert (running.wait(), list((tmp_path / "shm").iterdir())) == (0, [])
    assert "TFINIT_GRACE=60" in running.output()
    assert "SECRET" not in running.output()


def test_our_own_program_is_no_engine_while_it_still_has_the_name_of_its_link(start, tmp_path):
    """The single file has that name for an instant. Here this test's Python is that program."""
    (link := tmp_path / "tofu").symlink_to(host.program(os.getpid()))
    running = start(link, "-c", "print('ready', flush=True); input()", stdin=subprocess.PIPE)
    info = host.look(running.wait_for("ready").main.pid)
    assert (info.name, names.is_shield(info, ())) == ("tofu", True)
    assert not names.runs_engine(info, ())

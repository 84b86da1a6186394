"""Options, variables, help and completion."""

import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.sites import TFINIT, base_env
from tfinit.cli import commands as cli
from tfinit.cli import configure, launch
from tfinit.core import options

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arguments", "env", "name"),
    [
        (["--grace", "soon"], {}, "--grace"),
        (["--grace=0"], {}, "--grace"),
        (["--drain=-1"], {}, "--drain"),
        (["--unlock=always"], {}, "--unlock"),
        (["--report=."], {}, "--report"),
        (["--state-dir=/etc/passwd"], {}, "--state-dir"),
        (["-e", "256"], {}, "-e"),
        (["-p", "NOPE"], {}, "-p"),
        (["--rewrite=TERM"], {}, "--rewrite"),
        (["--rewrite=KILL:TERM"], {}, "--rewrite"),
        (["--graec=1"], {}, "--graec"),
        ([], {"TFINIT_GRACE": "1h30"}, "TFINIT_GRACE"),
        ([], {"TFINIT_HOOK_TIMEOUT": "inf"}, "TFINIT_HOOK_TIMEOUT"),
        ([], {"TFINIT_FORWARD_FIRST": "maybe"}, "TFINIT_FORWARD_FIRST"),
        ([], {"TFINIT_LOG_FORMAT": "xml\n"}, "TFINIT_LOG_FORMAT"),
        ([], {"TFINIT_VERBOSE": "lots"}, "TFINIT_VERBOSE"),
        ([], {"TINI_VERBOSITY": "loud"}, "TINI_VERBOSITY"),
    ],
)
def test_bad_input_exits_125_with_its_name_and_an_example(tfinit, tmp_path, arguments, env, name):
    done = tfinit(*arguments, "touch", "started", env=env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert name in done.stderr
    assert "like" in done.stderr
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    "arguments", [[], ["--"], ["-v"], ["--grace"], ["check"], ["check", "--here", "pod.yaml"]]
)
def test_what_is_missing_is_named(tfinit, arguments):
    done = tfinit(*arguments)
    assert (done.returncode, "like" in done.stderr) == (125, True)


@pytest.mark.parametrize(("namespace", "code"), [(4026531836, 125), (4026532200, 0)])
def test_prestop_needs_a_pid_only_outside_a_container(start, namespace, code):
    # The suite may itself be in a container, so a /proc is made up. Linux gives its first PID
    # namespace the first of these numbers. Even a broken guard is alone in a real one.
    setup = f"""
        mount -t tmpfs none /proc; mkdir -p /proc/self/ns
        ln -s 'pid:[{namespace}]' /proc/self/ns/pid; exec "$@"
    """
    running = start("sh", "-ec", setup, "-", TFINIT, "prestop", "--wait-only", namespace=True)
    assert (running.wait(), "--pid" in running.output()) == (code, bool(code))


def test_an_empty_variable_is_unset(tfinit):
    env = {option.variable: "" for option in options.ALL if option.variable}
    assert len(env) == 20
    done = tfinit("true", env=env)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_flag_beats_its_variable(tfinit):
    env = {"TFINIT_HOOK": "echo variable", "TFINIT_GRACE": "nonsense", "TFINIT_UNLOCK": "Safe"}
    assert tfinit("--hook=echo flag", "--grace=1m", "true", env=env).stderr == "flag\n"


def test_options_count_on_either_side_of_a_subcommand(tfinit):
    env = {"TFINIT_STATE_DIR": "/etc/passwd"}
    assert tfinit("--state-dir=a", "status").stdout == "No recorded runs.\n"
    assert tfinit("status", "--state-dir=a").stdout == "No recorded runs.\n"
    assert tfinit("--state-dir=a", "status", env=env).stdout == "No recorded runs.\n"


def test_json_logs_are_json(tfinit):
    done = tfinit("--log-format=json", "--", "no\nsuch")
    assert json.loads(done.stderr).keys() >= {"event", "level", "timestamp"}


def test_help_fits_a_screen(tfinit):
    lines = tfinit("--help").stdout.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert lines[-1].startswith("Example: tfinit ")


def test_help_leads_with_the_options_that_most_runners_need(tfinit):
    first = tfinit("--help").stdout.split("\n\n")[1]
    assert re.findall(r"(?m)^  (--\S+)", first) == ["--grace", "--records", "--state-dir"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("--gr", "--grace"),
        ("pre", "prestop"),
        ("recover --dr", "--dry-run"),
        ("--unlock s", "safe"),
    ],
)
def test_bash_completes(tmp_path, typed, offered):
    script = f"""
        eval "$(_TFINIT_COMPLETE=bash_source tfinit)"
        COMP_WORDS=(tfinit {typed}); COMP_CWORD={len(typed.split())}
        _tfinit_completion tfinit; echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], env=base_env(tmp_path), stdout=-1, text=True)
    assert done.stdout == offered + "\n"


def test_the_reference_has_every_option_and_variable_and_no_other():
    reference = (ROOT / "docs/reference.md").read_text()
    params = [it for command in (cli.cli, *cli.cli.commands.values()) for it in command.params]
    spellings = {it for param in params for it in param.opts if it.startswith("-")}
    assert set(re.findall(r"`(--?[a-z][a-z-]*)[` ]", reference)) == spellings | {"-h", "--help"}
    variables = {row.variable for row in options.ALL if row.variable} | {*configure.PLATFORM_GRACE}
    assert variables <= set(re.findall(r"[A-Z_]+", reference))
    for name in cli.cli.commands:
        assert f"tfinit {name}" in reference


VALUES = [
    "30s",
    "0",
    "143",
    "TERM",
    "TERM:INT",
    "safe",
    "json",
    "kubernetes",
    "x y",
    "",
    "-v",
    "--",
    "a=b",
    ".",
]
SPELLINGS = [spelling for option in options.ALL for spelling in option.spellings]
ODD = [
    "--",
    "-",
    "-vv",
    "-gv",
    "-e1",
    "--gr",
    "-h",
    "--version",
    "status",
    "terraform",
    "--install",
]
PAIRS = st.tuples(st.sampled_from(SPELLINGS), st.sampled_from(VALUES))
PHRASES = PAIRS | PAIRS.map(lambda pair: ["=".join(pair)])
PHRASES |= st.tuples(st.sampled_from(SPELLINGS) | st.sampled_from(ODD))


@settings(max_examples=2000)
@given(st.lists(PHRASES, max_size=4), st.lists(st.sampled_from(ODD), max_size=3))
def test_whatever_the_quick_parser_accepts_click_reads_alike(phrases, command):
    words = [word for phrase in phrases for word in phrase] + command
    if found := launch.parse_quickly(words):
        with mock.patch.object(launch, "supervise") as by_click:
            cli.cli.main(words, standalone_mode=False)
        typed, argv = found
        by_click.call_args.args[0].pop("argv")
        by_click.assert_called_once_with(typed, argv, None)


def test_the_quick_parser_takes_every_option_and_leaves_the_subcommands():
    assert set(options.SUBCOMMANDS) == set(cli.cli.commands)
    for option in options.ALL:
        values = [[value] for value in VALUES] if isinstance(option.kind, options.Value) else [[]]
        for spelling in option.spellings:
            assert any(launch.parse_quickly([spelling, *value, "true"]) for value in values), (
                spelling
            )


def test_only_the_single_file_can_install_itself(tfinit, tmp_path):
    done = tfinit("--install", "tools")
    assert (done.returncode, "make binary" in done.stderr) == (125, True)


@pytest.mark.xfail(strict=True, reason="Python itself refuses to start; the single file does not")
def test_a_directory_as_input_is_the_commands(start):
    assert start("sh", "-c", f"exec {TFINIT} true < /").wait() == 0

"""Values as people type them just work, and a setting that has no effect says so."""

import json
import os
import shutil

import pytest

from lab.sites import base_env
from tfinit.cli.configure import configure
from tfinit.core import misspelt, options
from tfinit.core.settings import BadInput
from tfinit.shield import inherited


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The settings that these variables give, less what only records how they were written."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/runner")
    monkeypatch.setattr(inherited, "_read", dict)

    def read(**variables):
        environ = {"HOME": "/home/runner"} | variables
        return configure({}, environ, "init")._replace(passed_down={})

    return read


@pytest.fixture
def engine_on_path(tmp_path):
    """A shell by the engine's name: `terraform apply` runs the file `apply`."""
    (tmp_path / "bin").mkdir()
    os.truncate(shutil.copy("/bin/sh", tmp_path / "bin/terraform"), 64 << 20)
    (tmp_path / "apply").write_text("echo applied")
    return {"PATH": f"{tmp_path}/bin:{base_env(tmp_path)['PATH']}"}


GOOD = {
    "TFINIT_GRACE": "1m 30s",
    "TFINIT_DRAIN": "5",
    "TFINIT_FORWARD_FIRST": "true",
    "TFINIT_SHIELD": "false",
    "TFINIT_ENGINE": "tf*,other",
    "TFINIT_UNLOCK": "never",
    "TFINIT_STATE_DIR": "/var/lib/my state",
    "TFINIT_PLUGIN_CACHE": "cache",
    "TFINIT_REPORT": "out/report.json",
    "BUILDKITE_CANCEL_SIGNAL_TIMEOUT": "7s",
}
LEFT_IN = ['"{}"', "'{}'", "{}\r", "{}\n", " {}", "{}\t ", '"{}"\r', "\"'{}'\"", "\u201c{}\u201d"]
LEFT_IN += ["\u00a0{}", "\ufeff{}", "{} # why", '"{}"  #why\r']


@pytest.mark.parametrize("variable", GOOD)
def test_what_an_env_file_leaves_round_a_value_is_no_part_of_it(read, variable):
    meant = read(**{variable: GOOD[variable]})
    assert meant != read()
    for form in LEFT_IN:
        assert read(**{variable: form.format(GOOD[variable])}) == meant, form


@pytest.mark.parametrize("blank", ["\r", " ", '""', "''\r", " # none"])
def test_a_blank_variable_is_unset(read, blank):
    assert read(**dict.fromkeys(options.VARIABLES, blank)) == read()


@pytest.mark.parametrize("text", ["[tf*, other]", '["tf*","other"]', "[tf* other]", "tf*\nother\n"])
def test_a_list_may_be_written_as_a_template_does(read, text):
    assert read(TFINIT_ENGINE=text).engines == ("tf*", "other")


def test_brackets_in_a_pattern_stay(read):
    assert read(TFINIT_ENGINE="[a-z]*[0-9]").engines == ("[a-z]*[0-9]",)


AT_HOME = ["~/state", "$HOME/state", "${HOME}/state", '"$HOME"/state', '"~/state"\r']


@pytest.mark.parametrize("text", [*AT_HOME, "file:///home/runner/state"])
def test_a_path_is_expanded_where_no_shell_has(read, text):
    assert read(TFINIT_STATE_DIR=text).state_dir == "/home/runner/state"


@pytest.mark.parametrize("name", ["o'brien", "Build #12", "50%", "a$", "c++ (new)"])
def test_an_odd_name_is_still_a_name(read, name):
    assert read(TFINIT_STATE_DIR=f"/srv/{name}/state").state_dir == f"/srv/{name}/state"


@pytest.mark.parametrize("name", ["$HOME", "a # b", "{{x}}", "a\\b", "it's\r"])
def test_a_folder_that_exists_is_meant_as_it_is_written(read, tmp_path, name):
    (tmp_path / name).mkdir()
    for path in (tmp_path / name, tmp_path / name / "state"):
        assert read(TFINIT_STATE_DIR=str(path)).state_dir == str(path)


NO_PATHS = {
    "s3://key:SECRET@bucket/state": "URL",
    "$NOWHERE/state": "$NOWHERE, which is not set",
    "/data/${NOWHERE}": "$NOWHERE, which is not set",
    "$(POD_NAME)/state": "placeholder",
    "${{ runner.temp }}/state": "placeholder",
    "${DIR:-/data}": "placeholder",
    "/data/{{ .Release.Name }}": "placeholder",
    "%TEMP%/state": "placeholder",
    "<no value>": "placeholder",
    "C:\\state": "Windows",
    '"/var/lib/tfinit': "quote",
    "/a\n/b": "line break",
    "~nobody-at-all/state": "user",
    "--grace": "option",
    "true": "no path",
    "null": "no path",
}


@pytest.mark.parametrize("text", NO_PATHS)
@pytest.mark.parametrize("variable", ["TFINIT_STATE_DIR", "TFINIT_PLUGIN_CACHE", "TFINIT_REPORT"])
def test_what_cannot_be_a_path_is_refused_with_the_cause(read, variable, text):
    with pytest.raises(BadInput) as refusal:
        read(**{variable: text})
    assert str(refusal.value).startswith(variable) and NO_PATHS[text] in str(refusal.value)
    assert "SECRET" not in str(refusal.value)


def test_flags_are_read_as_variables_are(tfinit, tmp_path):
    flags = ['--report="$HOME/out.json"\r', "--grace", "'30s'", "--unlock=never\r"]
    assert tfinit(*flags, "true").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


HOOKS = ['"echo ran"', "'echo ran'\r", "echo ran\r", ":\r\necho ran\r\n", '"$HOME/my hook"']


@pytest.mark.parametrize("hook", [*HOOKS, '"echo" "ran"'])
def test_a_hook_from_an_env_file_runs_once(tfinit, tmp_path, hook):
    (tmp_path / "my hook").write_text("#!/bin/sh\necho ran")
    (tmp_path / "my hook").chmod(0o755)
    done = tfinit("tfinit", "true", env={"TFINIT_HOOK": hook}, text=False, input=b"")
    assert done.stderr == b"ran\n"


def test_a_path_that_is_passed_down_is_not_read_a_second_time(tfinit, tmp_path, engine_on_path):
    (folder := tmp_path / "$NOWHERE # 1").mkdir()
    shutil.copy(tmp_path / "apply", folder)
    done = tfinit(
        "--state-dir=state", "sh", "-c", "terraform apply", cwd=folder, env=engine_on_path
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "applied\n", "")


MISSPELT = {
    "TFINIT_UNLOCK_POLICY": "TFINIT_UNLOCK",
    "TFINIT_SHEILD": "TFINIT_SHIELD",
    "TFINIT_STATEDIR": "TFINIT_STATE_DIR",
    "TFINIT_STATE": "TFINIT_STATE_DIR",
    "TFINIT_GRACE_PERIOD": "TFINIT_GRACE",
    "TFINIT_PLUGIN_CACHE_DIR": "TFINIT_PLUGIN_CACHE",
    "TFINIT_HOOKTIMEOUT": "TFINIT_HOOK_TIMEOUT",
    "TFINIT_NO_SHIELD": "TFINIT_SHIELD=false",
    "TFINIT-GRACE": "TFINIT_GRACE",
    "tfinit_grace": "TFINIT_GRACE",
    "TFINIT_GRACE ": "TFINIT_GRACE",
    "\ufeffTFINIT_GRACE": "TFINIT_GRACE",
    "export TFINIT_GRACE": "TFINIT_GRACE",
    "TF_INIT_GRACE": "TFINIT_GRACE",
    "TFINT_STATE_DIR": "TFINIT_STATE_DIR",
    "TFINIT_XYZZY": "lists the options",
}
OTHERS = """TFINIT TFINIT_VERSION TFINIT_PORT TFINIT_SERVICE_HOST TFINIT_SERVICE_PORT_HTTP
    TFINIT_PORT_80_TCP TFINIT_PORT_80_TCP_ADDR TFINIT_RUNNER_SERVICE_PORT TFINIT_RUNNER_PORT
    TF_INIT_ARGS TF_IN_AUTOMATION TG_LOG_FORMAT INIT_HOOK PIP_QUIET MY_TFINIT_PATH"""


@pytest.mark.parametrize("name", MISSPELT)
def test_a_misspelt_variable_gets_its_likely_name(name):
    assert options.suspects({name: "/x"}) == [name]
    assert misspelt.complaint(name, "/x")[1].endswith(MISSPELT[name])


def test_other_peoples_variables_and_our_own_are_no_alarm(tfinit, engine_on_path):
    env = dict.fromkeys(OTHERS.split(), "1") | {"TFINIT_EMPTY": ""} | engine_on_path
    done = tfinit("--hook=tfinit true", "terraform", "apply", env=env)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_misspelt_variable_is_one_warning_and_the_command_runs(tfinit, engine_on_path):
    env = engine_on_path | {"TFINIT_SHEILD": "SECRET", "TFINIT_LOG_FORMAT": "json"}
    script = "terraform apply; terraform apply; TFINIT_GRAC=1 terraform apply"
    done = tfinit("sh", "-c", script, env=env)
    assert (done.returncode, done.stdout) == (0, "applied\n" * 3)
    first, second = map(json.loads, done.stderr.splitlines())
    assert (first["code"], "SECRET" in done.stderr) == ("setting_ignored", False)
    assert ("like TFINIT_SHIELD" in first["event"], "like TFINIT_GRACE" in second["event"]) == (
        1,
        1,
    )


@pytest.mark.parametrize("words", [["status"], ["check", "-"]])
def test_a_subcommand_warns_of_it_too(tfinit, words):
    done = tfinit(*words, env={"TFINIT_STATEDIR": "/x"}, input="kind: Service")
    assert (done.returncode, done.stderr.count("like TFINIT_STATE_DIR")) == (0, 1)


@pytest.mark.parametrize(
    ("words", "env", "idle"),
    [
        ("--reserve=5s true", {}, "--reserve"),
        ("tfinit true", {"TFINIT_RESERVE": "5s"}, "TFINIT_RESERVE"),
        ("--hook-timeout=5s true", {}, "--hook-timeout"),
        ("--shield --no-shield true", {}, "--shield"),
        ("--drain=5s status", {}, "--drain"),
        ("--state-dir=x check -", {}, "--state-dir"),
        ("--reserve=5s true", {"BUILDKITE_CANCEL_SIGNAL_TIMEOUT": "30"}, None),
        ("--hook=: tfinit true", {"TFINIT_HOOK_TIMEOUT": "5s"}, None),
        ("--no-shield true", {"TFINIT_SHIELD": "true"}, None),
        ("--grace=9s -v status", {"TFINIT_DRAIN": "5s"}, None),
    ],
)
def test_an_option_with_no_effect_in_its_company_says_so_once(tfinit, words, env, idle):
    done = tfinit(*words.split(), env=env, input="kind: Service")
    assert (done.returncode, done.stderr.count("\n")) == (0, bool(idle))
    assert not idle or f"{idle} has no effect" in done.stderr


def test_what_only_looks_like_a_comment_or_a_switch_keeps_its_meaning(read, tmp_path):
    (tmp_path / "1").mkdir()
    assert read(TFINIT_HOOK="#notify\necho sent").hook == "#notify\necho sent"
    assert configure({"hook": '"./my hook.sh"'}, {}, "init").hook == '"./my hook.sh"'
    assert read(TFINIT_REPORT="/tmp/run #a1.json").report == "/tmp/run #a1.json"
    assert read(TFINIT_STATE_DIR="1").state_dir == str(tmp_path / "1")


@pytest.mark.parametrize("text", ['"s3://key:SECRET@bucket/x', "$PLACE"])
def test_a_url_is_refused_however_it_comes_and_is_not_repeated(read, text):
    with pytest.raises(BadInput, match="is a URL") as error:
        read(TFINIT_STATE_DIR=text, PLACE="s3://key:SECRET@bucket/x")
    assert "SECRET" not in str(error.value)

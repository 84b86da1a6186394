"""A probe has the variables of its run, and takes a backend's values as they are."""

import json
import shutil

import pytest

from lab import wrappers
from lab.probing import kill, released
from lab.recovering import evict, in_new_container, recover
from lab.sites import APPLY, ENCRYPTION

PASSPHRASE = 'it\'s a "long" $pass \\ phrase; `é`'
BY_VARIABLE = {"pbkdf2": {"key": {"passphrase": "${var.key}", "iterations": 200000}}}
FROM_FILE = "-var-file=../my keys.json"


@pytest.fixture
def encrypted(make_site):
    """On gcs an engine decrypts the state even to unlock it."""
    site = make_site("tofu", "gcs")
    site.terraform["encryption"] = ENCRYPTION | {"key_provider": BY_VARIABLE}
    site.blocks["variable"] = {"key": {"type": "string"}}
    (site.root / "my keys.json").write_text(json.dumps({"key": PASSPHRASE}))
    site.init(FROM_FILE).run(*APPLY, FROM_FILE, "-target=time_static.done")
    assert b"encrypted_data" in site.backend.state()
    return site


@pytest.mark.parametrize(
    "way",
    [
        "-var",
        pytest.param("TF_CLI_ARGS_apply", marks=pytest.mark.only_from("all")),
        "a file that is then removed",
    ],
)
def test_a_passphrase_from_a_variable(encrypted, way):
    site, env = encrypted, {"TF_VAR_key": "another one, which an option overrides"}
    command = site.engine, *APPLY, "-var=key=an earlier one", "-var", f"key={PASSPHRASE}"
    if way == "TF_CLI_ARGS_apply":
        command, env[way] = (), f"'{FROM_FILE}'"
    elif way != "-var":
        command = wrappers.shell(f"{wrappers.SCRIPT} '{FROM_FILE}'; :")
    running = site.supervise(*command, env=env).identified()
    (site.root / "my keys.json").unlink()
    kill(running)
    assert released(site)
    assert "$pass" not in running.output() + site.report_file.read_text()
    assert way.startswith("a file") or site.verdict()["untracked"]["compared"]


def test_a_recovery_reads_the_runs_files_of_variables_again(encrypted):
    site = evict(encrypted, encrypted.engine, *APPLY, "-var=key=$pass", FROM_FILE)
    assert "$pass" not in site.records()[0].read_text()
    assert (recover(site, cwd=site.root)[0], released(site)) == (0, True)
    assert site.verdict()["untracked"]["compared"]


def test_the_next_run_lends_its_variables_and_its_checkout(encrypted):
    site, given = encrypted, f"-var=key={PASSPHRASE}"
    elsewhere = {"XDG_STATE_HOME": str(site.root / "xdg")}
    running = site.supervise(site.engine, *APPLY, given, env=elsewhere).identified()
    running.signal(9).wait()
    site.folder = site.folder.rename(site.root / "next")
    assert site.supervise(site.engine, "plan", given, env=elsewhere).wait() == 0


@pytest.mark.only_from("pairs")
def test_a_start_with_a_state_directory_lends_its_commands_variables(encrypted):
    given = f"-var=key={PASSPHRASE}"
    site = evict(encrypted, encrypted.engine, *APPLY, given)
    assert in_new_container(site, site.engine, "plan", given).wait() == 0


@pytest.mark.only_from("pairs")
def test_recover_takes_variables_from_its_environment(encrypted):
    site = evict(encrypted, encrypted.engine, *APPLY, "-var", f"key={PASSPHRASE}")
    env = {"TF_CLI_ARGS_apply": f"'{FROM_FILE}'"}
    assert (in_new_container(site, "recover", env=env).wait(), released(site)) == (0, True)


def test_a_backends_value_and_an_encryption_that_need_variables_need_no_directory(make_site):
    site = make_site("tofu")
    site.config["key"], site.blocks["variable"] = "${var.name}", {"name": {}, "key": {}}
    site.env["TF_ENCRYPTION"] = json.dumps(ENCRYPTION | {"key_provider": BY_VARIABLE})
    given = f"-var=name={site.backend.name}", f"-var=key={PASSPHRASE}"
    running = site.init(*given).supervise(site.engine, *APPLY, *given).holding()
    shutil.rmtree(site.folder)
    kill(running)
    assert released(site)


def test_an_engine_whose_unlock_takes_no_variables_is_given_none(make_site):
    """The helper on a relative path is what has the probe run in the real directory."""
    site = make_site()
    site.blocks["variable"] = {"size": {}}
    key, secret = map(site.env.pop, site.backend.env())
    answer = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}
    (site.folder / "answer").write_text(json.dumps(answer))
    (site.root / "aws").write_text("[default]\ncredential_process = cat answer\n")
    site.env["AWS_CONFIG_FILE"] = "../aws"
    kill(site.init().supervise(site.engine, *APPLY, "-var=size=1"))
    assert released(site)


@pytest.mark.parametrize("name", ["terraform", "tofu"])
def test_a_value_that_looks_like_a_template(make_site, name):
    site = make_site(name)
    site.backend.name += "${1}%{if}$${x}%%{y}$$${z}"
    del site.config["key"]
    running = site.init(f"-backend-config=key={site.backend.name}").supervise().holding()
    assert site.backend.lock()
    shutil.rmtree(site.folder)
    kill(running)
    assert released(site)

"""`tfinit recover --repair`: from a killed apply to a clean plan."""

import contextlib
import json
import re
import shutil
import signal
import stat
import threading

import pytest

from lab import backends, cluster, recovering, servers, wrappers
from lab.repairing import (
    AS_REAL,
    KEY,
    assert_converges,
    begin_repair,
    crash,
    ids,
    made,
    printed,
    repair,
    replacing,
    retry,
    with_a_mix,
)
from lab.running import freeze, is_alive
from lab.sites import APPLY, ENCRYPTION, MID_APPLY, TFINIT
from lab.terminal import Terminal
from lab.tools import tool
from lab.waiting import until

pytestmark = pytest.mark.timeout(240)
SLOW = "time_sleep.slow"
CHAIN = {
    "later": {"for_each": {"x": 1}, "depends_on": [SLOW]},
    "last": {"for_each": "${terraform_data.later}"},
}


@pytest.fixture
def mixed(make_site):
    return with_a_mix(make_site()).init()


@pytest.fixture
def plain(make_site):
    return importable(make_site()).init()


def importable(site):
    """Without this, a plan replaces a `time_sleep` that was imported."""
    site.resources["time_sleep"]["slow"]["triggers"] = {}
    return site.with_defaults()


@pytest.fixture
def behind_proxy(make_site, make_backend, proxy, engine):
    site = make_site(engine, make_backend("s3", via=proxy.url))
    site.config["max_retries"] = 1
    return with_a_mix(site)


def records(site):
    return site.root / ".local/state/tfinit"


def is_upload(request):
    return request.method == "PUT" and not request.path.endswith(".tflock")


@pytest.mark.promise(2)
@pytest.mark.parametrize("end", ["engine", "container", "stop"])
def test_the_printed_command_leads_to_a_clean_plan(make_site, engine, end):
    site = with_a_mix(make_site(engine)).init()
    output = crash(site, *replacing(site), end=end)
    value, before = printed(output, "random_id.name"), made(site)
    code, refusal = retry(site)
    command = re.search(r"apply refused.*`(tfinit [^`]* --repair \w+)` \(", refusal)[1]
    running = site.start("sh", "-c", command, namespace=True)
    assert (code, running.wait(), site.backend.lock()) == (125, 0, None)
    said = running.output()
    assert ("rotates random_password.key" in said) == (end != "stop")
    assert (value in said + refusal, made(site), ids(site)["name"]) == (False, before, value)
    assert site.start("sh", "-c", command, namespace=True).wait() == 0
    assert_converges(site)
    assert ids(site)["name"] == value
    assert [path for path in records(site).glob("[rw]*/*") if path.is_file()] == []


@pytest.mark.only_from("pairs")
@pytest.mark.parametrize("backend", sorted(set(backends.KINDS) - {*backends.NAMELESS, "s3"}))
def test_so_it_does_on_other_backends(make_site, backend):
    site = with_a_mix(make_site(backend=backend)).init()
    crash(site, *replacing(site))
    assert repair(site)[0] == 0
    assert_converges(site, "-lock-timeout=30s")


@pytest.mark.parametrize("backend", ["s3", "consul"])
def test_from_a_fresh_checkout_in_a_workspace_after_a_saved_plan(make_site, engine, backend):
    site = with_a_mix(make_site(engine, backend))
    site.blocks["variable"] = {"size": {}}
    site.resources["random_id"]["name"]["byte_length"] = "${var.size}"
    site.init().run("workspace", "new", "blue")
    site.backend.workspace, site.env["TF_VAR_size"] = "blue", "8"
    site.run("plan", "-out=saved", *replacing(site))
    del site.env["TF_VAR_size"]
    crash(site, "saved")
    shutil.rmtree(site.folder)
    site.folder = site.root / "fresh"
    site.folder.mkdir()
    site.write()
    assert repair(site)[0] == 1
    before = site.init().backend.state()
    assert repair(site, env={"TF_WORKSPACE": "default"})[0] == 0
    code, output = repair(site)
    run = re.search(r"not the one that is in use here.* --repair (\w+)`", output)[1]
    assert (code, site.backend.state()) == (1, before)
    code, output = repair(site, run=run)
    assert (code, "the variable size is not set" in output) == (1, True)
    assert site.backend.state() == before
    (site.folder / "my values").write_bytes(b"\xef\xbb\xbfsize = 8\r\n")
    assert repair(site, "--", "-auto-approve", "-var-file", "my values", run=run)[0] == 0
    site.env["TF_WORKSPACE"] = "blue"
    assert_converges(site, "-var=size=8", "-lock-timeout=30s")


def test_the_runs_own_variable_files_need_no_typing(make_site):
    site = with_a_mix(make_site())
    site.blocks["variable"] = {"size": {}, "more": {}}
    (site.folder / "prod.tfvars").write_text("size = 8")
    site.env["TF_CLI_ARGS_apply"] = "-var more=1"
    crash(site.init(), "-var-file=prod.tfvars")
    assert repair(site)[0] == 0
    assert "name" in ids(site)


@pytest.mark.parametrize("place", ["unit", "above"])
def test_a_unit_of_terragrunts_gets_its_inputs(make_site, engine, place):
    site = with_a_mix(make_site(engine))
    site.blocks["variable"] = {"size": {}}
    site.resources["random_id"]["name"]["byte_length"] = "${var.size}"
    site.resources["terraform_data"] |= CHAIN
    site.write()
    command, unit = wrappers.terragrunt(site), site.root / "unit"
    with open(unit / "terragrunt.hcl", "a") as file:
        file.write("inputs = { size = 8 }\n")
    site.env |= {"TG_TF_PATH": engine, "PATH": f"{site.env['PATH']}:{tool('terragrunt').parent}"}
    del site.env["TG_WORKING_DIR"]
    crash(site, command=command, cwd=unit)
    if place == "above":  # as in a new checkout
        shutil.rmtree(unit / ".terragrunt-cache")
        assert site.start(command[0], "init", cwd=unit).wait() == 0
    assert repair(site, cwd=unit if place == "unit" else site.root)[0] == 0
    before, last = made(site), site.start(TFINIT, *command, cwd=unit, namespace=True)
    assert (last.wait(), made(site)) == (0, before)


@pytest.mark.only_from("pairs")
def test_with_leases_a_new_pod_is_given_the_value_that_no_lease_may_hold(make_site, server):
    namespace = cluster.Namespace(server(servers.Kubernetes), ("tfinit-records", "tfinit-proof"))
    site = with_a_mix(make_site())
    site.resources["random_id"]["name"]["prefix"] = None
    old = cluster.Pod(namespace, site.init())
    running = old.apply().wait_for(MID_APPLY)
    until(lambda: SLOW in namespace.note("tfinit/journal"))
    namespace.on_record("lock_id")
    recovering.kill_container(running)
    value = printed(running.output(), "random_id.name")
    assert value not in json.dumps(namespace.leases())
    site.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    site.write()
    old.show_terminated()
    new, before = cluster.Pod(namespace, site, "next"), made(site)
    asked = "recover", "--repair=all", f"--found=random_id.name={value}"
    repairing = new.tfinit(*asked)
    assert (repairing.wait(), value in repairing.output()) == (0, False)
    assert (namespace.leases(), namespace.leases("warning"), site.backend.lock()) == ([], [], None)
    assert (retry(site)[0], made(site), ids(site)["name"]) == (0, before, value)


@pytest.mark.only_from("pairs")
def test_with_leases_a_healthy_run_is_no_alarm_and_two_repairs_both_succeed(make_site, server):
    namespace = cluster.Namespace(server(servers.Kubernetes))
    site, other = with_a_mix(make_site()).init(), make_site().init()
    running = cluster.Pod(namespace, site).apply().wait_for(MID_APPLY)
    asked = "recover", "--repair=all"
    bystander = cluster.Pod(namespace, other, "bystander").tfinit(*asked, cwd=other.root)
    assert (bystander.wait(), "not repaired" in bystander.output()) == (0, False)
    running.signal().wait()
    pods = [cluster.Pod(namespace, site, name) for name in ("one", "two")]
    repairs = [pod.tfinit(*asked, cwd=site.root) for pod in pods]
    assert [one.wait() for one in repairs] == [0, 0]
    assert (namespace.leases(), namespace.leases("warning")) == ([], [])


def test_a_dry_run_prints_the_steps_and_changes_nothing(mixed):
    crash(mixed, *replacing(mixed))

    def everything():
        files = {path: path.read_bytes() for path in records(mixed).rglob("*") if path.is_file()}
        return mixed.backend.state(), mixed.backend.lock(), files

    before, (code, output) = everything(), repair(mixed, "--dry-run")
    assert (code, everything()) == (1, before)
    assert "would drop terraform_data.renewed" in output
    assert "would import random_id.name\n" in output
    assert f"would import terraform_data.named[{json.dumps(KEY)}] [id=" in output


@pytest.mark.parametrize("backend", ["s3", "local"])
def test_the_backup_is_private_and_is_the_state_as_it_was(make_site, backend):
    mixed = with_a_mix(make_site(backend=backend)).init()
    crash(mixed, *replacing(mixed))
    before = json.loads(mixed.run("state", "pull"))
    (path,) = re.findall(r"backed the state up to (\S+)", repair(mixed, f"--found={SLOW}=0s,")[1])
    with open(path) as file:
        assert json.load(file)["resources"] == before["resources"]
    assert stat.S_IMODE((records(mixed) / "backups" / path).stat().st_mode) == 0o600


@pytest.mark.parametrize("backend", ["s3", "local"])
def test_a_state_that_a_variable_encrypts_is_mended_with_no_copy_in_the_clear(make_site, backend):
    site, given = with_a_mix(make_site("tofu", backend)), "-var=phrase=a long enough passphrase"
    key = {"pbkdf2": {"key": {"passphrase": "${var.phrase}", "iterations": 200000}}}
    site.terraform["encryption"] = ENCRYPTION | {"key_provider": key}
    site.blocks["variable"] = {"phrase": {}}
    site.init(given).run(*APPLY, given, "-target=terraform_data.renewed")
    crash(site, given)
    code, output = repair(site, "--", given)
    assert (code, "passphrase" in output, list(records(site).glob("backups/*.tfstate"))) == (
        0,
        False,
        [],
    )
    before = made(site)
    assert (retry(site, given)[0], made(site)) == (0, before)


def test_an_old_object_that_still_exists_is_left_for_the_next_apply_to_destroy(make_site, engine):
    site = importable(make_site(engine, seconds=0))
    site.resources["time_sleep"]["slow"]["lifecycle"] = {"create_before_destroy": True}
    site.init().run(*APPLY)
    old = ids(site)["slow"]
    site.resources["time_sleep"]["slow"]["create_duration"] = "300s"
    site.write()
    crash(site, f"-replace={SLOW}")
    code, output = repair(site, f"--found={SLOW}={old}", patch=AS_REAL)
    assert (code, "which is the object to be replaced" in output) == (1, True)
    assert repair(site, f"--found={SLOW}=typo", patch=AS_REAL)[0] == 1
    code, output = repair(site, f"--found={SLOW}=0s,", patch=AS_REAL)
    assert (code, f"the old object of {SLOW}\n" in output) == (0, True)
    assert "0 added, 0 changed, 1 destroyed" in retry(site)[1]


@pytest.mark.parametrize("backend", ["s3", "local"])
def test_blocks_that_depend_on_what_is_not_made_yet_do_not_stop_an_import(
    make_site, engine, backend
):
    site = with_a_mix(make_site(engine, backend))
    site.resources["terraform_data"] |= CHAIN
    (site.root / "common").mkdir()
    (site.root / "note").write_text("2")
    (site.root / "common/main.tf").write_text("""variable "after" {}
        output "first" { value = terraform_data.b[0].id }
        resource "terraform_data" "b" {
          count = trimspace(file("${path.module}/../note"))
          input = var.after
        }
        resource "terraform_data" "c" { count = length(terraform_data.b) }""")
    call = {"source": "../common", "after": f"${{{SLOW}.id}}"}
    site.blocks["module"] = {"one": call, "each": call | CHAIN["last"]}
    site.blocks["output"] = {"of_one_instance": {"value": '${module.each["x"].first}'}}
    crash(site.init())
    assert repair(site, *[f"--found={SLOW}=0s,"] * (backend == "local"))[0] == 0
    assert list(site.root.rglob("*override*")) == []
    before = made(site)
    assert (retry(site)[0], made(site)) == (0, before)


@pytest.mark.xfail(strict=True, reason="an override gives all calls of a module the same keys")
def test_nor_do_they_change_an_output_of_another_call_of_their_module(make_site):
    site = make_site().with_defaults()
    (inner := site.folder / "m/inner").mkdir(parents=True)
    (inner / "main.tf").write_text('resource "terraform_data" "x" {}\noutput "o" { value = 1 }')
    (inner.parent / "main.tf").write_text("""variable "keys" {}
        module "inner" {
          source   = "./inner"
          for_each = var.keys
        }
        output "keys" { value = keys(module.inner) }""")
    site.blocks["module"] = {"live": {"source": "./m", "keys": {"a": 1}}}
    site.blocks["output"] = {"keys": {"value": "${module.live.keys}"}}
    site.init().run(*APPLY, "-target=module.live")
    site.blocks["module"]["new"] = {"source": "./m", "keys": "${terraform_data.later}"}
    site.resources["terraform_data"] = {"first": {}, "later": CHAIN["later"]}
    site.resources["time_sleep"]["slow"]["depends_on"] = ["terraform_data.first"]
    crash(site.init())
    repair(site)
    assert json.loads(site.run("output", "-json", "keys")) == ["a"]


@pytest.mark.parametrize("kind", ["module", "count", "new count"])
def test_an_import_does_not_get_in_the_way_of_a_move(make_site, engine, kind):
    site = make_site(engine).with_defaults()
    (module := site.folder / "m").mkdir()
    (module / "main.tf").write_text(
        'variable "n" {}\nresource "terraform_data" "db" { count = var.n }'
    )
    old, new = {
        "module": ("module.old", "module.new"),
        "count": ("terraform_data.old", "terraform_data.new"),
        "new count": ("terraform_data.same", "terraform_data.same"),
    }[kind]

    def configure(at, count):
        name = at.partition(".")[2]
        if kind == "module":
            site.blocks["module"] = {name: {"source": "./m", "n": count}}
        else:
            site.resources["terraform_data"] = {name: {"count": count} if count else {}}
        site.resources["time_sleep"]["slow"]["depends_on"] = [at]
        site.init()

    configure(old, 2 if old != new else None)
    site.run(*APPLY, f"-target={old}")
    site.blocks |= {"moved": [{"from": old, "to": new}]} if old != new else {}
    configure(new, 3)
    crash(site)
    code, output = repair(site)
    assert (code, "going to import" in output, "destroys" in output) == (0, True, False)
    assert "2 added, 0 changed, 0 destroyed" in retry(site)[1]


# What only a person knows


def test_a_script_is_told_what_is_left_and_a_second_call_goes_on(mixed):
    mixed.resources["time_sleep"]["quick"] = {"create_duration": "0s"}
    mixed.resources["time_sleep"]["slow"]["depends_on"] += ["time_sleep.quick"]
    mixed.write()
    crash(mixed)
    lock, (code, output) = mixed.backend.lock(), repair(mixed, "--log-format=json", patch=AS_REAL)
    lines = [json.loads(line) for line in output.splitlines()]
    asked = {one["address"]: one["event"] for one in lines if one["code"] == "repair_question"}
    assert (code, set(asked)) == (1, {SLOW, "time_sleep.quick"})
    assert re.search(r"a new time_sleep .* from 20\d\d-.*Z", asked[SLOW])
    assert "`import` failed" in asked["time_sleep.quick"]
    assert re.search(r"--repair \w+`$", lines[-1]["event"])
    assert ("named" in ids(mixed), mixed.backend.lock(), retry(mixed)[0]) == (True, lock, 125)


def test_answers_are_kept_and_a_wrong_one_can_be_taken_back(make_site):
    site = importable(make_site())
    slow = site.resources.pop("time_sleep")["slow"] | {"depends_on": []}
    site.resources = {"time_sleep": {"slow": slow, "other": slow | {"triggers": {"a": "b"}}}}
    crash(site.init())
    other = "time_sleep.other"
    site.resources["time_sleep"]["other"]["create_duration"] = "0s"
    site.write()

    def answer(*arguments):
        return repair(site, *arguments, patch=AS_REAL)

    code, output = answer(f"--found={SLOW}=nonsense")
    assert (code, "`import` failed" in output, ids(site)) == (1, True, {})
    code, output = answer(f"--found={SLOW}= '0s,' ", f"--found={other}=0s,")
    assert (code, f"{other} would be destroyed" in output, "triggers" in output) == (1, True, True)
    assert (answer()[0], retry(site)[0]) == (1, 125)
    assert (answer(f"--absent={other}")[0], list(ids(site))) == (0, ["slow"])
    assert "1 added, 0 changed, 0 destroyed" in retry(site)[1]


def test_an_object_whose_provisioner_never_ran_is_replaced_with_a_warning(plain):
    plain.resources["time_sleep"]["slow"]["provisioner"] = {"local-exec": {"command": "touch ran"}}
    plain.write()
    crash(plain)
    code, output = repair(plain, f"--found={SLOW}=1s,", patch=AS_REAL)
    assert (code, "may be wrong" in output, "going to taint" in output) == (1, True, False)
    code, output = repair(plain, f"--found={SLOW}=0s,", patch=AS_REAL)
    assert (code, f"replaces {SLOW}, which is tainted" in output) == (0, True)
    assert (retry(plain)[0], (plain.folder / "ran").exists()) == (0, True)


@pytest.mark.parametrize("given", ["-var=any=1", "saved"])
def test_without_a_journal_it_asks_about_all_that_is_still_to_be_made(make_site, engine, given):
    plain = importable(make_site(engine))
    plain.blocks["variable"] = {"any": {"default": 0}, "unused": {"default": 0}}
    plain.init().run("plan", "-var=any=1", "-out=saved")
    running = plain.supervise(plain.name, *APPLY, given, options=["--no-shield"])
    running.identified().engine.kill()
    running.wait()
    code, output = repair(plain, "--absent=all")
    assert (code, "the run had a value for any. " in output) == (1, True)
    code, output = repair(plain, "--", "-var=any=1", patch=AS_REAL)
    assert (code, output.count("may have been created"), "not whole" in output) == (1, 1, True)
    assert (
        repair(plain, "--absent=all", "--", "-var=any=1", patch=AS_REAL)[0],
        plain.backend.lock(),
    ) == (0, None)


def test_a_create_whose_line_died_with_the_container_is_asked_about(make_site, engine):
    site = importable(make_site(engine))
    site.blocks["locals"] = {"after": f"${{{SLOW}.id}}"}
    site.resources["time_sleep"]["next"] = {
        "create_duration": "0s",
        "triggers": {"a": "${local.after}"},
    }
    crash(site.init(), end="container")
    (journal,) = records(site).glob("runs/*.journal")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if SLOW not in line))
    code, output = repair(site, patch=AS_REAL)
    assert (code, re.findall(r"(\S+) may have been created", output)) == (1, [SLOW])
    assert (repair(site, f"--found={SLOW}=0s,", patch=AS_REAL)[0], "slow" in ids(site)) == (0, True)


def test_a_block_that_a_person_has_ended_holds_up_no_later_job(plain):
    crash(plain)
    plain.run("force-unlock", "-force", plain.backend.lock())
    assert repair(plain, patch=AS_REAL)[0] == 1
    plain.run(*APPLY, "-target=time_static.done")
    code, output = repair(plain, patch=AS_REAL)
    assert (code, "still refused" in output) == (0, False)


def test_at_a_terminal_it_asks(plain):
    del plain.resources["time_static"], plain.resources["time_sleep"]["slow"]["depends_on"]
    plain.write()
    crash(plain)
    (plain.root / "t.py").write_text(f"{AS_REAL}\nfrom tfinit.__main__ import main\nmain()")
    line = f'python {plain.root}/t.py recover --repair all; echo "code $?"'
    with contextlib.closing(Terminal(plain)) as terminal:
        terminal.enter(line).wait_for("Type its ID")
        terminal.enter("").wait_for("code 1")
        terminal.enter(line).wait_for("Type its ID", 2)
        terminal.press("\x03").wait_for("code 1", 2)
        terminal.enter(line).wait_for("Type its ID", 3)
        terminal.enter("wrong").wait_for("Type its ID", 4)
        terminal.enter("0s,").wait_for("code 0")
    assert (list(ids(plain)), plain.backend.lock()) == (["slow"], None)


BAD = {
    "--found=x": "needs an address and an ID",
    "--found=aws_vpc.typo=vpc-1": "the run was not making aws_vpc.typo",
    f"--absent={SLOW} --found={SLOW}=1": "both --found and --absent",
    "--repair=0badc0de": "no run '0badc0de'",
    "--accept=all": "use one of them",
    "-- -lock=true": "cannot use -lock",
    "-- -var-file=none": "cannot read none",
    "-- -var a secret": "a word is left over",
    "-var-file=x": "The engine's options go last",
}


def test_bad_input_is_named_and_changes_nothing(mixed):
    crash(mixed)
    before = mixed.backend.state(), mixed.backend.lock()
    for typed, complaint in BAD.items():
        code, output = repair(mixed, *typed.split())
        assert (code, complaint in output, "secret" in output) == (125, True, False), output
    assert (mixed.backend.state(), mixed.backend.lock()) == before


# Uploads that fail


def fail_to_upload(site, proxy, unlocks=True, interrupt=False):
    waits = {"local-exec": {"command": "until test -e go; do sleep 0.05; done"}}
    site.resources["time_sleep"]["slow"] |= {"create_duration": "0s", "provisioner": waits}
    running = site.supervise(site.name, *APPLY, *replacing(site.init()), options=[])
    engine = running.wait_for("slow: Provisioning").identified().engine
    (record,) = records(site).glob("runs/*.json")
    until(lambda: json.loads(record.read_text())["run"]["id_proof"] == "firm")
    refused = ["PUT"] if unlocks else ["PUT", "DELETE"]
    proxy.fault = lambda request: request.method in refused and is_alive(engine) and 403
    if interrupt:
        running.signal().wait()
    (site.folder / "go").touch()
    running.wait()
    (site.folder / "errored.tfstate").unlink()
    (copy,) = records(site).glob("rescued/*")
    return copy


@pytest.mark.parametrize("unlocks", [True, False])
def test_a_failed_upload_is_pushed_with_its_password(behind_proxy, proxy, unlocks):
    site, copy = behind_proxy, fail_to_upload(behind_proxy, proxy, unlocks)
    (password,) = set(re.findall(r'"result": ?"(\w{20})"', copy.read_text()))
    code, output = repair(site)
    assert (code, "import" in output, password in output, copy.exists()) == (0, False, False, False)
    assert_converges(site)
    assert password.encode() in site.backend.state()


@pytest.mark.parametrize("engine", ["tofu"])
def test_so_is_an_encrypted_one_and_nothing_is_left_in_the_clear(behind_proxy, proxy):
    site = behind_proxy
    site.terraform["encryption"] = ENCRYPTION
    fail_to_upload(site, proxy)
    assert repair(site)[0] == 0
    assert_converges(site)
    files = [path for path in site.root.rglob("*.tfstate*") if path.is_file()]
    assert [path for path in files if b"bcrypt_hash" in path.read_bytes()] == []


@pytest.mark.promise(3)
@pytest.mark.parametrize("serial_is_known", [True, False])
def test_a_state_that_has_changed_since_is_not_written_over(behind_proxy, proxy, serial_is_known):
    """The interrupt makes a second upload fail, so the copy's serial is two ahead."""
    site, copy = behind_proxy, fail_to_upload(behind_proxy, proxy, interrupt=True)
    (warning,) = records(site).glob("warnings/*.json")
    if not serial_is_known:
        warning.write_text(re.sub(r'"serial": \d+', '"serial": null', warning.read_text()))
    site.run("import", SLOW, "0s,")
    before = site.backend.state()
    assert json.loads(before)["serial"] < json.loads(copy.read_text())["serial"]
    code, output = repair(site)
    assert (code, "has changed since the run" in output) == (1, True)
    assert (site.backend.state(), copy.exists()) == (before, True)


@pytest.mark.parametrize("engine", ["tofu"])
def test_a_lock_that_was_kept_and_then_removed_vouches_for_nothing(behind_proxy, proxy):
    site = behind_proxy
    fail_to_upload(site, proxy, unlocks=False, interrupt=True)
    (record,) = records(site).glob("runs/*.json")
    record.write_text(re.sub(r'"serial": \d+', '"serial": null', record.read_text()))
    site.run("force-unlock", "-force", site.backend.lock())
    site.run("import", "random_id.name", "AAAAAAAAAAA")
    before, (_, output) = site.backend.state(), repair(site)
    assert ("has changed since the run" in output, site.backend.state()) == (True, before)


@pytest.mark.parametrize("engine", ["terraform"])
def test_with_no_serial_on_record_the_journal_shows_that_nothing_has_changed(behind_proxy, proxy):
    site = behind_proxy
    fail_to_upload(site, proxy)
    (warning,) = records(site).glob("warnings/*.json")
    warning.write_text(re.sub(r'"serial": \d+', '"serial": null', warning.read_text()))
    assert repair(site)[0] == 0
    assert_converges(site)


@pytest.mark.parametrize("engine", ["terraform"])
def test_a_copy_that_is_out_of_reach_once_is_not_given_up(behind_proxy, proxy):
    site, copy = behind_proxy, fail_to_upload(behind_proxy, proxy)
    copy.rename(away := site.root / "away")
    code, output = repair(site, "--", "-target=no such address")
    assert (code, "Going by the journal" in output) == (1, True)
    away.rename(copy)
    code, output = repair(site)
    assert (code, "going to push" in output) == (0, True)


# Others, and its own death


@pytest.mark.promise(1)
def test_it_does_not_work_while_the_run_may_be_alive(mixed):
    running = mixed.supervise(mixed.name, *APPLY, options=[]).wait_for(MID_APPLY).identified()
    freeze(running.main)
    freeze(running.engine)
    before = mixed.backend.state(), mixed.backend.lock()
    code, output = repair(mixed)
    assert (code, "may be alive" in output) == (1, True)
    copy = shutil.copytree(records(mixed), mixed.root / "copy")
    code, output = repair(mixed, f"--state-dir={copy}")
    assert (code, "cannot go on" in output) == (1, True)
    assert (mixed.backend.state(), mixed.backend.lock()) == before


def test_nor_under_a_lock_that_has_passed_to_somebody_else(mixed):
    crash(mixed)
    mixed.run("force-unlock", "-force", mixed.backend.lock())
    mixed.resources["time_sleep"]["slow"] = {"create_duration": "300s"}
    mixed.write()
    mixed.twin(f"-target={SLOW}").wait_for(MID_APPLY)
    before = mixed.backend.state(), mixed.backend.lock()
    code, output = repair(mixed)
    assert (code, "state lock" in output) == (1, True)
    assert (mixed.backend.state(), mixed.backend.lock()) == before


def test_another_states_block_is_named_and_holds_nothing_up(mixed, make_site):
    crash(mixed)
    other = make_site().with_defaults().init()
    other.env["HOME"] = mixed.env["HOME"]
    code, output = repair(other)
    run = re.search(r"run (\w+) is not repaired", output)[1]
    assert (code, repair(other, run=run)[0], bool(mixed.backend.lock())) == (0, 1, True)


class Gate:
    """Holds the upload with that number, until it is opened."""

    def __init__(self, proxy, number, status=None):
        self.reached, self.opened = threading.Event(), threading.Event()
        self._left, self._status, proxy.fault = number, status, self._fault

    def _fault(self, request):
        self._left -= is_upload(request)
        if is_upload(request) and self._left == 0:
            self.reached.set()
            self.opened.wait(120)
            return self._status


@pytest.mark.parametrize("has_lock", [True, False])
def test_of_two_at_once_only_one_writes_and_no_retry_gets_in(behind_proxy, proxy, has_lock):
    site = behind_proxy.init()
    crash(site, *replacing(site))
    if not has_lock:
        assert site.start(TFINIT, "status").wait() == 0
        site.run("force-unlock", "-force", site.backend.lock())
    gate = Gate(proxy, 2)
    first = begin_repair(site)
    assert gate.reached.wait(90)
    second = begin_repair(site).wait_for("waiting")
    gate.opened.set()
    assert (first.wait(), second.wait(), "going to" in second.output()) == (0, 0, False)
    assert_converges(site)


def test_one_that_loses_the_race_for_the_run_finds_it_repaired(mixed):
    crash(mixed)
    patch = """from tfinit.repair.one_state import StateRepair, tasks
claim = StateRepair._claim
async def late(self, claims):
    listed = await self._of_our_state()
    print("ready", flush=True)
    while not os.path.exists("go"):
        await tasks.pause(0.05)
    async def as_it_was():
        del self._of_our_state
        return listed
    self._of_our_state = as_it_was
    return await claim(self, claims)
StateRepair._claim = late"""
    second = begin_repair(mixed, patch=patch).wait_for("ready")
    assert repair(mixed)[0] == 0
    (mixed.folder / "go").touch()
    assert (second.wait(), "not safe" in second.output()) == (0, False)


@pytest.mark.promise(5)
@pytest.mark.parametrize("status", [None, 403], ids=["written", "lost"])
def test_it_can_be_killed_at_each_write_and_run_again(behind_proxy, proxy, status):
    site = behind_proxy.init()
    site.run("plan", "-out=saved", *replacing(site))
    crash(site, "saved")
    lock, kills = site.backend.lock(), 0
    while True:
        gate, serial = Gate(proxy, 1 if status is None else 2, status), site.backend.state()
        running = begin_repair(site)
        until(lambda: gate.reached.is_set() or running.popen.poll() is not None, timeout=90)  # noqa: B023
        if not gate.reached.is_set():
            break
        recovering.kill_container(running)
        gate.opened.set()
        until(lambda: site.backend.state() != serial)  # noqa: B023
        kills += 1
        assert site.backend.lock() == lock
    proxy.fault = lambda request: None
    assert (running.wait(), kills >= 5) == (0, True)
    assert_converges(site)


def test_a_state_that_no_plan_has_checked_is_still_refused(plain):
    del plain.resources["time_static"], plain.resources["time_sleep"]["slow"]["depends_on"]
    plain.write()
    crash(plain)
    patch = "from tfinit.repair import telling\ntelling.of_plan = lambda *_: os._exit(9)"
    assert (repair(plain, f"--found={SLOW}=0s,", patch=patch)[0], list(ids(plain))) == (9, ["slow"])
    code, output = retry(plain)
    assert (code, "has not been finished" in output) == (125, True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["KILL", "TERM"])
def test_a_step_that_locks_is_left_to_finish(behind_proxy, proxy, number):
    site = behind_proxy.init()
    crash(site)
    site.run("force-unlock", "-force", site.backend.lock())
    gate = Gate(proxy, 2)
    running = begin_repair(site, namespace=False)
    assert gate.reached.wait(90)
    running.signal(number)
    gate.opened.set()
    assert running.wait() != 0
    assert repair(site, namespace=False)[0] == 0
    assert_converges(site)


@pytest.mark.parametrize("engine", ["terraform"])
@pytest.mark.xfail(
    strict=True, reason="the lock of a step with no provider is not shown to be ours"
)
def test_nor_does_it_need_a_person_if_its_container_is_killed(behind_proxy, proxy):
    site = behind_proxy.init()
    crash(site, *replacing(site))
    site.run("force-unlock", "-force", site.backend.lock())
    gate = Gate(proxy, 1)
    running = begin_repair(site)
    assert gate.reached.wait(90)
    recovering.kill_container(running)
    gate.opened.set()
    assert repair(site)[0] == 0

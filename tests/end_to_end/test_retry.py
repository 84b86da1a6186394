"""With no option set, a retry converges or is refused."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import stat
from pathlib import Path

import pytest

from lab import recovering, servers
from lab.running import freeze, is_alive
from lab.sites import APPLY, ENCRYPTION, MID_APPLY, TFINIT
from lab.terminal import Terminal
from lab.waiting import until

pytestmark = pytest.mark.promise(2)

REFUSED = "tfinit: error: apply refused"


@pytest.fixture
def plain(make_site):
    return make_site().with_defaults().init()


def default_dir(site):
    return site.root / ".local/state/tfinit"


def command_for(site, way, *arguments):
    words = [site.name, *(arguments or APPLY)]
    return {
        "directly": words,
        "shell": ["sh", "-c", '"$@"; exit $?', "-", *words],
        "full path": ["sh", "-c", '"$@"; exit $?', "-", site.engine, *words[1:]],
    }[way]


def begin(site, way="directly", *arguments, **how):
    """-v only lets the test see how far the run is."""
    return site.supervise(*command_for(site, way, *arguments), options=[], **how)


def journalled(site):
    paths = default_dir(site).glob
    until(lambda: any("time_sleep.slow" in one.read_text() for one in paths("runs/*.journal")))


def kill_engine(running):
    running.engine.kill()
    running.wait()
    return running.output()


def stop(running):
    running.signal().wait()
    return running.output()


def tfinit(site, *arguments, **how):
    running = site.start(TFINIT, *arguments, **{"namespace": True} | how)
    return running.wait(), running.output()


def retry(site, way="directly", *arguments, **how):
    site.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    site.write()
    return tfinit(site, "--report", site.report_file, *command_for(site, way, *arguments), **how)


def assert_refused(site, way="directly", *arguments):
    code, output = retry(site, way, *arguments)
    assert (code, output.count(REFUSED), "Creating..." in output) == (125, 1, False), output
    assert "force-unlock" not in output
    assert any(run["blocks_retry"] for run in site.report()["runs"])
    return output


def follow(site, output):
    """Run the command that the refusal names."""
    command = re.search(r"apply refused.*`(tfinit [^`]*)`", output)[1]
    assert site.start("sh", "-c", command, namespace=True).wait() == 0


def blocks(site):
    listed = json.loads(tfinit(site, "status", "--json")[1])
    return [run["blocks_retry"] for run in listed["runs"] + listed["warnings"]]


# What blocks


@pytest.mark.parametrize("way", ["directly", "shell"])
@pytest.mark.parametrize("end", ["engine", "container", "provider", "stop"])
def test_a_retry_is_refused_until_the_printed_command_is_run(make_site, engine, way, end):
    site = make_site(engine).with_defaults().init()
    running = begin(site, way).identified()
    journalled(site)
    if end == "provider":
        running.providers()[-1].kill()
        running.wait()
    else:
        {"engine": kill_engine, "container": recovering.kill_container, "stop": stop}[end](running)
    assert "force-unlock" not in running.output()
    assert (bool(site.backend.lock()), blocks(site)) == (end in ("engine", "container"), [True])
    output = assert_refused(site, way)
    assert output.count("the create of time_sleep.slow was cut off") == 1
    follow(site, output)
    assert (retry(site, way)[0], blocks(site)) == (0, [])


def test_a_refusal_is_reported_by_a_tfinit_that_hears_of_it_with_its_commands_end(plain):
    running = begin(plain).identified()
    journalled(plain)
    kill_engine(running)
    script = 'echo ready; until [ -e go ]; do sleep 0.02; done; "$@"; exit $?'
    running = plain.supervise("sh", "-c", script, "-", plain.name, *APPLY).wait_for("ready")
    (shell,) = running.main.children()
    freeze(running.main)
    (plain.folder / "go").touch()
    until(lambda: not is_alive(shell))
    running.main.resume()
    assert running.wait() == 125
    report = plain.report()
    assert [run["blocks_retry"] for run in report["runs"]] == [True]
    assert ["apply refused" in problem for problem in report["problems"]] == [True]


@pytest.mark.parametrize("backend", ["local", "pg", "kubernetes", "http-strict"])
def test_so_it_is_on_other_backends(make_site, backend):
    site = make_site(backend=backend).with_defaults().init()
    running = begin(site).holding()
    journalled(site)
    recovering.kill_container(running if backend in ("local", "pg") else running.identified())
    follow(site, assert_refused(site))
    assert retry(site)[0] == 0


def test_a_lock_that_lapses_does_not_take_the_block_with_it(make_site):
    site = make_site(backend="consul").with_defaults().init()
    kill_engine(begin(site).identified())
    server = site.backend.server.url
    servers.fetch(f"{server}/v1/session/destroy/{site.backend.lock()}", "PUT")
    assert site.backend.lock() is None
    assert_refused(site)


@pytest.mark.parametrize("last", ["-input=false", "-refresh=false", "plan"])
def test_a_tainted_object_is_not_taken_for_its_replacement(make_site, engine, last):
    site = make_site(engine, seconds=0).with_defaults()
    site.resources["time_sleep"]["slow"]["lifecycle"] = {"create_before_destroy": True}
    site.init().run(*APPLY)
    site.run("taint", "time_sleep.slow")
    site.resources["time_sleep"]["slow"]["create_duration"] = "300s"
    site.write()
    site.run("plan", "-out=plan")
    stop(begin(site, "directly", *APPLY, last).holding())
    assert_refused(site)


@pytest.mark.only_from("pairs")
def test_the_record_of_an_encrypted_plan_goes_when_it_is_accepted(make_site):
    site = make_site("tofu").with_defaults()
    site.terraform["encryption"] = ENCRYPTION | {"plan": {"method": "method.aes_gcm.method"}}
    site.env["TFINIT_NO_EARLY_PROBE"] = "1"  # that read would show the plan's backend
    site.init().run("plan", "-out=plan")
    kill_engine(begin(site, "directly", *APPLY, "plan").holding())
    site.run("force-unlock", "-force", site.backend.lock())
    follow(site, retry(site)[1].replace("--repair", "--accept"))
    assert (retry(site)[0], blocks(site)) == (0, [])


def test_a_block_does_not_lapse_with_time(plain):
    stop(begin(plain).holding())
    (warning,) = default_dir(plain).glob("warnings/*.json")
    warning.write_text(json.dumps(json.loads(warning.read_text()) | {"released": 1.0}))
    os.utime(warning, (1, 1))
    assert_refused(plain)
    assert_refused(plain, "directly", *APPLY, "-lock=false")


def test_an_engine_that_is_called_by_its_full_path_is_stopped_before_it_creates(plain):
    stop(begin(plain).holding())
    code, output = retry(plain, "full path")
    assert (code != 0, REFUSED in output, "Creating..." in output) == (True, True, False), output
    assert plain.backend.lock() is None


def test_an_engine_that_takes_no_lock_does_not_get_past_one_that_is_kept(plain):
    kill_engine(begin(plain).identified())
    code, output = retry(plain, "full path", *APPLY, "-lock=false")
    assert (code != 0, REFUSED in output, "Creating..." in output) == (True, True, False), output


def test_a_script_that_sets_home_does_not_lose_the_block(plain):
    script = f"export HOME=$(mktemp -d -p {plain.root}); {plain.name} {' '.join(APPLY)}; exit $?"
    stop(plain.supervise("sh", "-c", script, options=[]).holding())
    assert blocks(plain) == [True]
    assert tfinit(plain, "sh", "-c", script)[0] == 125


def test_an_apply_that_queued_behind_the_stopped_one_is_refused_too(plain):
    first = begin(plain).identified()
    second = begin(plain, "directly", *APPLY, "-lock-timeout=60s").wait_for("found an engine")
    stop(first)
    assert (second.wait(), MID_APPLY in second.output()) == (125, False)
    assert "state saved" not in second.output()
    assert plain.backend.lock() is None


def test_a_script_that_retries_by_itself_is_refused(plain):
    line = " ".join([plain.name, *APPLY])
    running = plain.supervise("sh", "-c", f"{line} || {line}", options=[]).identified()
    running.engine.kill()
    assert (running.wait(), running.output().count(MID_APPLY)) == (125, 1)


def test_recover_names_a_block_that_has_no_lock_and_fails(plain):
    stop(begin(plain).holding())
    code, output = tfinit(plain, "recover")
    assert (code, "time_sleep.slow" in output, "--accept" in output) == (1, True, True)
    text = tfinit(plain, "status")[1]
    assert ("blocks a retry" in text, "No recorded runs" in text) == (True, False)


def test_recover_waits_for_a_keeper_whose_step_was_killed(plain):
    running = begin(plain, "shell", namespace=False).identified()
    running.signal(signal.SIGKILL)
    code, output = tfinit(plain, "recover", namespace=False)
    assert (code, "the create of time_sleep.slow was cut off" in output) == (1, True)


def test_no_message_offers_a_bare_unlock_of_a_lock_that_is_kept(plain):
    kill_engine(begin(plain).identified())
    for arguments in (["status", "--lock"], ["recover"], [plain.name, "plan"]):
        output = tfinit(plain, *arguments)[1]
        assert ("force-unlock" in output, "--repair" in output) == (False, True), output


@pytest.mark.only_from("pairs")
def test_nor_does_one_when_the_backend_refuses_to_show_that_lock(plain):
    kill_engine(begin(plain).identified())
    plain.config["secret_key"] = "wrong"
    plain.write()
    settings = plain.folder / ".terraform/terraform.tfstate"
    saved = json.loads(settings.read_text())
    saved["backend"]["config"]["secret_key"] = "wrong"
    settings.write_text(json.dumps(saved))
    assert "lock unknown" in assert_refused(plain)


def test_a_killed_apply_with_no_journal_keeps_its_lock(plain):
    running = plain.supervise(options=["--no-shield"]).identified()
    assert "because the shield is off" in kill_engine(running)
    assert (plain.verdict()["lock"], plain.verdict()["untracked"]) == ("kept", None)
    assert_refused(plain)


# Uploads that fail


@pytest.fixture
def failing(make_site, make_backend, proxy):
    """Its apply lasts until there is a file named `go`."""
    site = make_site(backend=make_backend("s3", via=proxy.url), seconds=0).with_defaults()
    waits = {"local-exec": {"command": "until test -e go; do sleep 0.05; done"}}
    site.resources["time_sleep"]["slow"]["provisioner"] = waits
    site.config["max_retries"] = 1
    return site.init()


def surely_identified(site, running):
    """Before that, the lock of a run that fails by itself is not shown to be its own."""
    running.identified()
    (record,) = default_dir(site).glob("runs/*.json")
    until(lambda: json.loads(record.read_text())["run"]["id_proof"] == "firm")
    return running


@pytest.mark.only_from("pairs")
@pytest.mark.parametrize("refused", [["PUT"], ["PUT", "DELETE"]], ids=str)
def test_a_failed_upload_is_rescued_and_blocks_until_it_is_pushed(failing, proxy, refused):
    site = failing
    script = f"{site.name} apply -auto-approve -no-color; rm errored.tfstate"
    running = surely_identified(site, site.supervise("sh", "-c", script, options=[]))
    engine = running.engine
    proxy.fault = lambda request: request.method in refused and is_alive(engine) and 403
    (site.folder / "go").touch()
    running.wait()
    (copy,) = default_dir(site).glob("rescued/*")
    assert bool(site.backend.lock()) == ("DELETE" in refused)
    restore = re.search(r"Restore it with: (.*) \(run=", assert_refused(site))[1]
    assert site.start("sh", "-c", restore).wait() == 0
    code, output = retry(site)
    assert (code, "Creating..." in output, copy.exists()) == (0, False, False), output


def test_accepting_a_failed_upload_deletes_its_copy(failing, proxy):
    running = begin(failing).identified()
    proxy.fault = lambda request: request.method == "PUT" and 403
    (failing.folder / "go").touch()
    running.wait()
    proxy.fault = lambda request: None
    follow(failing, assert_refused(failing))
    assert list(default_dir(failing).glob("rescued/*")) == []


@pytest.mark.only_from("pairs")
@pytest.mark.parametrize("way", ["directly", "full path"])
def test_an_exit_status_is_no_proof_of_a_save(failing, proxy, way):
    running = surely_identified(failing, begin(failing, way))
    proxy.fault = lambda request: request.method == "PUT" and proxy.hang()
    running.engine.send_signal(signal.SIGINT)
    running.wait_for("Interrupt received").engine.terminate()
    running.wait()
    assert (failing.saved(), failing.verdict()["lock"]) == (set(), "kept")
    assert failing.verdict()["state"] == "uncertain"


# At a terminal


@pytest.mark.parametrize("way", ["directly", "shell"])
def test_at_a_terminal_it_asks(plain, way):
    kill_engine(begin(plain).identified())
    plain.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    plain.write()
    line = shlex.join([TFINIT, *command_for(plain, way)]) + '; echo "code $?"'
    with contextlib.closing(Terminal(plain)) as terminal:
        terminal.enter(line).wait_for("Only 'yes'")
        terminal.enter("no").wait_for("code 125")
        terminal.enter(f"TF_IN_AUTOMATION=1 {line}").wait_for("code 125", 2)
        terminal.enter(line).wait_for("Only 'yes'", 2)
        assert plain.backend.lock()
        terminal.enter("yes").wait_for("code 0")
    assert (plain.saved(), blocks(plain)) == ({"time_static", "time_sleep"}, [])


# What an engine saves in mid-run, which is 20 s after its last save at the earliest


def with_a_save_in_mid_run(site, *after):
    site.resources["time_sleep"]["saves"] = {"create_duration": "22s", "depends_on": after}
    site.write()
    before = site.backend.state()
    running = begin(site).identified()
    until(lambda: site.backend.state() != before and b"saves" in site.backend.state())
    return kill_engine(running)


@pytest.mark.only_from("pairs")
def test_an_object_that_opentofu_saved_at_two_addresses_is_named(make_site):
    site = make_site("tofu").with_defaults()
    site.resources["terraform_data"] = {"old": {"input": 1}}
    site.init().run(*APPLY, "-target=terraform_data.old", "-target=time_static.done")
    site.resources["terraform_data"] = {"new": {"input": 2}}
    site.blocks["moved"] = [{"from": "terraform_data.old", "to": "terraform_data.new"}]
    assert "state rm -lock=false terraform_data.old`" in with_a_save_in_mid_run(
        site, "terraform_data.new"
    )
    doubled = {"address": "terraform_data.new", "other": "terraform_data.old"}
    assert site.verdict()["untracked"]["doubled"] == [doubled]


@pytest.mark.only_from("pairs")
def test_an_object_that_terraform_saved_before_its_provisioner_ended_is_named(plain):
    provisioner = {"local-exec": {"command": "sleep 300"}}
    plain.resources["terraform_data"] = {"half": {"provisioner": provisioner}}
    assert " taint -lock=false terraform_data.half`" in with_a_save_in_mid_run(plain)
    assert plain.verdict()["untracked"]["unprovisioned"] == [{"address": "terraform_data.half"}]


# What does not block, and what ends a block


@pytest.mark.parametrize("arguments", [["destroy"], ["apply", "-destroy"]], ids=str)
@pytest.mark.parametrize("way", ["directly", "full path"])
def test_a_killed_destroy_is_released(make_site, way, arguments):
    site = make_site().with_defaults()
    site.resources["time_sleep"]["slow"] = {"destroy_duration": "300s"}
    site.init().run(*APPLY)
    running = begin(site, way, *arguments, *APPLY[1:]).wait_for("time_sleep.slow: Destroying")
    kill_engine(running.wait_for("read the lock's ID"))
    assert (site.backend.lock(), site.verdict()["blocks_retry"]) == (None, False)
    assert retry(site)[0] == 0


def test_a_killed_plan_is_released(plain):
    (plain.folder / "variables.tf").write_text('variable "asked" {}')
    kill_engine(begin(plain, "directly", "plan", stdin=-1).wait_for("read the lock's ID"))
    assert (plain.verdict()["lock"], blocks(plain)) == ("released", [])


def test_a_stop_with_no_journal_is_uncertain_and_says_why(plain):
    output = stop(begin(plain, "full path").holding())
    assert (plain.verdict()["state"], plain.verdict()["blocks_retry"]) == ("uncertain", False)
    assert "not called through the shield" in output


def test_a_provider_that_dies_with_no_journal_is_not_called_saved(plain):
    running = plain.supervise(options=["--no-shield"]).holding()
    running.providers()[-1].kill()
    assert (running.wait(), plain.verdict()["state"]) == (1, "unknown")
    assert "If a provider died in a create" in running.output()


def test_a_taint_is_named_and_blocks_nothing(make_site, engine):
    site = make_site(engine).with_defaults()
    command = {"command": "test -e again || sleep 99"}
    site.resources["time_sleep"]["slow"] = {"provisioner": {"local-exec": command}}
    site.resources["time_sleep"]["slow"] |= {
        "create_duration": "0s",
        "depends_on": ["time_static.done"],
    }
    output = stop(begin(site.init()).wait_for("Executing:"))
    assert site.verdict()["untracked"]["tainted"] == [{"address": "time_sleep.slow"}]
    assert ("untaint time_sleep.slow" in output, "import" in output) == (True, False)
    (site.folder / "again").touch()
    assert retry(site)[0] == 0


def test_plans_destroys_and_other_states_go_ahead(plain):
    stop(begin(plain).holding())
    assert tfinit(plain, plain.name, "plan")[0] == 0
    plain.run("workspace", "new", "other")
    assert retry(plain)[0] == 0
    plain.run("workspace", "select", "default")
    assert_refused(plain)
    assert tfinit(plain, plain.name, "destroy", "-auto-approve")[0] == 0


def test_a_saved_plan_to_destroy_goes_ahead(plain):
    stop(begin(plain).holding())
    plain.run("plan", "-out=creates")
    plain.run("plan", "-destroy", "-out=destroys")
    assert tfinit(plain, plain.name, "apply", "creates")[0] == 125
    assert tfinit(plain, plain.name, "apply", "destroys")[0] == 0


def test_a_file_that_the_engine_is_given_is_another_state(make_site):
    site = make_site(backend="local").with_defaults().init()
    stop(begin(site, "directly", *APPLY, "-state=dev.tfstate").holding())
    assert retry(site, "directly", *APPLY, "-state=prod.tfstate")[0] == 0
    assert_refused(site, "directly", *APPLY, "-state", "./dev.tfstate")


@pytest.mark.parametrize("plan", ["plain", "encrypted"])
def test_an_apply_that_simply_fails_blocks_nothing(make_site, plan):
    site = make_site("tofu", seconds=0).with_defaults()
    command = "echo Request cancelled; echo Two interrupts received; test -e again"
    site.resources["time_sleep"]["slow"]["provisioner"] = {"local-exec": {"command": command}}
    if plan == "encrypted":
        site.terraform["encryption"] = ENCRYPTION | {"plan": {"method": "method.aes_gcm.method"}}
    site.init().run("plan", "-out=plan")
    code, output = tfinit(site, "tofu", "apply", "plan")
    assert (code, "cut short" in output, True in blocks(site)) == (1, False, False), output
    (site.folder / "again").touch()
    code, output = retry(site)
    assert (code, "tfinit" in output, blocks(site)) == (0, False, [])


def test_the_same_address_on_another_server_is_another_state(plain, make_site, proxy):
    stop(begin(plain).holding())
    other = make_site().with_defaults()
    other.config = plain.config | {"endpoints": dict.fromkeys(("s3", "sts", "iam"), proxy.url)}
    other.env["HOME"] = plain.env["HOME"]
    assert retry(other.init())[0] == 0


@pytest.mark.parametrize("end", [kill_engine, recovering.kill_container])
def test_a_person_who_removes_the_lock_ends_the_block(plain, end):
    end(begin(plain).identified())
    plain.run("force-unlock", "-force", plain.backend.lock())
    assert retry(plain)[0] == 0


@pytest.mark.parametrize(("end", "options"), [(stop, []), (kill_engine, ["--unlock=own"])])
def test_a_lock_that_went_while_its_record_could_not_be_written_ends_no_block(plain, end, options):
    running = plain.supervise(*command_for(plain, "directly"), options=options).identified()
    journalled(plain)
    until(
        lambda: any(
            '"lock_id": "' in one.read_text() for one in default_dir(plain).glob("runs/*.json")
        )
    )
    # As on a volume that hangs from now on, the files stay as they are.
    freeze(running.main)
    files = {one: one.read_bytes() for one in default_dir(plain).glob("runs/*")}
    running.main.resume()
    end(running)
    shutil.rmtree(default_dir(plain) / "warnings")
    for path, data in files.items():
        path.write_bytes(data)
    record = next(path for path in files if path.suffix == ".json")
    assert plain.backend.lock() is None and json.loads(record.read_text())["run"]["ended"] is None
    assert [retry(plain)[0] for _ in range(2)] == [125, 125]


@pytest.mark.parametrize("last", ["-input=false", "-refresh=false", "plan"])
def test_a_state_that_has_been_mended_ends_the_block(plain, last):
    plain.run("plan", "-out=plan")
    stop(begin(plain, "directly", *APPLY, last).holding())
    plain.run("import", "time_sleep.slow", "0s,")
    code, output = retry(plain)
    assert (code, "tfinit" in output, blocks(plain)) == (0, False, [])


def test_unlock_own_refuses_nothing(plain):
    stop(begin(plain).holding())
    assert retry(plain, "shell", env={"TFINIT_UNLOCK": "own"})[0] == 0
    assert tfinit(plain, "--unlock=own", TFINIT, *command_for(plain, "shell"))[0] == 0


# The default directory


def test_the_directory_is_private_and_only_a_run_makes_it(plain):
    for arguments in (["true"], [plain.name, "version"], ["status"], ["recover"]):
        assert tfinit(plain, *arguments)[0] == 0
    assert not default_dir(plain).exists()
    assert "tfinit" not in retry(plain)[1]
    assert stat.S_IMODE(default_dir(plain).stat().st_mode) == 0o700
    assert [path for path in default_dir(plain).rglob("*") if path.is_file()] == []


def test_with_no_home_the_records_go_to_a_folder_of_this_users(plain):
    short = Path(f"/tmp/lab-{os.urandom(4).hex()}")  # a provider's socket has to fit there
    plain.env |= {"HOME": "/dev/null", "TMPDIR": str(short)}
    short.mkdir()
    try:
        stop(begin(plain).holding())
        assert list(short.glob(f"tfinit-{os.geteuid()}/warnings/*.json"))
        assert_refused(plain)
    finally:
        shutil.rmtree(short)


@pytest.mark.parametrize("when", ["first", "second"])
def test_a_full_home_loses_no_block(make_site, when):
    site = make_site(seconds=0).with_defaults()
    kills = {"local-exec": {"command": "test -e again || kill -9 $PPID"}}
    site.resources["time_sleep"]["slow"]["provisioner"] = kills
    site.config.pop("use_lockfile")
    site.init()
    run = shlex.join([TFINIT, site.name, *APPLY])
    fill = "cat /dev/zero >$HOME/full"
    status = f"{TFINIT} status"
    first, then = (
        (fill, f"{status}; rm $HOME/full") if when == "first" else (":", f"{fill}; {status}")
    )
    script = "mount -t tmpfs none /dev/shm; export TMPDIR=/dev/shm HOME=$PWD/home; mkdir $HOME; "
    script += f"mount -t tmpfs -o size=4m none $HOME; {first}; {run}; touch again; "
    script += f"{then}; {run}; exit $?"
    running = site.start("sh", "-c", script, namespace=True)
    assert (running.wait(), "blocks a retry" in running.output()) == (125, True)


def test_a_killed_job_on_a_laptop_is_no_mystery(plain):
    running = begin(plain, namespace=False).identified()
    running.signal_group(signal.SIGKILL)
    until(lambda: not running.survivors())
    assert "is dead" in tfinit(plain, "status", "--lock", namespace=False)[1]
    assert retry(plain, namespace=False)[0] == 125


# The journal and the shield


def test_an_engine_as_the_command_costs_one_helper_and_stays_in_the_group(plain):
    running = begin(plain, namespace=False).identified()
    assert {one.name() for one in running.children()} == {plain.name, "canary"}
    assert os.getpgid(running.engine.pid) == running.main.pid


@pytest.mark.parametrize(("options", "stays"), [([], True), (["--shield"], False)])
def test_behind_a_wrapper_a_run_costs_three_processes(plain, options, stays):
    command = command_for(plain, "shell")
    running = plain.supervise(*command, options=options, namespace=False).identified()
    names = [one.name() for one in running.children(recursive=True)]
    assert sorted(name for name in names if name in ("tfinit", "canary")) == [
        "canary",
        "tfinit",
        "tfinit",
    ]
    assert (os.getpgid(running.engine.pid) == running.main.pid) == stays


def test_if_tfinit_alone_is_killed_the_output_and_the_journal_go_on(plain):
    plain.resources["time_sleep"]["brief"] = {"create_duration": "5s"}
    plain.resources["time_sleep"]["late"] = {
        "create_duration": "300s",
        "depends_on": ["time_sleep.brief"],
    }
    plain.write()
    running = begin(plain, namespace=False).identified()
    journalled(plain)
    freeze(running.main)
    until(lambda: "late" in unread(running))
    running.signal(signal.SIGKILL).wait_for("Interrupt received")
    until(lambda: not running.survivors())
    assert (plain.backend.lock(), "time_static" in plain.saved()) == (None, True)
    assert "the create of time_sleep.late" in retry(plain, namespace=False)[1]


def unread(running):
    """What lies in the engine's output pipe, which is put back."""
    fd = os.open(f"/proc/{running.engine.pid}/fd/1", os.O_RDWR | os.O_NONBLOCK)
    try:
        os.write(fd, data := os.read(fd, 1 << 16))
        return data.decode()
    except BlockingIOError:
        return ""
    finally:
        os.close(fd)


def test_a_fault_in_tfinit_does_not_cost_the_engine_its_output(plain):
    patch = "from tfinit.core.stop import Stop\nStop.on_signal = None"
    running = begin(plain, patch=patch).holding()
    assert running.signal().wait() == 1
    assert ("as tini does" in running.output(), running.interrupts()) == (True, 1)
    assert (plain.backend.lock(), plain.saved()) == (None, {"time_static"})


OBSTACLES = {
    "no /proc": 'mount -t tmpfs none /proc; exec "$@"',
    "no room": 'for d in /dev/shm /var/tmp /tmp; do mount --bind -o ro $d $d; done; exec "$@"',
}


@pytest.mark.parametrize("options", [[], ["--shield"]], ids=str)
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_where_the_shield_cannot_be_set_up_the_command_runs(plain, obstacle, options):
    argv = (
        "sh",
        "-ec",
        OBSTACLES[obstacle],
        "-",
        TFINIT,
        *options,
        *command_for(plain, "shell", "version"),
    )
    running = plain.start(*argv, namespace=True)
    assert (running.wait(), running.output().count("without the shield")) == (0, 1)


def test_with_no_engine_on_path_the_environment_is_unchanged(make_site):
    site = make_site()
    assert f"PATH={site.env['PATH']}\n" in tfinit(site, "env")[1]
    site.put_on_path()
    assert f"PATH={site.env['PATH']}\n" not in tfinit(site, "env")[1]
    assert f"PATH={site.env['PATH']}\n" in tfinit(site, "--no-shield", "env")[1]
    assert f"PATH={site.env['PATH']}\n" in tfinit(site, "env", env={"TFINIT_SHIELD": "false"})[1]

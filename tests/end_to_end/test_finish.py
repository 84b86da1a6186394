"""``--finish``: the engine is held while its providers complete what they have begun."""

import json
import os
import re
import signal
import threading

import pytest

from lab import backends, cloud, servers, standins, wrappers
from lab.pod import prestop
from lab.running import is_alive, thread_states
from lab.sites import APPLY, MID_APPLY
from lab.terminal import Terminal
from lab.waiting import until

pytestmark = pytest.mark.promise(3)

FINISH = ("--finish=10m",)
WAITING = "waiting for time_sleep.slow to finish; interrupting in"
BRIEF = 4  # seconds, for an operation that is to finish
CTRL_C, CTRL_Z = "\x03", "\x1a"
# Only the sight of the engine's stop can then let its providers go on.
NO_TIME_LIMIT = "from tfinit.core import limits\nlimits.SLOW_FIRST_SAVE = 600"


@pytest.fixture
def new_site(make_site):
    """As a new user has it. One more resource waits for the slow one."""

    def make(engine="terraform", backend="s3", seconds=BRIEF):
        site = make_site(engine, backend, seconds=seconds).with_defaults()
        site.resources["time_static"]["next"] = {"depends_on": ["time_sleep.slow"]}
        return site.init()

    return make


def saved(site):
    """The names in the state. A tainted one has a `!`."""
    return {
        resource["name"] + "!" * (one.get("status") == "tainted")
        for resource in json.loads(site.backend.state())["resources"]
        for one in resource["instances"]
    }


def is_paused(process):
    return thread_states(process) == {"T"}


def held(site, *command, options=FINISH, **how):
    running = site.supervise(*command, options=options, **how).holding()
    return running.signal().wait_for(WAITING)


def assert_finished(site, running):
    assert (saved(site), site.backend.lock()) == ({"done", "slow"}, None)
    assert "time_static.next: Creating" not in running.output()
    assert running.interrupts() == 1
    assert (site.verdict()["state"], site.verdict()["blocks_retry"]) == ("saved", False)


def assert_interrupted(site, running):
    """As without a hold."""
    assert (saved(site), site.backend.lock(), running.interrupts()) == ({"done"}, None, 1)


@pytest.mark.parametrize("version", ["terraform", "tofu", "terraform-1.5"])
def test_a_create_finishes_and_the_next_does_not_begin(new_site, version):
    site = new_site(version)
    running = held(site, patch=NO_TIME_LIMIT)
    assert running.wait() != 0
    assert_finished(site, running)
    assert re.search(rf"{WAITING} (600|59\d)s", running.output())
    retry = site.supervise()
    assert retry.wait() == 0
    assert "1 added, 0 changed, 0 destroyed" in retry.output()


@pytest.mark.each_kernel
@pytest.mark.parametrize("way", ["shell", "sessions", "nested", "controller", "terragrunt"])
def test_it_works_behind_the_shield(new_site, engine, kernel, way):
    site, options = new_site(engine), [*FINISH, *["--shield"] * (way == "sessions")]
    command = wrappers.shell(f"{engine} {' '.join(APPLY)}; echo next step")
    if way == "nested":
        command = "tfinit", engine, *APPLY
    elif way == "controller":
        command = wrappers.controller(site, "kill", engine)
    elif way == "terragrunt":
        command, site.env["TG_TF_PATH"] = wrappers.terragrunt(site), engine
    running = held(site, *command, options=options)
    assert running.wait() != 0
    assert (saved(site), site.backend.lock()) == ({"done", "slow"}, None)
    assert "next step" not in running.output()
    assert not site.verdict()["blocks_retry"]


def test_prestop_returns_after_it(new_site):
    site = new_site()
    running = site.supervise(options=FINISH).holding()
    assert prestop(site, running).wait() == 0
    assert saved(site) == {"done", "slow"}
    running.signal().wait()
    assert_finished(site, running)


def test_a_cancel_of_one_job_finishes_too(new_site):
    site = new_site()
    script = f"{site.name} {' '.join(APPLY)}; echo code=$?"
    running = site.supervise(*wrappers.shell(script), options=FINISH).holding()
    running.engine.parent().parent().terminate()
    running.wait_for(WAITING).wait_for("code=1").wait()
    assert_finished(site, running)


def test_many_engines_are_held_each_for_as_long_as_it_needs(new_site):
    quick, slow = new_site("tofu", seconds=8), new_site(seconds=300)
    quick.put_on_path(slow.engine)
    calls = [f"{site.name} -chdir={site.folder} {' '.join(APPLY)} &" for site in (quick, slow)]
    running = quick.supervise(*wrappers.shell(" ".join([*calls, "wait"])), options=FINISH)
    running.wait_for(MID_APPLY, 2).signal().wait_for("time_sleep.slow, time_sleep.slow to finish")
    until(lambda: len(running.engines()) == 1, running.output)
    assert saved(quick) == {"done", "slow"}
    assert is_paused(running.engine)


class Gate(standins.Proxy):
    """Stands before moto, and keeps the answers to writes back while it is closed."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.is_open = threading.Event()

    def _pass_on(self, request):
        reply = super()._pass_on(request)
        if cloud.is_write(request):
            self.is_open.wait()
        return reply

    def writes(self):
        return sorted(cloud.call_of(one) for one in self.requests if cloud.is_write(one))


@pytest.mark.only_from("pairs")
def test_an_sdk_providers_create_update_and_delete_finish(make_site, server, engine):
    site = make_site(engine)
    site.mirror("aws-provider")
    site.terraform["required_providers"], site.env = cloud.PROVIDER, site.env | cloud.THRIFT

    def gateways(**needs):
        """Each is given what it comes after."""
        bodies = {
            name: {"depends_on": [f"aws_internet_gateway.{one}" for one in after.split()]}
            for name, after in needs.items()
        }
        site.resources = {"aws_internet_gateway": bodies}
        return bodies

    with Gate(server(servers.Moto).url) as gate:
        gate.is_open.set()
        site.blocks["provider"] = cloud.provider_block(gate.url, "ec2")
        gateways(updated="", deleted="deleted_next", deleted_next="")
        site.init().run(*APPLY)
        gateways(updated="", created="", created_next="created")["updated"]["tags"] = {"a": "b"}
        site.write()
        gate.is_open.clear(), gate.requests.clear()
        running = site.supervise(options=FINISH, patch=NO_TIME_LIMIT)
        until(lambda: len(gate.writes()) == 3, running.output, 300)
        running.signal().wait_for("to finish; interrupting in")
        gate.is_open.set()
        running.wait()
    assert gate.writes() == ["CreateInternetGateway", "CreateTags", "DeleteInternetGateway"]
    assert saved(site) == {"updated", "created", "deleted_next"}
    assert '"a": "b"' in json.dumps(json.loads(site.backend.state()))
    awaited = re.search("waiting for (.*) to finish", running.output())[1].split(", ")
    assert {one.partition(".")[2] for one in awaited} == {"updated", "created", "deleted"}


class SlowSave:
    """A fault for the backend's proxy, which keeps each save back until it `may_end`."""

    def __init__(self):
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def __call__(self, request):
        if request.method == "PUT":
            self.has_begun.set()
            self.may_end.wait()


def test_providers_stay_paused_for_as_long_as_the_first_save_takes(new_site, minio, proxy, engine):
    site = new_site(engine, backends.S3(minio, via=proxy.url))
    running = held(site, patch=NO_TIME_LIMIT)
    proxy.fault = save = SlowSave()
    until(save.has_begun.is_set, running.output)
    running.wait_for("to stop; no deadline", 2)  # so five seconds have passed
    assert all(map(is_paused, running.providers()))
    save.may_end.set()
    running.wait()
    assert_finished(site, running)


def test_the_first_operation_does_not_begin_during_the_first_save(make_site, minio, proxy, engine):
    site = make_site(engine, backends.S3(minio, via=proxy.url)).with_defaults()
    site.blocks["locals"] = {"gate": '${file("gate${substr(timestamp(), 0, 0)}")}'}
    site.resources = {"time_static": {"a": {"triggers": {"after": "${local.gate}"}}}}
    os.mkfifo(site.folder / "gate")
    running = site.init().supervise(options=["--finish=1s"], patch=NO_TIME_LIMIT)
    with open(site.folder / "gate", "w"):  # the apply reads it, and the plan cannot
        until(running.providers, running.output)
        proxy.fault = save = SlowSave()
        running.signal()
        until(save.has_begun.is_set, running.output)
    running.wait_for("to stop; no deadline", 2)
    save.may_end.set()
    running.wait()
    assert "Creating" not in running.output()


def test_a_stop_during_the_plan_is_not_held_up(new_site, engine):
    site = new_site(engine)
    site.blocks["locals"] = {"gate": '${file("gate${substr(plantimestamp(), 0, 0)}")}'}
    os.mkfifo(site.folder / "gate")
    running = site.init().supervise(options=FINISH, patch=NO_TIME_LIMIT)
    with open(site.folder / "gate", "w"):
        until(running.providers, running.output)
        running.signal().wait_for("Interrupt received")
        (site.folder / "gate").unlink()
        until(lambda: not any(map(is_paused, running.providers())), running.output)
    running.wait()
    assert (site.backend.lock(), running.interrupts()) == (None, 1)


@pytest.mark.only_from("all")
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="its answer was before the hold")
def test_an_answer_that_came_during_a_save_is_not_waited_for(new_site, minio, proxy):
    site = new_site(backend=backends.S3(minio, via=proxy.url), seconds=21)
    site.resources["time_sleep"]["slower"], log = {"create_duration": "24s"}, site.root / "log"
    site.env |= {"TF_LOG": "trace", "TF_LOG_PATH": str(log)}
    running = site.init().supervise(options=["--finish=5s"]).holding()
    proxy.fault = save = SlowSave()
    until(lambda: len(re.findall("Served request.*tf_rpc=ApplyRes", log.read_text())) == 3)
    running.signal().wait_for("interrupting in")
    save.may_end.set()
    running.wait()
    assert "had not finished" not in running.output()


@pytest.mark.parametrize("operation", ["apply", "destroy"])
def test_a_chain_of_quick_operations_is_never_cut_off(make_site, engine, operation):
    """At any instant, one of them is likely to be between its plan and its start."""
    site = make_site(engine).with_defaults()
    site.resources = {"time_sleep": {}}
    for number in range(200):
        after = [f"time_sleep.s{number - 2}"] * (number > 1)
        key = "create_duration" if operation == "apply" else "destroy_duration"
        body = {key: f"{40 + number % 7 * 10}ms", "depends_on": after}
        site.resources["time_sleep"][f"s{number}"] = body
    site.init()
    if operation == "destroy":
        site.run(*APPLY)
    running = site.supervise(engine, operation, *APPLY[1:], options=FINISH)
    running.wait_for(" complete after", 10).signal().wait()
    assert "context canceled" not in running.output()
    if operation == "apply":
        begun = set(re.findall(r"time_sleep\.(\w+): Creating", running.output()))
        assert saved(site) == begun
    else:  # an engine also announces the deletes that its stop then keeps from beginning
        before = running.output().partition("Stopping operation")[0]
        begun = set(re.findall(r"time_sleep\.(\w+): Destroying", before))
        assert saved(site) == {*site.resources["time_sleep"]} - begun
    assert len(begun) < 200
    assert not site.verdict()["blocks_retry"]


GATED = {"provisioner": {"local-exec": {"when": "destroy", "command": "cat gate"}}}
LARGE = pytest.param(
    2_000_000,
    marks=[
        pytest.mark.only_from("all"),
        pytest.mark.xfail(strict=True, raises=AssertionError, reason="it is sent in pieces"),
    ],
)


def stop_with_a_call_under_way(site, *ready):
    """Destroy, and stop once the call that follows the GATED provisioner is being sent."""
    site.with_defaults().init().run(*APPLY)
    os.mkfifo(site.folder / "gate")
    patch = "from tfinit.engines import finishing\nfinishing.obstacle = lambda *_: None"
    command = site.name, "destroy", *APPLY[1:]
    running = site.supervise(*command, options=["--finish=20s"], patch=patch)
    for text in "Executing:", *ready:
        running.wait_for(text)
    running.providers()[0].suspend()  # which the patch keeps tfinit from minding
    (site.folder / "gate").write_text("")
    until(lambda: running.engine.children() == running.providers(), running.output)
    running.signal().wait()
    return running.output()


@pytest.mark.parametrize("size", [1, LARGE])
def test_a_delete_that_follows_its_provisioner_finishes(make_site, size):
    site, triggers = make_site(), {"text": "x" * size}
    last = {"depends_on": ["time_sleep.first"], "destroy_duration": "2s", "triggers": triggers}
    site.resources = {"time_sleep": {"first": {"destroy_duration": "2s"}, "last": last | GATED}}
    output = stop_with_a_call_under_way(site)
    assert "waiting for time_sleep.last to finish" in output
    assert "had not finished" not in output
    assert saved(site) == {"first"}


def test_a_delete_that_is_being_prepared_begins_in_time_to_finish(make_site, engine):
    site = make_site(engine)
    site.resources = {
        "time_sleep": {"slow": {"destroy_duration": "5s"}, "next": {"destroy_duration": "1s"}},
        "terraform_data": {"gated": {"depends_on": ["time_sleep.next"], **GATED}},
    }
    output = stop_with_a_call_under_way(site, "time_sleep.slow: Destroying")
    assert "next: Destroying" in output.partition("interrupted the engine")[0]
    assert saved(site) == set()


@pytest.mark.parametrize("options", [["--finish=1s"], ["--finish=10m", "--grace=8s"]])
def test_the_hold_ends_with_its_time_or_the_engines_share_of_the_grace(new_site, options):
    site = new_site(seconds=300)
    running = held(site, options=options)
    running.wait()
    assert "though time_sleep.slow had not finished" in running.output()
    assert_interrupted(site, running)
    assert site.report()["reason"] == "stopped"


def test_it_follows_a_drain(new_site):
    site = new_site(seconds=5)
    running = site.supervise(options=["--drain=2s", *FINISH]).holding().signal()
    running.wait_for("waiting for the engine").wait()
    assert_finished(site, running)


def test_a_provider_that_logs_no_answers_is_waited_for_only_so_long(new_site):
    site = new_site(seconds=2)
    site.env["TF_LOG_SDK_PROTO"] = "off"
    running = held(site, options=["--finish=5s"])
    running.wait()
    assert "though time_sleep.slow had not finished" in running.output()
    assert_finished(site, running)


@pytest.mark.parametrize("level", ["trace", "error"])
def test_the_answers_are_logged_whatever_tf_log_is(new_site, level):
    site = new_site()
    site.env |= {"TF_LOG": level, "TF_LOG_PATH": str(site.root / "log")}
    running = held(site)
    running.wait()
    assert_finished(site, running)


@pytest.mark.parametrize("obstacle", ["no journal", "would lapse", "cannot be opened"])
def test_where_it_cannot_work_the_stop_is_the_usual_one(new_site, obstacle):
    site = new_site(backend="consul" if obstacle == "would lapse" else "s3", seconds=300)
    options, patch = [*FINISH, *["--no-shield"] * (obstacle == "no journal")], ""
    if obstacle == "cannot be opened":
        patch = "from tfinit.engines import provider_log\nprovider_log._open = lambda _: None"
    running = site.supervise(options=options, patch=patch).holding()
    running.signal().wait()
    assert re.search(f"--finish has no effect on this run, since .*{obstacle}", running.output())
    assert running.output().count("--finish has no effect") == 1
    assert "time_static" in site.saved()
    assert running.interrupts() == 1


def test_it_says_so_if_the_output_names_no_operation(new_site):
    site = new_site("tofu", seconds=300)
    running = site.supervise("tofu", *APPLY, "-concise", options=FINISH)
    running.wait_for("Plan: ").signal().wait()
    assert "--finish has no effect on this run, since it has no journal" in running.output()


def test_it_says_so_if_the_signal_reaches_the_engine_too(new_site):
    site = new_site(seconds=300)
    running = site.supervise(options=FINISH, namespace=False).holding()
    running.engine.suspend()  # or it might be gone before there is anything to say
    running.signal_group(signal.SIGINT)
    running.wait_for("--finish has no effect on this run, since a signal")
    running.engine.resume()
    running.wait()
    assert_interrupted(site, running)


def test_an_engine_whose_memory_is_closed_to_us_still_finishes(new_site):
    site = new_site()
    patch = "from tfinit.system import process_memory\nprocess_memory.may_read = lambda _: False"
    running = held(site, patch=f"{NO_TIME_LIMIT}\n{patch}")
    running.wait()
    assert {"done", "slow"} <= saved(site)


def test_a_provisioner_is_not_waited_for(make_site):
    site = make_site().with_defaults()
    site.resources = {
        "time_static": {"a": {"provisioner": {"local-exec": {"command": "sleep 300"}}}}
    }
    running = site.init().supervise(options=FINISH).wait_for("Executing:")
    running.signal().wait()
    assert saved(site) == {"a!"}


def test_a_script_can_switch_it_off_for_its_engine(new_site):
    site = new_site(seconds=300)
    script = f"TFINIT_FINISH=0 {site.name} {' '.join(APPLY)}"
    running = site.supervise(*wrappers.shell(script), options=FINISH).holding()
    running.signal().wait()
    assert_interrupted(site, running)


# What may happen during the hold


def test_further_signals_change_nothing(new_site):
    site = new_site()
    running = held(site)
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGCONT, signal.SIGHUP:
        running.signal(number)
    running.engine.resume()
    running.wait()
    assert_finished(site, running)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_anothers_interrupt_ends_it_and_is_the_only_one(new_site, number):
    site = new_site(seconds=300)
    running = held(site)
    running.engine.send_signal(number)
    running.wait()
    assert_interrupted(site, running)


@pytest.mark.each_kernel
@pytest.mark.parametrize("victims", ["tfinit", "tfinit and its canary"])
def test_nothing_stays_paused_if_tfinit_is_killed(new_site, kernel, victims):
    site = new_site(seconds=300)
    running = held(site, namespace=False)
    engine = running.engine
    assert is_paused(engine)
    if victims != "tfinit":
        running.main.suspend()  # or it would replace its canary
        for canary in running.canaries():
            canary.kill()
    running.main.kill()
    until(lambda: not is_paused(engine), running.output)
    if victims == "tfinit":
        until(lambda: not running.survivors(), running.output)
        assert_interrupted(site, running)


def test_providers_do_not_stay_paused_if_tfinit_is_killed_during_the_save(new_site, minio, proxy):
    site = new_site(backend=backends.S3(minio, via=proxy.url))
    running = held(site, patch=NO_TIME_LIMIT, namespace=False)
    proxy.fault = save = SlowSave()
    providers = running.wait_for("Interrupt received").providers()
    assert providers and all(map(is_paused, providers))
    running.main.kill()
    until(lambda: not any(map(is_paused, providers)), running.output)
    save.may_end.set()
    until(lambda: not running.survivors(), running.output)
    assert "slow" in saved(site)


def test_the_tfinit_above_interrupts_if_the_keeper_and_its_canary_are_killed(new_site):
    site = new_site(seconds=300)
    running = held(site, *wrappers.shell(f"{site.name} {' '.join(APPLY)}; true"))
    keeper = running.engine.parent()
    keeper.suspend()
    for process in [*(one for one in keeper.children() if one.name() == "canary"), keeper]:
        process.kill()
    running.wait()
    assert_interrupted(site, running)


def test_a_fault_of_ours_leaves_the_usual_stop(new_site):
    site = new_site(seconds=300)
    patch = "from tfinit.engines import finishing\nfinishing._have_trouble = None"
    running = site.supervise(options=FINISH, patch=patch).holding()
    running.signal().wait()
    assert "hold the engine" in running.output()
    assert_interrupted(site, running)


@pytest.mark.parametrize("victim", ["engine", "provider"])
def test_a_death_ends_it(new_site, victim):
    site = new_site(seconds=300)
    running = held(site)
    (running.engine if victim == "engine" else running.providers()[0]).kill()
    assert running.wait() != 0
    assert site.verdict()["blocks_retry"]
    assert site.verdict()["lock"] == ("kept" if victim == "engine" else "free")


# At a terminal


@pytest.fixture
def typed():
    opened = []

    def typed(site, line):
        site.env |= {"TFINIT_REPORT": str(site.report_file), "TFINIT_VERBOSE": "1"}
        site.env["TFINIT_FINISH"] = "10m"
        opened.append(Terminal(site))
        opened[-1].enter(line)
        return opened[-1], opened[-1].running

    yield typed
    for terminal in opened:
        terminal.close()


LINES = {"command": "tfinit {} apply -no-color", "shield": "tfinit bash -c '{} apply -no-color; :'"}


@pytest.mark.parametrize("way", LINES)
def test_ctrl_c_finishes_after_an_approval_and_a_ctrl_z(new_site, engine, typed, way):
    site = new_site(engine, seconds=BRIEF + 2)
    terminal, running = typed(site, LINES[way].format(engine))
    running.wait_for("Enter a value")
    terminal.enter("yes").holding()
    until(lambda: terminal.foreground() != os.getpgid(running.engine.pid), running.output)
    terminal.press(CTRL_Z).wait_for("Stopped")
    until(lambda: is_paused(running.engine), running.output)
    terminal.enter("fg")
    until(lambda: not is_paused(running.engine), running.output)
    terminal.press(CTRL_C).wait_for(WAITING)
    until(site.report_file.exists, running.output)
    assert_finished(site, running)


@pytest.mark.parametrize("way", LINES)
def test_a_second_ctrl_c_ends_it_and_forces_nothing(new_site, typed, way):
    site = new_site(seconds=300)
    terminal, running = typed(
        site, LINES[way].format(site.name).replace("-no", "-auto-approve -no")
    )
    running.holding()
    terminal.press(CTRL_C).wait_for(WAITING)
    terminal.press(CTRL_C)
    until(site.report_file.exists, running.output)
    assert_interrupted(site, running)
    assert site.report()["reason"] == "stopped"


@pytest.mark.parametrize("line", ["tfinit sh -c '{}'", "sh -c 'tfinit {}'"])
def test_ctrl_c_at_the_prompt_still_reaches_the_script(new_site, typed, line):
    site = new_site()
    terminal, running = typed(site, line.format(f"{site.name} apply; touch next"))
    engine = running.wait_for("Enter a value").engine
    until(lambda: terminal.foreground() == os.getpgid(engine.pid), running.output)
    terminal.press(CTRL_C)
    until(lambda: site.report_file.exists() and not is_alive(engine), running.output)
    terminal.enter("echo $((6 * 7))").wait_for("42\n")
    assert not (site.folder / "next").exists()
    assert (site.backend.lock(), running.interrupts()) == (None, 1)


def test_a_pager_that_asked_for_the_terminal_at_the_prompt_gets_it_afterwards(new_site, typed):
    site = new_site(seconds=300)
    pager = (
        "sh -c 'cat <&3 & until [ -e go ]; do sleep 0.02; done; exec head -1 </dev/tty >key' 3<&0"
    )
    terminal, running = typed(site, f"tfinit {site.name} apply -no-color | {pager}")
    engine = running.wait_for("Enter a value").engine
    until(lambda: terminal.foreground() == os.getpgid(engine.pid), running.output)
    (site.folder / "go").touch()
    until(lambda: any(one.name() == "head" and is_paused(one) for one in running.survivors()))
    terminal.enter("yes").holding()
    until(lambda: terminal.foreground() != os.getpgid(engine.pid), running.output)
    terminal.enter("q")
    until(lambda: (site.folder / "key").read_text() == "q\n", running.output)

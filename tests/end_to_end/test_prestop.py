"""`tfinit prestop` and the termination message, in real PID and mount namespaces."""

import shlex
import signal

import pytest

from lab import wrappers
from lab.pod import exec_in, prestop, with_termination_log
from lab.running import freeze, is_alive
from lab.sites import APPLY, FORCING, HUNG_DIRECTORY, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until
from lab.wrappers import WITNESS
from tfinit.core.reasons import Why
from tfinit.core.run import Run
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.outputs import termination

pytestmark = pytest.mark.promise(3)

OWN_MOUNTS = "unshare --mount"  # another container in the same PID namespace


def test_the_supervisor_stops_outlives_the_hook_and_exits_on_the_term_that_follows(each_site):
    site = each_site
    running = site.supervise(options=["--grace=1m"]).holding()
    providers = running.freeze_providers()
    first = prestop(site, running)
    running.wait_for("Interrupt received")
    second = prestop(site, running)
    running.wait_for("waiting for the engine")
    assert first.popen.poll() is None
    supervisor = running.main
    for provider in providers:
        provider.resume()
    assert (first.wait(), second.wait()) == (0, 0)
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert is_alive(supervisor)
    assert running.signal().wait() == 1
    assert running.interrupts() == 1


def test_the_supervisor_exits_by_itself_if_no_term_follows(site):
    running = site.supervise(*wrappers.shell(), options=[]).holding()
    assert prestop(site, running).wait() == 0
    assert running.wait() == 143


def test_the_hook_returns_only_once_the_lock_is_released_on_the_supervisors_clock(site):
    running = site.supervise(
        *wrappers.controller(site, "ignore"), options=["--grace=8s", "--reserve=5s"]
    ).identified()
    freeze(running.engine)
    assert prestop(site, running, "--grace=1h").wait() == 0
    assert site.backend.lock() is None
    running.wait_for("parent: got TERM").signal().wait()
    assert running.output().count("parent: got TERM") == 1


@pytest.mark.parametrize("init", ["tfinit", "tini"])
def test_with_nothing_running_it_returns_at_once(site, init):
    program = TFINIT if init == "tfinit" else tool("tini")
    running = site.start(program, "--", *WITNESS, namespace=True).wait_for("ready")
    hook = prestop(site, running, "--grace=1h", "--hook=echo ran")
    assert (hook.wait(), hook.output()) == (0, "")


def under_tini(site):
    command = wrappers.controller(site, "kill")
    return site.start(tool("tini"), "--", *command, namespace=True).wait_for(MID_APPLY)


def test_with_no_supervisor_it_stops_the_engines_itself(each_site):
    running = under_tini(each_site)
    hook = prestop(each_site, running, "--grace=10s", "--hook=echo hook saw $TFINIT_LOCK")
    assert (hook.wait(), hook.output()) == (0, "")
    assert (each_site.backend.lock(), each_site.saved()) == (None, {"time_static"})
    assert "tfinit: lock free" in running.output()
    assert "hook saw free" in running.output()
    assert "got TERM" not in running.output()


def test_with_no_supervisor_and_no_writable_root_it_forces_and_releases_once(site):
    running = under_tini(site)
    freeze(running.engine)
    read_only = "mount --bind -o ro /tmp /tmp && mount -o remount,bind,ro /"
    assert exec_in(site, running, "sh", "-c", read_only).wait() == 0
    hooks = [prestop(site, running, *FORCING, "--hook=echo hook ran") for _ in range(2)]
    assert [hook.wait() for hook in hooks] == [0, 0]
    assert site.backend.lock() is None
    assert running.output().count("lock released") == running.output().count("hook ran") == 1


@pytest.mark.parametrize("ours", ["tfinit", ""])
@pytest.mark.parametrize("theirs", ["tfinit", ""])
def test_another_container_in_the_same_pid_namespace_is_left_alone(make_site, ours, theirs):
    site, other = make_site().init(), make_site().init()
    script = (
        f"{OWN_MOUNTS} {ours} {wrappers.SCRIPT} & "
        f"cd {other.folder}; {OWN_MOUNTS} {theirs} {wrappers.SCRIPT} & wait"
    )
    running = site.start("sh", "-c", script, namespace=True).wait_for(MID_APPLY, 2)
    (engine,) = [engine for engine in running.engines() if engine.cwd() == str(site.folder)]
    assert prestop(site, engine).wait() == 0
    assert site.backend.lock() is None
    assert other.backend.lock()
    assert running.interrupts() == 1


def test_wait_only_signals_nothing_and_returns_after_the_release(proxied, proxy):
    site = proxied
    script = f"{OWN_MOUNTS} tfinit -v {wrappers.SCRIPT} & exec sleep 600"
    running = site.start("sh", "-c", script, namespace=True).holding()
    assert prestop(site, running, "--wait-only", "--grace=1s").wait() == 0
    sidecar = prestop(site, running, "--wait-only")
    assert prestop(site, running, "--wait-only", "--grace=1s").wait() == 0
    assert (sidecar.popen.poll(), running.interrupts()) == (None, 0)
    running.engine.kill()
    assert sidecar.wait() == 0
    assert site.backend.lock() is None


def test_given_a_pid_it_stops_the_engines_below_that(site):
    running = site.start(*wrappers.shell()).wait_for(MID_APPLY)
    assert site.start(TFINIT, "prestop", "--pid", str(running.main.pid)).wait() == 0
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})


def with_message(site, *options, command=None):
    message = site.root / "termination-log"
    argv = [TFINIT, "-v", *options, "--", *(command or (site.engine, *APPLY))]
    return site.start(*with_termination_log(message), *argv, namespace=True), message


def test_the_termination_message_has_the_verdict_and_the_manual_command(site):
    running, message = with_message(site, "--unlock=never")
    running.holding().engine.kill()
    running.wait()
    assert message.read_text().startswith("tfinit: crashed, exit code 137\n")
    assert shlex.join(["force-unlock", site.backend.lock()]) in message.read_text()


def test_a_sigkill_in_mid_stop_leaves_the_truth_so_far(site):
    running, message = with_message(site)
    running.identified().freeze_providers()
    running.signal().wait_for("Interrupt received")
    until(lambda: site.backend.lock() in message.read_text(), message.read_text, timeout=5)
    running.signal(signal.SIGKILL).wait()
    assert "not finished" in message.read_text()
    assert "lock unknown" in message.read_text()
    assert "no journal" not in message.read_text()  # which only a recovery can know


def test_the_truth_so_far_is_not_saved_before_the_search_for_a_failed_upload(proxied, proxy):
    before = with_termination_log(message := proxied.root / "message")
    running = proxied.supervise(options=[], before=before, patch=HUNG_DIRECTORY).holding()
    proxy.fault = lambda request: request.method == "PUT" and 403
    running.signal()
    until(lambda: "it has not been checked yet" in message.read_text(), message.read_text)
    assert "state unknown" in message.read_text()


def test_a_successful_run_leaves_the_commands_own_message_alone(site):
    script = '"$ENGINE" plan; echo mine >/dev/termination-log'
    running, message = with_message(site, command=["sh", "-c", script])
    assert running.wait() == 0
    assert message.read_text() == "mine\n"


def test_the_termination_message_fits_and_puts_what_needs_attention_first():
    def verdict(number, outcome):
        run = Run(number, 1, "terraform", "apply", number, True, directory="/é" * 40, status=0)
        return Verdict(run, outcome)

    verdicts = [verdict(number, LockStatus("free", Why.NO_LOCK)) for number in range(50)]
    verdicts[20] = verdict(
        20, LockStatus("kept", Why.KEPT_BY_CHOICE, manual="terraform force-unlock 1234")
    )
    message = termination.compose(verdicts, "stopped", 1)
    assert len(message) <= 4096
    assert message.decode().splitlines()[2].endswith("force-unlock 1234")
    assert message.endswith(b"more runs; see the log\n")


def test_a_standalone_prestop_does_not_give_its_exit_code_as_the_engines(site):
    before = with_termination_log(message := site.root / "message")
    server = "sh", "-c", f"{wrappers.SCRIPT}; exec sleep 600"
    running = site.start(*before, *server, namespace=True).wait_for(MID_APPLY)
    assert prestop(site, running, "--grace=30s").wait() == 0
    assert message.read_text().startswith("tfinit: stopped\n")

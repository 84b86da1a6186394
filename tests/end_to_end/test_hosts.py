"""The init survives its host: other kernels, slow volumes, and resources that run out."""

import json
import os
import resource
import sys
from pathlib import Path

import pytest

from lab import wrappers
from lab.pod import exec_in
from lab.running import STARTED, stat_field
from lab.sites import APPLY, TFINIT
from lab.waiting import until

pytestmark = pytest.mark.promise(8)


def slow(module, call, seconds):
    return (
        f"import {module}; real = {module}.{call}\n"
        f"{module}.{call} = lambda *given: (time.sleep({seconds}), real(*given))[1]"
    )


def test_a_slow_disk_does_not_cost_the_release(site):
    options = ["--grace=60s", "--no-early-probe", "--state-dir", site.state_dir]
    running = site.supervise(options=options, patch=slow("os", "fsync", 1.2)).holding()
    until(lambda: json.loads(site.records()[0].read_text())["run"]["seen_holding"])
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_a_slow_disk_does_not_cost_the_rescued_state(proxied, proxy):
    options = ["--grace=60s", "--state-dir", proxied.state_dir]
    running = proxied.supervise(options=options, patch=slow("shutil", "copyfileobj", 4)).holding()
    proxy.fault = lambda request: request.method == "PUT" and 403
    running.signal().wait()
    (rescued,) = proxied.state_dir.glob("rescued/*.tfstate")
    assert "time_static" in rescued.read_text()


def test_with_no_thread_to_be_had_a_lock_is_still_released(site):
    patch = """import _thread
def refuse(*_):
    raise RuntimeError("can't start new thread")
_thread.start_new_thread = refuse"""
    script = wrappers.shell(f"{wrappers.SCRIPT} | cat; echo the script went on")
    running = site.supervise(*script, patch=patch).identified()
    running.engine.kill()
    running.wait()
    assert "the script went on" in running.output()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_a_slow_disk_does_not_overrun_the_budget(site):
    options = ["--grace=3s", "--state-dir", site.state_dir]
    running = site.supervise(options=options, patch=slow("os", "fsync", 0.7)).holding()
    running.freeze_providers()
    running.signal().wait()
    assert running.took < 3
    assert "time_static" in site.saved()


@pytest.fixture
def hanging():
    if not os.access("/dev/fuse", os.W_OK):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("FUSE is not available")
    return [sys.executable, "-I", Path(wrappers.__file__).with_name("volumes.py")]


def test_a_state_directory_that_hangs_in_mid_run_holds_up_nothing(site, hanging):
    running = site.supervise(options=["--grace=10s", "--state-dir", site.state_dir]).identified()
    exec_in(site, running, *hanging, site.state_dir).wait_for("it hangs now")
    running.engine.kill()
    running.wait_for("lock released").signal().wait()
    assert running.took < 10
    assert site.backend.lock() is None
    assert "the state directory does not answer" in running.output()


def test_a_state_directory_that_hangs_from_the_start_is_named_and_done_without(site, hanging):
    site.state_dir.mkdir()
    script = 'mkfifo up; "$1" "$2" "$3" "$4" >up & read line <up; shift 4; exec "$@"'
    before = ["sh", "-c", script, "-", *hanging, site.state_dir]
    options = ["--grace=10s", "--state-dir", site.state_dir]
    running = site.supervise(options=options, before=before).holding()
    assert "could not read the state directory" in running.output()
    assert running.signal().wait() == 1
    assert running.took < 10
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})


def has_nothing_left_to_record(site, running):
    below = [stat_field(one, STARTED) for one in running.engine.children(recursive=True)]
    for path in site.root.glob(".local/state/tfinit/runs/[!.]*.json"):
        record = json.loads(path.read_text())
        run, members = record["run"], [born for _, born in record["members"]]
        known = run["lock_id"], run["id_proof"], members
        return run["version"] and known == (site.backend.lock(), "firm", below)
    return False


@pytest.mark.parametrize("command", [(), wrappers.shell()], ids=["engine", "script"])
@pytest.mark.parametrize("for_good", [False, True])
def test_with_no_descriptor_left_the_engine_is_still_interrupted(site, command, for_good):
    running = site.start(TFINIT, *command or (site.engine, *APPLY), namespace=True)
    running.wait_for("slow: Creating...")
    # A write that is under way when the limit falls would fail, through no fault of the stop.
    until(lambda: has_nothing_left_to_record(site, running))
    hard = running.main.rlimit(resource.RLIMIT_NOFILE)[1]
    running.main.rlimit(resource.RLIMIT_NOFILE, (8, 8 if for_good else hard))
    running.signal().wait()
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})
    assert ("Too many open files" in running.output()) == for_good


def test_with_few_descriptors_a_lock_is_still_released(site):
    before = ["sh", "-c", 'ulimit -n 32; exec "$@"', "-"]
    options = ["--state-dir", site.state_dir]
    running = site.supervise(*wrappers.shell(), before=before, options=options).identified()
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


FORWARDS = """import signal, subprocess, sys
engine = subprocess.Popen(sys.argv[1:], user=65534)
signal.signal(signal.SIGTERM, lambda *_: engine.terminate())
sys.exit(engine.wait())"""


def test_an_engine_that_only_its_parent_may_signal_is_left_to_that_parent(site):
    """As under sudo: tfinit lacks the right to signal, and the command gains it."""
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs root")
    engine = site.link_engine("terraform")
    plugins = site.folder / ".terraform/providers"
    os.system(f"cp -rL {plugins} {plugins}.copy && rm -r {plugins} && mv {plugins}.copy {plugins}")
    os.system(f"chmod -R a+rwX {site.root}")
    in_reach = (
        'mount --bind "$0" /mnt && cd /mnt/work && HOME=/mnt TF_CLI_CONFIG_FILE=/mnt/rc exec "$@"'
    )
    # Root regains all that its bounding set has at the next exec.
    patch = """import ctypes, struct
head = struct.pack("Ii", 0x20080522, 0)
sets = ctypes.create_string_buffer(24)
ctypes.CDLL(None).capget(head, sets)
sets[0] = bytes([sets.raw[0] & ~(1 << 5)])
assert ctypes.CDLL(None).capset(head, sets) == 0"""
    command = sys.executable, "-c", FORWARDS, f"/mnt/bin/{Path(engine).name}", *APPLY
    running = site.supervise(*command, before=["sh", "-c", in_reach, site.root], patch=patch)
    assert running.holding().signal().wait() == 1
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})
    assert site.report()["reason"] == "stopped"
    assert "is another user's, so it cannot be interrupted" in running.output()


@pytest.fixture
def in_gvisor(site, system_tool, tmp_path):
    runsc = [system_tool("runsc"), "--root", tmp_path / "runsc", "--network=host"]
    # Unless it is rootless, `do` adds an interface and firewall rules to this machine.
    runsc += ["--ignore-cgroups", "--rootless"]

    def start(*command):
        """A line on its stdin is a shell command to run beside ``command``."""
        beside = (
            'exec 3<&0; while read -r line; do eval "$line"; done <&3 & exec "$@" 3<&- </dev/null'
        )
        options = ["-v", "--grace=1m", "--report", site.report_file]
        inside = ["sh", "-c", beside, "-", TFINIT, *options, *command]
        argv = [*runsc, "do", "--force-overlay=false", "--cwd", site.folder, *inside]
        piped = [
            "bash",
            "-c",
            'set -o pipefail; "$@" 2>&1 | cat',
            "-",
        ]  # it cannot append to a file
        return site.start(*piped, *argv, namespace=True, stdin=-1, bufsize=0)

    return start


def test_under_gvisor_a_command_simply_runs(in_gvisor):
    running = in_gvisor("sh", "-c", "uname -r; exit 3")
    assert (running.wait(), "4.4.0\n" in running.output()) == (3, True)


@pytest.mark.parametrize("command", [None, wrappers.shell()], ids=["engine", "script"])
def test_under_gvisor_a_stop_is_clean(site, in_gvisor, command):
    running = in_gvisor(*command or (site.engine, *APPLY)).identified()
    running.popen.stdin.write(b"kill -TERM 1; kill -TERM 1\n")
    assert running.wait() == (143 if command else 1)
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})
    assert (site.stopped_well(), "done\n" in running.output()) == (True, False)


def test_under_gvisor_a_killed_engine_is_not_taken_for_a_success(site, in_gvisor):
    script = f"{wrappers.SCRIPT} & echo $! > pid; exec sleep 600"  # which leaves it a zombie
    running = in_gvisor(*wrappers.shell(script)).identified()
    running.popen.stdin.write(b"kill -KILL $(cat pid)\n")
    running.wait_for("lock released").wait_for("state uncertain")
    assert site.backend.lock() is None


def test_the_command_and_the_hook_get_the_descriptor_limit_that_tfinit_got(make_site):
    site, say = make_site(), "echo limit $(ulimit -Sn)"
    site.resources = {"terraform_data": {"one": {"provisioner": {"local-exec": {"command": say}}}}}
    before = ["sh", "-c", 'ulimit -Sn 777; exec "$@"', "-"]
    running = site.init().supervise(before=before, options=["--hook", say])
    assert (running.wait(), running.output().count("limit 777")) == (0, 2)


def test_a_fault_in_mid_stop_costs_no_second_interrupt(site):
    patch = """from tfinit.core.stop import Stop
Stop._show_progress = lambda *_: 1 / 0 if os.path.exists("break") else ()"""
    running = site.supervise(patch=patch).holding()
    (provider,) = running.freeze_providers()
    running.signal().wait_for("Interrupt received")
    (site.folder / "break").touch()
    running.wait_for("as tini does")
    provider.resume()
    assert (running.wait(), running.interrupts(), site.backend.lock()) == (1, 1, None)

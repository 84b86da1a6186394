"""The loop's tasks, threads and jobs, where their faults do not show from outside."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

from lab import standins
from lab.loop import drive
from lab.servers import KEY, SECRET
from lab.sites import patched
from lab.waiting import until
from tfinit.core.process import Place, Process
from tfinit.core.run import Record, Run
from tfinit.core.settings import Settings
from tfinit.core.stop import Stop
from tfinit.locks.dead_run import RecordedRun
from tfinit.locks.errand import Errand
from tfinit.records.directory import Directory
from tfinit.system import jobs, log, tasks
from tfinit.system.channel import Channel


def test_a_claim_that_is_granted_too_late_is_given_back(tmp_path):
    (tmp_path / "runs").mkdir()
    name, store = str(tmp_path / "runs/a-1.json"), Directory(str(tmp_path))
    record = Record(Run(1, 1, "tofu", "apply", 0), Process(1, 1), Place("", "", ""))

    async def claim_late():
        go_on, given_back = threading.Event(), threading.Event()
        store.claim = lambda _: go_on.wait() and given_back.set
        case = RecordedRun(Errand(store, {}, Stop(Settings()), {}), name, record)
        with tasks.within(0):
            claim = await case._claim()
        go_on.set()
        return claim, given_back.wait(10)

    assert drive(claim_late)[0] == (None, True)


def test_each_different_fault_is_logged_once(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "error", lambda _, line: lines.append(line))
    for what in ("save", "save", "read"):
        for cause in (OSError(28, "No space"), OSError(5, "I/O error"), KeyError()):
            log.fault(what, cause)
    assert len(lines) == len(set(lines)) == 6


def test_a_jobs_output_is_whole_even_if_the_job_ends_while_the_loop_is_busy(tmp_path):
    write = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20); "
    write += "os.write(1, b'x' * 500_000)"

    async def be_busy():
        (job,) = tasks.helpers()
        os.waitid(os.P_PID, job, os.WEXITED | os.WNOWAIT)

    async def run():
        tasks.start(be_busy(), "service")
        return await jobs.run(jobs.Job([sys.executable, "-c", write], most_output=1 << 20))

    assert len(drive(run)[0].output) == 500_000


def test_a_fork_imports_nothing(make_engine, start, tmp_path, server):
    """Another thread may hold that module's lock, which nobody would release in the fork."""
    patch = """import sys
parent = os.getpid()
def note(event, details):
    if event == "import" and os.getpid() != parent:
        print(details[0], file=open("imported", "a"))
sys.addaudithook(note)"""
    engine = make_engine("trap 'exit 1' INT; echo ready; while sleep 0.05; do :; done")
    (data := tmp_path / ".terraform").mkdir()
    url = server(standins.HttpState, "strict").url.replace("127.0.0.1", "localhost") + "/a/lock"
    config = {"lock_address": url, "unlock_address": url, "username": KEY, "password": SECRET}
    backend = {"type": "http", "config": config}
    (data / "terraform.tfstate").write_text(json.dumps({"backend": backend}))
    options = ["--grace=60s", "--hook=true", "--no-shield", "sh", "-c", f"{engine} apply; true"]
    running = start(*patched(patch), *options, namespace=True).wait_for("ready")
    until(running.canaries)
    running.signal().wait()
    assert "lock free" in running.output()
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "hang",
    [
        "from tfinit.engines import canary_process as it\nit.CanaryProcess._on_message = hang",
        "from tfinit.engines import scripts\nscripts._has_int_trap = hang",
        "from tfinit.engines import pause\npause._guard = hang",
    ],
    ids=["canary", "script", "guard"],
)
def test_the_loop_goes_on_while_an_interrupt_waits(make_engine, start, tmp_path, hang):
    """Each wait is made endless here, so only a loop that is not blocked reaps the orphan."""
    patch = f"""from tfinit.core import limits
limits.ANSWER = limits.SLOW_ANSWER = 600
def hang(*given):
    open("hangs", "w").close()
    time.sleep(600)
{hang}
from tfinit.engines.steps import Steps
in_turn = Steps._in_turn
Steps._in_turn = lambda *given: (open("stepping", "w").close(), in_turn(*given))[1]"""
    engine = make_engine("echo ready; while sleep 0.05; do :; done")
    script = f"(until [ -e orphan ]; do sleep 0.05; done &); {engine} apply; true"
    command = ["-g", "--no-shield", "-w", "sh", "-c", script]
    running = start(*patched(patch), *command, namespace=True).wait_for("ready")
    until(running.canaries)
    running.signal(signal.SIGINT)
    until(lambda: (tmp_path / "hangs").exists() and (tmp_path / "stepping").exists())
    (tmp_path / "orphan").touch()
    running.wait_for("reaped an orphan")


@pytest.fixture
def make_engine(tmp_path):
    """A shell of an engine's name, whose apply is this script."""

    def make(script):
        (tmp_path / "apply").write_text(script)
        return shutil.copy("/bin/sh", tmp_path / "terraform")

    return make


def test_verdicts_wait_for_a_busy_tfinit_above_and_a_request_does_not():
    async def exchange():
        ours, theirs = (Channel(end.detach()) for end in socket.socketpair())
        sent = [ours.send("verdict", number, "." * 70_000) for number in range(100)]
        sent.append(ours.send("step"))
        got = []
        while tasks.count("record"):
            await tasks.until(seconds=0.001)
            got += theirs.receive()
        return sent[-2:], [message[:2] for message in got]

    assert drive(exchange)[0] == ([False, False], [["verdict", n] for n in range(100)])


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_lines_wait_for_a_slow_reader_and_come_in_order(kind):
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    code = """from tfinit.system import log
import sys, time
for number in range(3000):
    log.info("waiting", f"{number} " + "." * 500)
print("not blocked", flush=True)
while not log.flush():
    time.sleep(0.01)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, stderr=ends[1]) as writer:
        os.close(ends[1])
        assert writer.stdout.readline() == b"not blocked\n"
        with open(ends[0]) as lines:
            assert [int(line.split()[1]) for line in lines] == list(range(3000))

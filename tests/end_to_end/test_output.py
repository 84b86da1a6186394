"""An engine's output, on pipes and sockets whose readers leave, stall or only seem to."""

import json
import os
import select
import socket
import sys

import pytest

from lab.kernels import without_inotify
from lab.sites import MID_APPLY, TFINIT, patched
from lab.tools import tool
from lab.waiting import until


def chatty(make_site):
    """It writes again a second after its middle."""
    site = make_site(seconds=1)
    last = {"create_duration": "300s", "depends_on": ["time_sleep.slow"]}
    site.resources["time_sleep"]["last"] = last
    return site.init()


def read_to_the_middle(stream):
    while MID_APPLY.encode() not in stream.readline():
        pass


def fill(engine):
    """Until its output has taken nothing for a while, since a relay empties it for a time."""
    fd = os.open(f"/proc/{engine.pid}/fd/1", os.O_WRONLY | os.O_NONBLOCK)
    with open(fd, "wb", buffering=0) as pipe:
        while select.select([], [pipe], [], 0.5)[1]:
            while pipe.write(b"x" * 4096) or pipe.write(b"x"):
                pass


def assert_clean(site, was_filled=False):
    assert site.backend.lock() is None
    assert "time_static" in site.saved()
    run = site.verdict()
    if "time_sleep" in site.saved() and run["untracked"] and not run["untracked"]["in_flight"]:
        # The short create finished, and the engine was stopped before it began the last.
        # But where we have filled its output, a gap in the journal may hide that beginning.
        has_gap = was_filled and not run["untracked"]["complete"]
        assert (run["untracked"]["created"], run["blocks_retry"]) == ([], has_gap)
    else:
        assert site.stopped_well()


@pytest.fixture(params=["inotify", "no inotify"])
def how(request):
    return {"preexec_fn": without_inotify()} if request.param == "no inotify" else {}


@pytest.mark.parametrize("in_sight", [False, True])
def test_a_reader_that_stays_while_another_leaves_is_not_taken_for_gone(make_site, how, in_sight):
    site = make_site(seconds=2).init()
    running = site.supervise(stdout=-1, namespace=not in_sight, **how)
    running.wait_for("holding its lock")
    os.close(os.open(f"/proc/{running.engine.pid}/fd/1", os.O_RDONLY))
    assert running.wait() == 0
    assert b"Apply complete" in running.popen.stdout.read()


@pytest.mark.promise(3)
def test_a_reader_out_of_sight_that_leaves_is_noticed(make_site, how):
    site = chatty(make_site)
    running = site.supervise(stdout=-1, **how).wait_for("holding its lock")
    read_to_the_middle(running.popen.stdout)
    running.popen.stdout.close()
    assert running.wait() == 1
    assert_clean(site)


def test_a_stuck_reader_does_not_cost_the_state(site, how):
    running = site.supervise(stdout=-1, **how).wait_for("holding its lock")
    read_to_the_middle(running.popen.stdout)
    fill(running.engine)
    running.signal().wait()
    assert running.took < 8, "the engine needs time to save after that"
    assert_clean(site, was_filled=True)


@pytest.mark.promise(3)
@pytest.mark.parametrize("reader", ["leaves", "is stuck"])
def test_output_on_a_socket_is_as_safe_as_on_a_pipe(make_site, reader):
    site, (ours, theirs) = chatty(make_site), socket.socketpair()
    with ours, theirs:
        running = site.supervise(stdout=theirs).wait_for("holding its lock")
        with ours.makefile("rb") as stream:
            read_to_the_middle(stream)
        if reader == "leaves":
            ours.close()
        else:
            fill(running.engine)
            running.signal()
        running.wait()
    assert_clean(site, was_filled=reader == "is stuck")


def test_the_death_of_a_node_parent_costs_no_state(make_site):
    site = chatty(make_site)
    parent = """const [program, ...words] = process.argv.slice(1);
        const child = require("child_process").spawn(program, words);
        child.stdout.pipe(process.stdout); child.stderr.pipe(process.stdout)"""
    running = site.supervise(before=[tool("node"), "-e", parent], namespace=False).holding()
    running.main.kill()
    until(lambda: not running.survivors())
    assert_clean(site)


@pytest.mark.parametrize("namespace", [False, True])
def test_a_relayed_socket_gets_every_byte_in_order(start, namespace):
    script = "import os\nfor n in range(50_000): os.write(1 + n % 2, b'%d\\n' % n)"
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as stream:
        with theirs:
            streams = {"stdout": theirs, "stderr": theirs}
            running = start(TFINIT, sys.executable, "-c", script, namespace=namespace, **streams)
        assert list(map(int, stream)) == list(range(50_000))
    assert running.wait() == 0


def test_a_daemon_can_write_to_a_relayed_socket_after_tfinit_has_gone(start):
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as stream:
        with theirs:
            script = "exec 3<&0; (read line <&3; echo later) &"
            running = start(TFINIT, "sh", "-c", script, stdout=theirs, stdin=-1)
        assert running.wait() == 0
        running.popen.stdin.close()
        assert stream.read() == b"later\n"


def test_a_socket_with_a_name_such_as_the_journals_is_left_alone(start):
    with socket.socket(socket.AF_UNIX) as journal, socket.socket(socket.AF_UNIX) as line:
        journal.bind("")
        journal.listen()
        line.connect(journal.getsockname())
        assert start(TFINIT, "sh", "-c", "test -S /dev/stdout", stdout=line).wait() == 0


def test_a_large_report_reaches_a_pipe_whole(start, tmp_path):
    (tmp_path / "runs").mkdir()
    for number in range(1000):
        (tmp_path / f"runs/{number:012}-1-1.json").touch()
    options = "-q", "--report=/dev/stdout", "--state-dir", tmp_path
    running = start(TFINIT, *options, "recover", stdout=-1)
    assert len(json.load(running.popen.stdout)["problems"]) == 1000


def test_the_relay_leaves_no_zombie_under_a_parent_that_does_not_reap(start):
    parent = "require('child_process').execFileSync(process.argv[1], process.argv.slice(2));"
    parent += "console.log('it ran'); setTimeout(() => 0, 60000)"
    patient = patched("from tfinit.core import limits; limits.MOMENT = 30")
    running = start(tool("node"), "-e", parent, *patient, "true", namespace=True).wait_for("it ran")
    assert running.main.children() == []

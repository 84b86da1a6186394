"""A cancelled script takes no further step, keeps what it set up, and may answer its signal."""

import shlex
import signal
import sys
import threading
import time
from urllib.parse import urlsplit

import pytest

from lab import wrappers
from lab.pod import prestop
from lab.running import attempt, freeze, is_alive, thread_states
from lab.scripts import GATED, TUNNEL
from lab.servers import free_ports
from lab.sites import APPLY, FORCING, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until
from lab.wrappers import SCRIPT

pytestmark = pytest.mark.promise(2)

DESTROY = '"$ENGINE" destroy -auto-approve -no-color'


def paused(running):
    return [one for one in running.survivors() if thread_states(one) == {"T"}]


@pytest.mark.each_kernel
def test_a_scripts_tunnel_lives_until_the_lock_is_released(make_site, make_backend, minio):
    (port,) = free_ports(1)
    site = make_site(backend=make_backend("s3", via=f"http://127.0.0.1:{port}"))
    site.write()
    tunnel = shlex.join([sys.executable, "-c", TUNNEL, str(port), str(urlsplit(minio.url).port)])
    script = f"""{tunnel} 2>/dev/null & trap "kill $!; echo tunnel closed" EXIT
        until [ -e tunnel-is-up ]; do sleep 0.01; done; "$ENGINE" init; {SCRIPT}; echo promote"""
    running = site.supervise("bash", "-c", script, options=["--grace=1m"]).identified()
    freeze(running.engine)
    running.signal().wait_for("interrupted the engine").engine.kill()
    assert running.wait() == 143
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)
    assert running.output().index("lock released") < running.output().rindex("tunnel closed\n")
    assert "promote\n" not in running.output()


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_no_stop_signal_lets_a_script_go_on(site, shell, number):
    running = site.supervise(shell, "-c", f"{SCRIPT} | cat; touch promoted").holding()
    assert running.signal(number).wait() in (128 + number, 143)
    assert not (site.folder / "promoted").exists()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_trap_for_sigint_alone_still_runs(site, in_a_file):
    script = f"trap 'touch trapped; exit 9' INT\n{SCRIPT} & wait; touch promoted"
    (site.folder / "script").write_text(script)
    running = site.supervise("bash", *(["script"] if in_a_file else ["-c", script])).holding()
    assert running.signal(signal.SIGINT).wait() == 9
    assert (site.folder / "trapped").exists()


def test_a_term_that_follows_an_int_reaches_a_command_that_ignores_the_first(site):
    server = "import signal as s, subprocess as p, sys; s.signal(s.SIGINT, lambda *_: 0)\n"
    server += "p.run(sys.argv[1:], capture_output=True); s.pause(); s.pause()"
    running = site.supervise(sys.executable, "-c", server, site.engine, *APPLY, options=[])
    running.wait_for("read the lock's ID")
    providers = running.freeze_providers()
    running.signal(signal.SIGINT).wait_for("interrupted the engine").signal()
    for provider in providers:
        provider.resume()
    assert running.wait() == 143


@pytest.mark.parametrize("options", [[], ["-g"]])
@pytest.mark.parametrize("portable", ["", "1"])
def test_nothing_stays_paused_if_tfinit_alone_is_killed(proxied, proxy, options, portable):
    site, env = proxied, {"TFINIT_PORTABLE": portable}
    script = wrappers.shell(f"sh -c '{SCRIPT}; touch promoted'; touch promoted")
    # With job control, so that tfinit's death orphans the group, which would mean SIGHUP.
    before = ["bash", "-mc", '"$@"; sleep 600', "-"]
    running = site.supervise(*script, options=options, before=before, namespace=False, env=env)
    engine, (tfinit,) = running.holding().engine, running.main.children()
    shells = engine.parents()[:2]
    held_up = threading.Event()
    proxy.fault = lambda request: not held_up.wait()
    tfinit.terminate()
    running.wait_for("Interrupt received")
    assert set(paused(running)) == set(shells)
    tfinit.kill()
    if not portable:  # which cannot tell that these shells have no trap
        until(lambda: not any(map(is_alive, shells)))
    held_up.set()
    until(lambda: not any(map(is_alive, [engine, *shells])), running.output)
    assert paused(running) == [] and not (site.folder / "promoted").exists()
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})


def test_after_tfinits_death_make_does_not_get_to_interrupt_the_engine_again(proxied, proxy):
    (proxied.folder / "Makefile").write_text(f"all:\n\t{proxied.engine} {' '.join(APPLY)}\n")
    running = proxied.supervise("make", options=["--grace=1m"], namespace=False).holding()
    proxy.fault = lambda request: time.sleep(1)
    running.signal().wait_for("Interrupt received").signal(signal.SIGKILL)
    until(lambda: not running.survivors(), running.output)
    assert (running.interrupts(), proxied.backend.lock()) == (1, None)


def test_a_parent_that_only_has_a_connection_open_is_paused(site, minio):
    address = "127.0.0.1", urlsplit(minio.url).port
    parent = f"import socket, subprocess, sys; s = socket.create_connection({address})\n"
    parent += "subprocess.run(sys.argv[1:]); open('promoted', 'w')"
    running = site.supervise(sys.executable, "-c", parent, site.engine, *APPLY).holding()
    assert (running.signal().wait(), (site.folder / "promoted").exists()) == (143, False)


def test_a_paused_reader_does_not_keep_the_engine_from_saving(site):
    script = f"said=$({SCRIPT} | cat); touch promoted"
    running = site.supervise(*wrappers.shell(script), options=["--drain=2s"])
    engine = running.wait_for("read the lock's ID").engine
    running.signal()
    until(lambda: paused(running))
    with open(f"/proc/{engine.pid}/fd/1", "wb") as pipe:
        pipe.write(b"x" * 1_000_000)
    assert running.wait() == 143
    assert (site.report()["reason"], site.saved()) == ("stopped", {"time_static"})
    assert not (site.folder / "promoted").exists()


def test_a_server_is_not_paused(site):
    running = site.supervise(sys.executable, "-c", SERVER, site.engine, *APPLY).holding()
    providers = running.freeze_providers()
    running.signal().wait_for("Interrupt received")
    assert paused(running) == providers


@pytest.mark.parametrize("inner", [[], [TFINIT]], ids=["alone", "nested"])
def test_a_trap_runs_once_and_its_teardown_finishes(site, inner):
    script = f"trap 'echo the trap; {DESTROY} && exit 3' TERM; {SCRIPT}; echo promote"
    running = site.supervise(*inner, *wrappers.shell(script), options=["--grace=1m"]).holding()
    assert running.signal().wait() == 3
    assert (running.output().count("the trap\n"), running.interrupts()) == (1, 1)
    assert (site.backend.lock(), site.saved()) == (None, set())


def test_a_teardown_that_would_overrun_is_interrupted_late_but_in_time(site):
    script = f"trap '{SCRIPT}; exit' TERM; echo ready; sleep 600 & wait"
    running = site.supervise(*wrappers.shell(script), options=FORCING).wait_for("ready").signal()
    running.wait_for("to finish; interrupting in").wait()
    assert 5 <= running.took < 10
    assert (running.interrupts(), site.backend.lock(), site.saved()) == (1, None, {"time_static"})


def test_an_engine_that_outlives_the_command_is_no_teardown(site):
    script = (
        f"trap '({SCRIPT}; touch promoted) & read line; exit 3' TERM; echo ready; sleep 600 & wait"
    )
    running = site.supervise(*wrappers.shell(script), options=[], stdin=-1).wait_for("ready")
    running.signal().holding().popen.stdin.close()
    assert (running.wait(), running.interrupts(), site.backend.lock()) == (3, 1, None)
    assert not (site.folder / "promoted").exists()


def test_a_standalone_prestop_keeps_the_script_from_its_next_step(site):
    script = wrappers.shell(f"{SCRIPT}; touch promoted")
    running = site.start(tool("tini"), "--", *script, namespace=True).wait_for(MID_APPLY)
    assert prestop(site, running, "--grace=20s").wait() == 0
    attempt(running.signal)
    assert running.wait() == 143
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert not (site.folder / "promoted").exists()


def test_the_sigcont_that_follows_a_sigterm_resumes_nothing(site):
    running = site.supervise(*wrappers.shell(f"{SCRIPT}; touch promoted")).holding()
    providers = running.freeze_providers()
    running.signal().wait_for("Interrupt received").signal(signal.SIGCONT)
    running.wait_for("waiting for the engine")
    providers[0].resume()
    assert (running.wait(), (site.folder / "promoted").exists()) == (143, False)


def test_a_parent_that_passes_signals_on_is_not_resumed_while_its_engine_lives(proxied, proxy):
    script = wrappers.shell(f"timeout --foreground 600 {SCRIPT}; true")
    running = proxied.supervise(*script, options=["--forward-first", "--drain=0.3s"]).holding()
    proxy.fault = lambda request: time.sleep(0.5)
    running.signal().wait()
    assert (running.interrupts(), proxied.backend.lock()) == (1, None)


SERVER = """import signal, socket, subprocess, sys
listener = socket.create_server(("127.0.0.1", 0))
signal.signal(signal.SIGTERM, lambda *_: 0)
sys.exit(subprocess.run(sys.argv[1:]).returncode)"""


@pytest.mark.parametrize("above", ["a server", "an engine"])
def test_a_job_that_ends_well_in_a_drain_is_no_failure(make_site, above):
    inner, outer = make_site(), make_site()
    inner.resources, job = GATED, f"cd {inner.folder} && {SCRIPT} | cat"
    outer.resources = {"terraform_data": {"job": {"provisioner": {"local-exec": {"command": job}}}}}
    command = [sys.executable, "-c", SERVER, "sh", "-c", job] if above == "a server" else []
    inner.init()
    running = outer.init().supervise(*command, options=["--drain=1m"])
    until((inner.folder / "at-gate").exists)
    running.signal().wait_for("to finish")
    (inner.folder / "open").touch()
    assert (running.wait(), running.interrupts()) == (0, 0)


def test_a_paused_shell_that_reads_a_named_pipe_is_relieved(site):
    script = f"mkfifo p; {SCRIPT} >p 2>&1 & while read -r line; do :; done <p"
    running = site.supervise("bash", "-c", script, options=["--drain=2s"])
    engine = running.wait_for("read the lock's ID").engine
    running.signal()
    until(lambda: paused(running))
    with open(f"/proc/{engine.pid}/fd/1", "wb") as pipe:
        pipe.write(b"line\n" * 30_000)
    assert (running.wait(), site.backend.lock()) == (143, None)


TRAP = f"trap 'echo the trap; wait $job; sleep 1.5; exit 4' TERM; {SCRIPT} & job=$!; wait $job"


@pytest.mark.parametrize("sender", ["a slow parent", "the group's", "a late kubelet"])
def test_a_trap_runs_once_whoever_else_passes_the_signal_on(site, sender):
    if sender == "a slow parent":
        parent = "trap 'sleep 0.2; kill $!; wait $!; exit $?' TERM; sh -c \"$0\" & wait"
        running = site.supervise("sh", "-c", parent, TRAP).holding().signal()
    elif sender == "the group's":
        running = site.supervise(*wrappers.shell(TRAP), namespace=False).holding()
        running.signal_group(signal.SIGTERM)
    else:
        running = site.start(tool("tini"), "--", *wrappers.shell(TRAP), namespace=True)
        prestop(site, running.wait_for(MID_APPLY)).wait()
        time.sleep(0.6)
        running.signal()
    assert (running.wait(), running.output().count("the trap\n")) == (4, 1)


@pytest.mark.parametrize("chatter", ["", "trace"])
def test_a_parent_that_stops_when_its_child_does_is_no_hang(site, system_tool, chatter):
    """`script` is like sudo and su in that, and relays the output too."""
    inner = f"trap 'exit 3' TERM; {SCRIPT}; touch promoted"
    how = {"options": [], "env": {"TF_LOG": chatter, "SHELL": "/bin/sh"}, "stdin": -1}
    running = site.supervise(system_tool("script"), "-qec", inner, "/dev/null", **how)
    running.wait_for("read the lock's ID").signal().wait()
    assert site.backend.lock() is None
    assert chatter or not (site.folder / "promoted").exists()

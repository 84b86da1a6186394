"""A script that manages its engine hears a stop in time for its own plan, and harms nothing."""

import json
import shlex
import signal
import sys
from urllib.parse import urlsplit

import pytest

from lab.running import freeze, is_alive
from lab.scripts import TUNNEL
from lab.servers import free_ports
from lab.sites import APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until

pytestmark = pytest.mark.promise(2)

GO = " ".join(APPLY)
# Each interrupts its engine, gives up on it once the state is saved, and uploads that. The upload
# appears only when it is whole, since the tests then let the engine go on and rewrite its state.
PLAN = """on_term() {
    echo heard; kill -INT $job
    until grep -qs time_static terraform.tfstate; do sleep 0.05; done
    kill -9 $job; cp terraform.tfstate copy; mv copy uploaded; exit 4
}
trap on_term TERM"""
SHELL = f"{PLAN}\n$CALLED {GO} & job=$!; wait $job"
PYTHON = """import shutil, signal, socket, subprocess, sys
health = socket.create_server(("127.0.0.1", 0))
def on_term(*_):
    print("heard", flush=True); job.kill(); shutil.copy("terraform.tfstate", "copy")
    shutil.move("copy", "uploaded"); sys.exit(4)
signal.signal(signal.SIGTERM, on_term)
job = subprocess.Popen(sys.argv[1:]); signal.pause()"""
NODE = """const job = require("child_process").spawn("terraform", process.argv.slice(1));
job.stdout.pipe(process.stdout);
process.on("SIGTERM", () => { console.log("heard"); job.kill("SIGKILL");
    const fs = require("fs"); fs.copyFileSync("terraform.tfstate", "copy");
    fs.renameSync("copy", "uploaded"); process.exit(4) })"""
PASSES_ON = 'trap "sleep 1.5; kill \\$job; wait \\$job; exit \\$?" TERM; sh -c "$0" & job=$!; wait'
MANAGERS = {
    "sh": ["sh", "-c", SHELL],
    "bash, with an exit trap": ["bash", "-c", f"trap : EXIT\n{SHELL}"],
    "bash, with job control": ["bash", "-mc", f"trap : EXIT\n{SHELL}"],
    "bash, through a pipeline": ["bash", "-c", f"{PLAN}\n($CALLED {GO} | cat) & job=$!; wait"],
    "below a slow script": ["sh", "-c", PASSES_ON, SHELL],
    "below a runner": ["timeout", "--foreground", "600", "sh", "-c", SHELL],
    "below a tfinit": [TFINIT, "sh", "-c", SHELL],
    "Python": [sys.executable, "-c", PYTHON, "terraform", *APPLY],
    "Node": ["node", "-e", NODE, *APPLY],
}
CANNOT_TELL = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="without the shield, an early signal could end its engine or what that needs",
)


def stop_with_a_stuck_provider(site, command, called="terraform", options=()):
    command = [tool("node") if word == "node" else word for word in command]
    env = {"CALLED": called}
    running = site.with_defaults().init().supervise(*command, options=options, env=env).holding()
    providers = running.freeze_providers()
    return running.signal(), providers


def assert_uploaded(site, running, providers):
    uploaded = site.folder / "uploaded"
    until(uploaded.exists, running.output, 60)
    for provider in filter(is_alive, providers):
        provider.resume()
    assert running.wait() == 4
    assert [one["type"] for one in json.loads(uploaded.read_text())["resources"]] == ["time_static"]
    assert (running.output().count("heard\n"), "Two interrupts" in running.output()) == (1, False)


@pytest.mark.parametrize("name", MANAGERS)
def test_its_plan_goes_through_though_the_provider_is_stuck(make_site, name):
    site = make_site(backend="local")
    assert_uploaded(site, *stop_with_a_stuck_provider(site, MANAGERS[name]))


@pytest.mark.parametrize("options", [[], ["--grace=10s"]])
def test_so_it_does_without_the_shield(make_site, options):
    site = make_site(backend="local")
    assert_uploaded(site, *stop_with_a_stuck_provider(site, MANAGERS["sh"], site.engine, options))


def test_and_if_its_trap_has_something_else_to_do_first(make_site):
    site, script = (
        make_site(backend="local"),
        SHELL.replace("echo heard;", "echo heard; sleep 0.5;"),
    )
    assert_uploaded(site, *stop_with_a_stuck_provider(site, ["sh", "-c", script], site.engine))


@pytest.mark.parametrize("how", ["kill 0", "timeout"])
def test_a_signal_that_it_sends_to_its_group_does_not_reach_the_engine(site, how):
    script = (
        f"trap 'trap : TERM; kill 0; echo sent; wait; wait; exit 7' TERM; terraform {GO} & wait"
    )
    command = ["sh", "-c", script] if how == "kill 0" else ["timeout", "600", "terraform", *APPLY]
    running = site.with_defaults().supervise(*command, options=[], namespace=False).holding()
    providers = running.freeze_providers()
    running.signal().wait_for(*["sent\n"] if how == "kill 0" else ["waiting for the engine", 2])
    for provider in providers:
        provider.resume()
    running.wait()
    assert (running.interrupts(), "Plugin did not respond" in running.output()) == (1, False)


@pytest.mark.parametrize("then", ["the signal goes to the group", "tfinit is killed"])
def test_its_trap_runs_once(site, then):
    script = f"trap 'echo heard' TERM; terraform {GO} & until wait; do :; done; sleep 1"
    running = site.with_defaults().supervise("sh", "-c", script, namespace=False).holding()
    providers = running.freeze_providers()
    if "group" in then:
        running.signal_group(signal.SIGTERM)
        running.wait_for("waiting for the engine")
    else:
        running.signal().wait_for("heard\n").signal(signal.SIGKILL)
    for provider in providers:
        provider.resume()
    until(lambda: not running.survivors(), running.output)
    assert (running.output().count("heard\n"), running.interrupts()) == (1, 1)


@CANNOT_TELL
@pytest.mark.only_from("pairs")
@pytest.mark.parametrize("name", ["bash, with an exit trap", "Python"])
def test_and_for_a_script_that_may_not_be_managing_its_unshielded_engine(make_site, name):
    site = make_site(backend="local")
    running, _ = stop_with_a_stuck_provider(site, MANAGERS[name], options=["--no-shield"])
    assert "heard\n" in running.wait_for("waiting for the engine", 2).output()


def test_one_that_has_had_the_signal_from_the_sender_is_not_kept_from_its_plan(make_site):
    site = make_site(backend="local").with_defaults().init()
    script = SHELL.replace("kill -INT $job", "sleep 0.5")
    how = {"options": ["--shield"], "namespace": False, "env": {"CALLED": "terraform"}}
    running = site.supervise("sh", "-c", script, **how).holding()
    providers = running.freeze_providers()
    running.signal_group(signal.SIGTERM)
    until((site.folder / "uploaded").exists, running.output, 60)
    for provider in providers:
        provider.resume()
    assert (running.wait(), running.interrupts()) == (4, 1)


@pytest.mark.parametrize("called", ["terraform", '"$ENGINE"'], ids=["shielded", "by path"])
@pytest.mark.parametrize("trap", ["EXIT", "TERM"])
def test_a_script_that_only_waits_cleans_up_after_the_lock_is_settled(site, called, trap):
    site.put_on_path()
    script = f"trap 'echo cleaning up; exit 5' {trap}; {called} {GO}; echo promote"
    running = site.supervise("bash", "-c", script, options=["--grace=1m"]).identified()
    freeze(engine := running.engine)
    running.signal().wait_for("waiting for the engine", 2)
    engine.kill()
    running.wait()
    assert running.output().index("lock released") < running.output().rindex("cleaning up\n")
    assert "promote\n" not in running.output()


SERVING = """import os, signal, subprocess, sys, threading
threading.Thread(target=exec, args=(os.environ["TUNNEL"], {}), daemon=True).start()
while not os.path.exists("tunnel-is-up"): pass
if os.environ["HANDLES"]: signal.signal(signal.SIGTERM, lambda *_: os._exit(6))
subprocess.run(["terraform", "init"]); subprocess.run(sys.argv[3:]); open("promoted", "w")
signal.pause()"""


@pytest.mark.parametrize("tunnel", ["beside it", "itself", "itself, with no handler"])
@pytest.mark.parametrize("options", [[], ["--no-shield"]])
def test_it_waits_for_its_signal_if_the_engine_needs_its_tunnel(
    make_site, make_backend, minio, tunnel, options
):
    ports = str(free_ports(1)[0]), str(urlsplit(minio.url).port)
    site = make_site(backend=make_backend("s3", via=f"http://127.0.0.1:{ports[0]}"))
    site.write()
    site.put_on_path()
    site.env |= {"TUNNEL": TUNNEL, "HANDLES": "yes" * (tunnel == "itself")}
    script = f"""{shlex.join([sys.executable, "-c", TUNNEL, *ports])} 2>/dev/null &
        trap "kill $!; exit 6" TERM
        until [ -e tunnel-is-up ]; do sleep 0.01; done; terraform init; terraform {GO} & wait"""
    serving = sys.executable, "-c", SERVING, *ports, "terraform", *APPLY
    command = ("sh", "-c", script) if tunnel == "beside it" else serving
    running = site.supervise(*command, options=["--grace=1m", *options]).identified()
    providers = running.freeze_providers()
    running.signal().wait_for("waiting for the engine", 2)
    for provider in providers:
        provider.resume()
    assert running.wait() in (6, 143)
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    if not options or tunnel == "beside it":  # or it has to run, and so sees the engine end
        assert site.verdict()["lock"] == "free" and not (site.folder / "promoted").exists()

"""The one read of a lock's ID while its run is at work, and what it is good for."""

import os
import shutil
import signal
import subprocess
import threading
import time

import pytest

from lab import standins, wrappers
from lab.backends import Http
from lab.memory import Memory
from lab.recovering import in_new_container, kill_container, record_of, recover
from lab.running import attempt, freeze, is_alive, is_probe
from lab.sites import APPLY, ENCRYPTION, MID_APPLY, TFINIT
from lab.waiting import until
from tfinit.backends.http import ATTEMPTS


def probes(running):
    return [process for process in running.below(("terraform", "tofu")) if is_probe(process)]


def reads_lock(request):
    return request.method == "GET" and ".tflock" in request.target


def hold_first_read(proxy):
    """Returns two events: that the early read has come, and that it may go on."""
    came, go = threading.Event(), threading.Event()

    def fault(request):
        if reads_lock(request) and not came.is_set():
            came.set()
            go.wait(60)

    proxy.fault = fault
    return came, go


@pytest.mark.promise(7)
@pytest.mark.parametrize(("options", "reads"), [([], 1), (["--no-early-probe"], 0)])
def test_a_run_that_succeeds_costs_one_read_and_prints_nothing(proxied, proxy, options, reads):
    proxied.resources["time_sleep"]["slow"]["create_duration"] = "4s"
    proxied.write()
    running = proxied.start(TFINIT, *options, proxied.engine, *APPLY)
    assert (running.wait(), "tfinit" in running.output()) == (0, False)
    assert sum(map(reads_lock, proxy.requests)) == reads + 1  # the engine's own, as it unlocks


def test_a_read_that_hangs_delays_no_interrupt_and_teaches_nothing_after_one(proxied, proxy):
    came, go = hold_first_read(proxy)
    running = proxied.supervise(options=[]).holding()
    assert came.wait(60)
    running.freeze_providers()
    running.signal().wait_for("Interrupt received")
    go.set()
    running.wait_for("waiting for the engine").engine.kill()
    running.wait()
    assert "read the lock's ID" not in running.output()
    assert (proxied.verdict()["lock"], bool(proxied.backend.lock())) == ("unknown", True)


def test_the_id_is_on_record_while_the_run_works(each_site):
    each_site.supervise(options=["--state-dir", each_site.state_dir]).identified()
    assert record_of(each_site)["run"]["lock_id"] == each_site.backend.lock()


def test_the_id_is_read_at_the_approval_prompt(each_site):
    running = each_site.supervise(each_site.engine, "apply", stdin=subprocess.PIPE)
    running.wait_for("Enter a value").wait_for("read the lock's ID")
    assert each_site.backend.lock() in running.output()


@pytest.mark.parametrize("version", [1, 2])
def test_no_engine_is_started_until_the_container_has_room_for_it(site, version):
    memory = Memory(site, version).set(limit=512, used=500)
    running = site.supervise(before=memory.prefix).holding().wait_for("no memory to spare")
    assert probes(running) == []
    memory.set(limit=512, used=500, cache=400)
    running.wait_for("probed the lock early (held=True")


@pytest.mark.parametrize(("used", "cache"), [(100, 0), (500, 400)])
def test_page_cache_is_no_reason_to_leave_the_id_unread(site, used, cache):
    site.supervise(before=Memory(site).set(512, used, cache).prefix).identified()


@pytest.mark.only_from("pairs")
def test_the_read_is_tried_for_as_long_as_the_run_lives(make_site, server):
    state = server(standins.HttpState, "strict")
    site, failures = make_site(backend="http-strict").init(), iter(range(-1, 4))
    # The first request for the lock is the engine's own.
    state.fault = lambda it: it.method == "LOCK" and next(failures, -1) >= 0 and (503, {})
    try:
        site.supervise().holding().wait_for("probed the lock early (held=True")
    finally:
        state.fault = lambda _: None


def test_an_engine_that_fails_its_own_unlock_after_one_interrupt(proxied, proxy):
    running = proxied.supervise().identified()
    engine = running.engine
    proxy.fault = lambda request: ".tflock" in request.target and is_alive(engine) and 403
    running.signal().wait()
    assert "Error releasing the state lock" in running.output()
    assert (proxied.verdict()["lock"], proxied.stopped_well()) == ("released", True)
    assert proxied.backend.lock() is None


def test_of_two_engines_that_started_together_the_holder_is_killed(proxied, proxy):
    both = threading.Barrier(2, action=lambda: setattr(proxy, "fault", wait_in_line))
    first = threading.Lock()

    def wait_in_line(request):
        if request.method == "PUT" and ".tflock" in request.target:
            until(lambda: proxy.closing.is_set() or not proxied.backend.lock())

    def start_together(request):
        if request.method == "PUT" and ".tflock" in request.target:
            both.wait(60)
            first.acquire(blocking=False) or until(proxied.backend.lock)

    proxy.fault = start_together
    one = f"{wrappers.SCRIPT} -lock-timeout=10m"
    running = proxied.supervise(*wrappers.shell(f"{one} & {one}; wait")).identified()
    lock = proxied.backend.lock()
    running.providers()[0].parent().kill()
    assert "lock released" in running.wait_for("state uncertain").output()
    running.wait_for("holding its lock", 2)
    assert proxied.backend.lock() not in (None, lock)


def with_clock(site):
    """Setting the machine's clock is not for a test, so only tfinit's is set back."""
    (site.root / "sitecustomize.py").write_text(
        "import os, time\nreal = time.time\n"
        f"time.time = lambda: real() - 3600 * os.path.exists('{site.root}/stepped')\n"
    )
    return {"PYTHONPATH": str(site.root)}


@pytest.mark.parametrize("early", ["", "1"], ids=["with its ID", "without"])
def test_the_clock_is_set_back_during_the_run(site, early):
    running = site.supervise(env=with_clock(site) | {"TFINIT_NO_EARLY_PROBE": early})
    running.holding() if early else running.identified()
    (site.root / "stepped").touch()
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_the_clock_is_set_back_before_the_run_has_its_lock(proxied, proxy):
    def step(request):
        until(lambda: proxied.started and "found an engine" in proxied.started[0].output())
        (proxied.root / "stepped").touch()

    proxy.fault = step
    running = proxied.supervise(env=with_clock(proxied)).holding()
    running.engine.kill()
    running.wait()
    assert (proxied.verdict()["lock"], bool(proxied.backend.lock())) == ("unknown", True)


@pytest.mark.parametrize("fate", ["deleted", "replaced", "renamed"])
@pytest.mark.parametrize("early", ["", "1"], ids=["with its ID", "without"])
def test_the_engines_file_changes_during_the_run(site, fate, early):
    path = site.link_engine("terraform")
    command = wrappers.shell(f"{path} {' '.join(APPLY)}; read line")
    running = site.supervise(*command, env={"TFINIT_NO_EARLY_PROBE": early}, stdin=-1)
    engine = (running.holding() if early else running.identified()).engine
    os.rename(path, f"{path}.old") if fate == "renamed" else os.unlink(path)
    if fate != "deleted":
        shutil.copy("/bin/true", path)
    running.signal(signal.SIGWINCH)
    subprocess.run(["true"])  # a new pid makes tfinit walk the tree
    engine.kill()
    running.wait_for("state uncertain")
    assert site.backend.lock() is None


def test_a_provider_that_is_a_link_to_a_file_of_another_name(each_site):
    site = each_site
    (folder,) = site.folder.glob(".terraform/providers/*/*/*/*/linux_*[0-9]")
    (provider,) = folder.glob("terraform-provider-*")
    real = shutil.copy(provider, site.root / "sha256-0123")
    folder.unlink()
    folder.mkdir()
    provider.symlink_to(real)
    (site.folder / ".terraform.lock.hcl").write_text(
        'provider "registry.terraform.io/hashicorp/time" {\n version = "0.13.1"\n}\n'
    )
    running = site.supervise().wait_for(MID_APPLY).wait_for("found an engine")
    running.wait_for("holding its lock").engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


@pytest.mark.parametrize(("engine", "lock"), [("tofu", "released"), ("terraform-1.5", "unknown")])
def test_a_console_that_is_killed(make_site, engine, lock):
    site = make_site(engine, "dynamodb").init()
    running = site.supervise(site.engine, "console", stdin=subprocess.PIPE)
    until(site.backend.lock, running.output)
    running.wait_for("holding its lock" if lock == "released" else "found an engine").engine.kill()
    running.wait()
    (run,) = site.report()["runs"]
    assert (run["lock"], bool(site.backend.lock())) == (lock, lock == "unknown")
    assert f"lock {lock}" in running.output()


@pytest.mark.parametrize(
    ("command", "code"), [("plan -target=time_static.done", 1), ("state rm time_static.done", 0)]
)
def test_a_run_that_ends_early_and_whose_unlock_is_refused(proxied, proxy, command, code):
    proxied.run("apply", "-auto-approve", "-target=time_static.done")
    if code:
        (proxied.folder / "variables.tf").write_text('variable "missing" {}')
    proxy.fault = lambda request: request.method == "DELETE" and 403
    argv = [TFINIT, "--state-dir", proxied.state_dir, proxied.engine, *command.split()]
    running = proxied.start(*argv, env={"TF_INPUT": "0"})
    assert running.wait() == code
    assert f"force-unlock {proxied.backend.lock()}" in running.output()
    assert len(proxied.records()) == 1


@pytest.mark.parametrize(("proof", "lock"), [("firm", "released"), ("prompt", "unknown")])
def test_an_import_that_exits_0_after_its_unlock_is_refused(proxied, proxy, proof, lock):
    (proxied.folder / "variables.tf").write_text('variable "asked" {}')
    proxy.fault = lambda request: (
        request.method == "DELETE" and not setattr(proxy, "fault", lambda _: None) and 403
    )
    command = proxied.engine, "import", "time_static.done", "2020-02-12T06:36:13Z"
    running = proxied.supervise(*command, options=["--state-dir", proxied.state_dir], stdin=-1)
    engine = running.wait_for("read the lock's ID").engine
    until(lambda: record_of(proxied)["run"]["id_proof"] == proof)
    freeze(running.main)  # or it might see the import's provider, which makes the proof firm
    running.popen.stdin.write(b"yes\n")
    running.popen.stdin.close()
    until(lambda: not is_alive(engine))
    running.main.resume()
    assert (running.wait(), proxied.verdict()["lock"]) == (0, lock)
    assert (f"lock {lock}" in running.output(), bool(proxied.backend.lock())) == (
        True,
        lock == "unknown",
    )


class Gate(standins.HttpState):
    """Lets a test act when a probe has taken the lock, and before it has the answer."""

    on_probe = staticmethod(lambda: None)

    def answer(self, request):
        reply = super().answer(request)
        if b"tfinit-probe" in request.body and request.method == "LOCK" and reply[0] == 200:
            self.on_probe()
        return reply


def test_a_probes_own_lock_is_on_record_before_it_is_taken(make_site):
    with Gate("strict") as server:
        site = make_site(backend=Http(server)).init()
        running = site.supervise(options=["--state-dir", site.state_dir]).identified()
        taken, done = threading.Event(), threading.Event()
        server.on_probe = lambda: (taken.set(), done.wait(60))
        running.signal()
        assert taken.wait(60)
        kill_container(running)
        server.on_probe = done.set() or (lambda: None)
        assert site.backend.lock()
        assert (recover(site)[0], site.backend.lock(), site.records()) == (0, None, [])


def test_a_probe_that_takes_the_lock_stays_out_of_a_scripts_way(make_site):
    with Gate("strict") as server:
        site = make_site(backend=Http(server)).init()
        (site.folder / "variables.tf").write_text('variable "needed" {}')
        script = '"$ENGINE" plan -input=false; "$ENGINE" plan -var needed=1 && echo both ran'
        running = site.supervise(*wrappers.shell(f"{script}; read line"), stdin=subprocess.PIPE)
        server.on_probe = lambda: attempt(lambda: running.wait_for("both ran"))
        running.wait_for("both ran").popen.stdin.close()
        running.wait()
        assert (site.backend.lock(), "error:" in running.output()) == (None, False)


def test_the_id_of_an_encrypted_state_is_read_in_its_own_directory(make_site):
    site = make_site("tofu", "kubernetes")
    site.terraform["encryption"] = ENCRYPTION
    site.init().run("apply", "-auto-approve", "-target=time_static.done")
    assert site.backend.lock() is None
    output = site.supervise().identified().output()
    assert site.backend.lock() in output


def test_a_workspace_with_an_empty_key_prefix_is_recovered(site):
    site.config["workspace_key_prefix"] = ""
    site.init("-reconfigure").run("workspace", "new", "blue")
    kill_container(site.supervise(options=["--state-dir", site.state_dir]).identified())
    shutil.rmtree(site.folder / ".terraform")
    assert (recover(site)[0], site.verdict()["lock"]) == (0, "released")


def test_a_read_that_meets_a_passing_fault_is_made_again(proxied, proxy):
    proxied.config["max_retries"] = 1
    refused = []

    def refuse_twice(request):
        if request.method == "GET" and ".tflock" in request.target and len(refused) < 2:
            refused.append(request)
            return 503

    running = proxied.init("-reconfigure").supervise()
    proxy.fault = refuse_twice
    running.wait_for("probed the lock early")
    assert (len(refused), "held=True" in running.output()) == (2, True)


def test_so_is_a_read_that_has_to_ask_for_the_lock(make_site):
    with standins.HttpState("strict") as server:
        site, faults = make_site(backend=Http(server)).init(), [(503, {})] * ATTEMPTS
        server.fault = lambda request: b"tfinit-probe" in request.body and faults and faults.pop()
        running = site.supervise().wait_for("probed the lock early")
        assert (faults, "held=True" in running.output()) == ([], True)


@pytest.mark.only_from("pairs")
def test_a_slow_read_is_not_cut_off(proxied, proxy):
    """As in a pod with little CPU. A provider that starts later can still vouch for it."""
    running = proxied.supervise()
    proxy.fault = lambda request: time.sleep(11) if reads_lock(request) else None
    running.wait_for("probed the lock early")
    assert "held=True" in running.output()


def test_a_start_finishes_a_slow_release_before_its_command(proxied, proxy):
    """Each request has the time that it needs, but together they take longer than a start waits."""
    kill_container(proxied.supervise(options=["--state-dir", proxied.state_dir]).identified())
    proxy.fault = lambda request: time.sleep(3.5) if ".tflock" in request.target else None
    running = in_new_container(proxied, "echo", "the command")
    assert running.wait() == 0
    assert "lock released" in running.output().partition("the command")[0]
    assert not proxied.backend.lock()


def test_at_a_start_a_slow_state_takes_no_time_from_the_lock(proxied, proxy):
    kill_container(
        proxied.supervise(options=["--shield", "--state-dir", proxied.state_dir]).identified()
    )
    seen = set()

    def dawdle(request):
        """The first request for the state, and the first for its lock."""
        if proxied.config["key"] in request.path and request.path not in seen:
            seen.add(request.path)
            time.sleep(6)

    proxy.fault = dawdle
    running = in_new_container(proxied, "true")
    assert (running.wait(), proxied.backend.lock()) == (0, None), running.output()


@pytest.mark.only_from("pairs")
def test_a_try_that_timed_out_does_not_count_as_the_backends_speed(proxied, proxy):
    hung = []

    def hang_once(request):
        if request.method == "GET" and ".tflock" in request.target and not hung:
            hung.append(request)
            return proxy.hang()
        return None

    # Work that begins after the second try vouches for it.
    proxied.resources["time_sleep"]["slow"]["create_duration"] = "1s"
    gate = f"until [ -e {proxied.root}/go ]; do sleep 0.1; done"
    steps = [{"local-exec": {"command": command}} for command in (gate, "sleep 300")]
    proxied.resources["terraform_data"] = {"later": {"provisioner": steps}}
    proxied.write()
    proxy.fault = hang_once
    running = proxied.supervise(options=["--grace=16s", "--reserve=10s"])
    running.wait_for("probed the lock early")
    (proxied.root / "go").touch()
    freeze(running.identified().engine)
    proxy.fault = lambda request: time.sleep(0.15)  # too slow for a release that was given up on
    running.signal().wait()
    assert (len(hung), proxied.verdict()["lock"]) == (1, "released")

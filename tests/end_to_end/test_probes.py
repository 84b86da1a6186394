"""A probe tells the truth, writes no state, leaves no lock and leaves no secret on disk."""

import json
import os
import shlex
import shutil
import signal
import socket
import threading
import time
import uuid
from datetime import UTC, datetime

import pytest

from lab import backends, servers, standins
from lab.loop import drive
from lab.probing import client_of, kill
from lab.recovering import kill_container
from lab.servers import SECRET, TOKEN
from lab.sites import TFINIT
from lab.tools import tool
from lab.waiting import until
from tfinit.backends.calling import version_of


def evict(site, *options):
    running = site.supervise(options=["--state-dir", site.state_dir, *options]).holding()
    kill_container(running if site.backend.type in ("remote", "cloud") else running.identified())


def recover(site, *arguments, grace="10s", **how):
    options = ["--state-dir", site.state_dir, "--report", site.report_file, "--grace", grace]
    return site.start(TFINIT, *options, "recover", *arguments, namespace=True, **how).wait()


def assert_released(site):
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


@pytest.fixture
def azure(server):
    with standins.AzureFront(server(servers.Azurite).url) as front:
        yield front


def releases_lease(request):
    return request.headers.get("x-ms-lease-action") == "release"


@pytest.mark.parametrize("end", ["killed", "stopped"])
def test_an_azure_lease_that_outlasts_its_description_is_reported(make_site, engine, azure, end):
    site = make_site(engine, backends.Azure(azure)).init()
    running = site.supervise(options=["--grace", "4s"]).holding()
    azure.fault = lambda request: releases_lease(request) and 403
    if end == "killed":
        running.engine.kill()
        until(lambda: site.backend.lock() == "undescribed")
    running.signal().wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("unknown", "undescribed")
    blob = f"--account-name lab --container-name state --blob-name {site.backend.name}"
    assert site.verdict()["manual_command"] == f"az storage blob lease break {blob}"


def test_an_azure_lease_whose_release_hangs_is_reported(make_site, azure):
    site = make_site("terraform", backends.Azure(azure)).init()
    running = site.supervise(options=["--grace", "5s"]).holding()
    azure.fault = lambda request: releases_lease(request) and azure.hang()
    running.signal().wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("unknown", "undescribed")


def test_a_consul_lock_that_the_token_cannot_see_is_not_called_free(guarded):
    evict(guarded.init())
    assert recover(guarded, grace="1s", env={"CONSUL_HTTP_TOKEN": None}) == 1
    assert "refused access" in guarded.verdict()["why"]
    assert recover(guarded) == 0
    assert_released(guarded)


@pytest.mark.parametrize("way", ["socket", "tls"])
def test_consul_is_reached_as_the_engine_reached_it(guarded, way):
    consul = guarded.backend.server
    guarded.config["address"] = consul.socket_url if way == "socket" else consul.secure_url
    (authorities := guarded.root / "authorities").mkdir()
    shutil.copy(consul.certificate, authorities)
    guarded.env |= {"CONSUL_CAPATH": str(authorities), "CONSUL_TLS_SERVER_NAME": "consul.invalid"}
    kill(guarded.init().supervise())
    assert_released(guarded)


@pytest.fixture
def web():
    with standins.HttpState("lenient") as web:
        yield web


def from_probe(request):
    return b"tfinit-probe" in request.body


def test_opentofus_headers_are_sent(make_site, web):
    site = make_site("tofu", backends.Http(web))
    site.config["headers"] = {"X-Api-Key": TOKEN}
    web.fault = lambda request: request.headers["X-Api-Key"] != TOKEN and (403, {})
    kill(site.init().supervise())
    assert_released(site)


def test_a_redirect_is_followed(make_site, engine, web):
    site = make_site(engine, backends.Http(web))
    site.config["lock_address"] = site.config["unlock_address"] = f"{web.url}/old"
    moved = 307, b"", {"Location": f"/{site.backend.name}/lock", "Content-Length": 0}
    web.fault = lambda request: request.path == "/old" and moved
    kill(site.init().supervise())
    assert_released(site)


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_to_another_host_gets_no_credentials_and_proves_nothing(make_site, web, status):
    site = make_site("tofu", backends.Http(web))
    site.config["headers"] = {"Cookie": TOKEN}
    # With a journal the engine reads the state, and follows a redirect as it does in any run.
    evict(site.init(), "--no-shield")
    with standins.HttpState("strict") as other:
        other.fault = lambda request: request.method == "GET" and (200, b"Please log in")
        there = {"Location": other.url.replace("127.0.0.1", "localhost"), "Content-Length": 0}
        web.fault = lambda request: (status, b"", there)
        assert recover(site, grace="2s") == 1
    sent = {name.lower() for request in other.requests for name in request.headers}
    assert bool(sent) == (status == 307)
    assert not sent & {"authorization", "cookie"}


def fail_early(site, **how):
    """A plan that fails on a typo before it asks for its state, late enough to be seen."""
    os.mkfifo(typo := site.folder / "typo.tf")
    running = site.supervise(site.engine, "plan", **how).wait_for("found an engine")
    with open(typo, "w") as pipe:
        typo.unlink()  # the engine reads it again
        typo.write_text("resourse {}")
        pipe.write("resourse {}")
    assert running.wait() == 1


@pytest.mark.parametrize("manner", ["strict", "gitlab"])
@pytest.mark.parametrize("lost", ["LOCK", "UNLOCK"])
def test_the_probe_gives_its_lock_back_after_a_502(make_site, manner, lost):
    with standins.HttpState(manner) as web:
        site = make_site("terraform", backends.Http(web)).init()
        verbs = {"LOCK": ("LOCK", "POST"), "UNLOCK": ("UNLOCK", "DELETE")}[lost]

        def once(request):
            if from_probe(request) and request.method in verbs:
                web.fault = lambda request: None
                if lost == "LOCK":
                    web.serve(request)
                return 502, b""

        web.fault = once
        running = site.supervise(options=["--no-early-probe"]).holding()
        web.locks.clear()
        running.engine.kill()
        running.wait()
        assert web.fault is not once
        assert (site.verdict()["lock"], site.backend.lock()) == ("free", None)


def test_a_repeated_unlock_does_not_free_the_next_holder(make_site, web):
    site = make_site("terraform", backends.Http(web)).init()

    def taken_over(request):
        if from_probe(request) and request.method == "UNLOCK":
            web.fault = lambda request: None
            web.locks[f"/{site.backend.name}"] = {"ID": "next", "Who": "somebody@elsewhere"}
            return 502, b""

    web.fault = taken_over
    fail_early(site)
    assert site.backend.lock() == "next"


@pytest.mark.parametrize("kind", ["http-strict", "http-gitlab"])
def test_a_recovery_undoes_the_lock_of_a_probe_on_record(make_site, kind):
    site = make_site("terraform", kind).init()
    evict(site)
    (path,) = site.records()
    record = json.loads(path.read_text())
    probe = record["run"]["probe_id"] = str(uuid.uuid4())
    path.write_text(json.dumps(record))
    lock = {"ID": probe, "Who": "deploy-bot", "Created": datetime.now(UTC).isoformat()}
    site.backend.server.locks[f"/{site.backend.name}"] = lock
    assert (recover(site), site.backend.lock()) == (0, None)


@pytest.mark.parametrize("kind", ["s3", "gcs", "azurerm", "kubernetes"])
def test_a_mistyped_workspace_is_not_created(make_site, engine, kind):
    site = make_site(engine, kind).init()
    site.backend.workspace = "typo"
    fail_early(site, env={"TF_WORKSPACE": "typo"})
    assert (site.verdict()["lock"], site.backend.state()) == ("free", None)


@pytest.mark.parametrize("kind", ["s3", "gcs", "kubernetes"])
def test_recover_finds_a_workspace_and_does_not_bring_a_deleted_one_back(make_site, engine, kind):
    site = make_site(engine, kind).init()
    site.run("workspace", "new", "blue")
    site.backend.workspace = "blue"
    evict(site)
    kept = shutil.copytree(site.state_dir, site.root / "kept", copy_function=os.link)
    away = site.folder.rename(site.root / "away")
    assert recover(site, cwd=site.root) == 0
    assert_released(site)

    away.rename(site.folder)
    site.run("workspace", "select", "default")
    site.run("workspace", "delete", "-force", "blue")
    shutil.rmtree(site.folder)
    site.state_dir = kept
    recover(site, "--dry-run", cwd=site.root)
    assert (site.verdict()["lock"], site.backend.state()) == ("free", None)


@pytest.mark.parametrize("kind", ["remote", "cloud"])
def test_a_deleted_hosted_workspace_is_not_brought_back(make_site, engine, kind):
    site = make_site(engine, kind).init()
    evict(site)
    site.backend.server.workspaces.remove(site.backend.name)
    recover(site, grace="2s")
    assert site.backend.name not in site.backend.server.workspaces
    assert site.verdict()["lock"] == "unknown"


def after(setup):
    """For ``before``. The mounts are those of tfinit's own namespace."""
    return ["sh", "-c", f'{setup} && exec "$@"', "-"]


def test_a_probe_that_is_killed_leaves_no_secret(proxied, proxy):
    proxied.init(
        "-reconfigure",
        f"-backend-config=secret_key={SECRET}",
        "-backend-config=access_key=" + servers.KEY,
    )
    (shm := proxied.root / "shm").mkdir()
    before = after(f"mount --bind {shlex.quote(str(shm))} /dev/shm")
    running = proxied.supervise(before=before).holding()
    asked = threading.Event()
    proxy.fault = lambda request: asked.set() or proxy.hang()
    running.engine.kill()
    until(asked.is_set)
    running.signal(signal.SIGKILL).wait()
    left = list(shm.rglob("*"))
    assert left
    assert not [
        it for it in left if not it.is_symlink() and it.is_file() and SECRET in it.read_text()
    ]


def test_a_full_scratch_directory_is_passed_over(site):
    fill = "mount -t tmpfs -o size=4k shm /dev/shm && head -c 4096 /dev/zero >/dev/shm/all"
    running = site.supervise(before=after(fill)).holding()
    shutil.rmtree(site.folder)
    kill(running)
    assert_released(site)


def test_variables_that_slow_an_engine_do_not_reach_the_probe(make_site):
    site = make_site("tofu").init()
    evict(site)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_INSECURE": "true"}
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env |= {"GOGC": "1", "GOMEMLIMIT": "1MiB", "GODEBUG": "gcstoptheworld=2"}
        assert recover(site, grace="5s", env=env) == 0
    assert_released(site)


# What a client tells its caller does not show from outside, so these call it themselves.


@pytest.mark.parametrize("kind", ["s3", "gcs", "azurerm", "kubernetes", "consul", "http-gitlab"])
def test_a_peek_is_one_job_and_needs_no_directory(make_site, kind):
    site = make_site("terraform", kind).init()
    if kind != "http-gitlab":
        site.run("workspace", "new", "blue")
        site.backend.workspace = "blue"
    site.twin().wait_for("time_sleep.slow: Creating")
    client = client_of(site, seen_holding=time.time())  # or it first asks if the state exists
    site.folder.rename(site.root / "away")
    reading, jobs = drive(client.peek)
    assert (reading.holder.id, reading.stray, jobs) == (site.backend.lock(), False, 1)


def test_a_peek_that_is_no_longer_wanted_sends_nothing(make_site, web):
    client = client_of(make_site("terraform", backends.Http(web)).init())
    web.requests.clear()
    reading, _ = drive(lambda: client.peek(lambda: False))
    assert reading.problem
    assert (reading.stray, web.requests) == (False, [])


@pytest.mark.parametrize(
    ("refused", "status", "stray"), [("UNLOCK", 502, True), ("LOCK", 401, False)]
)
def test_an_http_probe_says_whether_it_may_have_left_a_lock(make_site, web, refused, status, stray):
    site = make_site("terraform", backends.Http(web)).init()
    web.fault = lambda request: request.method == refused and (status, b"")
    reading, _ = drive(client_of(site).read)
    assert reading.problem
    assert reading.stray == bool(site.backend.lock()) == stray


def test_a_probe_whose_reply_is_lost_at_a_proxy_gives_its_lock_back(make_site, web):
    site = make_site("terraform", backends.Http(web))
    site.config["lock_address"] = site.config["unlock_address"] = "http://state.invalid/a/lock"
    site.init().env["http_proxy"] = web.url

    def hang_up(request):
        web.fault = lambda request: None
        web.serve(request)
        raise ConnectionError

    web.fault = hang_up
    reading, _ = drive(client_of(site).read)
    assert [request.method for request in web.requests[-3:]] == ["LOCK", "LOCK", "UNLOCK"]
    assert (reading.problem, web.locks) == (None, {})


@pytest.mark.parametrize("how", ["fails", "hangs"])
def test_an_engines_probe_says_that_it_may_have_left_a_lock(make_site, azure, how):
    site = make_site("terraform", backends.Azure(azure)).init()
    azure.fault = lambda request: (
        releases_lease(request) and (403 if how == "fails" else azure.hang())
    )
    reading, _ = drive(client_of(site).read, 2 if how == "hangs" else 20)
    assert reading.problem and reading.stray and site.backend.lock()


def test_a_version_belongs_to_the_file_and_not_to_its_path(site):
    async def versions():
        found = []
        for name in ("terraform", "terraform-1.5"):
            with open(tool(name)) as file:
                held = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                found.append(await version_of(client_of(site).access._replace(executable=held)))
        return found

    assert drive(versions)[0] == ["1.15.5", "1.5.7"]

"""Commands that lock under another name or only for a moment, and a kill between two writes."""

import json
import shlex
import subprocess
import threading

import pytest

from lab import backends, servers, standins
from lab.probing import kill, released
from lab.sites import APPLY, MID_APPLY
from lab.waiting import until

BLUE = {"TF_WORKSPACE": "blue"}


def stall(proxy, is_the_moment):
    """Returns the event that is set when a request is held up there. Only one is."""
    reached = threading.Event()

    def fault(request):
        if not reached.is_set() and is_the_moment(request):
            reached.set()
            return proxy.hang()
        return None

    proxy.fault = fault
    return reached


def writes_state(request):
    return request.method == "PUT" and not request.path.endswith(".tflock")


def killed_at(site, reached, *arguments, **how):
    running = site.supervise(site.engine, *arguments, **how).wait_for("found an engine")
    until(reached.is_set, running.output)
    running.engine.kill()
    running.wait()
    return running.output()


@pytest.fixture
def stallable(make_site, make_backend, proxy, engine):
    site = make_site(engine, make_backend("s3", via=proxy.url))
    site.resources = {"terraform_data": {"one": {}}}
    site.init().run(*APPLY)
    return site


@pytest.mark.parametrize("engine", ["tofu"])
@pytest.mark.parametrize(
    "line",
    ["state move terraform_data.one terraform_data.two", "'' state remove terraform_data.one"],
)
def test_a_command_under_another_name(stallable, proxy, line):
    killed_at(stallable, stall(proxy, writes_state), *shlex.split(line))
    verdict = stallable.verdict()
    assert (verdict["lock"], verdict["state"]) == ("unknown", "uncertain")
    assert verdict["portable_command"].endswith(f"force-unlock {stallable.backend.lock()}")


def test_a_killed_init_does_not_hand_out_a_live_applys_lock(proxied, proxy):
    reached = stall(proxy, lambda request: True)
    running = proxied.supervise(proxied.engine, "init", "-input=false").wait_for("found an engine")
    until(reached.is_set, running.output)
    proxied.twin().wait_for(MID_APPLY)
    running.engine.kill()
    running.wait()
    assert (proxied.verdict()["lock"], "force-unlock" in running.output()) == ("foreign", False)


def test_a_killed_migration_is_an_error_that_tells_of_both_locks(stallable, make_backend, proxy):
    site, target = stallable, make_backend("s3", via=proxy.url)
    site.config = target.config(site.name)
    site.write()
    output = killed_at(site, stall(proxy, writes_state), "init", "-migrate-state", "-force-copy")
    assert site.backend.lock() and target.lock()
    (line,) = [one for one in output.splitlines() if one.startswith("tfinit: error: lock unknown")]
    assert f"force-unlock {site.backend.lock()}" in line
    assert site.backend.name in line and "the new backend" in line

    # The advice, as a person would follow it
    site.config = site.backend.config(site.name)
    site.write()
    site.run("force-unlock", "-force", site.backend.lock())
    site.config = target.config(site.name)
    site.write()
    again = site.start(site.engine, "init", "-no-color", "-migrate-state", "-force-copy")
    assert (again.wait(), target.lock() in again.output()) == (1, True)


@pytest.mark.parametrize("line", ["workspace new blue", "env select -or-create blue"])
def test_a_killed_creation_of_a_workspace_names_its_lock(stallable, proxy, line):
    site = stallable
    killed_at(site, stall(proxy, writes_state), *line.split())
    site.backend.workspace, verdict = "blue", site.verdict()
    assert (verdict["lock"], verdict["workspace"]) == ("unknown", "blue")
    assert verdict["holder"]["id"] == site.backend.lock()
    # force-unlock would first try to create the workspace, and fail on this very lock.
    refused = site.start(site.engine, "force-unlock", "-force", site.backend.lock(), env=BLUE)
    assert refused.wait() == 1
    words = shlex.split(verdict["manual_command"])
    assert words[:4] == ["aws", "s3", "rm", f"s3://state/{site.backend.key}.tflock"]


def test_a_killed_deletion_of_a_workspace_names_its_lock(stallable, proxy):
    site = stallable
    site.run("workspace", "new", "blue")
    site.run("workspace", "select", "default")
    unlocks = stall(proxy, lambda request: request.method == "DELETE")
    killed_at(site, unlocks, "workspace", "delete", "blue")
    site.backend.workspace = "blue"
    assert site.backend.lock()
    subprocess.run(site.verdict()["manual_command"], shell=True, env=site.env, input=b"yes\n")
    assert site.backend.lock() is None


def test_a_digest_that_a_kill_left_behind_is_named_with_its_cure(make_site, minio, server, engine):
    moto = server(servers.Moto)
    with standins.Proxy(moto.url) as table:
        site = make_site(engine, backends.S3(minio, moto, False, moto_via=table.url), seconds=2)
        site.init().run(*APPLY, "-target=time_static.done")
        digest = stall(table, lambda request: b'"Digest":' in request.body)
        output = killed_at(site, digest, *APPLY, options=())
        assert released(site)
        assert site.verdict()["untracked"]["compared"]
        (problem,) = site.report()["problems"]
        assert f"tfinit: error: {problem}" in output and "digest" in problem

        aws, service, verb, *options = shlex.split(problem.partition("with: ")[2])
        given = dict(zip(options[::2], options[1::2], strict=True))
        assert (aws, service, verb) == ("aws", "dynamodb", "delete-item")
        servers.aws(service, given["--endpoint-url"]).delete_item(
            TableName=given["--table-name"], Key=json.loads(given["--key"])
        )
        assert "No changes" in site.run("plan")


def test_the_digest_is_not_checked_at_the_price_of_an_oom_kill(make_site, make_backend, proxy):
    site = make_site(backend=make_backend("s3+dynamodb", via=proxy.url)).init()
    site.run(*APPLY, "-target=time_static.done")
    full = "from tfinit.system import host\ntype(host).spare_memory = lambda _: 0"
    running = site.supervise(patch=full).holding()
    proxy.requests.clear()
    kill(running)
    assert released(site)
    assert [one for one in proxy.requests if one.path.endswith(site.backend.name)] == []


def test_a_sound_digest_is_no_alarm(make_site):
    site = make_site(backend="dynamodb").init()
    site.run(*APPLY, "-target=time_static.done")
    kill(site.supervise())
    assert (released(site), site.report()["problems"]) == (True, [])

"""Runs whose work tfinit cannot see: those that a server executes, and a migration."""

import json
import threading

import pytest

from lab import backends, recovering
from lab.pod import with_termination_log
from lab.server_runs import ExecutingCloud
from lab.sites import APPLY, TFINIT
from lab.waiting import until

STREAMED = "aws_vpc.second: Creating..."
FALSE = ("force-unlock", "state saved", "import", "at risk", "not safe")


@pytest.fixture
def cloud():
    with ExecutingCloud() as cloud:
        yield cloud


@pytest.fixture(params=["remote", "cloud"])
def served(request, make_site, engine, cloud):
    kind = {"remote": backends.Remote, "cloud": backends.Cloud}[request.param]
    return make_site(engine, kind(cloud)).with_defaults().init()


def apply(site, *arguments, options=(), **how):
    options = ["--grace=10s", "--state-dir", site.state_dir, *options]
    return site.supervise(site.name, *(arguments or APPLY), options=options, **how)


def all_that_is_said(site, running):
    text = running.output().partition(STREAMED)[2] + recovering.recover(site)[1]
    for arguments in (["status"], ["status", "--lock"]):
        status = recovering.in_new_container(site, *arguments)
        assert status.wait() == 0
        text += status.output()
    return text


@pytest.mark.promise(1)
@pytest.mark.parametrize("end", ["stopped", "killed", "container killed"])
def test_a_run_on_the_server_is_left_to_the_server(served, cloud, end, tmp_path):
    site, message = served, tmp_path / "termination-log"
    running = apply(site, before=with_termination_log(message)).wait_for(STREAMED)
    if end == "container killed":
        until(lambda: any("server" in it.read_text() for it in site.state_dir.glob("*/*.journal")))
        recovering.kill_container(running)
        assert recovering.status(site) == [("dead", "leave its lock to the server")]
        assert recovering.recover(site)[0] == 0
    else:
        running.signal() if end == "stopped" else running.engine.kill()
        assert running.wait() != 0
        assert "may be going on there" in running.output()
    verdict = site.verdict()
    assert (verdict["state"], verdict["blocks_retry"]) == ("unknown", False)
    assert (verdict["untracked"], verdict["manual_command"]) == (None, None)
    assert "executes on the server" in verdict["why"]
    said = all_that_is_said(site, running) + message.read_text()
    assert ([words for words in FALSE if words in said], bool(cloud.locked)) == ([], True)

    cloud.finish()
    retry = apply(site).wait_for(STREAMED)
    cloud.finish()
    assert (retry.wait(), site.verdict()["state"]) == (0, "saved")


def test_the_approval_prompt_is_no_sign_that_the_client_holds_the_lock(served, cloud):
    running = apply(served, "apply", "-no-color", stdin=-1).wait_for("Enter a value")
    running.engine.kill()
    running.wait()
    assert (served.verdict()["state"], served.verdict()["manual_command"]) == ("unknown", None)
    assert cloud.locked and "force-unlock" not in running.output()


@pytest.mark.parametrize("style", [[], ["-json"]], ids=["colour", "json"])
def test_a_servers_run_is_known_in_any_style(served, style):
    apply(served, "apply", "-auto-approve", *style).wait_for(STREAMED).signal().wait()
    assert "executes on the server" in served.verdict()["why"]


@pytest.mark.parametrize("end", ["stopped", "killed"])
def test_with_no_journal_tfinit_says_that_it_cannot_tell(served, cloud, end):
    running = apply(served, options=["--no-shield"]).wait_for(STREAMED)
    running.signal() if end == "stopped" else running.engine.kill()
    assert running.wait() != 0
    verdict = served.verdict()
    assert (verdict["state"], verdict["blocks_retry"]) == ("unknown", False)
    assert (verdict["manual_command"], "cannot tell" in running.output()) == (None, True)
    said = all_that_is_said(served, running)
    assert ([words for words in FALSE if words in said], bool(cloud.locked)) == ([], True)


def test_a_run_that_fails_on_the_server_is_no_alarm(served, cloud):
    running = served.start(TFINIT, "--", served.name, *APPLY).wait_for(STREAMED)
    cloud.finish("errored")
    assert (running.wait(), "tfinit" in running.output()) == (1, False)


def test_a_migration_that_is_killed_is_not_called_saved(make_site, make_backend, proxy, engine):
    site = make_site(engine, "local", seconds=0).init()
    site.run(*APPLY)
    site.backend = make_backend("s3", via=proxy.url)
    site.config, site.env = site.backend.config(engine), site.env | site.backend.env()
    site.write()
    uploading = threading.Event()

    def hang(request):
        if request.method == "PUT" and ".tflock" not in request.target:
            uploading.set()
            proxy.closing.wait()

    proxy.fault = hang
    running = site.supervise(site.engine, "init", "-migrate-state", "-force-copy")
    until(uploading.is_set, running.output)
    running.engine.kill()
    running.wait()
    (run,) = json.loads(site.report_file.read_text())["runs"]
    assert (run["state"], run["blocks_retry"]) == ("uncertain", False)
    assert "error: state uncertain: the run was cut short. If it was moving" in running.output()


@pytest.mark.promise(4)
@pytest.mark.parametrize("arguments", [("state", "rm", "a.b"), (*APPLY, "-parallelism=5")])
def test_a_command_that_fails_beside_a_servers_run_is_offered_no_unlock(served, arguments):
    served.twin().wait_for(STREAMED)
    running = apply(served, *arguments)
    assert running.wait() == 1
    assert "force-unlock" not in running.output() + served.report_file.read_text()

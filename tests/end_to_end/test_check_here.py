"""``tfinit check --here``, in runners that are set up well and badly."""

import json
import time

import pytest

from lab import cluster, servers, wrappers
from lab.cluster import Namespace, Pod
from lab.pod import exec_in
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until

CHECK = TFINIT, "check", "--here", "--json"
IDLE = wrappers.shell("echo ready; sleep 600; :")
# The grace period is so long that a probe on a busy machine still fits into it.
WELL = "--grace=1h", "--state-dir=volume/state"


def with_volume(source="claim", how="--bind"):
    """A prefix for PID 1 that mounts ``source`` at `volume` in the working directory."""
    return "sh", "-ec", f'mkdir -p volume "$0"; mount {how} "$0" volume; exec "$@"', source


def answer(running):
    code, output = running.wait(), running.output()
    found = json.loads(output[output.index('{\n  "version"') :])
    assert code == bool(found["findings"]), output
    return found


def rules(running):
    return [one["rule"] for one in answer(running)["findings"]]


def fact(found, subject):
    return next(one["fact"] for one in found["facts"] if one["subject"] == subject)


def as_command(site, *options, before=None, **how):
    before = with_volume() if before is None else before
    return site.start(*before, TFINIT, *options, "--", *CHECK, namespace=True, **how)


def by_exec(site, container):
    return exec_in(site, container, "env", "-C", site.folder, *CHECK)


@pytest.fixture
def runner(make_site):
    return make_site().with_defaults().init()


def test_a_runner_that_is_set_up_well_has_no_finding_and_is_left_as_it_was(runner):
    def files():
        return {path: path.stat().st_mtime_ns for path in runner.root.rglob("*") if path.is_file()}

    before = files()
    running = runner.start(*with_volume(), TFINIT, *WELL, "check", "--here", namespace=True)
    assert running.wait() == 0, running.output()
    assert files().keys() - before.keys() == {running.log} and before.items() <= files().items()
    assert not (runner.folder / "claim/state").exists()
    assert (runner.backend.lock(), runner.backend.state()) == (None, None)
    lines = running.output().splitlines()
    assert len(lines) <= 10 and lines[0] == "Init:    tfinit is PID 1"
    assert f"Lock:    s3://state/{runner.backend.name} is free, and a probe takes" in lines[4]
    assert "forced after 3555s" in running.output() and "retry is refused" in running.output()


def test_with_no_setting_a_container_lacks_a_deadline_and_lasting_records(runner):
    found = answer(as_command(runner, env={"HOME": "/nonexistent"}))
    assert [one["rule"] for one in found["findings"]] == ["no-budget", "no-records"]
    assert "may go ahead" in found["if_stopped"] and "lock stays" in found["if_killed"]


def test_after_exec_it_judges_the_options_of_pid_1_and_leaves_a_live_run_alone(runner):
    container = runner.supervise("terraform", *APPLY, options=WELL, before=with_volume())
    lock = container.identified() and runner.backend.lock()
    found = answer(by_exec(runner, container))
    assert found["findings"] == [] and "3600s" in fact(found, "grace")
    assert "is held by" in fact(found, "lock") and "gets a journal" in fact(found, "engine")
    assert (runner.backend.lock(), container.interrupts()) == (lock, 0)


CONTAINERS = {
    "tini alone": (["TINI", "--"], ["no-tfinit", "no-budget", "no-records"]),
    "tini first": (["TINI", "--", TFINIT, *WELL, "--"], []),
    "a shell first": (["sh", "-c", '"$@"; :', "-", TFINIT, *WELL, "--"], ["shell-in-front"]),
    "SIGTERM dropped": ([TFINIT, *WELL, "-r", "15:0", "--"], ["stop-dropped"]),
    "SIGTERM rewritten": ([TFINIT, *WELL, "-r", "15:3", "-r", "HUP:0", "--"], []),
    "no shield": ([TFINIT, *WELL, "--no-shield", "--"], ["no-journal"]),
    "unlock own": ([TFINIT, *WELL, "--unlock=own", "--"], ["unsafe-retry"]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_it_finds_what_the_containers_command_line_has_wrong(runner, name):
    words, expected = CONTAINERS[name]
    words = [tool("tini") if word == "TINI" else word for word in words]
    runner.env["HOME"] = "/nonexistent"
    container = runner.start(*with_volume(), *words, *IDLE, namespace=True).wait_for("ready")
    assert rules(by_exec(runner, container)) == expected


@pytest.mark.parametrize("between", [(), ("--", TFINIT)], ids=["its own", "from above"])
def test_it_promises_no_interrupt_if_sigterm_is_dropped(runner, between):
    words = TFINIT, *WELL, "--rewrite=TERM:0", *between, *CHECK[1:]
    found = answer(runner.start(*with_volume(), *words, namespace=True))
    assert [one["rule"] for one in found["findings"]] == ["stop-dropped"]
    assert "may not hear of it" in found["if_stopped"]


def test_it_finds_an_engine_at_work_that_was_called_by_its_full_path(runner):
    container = runner.supervise(*wrappers.shell(), options=WELL, before=with_volume())
    (finding,) = answer(by_exec(runner, container.wait_for(MID_APPLY)))["findings"]
    assert finding["rule"] == "no-journal" and runner.engine in finding["problem"]


@pytest.mark.parametrize("way", ["terragrunt", "setup action", "concise", "later"])
def test_it_finds_an_engine_that_will_get_no_journal(runner, way):
    command = CHECK
    if way == "terragrunt":
        runner.env["TG_TF_PATH"] = runner.engine
    elif way == "concise":
        runner.env["TF_CLI_ARGS_apply"] = "-concise"
    elif way == "setup action":
        runner.put_on_path(wrappers.setup_action(runner))
    else:
        command = "sh", "-c", f'PATH={tool("tofu").parent}:$PATH "$@"', "-", *CHECK
    running = runner.start(*with_volume(), TFINIT, *WELL, "--", *command, namespace=True)
    assert rules(running) == [
        "journal-gaps" if way in ("setup action", "concise") else "no-journal"
    ]


def test_a_link_counts_as_tfinit_for_its_own_engine_alone(runner):
    runner.put_on_path(runner.shield())
    runner.env |= {"TFINIT_GRACE": "1h", "TFINIT_STATE_DIR": "volume/state"}
    command = tool("tini"), "--", "terraform", *APPLY
    container = runner.start(*with_volume(), *command, namespace=True).wait_for(MID_APPLY)
    assert rules(by_exec(runner, container)) == []
    runner.put_on_path(tool("tofu"))
    job = "sh", "-c", '"$@"; exit $?', "-", *CHECK
    step = runner.start(*with_volume(), *job, env={"GITLAB_CI": "true"}, namespace=True)
    (finding,) = answer(step)["findings"]
    assert (finding["rule"], "tofu" in finding["problem"]) == ("no-tfinit", True)


def test_after_exec_it_says_that_an_engine_which_is_started_so_has_no_shield(runner):
    container = runner.supervise(*IDLE, options=WELL, before=with_volume()).wait_for("ready")
    facts = answer(by_exec(runner, container))["facts"]
    assert any("`exec`" in one["fact"] for one in facts)


def test_with_no_proc_it_says_so_and_guesses_nothing(runner):
    hide = "sh", "-ec", 'mount -t tmpfs none /proc; exec "$@"', "-"
    running = runner.start(*hide, *CHECK, namespace=True)
    assert (running.wait(), "/proc" in running.output()) == (125, True)


VOLUMES = {
    "emptyDir": (with_volume("pods/1/volumes/kubernetes.io~empty-dir/a b"), "no-records"),
    "nameless": (with_volume(f"docker/volumes/{'a' * 64}/_data"), "no-records"),
    "memory": (with_volume(how="-t tmpfs"), "no-records"),
    "read-only": (with_volume(how="--bind -o ro"), "state-dir"),
    "full": (with_volume(how="-t tmpfs -o size=64k"), "state-dir"),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_it_finds_a_volume_that_will_not_keep_the_records(runner, name):
    assert rules(as_command(runner, *WELL, before=VOLUMES[name][0])) == [VOLUMES[name][1]]


def test_a_ci_job_needs_no_deadline_but_its_own_folder_keeps_no_records(runner):
    def job(**env):
        step = "sh", "-c", '"$@"; exit $?', "-", TFINIT, "--state-dir=volume/state", "--", *CHECK
        return runner.start(*with_volume(), *step, env={"GITLAB_CI": "true"} | env, namespace=True)

    assert rules(job()) == []
    assert rules(job(GITLAB_CI="", CI="true")) == ["shell-in-front", "no-budget"]
    assert rules(job(CI_PROJECT_DIR=str(runner.folder))) == ["no-records"]
    assert rules(job(RUNNER_ENVIRONMENT="github-hosted")) == ["no-records"]


def test_it_finds_a_backend_that_is_slow_or_refuses(proxied, proxy):
    site = proxied.with_defaults()
    proxy.fault = lambda request: time.sleep(1)
    assert rules(as_command(site, *WELL, "--grace=5s")) == ["slow-backend"]
    proxy.fault = lambda request: 403
    running = as_command(site, *WELL)
    assert rules(running) == ["lock-unreadable"] and servers.SECRET not in running.output()


def test_it_finds_a_backend_whose_locking_is_off(make_site, make_backend):
    site = make_site(backend=make_backend("s3", lockfile=False)).with_defaults().init()
    assert rules(as_command(site, *WELL)) == ["no-lock"]


@pytest.mark.parametrize("kind", ["local", "http-strict", "consul", "kubernetes", "gcs", "remote"])
def test_it_takes_no_lock_and_writes_no_state(make_site, engine, kind):
    site = make_site(engine, kind).with_defaults().init()
    requests = getattr(site.backend.server, "requests", [])
    seen, state = len(requests), kind != "local" and site.backend.state()
    assert rules(as_command(site, *WELL)) == []
    # On gcs a probe is a delete whose condition cannot hold.
    assert {one.method for one in requests[seen:]} <= {"GET", "DELETE" * (kind == "gcs")}
    assert kind == "local" or (site.backend.lock(), site.backend.state()) == (None, state)


@pytest.mark.parametrize(
    ("roles", "grace", "expected"),
    [
        (["tfinit-records"], "60s", []),
        (["tfinit-records", "tfinit-proof"], "30s", []),
        (["tfinit-records", "tfinit-proof"], "60s", ["budget-too-long"]),
        ([], "30s", ["no-lease-rights"]),
    ],
)
def test_in_a_pod_it_asks_for_its_rights_and_its_grace_period(
    runner, server, roles, grace, expected
):
    api = server(servers.Kubernetes)
    # A new server takes a moment to give everybody the right to ask.
    until(lambda: servers.fetch(f"{api.url}/{cluster.RBAC}/clusterrolebindings/system:basic-user"))
    namespace = Namespace(api, roles)
    pod = Pod(namespace, runner)
    running = pod.start(
        TFINIT, "--records=kubernetes", "--reserve=28s", "--grace", grace, "--", *CHECK
    )
    assert rules(running) == expected
    assert namespace.call("GET", cluster.LEASES, "leases")["items"] == []
    assert [path.read_text() for path in pod.folder.glob("containers/main/????????")] == [""]

"""`--records kubernetes`: recovery with no volume."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import cluster, servers, standins
from lab.cluster import Pod
from lab.recovering import kill_container
from lab.running import freeze
from lab.servers import SECRET
from lab.sites import APPLY, TFINIT, patched
from lab.waiting import until

pytestmark = pytest.mark.timeout(240)
WITH_PROOF = "tfinit-records", "tfinit-proof"


@pytest.fixture
def make_namespace(server):
    return lambda *roles: cluster.Namespace(server(servers.Kubernetes), *roles)


@pytest.fixture
def namespace(make_namespace):
    return make_namespace()


def in_cluster(make_site, namespace, engine="terraform"):
    pod = Pod(namespace, make_site(engine, cluster.InCluster(namespace)))
    pod.site.write()
    assert pod.start(pod.site.engine, "init").wait() == 0
    return pod


def killed(pod, *options):
    running = pod.apply(*options)
    pod.namespace.on_record("lock_id")
    kill_container(running)
    assert pod.site.backend.lock()
    return pod


def recovered(site):
    return site.report()["runs"][0]


@pytest.mark.only_from("pairs")
def test_a_replaced_runner_releases_its_lock_before_its_next_plan(make_site, namespace, engine):
    """As under tofu-controller: the shield, a checkout that comes later, and no right to pods."""
    old = in_cluster(make_site, namespace, engine)
    site = old.site
    script = f"{engine} plan -out=p && {engine} apply -no-color p"
    running = old.half_done(old.tfinit("--shield", "sh", "-c", script))
    until(lambda: "time_sleep.slow" in namespace.note("tfinit/journal"))
    kill_container(running)
    old.force_delete()
    script = f"mkdir ../new; cp main.* ../new; cd ../new; {engine} init && {engine} plan"
    news = f"--on-run=echo $TFINIT_LOCK $TFINIT_STATE_ADDRESS >> {site.root}/news"
    running = Pod(namespace, site).tfinit("--shield", news, "sh", "-c", script)
    assert (running.wait(), site.backend.lock()) == (0, None)
    address = f"kubernetes://{namespace.name}/tfstate-default-app"
    assert (site.root / "news").read_text() == f"released {address}\n"
    assert "created but not in the state: time_static.done" in running.output()
    assert (len(namespace.leases()), len(namespace.leases("warning"))) == (0, 1)


@pytest.mark.only_from("pairs")
def test_a_deleted_pod_that_thaws_after_the_release_cannot_write(make_site, namespace):
    old = in_cluster(make_site, namespace)
    running = old.apply()
    frozen = [running.main, running.engine]
    for process in frozen:
        freeze(process)
    old.force_delete()
    assert Pod(namespace, old.site).plan().wait() == 0
    for process in frozen:
        process.resume()
    running.signal().wait()
    assert old.site.verdict()["state"] == "errored"


@pytest.mark.only_from("pairs")
def test_a_force_deleted_pod_that_lives_on_keeps_its_s3_lock(site, make_namespace):
    namespace = make_namespace(WITH_PROOF)
    old = Pod(namespace, site)
    running, lock = old.apply(), site.backend.lock()
    old.force_delete()
    new = Pod(namespace, site)
    assert new.plan().wait() == 1

    def listed():
        status = new.tfinit("status", "--json")
        assert status.wait() == 0
        return json.loads(status.output())["runs"][0]

    until(lambda: listed()["status"] == "unsure", timeout=90)
    assert "its pod is deleted" in listed()["why"]
    assert (new.plan().wait(), new.tfinit("recover", "--accept=all").wait()) == (1, 1)
    assert (site.backend.lock(), len(namespace.leases())) == (lock, 1)
    running.signal().wait()
    assert (site.backend.lock(), site.saved()) == (None, {"time_static"})
    assert running.output().count("refuses this pod's token") == 1


def test_a_pod_with_another_login_is_not_fenced_by_its_deletion(make_site, namespace):
    old = killed(Pod(namespace, make_site(backend="kubernetes").init()))
    old.force_delete()
    running = Pod(namespace, old.site).plan()
    assert (running.wait(), "token" in running.output()) == (1, False)


@pytest.mark.promise(5)
@pytest.mark.each_kernel
def test_a_restarted_container_releases_its_lock_at_once(site, namespace):
    pod = killed(Pod(namespace, site))
    assert (pod.plan().wait(), recovered(site)["lock"], namespace.leases()) == (0, "released", [])


@pytest.mark.parametrize("records", ["kubernetes", "directory"])
def test_the_right_to_read_pods_adds_proof(site, make_namespace, records):
    namespace = make_namespace(WITH_PROOF)
    old, new = Pod(namespace, site, "one"), Pod(namespace, site, "two")
    how, option = {"records": records}, f"--state-dir={site.state_dir}"
    kill_container(old.apply(option, **how))
    for path in site.state_dir.glob("runs/*.alive"):  # as in a copy, or on another node
        path.unlink()
    old.show_terminated("2020-01-01T00:00:00Z", "2020-01-01T00:01:00Z")  # an earlier container
    assert new.plan(option, **how).wait() == 1
    old.show_terminated()
    assert (new.plan(option, **how).wait(), recovered(site)["lock"]) == (0, "released")


def test_without_the_shield_a_lock_is_settled_beside_the_first_engine_on_it(make_site, namespace):
    """Not on S3, where an engine gives up if a lock goes before it has asked whose that is."""
    pod = killed(Pod(namespace, make_site(backend="http-strict").init()))
    assert pod.tfinit("sh", "-c", "$ENGINE plan -lock-timeout=60s; exit $?").wait() == 0


def test_safe_keeps_the_lock_until_it_is_accepted_from_any_directory(site, namespace):
    pod = killed(Pod(namespace, site), "--unlock=safe")
    running = pod.plan()
    assert running.wait() == 1
    run = recovered(site)["id"]
    assert f"tfinit recover --records kubernetes --accept {run}" in running.output()
    assert pod.tfinit("recover", "--accept", run, cwd=site.root).wait() == 1
    assert (pod.plan().wait(), namespace.leases(), namespace.leases("warning")) == (0, [], [])


def test_the_tfinit_above_goes_on_with_the_lease_of_a_killed_keeper(site, namespace):
    running = Pod(namespace, site).apply("--shield")
    engine, keeper = running.engine, running.engine.parent()
    freeze(keeper), engine.kill(), keeper.kill()
    running.wait()
    assert (site.backend.lock(), namespace.leases()) == (None, [])


def test_of_several_recoveries_one_releases(site, make_namespace):
    namespace = make_namespace(WITH_PROOF)
    killed(Pod(namespace, site)).show_terminated()
    rivals = [Pod(namespace, site, f"r{n}").tfinit("recover") for n in range(3)]
    assert [one.wait() for one in rivals] == [0, 0, 0]
    assert sum("lock released" in one.output() for one in rivals) == 1


@pytest.mark.parametrize("forged", ["program", "endpoint", "directory", "children"])
def test_a_forged_lease_chooses_no_program_address_or_victim(site, namespace, minio, forged):
    pod = killed(Pod(namespace, site))
    (program := site.root / "terraform").write_text(f"#!/bin/sh\ntouch {site.root}/ran")
    program.chmod(0o755)
    with standins.Proxy(minio.url) as trap:
        asked = []
        trap.fault = asked.append

        def forge(record):
            run = record["run"]
            if forged == "endpoint":
                settings = run["backend"]["settings"]
                settings |= {"endpoints": {"s3": trap.url}, "AWS_ENDPOINT_URL": trap.url}
            run["executable"] = str(program) if forged == "program" else run["executable"]
            run["directory"] = "/forged" if forged == "directory" else run["directory"]
            record["members"] += [[pid, 0] for pid in range(1, 50)] * (forged == "children")

        namespace.edit_record(forge)
        running = pod.plan("--unlock=never")
        running.wait()
        assert pod.tfinit("recover", cwd=site.root).wait() == 1
        assert pod.tfinit("recover").wait() == 0
    assert (asked, (site.root / "ran").exists(), site.backend.lock()) == ([], False, None)
    assert not any(word in running.output() for word in (trap.url, str(program), "/forged"))


def test_a_record_with_other_settings_is_never_called_free(site, namespace):
    pod = killed(Pod(namespace, site))
    site.run("force-unlock", "-force", site.backend.lock())
    namespace.edit_record(lambda record: record["run"]["backend"]["settings"].update(region="x"))
    assert (pod.plan().wait(), recovered(site)["lock"]) == (0, "unknown")


@pytest.mark.only_from("pairs")
def test_a_thousand_other_workspaces_cost_a_start_one_request(make_site, namespace):
    def add(number):
        labels = {"tfinit/state": f"{number:032x}", "tfinit/kind": "run"}
        namespace.call(
            "POST", cluster.LEASES, "leases", metadata={"name": f"l{number}", "labels": labels}
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(1000)))
    pod = Pod(namespace, make_site(seconds=3).init())
    assert (pod.tfinit("true").wait(), namespace.requests()) == (0, [])
    running = pod.apply("--shield")
    assert SECRET not in json.dumps(namespace.leases()[-1])
    assert (running.wait(), len(namespace.leases())) == (0, 1000)
    verbs = until(lambda: "delete" in namespace.requests() and namespace.requests())
    assert sorted(verb for verb in verbs if verb != "patch") == ["create", "delete", "list"]


@pytest.mark.parametrize("fault", ["no right", "down", "hangs", "no pod"])
def test_a_failing_api_is_one_warning_and_stops_no_run(make_site, make_namespace, fault):
    pod = Pod(
        make_namespace([] if fault == "no right" else WITH_PROOF), make_site(seconds=1).init()
    )
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        pod.port = {"down": servers.free_ports(1)[0], "hangs": deaf.getsockname()[1]}.get(
            fault, pod.port
        )
        env = {"KUBERNETES_SERVICE_HOST": None} if fault == "no pod" else {}
        script = f"terraform plan && terraform {' '.join(APPLY)}"
        running = pod.tfinit("-q", "--shield", "sh", "-c", script, env=env)
        assert running.wait() == 0
        assert "tfinit:" not in running.output()
        running = pod.tfinit("--shield", "sh", "-c", script, env=env)
        assert running.wait() == 0
        (line,) = [
            one for one in running.output().splitlines() if "warning" in one or "error" in one
        ]
        assert line.startswith("tfinit: warning: --records kubernetes: ")
        assert [pod.tfinit(word, env=env).wait() for word in ("recover", "status")] == [1, 125]


ONE_SECOND = 429, {"Retry-After": "1"}


@pytest.mark.parametrize(
    "refusals",
    [
        [(503, {}), ONE_SECOND],
        pytest.param(
            [ONE_SECOND] * 5,
            marks=pytest.mark.only_from("all"),
        ),
    ],
    ids=["briefly", "for 5 s"],
)
def test_a_start_recovers_in_spite_of_a_busy_api(site, namespace, refusals):
    pod = killed(Pod(namespace, site))
    with cluster.Throttle(pod, refusals) as throttle:
        assert (pod.plan().wait(), site.backend.lock(), throttle.refusals) == (0, None, [])


def test_an_api_that_asks_for_a_long_pause_is_left_alone(make_site, namespace):
    pod = Pod(namespace, make_site().init())
    with cluster.Throttle(pod, [(429, {"Retry-After": "600"})] * 9) as throttle:
        running = pod.plan()
        assert (running.wait(), len(throttle.requests)) == (0, 1)
    assert running.output().count("answered with status 429") == 1


def test_a_crash_is_still_released_while_the_api_hangs(site, namespace):
    pod = Pod(namespace, site)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        pod.port = deaf.getsockname()[1]
        running = pod.apply()
        running.engine.send_signal(signal.SIGKILL)
        assert (running.wait(), site.backend.lock()) == (137, None)


def test_the_shield_by_its_variable_waits_for_the_release_too(site, namespace):
    """With no flag at all, as a pod has it."""
    pod = killed(Pod(namespace, site))
    env = {"TFINIT_RECORDS": "kubernetes", "TFINIT_SHIELD": "true"}
    running = pod.start(TFINIT, "-v", "sh", "-c", "terraform plan -no-color; exit $?", env=env)
    assert running.wait() == 0
    assert running.output().index("lock released") < running.output().index("found an engine")


def test_an_accepted_lease_is_released_however_often_it_was_refused(site, namespace):
    pod = killed(Pod(namespace, site), "--unlock=safe")
    assert [pod.plan().wait(), pod.plan().wait()] == [1, 1]
    assert pod.tfinit("recover", "--accept=all", cwd=site.root).wait() == 1
    assert (pod.plan().wait(), site.backend.lock()) == (0, None)


def test_a_kept_lock_is_news_once_under_a_server(site, namespace):
    wait = "until [ -e ../news ]; do sleep 0.05; done"
    script = f"terraform {' '.join(APPLY)}; {wait}; terraform plan -lock-timeout=8s; true"
    news = f"--on-run=echo $TFINIT_LOCK >> {site.root}/news"
    running = Pod(namespace, site).tfinit("--unlock=safe", news, "sh", "-c", script)
    running.identified().engine.kill()
    running.wait()
    ids = [run["id"] for run in site.report()["runs"]]
    assert ((site.root / "news").read_text(), len(ids)) == ("kept\n", len(set(ids)))


def test_a_lease_cannot_keep_the_hook_from_running(site, namespace):
    pod = killed(Pod(namespace, site))
    site.run("force-unlock", "-force", site.backend.lock())
    namespace.edit_record(lambda record: record["run"]["backend"]["settings"].update(key="a\0b"))
    running = pod.plan(f"--hook=touch {site.root}/hooked", "--on-run=true")
    assert (running.wait(), (site.root / "hooked").exists()) == (0, True)


@pytest.mark.only_from("pairs")
def test_one_lost_request_leaves_no_lease_and_no_false_alarm(make_site, namespace):
    site = make_site(seconds=20).init()
    pod = Pod(namespace, site)
    hiccup, running = cluster.Hiccup(pod), pod.apply()
    namespace.on_record("lock_id")
    hiccup.once()
    assert running.wait() == 0
    left = len(namespace.leases())
    later = Pod(namespace, site, "next")
    until(lambda: (one := later.tfinit("status")).wait() == 0 and "live" not in one.output())
    plan = later.plan("--on-run=echo ALARM $TFINIT_STATE")
    assert (plan.wait(), left, "ALARM" in plan.output()) == (0, 0, False)


def test_one_lost_request_does_not_make_a_live_run_look_dead(site, namespace):
    pod = Pod(namespace, site)
    hiccup, _ = cluster.Hiccup(pod), pod.apply()
    lock = namespace.on_record("lock_id")
    hiccup.once()
    Pod(namespace, site, "next").tfinit("recover", "--assume-dead-after=30s").wait()
    assert site.backend.lock() == lock


def test_a_live_run_whose_lease_is_removed_makes_another_in_silence(site, namespace):
    running = Pod(namespace, site).apply()
    namespace.on_record("lock_id")
    name = namespace.leases()[0]["metadata"]["name"]
    namespace.call("DELETE", cluster.LEASES, f"leases/{name}")
    until(lambda: namespace.leases() or "tfinit: error" in running.output())
    assert "tfinit: error" not in running.output()


def test_recover_says_which_state_it_looked_at(site, make_site, namespace):
    pod, other = killed(Pod(namespace, site)), make_site().init()
    running = pod.tfinit("recover", cwd=other.folder)
    assert (running.wait(), len(namespace.leases())) == (0, 1)
    assert f"nothing to recover for s3://state/{other.config['key']}" in running.output()


def test_the_settlers_own_failed_upload_is_not_a_dead_runs(site, namespace):
    pod = killed(Pod(namespace, site))
    (other := site.root / "other").mkdir()
    (other / "main.tf.json").write_text((site.folder / "main.tf.json").read_text())
    assert pod.start(site.engine, "init", cwd=other).wait() == 0
    (other / "errored.tfstate").write_text('{"version": 4}')
    pod.plan(cwd=other).wait()
    assert site.report()["runs"][0]["state"] == "unknown"


def test_a_dry_run_on_a_lease_promises_only_what_recover_does(site, namespace):
    """A provider has outlived its engine, and no process is killed on a Lease's word."""
    script = f"tfinit -v terraform {' '.join(APPLY)}; until [ -e go ]; do sleep 0.05; done"
    script += "; tfinit status; tfinit recover --dry-run; tfinit recover"
    pod = Pod(namespace, site)
    running = pod.start("sh", "-c", script, env={"TFINIT_RECORDS": "kubernetes"}).identified()
    until(lambda: json.loads(namespace.note("tfinit/record"))["members"])
    engine = running.engine
    freeze(tfinit := engine.parent())
    running.freeze_providers()
    for process in (*running.canaries(), engine, tfinit):
        process.kill()
    (site.folder / "go").touch()
    running.wait()
    promised = "release its lock" in running.output(), "would be released" in running.output()
    assert promised == (site.backend.lock() is None,) * 2


@pytest.mark.parametrize("backend", ["azurerm", "remote"])
def test_a_recovery_beside_an_engine_does_not_take_its_lock(make_site, namespace, backend):
    site = make_site(backend=backend).init()
    pod = Pod(namespace, site)
    running = pod.tfinit("--", site.engine, *APPLY).holding()
    namespace.on_record("seen_holding")
    kill_container(running)
    site.run("force-unlock", "-force", site.backend.lock())
    (lease,) = namespace.leases()
    metadata = {key: lease["metadata"][key] for key in ("name", "labels", "annotations")}
    for _ in range(3):  # it is a race
        assert pod.tfinit("sh", "-c", "$ENGINE plan -no-color; exit $?").wait() == 0
        for left in namespace.leases() + namespace.leases("warning"):
            namespace.call("DELETE", cluster.LEASES, f"leases/{left['metadata']['name']}")
        namespace.call("POST", cluster.LEASES, "leases", metadata=metadata)


def test_a_lease_cannot_have_a_lock_released_under_unlock_never(make_site, namespace):
    site = make_site(backend="http-strict").init()
    pod = killed(Pod(namespace, site))
    lock = site.backend.lock()
    namespace.edit_record(lambda record: record["run"].update(probe_id=lock))
    pod.plan("--unlock=never").wait()
    assert site.backend.lock() == lock


def test_a_settler_with_locking_switched_off_does_not_call_a_held_lock_free(site, namespace):
    pod = killed(Pod(namespace, site))
    site.config["use_lockfile"] = False
    site.init("-reconfigure")
    assert pod.plan().wait() == 0
    run = site.report()["runs"][0]
    assert (run["lock"], len(namespace.leases())) == ("unknown", 1)


LOSE_THE_DELETE = """
from tfinit.records import cluster
real, lost = cluster.Api.request, []
def request(self, method, *rest):
    if method == "DELETE" and not lost:
        lost.append(method)
        raise TimeoutError("the API server did not answer in 2s")
    return real(self, method, *rest)
cluster.Api.request = request
"""


def test_a_lost_delete_leaves_no_false_alarm(make_site, namespace):
    site = make_site(seconds=1).init()
    pod = Pod(namespace, site)
    argv = *patched(LOSE_THE_DELETE), "--records=kubernetes", site.engine, *APPLY
    assert pod.start(*argv).wait() == 0
    plan = pod.plan("--on-run=echo ALARM $TFINIT_STATE")
    assert (plan.wait(), "ALARM" in plan.output()) == (0, False), plan.output()


def test_a_removed_lease_of_an_apply_that_makes_progress_is_made_again(make_site, namespace):
    site = make_site()
    for number in range(45):
        after = [f"time_sleep.s{number - 1}"] if number else []
        site.resources["time_sleep"][f"s{number}"] = {"create_duration": "1s", "depends_on": after}
    running = Pod(namespace, site.init()).apply("--shield")
    namespace.on_record("lock_id")
    until(lambda: namespace.on_record("id_proof") == "firm")  # the record's last change
    name = namespace.leases()[0]["metadata"]["name"]
    namespace.call("DELETE", cluster.LEASES, f"leases/{name}")
    until(lambda: namespace.leases() or "time_sleep.s44: Creating" in running.output(), timeout=90)
    errors = [line for line in running.output().splitlines() if "tfinit: error" in line]
    assert (len(namespace.leases()), errors) == (1, [])


def killed_on_azure(make_site, namespace):
    pod = Pod(namespace, make_site(backend="azurerm").init())
    running = pod.tfinit("--", pod.site.engine, *APPLY).holding()
    namespace.on_record("seen_holding")
    kill_container(running)
    return pod


def test_a_guessed_backend_is_not_called_free_beside_an_engine(make_site, namespace):
    pod = killed_on_azure(make_site, namespace)
    pod.site.run("force-unlock", "-force", pod.site.backend.lock())
    namespace.edit_record(lambda record: record["run"].update(backend_guessed=True))
    assert pod.tfinit("sh", "-c", "$ENGINE plan -no-color; exit $?").wait() == 0
    (run,) = [run for run in pod.site.report()["runs"] if run["operation"] == "apply"]
    assert run["lock"] == "unknown", run["why"]


def test_a_success_on_a_local_file_does_not_show_the_backends_lock_free(make_site, namespace):
    pod = killed_on_azure(make_site, namespace)
    site = pod.site
    instances = [{"schema_version": 0, "attributes": {"id": "x"}}]
    provider = 'provider["registry.terraform.io/hashicorp/time"]'
    common = {"mode": "managed", "type": "time_static", "provider": provider}
    resources = [common | {"name": f"r{n}", "instances": instances} for n in range(3000)]
    state = {"version": 4, "serial": 1, "lineage": "x", "resources": resources}
    (site.folder / "copy.tfstate").write_text(json.dumps(state))
    running = pod.tfinit("sh", "-c", "$ENGINE state rm -state=copy.tfstate time_static.r0; exit $?")
    assert running.wait() == 0, running.output()
    (run,) = [run for run in site.report()["runs"] if run["operation"] == "apply"]
    assert run["lock"] == ("unknown" if site.backend.lock() else "released")


def test_a_settler_with_one_of_two_locks_does_not_call_both_released(make_site, namespace):
    site = make_site(backend="s3+dynamodb").init()
    pod, both = killed(Pod(namespace, site)), dict(site.config)
    del site.config["dynamodb_table"]
    site.init("-reconfigure")
    pod.plan().wait()
    word, left = site.report()["runs"][0]["lock"], len(namespace.leases())
    site.config = both
    site.init("-reconfigure")
    after = pod.plan()
    assert (word, left, after.wait()) == ("unknown", 1, 0)

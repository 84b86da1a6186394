"""Never a stranger's lock, even one with the same user and host name.

Each twin here would lose its lock under the rule "same Who, created during the run", except the
one that held it first. `assert_spared` checks that too: these tests tell the two rules apart.
"""

import os
import shutil
import signal
import subprocess
from datetime import datetime

import pytest

from lab import wrappers
from lab.pod import exec_in
from lab.recovering import in_new_container, record_of, recover
from lab.running import AS_ROOT, attempt, freeze, is_probe
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.waiting import until

pytestmark = pytest.mark.promise(1)

QUEUE = "-lock-timeout=10m"


@pytest.fixture(params=["shield", "no shield"])
def make_site(make_site, request):
    def make(*arguments, **how):
        site = make_site(*arguments, **how)
        site.env |= {"TFINIT_SHIELD": "false"} if request.param == "no shield" else {}
        return site

    return make


def simple_rule_releases(holder, times):
    started, ended = (datetime.fromisoformat(times[name]) for name in ("started", "ended"))
    same_who = holder["Who"] == f"root@{os.uname().nodename}"  # in a namespace, anybody is
    return same_who and started <= datetime.fromisoformat(holder["Created"]) <= ended


def assert_spared(site, holder, verdict, fools_the_simple_rule=True):
    assert site.backend.lock() == holder["ID"]
    assert (site.verdict()["lock"], site.verdict()["lock_id"]) == (verdict, None)
    assert simple_rule_releases(holder, site.verdict()["times"]) == fools_the_simple_rule


def twin_takes_lock(site):
    site.twin().wait_for(MID_APPLY)
    return site.backend.holder()


def kill_engine(running):
    running.wait_for("found an engine").engine.kill()
    running.wait()


def test_a_twin_that_held_the_lock_first(each_site):
    holder = twin_takes_lock(each_site)
    running = each_site.supervise(each_site.engine, *APPLY, QUEUE).wait_for("Acquiring state lock")
    kill_engine(running)
    assert_spared(each_site, holder, "foreign", fools_the_simple_rule=False)
    assert each_site.verdict()["manual_command"] is None


def test_a_run_that_is_refused_the_lock_adds_one_line_to_its_own_error(site):
    holder = twin_takes_lock(site)
    running = site.start(TFINIT, "--report", site.report_file, site.engine, *APPLY, namespace=True)
    assert running.wait() == 1
    (line,) = [line for line in running.output().splitlines() if "tfinit:" in line]
    assert line.startswith(f"tfinit: the lock is held by {holder['Who']} for apply")
    assert_spared(site, holder, "foreign", fools_the_simple_rule=False)


def test_a_twin_that_took_the_lock_while_our_engine_waited(each_site):
    first = each_site.twin().wait_for(MID_APPLY)
    running = each_site.supervise(each_site.engine, *APPLY, QUEUE).wait_for("Acquiring state lock")
    freeze(running.engine)
    first.signal(signal.SIGINT).wait()
    holder = twin_takes_lock(each_site)
    kill_engine(running)
    assert_spared(each_site, holder, "unknown")
    assert holder["ID"] in each_site.verdict()["manual_command"]


def takes_lock(request):
    return request.method == "PUT" and ".tflock" in request.target


@pytest.fixture
def queued(make_site, make_backend, proxy, engine):
    """Our run holds the lock, and a twin has been queueing since before its first provider."""
    site = make_site(engine, make_backend("s3", via=proxy.url)).init()

    def wait_in_line(request):
        # An engine gives up if the lock goes between its refused write and its read of the holder.
        if takes_lock(request):
            until(lambda: proxy.closing.is_set() or not site.backend.lock())

    def begin(*command, early=False, **how):
        twins = []

        def start_twin_once_we_hold_the_lock(request):
            if not twins and site.backend.lock():
                twins.append(None)
                twins[0] = site.twin(QUEUE).wait_for("Acquiring state lock")

        proxy.fault = start_twin_once_we_hold_the_lock
        env = {"TFINIT_NO_EARLY_PROBE": str(not early)}
        running = site.supervise(*command, env=env, **how).holding()
        proxy.fault = wait_in_line
        # From then on the twin's next attempt only waits for the lock to go.
        until(lambda: sum(map(takes_lock, proxy.requests)) > 2)
        if early:
            running.identified()
        return site, running, twins[0]

    return begin


def test_a_twin_that_had_been_queueing_and_took_over_when_our_engine_unlocked(queued):
    site, running, twin = queued()
    running.main.suspend()  # tfinit is slow to look
    running.engine.send_signal(signal.SIGINT)
    twin.wait_for(MID_APPLY)
    holder = site.backend.holder()
    running.main.resume()
    running.wait()
    assert_spared(site, holder, "unknown")


def test_a_queueing_twin_when_our_engine_unlocked_but_had_to_be_killed(queued):
    site, running, twin = queued(options=["--grace=1h"], early=True)
    running.freeze_providers()
    engine = running.engine
    running.signal().wait_for("Interrupt received")
    running.main.suspend()
    engine.send_signal(signal.SIGINT)
    twin.wait_for(MID_APPLY)
    holder = site.backend.holder()
    attempt(engine.kill)
    running.main.resume()
    running.wait()
    assert_spared(site, holder, "foreign")


def test_a_queueing_twin_when_there_is_no_time_to_read_before_the_unlock(queued):
    site, running, twin = queued(options=["--grace=10s", "--reserve=9s"], early=True)
    freeze(running.engine)
    site.run("force-unlock", "-force", site.backend.lock())
    twin.wait_for(MID_APPLY)
    holder = site.backend.holder()
    assert running.signal().wait() == 137
    assert site.backend.holder() == holder and site.verdict()["lock"] in ("foreign", "unknown")


def test_a_queueing_twin_when_our_engine_outlived_its_tfinit(queued):
    same_user = ["unshare", *AS_ROOT]  # as the twin, in its namespace
    site, running, twin = queued(
        options=["--state-dir=../state"], before=same_user, namespace=False
    )
    running.signal(signal.SIGKILL)
    twin.wait_for(MID_APPLY)
    holder = site.backend.holder()
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    assert site.start(TFINIT, "recover", *options).wait() == 1
    assert_spared(site, holder, "unknown")


def test_a_queueing_twin_does_not_keep_our_killed_run_from_being_released(queued):
    site, running, twin = queued()
    ours = site.backend.lock()
    kill_engine(running)
    assert (site.verdict()["lock"], site.verdict()["lock_id"]) == ("released", ours)
    twin.wait_for("Creating...")


def test_a_queueing_twin_after_our_kept_lock_was_removed_by_hand(queued):
    site, running, twin = queued(options=["--unlock=never", "--state-dir=../state"])
    kill_engine(running)
    site.run("force-unlock", "-force", site.verdict()["lock_id"])
    twin.wait_for(MID_APPLY)
    holder = site.backend.holder()
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    assert site.start(TFINIT, "recover", *options).wait() == 0
    assert_spared(site, holder, "foreign")


EARLY_OR_NOT = pytest.mark.parametrize("early", [True, False], ids=["with its ID", "without"])


@EARLY_OR_NOT
def test_a_queueing_twin_while_our_engine_waits_for_the_reply_to_its_unlock(
    queued, proxy, minio, early
):
    site, running, _twin = queued(early=early)
    wait_in_line, holders = proxy.fault, []

    def unlock_and_answer_late(request):
        if request.method == "DELETE" and not holders:
            minio.s3.delete_object(Bucket="state", Key=site.backend.key + ".tflock")
            holders.append(until(site.backend.holder))
            running.wait_for("waiting for the engine")
            until(lambda: not any(map(is_probe, running.below(("terraform", "tofu")))))
            return 204
        return wait_in_line(request)

    proxy.fault = unlock_and_answer_late
    running.signal().wait()
    assert_spared(site, holders[0], "foreign" if early else "unknown")


@pytest.mark.only_from("pairs")
@EARLY_OR_NOT
def test_a_queueing_twin_after_a_signal_that_the_parent_doubled(queued, proxy, early):
    script = f"{wrappers.SCRIPT} & trap 'kill -INT $!' TERM; wait; wait"
    site, running, twin = queued(*wrappers.shell(script), early=early, options=["--grace=20"])
    running.freeze_providers()
    for process in running.main.children(recursive=True):  # its group
        process.terminate()
    twin.wait_for("Creating...")
    holder = site.backend.holder()
    running.wait()
    assert_spared(site, holder, "foreign" if early else "unknown")


@EARLY_OR_NOT
def test_a_queueing_twin_after_nested_tfinits_and_a_new_container(queued, proxy, early):
    options = ["--state-dir=../state"]
    command = TFINIT, "-v", *options, *wrappers.shell()
    site, running, twin = queued(*command, early=early, options=options)
    ours, wait_in_line = site.backend.lock(), proxy.fault

    def let_the_twin_in_after_the_release(request):
        wait_in_line(request)
        if request.method == "GET" and ".tflock" in request.target and not site.backend.lock():
            twin.wait_for(MID_APPLY)

    proxy.fault = let_the_twin_in_after_the_release
    kill_engine(running)
    theirs, proxy.fault = site.backend.lock(), wait_in_line
    assert (theirs in (None, ours), running.output().count("lock released")) == (False, 1)
    assert (in_new_container(site, "true").wait(), site.backend.lock()) == (0, theirs)


@EARLY_OR_NOT
def test_a_queueing_twin_and_a_record_whose_last_update_failed(queued, proxy, early):
    site, running, twin = queued(early=early, options=["--state-dir=../state"])
    until(lambda: record_of(site)["run"]["version"])
    read_only = ["mount", "--bind", "-o", "ro", site.state_dir, site.state_dir]
    assert exec_in(site, running, *read_only).wait() == 0
    running.signal().wait()
    twin.wait_for(MID_APPLY)
    theirs = site.backend.lock()
    assert (recover(site)[0], site.backend.lock()) == (0 if early else 1, theirs)


@pytest.mark.parametrize("cause", ["a precondition", "an unseen interrupt at a prompt"])
def test_a_queueing_twin_when_our_run_failed_at_once_and_lingers(proxied, proxy, minio, cause):
    site, twins, holders = proxied, [], []
    (site.folder / "variables.tf").write_text('variable "ok" {}')
    check = {"condition": "${var.ok}", "error_message": "no"}
    site.resources["time_static"]["done"]["lifecycle"] = {"precondition": [check]}
    site.write()

    def unlock_and_answer_late(request):
        if takes_lock(request) and sum(map(takes_lock, proxy.requests)) > 2:
            until(lambda: proxy.closing.is_set() or not site.backend.lock())
        elif not twins and site.backend.lock():
            twins.append(site.twin(QUEUE, "-var=ok=true"))
            until(lambda: sum(map(takes_lock, proxy.requests)) > 2)
        elif request.method == "DELETE" and not holders:
            minio.s3.delete_object(Bucket="state", Key=site.backend.key + ".tflock")
            holders.append(until(site.backend.holder))
            site.started[0].wait_for("probed the lock early")
            return 204

    proxy.fault = unlock_and_answer_late
    if cause == "a precondition":
        running = site.supervise(site.engine, *APPLY, "-var=ok=false")
    else:
        # With the shield's copy of the output, tfinit would see that interrupt.
        options = ["--grace=10s", "--no-shield"]
        running = site.supervise(site.engine, "apply", options=options, stdin=subprocess.PIPE)
        running.wait_for("holding its lock").engine.send_signal(signal.SIGINT)
    running.wait()
    assert (site.backend.lock(), site.verdict()["lock"] == "released") == (holders[0]["ID"], False)


def test_a_queueing_twin_and_a_copy_of_a_record_that_was_settled_since(queued, proxy):
    site, running, twin = queued(options=["--state-dir=../state"])
    wait_in_line, copy = proxy.fault, site.root / "copy"

    def copy_before_the_first_probe(request):
        if not copy.exists() and record_of(site)["run"]["ended"]:
            shutil.copytree(site.state_dir, copy)
        wait_in_line(request)

    proxy.fault = copy_before_the_first_probe
    kill_engine(running)
    twin.wait_for(MID_APPLY)
    theirs, site.state_dir = site.backend.lock(), copy
    assert (recover(site)[0], site.backend.lock()) == (1, theirs)


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["-lock=false"], {}),
        ([], {"TF_CLI_ARGS": "-lock=false"}),
        ([], {"TF_CLI_ARGS_apply": "-var-file /dev/null --lock=0"}),
    ],
)
def test_a_twin_while_our_engine_ran_without_locking(each_site, arguments, env):
    running = each_site.supervise(each_site.engine, *APPLY, *arguments, env=env).wait_for(MID_APPLY)
    holder = twin_takes_lock(each_site)
    kill_engine(running)
    (run,) = each_site.report()["runs"]
    assert (run["lock"], each_site.backend.lock()) == ("unchecked", holder["ID"])
    assert simple_rule_releases(holder, run["times"])


@pytest.mark.parametrize("redirect", ["", "2>&1"])
def test_a_twin_while_our_engine_only_ran_a_credential_helper(each_site, redirect):
    site = each_site
    helper = site.root / "helper"
    helper.write_text(
        f"#!/bin/sh\nif mkdir {site.root}/asked 2>/dev/null; then exec sleep 600 {redirect}; fi\n"
        f"""echo '{{"Version": 1, "AccessKeyId": "{site.env["AWS_ACCESS_KEY_ID"]}", """
        f""""SecretAccessKey": "{site.env["AWS_SECRET_ACCESS_KEY"]}"}}'"""
    )
    helper.chmod(0o755)
    (site.root / "aws").write_text(f"[default]\ncredential_process = exec {helper}\n")
    env = {"AWS_CONFIG_FILE": str(site.root / "aws")}
    running = site.supervise(env=env | dict.fromkeys(site.backend.env()))
    until(lambda: running.below("sleep"), running.output)
    holder = twin_takes_lock(site)
    kill_engine(running)
    assert "holding its lock" not in running.output()
    assert_spared(site, holder, "unknown")


def test_a_twin_while_opentofu_asked_for_a_variable_before_locking(make_site):
    site = make_site("tofu")
    (site.folder / "variables.tf").write_text('variable "key" {}')
    site.config["key"] = "${var.key}"
    site.init(f"-var=key={site.backend.name}")
    running = site.supervise(stdin=subprocess.PIPE).wait_for("Enter a value")
    assert site.backend.lock() is None
    site.twin(f"-var=key={site.backend.name}").wait_for(MID_APPLY)
    holder = site.backend.holder()
    kill_engine(running)
    assert_spared(site, holder, "unknown")


def test_a_twin_that_took_over_after_a_manual_unlock(site):
    running = site.supervise().holding()
    site.run("force-unlock", "-force", site.backend.lock())
    holder = twin_takes_lock(site)
    kill_engine(running)
    assert_spared(site, holder, "foreign")


def test_a_sibling_that_holds_the_lock_keeps_it(site):
    script = f"{wrappers.SCRIPT} & read line; {wrappers.SCRIPT} {QUEUE}; echo second ended; wait"
    running = site.supervise(*wrappers.shell(script), stdin=subprocess.PIPE).holding()
    lock = site.backend.lock()
    running.popen.stdin.close()
    running.wait_for("Acquiring state lock").wait_for("found an engine", 2).engine.kill()
    running.wait_for("lock foreign")
    assert site.backend.lock() == lock

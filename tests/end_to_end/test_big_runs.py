"""Hundreds of resources at risk, a large or slow state, and a slow reader of the log."""

import json
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest

from lab import recovering
from lab.memory import Memory, peak_of
from lab.pod import with_termination_log
from lab.running import is_alive
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.waiting import until

MANY = 150


def with_many(site, count=MANY, size=2000):
    """Their plan is several times what a pipe holds."""
    site.resources["terraform_data"] = {"many": {"count": count, "input": "." * size}}
    site.resources["time_sleep"]["slow"]["depends_on"] += ["terraform_data.many"]
    site.env["TF_STATE_PERSIST_INTERVAL"] = "3600"
    site.write()
    return site


def journal_of(site):
    return "".join(path.read_text() for path in site.state_dir.glob("*/*.journal"))


def killed_with_its_container(site):
    running = recovering.recorded(site)
    until(lambda: "time_sleep.slow" in journal_of(site))
    recovering.kill_container(running)


def fill_state(site, megabytes):
    """With objects that the configuration does not have, and that no test plans."""
    value = {"value": {f"key{n}": "." * 68 for n in range(100)}, "type": ["map", "string"]}
    objects = [
        {"index_key": n, "schema_version": 0, "attributes": {"id": str(n), "input": value}}
        for n in range(megabytes * 100)
    ]
    resource = {"mode": "managed", "type": "terraform_data", "name": "old", "instances": objects}
    resource["provider"] = 'provider["terraform.io/builtin/terraform"]'
    state = {"version": 4, "serial": 1, "lineage": "a", "outputs": {}, "resources": [resource]}
    (path := site.root / "filled.tfstate").write_text(json.dumps(state, indent=2))
    site.run("state", "push", "-lock=false", "-force", path)


def ends_with_the_verdict(text, total, lock, state):
    more, *last = [line for line in text.splitlines() if line][-4:]
    assert lock in last[0] and state in last[1] and "a retry is not safe" in last[2], last
    path = re.search(rf"and {total - 10} more; the whole list is in (\S+)", more)[1]
    assert len(re.findall(r"(?m)^# (created|in flight)", Path(path).read_text())) == total
    return len(re.findall(r"created but not|in flight:", text)) == 10


@pytest.mark.promise(4)
@pytest.mark.parametrize("how", ["command", "shielded", "nested"])
def test_the_verdict_is_last_for_a_reader_that_has_fallen_behind(site, how):
    with_many(site).with_defaults()
    inner = {"command": [], "shielded": ["sh", "-c", '"$@"; exit', "-"], "nested": [TFINIT, "--"]}
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    site.env["TFINIT_STATE_DIR"] = str(site.state_dir)
    argv = [TFINIT, *options, "--", *inner[how], site.name, *APPLY]
    running = site.start(*argv, namespace=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until(lambda: "time_sleep.slow" in journal_of(site))
    until(lambda: recovering.record_of(site)["run"]["lock_id"])
    running.engine.kill()
    until(lambda: recovering.record_of(site)["given_up"])
    text = running.popen.stdout.read().decode().removesuffix("Killed\n")
    assert MID_APPLY in text and ends_with_the_verdict(text, MANY + 2, "lock kept", "state uncert")
    assert running.wait() == 137
    assert len(site.verdict()["untracked"]["created"]) == MANY + 1

    status = recovering.in_new_container(site, "status")
    assert (status.wait(), len(status.output().splitlines()) < 20) == (0, True)
    retry = site.start(*argv, namespace=True)
    assert (retry.wait(), len(retry.output().splitlines()) < 40) == (125, True)
    assert "apply refused" in retry.output().splitlines()[-1]


@pytest.mark.promise(6)
@pytest.mark.parametrize("inner", [[], ["sh", "-c", '"$@"; exit', "-"], [TFINIT]], ids=len)
def test_a_reader_that_is_stuck_until_after_the_exit_still_gets_the_verdict(site, inner):
    with_many(site).with_defaults()
    argv = [TFINIT, "--state-dir", site.state_dir, "--grace=8s", "--", *inner, site.name, *APPLY]
    running = site.start(*argv, namespace=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until(lambda: "time_sleep.slow" in journal_of(site))
    running.signal().wait()
    lines = running.popen.stdout.read().decode().splitlines()
    assert running.took < 8
    assert [line.split(":")[1 + ("error" in line)].strip() for line in lines[-3:-1]] == [
        "lock free (run=apply, state_address=s3",
        "state uncertain",
    ]
    assert "a retry is not safe" in lines[-1]


def on_state(site, proxy, answer):
    """The lock can still be read and released."""
    proxy.fault = lambda request: request.path.endswith(site.backend.name) and answer()


@pytest.mark.only_from("pairs")
def test_a_slow_state_is_waited_for(proxied, proxy):
    running = recovering.recorded(proxied, options=["--unlock=safe"])
    delays = iter([10])
    on_state(proxied, proxy, lambda: proxy.closing.wait(next(delays, 0)))
    running.engine.kill()
    running.wait()
    assert proxied.verdict()["untracked"]["compared"]
    assert "still reading the state" in running.output()


def test_a_stop_ends_the_reading_in_time_for_the_lock(proxied, proxy):
    running = recovering.recorded(proxied, options=["--grace=6s"])
    asked = threading.Event()
    on_state(proxied, proxy, lambda: asked.set() or proxy.hang())
    running.engine.kill()
    until(asked.is_set)
    running.signal().wait()
    assert (proxied.verdict()["lock"], running.took < 6) == ("released", True)
    assert "The state was not read for lack of time" in running.output()


@pytest.mark.parametrize("removed_by", ["tfinit", "hand"])
def test_the_journal_stays_until_the_state_has_been_compared(proxied, proxy, removed_by):
    site = with_many(proxied, 12)
    killed_with_its_container(site)
    if removed_by == "hand":
        site.run("force-unlock", "-force", site.backend.lock())
    on_state(site, proxy, lambda: 403)
    for _ in range(2):
        output = recovering.recover(site)[1]
        assert ("was not read" in output, "import blocks" in output) == (True, False)
    listing = Path(site.verdict()["untracked"]["imports"])
    assert "was not read" in listing.read_text() and "not in the state" not in listing.read_text()
    proxy.fault = lambda request: None
    assert "with 14 resources at risk" in recovering.recover(site)[1]
    assert listing.read_text().count("created but not in the state") == 13


@pytest.mark.promise(8)
def test_a_state_that_does_not_fit_into_the_memory_is_left_for_a_larger_container(each_site):
    site = each_site
    killed_with_its_container(site)
    fill_state(site, 20)
    memory = Memory(site).set(limit=128, used=30)
    running = recovering.in_new_container(site, "recover", before=memory.prefix)
    assert peak_of(running) < 128
    assert "The state was not read for lack of memory" in running.output()
    memory.set(limit=512, used=30)
    running = recovering.in_new_container(site, "recover", before=memory.prefix)
    assert (peak_of(running) < 512, site.verdict()["untracked"]["compared"]) == (True, True)


def test_a_small_state_is_read_in_a_small_container(site):
    killed_with_its_container(site)
    recovering.recover(site, before=Memory(site).set(limit=128, used=30).prefix)
    assert site.verdict()["untracked"]["compared"]


@pytest.mark.only_from("all")
def test_five_thousand_at_risk_and_a_state_of_fifty_megabytes(site, tmp_path):
    with_many(site, 5000, size=0).with_defaults()
    memory, message = Memory(site).set(limit=512, used=40), tmp_path / "termination-log"
    before, options = memory.prefix + with_termination_log(message), ["--state-dir", site.state_dir]
    running = site.supervise(
        "sh", "-c", 'exec "$@"', "-", site.name, *APPLY, options=options, before=before
    )
    running.wait_for(MID_APPLY, timeout=1500).wait_for("read the lock's ID")
    fill_state(site, 50)
    (engine := running.engine).kill()
    until(lambda: not is_alive(engine))
    began = time.monotonic()
    peak = peak_of(running)
    print(f"the verdict took {time.monotonic() - began:.1f} s, and {peak} MiB at most")
    assert (peak < 512, site.verdict()["untracked"]["compared"]) == (True, True)
    assert ends_with_the_verdict(running.output(), 5002, "lock kept", "with 5002 resources at risk")
    assert "lock kept" in message.read_text() and "the whole list is in" in message.read_text()

    began, again = (
        time.monotonic(),
        recovering.in_new_container(site, "recover", before=memory.prefix),
    )
    peak = peak_of(again)
    print(f"recover took {time.monotonic() - began:.1f} s, and {peak} MiB at most")
    assert peak < 512 and ends_with_the_verdict(again.output(), 5002, "lock kept", "5002 resources")

"""Records that cannot be settled cost a start little, and a stop nothing."""

import os
import time

from lab.recovering import evict, in_new_container, mark_as_refused, multiply, recover
from lab.waiting import until


def requests_of_a_start(site, proxy, answer):
    seen = []
    proxy.fault = lambda request: seen.append(request) or answer
    assert in_new_container(site, "true").wait() == 0
    return len(seen)


def test_a_record_that_keeps_being_refused_rests_and_is_still_named(proxied, proxy):
    evict(proxied)
    proxy.fault = lambda request: 403
    for _ in range(2):
        running = in_new_container(proxied, "sh", "-c", "read line", stdin=-1)
        running.wait_for("lock unknown").popen.stdin.close()
        running.wait()
    assert requests_of_a_start(proxied, proxy, 403) == 0
    assert "1 recorded run could not be settled" in proxied.report()["problems"][0]
    proxy.fault = lambda request: None
    assert (recover(proxied)[0], proxied.backend.lock()) == (0, None)
    assert list(proxied.state_dir.glob("runs/*")) == []


def test_of_many_that_have_rested_a_few_are_tried_beside_the_command(proxied, proxy):
    multiply(evict(proxied), 5)
    mark_as_refused(proxied, 3)
    for path in proxied.state_dir.glob("runs/*.[jr]*"):
        os.utime(path, (0, time.time() - 600 + (path.suffix == ".refused")))
    running = in_new_container(proxied, "sh", "-c", "echo started; read line", stdin=-1)
    proxy.fault = lambda request: not running.wait_for("started")
    running.wait_for("lock released")
    assert proxied.backend.lock() is None


def test_no_probe_takes_a_lock_beside_the_command(make_site):
    site = evict(make_site(backend="http-strict").init())
    multiply(site, 5)
    mark_as_refused(site, 1)
    site.backend.server.requests.clear()
    in_new_container(site, "sh", "-c", "read line", stdin=-1).wait_for("in the command's way", 4)
    assert not [one for one in site.backend.server.requests if site.backend.name in one.path]


def test_after_one_passing_fault_the_command_still_finds_the_lock_free(proxied, proxy):
    mark_as_refused(evict(proxied), 1)
    proxy.fault = lambda request: time.sleep(0.3)
    assert in_new_container(proxied, proxied.engine, "plan").wait() == 0


def test_two_thousand_refused_ones_hide_no_real_one(proxied, proxy, make_site):
    real = make_site().init()
    real.state_dir = proxied.state_dir
    multiply(evict(proxied), 2000)
    mark_as_refused(proxied, 9)
    evict(real)
    for mark in proxied.state_dir.glob("runs/*.refused"):
        mark.write_bytes(b".")  # due again
    seen = []
    proxy.fault = lambda request: seen.append(request) or proxy.hang()
    running = in_new_container(real, "true")
    assert (running.wait(), real.backend.lock()) == (0, None)
    assert "recorded runs could not be settled" in running.output()
    assert "no time to check 4 recorded runs" in real.report()["problems"][-1]
    assert len(seen) <= 4


def test_two_thousand_new_ones_do_not_delay_a_stop(proxied, proxy):
    multiply(evict(proxied), 2000)
    seen = []
    proxy.fault = lambda request: seen.append(request) or proxy.hang()
    running = in_new_container(proxied, "touch", "started")
    until(lambda: seen)
    assert running.signal().wait() == 143
    assert running.took < 5, "it would otherwise wait 10 s for the backend"
    assert not (proxied.folder / "started").exists()
    assert "no time to check 2000 recorded runs" in running.output()

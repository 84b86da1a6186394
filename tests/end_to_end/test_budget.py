"""The engine gets most of the budget, and probes all that is left of it."""

import time

import pytest

from lab.running import freeze
from lab.scripts import GATED
from lab.sites import FORCING
from lab.waiting import until


def wait_out(running, seconds):
    until(lambda: time.monotonic() > running.signalled_at + seconds)


@pytest.mark.promise(6)
def test_a_provider_that_takes_most_of_the_budget_is_left_alone(site):
    running = site.supervise().identified()
    providers = running.freeze_providers()
    wait_out(running.signal(), 7)
    for provider in providers:
        provider.resume()
    assert running.wait() == 1
    assert (site.report()["reason"], site.stopped_well()) == ("stopped", True)


@pytest.mark.promise(6)
def test_an_upload_that_takes_most_of_the_budget_is_left_alone(proxied, proxy):
    running = proxied.supervise().identified()
    proxy.fault = lambda request: request.method == "PUT" and wait_out(running, 7.2)
    assert running.signal().wait() == 1
    assert (proxied.backend.lock(), proxied.saved()) == (None, {"time_static"})
    assert (proxied.report()["reason"], running.interrupts()) == ("stopped", 1)


def test_an_engine_with_only_its_upload_left_gets_no_second_interrupt(proxied, proxy):
    proxied.resources = GATED
    running = proxied.init().supervise(options=["--grace=8s", "--reserve=6s"])
    running.wait_for("read the lock's ID")
    uploads = []  # the first is at the interrupt, and the second once the providers have gone
    proxy.fault = lambda request: (
        request.method == "PUT" and (uploads.append(request) or uploads[1:]) and proxy.hang()
    )
    assert running.signal().wait() == 137
    assert (running.interrupts(), proxied.verdict()["lock"]) == (1, "released")


def stop_a_stuck_engine_with_slow_probes(site, proxy):
    """The backend's delay stands in for a machine that has become busy."""
    running = site.supervise(options=FORCING).identified()
    freeze(running.engine)
    proxy.fault = lambda request: time.sleep(1.5)
    running.signal().wait()
    return running


def test_slow_probes_do_not_keep_us_past_a_short_grace_period(proxied, proxy):
    running = stop_a_stuck_engine_with_slow_probes(proxied, proxy)
    assert running.wait() == 137
    assert running.took < 10
    assert (proxied.report()["reason"], proxied.verdict()["state"]) == ("forced", "uncertain")


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="a stuck engine is waited for until slow probes no longer fit into the grace period",
)
def test_a_stuck_engines_lock_is_released_in_a_short_grace_period_by_slow_probes(proxied, proxy):
    stop_a_stuck_engine_with_slow_probes(proxied, proxy)
    assert proxied.verdict()["lock"] == "released"
    assert proxied.backend.lock() is None


def test_after_our_own_kill_the_first_call_to_the_backend_is_the_unlock(proxied, proxy):
    running = proxied.supervise(options=["--grace=10s", "--reserve=9s"]).identified()
    freeze(running.engine)
    calls = []
    proxy.fault = lambda call: calls.append(call.method) if ".tflock" in call.target else None
    assert running.signal().wait() == 137
    assert (calls[:2], proxied.backend.lock()) == (["GET", "DELETE"], None)


def test_a_reserve_moves_the_forcing(site):
    running = site.supervise(options=["--grace=1m", "--reserve=58s"]).identified()
    running.freeze_providers()
    running.signal().wait_for("killed the engine's providers").wait()
    assert 3 < running.took < 30


def test_probes_go_on_for_as_long_as_the_budget_allows(proxied, proxy):
    running = proxied.supervise(options=["--grace=1m"]).identified()

    def go_down_after_the_unlock(request):
        if request.method == "DELETE":
            proxy.fault = lambda request: time.monotonic() < running.signalled_at + 13 and 503

    proxy.fault = go_down_after_the_unlock
    assert running.signal().wait() == 1
    assert proxied.verdict()["lock"] == "free"

"""The promises about locks, in every order of events that a small world allows."""

from functools import cache

import pytest

from lab.world import (
    ALIVE,
    COMFORT,
    NOT_OURS,
    STALE,
    UNDECIDABLE,
    UNSAFE,
    Recovery,
    World,
    explore,
)
from tfinit.core import limits, liveness, ownership
from tfinit.core.run import Record

pytestmark = pytest.mark.xdist_group("simulation")  # the tests share their searches

ONE = (Recovery(),)
WORLDS = {
    "signals": World(ONE, signals=2, unseen_signals=True, slow=True, failed_unlocks=True),
    "failure": World(ONE, fails=True, signals=1, failed_unlocks=True),
    "old kernel": World(signals=2, unseen_signals=True, failed_unlocks=True, old_kernel=True),
    "sibling": World(signals=2, sibling=True, failed_unlocks=True),
    "unlocked by hand": World(ONE, by_hand=True, slow=True, signals=1),
    "failed writes": World(ONE, signals=2, failed_writes=True, failed_unlocks=True),
    "two recoveries": World(ONE * 2, failed_writes=True),
    "nested": World(ONE, nested=True, signals=1, failed_writes=True),
    "orphan": World((Recovery("beside"),), pid_1=False, failed_writes=True),
    "orphan out of sight": World(ONE, pid_1=False),
    "copy": World((Recovery(from_copy=True),)),
    "frozen node": World((Recovery("node"),), freezes=True),
    "assumed dead": World((Recovery("node", assume_dead_after=30),), freezes=True),
    "assumed dead, copy": World((Recovery(from_copy=True, assume_dead_after=30),)),
    "wrong state": World((Recovery(wrong_state=True),), signals=1),
    "safe": World(ONE, policy="safe", failed_unlocks=True, failed_writes=True),
}


@cache
def findings(name):
    return explore(WORLDS[name])


@pytest.mark.parametrize("name", WORLDS)
def test_the_promises_hold(name):
    found = findings(name)
    assert not found.breaches, "\n\n".join(found.breaches.values())
    assert found.releases, "a world in which nothing is released shows nothing"


@pytest.mark.parametrize("case", UNDECIDABLE)
def test_each_undecidable_case_happens_where_no_other_covers_it(case):
    assert any(case in findings(name).undecidable for name in WORLDS)


# The search can fail: with any one safeguard taken out, it finds the harm.


def breach(name, promise, **without):
    trace = explore(WORLDS[name]._replace(**without), until=promise).breaches.get(promise)
    assert trace, "the search found nothing"
    print(trace)  # for `pytest -rP`
    return trace


@pytest.fixture
def wrap(monkeypatch):
    """Replaces a rule with a function that is given the real one first."""

    def wrap(module, name, wrapper):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: wrapper(real, *given))

    return wrap


def test_an_id_that_is_read_after_an_interrupt_may_be_a_twins(wrap):
    wrap(ownership, "may_read_early", lambda real, run: real(run._replace(interrupts=0)))
    assert "trusts the ID of the twin" in breach("signals", NOT_OURS, unseen_signals=False)


def test_an_engine_that_lives_does_not_vouch_for_an_id():
    assert "trusts the ID of the twin" in breach("signals", NOT_OURS, needs_sighting=False)


def test_an_old_provider_does_not_vouch_for_a_late_read(monkeypatch):
    monkeypatch.setattr(limits, "FRESH_EVIDENCE", float("inf"))
    assert "time passes" in breach("signals", NOT_OURS)


def test_an_old_provider_taken_for_firm_proof_releases_a_twin_after_a_failure(wrap):
    wrap(ownership, "trusts", lambda real, *given: real(*given) and "firm")
    assert "the engine fails" in breach("failure", NOT_OURS)


def test_a_second_record_of_one_run_releases_a_twin():
    trace = breach("nested", NOT_OURS, one_owner=False, failed_writes=False)
    assert "recovery 1 pins the ID of the twin" in trace


def test_a_takeover_that_forgets_the_record_releases_a_twin():
    assert "knows of no kill on record" in breach("nested", NOT_OURS, heir_knows_record=False)


def test_a_copys_free_file_lock_taken_for_death_releases_a_live_run(wrap):
    def as_if_original(real, record, signs, *rest):
        return real(record._replace(life_file=signs.file.identity), signs, *rest)

    wrap(liveness, "judge", as_if_original)
    assert "is copied" in breach("copy", ALIVE)


def test_silence_taken_for_death_releases_a_frozen_run(wrap):
    wrap(liveness, "judge", lambda real, record, signs, _: real(record, signs, limits.SILENCE))
    assert "the node freezes" in breach("frozen node", ALIVE)


def test_a_claim_that_a_save_ends_lets_two_recoveries_unlock():
    trace = breach("two recoveries", NOT_OURS, claim_outlasts_save=False)
    assert trace.count("the ID matches") == 2


@pytest.mark.parametrize("promise", [NOT_OURS, COMFORT])
def test_another_states_lock_is_mistaken_unless_the_address_is_in_doubt(wrap, promise):
    wrap(
        ownership,
        "judge",
        lambda real, run, lock, scene: real(run, lock, scene._replace(doubt=None)),
    )
    assert "recovery 1 reads the lock" in breach("wrong state", promise)


def test_a_stale_record_taken_for_a_kill_releases_a_twin(wrap):
    def as_if_killed(real, run, lock, scene):
        return real(run if run.ended else run._replace(ended=50, status=9), lock, scene)

    wrap(ownership, "judge", as_if_killed)
    assert "recovery 1 pins the ID of the twin" in breach("failed writes", NOT_OURS)


def test_a_recovery_that_forgets_the_policy_releases_what_was_kept(wrap):
    wrap(Record, "policy_with", lambda real, record, asked: asked)
    breach("safe", UNSAFE)


def test_a_rule_that_never_sees_death_leaves_a_stale_lock(wrap):
    wrap(liveness, "judge", lambda real, *given: real(*given)._replace(condition="unsure"))
    breach("two recoveries", STALE)

"""The ownership rule, one piece of evidence at a time. ``test_simulation`` puts them in motion."""

import signal

import pytest

from tfinit import backends
from tfinit.backends.base import HIDDEN
from tfinit.core.holder import Holder
from tfinit.core.limits import FRESH_EVIDENCE as FRESH
from tfinit.core.ownership import (
    Circumstances,
    EarlyRead,
    Sighting,
    could_confirm_backend,
    judge,
    may_read_early,
    trusts,
)
from tfinit.core.reasons import Why
from tfinit.core.run import Run

WHO, VERSION = "runner@pod", "1.9.0"
S3 = backends.of(
    "s3", {"bucket": "state", "key": "network", "use_lockfile": True}, {"account": "1"}
)
CONSUL, CLOUD = backends.of("consul", {}), backends.of("cloud", {})
LOCK = Holder("id", WHO, "OperationTypeApply", VERSION, 11.0)
DEAD = Circumstances(dead=True)


def at_work(**changes):
    run = Run(7, 0, "terraform", "apply", 10.0, True, who=[WHO], version=VERSION, backend=S3)
    return run._replace(**{"seen_holding": 12.0} | changes)


def killed(**changes):
    return at_work(**{"ended": 20.0, "status": signal.SIGKILL} | changes)


def owner(run, lock=LOCK, **scene):
    judgement = judge(run, lock, DEAD._replace(**scene))
    return judgement.owner if judgement else "free"


# Learning the ID


def test_a_lock_on_a_guessed_backend_is_not_trusted_and_only_a_long_id_can_confirm_it():
    guessed, read = at_work(backend_guessed=True), (EarlyRead(LOCK, 1), Sighting(3, 2))
    assert (trusts(at_work(), *read), trusts(guessed, *read)) == ("firm", None)
    long = LOCK._replace(id="1767225600000000")
    locks = long, LOCK, long._replace(created=9.0), long._replace(who="other@pod")
    assert [could_confirm_backend(guessed, lock) for lock in locks] == [True, False, False, False]


@pytest.mark.parametrize(
    ("run", "allowed"),
    [
        ({}, True),
        ({"backend": CONSUL}, True),
        ({"backend": backends.of("http", {"lock_address": "http://server/lock"})}, True),
        ({"seen_holding": None}, False),
        ({"interrupts": 1}, False),
        ({"ended": 20.0}, False),
        ({"clock_stepped": True}, False),
        ({"backend_guessed": True}, True),
        ({"backend": None}, False),
        ({"backend": backends.of("s3", {"bucket": "state"})}, False),
        *(
            ({"backend": backends.of(kind, {"tablestore_table": "locks"})}, False)
            for kind in ("remote", "cloud", "oss", "cos", "oci", "local", "pg", "unheard-of")
        ),
    ],
    ids=str,
)
def test_the_lock_is_read_early_only_where_that_is_useful_and_harmless(run, allowed):
    assert may_read_early(at_work(**run)) == allowed


@pytest.mark.parametrize(
    ("run", "lock", "trusted"),
    [
        ({}, {}, True),
        ({"interrupts": 1}, {}, False),
        ({"ended": 20.0}, {}, False),
        ({"version": ""}, {}, False),
        ({}, {"who": "runner@other"}, False),
        ({}, {"operation": "OperationTypePlan"}, False),
        ({}, {"version": "1.9.1"}, False),
        ({}, {"created": 9.0}, False),
        ({}, {"created": 13.0}, False),
        ({}, {"created": None}, False),
    ],
    ids=str,
)
def test_an_id_is_trusted_only_if_its_lock_fits_an_undisturbed_run(run, lock, trusted):
    read = EarlyRead(LOCK._replace(**lock), ended=1.0)
    assert bool(trusts(at_work(**run), read, Sighting(at=2.0, began=1.5))) == trusted


@pytest.mark.parametrize(
    ("read_ended", "sighting", "trusted"),
    [
        pytest.param(1.0, Sighting(2.0, 0.0), "provider", id="fresh, old provider"),
        pytest.param(FRESH, Sighting(FRESH, None), "prompt", id="fresh, prompt"),
        pytest.param(1.0, Sighting(60.0, 0.0), "firm", id="fresh, and at work long after"),
        pytest.param(1.0, Sighting(0.9, 0.0), None, id="sighted before the read's end"),
        pytest.param(FRESH + 1, Sighting(60.0, FRESH + 2), "firm", id="late, new provider"),
        pytest.param(FRESH + 1, Sighting(60.0, FRESH), None, id="late, old provider"),
        pytest.param(FRESH + 1, Sighting(60.0, None), None, id="late, prompt"),
    ],
)
def test_an_id_is_trusted_only_if_the_run_is_seen_holding_afterwards(read_ended, sighting, trusted):
    assert trusts(at_work(), EarlyRead(LOCK, read_ended), sighting) == trusted


@pytest.mark.parametrize(("created", "trusted"), [(11.0, "provider"), (15.0, None)])
def test_of_a_run_that_was_found_late_only_a_lock_from_its_first_moments_is_trusted(
    created, trusted
):
    read = EarlyRead(LOCK._replace(created=created), 1.0, found_late=True)
    assert trusts(at_work(seen_holding=100.0), read, Sighting(2.0, 0.0)) == trusted


# With a trusted ID


@pytest.mark.parametrize(
    "run",
    [
        {"status": 0},
        {"status": 1 << 8, "interrupts": 2},
        {"status": None},
        {"status": None, "ended": None},
        {"contested": True},
        {"version": ""},
        {"started": 15.0, "seen_holding": 16.0, "clock_stepped": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["watched", "record", "moved record"])
def test_the_id_decides_however_the_run_ended(run, source):
    assert owner(killed(lock_id="id", **run), source=source) == "ours"
    assert owner(killed(lock_id="other", **run), source=source) == "foreign"


def test_consul_may_have_given_the_run_a_new_id():
    run = killed(backend=CONSUL, lock_id="other")
    assert owner(run) == "unknown"
    assert owner(run, LOCK._replace(who="runner@other")) == "foreign"


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ({}, "unknown"),
        ({"lock_id": "id"}, "unknown"),
        ({"lock_id": "its own"}, "ours"),
        ({"seen_holding": None}, "ours"),
        ({"workspace": "other"}, "ours"),
    ],
    ids=str,
)
def test_only_a_sibling_that_was_seen_holding_outweighs_the_id(other, verdict):
    assert owner(killed(lock_id="id"), others=[at_work(**other)]) == verdict


# Without one


@pytest.mark.parametrize(
    ("run", "lock", "verdict"),
    [
        ({}, {}, "ours"),
        ({"locking": False}, {}, "foreign"),
        ({}, {"who": "runner@other"}, "foreign"),
        ({}, {"who": ""}, "unknown"),
        ({}, {"operation": "OperationTypePlan"}, "foreign"),
        ({}, {"operation": "init"}, "unknown"),
        ({}, {"version": "1.9.1"}, "foreign"),
        ({"version": ""}, {}, "unknown"),
        ({"version": "1.9.0-beta1"}, {}, "ours"),
        ({}, {"created": None}, "unknown"),
        ({}, {"created": 9.0}, "foreign"),
        ({}, {"created": 13.0}, "foreign"),
        ({"clock_stepped": True}, {}, "unknown"),
        ({"clock_stepped": True}, {"created": 9.0}, "unknown"),
        ({"seen_holding": None}, {}, "unknown"),
        ({"seen_holding": None}, {"created": 21.0}, "foreign"),
        ({"interrupts": 1}, {}, "unknown"),
        ({"contested": True}, {}, "unknown"),
        ({"status": None}, {}, "unknown"),
        ({"status": None, "left_providers": True}, {}, "ours"),
        ({"status": 1 << 8, "left_providers": True}, {}, "unknown"),
        ({"status": 2 << 8}, {}, "ours"),
        ({"status": 2 << 8, "detailed_exit_code": True}, {}, "unknown"),
        ({"status": 11 << 8}, {}, "ours"),
        ({"backend_guessed": True}, {}, "unknown"),
        ({"backend": CONSUL}, {"created": 15.0}, "unknown"),
        ({}, {"who": "bot", "stamped_by_server": True}, "ours"),
        ({}, {"created": 13.0, "stamped_by_server": True}, "unknown"),
        ({"probe_id": "probe"}, {}, "ours"),
        ({"probe_id": "probe"}, {"id": "probe", "created": 21.0}, "unknown"),
        ({"probe_id": "probe"}, {"operation": "state-rm"}, "unknown"),
    ],
    ids=str,
)
def test_each_piece_of_evidence_counts(run, lock, verdict):
    assert owner(killed(**run), LOCK._replace(**lock)) == verdict


@pytest.mark.parametrize(
    ("run", "source", "verdict"),
    [
        ({}, "record", "ours"),
        ({}, "moved record", "unknown"),
        ({"ended": None, "status": None}, "record", "unknown"),
    ],
    ids=str,
)
def test_a_recovery_needs_the_kill_on_the_original_record(run, source, verdict):
    assert owner(killed(**run), source=source) == verdict


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ({}, "unknown"),
        ({"backend": None}, "unknown"),
        ({"backend": backends.of("s3", S3.settings | {"profile": "other"})}, "unknown"),
        ({"backend": backends.of("s3", S3.settings | {"key": "other"})}, "ours"),
        ({"workspace": "other"}, "ours"),
        ({"started": 11.5}, "ours"),
        ({"locking": False}, "ours"),
        ({"seen_holding": 21.0}, "foreign"),
        ({"seen_holding": 21.0, "clock_stepped": True}, "unknown"),
        ({"seen_holding": 21.0, "backend_guessed": True}, "unknown"),
    ],
    ids=str,
)
def test_a_live_engine_that_could_own_it_prevents_a_release(other, verdict):
    assert owner(killed(), others=[at_work(**{"seen_holding": None} | other)]) == verdict


def test_a_later_holder_is_no_heir_if_part_of_the_address_is_hidden():
    backend = backends.of("http", {"lock_address": f"http://server/lock{HIDDEN}"})
    later = at_work(backend=backend, seen_holding=21.0)
    assert owner(killed(backend=backend), others=[later]) == "unknown"


@pytest.mark.parametrize(
    ("run", "scene", "verdict"),
    [
        ({}, {}, "ours"),
        ({"left_providers": False}, {}, "unknown"),
        ({"seen_holding": None}, {}, "unknown"),
        ({}, {"since_end": FRESH}, "unknown"),
        ({}, {"source": "record"}, "unknown"),
        ({"lock_id": "id"}, {"source": "record"}, "unknown"),
        ({"lock_id": "id"}, {"doubt": Why.OTHER_ACCOUNT}, "unknown"),
    ],
    ids=str,
)
def test_a_lock_that_names_no_holder_is_ours_only_straight_after_a_kill(run, scene, verdict):
    run = killed(**{"backend": CLOUD, "left_providers": True} | run)
    assert owner(run, Holder("id"), **scene) == verdict


# Either way


@pytest.mark.parametrize("lock_id", [None, "id"])
def test_nothing_is_ours_until_the_run_and_its_children_are_dead(lock_id):
    assert owner(killed(lock_id=lock_id), dead=False) == "unknown"


def test_no_lock_is_free():
    assert owner(killed(), None) == "free"


@pytest.mark.parametrize(
    ("lock_id", "lock", "verdict"),
    [
        ("id", LOCK, "ours"),
        ("id", None, "unknown"),
        ("other", LOCK, "unknown"),
        (None, LOCK, "unknown"),
        (None, None, "unknown"),
    ],
)
def test_in_a_place_that_may_be_the_wrong_one_only_the_id_shows_anything(lock_id, lock, verdict):
    assert owner(killed(lock_id=lock_id), lock, doubt=Why.OTHER_ACCOUNT) == verdict

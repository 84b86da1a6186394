"""What proves that a recorded run is dead, and what only looks like it."""

import signal
import time

import pytest

from tfinit.core import limits
from tfinit.core.liveness import LifeFile, Signs, judge, source
from tfinit.core.process import HOST_PIDS, Place, Process
from tfinit.core.run import Record, Run
from tfinit.system import host

STILL = 3.0  # a heartbeat has stopped after so many seconds

NOW = 1000.0
POD = Place("machine", "boot", "pid:[1]")
NEXT_POD, OTHER_NODE = POD._replace(namespace="pid:[2]"), POD._replace(boot="other")
HOST = POD._replace(namespace=HOST_PIDS)
MAC = POD._replace(namespace="")

# Each row changes this: a record with an ID and no end, seen from another container of the same
# kernel, where its pids mean nothing. Its life file is the original, unlocked and long silent.
FILE = LifeFile("original", locked=False, shares_locks=True, touched=NOW - 600, still_for=60)
SIGNS = Signs(NEXT_POD, NOW, booted=NOW - 300, supervisor="gone", engine="gone", file=FILE)

INIT, COPY, BESIDE = {"held_by_init": True}, {"identity": "copy"}, {"here": POD}
ENDED = {"ended": 20.0, "status": signal.SIGKILL}
NFS, RECENT = {"shares_locks": False}, {"touched": NOW - 1, "still_for": 0}
REBOOT = {"place": HOST, "here": HOST._replace(boot="other")}
OLD = INIT | {"life_file": None}  # as a record in format 1 has it
ASSUME = {"here": OTHER_NODE, "assume": 300}


def scene(assume=None, **changes):
    """Each change goes to whichever of the run, record, signs and file has such a field."""
    run = Run(7, 0, "terraform", "apply", 10.0, True, seen_holding=12.0, lock_id="id")
    record, signs = Record(run, Process(1, 0), POD, life_file="original"), SIGNS
    for name, value in changes.items():
        if name in Signs._fields:
            signs = signs._replace(**{name: value})
        elif name in LifeFile._fields:
            signs = signs._replace(file=signs.file._replace(**{name: value}))
        elif name in Run._fields:
            record = record._replace(run=record.run._replace(**{name: value}))
        else:
            record = record._replace(**{name: value})
    return record, signs, assume


def table(rows):
    return pytest.mark.parametrize("changes", rows.values(), ids=list(rows))


@table(
    {
        "its end is on record": ENDED,
        "its end is on record, on another node": ENDED | {"here": OTHER_NODE},
        "its tfinit lives, but gave it up": ENDED | {"given_up": True, "locked": True},
        "its canary saw it end": ENDED | {"outlived": True, "locked": True},
        "its processes are seen gone": BESIDE,
        "its processes are seen gone, and there is no file": BESIDE | {"file": None},
        "PID 1's file lock is free": INIT,
        "PID 1's file lock has only just become free": INIT | RECENT,
        "PID 1's file lock may not be shared, but it is still": INIT | NFS | {"still_for": STILL},
        "the machine has rebooted": REBOOT,
        "a machine with no namespaces has": {"place": MAC, "here": MAC._replace(boot="other")},
        "it is assumed dead": ASSUME,
    }
)
def test_this_is_proof_of_death(changes):
    life = judge(*scene(**changes))
    assert life.condition == "dead"
    assert life.assumed == ("assume" in changes)


@table(
    {
        "silence": {"here": OTHER_NODE},
        "pids that are gone in another namespace": {},
        "pids that are gone in another boot": {"here": OTHER_NODE, "file": None},
        "pids that are gone where no boot is known": {
            "place": POD._replace(boot=""),
            "here": POD._replace(boot=""),
        },
        "pids that are gone on a machine that booted at the same time": {
            "place": MAC,
            "here": MAC._replace(machine="other"),
        },
        "an engine that we may not see": BESIDE | {"engine": "hidden"},
        "a tfinit that we may not see": BESIDE | {"supervisor": "hidden"},
        "a free file lock on another kernel": INIT | {"here": OTHER_NODE},
        "a free lock on a copy": INIT | COPY,
        "a missing file": INIT | {"file": None},
        "a file lock that could not be tried": INIT | {"locked": None},
        "a file lock that may not be shared": INIT | NFS | {"still_for": STILL - 1},
        "a new boot, seen from a container": {"here": OTHER_NODE},
        "a new boot, of a run in a container": REBOOT | {"place": POD},
        "another machine's boot": REBOOT | {"place": HOST._replace(machine="other")},
        "a new boot with no machine ID": {
            "place": HOST._replace(machine=""),
            "here": Place("", "other", HOST_PIDS),
        },
        "a heartbeat since our boot, as from a clone": REBOOT | {"touched": NOW - 200},
        "a new boot with no file": REBOOT | {"file": None},
        "less silence than is assumed to be death": ASSUME | {"assume": 900},
        "an assumption with no ID": ASSUME | {"lock_id": None},
        "an assumption with no file": ASSUME | {"file": None},
        "an assumption by the clocks alone": ASSUME | {"still_for": 0},
        "format 1, on the same kernel": OLD,
        "format 1 with no file": OLD | {"file": None},
        "format 1 on another kernel": OLD | {"here": OTHER_NODE},
    }
)
def test_this_is_no_proof(changes):
    assert judge(*scene(**changes)).condition == "unsure"


@table(
    {
        "its tfinit is in sight": BESIDE | {"supervisor": "alive"},
        "its file is locked": INIT | {"locked": True},
        "its heart beats, though the file lock is free": INIT | NFS | {"beats": True},
        "its heart beats, though the clocks say silence": ASSUME | {"beats": True},
        "its heart beat lately": {
            "here": OTHER_NODE,
            "touched": NOW - limits.SILENCE + 1,
            "still_for": 0,
        },
        "it has ended, and its tfinit is settling it": ENDED | {"locked": True},
        "it has only just ended on another node": ENDED | RECENT | {"here": OTHER_NODE},
    }
)
def test_this_is_a_sign_of_life(changes):
    assert judge(*scene(**changes)).condition == "live"


@table(
    {
        "its engine is in sight": BESIDE | {"engine": "alive"},
        "its canary still holds the file": BESIDE | {"locked": True},
        "its canary has said so": {"outlived": True, "locked": True},
    }
)
def test_an_engine_may_outlive_its_tfinit(changes):
    assert judge(*scene(**changes)).condition == "orphaned"


@pytest.mark.parametrize(
    ("changes", "due"),
    [
        (INIT | NFS | {"still_for": 0}, True),
        (ENDED | {"locked": True}, True),
        (ASSUME | {"assume": 605}, True),
        (ASSUME | {"assume": 900}, False),
        ({"locked": True}, False),
        (INIT | COPY, False),
    ],
    ids=str,
)
def test_a_start_waits_only_for_proof_that_is_about_to_come(changes, due):
    assert judge(*scene(**changes)).proof_due == due


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "record"),
        (COPY, "moved record"),
        ({"file": None}, "moved record"),
        ({"here": OTHER_NODE}, "moved record"),
        (OLD, "moved record"),
        (OLD | ENDED, "moved record"),
        (OLD | {"file": None}, "moved record"),
        (OLD | {"here": OTHER_NODE}, "moved record"),
    ],
    ids=str,
)
def test_a_record_is_the_original_only_beside_the_very_same_file(changes, expected):
    record, signs, _ = scene(**changes)
    assert source(record, signs) == expected


def test_a_start_is_dated_right_if_we_lose_the_cpu_between_two_clocks(monkeypatch):
    booted, read, delays = host.booted(), time.clock_gettime, iter([5])
    monkeypatch.setattr(time, "clock_gettime", lambda clock: read(clock) + next(delays, 0))
    assert host.booted() == pytest.approx(booted, abs=1)

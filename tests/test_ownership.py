"""The ownership rule against a simulated lock that identical runs compete for."""

import random
import signal
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit.locks.holder import Holder
from tfinit.locks.ownership import judge, misfit_of
from tfinit.runs.run import Backend, Run

WHO, VERSION = "runner@pod", "1.9.0"
S3 = Backend("s3", {"bucket": "state", "key": "network"})


@dataclass
class Actor:
    """An engine as it really is; ``run`` is what its tfinit has seen of it."""

    run: Run
    queues: bool
    phase: str = "starting"
    info: Holder | None = None
    unlocked_by_hand: bool = False


class Simulation:
    """Runs with one user, host, operation and version, stepped in a random order.

    Two things that no rule could tell are left out: a kill from outside in the instant between an
    engine's unlock and its exit, and judging a run after its lock was removed by hand.
    """

    def __init__(self, chance):
        self.chance, self.now, self.lock, self.actors = chance, 0.0, None, []

    def step(self):
        chance = self.chance
        self.now += chance.uniform(0.001, 1)
        living = [actor for actor in self.actors if actor.phase != "ended"]
        if not living or chance.random() < 0.15:
            run = Run(len(self.actors), 0, "terraform", "apply", self.now, chance.random() < 0.9)
            run.who, run.version, run.backend = [WHO], VERSION, S3
            self.actors.append(Actor(run, queues=chance.random() < 0.6))
        elif chance.random() < 0.1:
            self.end(chance.choice(living), signal.SIGKILL)
        else:
            self.advance(chance.choice(living))

    def advance(self, actor):
        run, chance = actor.run, self.chance
        if actor.phase == "starting":
            actor.info = Holder(f"id{run.pid}", WHO, "OperationTypeApply", VERSION, self.now)
            actor.phase = "locking" if run.locking else "working"
        elif actor.phase == "locking" and self.lock is None:
            self.lock, actor.phase = actor.info, "working"
        elif actor.phase == "locking" and not actor.queues:
            self.end(actor, 1 << 8)
        elif actor.phase == "working" and chance.random() < 0.7:
            self.watch(actor)
        elif actor.phase == "working":
            if self.lock == actor.info and chance.random() < 0.9:  # an unlock can fail
                self.lock = None
            if run.interrupts > 1:  # cancelled, it can hang until it is killed
                actor.phase = "hanging"
            else:
                self.end(actor, 1 << 8 if run.interrupts or self.lock == actor.info else 0)

    def watch(self, actor):
        """Each thing that tfinit does or sees may or may not come in time."""
        run, luck = actor.run, self.chance.random()
        if luck < 0.5 and run.locking:
            run.seen_holding = run.seen_holding or self.now
        elif luck < 0.8:
            run.interrupts = min(run.interrupts + 1, 2)
        elif run.interrupts == 1 and self.lock and not misfit_of(run, self.lock):
            run.lock_id = self.lock.id

    def end(self, actor, status):
        actor.phase, actor.run.ended, actor.run.status = "ended", self.now, status


def verdicts(chance, rule, steps=150):
    """(actor, lock, whether the rule would release it), for every run at every moment."""
    simulation = Simulation(chance)
    for _ in range(steps):
        simulation.step()
        lock, now = simulation.lock, simulation.now
        for actor in simulation.actors[-8:] if lock else ():
            if not actor.unlocked_by_hand:
                yield actor, lock, rule(actor.run, lock, now)
        owner = lock and simulation.actors[int(lock.id[2:])]
        if owner and owner.phase == "ended" and chance.random() < 0.2:
            if rule(owner.run, lock, now) == "ours":
                owner.run.lock_id = lock.id  # as a release notes it
            else:
                owner.unlocked_by_hand = True
            simulation.lock = None


def our_rule(run, lock, now):
    return judge(run, lock, run.ended is not None, [], now).owner


def simple_rule(run, lock, now):
    during = run.ended is not None and run.started <= lock.created <= run.ended
    return "ours" if lock.who in run.who and during else "foreign"


@given(st.integers())
def test_only_a_dead_runs_own_lock_is_ever_ours(seed):
    for actor, lock, owner in verdicts(random.Random(seed), our_rule):
        assert owner != "ours" or (lock == actor.info and actor.phase == "ended")


@given(st.integers())
def test_a_runs_own_lock_is_never_called_foreign(seed):
    for actor, lock, owner in verdicts(random.Random(seed), our_rule):
        assert owner != "foreign" or lock != actor.info


@given(st.integers())
def test_a_run_that_was_seen_holding_and_killed_is_always_released(seed):
    for actor, lock, owner in verdicts(random.Random(seed), our_rule):
        run = actor.run
        if lock == actor.info and run.seen_holding and run.died and run.interrupts < 2:
            assert owner == "ours"


def test_the_simulation_catches_the_simple_rule():
    def wrong(seed):
        results = verdicts(random.Random(seed), simple_rule)
        return any(owner == "ours" and lock != actor.info for actor, lock, owner in results)

    assert sum(map(wrong, range(100))) > 50


def killed(**changes):
    run = Run(7, 0, "terraform", "apply", 10.0, True, who=[WHO], version=VERSION, backend=S3)
    run.seen_holding, run.ended, run.status = 12.0, 20.0, signal.SIGKILL
    vars(run).update(changes)
    return run


LOCK = Holder("id", WHO, "OperationTypeApply", VERSION, 11.0)
REMOTE = {"backend": Backend("remote", {}), "left_providers": True}


@pytest.mark.parametrize(
    ("run", "lock", "owner"),
    [
        ({}, {}, "ours"),
        ({}, {"who": "runner@other"}, "foreign"),
        ({}, {"operation": "OperationTypePlan"}, "foreign"),
        ({}, {"operation": "init"}, "unknown"),
        ({}, {"version": "1.9.1"}, "foreign"),
        ({}, {"created": None}, "unknown"),
        ({"version": ""}, {}, "unknown"),
        ({"version": "1.9.0-beta1"}, {}, "ours"),
        ({"status": None}, {}, "unknown"),
        ({"status": None, "left_providers": True}, {}, "ours"),
        ({"status": 1 << 8, "left_providers": True}, {}, "unknown"),
        ({"status": 2 << 8, "detailed_exit_code": True}, {}, "unknown"),
        ({"status": 11 << 8}, {}, "ours"),
        ({"status": 0, "lock_id": "id"}, {}, "unknown"),
        ({"backend_guessed": True}, {}, "unknown"),
        ({"backend": Backend("consul", {})}, {"created": 15.0}, "unknown"),
        ({}, {"who": "bot", "stamped_by_server": True}, "ours"),
        ({}, {"created": 13.0, "stamped_by_server": True}, "unknown"),
        (REMOTE, {}, "ours"),
        (REMOTE | {"left_providers": False}, {}, "unknown"),
        (REMOTE | {"recovered": True}, {}, "unknown"),
        (REMOTE | {"recovered": True, "lock_id": "id"}, {}, "unknown"),
        (REMOTE | {"ended": 10.5}, {}, "unknown"),
    ],
)
def test_each_piece_of_evidence_counts(run, lock, owner):
    assert judge(killed(**run), LOCK._replace(**lock), True, [], 21.0).owner == owner


@pytest.mark.parametrize(
    ("other", "owner"),
    [
        ({}, "unknown"),
        ({"backend": None}, "unknown"),
        ({"backend": Backend("s3", S3.settings | {"profile": "other"})}, "unknown"),
        ({"backend": Backend("s3", S3.settings | {"key": "other"})}, "ours"),
        ({"workspace": "other"}, "ours"),
        ({"started": 11.5}, "ours"),
        ({"locking": False}, "ours"),
    ],
)
def test_a_live_engine_that_could_own_it_prevents_a_release(other, owner):
    assert judge(killed(), LOCK, True, [killed(ended=None, **other)], 21.0).owner == owner


def test_a_child_that_lives_prevents_a_release():
    assert judge(killed(), LOCK, False, [], 21.0).owner == "unknown"

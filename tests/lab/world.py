"""Small worlds around one lock, and a search through every order of their events.

A ``State`` holds the truth, and apart from it what each tfinit has ``Seen``. Only the latter goes
to the real rules, which make every decision; only the former is used to check the promises. The
steps in between mirror ``early_read``, ``casework``, ``recovery`` and ``release``.

The lock is like S3's: an unlock compares the ID and then deletes, in two steps. The twin has the
run's user, host name, operation and version, so nothing but its ID and its age gives it away.
Left out: probes that take the lock (http), consul's relocking, and locks that name no holder.
"""

import signal
from collections import deque
from functools import cache
from typing import NamedTuple

from tfinit import backends
from tfinit.core import liveness, ownership
from tfinit.core.holder import Holder
from tfinit.core.process import Place, Process
from tfinit.core.run import Record, Run
from tfinit.core.untracked import Untracked
from tfinit.core.verdict import why_kept
from tfinit.records.format import decode, encode

# The promises
NOT_OURS = "released another run's lock"
ALIVE = "released the lock of a run that lives"
UNSAFE = "released what --unlock safe has to keep"
COMFORT = "called the run's lock free, foreign or released while it was there"
HASTY = "closed the case of a live run that had yet to take its lock"
RACED = "released another run's lock in a race with a tfinit on another node or with a copy"
STALE = "left the run's lock in spite of proof"

RUN, TWIN, PROD = "run", "twin", "prod"  # lock IDs; the last is on another state
WHO, VERSION = "me@pod", "1.9.0"
S3 = backends.of(
    "s3", {"bucket": "state", "key": "network", "use_lockfile": True}, {"account": "1"}
)
# The rules only compare times, so a few fixed ones stand for all.
STARTED, LOCKED, QUEUED, SIGHTED, LATER, ENDED, NOW, LONG = 10, 11, 12, 13, 14, 50, 1000, 60
PLACES = {
    "beside": Place("machine", "boot", "pid:[1]"),  # where the run is
    "container": Place("machine", "boot", "pid:[2]"),
    "node": Place("machine", "another boot", "pid:[1]"),  # names repeat; file locks do not reach
}
ORIGINAL, COPY, SECOND = range(3)  # where a record can be
OWNER = 0  # the tfinit that watches the run; the recoveries come after it


class Recovery(NamedTuple):
    place: str = "container"
    from_copy: bool = False
    wrong_state: bool = False  # its directory leads to another state's lock
    assume_dead_after: float | None = None


class World(NamedTuple):
    """What can happen, besides that the engine works, ends or is killed, and a twin queues."""

    recoveries: tuple[Recovery, ...] = ()
    early_read: bool = True
    slow: bool = False  # the early read may come long after the first sighting
    signals: int = 0  # how many may reach the engine
    unseen_signals: bool = False
    fails: bool = False  # the run may fail, which leaves its provider alive past the unlock
    failed_unlocks: bool = False
    failed_writes: bool = False
    by_hand: bool = False  # a person may remove the run's lock
    freezes: bool = False
    sibling: bool = False  # the twin runs under the same tfinit
    nested: bool = False
    pid_1: bool = True
    old_kernel: bool = False  # no exit status is to be had
    policy: str = "own"
    # Steps of the protocol, for taking them out
    needs_sighting: bool = True
    one_owner: bool = True
    claim_outlasts_save: bool = True
    heir_knows_record: bool = True  # a tfinit that takes over knows what is on disk


class Seen(NamedTuple):
    sighted: bool = False
    interrupts: int = 0
    lock_id: str | None = None
    proof: str = "firm"
    ended: bool = False
    status: int | None = None
    left_providers: bool = False


class Stored(NamedTuple):
    seen: Seen
    given_up: bool = False
    outlived: bool = False


class Tfinit(NamedTuple):
    next: str  # watch, guard (as the canary) or look; then read, judge, compare, delete, verify
    seen: Seen = Seen()
    holder: str | None = None  # by its last reading
    dead: bool = True
    source: str = "watched"
    record: int = ORIGINAL
    claims: bool = False
    # The truth at the time of its look, for the checks alone
    run_lived: bool = False
    in_silence: bool = False  # no heartbeat had reached that directory for long
    had_proof: bool = True


class State(NamedTuple):
    # The truth
    lock: str | None = None
    engine: str = "starting"  # then working, lingering, and exited or killed
    provider: str | None = None  # "new" if it started after the early read, else "old"
    signals: int = 0  # those that tfinit sent, or can learn of from its canary
    unseen: int = 0
    failed: bool = False
    twin: str = "absent"  # then waiting, holding, sighted, done
    queued: bool = False  # the twin began to wait before the run's first sighting
    late: bool = False  # that sighting is no longer fresh
    frozen: bool = False
    outer: bool = False  # a tfinit above the owner could take over
    removed_by: str | int | None = None  # the run's lock: "engine", "hand", or a tfinit's number
    mistake: str | None = None  # how the twin's ID came to be taken for the run's
    # What tfinit knows
    tfinits: tuple[Tfinit, ...] = ()
    read: tuple[str | None, bool] | None = None  # the early read's holder, and whether it was late
    written: Seen | None = None  # what the owner believes to be on disk
    records: tuple[Stored | None, ...] = (None, None, None)

    @property
    def alive(self):
        return self.engine not in ("exited", "killed")

    def where(self, who, **changes):
        return self._replace(tfinits=_put(self.tfinits, who, self.tfinits[who]._replace(**changes)))

    def storing(self, record, stored):
        return self._replace(records=_put(self.records, record, stored))


def _put(items, at, item):
    return (*items[:at], item, *items[at + 1 :])


# Where the same observations fit two truths, and the design takes the risk. Each has the promises
# that can break, and a test of the truth at that moment. Nothing else is excused.
UNDECIDABLE = {
    "a person unlocked before the ID was known, and a queued twin took over": (
        (NOT_OURS,),
        lambda world, s, who: s.queued and s.mistake and s.removed_by == "hand",
    ),
    "killed between unlock and exit, with no ID and no known interrupt, before a queued twin": (
        (NOT_OURS,),
        lambda world, s, who: (
            (s.queued and s.mistake == "inference" and not s.signals)
            and (s.removed_by, s.engine) == ("engine", "killed")
        ),
    ),
    "the engine lingered with a provider through a fresh early read, then was stopped or killed": (
        (NOT_OURS,),
        lambda world, s, who: (
            (s.queued and s.mistake == "fresh read")
            and (s.signals or s.engine == "killed" or not s.tfinits[who].seen.ended)
        ),
    ),
    "a person unlocked between the comparison and the deletion": (
        (NOT_OURS,),
        lambda world, s, who: s.tfinits[who].holder == RUN and s.removed_by == "hand",
    ),
    "a tfinit that shares no file lock with this one unlocked in that same instant": (
        (RACED,),
        lambda world, s, who: world.recoveries[0].from_copy or world.recoveries[0].place == "node",
    ),
    "--assume-dead-after passed while the run lived: frozen, orphaned or behind a copy": (
        (ALIVE,),
        lambda world, s, who: (
            s.tfinits[who].in_silence and world.recoveries[who - 1].assume_dead_after
        ),
    ),
}


class Breach(NamedTuple):
    promise: str
    cases: tuple[str, ...]  # the undecidable ones that it falls under


class Findings(NamedTuple):
    states: int
    breaches: dict[str, str]  # the shortest trace to each promise that broke with no excuse
    undecidable: dict[str, str]  # the same for each case, where no other one applies
    releases: bool  # some tfinit released the run's lock


def explore(world, until=None):
    """Breadth first. ``until``: stop at the first breach of that promise."""
    model = Model(world)
    start = model.start()
    came_from, queue = {start: None}, deque([start])
    breaches, undecidable, releases = {}, {}, False

    def trace(state, *events):
        while step := came_from[state]:
            state, events = step[0], (step[1], *events)
        return "\n".join(events)

    while queue and until not in breaches:
        state = queue.popleft()
        releases |= isinstance(state.removed_by, int)
        for event, after in model.steps(state):
            if not isinstance(after, Breach):
                if after not in came_from:
                    came_from[after] = state, event
                    queue.append(after)
            elif not after.cases and after.promise not in breaches:
                breaches[after.promise] = trace(state, event, f"=> {after.promise}")
            elif len(after.cases) == 1 and after.cases[0] not in undecidable:
                undecidable[after.cases[0]] = trace(state, event, f"=> {after.promise}")
    return Findings(len(came_from), breaches, undecidable, releases)


def as_run(seen):
    run = Run(7, 0, "terraform", "apply", STARTED, True, who=(WHO,), version=VERSION, backend=S3)
    return run._replace(
        seen_holding=SIGHTED if seen.sighted else None,
        ended=ENDED if seen.ended else None,
        interrupts=seen.interrupts,
        lock_id=seen.lock_id,
        id_proof=seen.proof,
        status=seen.status,
        left_providers=seen.left_providers,
    )


def as_holder(lock_id, queued):
    created = LOCKED if lock_id != TWIN else QUEUED if queued else LATER
    return lock_id and Holder(lock_id, WHO, "OperationTypeApply", VERSION, created)


class Model:
    """Each step yields what happened, and the state or the breach that it led to."""

    def __init__(self, world):
        self.world = world
        self.names = ["tfinit", *(f"recovery {n + 1}" for n in range(len(world.recoveries)))]
        # For one search only, so that a test can replace a rule for the next.
        for name in ("_may_read", "_trusts", "_judgement", "_record", "_liveness", "_keeps"):
            setattr(self, name, cache(getattr(self, name)))

    def start(self):
        tfinits = (Tfinit("watch"), *(Tfinit("look") for _ in self.world.recoveries))
        state = State(tfinits=tfinits, outer=self.world.nested, written=Seen())
        return state.storing(ORIGINAL, Stored(Seen()))

    def steps(self, s):
        yield from self._surroundings(s)
        yield from self._twin(s)
        if s.alive and not s.frozen:
            yield from self._engine(s)
        for who, me in enumerate(s.tfinits):
            if me.next != "gone" and not (who == OWNER and s.frozen):
                for event, after in getattr(self, f"_{me.next}")(s, who, me):
                    yield (
                        f"{'the canary' if me.next == 'guard' else self.names[who]} {event}",
                        after,
                    )

    # The truth

    def _engine(self, s):
        if s.engine == "starting" and not s.lock:
            yield "the engine locks", s._replace(engine="working", lock=RUN)
        if s.provider:
            yield "its provider ends", s._replace(provider=None)
        if s.engine == "working":
            if not s.provider:
                yield "a provider starts", s._replace(provider="new" if s.read else "old")
            if s.provider and self.world.fails:
                failed = self._unlocked(s._replace(engine="lingering", failed=True), "engine")
                yield "the engine fails, unlocks, and lingers with its provider", failed
            # Else only a second signal makes it unlock without waiting for a provider.
            if not s.provider or s.signals + s.unseen > 1:
                done = s._replace(engine="lingering")
                yield "the engine unlocks, and lingers", self._unlocked(done, "engine")
                if self.world.failed_unlocks:
                    yield "the engine fails to unlock", done
            if s.signals + s.unseen < self.world.signals:
                yield "the engine is interrupted", s._replace(signals=s.signals + 1)
                if self.world.unseen_signals:
                    yield "a signal reaches the engine unseen", s._replace(unseen=s.unseen + 1)
        elif not s.provider:  # after its work, or tired of waiting for the lock
            yield "the engine exits", s._replace(engine="exited")
        if s.failed and s.signals < self.world.signals:
            yield "the engine is interrupted", s._replace(signals=s.signals + 1)
        yield "the engine is killed", s._replace(engine="killed")

    def _twin(self, s):
        if s.twin == "absent":
            queued = not s.tfinits[OWNER].seen.sighted
            yield "a twin asks for the lock", s._replace(twin="waiting", queued=queued)
        elif s.twin == "waiting" and not s.lock:
            yield "the twin locks", s._replace(twin="holding", lock=TWIN)
        elif s.lock == TWIN:
            yield "the twin unlocks and exits", s._replace(twin="done", lock=None)
            if self.world.sibling and s.twin == "holding":
                yield "the twin is sighted", s._replace(twin="sighted")

    def _surroundings(self, s):
        world, owner = self.world, s.tfinits[OWNER]
        if world.by_hand and s.lock == RUN:
            yield "a person unlocks", self._unlocked(s, "hand")
        if world.slow and owner.seen.sighted and not (s.late or s.read) and s.alive:
            yield "time passes", s._replace(late=True)
        if any(it.from_copy for it in world.recoveries) and not s.records[COPY]:
            yield "the state directory is copied", s.storing(COPY, s.records[ORIGINAL])
        for who, me in enumerate(s.tfinits[1:], 1):
            if len(world.recoveries) > 1 and me.claims:
                yield f"{self.names[who]} is killed", self._gone(s, who)
        if owner.next == "gone":
            return
        if world.freezes:
            yield f"the node {'thaws' if s.frozen else 'freezes'}", s._replace(frozen=not s.frozen)
        if world.recoveries:
            engine = "killed" if s.alive else s.engine
            yield "everything is killed", self._gone(s._replace(engine=engine), OWNER)
        if s.outer:
            heir = Tfinit("read" if owner.seen.ended else "watch", owner.seen)
            s = s._replace(outer=False, read=None, tfinits=_put(s.tfinits, OWNER, heir))
            s = s._replace(provider=s.provider and "old")
            s = s if world.heir_knows_record else s._replace(written=None)
            yield from self._note(s, "the inner tfinit is killed, and the outer takes over")
        elif not world.pid_1:
            yield "tfinit and its canary are killed", self._gone(s, OWNER)
            if owner.next == "watch":
                yield "tfinit is killed", self._gone(s, OWNER).where(OWNER, next="guard")

    def _unlocked(self, s, by):
        return s._replace(lock=None, removed_by=by) if s.lock == RUN else s

    def _gone(self, s, who):
        """What it knew is dropped, so that states which differ in nothing else are one."""
        if who == OWNER:
            s = s._replace(read=None, written=None, late=False, frozen=False, outer=False)
            s = s._replace(provider=s.provider and "old")
        gone = Tfinit("gone", Seen(sighted=who == OWNER and s.tfinits[who].seen.sighted))
        return s._replace(tfinits=_put(s.tfinits, who, gone))

    def _ending(self, s, seen):
        """``seen``, with what shows of the engine's end."""
        clean = s.removed_by == "engine" and not s.signals + s.unseen + s.failed
        status = signal.SIGKILL.value if s.engine == "killed" else 0 if clean else 1 << 8
        return seen._replace(
            ended=True,
            status=None if self.world.old_kernel else status,
            left_providers=bool(s.provider) and seen.sighted,
            interrupts=s.signals,
        )

    # While the run lives

    def _note(self, s, event, **changes):
        """The owner learns something, and writes its record."""
        seen = s.tfinits[OWNER].seen._replace(**changes)
        s = s.where(OWNER, seen=seen)
        yield event, s.storing(ORIGINAL, Stored(seen))._replace(written=seen)
        if self.world.failed_writes:
            yield f"{event}, but cannot write the record", s

    def _watch(self, s, who, me):
        world, seen = self.world, me.seen
        if not s.alive:
            yield from self._see_end(s, self._ending(s, seen))
            return
        if s.provider and not seen.sighted:
            yield from self._note(s, "sights a provider", sighted=True)
        if s.signals > seen.interrupts:
            yield from self._note(s, "learns of the interrupt", interrupts=s.signals)
        if (
            not world.early_read
            or (seen.lock_id and seen.proof == "firm")
            or not self._may_read(seen)
        ):
            return
        if not s.read:
            yield f"reads early: {s.lock or 'free'}", s._replace(read=(s.lock, s.late))
        elif s.read[0] and (s.provider or not world.needs_sighting):
            (holder, late), recounted = s.read, seen._replace(interrupts=s.signals)
            if proof := self._trusts(recounted, as_holder(holder, s.queued), late, s.provider):
                if holder != RUN:
                    fresh = s.provider and not (late or s.signals)
                    s = s._replace(mistake="fresh read" if fresh else "unfounded read")
                yield from self._note(
                    s, f"trusts the ID of the {holder}", lock_id=holder, proof=proof
                )

    def _see_end(self, s, seen):
        s = s._replace(read=None, late=False, provider=None).where(OWNER, next="read", seen=seen)
        if not self.world.one_owner:
            s = s.storing(SECOND, Stored(seen._replace(lock_id=None), given_up=True))
        if seen.status == 0:
            yield from self._say(s, OWNER, "unchecked")
        else:
            yield from self._note(s, "sees the engine end")

    def _guard(self, s, who, me):
        stored = s.records[ORIGINAL]
        if s.engine == "working" and not s.signals:
            yield "interrupts the engine", s._replace(signals=1)
        if stored and not stored.outlived:
            yield "notes the orphan", s.storing(ORIGINAL, stored._replace(outlived=True))
        if stored and not s.alive:
            stored = Stored(self._ending(s, stored.seen), outlived=True)
            yield "notes the end", self._gone(s, who).storing(ORIGINAL, stored)

    # A recovery's beginning

    def _look(self, s, who, me):
        recovery, owner = self.world.recoveries[who - 1], s.tfinits[OWNER].next
        for record in (COPY,) if recovery.from_copy else (ORIGINAL, SECOND):
            stored = s.records[record]
            if not stored or any(it.claims and it.record == record for it in s.tfinits):
                continue
            shares_file = not recovery.from_copy and recovery.place != "node"
            all_dead = owner == "gone" and not s.alive
            proof = shares_file and all_dead and (self.world.pid_1 or recovery.place == "beside")
            beats = owner != "gone" and not (s.frozen or recovery.from_copy)
            for heartbeat in ("recent", "beating" if beats else "silent"):
                life, source = self._liveness(recovery, stored, owner, s.alive, heartbeat)
                if life.condition in ("dead", "unsure"):
                    after = s.where(
                        who,
                        next="read",
                        seen=stored.seen,
                        dead=life.condition == "dead",
                        source=source,
                        record=record,
                        claims=True,
                        run_lived=s.alive,
                        in_silence=s.alive and heartbeat == "silent",
                        had_proof=proof,
                    )
                    yield f"claims a record; {life.condition}: {life.why}", after
                elif proof:
                    yield f"passes over the run: {life.why}", self._breach(s, who, STALE)

    # Settling

    def _read(self, s, who, me):
        for holder in (None, PROD) if self._is_astray(who) else (s.lock,):
            yield f"reads the lock: {holder or 'free'}", s.where(who, next="judge", holder=holder)

    def _judge(self, s, who, me):
        sibling = s.twin if self.world.sibling and who == OWNER else "absent"
        owner = self._judgement(
            me.seen, me.holder, me.dead, me.source, self._is_astray(who), sibling, s.queued
        )
        if owner != "ours":
            yield from self._say(s, who, owner)
            return
        if me.seen.lock_id:
            pinnings = [("knows the ID", s, True)]
        else:
            s = s._replace(mistake="inference") if me.holder == TWIN else s
            pinnings = self._pin(s, who, me.seen._replace(lock_id=me.holder))
        for event, after, may_go_on in pinnings:
            if may_go_on and not self._keeps(me.seen, who):
                yield event, after.where(who, next="compare")
            else:
                for said, end in self._say(after, who, "kept"):
                    yield f"{event}, and {said}", end

    def _pin(self, s, who, seen):
        """The ID goes on record before the unlock. Also yields whether that may follow."""
        s, record = s.where(who, seen=seen), s.tfinits[who].record
        saved = s.storing(record, (s.records[record] or Stored(seen))._replace(seen=seen))
        if who == OWNER:
            saved = saved._replace(written=seen)
        elif not self.world.claim_outlasts_save:
            saved = saved.where(who, claims=False)
        yield f"pins the ID of the {seen.lock_id}", saved, True
        if not self.world.failed_writes:
            return
        # Only the owner has a way round that: see `Casework._save` and `Keeper.misleads`.
        if who == OWNER and not (s.written and as_run(s.written).died and not s.written.lock_id):
            yield "cannot save the ID, but knows of no kill on record", s, True
            return
        if who == OWNER:
            yield "cannot save the ID, so removes the record", s.storing(record, None), True
        yield "cannot save the ID", s, False

    def _compare(self, s, who, me):
        same = me.holder in (s.lock, PROD)
        event = f"sends the unlock, and the ID {'matches' if same else 'is refused'}"
        yield event, s.where(who, next="delete" if same else "verify")

    def _delete(self, s, who, me):
        event = "deletes the lock"
        if me.holder == RUN and (me.run_lived or s.alive):
            yield event, self._breach(s, who, ALIVE)
        elif (me.holder, s.lock) == (RUN, TWIN) and self._is_apart(who, s.removed_by):
            yield event, self._breach(s, who, RACED)
        elif me.holder == PROD or s.lock == TWIN:
            yield event, self._breach(s, who, NOT_OURS)
        elif self.world.policy == "safe" and s.engine == "killed":
            yield event, self._breach(s, who, UNSAFE)
        else:
            yield event, self._unlocked(s, who).where(who, next="verify")

    def _verify(self, s, who, me):
        # An ID never comes back, so one reading that shows another is enough.
        yield from self._say(s, who, "released" if s.lock != me.holder else "kept")

    def _say(self, s, who, verdict):
        me, event = s.tfinits[who], f"says {verdict}"
        closed = verdict not in ("unknown", "kept")
        if closed and (s.engine == "starting" or s.lock == RUN):
            hasty = me.run_lived and not me.seen.sighted and me.holder != RUN
            yield event, self._breach(s, who, HASTY if hasty else COMFORT)
        elif s.lock == RUN and self._owes_release(s, who, verdict):
            yield event, self._breach(s, who, STALE)
        else:
            s = self._gone(s, who)
            if closed or who == OWNER:  # it removes the record, or marks it as given up
                yield event, s.storing(me.record, None if closed else Stored(me.seen, True))
            if self.world.failed_writes or not (closed or who == OWNER):
                yield f"{event}, and the record stays as it was", s

    def _owes_release(self, s, who, verdict):
        me = s.tfinits[who]
        if verdict == "kept":  # by the policy, or for want of a record
            return not (self.world.failed_writes or self.world.policy == "safe")
        killed = me.seen.sighted and me.seen.status == signal.SIGKILL and not me.seen.interrupts
        cut_short = me.seen.interrupts or me.seen.status == signal.SIGKILL or not me.seen.ended
        by_id = me.seen.lock_id == RUN and (me.seen.proof == "firm" or cut_short)
        shown = by_id or (killed and not self.world.sibling)
        return shown and me.had_proof and not self._is_astray(who)

    def _is_astray(self, who):
        return who != OWNER and self.world.recoveries[who - 1].wrong_state

    def _is_apart(self, who, other):
        """Whether ``other`` is a tfinit that has no file lock in common with this one."""
        everyone = (Recovery("beside"), *self.world.recoveries)
        sides = [(it.from_copy, it.place == "node") for it in everyone]
        return isinstance(other, int) and sides[who] != sides[other]

    def _breach(self, s, who, promise):
        cases = UNDECIDABLE.items()
        fit = (name for name, (it, test) in cases if promise in it and test(self.world, s, who))
        return Breach(promise, tuple(fit))

    # The real rules

    def _may_read(self, seen):
        return ownership.may_read_early(as_run(seen))

    def _trusts(self, seen, holder, late, provider):
        ended = LONG if late else 1
        began = {"old": 0, "new": ended + 1, None: None}[provider]
        read, sighting = ownership.EarlyRead(holder, ended), ownership.Sighting(ended + 2, began)
        return ownership.trusts(as_run(seen), read, sighting)

    def _judgement(self, seen, holder, dead, source, astray, sibling, queued):
        others = []
        if sibling not in ("absent", "done"):
            started, seen_at = QUEUED if queued else LATER, NOW if sibling == "sighted" else None
            others = [as_run(Seen())._replace(pid=8, started=started, seen_holding=seen_at)]
        scene = ownership.Circumstances(
            dead, source, others, doubt="another address" if astray else ""
        )
        judgement = ownership.judge(as_run(seen), as_holder(holder, queued), scene)
        return judgement.owner if judgement else "free"

    def _keeps(self, seen, who):
        """A recovery is never asked for ``safe``: it has to find that in the record."""
        policy = (
            self.world.policy if who == OWNER else self._record(Stored(seen)).policy_with("own")
        )
        has_saved = seen.status is not None and seen.status != signal.SIGKILL
        run = as_run(seen)._replace(untracked=Untracked() if has_saved else None)
        return bool(why_kept(run, policy))

    def _record(self, stored):
        world = self.world
        record = Record(as_run(stored.seen), Process(1 if world.pid_1 else 2, 0), PLACES["beside"])
        record = record._replace(
            life_file="original",
            held_by_init=world.pid_1,
            policy=world.policy,
            given_up=stored.given_up,
            outlived=stored.outlived,
        )
        return decode(encode(record))

    def _liveness(self, recovery, stored, owner, engine_lives, heartbeat):
        """A glance finds the heartbeat "recent"; a long look, "beating" or "silent"."""
        held, local = owner != "gone" and not recovery.from_copy, recovery.place != "node"
        silence = LONG if heartbeat == "silent" else 0
        identity = "copy" if recovery.from_copy else "original"
        file = liveness.LifeFile(
            identity, held and local, local, NOW - silence, silence, beats=heartbeat == "beating"
        )
        # Out of sight, a pid belongs to nobody.
        supervisor, engine = (
            "alive" if lives and recovery.place == "beside" else "gone"
            for lives in (owner not in ("gone", "guard"), engine_lives)
        )
        signs = liveness.Signs(PLACES[recovery.place], NOW, NOW - 1, supervisor, engine, file)
        record = self._record(stored)
        life = liveness.judge(record, signs, recovery.assume_dead_after)
        return life, liveness.source(record, signs)

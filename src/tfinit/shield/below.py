"""Tfinits below us. The innermost owns a run: it signals, records and settles it.

When we find an engine, we call each tfinit in between. We send them our deadline and the steps of
our stop. They send news of each run, and its verdict. With the news comes their locked
life file, so that we can go on with the same record if they die.
"""

import os
import time
from math import inf
from typing import Any

from tfinit.backends import pending
from tfinit.core import limits
from tfinit.core.events import SignalHeard
from tfinit.core.process import Process
from tfinit.core.reasons import Why, because
from tfinit.core.run import Run
from tfinit.core.settings import LEASES, Policy, stricter
from tfinit.core.stop import Do, Phase, Stop
from tfinit.core.verdict import LockStatus, Verdict, VerdictReached
from tfinit.engines.engine import Engine, Inherited
from tfinit.records.format import run_from_json, verdict_from_json
from tfinit.system import host, sockets, tasks, tree
from tfinit.system.channel import Channel


class Inner:
    """One tfinit below us. In another network namespace it has no channel, and tells us nothing."""

    def __init__(
        self, process: Process, channel: Channel | None, group: int | None, stop: Stop
    ) -> None:
        self.process, self.channel, self._stop = process, channel, stop
        self._command_group = group  # ours
        # A keeper's canary serves us too, and it stops its engine by itself if we are killed.
        self.is_keeper = bool(channel) and sockets.is_keeper(process.pid)
        self.news: dict[str, Run] = {}  # of the runs that it has not settled, by their keys
        self.verdicts: dict[str, Verdict | None] = {}  # None if it does not know that run
        self.steps_due: dict[tuple[str, str], float] = {}
        self.holds: dict[str, tuple[tuple[str, ...], float]] = {}  # what for, and until when
        self.policy: Policy = "own"
        self.store: Inherited | None = None
        self.stuck = False
        self.deadline = inf  # as we last told it
        # Another user must not choose where we write.
        self.same_user = channel is not None and sockets.peer(channel.end)[1] == os.getuid()
        self.shares_our_log = tree.shares_our_log(process.pid)

    def check_alive(self) -> bool:
        """If it is gone, its last messages are taken in."""
        if host.presence(self.process) != "gone":
            return True
        for message in self.channel.receive() if self.channel else ():
            self.on_message(*message)
        return False

    def check_disowned(self, key: str) -> bool:
        """Whether it has died without a verdict on that run, or says that it knows none such."""
        alive = self.check_alive()
        return self.verdicts[key] is None if key in self.verdicts else not alive

    def send(self, *message: object) -> bool:
        return bool(self.channel and self.channel.send(*message))

    def on_message(self, kind: str, *details: Any) -> None:
        if kind == "news":
            run, self.policy, where = run_from_json(details[0]), details[1], details[2]
            self.news[run.key] = run
            self.verdicts.pop(run.key, None)
            if where and self.channel and self.channel.received_fds:
                self.store = where[0], where[1], self.channel.received_fds[-1]
            elif where and where[0] == LEASES:
                self.store = LEASES, where[1], None
        elif kind == "heard" and details[0] == self._command_group:
            tasks.post(SignalHeard(*details[1:]))
        elif kind == "signalled" and details[0] == self._command_group:
            self._stop.on_shield_signalled(details[1], time.monotonic())
        elif kind == "held":
            self.holds[details[0]] = tuple(details[1]), time.monotonic() + details[2]
        elif kind == "took":
            self.steps_due.pop((details[0], details[1]), None)
        elif kind == "verdict":
            self.news.pop(details[0], None)
            self.holds.pop(details[0], None)
            self.verdicts[details[0]] = details[1] and verdict_from_json(details[1])


class TfinitsBelow:
    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._all: dict[Process, Inner] = {}
        self._owners: dict[Engine, list[Inner]] = {}  # between it and us, innermost first

    def find_above(self, engine: Engine, command_group: int | None) -> None:
        chain, parent = [], engine.parent
        while parent != os.getpid() and (info := host.look(parent)):
            chain.append(info.process)
            parent = info.parent
        # `prestop` sees engines that are not below it, and is no init to their tfinits.
        chain = chain if os.getpid() in (parent, 1) else []
        called = (self._all.get(one) or self._call(one, command_group) for one in chain)
        if found := list(filter(None, called)):
            engine.owned, self._owners[engine] = False, found

    def forget(self, engine: Engine) -> None:
        for inner in self._owners.pop(engine, ()):
            inner.verdicts.pop(engine.run.key, None)  # or ``tend`` would take it for news

    def _owner(self, engine: Engine) -> Inner | None:
        return None if engine.owned else self._owners[engine][0]

    def has_keeper(self, engine: Engine) -> bool:
        return (owner := self._owner(engine)) is not None and owner.is_keeper

    def is_orphaned(self, engine: Engine) -> bool:
        """Whether its owner has hung up, so that we may have to take its run over."""
        owner = self._owner(engine)
        return bool(owner and owner.channel and not owner.channel.open)

    def pass_down(self, engine: Engine, step: Do) -> bool:
        """False if the step is ours to take."""
        owner, key = self._owner(engine), engine.run.key
        if not owner or owner.stuck or not owner.send("step", key, step.name):
            return False
        owner.steps_due[key, step.name] = time.monotonic() + limits.SLOW_ANSWER
        if step is Do.FINISH:
            owner.holds.setdefault(key, ((), inf))
        return True

    def follow(self, engine: Engine) -> list[Do]:
        """Take in its owner's news, or its run. Returns the steps that the owner has not taken."""
        key, overdue = engine.run.key, []
        while owner := self._owner(engine):
            disowned = owner.check_disowned(key)
            for (run, step), due in list(owner.steps_due.items()):
                if run == key and (disowned or time.monotonic() > due):
                    del owner.steps_due[run, step]
                    owner.stuck |= not disowned
                    overdue.append(Do[step])
            if told := owner.news.get(key):
                engine.merge(told)
            if (disowned or self.is_orphaned(engine)) and key in owner.holds:
                del owner.holds[key]
                overdue.append(Do.INTERRUPT)  # which would have ended its hold
            engine.awaited, engine.held_until = owner.holds.get(key, ((), inf))
            if not disowned:
                # It may not take this program for an engine, or a message may have been lost.
                in_doubt = not told or engine.run.ended
                if in_doubt and time.monotonic() > engine.owner_asked + limits.HEARTBEAT:
                    engine.owner_asked = time.monotonic()
                    owner.send("ask", key)
                break
            self._take_over(engine, owner)
        return overdue

    async def verdict_on(self, engine: Engine) -> tuple[Verdict | None, bool]:
        """Its owner's verdict, and whether that was logged. None if the run is ours after all."""
        key, limit = engine.run.key, inf
        engine.owner_asked = -inf
        self.follow(engine)
        while owner := self._owner(engine):
            if verdict := owner.verdicts.get(key):
                # It does not know of the steps that we took because it was too slow.
                run = verdict.run._replace(forced=verdict.run.forced or engine.run.forced)
                verdict = owner.verdicts[key] = verdict._replace(run=run)
                return verdict, owner.shares_our_log
            reachable = owner.channel is not None and owner.channel.open
            if not reachable or self._stop.phase is not Phase.RUN:
                wait = limits.OUTAGE + limits.REQUEST if tasks.time_left() == inf else inf
                wait = wait if reachable else limits.REQUEST
                limit = min(limit, time.monotonic() + wait)
            if time.monotonic() > limit or tasks.time_left() <= 0:
                if reachable or engine.run.died:
                    why = because(Why.UNFINISHED_BELOW, owner.process.pid)
                    return pending(engine.run, why, engine.access), False
                why = because(Why.LEFT_BELOW, owner.process.pid)
                return Verdict(engine.run, LockStatus("unchecked", why)), False
            await tasks.until(lambda: key in owner.verdicts, limits.POLL)
            self.follow(engine)
        return None, False

    def tend(self) -> None:
        """Pass our deadline on, and forget what no run of ours needs."""
        deadline = self._stop.times.finish
        in_use = {inner for inners in self._owners.values() for inner in inners}
        followed = {engine.run.key for engine in self._owners}
        for process, inner in list(self._all.items()):
            if deadline < inner.deadline:
                inner.deadline = deadline
                inner.send("deadline", deadline - time.monotonic() - limits.MOMENT)
            gone = inner not in in_use and not inner.check_alive()
            for key in inner.verdicts.keys() - followed:
                if verdict := inner.verdicts.pop(key):  # its run was recovered, or too brief to see
                    speak = verdict.is_news and not inner.shares_our_log
                    tasks.post(VerdictReached(key, verdict, speak))
            # Its life file has to stay locked for as long as an engine of its lives.
            if gone and not any(tree.alive(Process(*run[:2])) for run in inner.news.values()):
                del self._all[process]
                for fd in inner.channel.received_fds if inner.channel else ():
                    os.close(fd)

    def _take_over(self, engine: Engine, owner: Inner) -> None:
        key = engine.run.key
        del self._owners[engine][0]
        engine.owned = not self._owners[engine]
        engine.policy = stricter(engine.policy, owner.policy)
        if owner.same_user and key in owner.news:
            if owner.store and not engine.inherited:
                path, name, fd = owner.store
                engine.inherited = path, name, fd and os.dup(fd)
        elif key not in owner.verdicts and (engine.run.ended or owner.store or not owner.channel):
            # It may have released the lock, or have left a record that a recovery will act on.
            engine.note(contested=True)

    def _call(self, process: Process, command_group: int | None) -> Inner | None:
        line, info = sockets.call(process.pid, sockets.NESTING), host.look(process.pid)
        if not line and not (info and tree.is_tfinit(info)):
            return None
        channel = Channel(line.detach()) if line else None
        inner = self._all[process] = Inner(process, channel, command_group, self._stop)
        if inner.channel:
            tasks.start(inner.channel.listen(inner.on_message), "service")
        return inner

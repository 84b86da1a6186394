"""Tfinits above us: their requests, and our news for them. ``below.py`` is their side."""

import os
import time
from collections.abc import Mapping
from typing import Any

from tfinit.core import limits
from tfinit.core.events import Signal
from tfinit.core.options import HOOK_MARK
from tfinit.core.run import Run
from tfinit.core.settings import Policy
from tfinit.core.stop import Action, Do, Stop
from tfinit.core.verdict import Verdict
from tfinit.engines.engine import Engine
from tfinit.engines.tracker import Tracker
from tfinit.records.format import run_to_json, verdict_to_json
from tfinit.records.store import Store
from tfinit.system import host, sockets, tasks, tree
from tfinit.system.channel import Channel

REMEMBERED = 100  # verdicts, for one that asks late


class TfinitsAbove:
    def __init__(self, tracker: Tracker, stop: Stop) -> None:
        self.pids: dict[Channel, int] = {}
        self._tracker, self._stop = tracker, stop
        self._settled: dict[str, Verdict] = {}
        self._have_called: set[int] = set()
        tracker.steps.on_hold = self._tell_held

    def tell(self, run: Run, policy: Policy, store: Store | None) -> list[int]:
        """Returns the pids of those that got the news, and so hold the store's life file."""
        where, fd = ((store.path, store.owner), store.fd) if store else (None, None)
        news = "news", run_to_json(run), policy, where
        return [pid for outer, pid in self.pids.items() if outer.send(*news, fd=fd)]

    def tell_heard(self, heard: Signal) -> None:
        """They have no canary of their own beside a shielded engine."""
        for outer in self.pids:
            outer.send("heard", os.getpgrp(), *heard)

    def tell_signalled(self, received: Signal) -> None:
        """In a session of our own, our front is all that shows them a signal to their group."""
        for outer in self.pids if os.getsid(0) == os.getpid() else ():
            outer.send("signalled", tree.group_of(os.getppid()), received.number)

    def _tell_held(self, engine: Engine) -> None:
        seconds = engine.held_until - time.monotonic()
        for outer in self.pids:
            outer.send("held", engine.run.key, engine.awaited, seconds)

    def tell_verdict(self, key: str, verdict: Verdict) -> None:
        self._settled[key] = verdict
        if len(self._settled) > REMEMBERED:
            del self._settled[next(iter(self._settled))]
        for outer in self.pids:
            outer.send("verdict", key, verdict_to_json(verdict))

    def _worth_telling(self) -> dict[str, Verdict]:
        """What one that has not called so far has missed. A recovered run goes by its ID."""
        return {key: it for key, it in self._settled.items() if it.is_news or key == it.run.id}

    def part(self, environ: Mapping[str, str]) -> None:
        """They call only if they see our engine, which can live between two of their looks."""
        is_hook = HOOK_MARK in environ  # they pass over a hook's runs on purpose
        missed = {} if is_hook else self._worth_telling()
        above = tree.tfinits_above() if missed else ()
        for pid in {outer.pid for outer in above} - self._have_called:
            for key, verdict in missed.items():
                speak = verdict.is_news and not tree.shares_our_log(pid)
                sockets.tell(pid, sockets.UNASKED, "verdict", key, verdict_to_json(verdict), speak)

    async def serve(self, fd: int) -> bool:
        """Until it hangs up. True if it has died; one that has only had a fault hangs up too."""
        outer = Channel(fd)
        self.pids[outer] = sockets.peer(outer.end)[0]
        self._have_called.add(self.pids[outer])
        info = host.look(self.pids[outer])
        for key, verdict in self._worth_telling().items():
            outer.send("verdict", key, verdict_to_json(verdict))
        await outer.listen(lambda *message: self._on_message(outer, *message))
        del self.pids[outer]
        await tasks.pause(limits.ANSWER)
        return info is not None and not tree.may_live(info.process)

    def _on_message(self, outer: Channel, kind: str, *details: Any) -> None:
        if kind == "deadline":
            self._stop.limit(time.monotonic() + details[0])
            return
        key, followed = details[0], self._tracker.following.by_key
        if key not in followed:
            self._tracker.look()
        if kind == "step" and key in followed:
            outer.send("took", *details)
            self._tracker.steps.take([Action(Do[details[1]], key)])
        elif kind == "ask" and key not in followed:
            verdict = self._settled.get(key)
            outer.send("verdict", key, verdict and verdict_to_json(verdict))

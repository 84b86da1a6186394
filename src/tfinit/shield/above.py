"""Tfinits above us: their requests, and our news for them. ``watch/inner.py`` is their side."""

import os
import time
from typing import Any

from tfinit.core.events import DeadlineGiven, Signal
from tfinit.core.run import Run
from tfinit.core.run_events import OuterJoined, OuterLeft, OuterSettings, OuterUsesLeases
from tfinit.core.settings import Policy
from tfinit.core.stop import Do
from tfinit.core.verdict import Verdict
from tfinit.engines.tracker import Tracker
from tfinit.records.format import run_to_json, verdict_to_json
from tfinit.records.store import Store
from tfinit.system import host, sockets, tasks, tree
from tfinit.system.channel import Channel

REMEMBERED = 100  # verdicts, for one that asks late
TO_DIE = 0.2  # after its descriptors are closed


class Outers:
    def __init__(self, tracker: Tracker) -> None:
        self.pids: dict[Channel, int] = {}
        self._tracker = tracker
        self._settled: dict[str, Verdict] = {}
        self._untold: list[str] = []  # runs that we recovered before anybody had called

    def tell(self, run: Run, policy: Policy, store: Store | None) -> list[int]:
        """Returns the pids of those that got the news, and so hold the store's life file."""
        where, fd = ((store.path, store.owner), store.fd) if store else (None, None)
        news = "news", run_to_json(run), policy, where
        return [pid for outer, pid in self.pids.items() if outer.send(*news, fd=fd)]

    def tell_heard(self, heard: Signal) -> None:
        """They post no canary beside a shielded engine."""
        for outer in self.pids:
            outer.send("heard", os.getpgrp(), *heard)

    def tell_verdict(self, key: str, verdict: Verdict) -> None:
        self._settled[key] = verdict
        if len(self._settled) > REMEMBERED:
            del self._settled[next(iter(self._settled))]
        for outer in self.pids:
            outer.send("verdict", key, verdict_to_json(verdict))

    def tell_recovered(self, key: str, verdict: Verdict) -> None:
        self.tell_verdict(key, verdict)
        if not self.pids:
            self._untold = [*self._untold[-REMEMBERED:], key]

    async def serve(self, fd: int) -> None:
        outer = Channel(fd)
        self.pids[outer] = sockets.peer(outer.end)[0]
        info = host.look(self.pids[outer])
        for key in filter(self._settled.__contains__, self._untold):
            outer.send("verdict", key, verdict_to_json(self._settled[key]))
        await outer.listen(lambda *message: self._on_message(outer, *message))
        del self.pids[outer]
        await tasks.pause(TO_DIE)
        if info and not tree.may_live(info.process):  # one that has failed hangs up too
            tasks.post(OuterLeft())

    def _on_message(self, outer: Channel, kind: str, *details: Any) -> None:
        if kind == "settings":
            tasks.post(OuterJoined(*details))
        elif kind == "leases":
            tasks.post(OuterUsesLeases())
        elif kind == "more settings":
            tasks.post(OuterSettings(*details[:4]))
        elif kind == "deadline":
            tasks.post(DeadlineGiven(time.monotonic() + details[0]))
        elif kind == "step" and self._tracker.follows(details[0]):
            outer.send("took", *details)
            for say in self._tracker.take([(Do[details[1]], details[0])]):
                say()
        elif kind == "ask" and not self._tracker.follows(details[0]):
            verdict = self._settled.get(details[0])
            outer.send("verdict", details[0], verdict and verdict_to_json(verdict))

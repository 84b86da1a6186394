"""Keeping scripts from their next step while the command's signal is held back.

The processes above an engine get SIGSTOP. So they neither act on its failure nor close what they
set up for it, such as a tunnel. Once the locks are settled they get their signal and SIGCONT, which
to them is as if the signal had only just been sent.
"""

import os
import signal
import time
from collections.abc import Collection, Sequence
from math import inf

from tfinit.core.process import Process, ProcessInfo
from tfinit.core.stop import Phase, Stop
from tfinit.engines.engine import Engine
from tfinit.engines.resume import GAP, resume_all, send, start_guard
from tfinit.engines.scripts import (
    Paused,
    is_tfinit,
    may_pause,
    may_read,
    outputs_of,
    signals_for,
    subshells,
    without,
)
from tfinit.system import host, tasks, tree
from tfinit.system.portable import attempt

BLOCKED_FOR = 0.3


class Pauses:
    def __init__(self) -> None:
        self._paused: dict[Process, Paused] = {}
        self._stopped: list[Paused] = []  # those of them that have to stay so, parents first
        self._guards: list[int] = []
        self._blocked_since = inf

    def pause_above(
        self, engines: Collection[Engine], walk: Sequence[ProcessInfo], stop: Stop, number: int
    ) -> None:
        """``number`` is the signal that is held back."""
        by_pid, new = {info.process.pid: info for info in walk}, dict[Process, Paused]()
        for engine in engines:
            chain, parent = [], engine.parent
            while parent > 1 and (info := by_pid.get(parent)) and info not in chain:
                chain.append(info)
                parent = info.parent
            outputs = outputs_of(engine, chain)
            for depth, info in enumerate(reversed(chain)):
                known, above = self._paused | new, by_pid.get(info.parent)
                if info.process in known or is_tfinit(info):
                    continue
                leader = above if above and above.name in tree.FOLLOWERS else None
                if may_pause(info, engine, outputs) and (not leader or leader.process in known):
                    signals, reads = signals_for(info, number), may_read(info, outputs)
                    tied = known[leader.process] if leader else None
                    turn, reads = (tied.turn, reads or tied.reads) if tied else (depth, reads)
                    new[info.process] = Paused(info, depth, turn, signals, reads)
                elif stop.phase is Phase.DRAIN:
                    break  # a server's job, or a provisioner, may yet end well
        if new:
            # These have to go on reading, but must not get to the end of their input.
            later = [Paused(one, 0, 0, (signal.SIGTERM,), False) for one in subshells(new, walk)]
            paused, until = [*new.values(), *later], stop.times.finish
            self._guards.append(start_guard(paused, engines, until))
            self._paused = {one.info.process: one for one in later} | self._paused | new
            self._stopped += sorted(new.values(), key=lambda one: one.depth)
            self.keep()

    def keep(self) -> None:
        """Again and again, since systemd and `timeout` follow their SIGTERM with SIGCONT."""
        stopped = {paused.info for paused in self._stopped}
        for paused in self._stopped:
            send(paused.info.process, signal.SIGSTOP)
        for paused in self._paused.values():  # nor may one that was relieved stop by itself
            if paused.info.name in tree.FOLLOWERS and paused.info not in stopped:
                send(paused.info.process, signal.SIGCONT)

    def relieve(self, engines: Collection[Engine]) -> None:
        """The state comes first: if an engine cannot write, those that may read it go on."""
        readers = [paused for paused in self._stopped if paused.reads]
        if not readers or not any(map(_cannot_write, engines)):
            self._blocked_since = inf
        elif self._blocked_since == inf:
            self._blocked_since = time.monotonic()
        elif time.monotonic() > self._blocked_since + BLOCKED_FOR:
            for paused in reversed(readers):
                self._stopped.remove(paused)
                if paused.info.parent == os.getpid():  # or the command would get its signal twice
                    self._paused[paused.info.process] = paused._replace(signals=paused.signals[1:])
                send(paused.info.process, signal.SIGCONT)

    async def resume(self, heard: int | None) -> None:
        """``heard`` is a signal that went to the whole group, and must not run a trap again."""
        paused = [without(one, heard) for one in self._paused.values()]
        guards = self._guards
        self._paused, self._stopped, self._guards = {}, [], []
        try:
            for _ in resume_all(paused):
                await tasks.pause(GAP)
            for guard in guards:
                attempt(os.write, guard, b".")
        finally:
            for guard in guards:
                os.close(guard)


def _cannot_write(engine: Engine) -> bool:
    return any(pipe.full for pipe in engine.pipes) or bool(host.is_writing(engine.process.pid))

"""Keeping scripts from their next step while the command's signal is held back.

The processes above an engine get SIGSTOP. So they neither act on its failure nor close what they
set up for it, such as a tunnel. Once the locks are settled they get their signal and SIGCONT, which
to them is as if the signal had only just been sent.

A server or a controller is not paused. Behind the shield its front is, so that the engine seems to
end only after the signal has come.
"""

import os
import signal
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from math import inf

from tfinit.core import limits
from tfinit.core.process import Process, ProcessInfo
from tfinit.core.stop import STOP_SIGNALS, Phase, Stop
from tfinit.engines import names, scripts
from tfinit.engines.engine import Engine
from tfinit.engines.scripts import Paused
from tfinit.system import attempt, host, spawn, tasks, tree
from tfinit.system.channel import Channel, fork_with_line


class Pauses:
    def __init__(self) -> None:
        self._paused: dict[Process, Paused] = {}
        self._stopped: list[Paused] = []  # those of them that have to stay so, parents first
        self._awaiting_signal: set[Process] = set()  # these may go on once they have it
        self._guards: list[Channel] = []
        self._blocked_since = inf

    async def pause_above(
        self, engines: list[Engine], walk: Sequence[ProcessInfo], stop: Stop, number: int
    ) -> None:
        """``number`` is the signal that is held back."""
        by_pid, new = {info.process.pid: info for info in walk}, dict[Process, Paused]()
        later: dict[Process, Paused] = {}  # these run on, and only get their signal at the end
        for engine in engines:
            chain = scripts.chain_above(engine, walk)
            outputs = scripts.outputs_of(engine, chain)
            for depth, info in enumerate(chain):
                known, above = self._paused | new | later, by_pid.get(info.parent)
                is_front = (
                    above and _just_waits(above) and names.is_shield(info, stop.settings.engines)
                )
                if is_front and info.process not in known:
                    # It is resumed last, since it passes SIGCONT on to a wrapper behind it.
                    new[info.process] = Paused(info, depth, len(chain), (), False)
                if info.process in known or tree.is_tfinit(info):
                    continue
                leader = above if above and above.name in tree.FOLLOWERS else None
                follows_paused = not leader or leader.process in known
                has_next_step = scripts.has_next_step(info, engine)
                if follows_paused and has_next_step and scripts.may_pause(info, engine, outputs):
                    signals = await scripts.signals_for(info, number)
                    reads = scripts.may_read(info, outputs)
                    tied = known[leader.process] if leader else None
                    turn, reads = (tied.turn, reads or tied.reads) if tied else (depth, reads)
                    new[info.process] = Paused(info, depth, turn, signals, reads)
                elif stop.phase is Phase.DRAIN:
                    break  # a server's job, or a provisioner, may yet end well
                elif has_next_step and above and _passes_nothing_on(above, number):
                    later[info.process] = Paused(info, 0, 0, (signal.SIGTERM,), False)
        if new or later:
            # These have to go on reading, but must not get to the end of their input.
            for info in scripts.subshells(new, walk):
                later[info.process] = Paused(info, 0, 0, (signal.SIGTERM,), False)
            paused, until = [*new.values(), *later.values()], stop.times.finish
            self._guards.append(await _start_guard(paused, engines, until))
            self._paused = later | self._paused | new
            self._stopped += sorted(new.values(), key=lambda one: one.depth)
            self.keep()

    def keep(self) -> None:
        """Call it often, since systemd and `timeout` follow their SIGTERM with SIGCONT."""
        stopped = {paused.info for paused in self._stopped}
        for paused in self._stopped:
            _send(paused.info.process, signal.SIGSTOP)
        # A parent such as sudo stops itself when its child is stopped, even after ``relieve``.
        for paused in self._paused.values():
            if paused.info.name in tree.FOLLOWERS and paused.info not in stopped:
                _send(paused.info.process, signal.SIGCONT)

    def relieve(self, engines: Collection[Engine]) -> None:
        """The state comes first: those go on that an engine may be calling, or writing to."""
        self.wake_signalled()
        readers = [paused for paused in self._stopped if paused.reads]
        if not readers or not any(map(_cannot_write, engines)):
            self._blocked_since = inf
        elif self._blocked_since == inf:
            self._blocked_since = time.monotonic()
        is_blocked = time.monotonic() > self._blocked_since + limits.ANSWER
        for paused in reversed(readers):
            if is_blocked or "now" in scripts.uses_of(paused.info.process.pid):
                self._stopped.remove(paused)
                if paused.info.parent == os.getpid():  # or the command would get its signal twice
                    self._paused[paused.info.process] = paused._replace(signals=paused.signals[1:])
                _send(paused.info.process, signal.SIGCONT)

    async def wake(self, chosen: Collection[Process], heard: int | None) -> list[Paused]:
        """Resume the command, and the others once a signal has reached them. Returns the first."""
        self._awaiting_signal = set(chosen)
        first = [one for one in self._stopped if one.info.process in chosen]
        first = [one for one in first if not one.depth or heard]
        self.let_go([one.info.process for one in first])
        for _ in _resume_all([scripts.without(one, heard) for one in first]):
            await tasks.pause(limits.POLL)
        return first

    def wake_signalled(self) -> None:
        for process in self._awaiting_signal & self._paused.keys():
            if any(host.has_pending(process.pid, number) for number in STOP_SIGNALS):
                self.let_go([process])
                _send(process, signal.SIGCONT)

    def let_go(self, chosen: Collection[Process]) -> None:
        """They have had their signal, or will get it from another."""
        self._stopped = [one for one in self._stopped if one.info.process not in chosen]
        self._paused = {
            process: it for process, it in self._paused.items() if process not in chosen
        }
        for guard in self._guards:
            guard.send("signalled", *(process.pid for process in chosen))

    def pause_again(self, woken: Sequence[Paused]) -> None:
        again = [paused._replace(signals=()) for paused in woken]
        self._stopped, self._awaiting_signal = again + self._stopped, set()
        self._paused |= {paused.info.process: paused for paused in again}
        self.keep()

    async def resume(self, heard: int | None) -> None:
        """``heard`` is a signal that went to the whole group, and must not run a trap again."""
        paused = [scripts.without(one, heard) for one in self._paused.values()]
        guards = self._guards
        self._paused, self._stopped, self._guards = {}, [], []
        try:
            for _ in _resume_all(paused):
                await tasks.pause(limits.POLL)
            for guard in guards:
                guard.send("dismissed")
        finally:
            for guard in guards:
                guard.end.close()


def _just_waits(parent: ProcessInfo) -> bool:
    """Whether it sits out its child's pause. A shell with job control would take its next step."""
    is_alert = scripts.runs_scripts(parent) or parent.name in tree.FOLLOWERS
    return not is_alert and not tree.is_tfinit(parent)


def _passes_nothing_on(parent: ProcessInfo, number: int) -> bool:
    return host.reacts_to(parent.process.pid, number) == "default" and not tree.is_tfinit(parent)


def _cannot_write(engine: Engine) -> bool:
    return any(pipe.full for pipe in engine.pipes) or bool(host.is_writing(engine.process.pid))


def _resume_all(paused: Sequence[Paused]) -> Iterator[None]:
    """Parents first. Yields where a gap is due."""
    for turn in sorted({one.turn for one in paused}):
        level = sorted((one for one in paused if one.turn == turn), key=lambda one: -one.depth)
        for _ in range(round(limits.LONGEST_SIGNAL_SPREAD / limits.POLL)):
            if not any(map(_awaits_parent, level)):
                break
            yield
        for one in level:
            for number in (*one.signals, signal.SIGCONT):
                _send(one.info.process, number)
    followers = [one.info.process for one in paused if one.info.name in tree.FOLLOWERS]
    for _ in range(4) if followers else ():  # they may yet stop, on late news of their child
        yield
        for follower in followers:
            _send(follower, signal.SIGCONT)


def _awaits_parent(paused: Paused) -> bool:
    """A signal that its parent passes on merges with ours only while it is still paused."""
    if paused.turn > paused.depth > 1:  # a front, whose caller may get its signal only from another
        front = host.look(paused.info.process.pid)
        return front is not None and front.parent == paused.info.parent
    if not paused.signals or paused.turn != paused.depth:
        return False
    (pid, _), parent, number = paused.info.process, paused.info.parent, paused.signals[-1]
    now = host.look(pid)
    if not paused.depth or not now or now.parent != parent or host.has_pending(pid, number):
        return False
    return host.reacts_to(pid, number) == "catch"


def _send(process: Process, number: int) -> None:
    if tree.may_live(process):
        attempt(os.kill, process.pid, number)


async def _start_guard(paused: Sequence[Paused], engines: list[Engine], until: float) -> Channel:
    """A helper that resumes them if we end first."""
    pid, line = fork_with_line(partial(_guard, paused, engines, until))
    tasks.helpers()[pid] = []
    if _groups(paused):  # its children have to be in those groups before anything is paused
        await tasks.until(seconds=limits.SLOW_ANSWER, fd=line.fd)
    return line


def _groups(paused: Sequence[Paused]) -> set[int]:
    """The groups that could be orphaned. The one that leads the session already is."""
    return {tree.group_of(one.info.process.pid) or 0 for one in paused} - {0, os.getsid(0)}


def _just_dies(paused: Paused) -> bool:
    """Any other process may pass its signal on to the engine, kill it, or close its tunnel."""
    reactions = {host.reacts_to(paused.info.process.pid, number) for number in paused.signals}
    return scripts.runs_scripts(paused.info) and "default" in reactions


def _guard(paused: Sequence[Paused], engines: list[Engine], until: float, line: Channel) -> None:
    spawn.close_all_but([line.fd])
    host.retitle("canary")
    os.setpgid(0, 0)
    # A group with a paused member gets SIGHUP when its last link to the session ends, and that
    # kills an engine. A child of ours in each group is such a link.
    reader, writer = os.pipe()
    links = {group: spawn.fork(partial(_wait_for_end, reader, writer)) for group in _groups(paused)}
    for group, link in links.items():
        attempt(os.setpgid, link, group)
    line.send("ready")
    is_dismissed = False
    while line.open and not is_dismissed:
        for word, *pids in line.receive(limits.FOREVER):
            is_dismissed |= word == "dismissed"
            paused = [
                it._replace(signals=()) if it.info.process.pid in pids else it for it in paused
            ]
    if not is_dismissed:
        try:
            _wait_until_harmless(paused, engines, until)
        finally:
            for _ in _resume_all(paused):
                time.sleep(limits.POLL)
    os.close(writer)
    for link in links.values():
        os.waitpid(link, 0)


def _wait_until_harmless(paused: Sequence[Paused], engines: Collection[Engine], end: float) -> None:
    time.sleep(limits.ANSWER)  # the kubelet has to see a preStop hook return before they end
    end = 0 if all(map(_just_dies, paused)) else min(end, time.monotonic() + limits.SLOWEST_STOP)
    linger = min(end, time.monotonic() + limits.TERM_AFTER_PRESTOP)
    terms = [(one.info.process.pid, signal.SIGTERM) for one in paused]
    while time.monotonic() < linger and not any(host.has_pending(*term) for term in terms):
        time.sleep(limits.POLL)
    while time.monotonic() < end and any(tree.alive(one.process) for one in engines):
        is_blocked = any(host.is_writing(one.process.pid) is not False for one in engines)
        for one in reversed(paused) if is_blocked else ():
            if one.reads:
                _send(one.info.process, signal.SIGCONT)
        time.sleep(limits.POLL)


def _wait_for_end(reader: int, writer: int) -> None:
    os.close(writer)
    os.read(reader, 1)

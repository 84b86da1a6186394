"""Resuming paused scripts, and the helper that does so if tfinit ends first."""

import os
import select
import signal
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from tfinit.core.budget import LONGEST_STOP
from tfinit.core.process import Process
from tfinit.core.stop import LINGER
from tfinit.engines.engine import Engine
from tfinit.engines.scripts import Paused, runs_scripts
from tfinit.system import host, tasks, tree
from tfinit.system.portable import attempt, is_ready
from tfinit.system.spawn import close_all_but, fork

GAP = 0.025
FOR_PARENT = 1.0  # to pass its signal on, so that the child gets that and ours as one
AFTER_OUR_END = 0.3  # for a preStop hook to be seen to return
TO_START = 0.5


def resume_all(paused: Sequence[Paused]) -> Iterator[None]:
    """Parents first. Yields where a gap is due."""
    for turn in sorted({one.turn for one in paused}):
        level = sorted((one for one in paused if one.turn == turn), key=lambda one: -one.depth)
        for _ in range(round(FOR_PARENT / GAP)):
            if not any(map(_awaits_parent, level)):
                break
            yield
        for one in level:
            for number in (*one.signals, signal.SIGCONT):
                send(one.info.process, number)
    followers = [one.info.process for one in paused if one.info.name in tree.FOLLOWERS]
    for _ in range(4) if followers else ():  # they may yet act on old news of their child's stop
        yield
        for follower in followers:
            send(follower, signal.SIGCONT)


def _awaits_parent(paused: Paused) -> bool:
    """If its parent passes a signal on after ours, its trap runs twice. While paused, once."""
    if not paused.signals or paused.turn != paused.depth:
        return False
    (pid, _), parent, number = paused.info.process, paused.info.parent, paused.signals[-1]
    now = host.look(pid)
    if not paused.depth or not now or now.parent != parent or host.has_pending(pid, number):
        return False
    return host.reacts_to(pid, number) == "catch"


def send(process: Process, number: int) -> None:
    if tree.may_live(process):
        attempt(os.kill, process.pid, number)


def start_guard(paused: Sequence[Paused], engines: Collection[Engine], until: float) -> int:
    """A helper that resumes them if we end first. A byte on the descriptor dismisses it."""
    ours, theirs = socket.socketpair()
    with theirs:
        tasks.helpers()[fork(partial(_guard, paused, engines, until, theirs.fileno()))] = []
    if _groups(paused):  # its links have to be in place before anything is paused
        is_ready(ours.fileno(), select.POLLIN, TO_START)
    return ours.detach()


def _groups(paused: Sequence[Paused]) -> set[int]:
    """Those that could be orphaned. The one that leads the session is so already."""
    return {tree.group_of(one.info.process.pid) or 0 for one in paused} - {0, os.getsid(0)}


def _just_dies(paused: Paused) -> bool:
    """Any other may pass its signal on to the engine, kill it, or close its tunnel."""
    reactions = {host.reacts_to(paused.info.process.pid, number) for number in paused.signals}
    return runs_scripts(paused.info) and "default" in reactions


def _guard(paused: Sequence[Paused], engines: Collection[Engine], until: float, fd: int) -> None:
    close_all_but([fd])
    host.retitle("canary")
    os.setpgid(0, 0)
    # A group with a paused member gets SIGHUP when its last link to the session ends, and that
    # kills an engine. A child of ours in each group is such a link.
    reader, writer = os.pipe()
    links = {group: fork(partial(_wait_for_end, reader, writer)) for group in _groups(paused)}
    for group, link in links.items():
        attempt(os.setpgid, link, group)
    attempt(os.write, fd, b".")
    if not attempt(os.read, fd, 1):
        try:
            _wait_until_harmless(paused, engines, until)
        finally:
            for _ in resume_all(paused):
                time.sleep(GAP)
    os.close(writer)
    for link in links.values():
        os.waitpid(link, 0)


def _wait_until_harmless(paused: Sequence[Paused], engines: Collection[Engine], end: float) -> None:
    time.sleep(AFTER_OUR_END)
    end = 0 if all(map(_just_dies, paused)) else min(end, time.monotonic() + LONGEST_STOP)
    linger = min(end, time.monotonic() + LINGER)  # for the SIGTERM after a preStop hook
    while time.monotonic() < linger and not any(map(_has_signal, paused)):
        time.sleep(GAP)
    while time.monotonic() < end and any(tree.alive(one.process) for one in engines):
        is_blocked = any(host.is_writing(one.process.pid) is not False for one in engines)
        for one in reversed(paused) if is_blocked else ():
            if one.reads:
                send(one.info.process, signal.SIGCONT)
        time.sleep(GAP)


def _has_signal(paused: Paused) -> bool:
    return host.has_pending(paused.info.process.pid, signal.SIGTERM)


def _wait_for_end(reader: int, writer: int) -> None:
    os.close(writer)
    os.read(reader, 1)

"""The shield's front: the pid that the caller knows, and may signal or kill.

It passes signals to the keeper, and ends as the engine ended. It holds the reading end of the
engine's output too, so that the engine survives the keeper.
"""

import _socket  # `socket` itself would take the front a quarter of a megabyte
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tfinit.core.events import Signal
from tfinit.core.stop import STOP_SIGNALS
from tfinit.engines import names
from tfinit.init.command import JOB_STOPS, stop_ourselves
from tfinit.system import host, log, tree
from tfinit.system.portable import attempt, readable, terminal_group
from tfinit.system.spawn import exit_code, fork
from tfinit.system.taps import Tap

# What the keeper says on the line between the two: a word and a number. The front says only
# which stop signals came from the keyboard, a byte for each.
STARTED, ENDED, DONE = b"started", b"ended", b"done"


class NoKeeper(Exception):
    """Nothing has been started."""


def is_in_group_of(tfinit: int) -> bool:
    """Whether we are still in the process group that this tfinit started its command in."""
    leader = host.look(os.getpgrp())
    return os.getpgrp() == tree.group_of(tfinit) or bool(leader and leader.parent == tfinit)


def shield(taps: list[Tap], keep: Callable[[int], int], stays_in_group: bool) -> int:
    """``keep`` is the keeper's work, given its end of the line. Returns the exit code."""
    if os.getpid() == 1:  # nothing could outlive us
        return keep(-1)
    foreground = terminal_group()
    at_terminal = foreground is not None and (foreground == os.getpgrp() or os.isatty(0))
    ours, theirs = (end.detach() for end in _socket.socketpair())

    def keeper() -> int:
        os.close(ours)
        if not (at_terminal or stays_in_group):
            os.setsid()
        return keep(theirs)

    host.adopt_orphans()
    # If it is ignored, exit codes are lost. The keeper already knows what the engine is to get.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        pid = fork(keeper)
    except OSError as error:
        raise NoKeeper(f"the keeper could not be started ({error.strerror})") from None
    os.close(theirs)
    for tap in taps:
        tap.close_inlet()
    return Front(pid, ours, taps).run()


class Front:
    def __init__(self, keeper: int, line: int, taps: list[Tap]) -> None:
        self._keeper, self._line, self._taps = keeper, line, taps
        self._keeper_status: int | None = None
        self._news: dict[bytes, int] = {}
        self._copying = False

    def run(self) -> int:
        signals, childless = host.open_signals(), False
        while self._line >= 0 or not (childless or self._is_over()):
            if self._line in readable([signals, self._line]):
                self._listen()
            for received in host.read_signals(signals):
                if received.number != signal.SIGCHLD:
                    self._pass_on(received)
            # Not before its last words, which say whose status to look for.
            childless = self._reap(-1 if self._line < 0 else self._keeper)
        for tap in self._taps if self._copying else ():
            tap.finish()
            tap.spool.wait_until_below(1)
        for tap in self._taps:
            tap.leave_behind()
        return self._end()

    def _is_over(self) -> bool:
        if self._keeper_status is None:
            return False
        has_engine = STARTED in self._news and ENDED not in self._news
        return os.WIFEXITED(self._keeper_status) or not has_engine

    def _listen(self) -> None:
        words = (attempt(os.read, self._line, 4096) or b"").split()
        self._news |= zip(words[::2], map(int, words[1::2]), strict=True)
        if not words:
            self._line = -1
            self._copying = DONE not in self._news
            for tap in self._taps if self._copying else ():
                tap.start()

    def _pass_on(self, received: Signal) -> None:
        if self._keeper_status is None:
            if received.keyboard and received.number in STOP_SIGNALS:
                attempt(os.write, self._line, bytes([received.number]))  # it may have its own
            elif not (received.keyboard and tree.group_of(self._keeper) == os.getpgrp()):
                attempt(os.kill, self._keeper, received.number)
        elif received.number in STOP_SIGNALS and not self._is_over():
            started = host.look(self._news[STARTED])
            # An engine below a wrapper has had its interrupt from the keeper's canary.
            if not started or names.engines_among(tree.below(started.process.pid), ()):
                return
            if host.count_interrupt(started.process, 1) and not received.keyboard:
                tree.send(started.process, signal.SIGINT)

    def _reap(self, which: int) -> bool:
        """True if no such child is left."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(which, os.WNOHANG | os.WUNTRACED))[0]:
                self._on_status(*child)
            return False
        return True

    def _on_status(self, pid: int, status: int) -> None:
        if pid not in (self._keeper, self._news.get(STARTED)):
            return
        if os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) in JOB_STOPS:
                stop_ourselves(os.WSTOPSIG(status), os.getpid())
        elif pid == self._keeper:
            self._keeper_status = status
        else:
            self._news[ENDED] = status

    def _end(self) -> int:
        keeper = self._keeper_status or 0
        status = self._news.get(ENDED, keeper)
        if os.WIFSIGNALED(keeper):
            log.warning(
                "keeper_killed",
                "the shield's keeper was killed, and the engine has ended. Unless a tfinit above "
                "it reports on this run, check the lock and the state",
            )
        elif exit_code(status) != exit_code(keeper):
            status = keeper
        if os.WIFSIGNALED(status):
            _die_of(os.WTERMSIG(status))
        return exit_code(status)


def _die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)

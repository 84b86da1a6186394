"""The shield's front: the pid that the caller knows, and may signal or kill.

It passes signals to the keeper, and ends as the engine ended. It holds the reading end of the
engine's output too, so that the engine survives the keeper.
"""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Literal, NoReturn

from tfinit.core.events import Signal
from tfinit.core.stop import STOP_SIGNALS
from tfinit.engines import names
from tfinit.system import attempt, host, log, spawn, tree
from tfinit.system.channel import Channel, fork_with_line
from tfinit.system.posix import JOB_STOPS, readable, stop_ourselves, terminal_group
from tfinit.system.taps import Tap

# The keeper sends each of these with a number. The front sends only "key", with a signal's number.
Word = Literal["started", "ended", "done"]


class NoKeeper(Exception):
    """Nothing has been started."""


def belongs_with(tfinit: int) -> bool:
    """Whether we are in the foreground, and in the group that this tfinit started its command in.

    A shell shows a background job only by having it ignore SIGINT. The shell's trap may run while
    that job works, and signal the whole group, as `kill 0` does.
    """
    line = takewhile(lambda one: one.process.pid != tfinit, tree.ancestors(os.getpid()))
    is_deaf = any(host.reacts_to(one.process.pid, signal.SIGINT) == "ignore" for one in line)
    if is_deaf and host.reacts_to(tfinit, signal.SIGINT) != "ignore":
        return False
    leader = host.look(os.getpgrp())
    return os.getpgrp() == tree.group_of(tfinit) or bool(leader and leader.parent == tfinit)


def shield(taps: list[Tap], keep: Callable[[Channel | None], int], stays_in_group: bool) -> int:
    """``keep`` is the keeper's work, given its end of the line. Returns the exit code."""
    if os.getpid() == 1:  # nothing could outlive us
        return keep(None)
    foreground = terminal_group()
    at_terminal = foreground is not None and (foreground == os.getpgrp() or os.isatty(0))

    def keeper(line: Channel) -> int:
        if not (at_terminal or stays_in_group):
            os.setsid()
        with log.contained("start the keeper"):
            return keep(line)
        return 1

    host.adopt_orphans()
    # Exit codes are lost while SIGCHLD is ignored. The engine will still get the caller's setting.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        pid, line = fork_with_line(keeper)
    except OSError as error:
        raise NoKeeper(f"the keeper could not be started ({error.strerror})") from None
    for tap in taps:
        tap.close_inlet()
    return Front(pid, line, taps).run()


class Front:
    def __init__(self, keeper: int, line: Channel, taps: list[Tap]) -> None:
        self._keeper, self._line, self._taps = keeper, line, taps
        self._keeper_status: int | None = None
        self._news: dict[Word, int] = {}
        self._copying = False

    def run(self) -> int:
        signals, childless = host.open_signals(), False
        while self._line.open or not (childless or self._is_over()):
            if self._line.fd in readable([signals, self._line.fd if self._line.open else -1]):
                self._listen()
            for received in host.read_signals(signals):
                if received.number != signal.SIGCHLD:
                    self._pass_on(received)
            # No other child is reaped before the keeper has said which of them is the engine.
            childless = self._reap(self._keeper if self._line.open else -1)
        for tap in self._taps if self._copying else ():
            tap.finish()
            tap.spool.wait_until_below(1)
        for tap in self._taps:
            tap.leave_behind()
        return self._end()

    def _is_over(self) -> bool:
        if self._keeper_status is None:
            return False
        has_engine = "started" in self._news and "ended" not in self._news
        return os.WIFEXITED(self._keeper_status) or not has_engine

    def _listen(self) -> None:
        self._news |= dict(self._line.receive())
        if not self._line.open:
            self._copying = "done" not in self._news
            for tap in self._taps if self._copying else ():
                tap.start()

    def _pass_on(self, received: Signal) -> None:
        if self._keeper_status is None:
            if received.keyboard and received.number in STOP_SIGNALS:
                self._line.send("key", received.number)  # the terminal may have signalled it too
            elif not (received.keyboard and tree.group_of(self._keeper) == os.getpgrp()):
                attempt(os.kill, self._keeper, received.number)
        elif received.number in STOP_SIGNALS and not self._is_over():
            started = host.look(self._news["started"])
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
        if pid not in (self._keeper, self._news.get("started")):
            return
        if os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) in JOB_STOPS:
                stop_ourselves(os.WSTOPSIG(status), os.getpid())
        elif pid == self._keeper:
            self._keeper_status = status
        else:
            self._news["ended"] = status

    def _end(self) -> int:
        keeper = self._keeper_status or 0
        status = self._news.get("ended", keeper)
        if os.WIFSIGNALED(keeper):
            line = "the shield's keeper was killed, and the engine has ended. Unless a tfinit "
            line += "above it reports on this run, check the lock and the state"
            log.warning("keeper_killed", line)
        elif spawn.exit_code(status) != spawn.exit_code(keeper):
            status = keeper
        if os.WIFSIGNALED(status):
            _die_of(os.WTERMSIG(status))
        return spawn.exit_code(status)


def _die_of(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)

"""The command: starting it as if we were not there, passing signals on, and its exit code."""

import os
import signal
from collections.abc import Iterable, Mapping

from tfinit.core.events import Signal
from tfinit.core.hints import TYPE_CHECKING, Literal, NoReturn
from tfinit.system import host, log, tree
from tfinit.system.posix import JOB_STOPS, give_terminal, stop_ourselves, terminal_group
from tfinit.system.spawn import execute, exit_code, ignored_signals, spawn, start_failure_code

if TYPE_CHECKING:
    from tfinit.core.invocation import Invocation
    from tfinit.system.taps import Tap

REFUSED = 125


class Command:
    """Make it before the loop, which changes how we handle signals."""

    def __init__(
        self,
        argv: tuple[str, ...],
        env: Mapping[str, str],
        blocked: frozenset[int],  # the signal mask that we were started with
        asked: "Invocation | None" = None,  # if it goes by an engine's name
        own_group: bool = False,
    ) -> None:
        self.argv, self.env, self.blocked, self.asked = argv, env, blocked, asked
        self.file: str | None = None  # if not argv[0]
        self.is_front = False  # it is the shield, which sees to its engine itself
        self.taps: list[Tap] = []  # in front of its output
        self.uses_state = asked is not None and (asked.locking or asked.creates)
        self.creates = asked is not None and asked.creates  # unless its saved plan shows otherwise
        self.pid, self.group, self.own_group = 0, os.getpgrp(), own_group
        self.borrows_terminal = False  # its own group gets that only when it needs it
        self.code: int | None = None
        self.is_refused = False  # it is an apply that may not go ahead
        self.signalled = False  # since the stop began
        self.ignored = ignored_signals()
        # A closing terminal sends HUP straight to the engine, which dies of it unless it was
        # started with HUP ignored.
        exposed = asked is not None or terminal_group() is not None
        self._deafened = exposed and signal.SIGHUP not in self.ignored

    @property
    def alive(self) -> bool:
        return bool(self.pid) and self.code is None

    @property
    def state(self) -> Literal["waiting", "running", "ended"]:
        return "ended" if self.code is not None else "running" if self.pid else "waiting"

    def spare_keys(self) -> None:
        """Have Ctrl-C reach us and not it, so that we can hold it before its interrupt."""
        # Group 0 has its leader outside our PID namespace, and could not get the terminal back.
        if not self.own_group and self.group and terminal_group() == self.group:
            self.own_group = self.borrows_terminal = True

    @property
    def has_terminal(self) -> bool:
        return self.own_group and terminal_group() == self.group

    def take_terminal_back(self) -> None:
        if self.has_terminal:
            give_terminal(os.getpgrp())
            if self.borrows_terminal:  # a pager beside us has stopped if it wanted a key meanwhile
                os.killpg(0, signal.SIGCONT)

    def start(self) -> None:
        # An image blocks TERM for us with `env --block-signal`; that is not for the command.
        argv, blocked = self.argv, self.blocked - {signal.SIGTERM}
        foreground = self.has_terminal and not self.borrows_terminal

        def become() -> NoReturn:
            if self.own_group:
                os.setpgid(0, 0)
            if foreground:
                give_terminal(os.getpid())
            for tap in self.taps:
                for fd in tap.fds:
                    os.dup2(tap.inlet, fd)
            ignored = self.ignored | ({signal.SIGHUP} if self._deafened else set())
            execute(argv, self.env, blocked, ignored, self.file)

        try:
            self.pid = spawn(become)
        except OSError as error:
            log.error("cannot_run", f"cannot run {argv[0]!r}: {error.strerror}")
            self.code = start_failure_code(error)
            if foreground:
                give_terminal(self.group)
            return
        finally:
            for tap in self.taps:
                tap.close_inlet()
        if self.own_group:
            self.group = self.pid

    def refuse(self) -> None:
        self.is_refused = True
        if not self.pid:
            self.code = REFUSED

    def already_got(self, received: Signal) -> bool:
        """The terminal signals a whole group, so passing that on would double it."""
        return received.keyboard and host.knows_keyboard and tree.group_of(self.pid) == os.getpgrp()

    def as_heard(self, number: int) -> int:
        """The signal to send for ``number``: one that we made it ignore cannot end it."""
        deaf = number == signal.SIGHUP and self._deafened
        if deaf and host.reacts_to(self.pid, number) in ("ignore", None):
            return signal.SIGTERM
        return number

    def send(self, number: int, members: Iterable[int] | None = None) -> None:
        """Signal it; with -g its group, or just these members of the group."""
        if not self.alive:
            return
        takes_terminal = self.own_group and not self.borrows_terminal
        if number == signal.SIGCONT and takes_terminal and terminal_group() == os.getpgrp():
            give_terminal(self.group)
        targets = [self.pid]
        if takes_terminal or (self.own_group and number in (*JOB_STOPS, signal.SIGCONT)):
            targets = [-self.group]
            if members is not None:
                targets = [pid for pid in members if tree.group_of(pid) == self.group]
        for target in targets:
            try:
                os.kill(target, number)
            except PermissionError as error:
                log.fault("signal the command", error)
            except ProcessLookupError:
                pass

    def on_status(self, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self.code = REFUSED if self.is_refused else exit_code(status)
            self.take_terminal_back()
        elif (number := os.WSTOPSIG(status)) in JOB_STOPS and terminal_group() is not None:
            wants_terminal = self.borrows_terminal and number != signal.SIGTSTP
            if wants_terminal and terminal_group() in (os.getpgrp(), self.group):
                give_terminal(self.group)
                self.send(signal.SIGCONT)
            else:
                stop_ourselves(number, 0 if self.own_group else os.getpid())

"""The only loop: wait for an event, ask ``shutdown`` what follows, and carry that out.

Whatever has to do with engines is imported when the first one is found, so that a plain command
pays for none of it.
"""

import os
import signal
import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from tfinit import log
from tfinit.kubernetes.door import Door
from tfinit.process import system, tree
from tfinit.process.command import Command, Program
from tfinit.process.loop import Loop
from tfinit.process.portable import Received, Sight
from tfinit.process.tasks import Task, Tasks
from tfinit.runs import names, pace
from tfinit.settings import Settings, signal_name
from tfinit.shutdown import Action, Do, Phase, Shutdown, World

if TYPE_CHECKING:
    from tfinit.fleet import Fleet
    from tfinit.report import Ledger

TERM, INT = int(signal.SIGTERM), int(signal.SIGINT)
STOPS = {TERM, INT, int(signal.SIGHUP), int(signal.SIGQUIT)}
IMPATIENCE = 2.0  # a Ctrl-C this long after the last one is not part of the same burst


def descendants(helpers: Collection[int]) -> list[Sight]:
    return tree.below(os.getpid(), helpers)


class Supervisor:
    """With no ``program`` it only sees to the engines that ``find`` returns, and to its tasks."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        program: Program | None = None,
        find: Callable[[Collection[int]], list[Sight]] = descendants,
    ) -> None:
        self.settings, self.environ, self._find = settings, environ, find
        self.command = Command(program, settings.group) if program else None
        self.loop = Loop(self._on_signal)
        self.tasks = Tasks(self.loop)
        self.shutdown = Shutdown(settings)
        self.fleet: Fleet | None = None
        self.code_without_command: Callable[[], int] = lambda: 0
        self._pace = pace.Pace()
        self._door: Door | None = None
        self._sights: list[Sight] = []
        self._parent = 0  # the one whose death we have to poll for
        self._request = Received(TERM, keyboard=False)
        self._cause = ""  # of the stop, until it has been logged
        self._held = False  # the signal that began the stop has not taken effect on the command
        self._had_engines = False  # during the stop
        self._forced = False
        self._term_seen = False
        self._last_press = inf
        self._hook_result: dict[str, Any] | None = None

    @cached_property
    def ledger(self) -> "Ledger":
        from tfinit.kubernetes import termination
        from tfinit.report import Ledger

        ledger = Ledger()
        if termination.wanted():
            ledger.on_change = lambda: termination.write(ledger, self.reason, self.exit_code)
        return ledger

    def run(self) -> int:
        if self.command:
            self._become_init()
        self.loop.take_signals()  # a stop may have come while we were starting
        self._step()
        while self.shutdown.phase is not Phase.EXIT:
            self.loop.wait(min(self._pace.wake, self.tasks.wake, self.shutdown.wake))
            self._step()
        if self.fleet:
            with log.contained("clean up"):
                self.fleet.close()
        return self.exit_code or 0

    def _become_init(self) -> None:
        system.adopt_orphans()
        if not system.sees_processes:
            log.warning("/proc is not this PID namespace's, so no engine can be found")
        if self.settings.warn_reaped:
            self.loop.on_orphan = lambda pid: log.warning("reaped an orphan", pid=pid)
        with log.contained("listen for `tfinit prestop`"):
            self._door = Door(self.loop, self._on_prestop)
        if number := self.settings.parent_death:
            self._parent = os.getppid()
            # If the parent died before the kernel was told, the poll notices.
            if system.signal_on_parent_death(number) and os.getppid() == self._parent:
                self._parent = 0

    def _step(self) -> None:
        now = time.monotonic()
        command, shutdown = self.command, self.shutdown
        if now >= self._pace.wake and not self.loop.reap_due:  # no use walking over zombies
            self._poll(now)
        while self.tasks.wake <= time.monotonic():
            self.tasks.advance()
        if command and not command.pid and command.code is None and not self.tasks:
            self._start_command(command)
        if shutdown.began is None and command and command.code is None:
            return
        if shutdown.began is None or not self._engines_live():
            self._look_again()
        if command and shutdown.began is None and self._engines_live():
            self.stop("the command exited and left an engine", hold=False)
        self._had_engines |= self._engines_live()
        self._carry_out(shutdown.advance(self._world(), now))

    def _start_command(self, command: Command) -> None:
        self.loop.take_signals()
        if self.shutdown.began is None:
            command.start(self.loop)
            self._scan()
        else:
            command.code = 128 + self._request.number

    # Looking

    def _poll(self, now: float) -> None:
        fleet = self.fleet
        if self._pace.due(now, self._tempo()):
            self._scan()
        if fleet:
            try:
                fleet.tick()
            except Exception as fault:
                log.fault("watch the engines", fault)
        if self._parent and os.getppid() != self._parent and self.settings.parent_death:
            self._parent = 0
            if self.settings.parent_death == signal.SIGKILL:
                os.kill(os.getpid(), signal.SIGKILL)
            self._on_signal(Received(self.settings.parent_death, keyboard=False))

    def _tempo(self) -> pace.Tempo:
        live, command = self.fleet.live if self.fleet else [], self.command
        if not live:
            return (
                pace.EAGER
                if command and command.alive and command.program.is_engine
                else pace.ALERT
            )
        if any(engine.eager for engine in live):
            return pace.EAGER
        return pace.CALM if self.shutdown.began is None else pace.ALERT

    def _look_again(self) -> None:
        """Before acting on there being no engine: one may have been started just now."""
        if self.fleet or self.settings.engines or self._pace.stale():
            self._scan()

    def _walk(self) -> list[Sight]:
        return self._find(self.tasks.pids | (self.fleet.canaries.pids if self.fleet else set()))

    def _scan(self) -> None:
        try:
            cpu, globs = time.process_time(), self.settings.engines
            self._sights = sights = self._walk()
            self._pace.walked(cpu)
            if not self.fleet and any(names.is_engine(s.executable, globs, s.name) for s in sights):
                self.fleet = self._make_fleet()
                self._pace.wake = 0
            if self.fleet:
                self.fleet.update(sights)
        except Exception as fault:
            log.fault("look for engines", fault)

    def _make_fleet(self) -> "Fleet":
        from tfinit.fleet import Fleet, Surroundings

        command = self.command
        around = Surroundings(
            *(self.settings, self.environ, self.loop, self.tasks, self.ledger),
            command_pid=command.pid if command else 0,
            command_group=command.group if command else os.getpgrp(),
            command_line=" ".join(command.program.argv) if command else "",
            walk=self._walk,
            deadline=lambda: self.shutdown.times.finish,
            on_heard=self._on_heard,
            on_reader_lost=lambda: self.stop("the reader of an engine's output is gone"),
        )
        return Fleet(around)

    def _engines_live(self) -> bool:
        return bool(self.fleet and self.fleet.live)

    def _leftovers(self) -> list[Sight]:
        """What a stop of engines would leave behind. A daemon with its own session is not that."""
        if not (self.command and self._had_engines):
            return []
        return [it for it in self._sights if tree.session_of(it.process.pid) == os.getsid(0)]

    def _world(self) -> World:
        return World(
            engines=self.fleet.engines() if self.fleet else (),
            command=bool(self.command and self.command.code is None),
            tasks=len(self.tasks),
            leftovers=bool(self._leftovers()),
            callers=len(self._door.callers) if self._door else 0,
            unanswered=bool(self._door and self._door.unanswered),
        )

    # Requests to stop

    def stop(self, cause: str, request: Received | None = None, hold: bool = True) -> None:
        if self.shutdown.began is None:
            self.shutdown.request(time.monotonic())
            self._cause, self._request = cause, request or self._request
            self._held = hold and self._engines_live()
        self._pace.wake = self.tasks.wake = 0

    def _on_signal(self, received: Received) -> None:
        number, command, shutdown = received.number, self.command, self.shutdown
        becomes = self.settings.rewrites.get(number, number)
        if not becomes:
            return
        under_nohup = number == signal.SIGHUP and command and number in command.ignored
        if under_nohup or (number not in STOPS and becomes not in STOPS):
            self._forward(received)
            return

        self._look_again()
        is_term = TERM in (number, becomes)
        expected = is_term and shutdown.term_due  # the command gets its TERM from the preStop call
        if is_term:
            self._term_seen, shutdown.term_due = True, False
        if self._engines_live() or not (command and command.pid):
            self.stop(signal_name(number), received)
        elif not expected:
            if is_term and shutdown.began is None:
                self.stop(signal_name(number), received)
            elif shutdown.began is None or shutdown.has_forwarded:
                self._forward(received)
        if received.keyboard and number == INT:
            self._on_ctrl_c()

    def _on_heard(self, received: Received) -> None:
        """A signal reached the engines, and perhaps not us."""
        self.stop(signal_name(received.number), received)
        if received.keyboard and self.settings.group:
            self._on_ctrl_c()

    def _on_ctrl_c(self) -> None:
        now, fleet = time.monotonic(), self.fleet
        again = self._last_press < inf
        if fleet and fleet.live:
            if again:
                self._forced = True
                self.shutdown.insist(now)
            fleet.after_ctrl_c(reached_our_group=not self.settings.group)
        elif now > self._last_press + IMPATIENCE:
            self.shutdown.give_up(now)
            self.tasks.wake = 0
        if self.shutdown.began is not None:
            self._last_press = now

    def _on_prestop(self) -> None:
        self._scan()
        self.stop("preStop")
        self.shutdown.term_due = not self._term_seen

    def _forward(self, received: Received) -> None:
        command = self.command
        if command and command.alive and not command.already_got(received):
            number = self.settings.rewrites.get(received.number, received.number)
            spared = self.fleet.pids() if self.fleet and number in STOPS else None
            others = spared and [s.process.pid for s in self._sights if s.process.pid not in spared]
            command.send(command.as_heard(number), others if spared else None)

    # Carrying out the stop

    def _carry_out(self, actions: list[Action]) -> None:
        fleet = self.fleet
        if fleet and any(action.engine for action in actions):
            fleet.stopping = True
            with log.contained("ask the canary"):
                fleet.canaries.ask()
        # Act first and speak afterwards: the first log line has to import its library.
        told = []
        for do, engine in actions:
            with log.contained(do.name.lower().replace("_", " ")):
                if not engine:
                    _ACTIONS[do](self)
                elif fleet and (line := fleet.carry_out(do, engine)):
                    told.append(line)
        if actions:
            self._announce()
        for level, text, where in told:
            log.emit(level, text, **where)

    def _announce(self) -> None:
        cause, self._cause = self._cause, ""
        grace = self.settings.grace
        if cause and self._had_engines:
            log.info(f"stopping: {cause}" + (f", with {grace:g}s to do it in" if grace else ""))
            self.ledger.on_change()
        if cause and grace is None and os.getpid() == 1:
            log.warning(
                "this stop has no deadline; to be done before the platform's SIGKILL, "
                "set --grace or TFINIT_GRACE to its grace period, such as 30s"
            )

    def _release_signal(self) -> None:
        command, fleet = self.command, self.fleet
        if not command or not command.alive:
            return
        if fleet and (own := [it for it in fleet.live if it.process.pid == command.pid]):
            fleet.carry_out(Do.INTERRUPT, own[0].run.id)  # the only signal that an engine may get
            return
        if self._held:
            self.loop.reap()
            # A wrapper with no handler that still exits 0 was on its way out before the signal.
            number = self.settings.rewrites.get(self._request.number, self._request.number)
            reached = command.alive and not command.already_got(self._request)
            self._held = not reached or system.reacts_to(command.pid, number) == "default"
        self._forward(self._request)

    def _show_progress(self) -> None:
        self._announce()
        live = self.fleet.live if self.fleet else []
        phase, times, now = self.shutdown.phase, self.shutdown.times, time.monotonic()
        if live:
            who = f"{len(live)} engines" if live[1:] else f"the engine (pid {live[0].run.pid})"
            what = f"{who} to {'finish' if phase is Phase.DRAIN else 'stop'}"
            then, at = ("interrupting", times.interrupt)
            if phase is not Phase.DRAIN:
                then, at = "forcing", times.force
        else:
            what = "the backend" if self.tasks else "the command to exit"
            then, at = "giving up" if self.tasks else "killing it", times.finish
        left = f"{then} in {at - now:.0f}s" if at < inf else "no deadline"
        log.info(f"waiting for {what}; {left}")

    def _answer_callers(self) -> None:
        if self._door:
            self._door.answer()

    def _kill_command(self) -> None:
        if self.command:
            self._forced = True
            self.command.send(signal.SIGKILL)
            log.warning("killed the command, which did not exit in time")

    def _signal_leftovers(self, number: int) -> None:
        for sight in self._leftovers():
            tree.send(sight.process, number)

    def _run_hook(self) -> None:
        from tfinit import hook

        def task() -> Task[None]:
            self._hook_result = yield from hook.run(
                *(self.settings.hook or "", self.environ, self.ledger),
                *(self.reason, self.exit_code or 0, self.settings.hook_timeout),
                deadline=lambda: self.shutdown.times.exit,
            )

        self.tasks.abandon()
        self.tasks.add(task())

    def _report(self) -> None:
        self.tasks.abandon()
        if self.fleet:
            self.ledger.on_change()
        if self.settings.report:
            from tfinit import report

            document = self.ledger.document(self.reason, self.exit_code or 0, self._hook_result)
            report.write(self.settings.report, document)

    # The result

    @property
    def reason(self) -> str:
        began, fleet = self.shutdown.began, self.fleet
        if self._forced or (fleet and fleet.forced):
            return "forced"
        if fleet and fleet.last_crash > (-inf if began is None else began - 1):
            return "crashed"
        return "exited" if began is None else "stopped"

    @property
    def exit_code(self) -> int | None:
        """None until it is decided."""
        command = self.command
        if self.shutdown.phase.value < Phase.HOOK.value:
            return None
        if command is None:
            return self.code_without_command()
        code = 128 + signal.SIGKILL if command.code is None else command.code
        was_engine = self.fleet and self.fleet.command_was_engine
        if code == 0 and self._held and not was_engine:
            code = 128 + self._request.number
        return 0 if code in self.settings.successes else code


_ACTIONS: dict[Do, Callable[[Supervisor], None]] = {
    Do.FORWARD: Supervisor._release_signal,
    Do.SHOW_PROGRESS: Supervisor._show_progress,
    Do.ANSWER_CALLERS: Supervisor._answer_callers,
    Do.KILL_COMMAND: Supervisor._kill_command,
    Do.END_LEFTOVERS: lambda self: self._signal_leftovers(signal.SIGTERM),
    Do.KILL_LEFTOVERS: lambda self: self._signal_leftovers(signal.SIGKILL),
    Do.RUN_HOOK: Supervisor._run_hook,
    Do.REPORT: Supervisor._report,
}

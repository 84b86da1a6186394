"""The only loop: wait for an event, ask ``shutdown`` what follows, and carry that out."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from tfinit.core.settings import Settings
from tfinit.core.stop import Action, Do, Phase, Shutdown, World
from tfinit.supervisor import sockets as door
from tfinit.supervisor.command import Command, Program
from tfinit.supervisor.parent import ParentWatch
from tfinit.supervisor.requests import Requests
from tfinit.supervisor.sockets import Door
from tfinit.system import log, system, tree
from tfinit.system.loop import Loop
from tfinit.system.portable import Process
from tfinit.system.tasks import Task, Tasks
from tfinit.watch.lookout import Find, Lookout, descendants

if TYPE_CHECKING:
    from tfinit.outputs.report import Ledger
    from tfinit.watch.tracker import Fleet


class Supervisor:
    """With no ``program`` it only sees to the engines that ``find`` returns, and to its tasks."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        program: Program | None = None,
        find: Find = descendants,
    ) -> None:
        self.settings, self.environ = settings, environ
        self.command = Command(program, settings.group) if program else None
        self.loop = Loop(lambda received: self.requests.on_signal(received))
        self.tasks = Tasks(self.loop)
        self.shutdown = Shutdown(settings)
        self.lookout = Lookout(find, settings.engines, self.tasks, self._make_fleet)
        self.requests = Requests(settings, self.shutdown, self.lookout, self.command)
        self.code_without_command: Callable[[], int] = lambda: 0
        self._door: Door | None = None
        self._parent: ParentWatch | None = None
        self._had_engines = False  # during the stop
        self._announced = False
        self._killed_command = False
        self._hook_result: dict[str, Any] | None = None

    def run(self) -> int:
        if self.command:
            self._become_init()
        self.loop.take_signals()  # a stop may have come while we were starting
        self._step()
        while self.shutdown.phase is not Phase.EXIT:
            self.loop.wait(min(self.lookout.pace.wake, self.tasks.wake, self.shutdown.wake))
            self._step()
        if self.lookout.fleet:
            with log.contained("clean up"):
                self.lookout.fleet.close()
        return self.exit_code or 0

    def _become_init(self) -> None:
        system.adopt_orphans()
        if not system.sees_processes:
            log.warning("/proc is not this PID namespace's, so no engine can be found")
        if self.settings.warn_reaped:
            self.loop.on_orphan = lambda pid: log.warning("reaped an orphan", pid=pid)
        if self.settings.parent_death:
            self._parent = ParentWatch(self.settings.parent_death)
        with log.contained("listen for `tfinit prestop`"):
            self._door = Door(self.loop, self.requests.on_prestop)
            door.listen(self.loop, door.NESTING, lambda fd: self.lookout.prepare().admit_outer(fd))

    def _step(self) -> None:
        now = time.monotonic()
        command, lookout = self.command, self.lookout
        stopping = self.shutdown.began is not None
        if now >= lookout.pace.wake and not self.loop.reap_due:  # no use walking over zombies
            lookout.poll(
                now, bool(command and command.alive and command.program.is_engine), stopping
            )
            if self._parent:
                self._parent.poll()
        if stopping and self.tasks:
            self.tasks.wake = 0  # their deadlines move with the stop's
        while self.tasks.wake <= time.monotonic():
            self.tasks.advance()
        if command and not command.pid and command.code is None and not self.tasks:
            self._start_command(command)
        if self.shutdown.began is None and command and command.code is None:
            return
        if not stopping or not lookout.live:
            lookout.make_sure()
        if command and lookout.live and self.shutdown.began is None:
            self.requests.stop("the command exited and left an engine", hold=False)
        self._had_engines |= bool(lookout.live)
        self._carry_out(self.shutdown.advance(self._world(), now))

    def _start_command(self, command: Command) -> None:
        self.loop.take_signals()
        if self.shutdown.began is None:
            if command.program.locks:  # it could be over before the imports are
                self.lookout.prepare()
            command.start(self.loop)
            self.lookout.scan()
        else:
            command.code = 128 + self.requests.first.number

    def _world(self) -> World:
        fleet, entrance = self.lookout.fleet, self._door
        return World(
            engines=fleet.engines() if fleet else (),
            command=bool(self.command and self.command.code is None),
            tasks=len(self.tasks),
            leftovers=bool(self._leftovers()),
            callers=len(entrance.callers) if entrance else 0,
            unanswered=bool(entrance and entrance.unanswered),
        )

    def _leftovers(self) -> list[Process]:
        """What a stop of engines would leave behind. A daemon with its own session is not that."""
        sights = self.lookout.sights if self.command and self._had_engines else []
        return [it.process for it in sights if tree.session_of(it.process.pid) == os.getsid(0)]

    # What is only made once there is an engine, a hook or a report

    @cached_property
    def ledger(self) -> "Ledger":
        from tfinit.outputs import termination
        from tfinit.outputs.report import Ledger

        ledger = Ledger()
        if termination.wanted():
            ledger.on_change = lambda: termination.write(ledger, self.reason, self.exit_code)
        return ledger

    def _make_fleet(self) -> "Fleet":
        from tfinit.watch.tracker import Fleet, Surroundings

        around = Surroundings(
            settings=self.settings,
            environ=self.environ,
            loop=self.loop,
            tasks=self.tasks,
            ledger=self.ledger,
            shutdown=self.shutdown,
            command=self.command,
            walk=self.lookout.walk,
            on_heard=self.requests.on_heard,
            on_reader_lost=lambda: self.requests.stop("the reader of an engine's output is gone"),
        )
        return Fleet(around)

    # Carrying out the stop

    def _carry_out(self, actions: list[Action]) -> None:
        fleet = self.lookout.fleet
        if fleet and any(action.engine for action in actions):
            with log.contained("ask the canary"):
                fleet.canaries.ask()
        # Act first and speak afterwards: the first log line has to import its library.
        lines = []
        for do, engine in actions:
            with log.contained(do.name.lower().replace("_", " ")):
                if not engine:
                    _ACTIONS[do](self)
                elif fleet and (line := fleet.carry_out(do, engine)):
                    lines.append(line)
        if actions:
            self._announce()
        for level, text, where in lines:
            log.emit(level, text, **where)

    def _announce(self) -> None:
        cause, grace = self.requests.cause, self.settings.grace
        if self._announced or not cause:
            return
        self._announced = True
        if self._had_engines:
            log.info(f"stopping: {cause}" + (f", with {grace:g}s to do it in" if grace else ""))
        if grace is None and os.getpid() == 1:
            log.warning(
                "this stop has no deadline; to be done before the platform's SIGKILL, "
                "set --grace or TFINIT_GRACE to its grace period, such as 30s"
            )

    def _forward(self) -> None:
        self.loop.reap()
        self.requests.let_through()

    def _show_progress(self) -> None:
        self._announce()
        live, times = self.lookout.live, self.shutdown.times
        who = f"the engine (pid {live[0].run.pid})" if len(live) == 1 else f"{len(live)} engines"
        if live and self.shutdown.phase is Phase.DRAIN:
            what, then, at = f"{who} to finish", "interrupting", times.interrupt
        elif live:
            what, then, at = f"{who} to stop", "forcing", times.force
        elif self.tasks:
            what, then, at = "the backend", "giving up", times.finish
        else:
            what, then, at = "the command to exit", "killing it", times.finish
        left = f"{then} in {at - time.monotonic():.0f}s" if at < inf else "no deadline"
        log.info(f"waiting for {what}; {left}")

    def _answer_callers(self) -> None:
        if self._door:
            self._door.answer()

    def _kill_command(self) -> None:
        if self.command:
            self._killed_command = True
            self.command.send(signal.SIGKILL)
            log.warning("killed the command, which did not exit in time")

    def _signal_leftovers(self, number: int) -> None:
        for process in self._leftovers():
            with log.contained("end a leftover process"):
                tree.send(process, number)

    def _run_hook(self) -> None:
        from tfinit.outputs import hook

        def task() -> Task[None]:
            self._hook_result = yield from hook.run(
                self.settings,
                self.environ,
                self.ledger,
                self.reason,
                self.exit_code or 0,
                deadline=lambda: self.shutdown.times.exit,
            )

        self.tasks.abandon()
        self.tasks.add(task())

    def _report(self) -> None:
        self.tasks.abandon()
        if "ledger" in vars(self):
            self.ledger.on_change()
            for verdict in self.ledger.verdicts.values():
                if verdict.outcome.remains and not verdict.settled:  # time ran out
                    verdict.say()
        if self.settings.report:
            from tfinit.outputs import report

            document = self.ledger.document(self.reason, self.exit_code or 0, self._hook_result)
            report.write(self.settings.report, document)

    # The result

    @property
    def reason(self) -> str:
        fleet = self.lookout.fleet
        began = self.shutdown.began if self.requests.cause else None
        if self._killed_command or self.requests.insisted or (fleet and fleet.cases.forced):
            return "forced"
        # A crash long before the stop is in its run's verdict, but is not why we exit.
        if fleet and fleet.cases.last_crash > (-inf if began is None else began - 1):
            return "crashed"
        return "exited" if began is None else "stopped"

    @property
    def exit_code(self) -> int | None:
        """None until it is decided."""
        command, fleet = self.command, self.lookout.fleet
        if self.shutdown.phase not in (Phase.HOOK, Phase.LINGER, Phase.EXIT):
            return None
        if command is None:
            return self.code_without_command()
        code = 128 + signal.SIGKILL if command.code is None else command.code
        if code == 0 and self.requests.held and not (fleet and fleet.command_was_engine):
            code = 128 + self.requests.first.number
        return 0 if code in self.settings.successes else code


_ACTIONS: dict[Do, Callable[[Supervisor], None]] = {
    Do.FORWARD: Supervisor._forward,
    Do.SHOW_PROGRESS: Supervisor._show_progress,
    Do.ANSWER_CALLERS: Supervisor._answer_callers,
    Do.KILL_COMMAND: Supervisor._kill_command,
    Do.END_LEFTOVERS: lambda self: self._signal_leftovers(signal.SIGTERM),
    Do.KILL_LEFTOVERS: lambda self: self._signal_leftovers(signal.SIGKILL),
    Do.RUN_HOOK: Supervisor._run_hook,
    Do.REPORT: Supervisor._report,
}

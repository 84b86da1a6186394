"""The supervisor. Each turn takes the news, asks the stop what follows, and carries that out.

The init, the shield's keeper, ``prestop`` and ``recover`` all run this one loop. They differ in
what they give it: a command, a line to a front, a place to look for engines, or a piece of work.
The parts that deal with runs are imported when the first run needs them.
"""

import gc
import os
import signal
import stat
import time
from collections.abc import Awaitable, Callable, Mapping
from math import inf

from tfinit.core import events, limits
from tfinit.core.events import Signal, StopRequested, Trigger
from tfinit.core.hints import TYPE_CHECKING, Any
from tfinit.core.settings import Settings
from tfinit.core.stop import Action, Do, Phase, Stop, World
from tfinit.engines import names
from tfinit.engines.tracker import Find, Tracker
from tfinit.init.command import Command
from tfinit.init.delivery import Delivery
from tfinit.init.fallback import as_tini
from tfinit.system import attempt, host, log, sockets, tasks, tree
from tfinit.system.loop import Loop

if TYPE_CHECKING:
    from tfinit.engines.following import Following
    from tfinit.init.admission import Admission
    from tfinit.init.output import Output
    from tfinit.locks.live_run import OwnRuns
    from tfinit.outputs.results import Results
    from tfinit.shield.keeper import Keeper

# A fault in one of these ends the loop, since the command or a preStop hook would wait for ever.
VITAL = {Do.START_COMMAND, Do.FORWARD, Do.LET_THROUGH, Do.RESUME, Do.KILL_COMMAND}
VITAL.add(Do.ANSWER_CALLERS)
# These come before the interrupt, which the import for the first log line would delay.
UNSPOKEN = {Do.PAUSE, Do.WAKE_MANAGERS, Do.BAR_APPLIES}


class Supervisor:
    def __init__(self, environ: Mapping[str, str], stop: Stop, find: Find | None = None) -> None:
        self._environ, self._stop, self._settings, self._find = environ, stop, stop.settings, find
        self._loop = Loop()
        self.tracker = Tracker(self._loop, stop, find or (lambda _: []), self._follow)
        self.pauses_scripts = True
        self._command: Command | None = None
        self._keeper: Keeper | None = None
        self._output: Output | None = None
        self._results: Results | None = None
        self._runs: OwnRuns | None = None
        self._admission: Admission | None = None
        self._code = 0  # with no command
        self._callers: dict[int, bool] = {}  # preStop hooks, and whether each has its answer
        self._relays: list[tasks.Task] = []
        self._is_announced = self._is_leaving = self._is_reported = self._is_giving_way = False
        self._times = stop.times
        self._handlers: dict[type, Callable[[Any], object]] = {
            Signal: self._on_signal,
            events.SignalHeard: self._on_heard,
            events.KeyPressed: self._on_key,
            StopRequested: self._on_request,
            events.Reaped: self._on_reaped,
        }
        self._actions: dict[Do, Callable[[Action], object]] = {
            Do.SHOW_PROGRESS: lambda _: self.tracker.after_steps(self._show_progress),
            Do.ANSWER_CALLERS: self._answer_callers,
            Do.RUN_HOOK: lambda _: tasks.start(self._load_results().run_hook(), "hook"),
            Do.REPORT: self._report,
        }
        if host.knows_keyboard:
            self._actions[Do.COUNT_CTRL_C] = lambda _: self.tracker.steps.count_ctrl_c()

    def perform(self, work: Awaitable[int]) -> int:
        """Returns the work's exit code, or 1 if it has failed."""

        async def do_it() -> None:
            self._code = await work

        self._code = 1
        tasks.start(do_it(), "settle")
        return self.run()

    def take_on(self, command: Command, keeper: "Keeper | None") -> None:
        """Be the init for that command."""
        self._command, self._keeper = command, keeper
        self._delivery = Delivery(command, self._stop, self.tracker)
        self._actions |= self._delivery.actions | {Do.START_COMMAND: lambda _: self._start(command)}
        with log.contained("listen for other tfinits"):
            sockets.listen(sockets.STOPPING, self._serve_caller)
            sockets.listen(sockets.NESTING, self._serve_tfinit_above)
            sockets.listen(sockets.UNASKED, lambda fd: self._load_admission(command).hear_of(fd))
        if keeper:
            keeper.listen(self._stop)
        if command.taps:
            from tfinit.init.output import Output

            self._output = Output(command, self._stop, has_front=bool(keeper))
            self._load_runs().journal = self._output.journal
            tasks.start(self._output.count_notices(self.tracker), "service")
        elif not keeper:
            self._replace_sockets()
        if command.uses_state:  # the run could be over before these imports are
            self._load_runs()
        if command.uses_state or (self._settings.state_dir and self._settings.recovers_all):
            tasks.start(self._load_admission(command).before_command(bool(keeper)), "settle")

    def run(self) -> int:
        if self._settings.report:  # at the deadline there would be no time for its imports
            self._load_results()
        gc.freeze()  # what the launch has imported stays, so no collection need look at it
        gc.enable()
        while self._stop.phase is not Phase.EXIT:
            for event in self._loop.events(self._stop.wake):
                if isinstance(event, events.Failed):
                    raise event.cause
                self._handlers.get(type(event), self._on_news_of_run)(event)
            self._advance()
        return self._stop.exit_code or 0

    # One turn

    def _world(self) -> World:
        command, engines = self._command, self.tracker.summary()
        busy = tasks.count("settle", "hook", "results") + self._is_reported * tasks.count("news")
        # Only a visitor's interrupt may wait for the imports that this needs.
        has_visitor = any(engine.is_visitor for engine in self.tracker.engines.values())
        reading = has_visitor and self._load_runs().are_reading_ids
        if not command:
            return World(engines, code=self._code, tasks=busy, reading=reading)
        callers = len(self._callers), not all(self._callers.values())
        leftovers, calling = bool(self._delivery.leftovers()), bool(self._delivery.shields())
        world = World(engines, command.state, command.code, busy, leftovers, *callers, reading)
        # A shell that dies of its signal does not wait for a shield, so we have to.
        return world._replace(calling=calling, keepers=calling and world.command == "ended")

    def _look(self) -> None:
        # Once the command has its signal, nothing depends on there being no engine.
        command = self._command
        if not command or (command.pid and not (command.signalled and command.alive)):
            self.tracker.make_sure()

    def _advance(self) -> None:
        stop, command = self._stop, self._command
        if command and command.alive and stop.began is None and stop.wake == inf:
            return
        if stop.began is None or not self.tracker.engines:
            self._look()
        self._carry_out(stop.advance(self._world(), time.monotonic()))

    def _carry_out(self, actions: list[Action]) -> None:
        pauses = [action for action in actions if action.do is Do.PAUSE]
        if pauses and self.pauses_scripts:
            self.tracker.steps.pause_above(pauses, self.tracker.processes)
        if wake := next((action for action in actions if action.do is Do.WAKE_MANAGERS), None):
            self.tracker.steps.wake_managers(wake, self.tracker.processes, self.tracker.command_pid)
        if steps := [action for action in actions if action.engine and action not in pauses]:
            self.tracker.steps.take(steps, before_log=self._announce)
        for action in actions:
            try:
                self._actions.get(action.do, bool)(action)
            except Exception as fault:
                if action.do in VITAL:
                    raise
                log.fault(action.do.name.lower().replace("_", " "), fault)
        if (times := self._stop.times) is not self._times:
            self._times = times
            self._loop.limit(settle=times.finish, probe=times.finish)
            self._loop.limit(hook=times.exit, news=times.exit)
        is_visible = any(action.do not in UNSPOKEN for action in actions)
        if is_visible and not steps and self._stop.phase is not Phase.RUN:
            self.tracker.after_steps(self._announce)

    # News

    def _on_signal(self, received: Signal) -> None:
        if self._output:
            self._output.on_signal(received.number)
        if self._command and self._stop.is_plain(received, bool(self.tracker.engines)):
            self._actions[Do.FORWARD](Action(Do.FORWARD, "", received))  # this has to be quick
        else:
            now = time.monotonic()
            if signal.SIGTERM in (received.number, self._settings.rewrites.get(received.number)):
                self.tracker.include_visitors()  # any other signal may only ask for a reload
            self._look()
            world = self._world()
            world = world._replace(calling=world.calling or self.tracker.has_just_lost_one)
            self._carry_out(self._stop.on_signal(received, world, now))
            if self._keeper and self._runs and self._stop.cause == received:
                self._runs.above.tell_signalled(received)

    def _on_heard(self, heard: events.SignalHeard) -> None:
        if self._keeper and os.getsid(0) == os.getpid():  # so the platform signals every process
            self._stop.deadlines.take_over()
        if heard.keyboard and self._command and self._command.borrows_terminal:
            os.killpg(0, heard.number)  # that key was meant for the script that called us as well
        self._carry_out(self._stop.on_heard(heard, self._world(), time.monotonic()))
        if self._keeper:
            self._load_runs().above.tell_heard(heard)

    def _on_key(self, key: events.KeyPressed) -> None:
        """We miss the terminal's signal if it came before our start, or in our own session."""
        if self._stop.began is None:
            self._on_signal(Signal(key.number, nearby=True))
        if key.number == signal.SIGINT and os.getsid(0) == os.getpid():
            self._stop.on_ctrl_c(self._world(), time.monotonic())

    def _on_request(self, request: StopRequested) -> None:
        is_waiting = self._command is not None and self._command.state == "waiting"
        if request.trigger is Trigger.ABOVE_STOPS and is_waiting and self._gives_way():
            return
        if is_waiting or not request.only_before_start:
            self.tracker.include_visitors()
            self.tracker.look()
            self._stop.begin(request.trigger, self._world(), time.monotonic())

    def _on_reaped(self, statuses: events.Reaped) -> None:
        command = self._command
        for pid, status in statuses.items() if command and self._settings.warn_reaped else ():
            if command and pid != command.pid and not os.WIFSTOPPED(status):
                log.warning("orphan_reaped", "reaped an orphan", pid=pid)
        if command and command.alive and command.pid in statuses:
            command.on_status(statuses[command.pid])
            if self._output and not command.alive:
                self._output.on_end()
            if self._keeper and not command.alive:
                self._keeper.tell("ended", statuses[command.pid])
        self.tracker.on_reaped(statuses)
        if command and command.state == "ended":
            self.tracker.include_visitors()

    def _on_news_of_run(self, event: object) -> None:
        with log.contained("handle news of a run"):
            self._load_results().take(event)
            if self._find:
                self._load_runs().take(event)

    async def _serve_caller(self, fd: int) -> None:
        """``tfinit prestop`` asks for a stop by connecting, and has returned when it hangs up."""
        self._callers[fd] = False
        tasks.post(StopRequested(Trigger.PRE_STOP))
        await tasks.until(fd=fd)
        del self._callers[fd]
        os.close(fd)

    async def _serve_tfinit_above(self, fd: int) -> None:
        if await self._load_runs().above.serve(fd) and self._keeper:
            self._keeper.abandon(Trigger.ABOVE_KILLED)

    # Actions

    def _start(self, command: Command) -> None:
        if self._keeper and self._keeper.is_left_behind():
            return self._stop.begin(Trigger.ABOVE_ENDED, self._world(), time.monotonic())
        if command.creates and not command.is_front and self._gives_way():
            return
        command.start()
        if command.pid:
            if self._keeper:
                self._keeper.tell("started", command.pid)
            is_engine = command.asked is not None
            self.tracker.command_started(command.pid, command.group, command.argv, is_engine)
            log.debug("command_started", "started the command", pid=command.pid)

    def _gives_way(self) -> bool:
        from tfinit.init import barring

        if not self._is_giving_way and self._command and (asked := self._command.asked):
            self._is_giving_way = barring.give_way(asked.operation, self._stop, self._environ)
        return self._is_giving_way

    def _answer_callers(self, _: Action) -> None:
        for fd in [fd for fd, has_answer in self._callers.items() if not has_answer]:
            self._callers[fd] = True
            attempt(os.write, fd, b".")

    def _announce(self) -> None:
        if self._is_announced or not (cause := self._stop.cause):
            return
        self._is_announced, walk = True, self.tracker.processes
        if self._stop.deadlines.runs or os.getpid() == 1 or any(map(names.is_provider, walk)):
            with log.contained("announce the stop"):
                from tfinit.outputs import stopping

                stopping.announce(self._stop, cause, self._world(), walk)

    def _show_progress(self) -> None:
        self._announce()
        with log.contained("show the stop's progress"):
            from tfinit.outputs import stopping

            stopping.show_progress(self._stop, self._world())

    def _report(self, _: Action) -> None:
        seconds = max(self._stop.times.last - time.monotonic(), limits.ANSWER)
        tasks.start(self._finish(), "results", min(seconds, 2 * limits.LAST_WRITES))

    async def _finish(self) -> None:
        with tasks.within(self._stop.times.exit - time.monotonic()):
            if self._admission:
                await self._admission.wind_up()
        if self._results:
            await self._results.finish()
        if self._runs:
            with log.contained("tell the tfinits above"):
                self._runs.above.part(self._environ)
        with tasks.within(self._stop.times.exit - time.monotonic()):
            self.tracker.close()
            runs = self._runs
            await (runs.close() if runs else tasks.until(lambda: not tasks.count("record")))
        self._is_leaving = True
        await tasks.until(lambda: all(relay.done for relay in self._relays))
        if self._output:
            await self._output.flush()
        self._is_reported = True

    # The parts that are imported late

    def _replace_sockets(self) -> None:
        has_socket = any(stat.S_ISSOCK(os.fstat(fd).st_mode) for fd in (1, 2))
        if has_socket and host.descriptor_path(os.getpid(), 1):
            from tfinit.system import taps

            for tap in taps.in_front_of_output(taps.is_socket_pair):
                relay = taps.replace_our_output(tap, until=lambda: self._is_leaving)
                self._relays.append(tasks.start(relay, "service"))

    def _follow(self) -> "Following":
        from tfinit.engines.following import Following
        from tfinit.shield.below import TfinitsBelow

        # If we are killed, a front goes on copying the output. Without one, the canary has to.
        taps = self._command.taps if self._command and not self._keeper else ()
        return Following(self._environ, self._stop, taps, TfinitsBelow(self._stop))

    def _load_results(self) -> "Results":
        from tfinit.outputs.results import Results

        self._results = self._results or Results(self._environ, self._stop, bool(self._command))
        return self._results

    def _load_runs(self) -> "OwnRuns":
        from tfinit.locks.live_run import OwnRuns

        if not self._runs:
            self.tracker.prepare()
            self._runs = OwnRuns(self._stop, self.tracker)
            if command := self._command:
                self._runs.on_new_run = lambda run: self._load_admission(command).on_new_run(run)
        return self._runs

    def _load_admission(self, command: Command) -> "Admission":
        from tfinit.init.admission import Admission

        if not self._admission:
            self._admission = Admission(self._environ, self._stop, self.tracker, command)
        return self._admission


def supervise(
    settings: Settings, environ: Mapping[str, str], command: Command, keeper: "Keeper | None" = None
) -> int:
    """tfinit around a command: as PID 1, as a wrapper, or as the shield's keeper."""
    stands_for = (
        names.effect_of(command.asked.operation, command.creates)
        if keeper and command.asked
        else None
    )
    stop, supervisor = Stop(settings, signal.SIGHUP in command.ignored, stands_for), None
    try:
        supervisor = Supervisor(environ, stop, lambda helpers: tree.below(os.getpid(), helpers))
        _become_init(settings)
        supervisor.take_on(command, keeper)
        code = supervisor.run()
        if command.asked and command.state == "waiting":
            from tfinit.init import barring

            barring.call_above()
        if keeper:
            keeper.tell_done(code, has_started=bool(command.pid))
        return code
    except Exception as fault:
        log.fault("supervise the command", fault)
        if supervisor:  # or their canaries would take this for our death
            with log.contained("let go of the engines"):
                runs = [engine.run for engine in supervisor.tracker.engines.values()]
                command.signalled |= any(run.pid == command.pid and run.interrupts for run in runs)
                supervisor.tracker.close()
        return as_tini(command, stop)


def _become_init(settings: Settings) -> None:
    host.adopt_orphans()
    if not host.sees_processes:
        line = "/proc is not this PID namespace's, so no engine can be found"
        log.warning("engine_out_of_reach", line)
    if number := settings.parent_death:
        parent = os.getppid()
        # If the parent has died before the kernel was told, the poll notices.
        if not host.signal_on_parent_death(number) or os.getppid() != parent:
            tasks.start(_poll_parent(parent, number), "service")


async def _poll_parent(parent: int, number: int) -> None:
    while os.getppid() == parent:
        await tasks.pause(limits.ALERT_POLL)
    os.kill(os.getpid(), number)

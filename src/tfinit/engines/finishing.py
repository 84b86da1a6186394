"""``--finish``: holding an engine while its providers complete what they have begun.

An interrupt makes providers abandon their calls, and an engine cannot be told to merely start
nothing new. So it is paused, and the answers are counted in its providers' logs.

Until the engine's stop has taken effect, either the engine or its providers are paused. An answer
frees the next operation, but that begins with a question to a provider, and so gets no further.

    the engine   runs until it is idle | is paused           | is interrupted, and saves | stops
    providers    are paused            | run, and are counted | are paused                | stop
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tfinit.core import limits
from tfinit.core.address import split
from tfinit.core.process import Process
from tfinit.engines import names, provider_log
from tfinit.engines.engine import Engine
from tfinit.engines.provider_log import Answers
from tfinit.system import host, process_memory, tasks, tree
from tfinit.system.pausing import Pausing
from tfinit.system.threads import off_loop

# An engine prints nothing when its stop takes effect, which is only after its first save. It does
# put this line of its debug log together, even if that log is off.
STOP_IN_EFFECT = b"waiting for graceful stop to complete"
MOST_HOLDS = 10  # of one engine, each of which may let the operations begin that were prepared


def obstacle(engine: Engine, command_group: int | None) -> str | None:
    """Why it cannot be held."""
    backend, providers = engine.run.backend, providers_of(engine)
    if not engine.in_flight or engine.asked.concise:
        return "it has no journal of its operations"
    if backend and backend.lapses:
        return "its lock would lapse"
    if engine.run.executes == "server":
        return "a server executes it"
    if not engine.may_pause(command_group) or any(host.is_stopped(one.pid) for one in providers):
        return "it is paused already, or its parent would act on a pause"
    if not all(map(provider_log.may_read, providers)):
        return "a provider's log cannot be opened"
    return None


class Hold:
    def __init__(self, engine: Engine, seconds: float, announce: Callable[[], object]) -> None:
        """``announce`` is called whenever ``engine.awaited`` has changed."""
        self._engine, self._announce = engine, announce
        self._paused, self._readers = Pausing(), list[tasks.Task]()
        self._pause_providers()  # at once, since our first log line will take a while
        engine.held_until = time.monotonic() + seconds

    async def carry_out(self, interrupt: Callable[[], Awaitable[None]], patience: float) -> None:
        """``patience`` is how long the engine's stop may take to come into effect."""
        try:
            for _ in range(MOST_HOLDS):
                await self._let_engine_catch_up()
                if not await self._wait_for_answers():
                    break
            self._pause_providers()
            await interrupt()
            self._paused.resume([self._engine.process])
            self._set_awaited(())
            with tasks.within(patience), suppress(TimeoutError):
                await self._wait_until_stopping()
        finally:
            self._stop_reading()
            self._paused.resume_all()
            self._set_awaited(())

    async def _let_engine_catch_up(self) -> None:
        """Afterwards each operation in its journal has been sent, and none has been answered."""
        pid = self._engine.run.pid
        self._pause_providers()
        self._paused.resume([self._engine.process])
        with tasks.within(min(limits.WIND_UP, self._engine.held_until - time.monotonic())):
            await _twice(lambda: host.is_idle(pid) or not self._may_go_on())
            self._paused.pause([self._engine.process])
            await _twice(lambda: host.is_stopped(pid))

    async def _wait_for_answers(self) -> bool:
        """True if the engine has to catch up again."""
        engine, answers, providers = self._engine, Answers(), providers_of(self._engine)
        in_flight = (engine.in_flight and engine.in_flight()) or []
        self._set_awaited(tuple(in_flight))
        if not (in_flight and self._may_go_on()):
            return False
        self._readers = [tasks.start(answers.read(one), "service") for one in providers]
        self._paused.resume(providers)
        kinds = {address: split(address).type for address in in_flight}
        while True:
            await tasks.until(lambda: answers.has_prepared, limits.POLL)
            # The log has only an answer's type, so all of a type are awaited until its last.
            left = Counter(kinds[address] for address in in_flight) - answers.applied
            self._set_awaited(tuple(address for address in in_flight if left[kinds[address]]))
            if not self._may_go_on() or _have_trouble(providers):
                return False
            # An operation that has been prepared begins when the engine is resumed, even by an
            # interrupt. So it has to begin now, and be waited for.
            if answers.has_prepared or not host.is_stopped(engine.run.pid):
                with tasks.within(limits.MOMENT):  # an answer is logged before it is sent
                    await _twice(lambda: all(host.is_idle(one.pid) for one in providers))
                return True
            if not left:
                return False

    async def _wait_until_stopping(self) -> None:
        engine = self._engine
        while tree.alive(engine.process) and tasks.time_left() > 0:
            self._pause_providers()  # it may have started another
            with tasks.within(limits.ANSWER):  # a search would take CPU from its save
                await _twice(lambda: host.is_idle(engine.run.pid))
            if not engine.in_flight or engine.in_flight() is None:  # it only plans, or is done
                return
            if not process_memory.may_read(engine.run.pid):
                await tasks.until(lambda: engine.run.ended, limits.FIRST_SAVE)
                return
            began = time.monotonic()
            if await off_loop(process_memory.has, engine.run.pid, STOP_IN_EFFECT):
                return
            await tasks.until(seconds=(time.monotonic() - began) / 2)

    def _may_go_on(self) -> bool:
        engine = self._engine
        if engine.has_signal_pending:  # it would be a second interrupt beside ours
            engine.count_first_interrupt()
        is_over = engine.run.interrupts or time.monotonic() >= engine.held_until
        return not is_over and tree.alive(engine.process)

    def _stop_reading(self) -> None:
        while self._readers:
            self._readers.pop().cancel()

    def _pause_providers(self) -> None:
        self._stop_reading()
        self._paused.pause(providers_of(self._engine))

    def _set_awaited(self, addresses: tuple[str, ...]) -> None:
        if addresses != self._engine.awaited:
            self._engine.awaited = addresses
            self._announce()


def providers_of(engine: Engine) -> list[Process]:
    children = tree.look_at(host.child_finder()(engine.run.pid))
    return [info.process for info in children if names.is_provider(info)]


def _have_trouble(providers: list[Process]) -> bool:
    """Whether one has died or was paused by another. One that is done with exits 0."""
    living = list(filter(tree.alive, providers))
    has_died = any(host.exit_status(one, None) for one in providers if one not in living)
    is_paused = any(host.is_stopped(one.pid) and tree.alive(one) for one in living)
    return has_died or is_paused or not living


async def _twice(condition: Callable[[], bool]) -> None:
    """Wait until it holds at two looks in a row, since threads are looked at one by one."""
    while not (condition() and await tasks.pause(limits.EAGER_POLL / 5) and condition()):
        if not await tasks.pause(limits.EAGER_POLL / 2):
            return

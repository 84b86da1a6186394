"""A small scheduler for work that waits. asyncio alone would double the time of a launch.

A task has a kind and a deadline. It waits for a condition, a descriptor or a time, and no wait
lasts past its deadline. Conditions are tested whenever anything has happened, so keep them cheap.
"""

import os
import select
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from math import inf

from tfinit.core import limits
from tfinit.core.events import Failed
from tfinit.core.hints import Any, Literal
from tfinit.system import log

# A service runs for as long as it likes, and holds nothing up. The stop waits for tasks that
# settle a run, run the hook or write the results, and sets a limit for each of those kinds.
# It waits for news, which is --on-run, only at the very end.
Kind = Literal["service", "probe", "record", "settle", "news", "hook", "results"]


class _Wait:
    def __init__(self, condition: Callable[[], object], until: float, fd: int = -1) -> None:
        self.condition, self.until, self.fd = condition, until, fd

    def __await__(self) -> Generator["_Wait", None, None]:
        yield self


class Task:
    def __init__(self, work: Coroutine[Any, Any, object], kind: Kind, deadline: float) -> None:
        self.work, self.kind, self.own_deadline = work, kind, deadline
        self.block_deadline = inf  # of the `within` that it is in
        self.wait = _Wait(bool, -inf)
        self.done = self._cancelled = False

    @property
    def deadline(self) -> float:
        return min(self.own_deadline, self.block_deadline, _state.limits.get(self.kind, inf))

    def cancel(self) -> None:
        """End it now; its ``finally`` blocks run. One that is running ends at its next wait."""
        if self is getattr(_state, "current", None):
            self._cancelled = True
        elif not self.done:
            self._stop_polling()
            self._remove()
            with log.contained("end a task"):
                self.work.close()

    def step(self) -> None:
        self._stop_polling()
        _state.current = self
        try:
            self.wait = self.work.send(None)
        except Exception as end:
            self._remove()
            if not isinstance(end, StopIteration):
                log.fault("finish a task", end)
        else:
            if self.wait.fd >= 0:
                _state.poll.register(self.wait.fd, select.POLLIN)
        del _state.current
        if self._cancelled:
            self.cancel()

    def _stop_polling(self) -> None:
        if self.wait.fd >= 0:
            _state.poll.unregister(self.wait.fd)

    def _remove(self) -> None:
        self.done = True
        del _state.tasks[self]


class State:
    """All that one process's loop and tasks share."""

    current: Task

    def __init__(self) -> None:
        self.tasks: dict[Task, None] = {}
        self.limits: dict[str, float] = {}
        self.events: deque[object] = deque()
        self.poll = select.poll()
        self.helpers: dict[int, list[int]] = {}  # our own children, each with room for its status
        self.runs: set[int] = set()  # those among them whose status is news for the loop as well


_state, _parents = State(), list[State]()


def reset() -> State:
    """For a new loop. In a fork the old tasks stay referenced, so their clean-up never runs."""
    global _state
    _parents.append(_state)
    _state = State()
    return _state


def start(work: Coroutine[Any, Any, object], kind: Kind, seconds: float = inf) -> Task:
    task = Task(work, kind, time.monotonic() + seconds)
    _state.tasks[task] = None
    return task


def post(event: object) -> None:
    _state.events.append(event)


@contextmanager
def vital(what: str) -> Iterator[None]:
    """An OSError in this block is logged. Any other fault ends the loop, for the fallback."""
    try:
        yield
    except OSError as error:
        log.fault(what, error)
    except Exception as cause:
        post(Failed(cause))


def unhandled() -> list[object]:
    return list(_state.events)


def count(*kinds: Kind) -> int:
    return len([task for task in _state.tasks if task.kind in kinds])


def helpers() -> dict[int, list[int]]:
    """Enter a child here, and the reaper puts its wait status into the list."""
    return _state.helpers


def runs() -> set[int]:
    return _state.runs


# For use inside a task


def time_left() -> float:
    return _state.current.deadline - time.monotonic()


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Bring the task's deadline forward, for this block."""
    task, before = _state.current, _state.current.block_deadline
    task.block_deadline = min(before, time.monotonic() + seconds)
    try:
        yield
    finally:
        task.block_deadline = before


def extend(seconds: float) -> None:
    """Add to the time that the task was started with. ``within`` and a stop still limit it."""
    _state.current.own_deadline += seconds


async def until(condition: Callable[[], object] = bool, seconds: float = inf, fd: int = -1) -> bool:
    """Wait for the condition, and return it. Stops early if ``fd`` becomes readable."""
    if not condition():
        await _Wait(condition, time.monotonic() + seconds, fd)
    return bool(condition())


async def pause(seconds: float) -> bool:
    """False, at once, if no time would be left after it."""
    if time_left() <= seconds:
        return False
    await until(seconds=seconds)
    return True


async def soon(condition: Callable[[], bool], seconds: float = limits.ANSWER) -> bool:
    """As ``until``, for a condition whose change does not wake the loop."""
    with within(seconds):
        while not condition() and await pause(limits.EAGER_POLL):
            pass
    return condition()


async def discard(fd: int) -> None:
    while True:
        with suppress(BlockingIOError):
            os.read(fd, 1 << 16)
        await until(fd=fd)

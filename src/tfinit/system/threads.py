"""File calls can hang on a network volume, so each gets a thread that the loop does not await."""

import _thread
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tfinit.core import limits
from tfinit.core.hints import Any, ParamSpec, TypeVar
from tfinit.system import tasks
from tfinit.system.posix import attempt

P = ParamSpec("P")
T = TypeVar("T")


_alarm: list[int] = []  # the pipe by which a thread wakes the loop
_resting: list[Callable[[Callable[[], None]], None]] = []  # hands a call to an idle thread
os.register_at_fork(after_in_child=_alarm.clear)
os.register_at_fork(after_in_child=_resting.clear)


def prepare_alarm() -> None:
    if not _alarm:
        _alarm.extend(os.pipe())
        for fd in _alarm:
            os.set_blocking(fd, False)
        tasks.start(tasks.discard(_alarm[0]), "service")


def wake_loop() -> None:
    """A thread calls this to have the tasks' conditions tested."""
    for fd in _alarm[1:]:
        attempt(os.write, fd, b".")


async def off_loop(work: Callable[P, T], *arguments: P.args, **more: P.kwargs) -> T:
    """Raises TimeoutError at the task's deadline, though the call itself may still go through."""
    return await acquire(partial(work, *arguments, **more), lambda _: None)


async def acquire(work: Callable[[], T], give_back: Callable[[T], object]) -> T:
    """As ``off_loop``, but what comes after we have stopped waiting for it is given back."""
    values: list[T] = []
    errors: list[Exception] = []
    is_wanted = True

    def discard() -> None:
        with suppress(Exception):  # the list is empty if the other thread was first
            give_back(values.pop())

    def call() -> None:
        try:
            values.append(work())
        except Exception as error:
            errors.append(error)
        if not is_wanted:
            discard()
        with suppress(Exception):  # the loop's next turn finds the answer anyway
            wake_loop()

    prepare_alarm()
    _start(call)
    try:
        if not await tasks.until(lambda: values or errors):
            raise TimeoutError(errno.ETIMEDOUT, "the filesystem did not answer in time")
        if errors:
            raise errors[0]
        return values.pop()
    finally:
        is_wanted = False
        if values:
            _start(discard)


def briefly(seconds: float, work: Callable[..., T], *arguments: Any) -> T | None:
    """This blocks, so it is not for the loop. None if the call fails or takes longer."""
    values: list[T | None] = [None]
    done = _thread.allocate_lock()
    done.acquire()

    def call() -> None:
        with suppress(Exception):
            values[0] = work(*arguments)
        done.release()

    _start(call)
    done.acquire(timeout=seconds)
    return values[0]


def _start(call: Callable[[], None]) -> None:
    try:
        _resting.pop()(call)
    except IndexError:
        try:
            _thread.start_new_thread(_work, ([call],))
        except RuntimeError:  # the container is at its limit of processes
            call()


def _work(calls: list[Callable[[], None]]) -> None:
    """One thread is kept, since each new pid makes every tfinit here walk its processes."""
    is_idle = _thread.allocate_lock()

    def hand_over(call: Callable[[], None]) -> None:
        calls.append(call)
        is_idle.release()

    while is_idle.acquire():
        calls.pop()()
        if _resting:
            return
        _resting.append(hand_over)


def in_background(work: Callable[..., object], *arguments: Any) -> None:
    """For clean-up. Our exit waits for it, but only for a while."""

    async def call() -> None:
        with suppress(TimeoutError):
            await off_loop(work, *arguments)

    tasks.start(call(), "record", limits.DISK_HANG)

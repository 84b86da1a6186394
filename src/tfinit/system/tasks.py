"""Work that waits, written as generators and run by the one loop.

A task yields a list of jobs and is resumed with their results, or yields a number of seconds and
is resumed after them. Whatever could hang runs as a job in a process of its own, which can be
killed.
"""

import os
import signal
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple, TypeVar

from tfinit.system import log, system
from tfinit.system.loop import Loop
from tfinit.system.spawn import close_all_but, exit_code, fork, spawn, start_failure_code

# An engine takes tens of megabytes, so only a few start at once. One that has run for a second
# is waiting for its backend, and does not hold up the rest.
FRESH_JOBS, FRESH_FOR, MOST_JOBS = 4, 1.0, 16
MOST_OUTPUT = 1 << 16


class Job(NamedTuple):
    work: Sequence[str] | Callable[[], str]  # a command line, or a function to call in a fork
    deadline: Callable[[], float]  # a function, since a stop can bring it forward
    env: Mapping[str, str] = {}
    directory: str = "/"
    timeout: float = inf
    output: int | None = None  # a descriptor to write to, in place of `Result.output`
    admit: Callable[[], bool] = lambda: True  # asked just before it starts
    dies_with_us: bool = False


class Result(NamedTuple):
    code: int | None  # None if it ran out of time, or was not admitted
    output: str = ""


T = TypeVar("T")
Task = Generator[list[Job] | float, list[Result], T]


def run(job: Job) -> Task[Result]:
    (result,) = yield [job]
    return result


class _Slot:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.pid = 0
        self.fd = -1
        self.started = inf
        self.output = b""
        self.result: Result | None = None

    def deadline(self) -> float:
        return min(self.job.deadline(), self.started + self.job.timeout)


class Tasks:
    def __init__(self, loop: Loop) -> None:
        self.wake = inf
        self.pids: set[int] = set()
        self._loop = loop
        self._waits: dict[Task[None], list[_Slot] | float] = {}

    def __len__(self) -> int:
        return len(self._waits)

    def add(self, task: Task[None]) -> None:
        self._waits[task] = []
        self._resume(task, None)
        self.wake = 0

    def advance(self) -> None:
        self.wake = inf
        for task, wait in list(self._waits.items()):
            if isinstance(wait, float):
                if time.monotonic() >= wait:
                    self._resume(task, [])
            elif len(results := [slot.result for slot in wait if slot.result]) == len(wait):
                self._resume(task, results)

        now = time.monotonic()
        slots = [slot for wait in self._waits.values() if isinstance(wait, list) for slot in wait]
        slots = [slot for slot in slots if slot.result is None]
        for slot in slots:
            if now >= slot.deadline():
                self._finish(slot, None)
            elif not slot.pid and self._has_room(slots, now):
                self._start(slot)
            waiting_for_room = inf if slot.pid else now + FRESH_FOR / 10
            self.wake = min(self.wake, slot.deadline(), waiting_for_room)
        sleeps = [wait for wait in self._waits.values() if isinstance(wait, float)]
        self.wake = min([self.wake, *sleeps])

    def abandon(self) -> None:
        """End every task now; their ``finally`` blocks run."""
        while self._waits:
            task, wait = self._waits.popitem()
            for slot in wait if isinstance(wait, list) else ():
                self._finish(slot, None)
            with log.contained("end a task"):
                task.close()

    def _resume(self, task: Task[None], results: list[Result] | None) -> None:
        try:
            wait = next(task) if results is None else task.send(results)
        except Exception as end:
            del self._waits[task]
            if not isinstance(end, StopIteration):
                log.fault("finish a task", end)
        else:
            self._waits[task] = (
                [_Slot(job) for job in wait] if isinstance(wait, list) else time.monotonic() + wait
            )

    @staticmethod
    def _has_room(slots: list[_Slot], now: float) -> bool:
        ages = [now - slot.started for slot in slots if slot.pid and slot.result is None]
        return len(ages) < MOST_JOBS and sum(age < FRESH_FOR for age in ages) < FRESH_JOBS

    def _start(self, slot: _Slot) -> None:
        if not slot.job.admit():
            self._finish(slot, None)
            return
        try:
            slot.fd, writer = os.pipe()
            os.set_blocking(slot.fd, False)
            try:
                slot.pid = _launch(slot.job, writer)
            finally:
                os.close(writer)
        except OSError as error:
            self._finish(slot, start_failure_code(error))
            return

        def on_status(status: int) -> None:
            if not os.WIFSTOPPED(status):
                self.pids.discard(slot.pid)
                self._finish(slot, exit_code(status))

        slot.started = time.monotonic()
        self.pids.add(slot.pid)
        self._loop.children[slot.pid] = on_status
        self._loop.watch(slot.fd, lambda: self._read(slot))

    def _read(self, slot: _Slot) -> None:
        with suppress(BlockingIOError):
            data = os.read(slot.fd, MOST_OUTPUT)
            slot.output = (slot.output + data)[-MOST_OUTPUT:]
            if not data:
                self._loop.unwatch(slot.fd)

    def _finish(self, slot: _Slot, code: int | None) -> None:
        if slot.result is not None:
            return
        if slot.pid in self.pids:
            for kill in (os.killpg, os.kill):  # a fork may not have made its group yet
                with suppress(OSError):
                    kill(slot.pid, signal.SIGKILL)
        if slot.fd >= 0:
            self._read(slot)
            self._loop.close(slot.fd)
        slot.result = Result(code, slot.output.decode(errors="replace"))
        self.wake = 0


def _launch(job: Job, writer: int) -> int:
    work, parent = job.work, os.getpid()

    def bind_to_us() -> None:
        if job.dies_with_us:
            system.signal_on_parent_death(signal.SIGKILL)
            if os.getppid() != parent:  # it died before the kernel was told
                os._exit(1)

    def prepare() -> None:
        os.setsid()  # out of reach of the Ctrl-C and the group signals meant for the run
        bind_to_us()
        os.chdir(job.directory)
        output = os.dup(writer if job.output is None else job.output)
        for source, fd in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, fd)

    if not callable(work):
        return spawn(work, job.env, prepare)

    def call() -> None:
        os.setsid()
        bind_to_us()
        close_all_but([writer])
        os.environ.clear()
        os.environ.update(job.env)
        os.write(writer, work().encode())

    return fork(call)

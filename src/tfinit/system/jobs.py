"""Work that uses the network or runs a program, each in a process that can be killed."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from math import inf
from typing import NamedTuple

from tfinit.system import host, tasks
from tfinit.system.portable import attempt
from tfinit.system.spawn import close_all_but, execute, exit_code, fork, start_failure_code

# An engine takes tens of megabytes, so only a few start at once. One that has run for a second
# is waiting for its backend, and does not hold up the rest.
FRESH_JOBS, FRESH_FOR, MOST_JOBS = 4, 1.0, 16
MOST_OUTPUT = 1 << 16

_started: dict[int, float] = {}  # by pid


class Job(NamedTuple):
    work: Sequence[str] | Callable[[], str]  # a command line, or a function to call in a fork
    env: Mapping[str, str] = {}
    directory: str = "/"
    timeout: float = inf
    output: int | None = None  # a descriptor to write to, in place of `Result.output`
    admit: Callable[[], bool] = lambda: True  # asked just before it starts
    dies_with_us: bool = False
    most_output: int = MOST_OUTPUT  # the end of it is kept


class Result(NamedTuple):
    code: int | None  # None if it ran out of time, or was not admitted
    output: str = ""


async def run(job: Job) -> Result:
    while not _has_room() and tasks.time_left() > 0:
        await tasks.until(_has_room, FRESH_FOR / 10)
    if tasks.time_left() <= 0 or not job.admit():
        return Result(None)
    status, parent = list[int](), os.getpid()
    with ExitStack() as cleanup:
        try:
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            with open(writer, "wb"):  # closes our copy
                pid = fork(lambda: _perform(job, writer, parent))
        except OSError as error:
            return Result(start_failure_code(error))
        tasks.helpers()[pid], _started[pid] = status, time.monotonic()
        cleanup.callback(_end, pid)
        with tasks.patience(job.timeout):
            output = await _collect(reader, status, job.most_output)
        return Result(exit_code(status[0]) if status else None, output.decode(errors="replace"))


def _end(pid: int) -> None:
    del _started[pid]
    for kill in (os.killpg, os.kill) if pid in tasks.helpers() else ():  # it may have no group yet
        attempt(kill, pid, signal.SIGKILL)


def _has_room() -> bool:
    now = time.monotonic()
    fresh = sum(now - started < FRESH_FOR for started in _started.values())
    return len(_started) < MOST_JOBS and fresh < FRESH_JOBS


async def _collect(fd: int, status: list[int], most: int) -> bytearray:
    output = bytearray()
    os.set_blocking(fd, False)
    while not status and tasks.time_left() > 0:
        await tasks.until(lambda: status, fd=fd)
        if (data := attempt(os.read, fd, MOST_OUTPUT)) is not None:
            output += data
            del output[:-most]
            fd = fd if data else -1
    return output


def _perform(job: Job, writer: int, parent: int) -> int:
    os.setsid()  # out of reach of the Ctrl-C and the group signals meant for the run
    if job.dies_with_us:
        host.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != parent:  # it died before the kernel was told
            return 1
    if callable(job.work):
        close_all_but([writer])
        os.environ.clear()
        os.environ.update(job.env)
        os.write(writer, job.work().encode())
        return 0
    try:
        os.chdir(job.directory)
        output = os.dup(writer if job.output is None else job.output)
        for source, fd in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, fd)
        execute(job.work, job.env)
    except OSError as error:
        return start_failure_code(error)

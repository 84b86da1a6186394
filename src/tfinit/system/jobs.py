"""Work that uses the network or runs a program, each in a process that can be killed."""

import _pickle as pickle  # `pickle` itself would add a fifth of a megabyte to each supervisor
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from math import inf
from typing import Any, NamedTuple

from tfinit.core import limits
from tfinit.system import host, spawn, tasks
from tfinit.system.posix import attempt

# An engine takes tens of megabytes, so only a few start at once. One that has run for a while
# is waiting for its backend, and does not hold up the rest.
# A job that has waited for a second no longer counts as fresh, so a slow backend delays others only
# if nearly all of the jobs hang at once.
FRESH_JOBS, MOST_JOBS = 4, 16
MOST_OUTPUT = 1 << 16

_started: dict[int, float] = {}  # by pid
Wanted = Callable[[], bool]
always: Wanted = lambda: True  # noqa: E731


class Job(NamedTuple):
    work: Sequence[str] | Callable[[], object]  # a command line, or a function to call in a fork
    env: Mapping[str, str] = {}
    directory: str = "/"
    timeout: float = inf
    output: int | None = None  # a descriptor to write to, in place of `Result.output`
    admit: Wanted = always  # asked just before it starts
    dies_with_us: bool = False
    most_output: int = MOST_OUTPUT  # the end of it is kept
    on_start: Callable[[int], object] = bool  # it is given the pid
    on_output: Callable[[bytes], object] = bool  # it is given each piece, as that comes
    is_run: bool = False  # the supervisor follows it as it does any engine, and we never kill it


class Result(NamedTuple):
    code: int | None  # None if it ran out of time, or was not admitted
    output: str = ""
    value: Any = None  # what a function has returned


async def run(job: Job) -> Result:
    while not _has_room() and tasks.time_left() > 0:
        await tasks.until(_has_room, limits.MOMENT)
    if tasks.time_left() <= 0 or not job.admit():
        return Result(None)
    status, parent = list[int](), os.getpid()
    with ExitStack() as cleanup:
        try:
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            with open(writer, "wb"):  # closes our copy
                pid = spawn.fork(lambda: _perform(job, writer, parent))
        except OSError as error:
            return Result(spawn.start_failure_code(error))
        tasks.helpers()[pid], _started[pid] = status, time.monotonic()
        cleanup.callback(_end, pid)
        if job.is_run:
            tasks.runs().add(pid)
        job.on_start(pid)
        with tasks.within(job.timeout):
            output = await _collect(reader, status, job)
    code = spawn.exit_code(status[0]) if status else None
    if callable(job.work):
        return Result(code, value=pickle.loads(output) if code == 0 else None)
    return Result(code, output.decode(errors="replace"))


def _end(pid: int) -> None:
    del _started[pid]
    is_ours_to_end = pid in tasks.helpers() and pid not in tasks.runs()
    for kill in (os.killpg, os.kill) if is_ours_to_end else ():  # it may have no group yet
        attempt(kill, pid, signal.SIGKILL)


def _has_room() -> bool:
    now = time.monotonic()
    fresh = sum(now - started < limits.PROBE for started in _started.values())
    return len(_started) < MOST_JOBS and fresh < FRESH_JOBS


async def _collect(fd: int, status: list[int], job: Job) -> bytearray:
    output = bytearray()
    os.set_blocking(fd, False)
    while tasks.time_left() > 0:
        await tasks.until(lambda: status, fd=fd)
        if (data := attempt(os.read, fd, MOST_OUTPUT)) is not None:
            output += data
            job.on_output(data)
            del output[: -job.most_output]
            fd = fd if data else -1
        if status and not data:  # a job can end long before we have read all that it wrote
            break
    return output


def _perform(job: Job, writer: int, parent: int) -> int:
    os.setsid()  # out of reach of the Ctrl-C and the group signals meant for the run
    if job.dies_with_us:
        host.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != parent:  # it died before the kernel was told
            return 1
    if callable(job.work):
        spawn.close_all_but([writer])
        os.environ.clear()
        os.environ.update(job.env)
        with open(writer, "wb") as answer:
            pickle.dump(job.work(), answer)
        return 0
    try:
        os.chdir(job.directory)
        output = os.dup(writer if job.output is None else job.output)
        for source, fd in ((spawn.open_null(), 0), (output, 1), (output, 2)):
            os.dup2(source, fd)
        spawn.execute(job.work, job.env)
    except OSError as error:
        return spawn.start_failure_code(error)

"""Ends all that a test run or a tool has started, however that run itself ends.

Servers and engines have sessions of their own, so no signal to the run reaches them. A PID
namespace, a subreaper or a parent-death signal would change what the tests look at. So they only
carry a mark in their environment, and a process that outlives the run kills whatever has it.
"""

import contextlib
import os
import subprocess
import sys
import uuid

import psutil

PREFIX = "LAB_MARK_"  # a variable for each run, since one may be inside another


def marks():
    """What every environment that is built from scratch must include."""
    return {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}


@contextlib.contextmanager
def on_duty():
    mark = PREFIX + uuid.uuid4().hex
    # The janitor waits for the end of its input, which comes even if we get SIGKILL.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ):
        os.environ[mark] = "1"
        try:
            yield
        finally:
            del os.environ[mark]


def _marked(mark):
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if mark in (process := psutil.Process(pid)).environ():
                found.add(process)
    for process in list(found):  # a child may have cleared its environment
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _sweep(mark):
    # Twice, since one look can miss a process that forks or executes at that instant.
    while found := _marked(mark) or _marked(mark):
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    sys.stdin.read()
    _sweep(sys.argv[1])

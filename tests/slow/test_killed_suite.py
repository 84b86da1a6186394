"""A `make test` that is killed leaves nothing running."""

import contextlib
import signal
import sys
from pathlib import Path

import pytest

from lab import tools
from lab.running import attempt, is_alive
from lab.waiting import until

pytestmark = pytest.mark.only_from("pairs")

HERE = Path(__file__).parent
ENDS = {
    "KILL to make": lambda make: make.signal(signal.SIGKILL),
    "KILL to pytest": lambda make: make.children()[0].kill(),
    "KILL to the group": lambda make: make.signal_group(signal.SIGKILL),
    "TERM to make": lambda make: make.signal(signal.SIGTERM),
    "Ctrl-C": lambda make: make.signal_group(signal.SIGINT),
}


@pytest.mark.parametrize("end", ENDS)
def test_nothing_is_left_running(start, system_tool, tmp_path, end):
    ready = tmp_path / "ready"
    make = start(
        *(system_tool("make"), "-C", HERE.parents[1], "--assume-old=install", "test"),
        *(
            f"VENV={sys.prefix}",
            f"ARGS=-n1 --depth=all -pno:cacheprovider {HERE / 'stuck_run.py'}",
        ),
        env={"LAB_TOOLS": str(tools.HOME), "LAB_READY": str(ready), "TMPDIR": str(tmp_path)},
    )
    until(lambda: ready.exists() or make.popen.poll() is not None, make.output, timeout=120)
    assert ready.exists(), make.output()
    started = make.main.children(recursive=True)

    def alive():
        return [attempt(process.name) for process in started if is_alive(process)]

    try:
        assert {"minio", "postgres", "terraform", "tfinit", "canary"} <= set(alive())
        ENDS[end](make)
        with contextlib.suppress(TimeoutError):
            until(lambda: not alive(), timeout=20)
        assert alive() == []
    finally:
        for process in started:
            attempt(process.kill)

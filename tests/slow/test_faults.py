"""Whichever of its own functions fails, the init passes the signal on, reaps and exits."""

import ast
import os
import shutil
import zlib
from pathlib import Path

import pytest

import tfinit
from lab.sites import patched

SOURCE = Path(tfinit.__file__).parent
PACKAGES = ("core", "system", "terraform", "records", "locks", "watch", "outputs", "supervisor")
# What the plain init that is left is made of.
LAST_RESORT = ("system.spawn", "system.log", "supervisor.fallback", "core.settings")
LAST_RESORT_PARTS = "Command.__init__ Command.start Command.state Stop.__init__ Tracker.close"
LAST_RESORT_PARTS += (
    " restore_limit supervise terminal_group unhandled own_environ is_engine family briefly _start"
    " _read _environ attempt post _work"
)
BEFORE_THE_COMMAND = "is_link_name", "in_front_of"  # exit code 125, with nothing started
EVERY = int(os.environ.get("LAB_EVERY", "8"))  # 1 tries them all
BREAK = """
import tfinit.{module} as module
*owners, last = "{name}".split(".")
found = vars(getattr(module, owners[0]) if owners else module)[last]
for wrapped in ("fget", "func", "__wrapped__"):
    found = getattr(found, wrapped, found)
broken = (lambda *_, **__: 1 / 0).__code__
found.__code__ = broken.replace(co_freevars=found.__code__.co_freevars)
"""


def functions():
    for path in sorted(path for package in PACKAGES for path in (SOURCE / package).glob("*.py")):
        module = f"{path.parent.name}.{path.stem}"
        for node in ast.parse(path.read_text()).body if module not in LAST_RESORT else ():
            is_class = isinstance(node, ast.ClassDef)
            for one in node.body if is_class else [node]:
                if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef):
                    name = f"{node.name}.{one.name}" if is_class else one.name
                    if {name, one.name}.isdisjoint(
                        [*LAST_RESORT_PARTS.split(), *BEFORE_THE_COMMAND]
                    ):
                        yield module, name


# By name, so that a new function does not change which of the others are tried.
SAMPLE = [
    (module, name)
    for module, name in functions()
    if zlib.crc32(name.encode()) % EVERY == 0 or name == "wake_loop"  # that one runs in a thread
]


@pytest.mark.parametrize(("module", "name"), SAMPLE)
def test_a_fault_anywhere(start, tmp_path, module, name):
    """The engine is a shell of that name, so that this needs no backend."""
    engine = shutil.copy("/bin/sh", tmp_path / "terraform")
    (tmp_path / "apply").write_text("trap 'exit 1' INT; echo ready; while sleep 0.05; do :; done")
    script = (
        f"trap 'exit 7' TERM; env --default-signal {engine} apply | cat & wait; sleep 600 & wait"
    )
    options = ["--grace=5s", "--state-dir=state", "--report=report", "--hook=true", "--"]
    program = patched(BREAK.format(module=module, name=name))
    running = start(*program, *options, "sh", "-c", script, namespace=True).wait_for("ready")
    assert running.signal().wait(timeout=20) == 7, running.output()
    assert "Traceback" not in running.output()


def test_a_fault_that_ends_supervision_is_named_with_its_place(start):
    program = patched(BREAK.format(module="core.stop", name="Stop.on_signal"))
    running = start(*program, "--grace=2s", "sh", "-c", "trap '' TERM; echo ready; sleep 600")
    assert running.wait_for("ready").signal().wait() == 137
    assert "ZeroDivisionError at tfinit.core.stop line" in running.output()
    assert "as tini does" in running.output()

"""Whichever of its own functions fails, the init starts the command, signals it and exits.

A traced run shows which functions a stop calls, in any of tfinit's processes. Only those are
broken, and a fault counts only if it was reached.
"""

import re
import shutil
import sys
import zlib

import pytest

from lab.sites import base_env, patched
from lab.waiting import until

SHARES = 64  # the functions are divided by name, so a new one does not move the others
DEEP = pytest.mark.only_from("all")
# The plain init that is left after a fault is made of these, and so is the copying of output.
LAST_RESORT = """__main__ main system.spawn system.log init.fallback core.hints Command.start
    Command.state restore_limit post unhandled Tracker.close _work Tap._copy Tap._take Spool.put
    Spool._write Spool._write_all JournalWriter._observe is_ready Command.has_terminal"""
# These find out what is to be run, and how. After a fault there, nothing is started in its place.
BEFORE_THE_START = """cli.main cli.launch cli.configure cli.shield core.options
    cli.local_paths core.paths _around_command options_in effect_of
    core.settings shield.inherited shield.lookup family is_engine is_link_name in_front_of parse
    _split supervise Command.__init__ Stop.__init__ Deadlines.__init__ CommandSignals.__init__
    Linux.own_environ Linux.mounts_of _environ _link _read attempt terminal_group briefly _start
    Tap.close_inlet shield fork_with_line Channel.__init__ Keeper.__init__ Linux.adopt_orphans"""
TRACE = """
import sys, threading, _thread
seen = set()
def trace(frame, event, _):
    name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
    if event == "call" and name[0].startswith("tfinit.") and name not in seen:
        seen.add(name)
        with open({path!r}, "a") as file:
            print(*name, frame.f_code.co_flags & 1, file=file)
start = _thread.start_new_thread
_thread.start_new_thread = lambda work, given: start(
    lambda: (sys.setprofile(trace), work(*given)), ()
)
threading.setprofile(trace)
sys.setprofile(trace)
"""
BREAK = """
import builtins, importlib
builtins.reach = lambda: os.close(os.open({path!r}, os.O_CREAT))
*owners, last = "{name}".split(".")
module = importlib.import_module("{module}")
found = vars(getattr(module, owners[0]) if owners else module)[last]
for wrapped in ("fget", "__func__", "__wrapped__"):
    found = getattr(found, wrapped, found)
broken = (lambda *_, **__: reach() or 1 / 0).__code__
found.__code__ = broken.replace(co_freevars=found.__code__.co_freevars)
"""
APPLY = "trap 'exit 1' INT; echo ready; while sleep 0.05; do :; done"
# One engine is called through the shield, and one by its path. Each is a shell of that name.
SCRIPT = """trap 'exit 7' TERM
(cd shielded; env --default-signal terraform apply | cat) &
(cd watched; env --default-signal ../bin/terraform apply | cat) &
wait; sleep 600 & wait"""


def is_among(names, module, name):
    return not {module.removeprefix("tfinit."), name}.isdisjoint(names.split())


def stop_with(start, folder, patch, may_not_start=False):
    """The shield's links lead to the program that was started, so they get the patch too."""
    for name in ("bin", "shielded", "watched"):
        (folder / name).mkdir(parents=True)
        (folder / name / "apply").write_text(APPLY)
    shutil.copy("/bin/sh", folder / "bin/terraform")
    (program := folder / "bin/tfinit").write_text(f"#!{sys.executable}\n{patched(patch)[-1]}")
    program.chmod(0o755)
    options = ["--grace=5s", "--state-dir=state", "--report=report", "--hook=true", "--"]
    env = {"PATH": f"{folder}/bin:{base_env(folder)['PATH']}"}
    running = start(
        "env", "-C", folder, program, *options, "sh", "-c", SCRIPT, env=env, namespace=True
    )

    def has_given_up():
        return may_not_start and re.search("could not (go on|start the keeper)", running.output())

    until(lambda: running.output().count("ready") == 2 or has_given_up(), running.output, 20)
    if running.output().count("ready") == 2:
        assert running.signal().wait(timeout=20) == 7, running.output()
    assert "Traceback" not in running.output(), running.output()
    running.close()


def called_in_a_stop(start, folder):
    stop_with(start, folder, TRACE.format(path=str(trace := folder / "trace")))
    calls = {tuple(line.split()) for line in trace.read_text().splitlines()}
    return {
        (module, name)
        for module, name, is_function in calls
        if is_function == "1" and "<" not in name
        if not is_among(LAST_RESORT, module, name)
    }


def test_the_traced_stop_goes_through_the_shield_and_the_watch(start, tmp_path):
    modules = {module for module, _ in called_in_a_stop(start, tmp_path)}
    wanted = "shield.front shield.keeper shield.below engines.canary_process engines.pause"
    assert modules >= {f"tfinit.{name}" for name in wanted.split()}


@pytest.mark.promise(8)
@pytest.mark.parametrize(
    "share", [*range(4), *(pytest.param(it, marks=DEEP) for it in range(4, SHARES))]
)
def test_a_fault_anywhere(start, tmp_path, share, record_property):
    reached, broken = [], []
    for module, name in sorted(called_in_a_stop(start, tmp_path / "traced")):
        if zlib.crc32(name.encode()) % SHARES == share:
            mark = tmp_path / f"{module}.{name}.reached"
            patch = BREAK.format(module=module, name=name, path=str(mark))
            try:
                stop_with(
                    start, mark.with_suffix(""), patch, is_among(BEFORE_THE_START, module, name)
                )
            except (AssertionError, TimeoutError) as failure:
                broken.append(f"{module}.{name}: {str(failure)[-600:]}")
            reached += [name] if mark.exists() else []
    record_property("faults_reached", len(reached))
    assert broken == []
    assert reached


def test_a_fault_that_ends_supervision_is_named_with_its_place(start):
    program = patched(
        BREAK.format(module="tfinit.core.stop", name="Stop.on_signal", path="reached")
    )
    running = start(*program, "--grace=2s", "sh", "-c", "trap '' TERM; echo ready; sleep 600")
    assert running.wait_for("ready").signal().wait() == 137
    assert "ZeroDivisionError at tfinit.core.stop line" in running.output()
    assert "as tini does" in running.output()

"""Our own program, as the shield's links have to start it again from inside a user's script."""

import os
import stat
import sys

from tfinit.shield import lookup
from tfinit.system import is_single_file

LONGEST_INTERPRETER = 250  # the kernel reads 255 bytes of a script's first line


def path() -> str:
    """The single file, or our script, or for `python -m tfinit` that installation's script."""
    for one in (
        sys.executable,
        sys.argv[0],
        os.path.join(os.path.dirname(sys.executable), "tfinit"),
    ):
        if not one.endswith(".py") and lookup.is_tfinit(one):
            return os.path.realpath(one)
    raise OSError("tfinit cannot reach its own program, to link to it")


def isolating_script(program: str) -> bytes:
    """A script that runs it with our modules, whatever PYTHONPATH or HOME the caller has.

    It is empty where none is needed, or where none would start.
    """
    python = os.fsencode(sys.executable)
    fits = len(python.split()) == 1 and len(python) < LONGEST_INTERPRETER
    if is_single_file or not fits or "PYTHONHOME" in os.environ:
        return b""
    folders = sys.path if sys.flags.safe_path else sys.path[1:]
    lines = f"import sys\nsys.path[:] = {folders!a}\nwith open({program!a}, 'rb') as file:\n"
    lines += "    source = file.read()\nexec(source)\n"
    return b"#!%b -I\n# %b\n%b" % (python, lookup.SIGN, lines.encode())


def is_for_everybody(program: str) -> bool:
    """Whether any user may run it. One that root has installed in its home is not."""
    needed = [program] if is_single_file else [program, sys.executable, os.path.dirname(__file__)]
    paths = {*needed, *map(os.path.realpath, needed)}
    try:
        while paths:
            if not all(os.stat(one).st_mode & stat.S_IXOTH for one in paths):
                return False
            paths = set(map(os.path.dirname, paths)) - paths
    except OSError:
        return False
    return True

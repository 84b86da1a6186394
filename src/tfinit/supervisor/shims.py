"""``--shield``: a folder of links to tfinit, named after the engines on the command's PATH."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tfinit.supervisor.command import Program
from tfinit.system.files import scratch
from tfinit.system.portable import attempt
from tfinit.terraform import lookup, names

ENGINES = "TFINIT_ENGINE"  # by which a link knows that its name is an engine's


@contextmanager
def in_front_of(program: Program, globs: Sequence[str]) -> Iterator[Program]:
    env, (command, *arguments) = dict(program.env), program.argv
    folders, ourselves = lookup.folders_on_path(env), _own_program()
    with ExitStack() as cleanup:
        if not (shims := attempt(cleanup.enter_context, scratch())):
            raise OSError("--shield needs room for a few links, in /dev/shm or in TMPDIR")
        os.chmod(shims, 0o755)  # the command may change its user
        for name, path in _engines_in(folders, globs).items():
            if not lookup.is_tfinit(path):
                os.symlink(ourselves, os.path.join(shims, name))
        is_bare = lookup.is_program(command) and not lookup.is_tfinit(command)
        if program.is_engine and "/" in command and is_bare:
            link = os.path.join(shims, ".command", os.path.basename(command))
            os.mkdir(os.path.dirname(link))
            os.symlink(ourselves, link)
            os.symlink(os.path.abspath(command), link + ".real")
            command = link
        env["PATH"] = f"{shims}:{env.get('PATH', os.defpath)}"
        env |= {ENGINES: ",".join(globs)} if globs else {}
        yield program._replace(argv=(command, *arguments), env=env)


def _engines_in(folders: list[str], globs: Sequence[str]) -> dict[str, str]:
    """The first of each name."""
    found: dict[str, str] = {}
    for folder in folders:
        for name in attempt(os.listdir, folder) or ():
            path = os.path.join(folder, name)
            if names.is_link_name(name, globs) and lookup.is_program(path):
                found.setdefault(name, path)
    return found


def _own_program() -> str:
    """The single file, or our script, or for `python -m tfinit` that installation's script."""
    for path in (
        sys.executable,
        sys.argv[0],
        os.path.join(os.path.dirname(sys.executable), "tfinit"),
    ):
        if not path.endswith(".py") and lookup.is_tfinit(path):
            return os.path.realpath(path)
    raise OSError("--shield cannot find the tfinit program to link to; run it as `tfinit`")

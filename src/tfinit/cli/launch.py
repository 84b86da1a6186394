"""``tfinit [OPTIONS] COMMAND``, once its words are understood."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from tfinit.cli import options
from tfinit.supervisor import init
from tfinit.supervisor.command import Command, Program
from tfinit.system import host, is_single_file, log
from tfinit.terraform import names


def supervise(given: Mapping[str, Any], argv: tuple[str, ...], blocked: frozenset[int]) -> int:
    environ = host.own_environ()
    settings = options.configure(given, environ)
    program = Program(argv, environ, blocked, names.is_engine(argv[0], settings.engines), False)
    if program.is_engine:
        from tfinit.core import invocation

        asked = invocation.parse(argv[1:], environ)
        program = program._replace(locks=asked.locking)
        if asked.operation == "init" and (cache := given.get("plugin_cache")):
            program, settings = _with_cache(program, cache), settings._replace(shield=False)
    if not settings.shield:
        return init.supervise(settings, environ, Command(program, settings.group))
    from tfinit.supervisor import shims

    with shims.in_front_of(program, settings.engines) as shielded:
        return init.supervise(settings, environ, Command(shielded, settings.group))


def _with_cache(program: Program, cache: str) -> Program:
    verbosity, is_json = log.style()
    argv = (names.PLUGIN_CACHE, cache, f"{verbosity},{is_json:d}", *program.argv)
    if is_single_file:
        return program._replace(argv=argv, file=os.path.abspath(sys.executable))
    isolation = "-I" if sys.flags.isolated else "-P"
    return program._replace(argv=(sys.executable, isolation, "-m", *argv))

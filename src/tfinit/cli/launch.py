"""``tfinit [OPTIONS] COMMAND``, once its words are understood."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tfinit.cli import options
from tfinit.engines import names
from tfinit.init import as_init as init
from tfinit.init.command import Command, Program
from tfinit.shield import links as shims
from tfinit.shield import lookup
from tfinit.system import host, is_single_file, log, tree

if TYPE_CHECKING:
    from tfinit.system.taps import Tap

# A nested tfinit needs these before its engine starts, which is before the one above can call it.
_FROM_ABOVE = ("unlock", "records", "state_dir")


def supervise(given: Mapping[str, Any], argv: tuple[str, ...], blocked: frozenset[int]) -> int:
    environ = host.own_environ()
    settings = options.configure({**_from_above(given, environ), **given}, environ)
    program = Program(argv, environ, blocked)
    if names.is_engine(argv[0], settings.engines):
        from tfinit.core import invocation

        asked = invocation.parse(argv[1:], environ)
        is_front = lookup.is_tfinit(lookup.first_on_path(argv[0], environ) or "")
        program = program._replace(asked=asked, is_front=is_front)
        if asked.operation == "init" and (cache := given.get("plugin_cache")):
            command = Command(_with_cache(program, cache), settings.group)
            return init.supervise(settings, environ, command)
        if not settings.shield:
            has_journal = settings.shield is None and invocation.has_journal(asked.operation)
            is_tapped = has_journal and host.sees_processes and not is_front
            return init.supervise(
                settings, environ, Command(program, settings.group, _taps(is_tapped))
            )
    with shims.in_front_of(program, settings) as shielded:
        return init.supervise(settings, environ, Command(shielded, settings.group))


def _taps(is_wanted: bool) -> "list[Tap]":
    if not is_wanted:
        return []
    from tfinit.system import taps

    return taps.in_front_of_output(always=True)


def _from_above(given: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    with suppress(Exception):
        if tree.tfinits_above():
            from tfinit.shield import inherited as inherit

            above = inherit.from_above(environ)
            inherited = {name: above[name] for name in _FROM_ABOVE if name in above}
            is_theirs = "state_dir" in above and "state_dir" not in given
            return inherited | {"recovers_all": not is_theirs}
    return {}


def _with_cache(program: Program, cache: str) -> Program:
    verbosity, is_json = log.style()
    argv = (names.PLUGIN_CACHE, cache, f"{verbosity},{is_json:d}", *program.argv)
    if is_single_file:
        return program._replace(argv=argv, file=os.path.abspath(sys.executable))
    isolation = "-I" if sys.flags.isolated else "-P"
    return program._replace(argv=(sys.executable, isolation, "-m", *argv))

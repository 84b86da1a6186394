"""The options that a shield takes on from the tfinits above it.

They are read from those processes, so they are known before the engine starts. A tfinit that may
not be looked at sends its settings later, by its socket.
"""

from collections.abc import Mapping
from contextlib import chdir, suppress
from typing import Any

from tfinit.cli import options, quick
from tfinit.system import host, tree

_NAMES = "grace reserve unlock no_early_probe state_dir log_format verbose quiet"
INHERITED = {name: options.variable_of(name) for name in _NAMES.split()}


def from_above(environ: Mapping[str, str]) -> dict[str, Any]:
    """Less those whose variable has been given another value on the way down."""
    given: dict[str, Any] = {}
    for process, (argv, theirs, _) in reversed(tree.tfinits_above()):
        directory = host.directory(process.pid)
        is_elsewhere = host.knows_mounts and not host.shares_our_mounts(process.pid)
        if theirs is None or not directory or is_elsewhere:
            continue
        with suppress(Exception), chdir(directory):  # which their paths start from
            typed = _typed(tree.arguments_of_tfinit(argv) or [])
            found = options.from_variables(theirs, given | typed)
            given = {
                name: found[name]
                for name, variable in INHERITED.items()
                if name in found and environ.get(variable) in (None, "", theirs.get(variable))
            }
    return given


def _typed(words: list[str]) -> dict[str, Any]:
    if found := quick.parse(words):
        return found[0]
    if not words or not words[0].startswith("-"):
        return {}
    from tfinit.cli import commands, parameters

    return parameters.typed(commands.cli.make_context("tfinit", words))

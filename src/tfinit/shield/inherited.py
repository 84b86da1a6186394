"""The options that a shield, or any nested tfinit, takes on from the tfinits above it.

They are read from those processes, so they are known before the engine starts. A tfinit that may
not be looked at sends its settings later, by its socket.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tfinit.cli import options, quick
from tfinit.system import host, tree

_NAMES = "grace reserve unlock no_early_probe assume_dead_after records state_dir"
_NAMES += " log_format verbose quiet"
INHERITED = {name: options.variable_of(name) for name in _NAMES.split()}


def from_above(environ: Mapping[str, str]) -> dict[str, Any]:
    """Less those whose variable has been given another value on the way down."""
    given: dict[str, Any] = {}
    for process, (argv, theirs, _) in reversed(tree.tfinits_above()):
        directory = host.directory(process.pid)
        is_elsewhere = host.knows_mounts and not host.shares_our_mounts(process.pid)
        if theirs is None or not directory or is_elsewhere:
            continue
        variables = {name: theirs.get(name, "") for name in INHERITED.values()}
        variables["TFINIT_STATE_DIR"] = _from(directory, variables["TFINIT_STATE_DIR"])
        with suppress(Exception):
            typed = _typed(_anchored(tree.arguments_of_tfinit(argv) or [], directory))
            found = options.from_variables(variables, given | typed)
            given = {
                name: found[name]
                for name, variable in INHERITED.items()
                if name in found and environ.get(variable) in (None, "", theirs.get(variable))
            }
    return given


def _anchored(words: list[str], directory: str) -> list[str]:
    """With a state directory that does not depend on ours."""
    found = []
    for before, word in zip(["", *words], words, strict=False):
        option = "--state-dir=" if word.startswith("--state-dir=") else ""
        is_path = option or before == "--state-dir"
        found.append(option + _from(directory, word.removeprefix(option)) if is_path else word)
    return found


def _from(directory: str, path: str) -> str:
    return path and os.path.join(directory, os.path.expanduser(path))


def _typed(words: list[str]) -> dict[str, Any]:
    if found := quick.parse(words):
        return found[0]
    if not words or not words[0].startswith("-"):
        return {}
    from tfinit.cli import parameters

    return parameters.typed_among(words)

"""A run's ``-var`` and ``-var-file``, which OpenTofu may need to decrypt its state or even unlock.

Their values can be secrets. So they stay in memory, and reach a probe in its environment and in
links to that memory. A record has only their names, and the paths of the files.
"""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from tfinit.backends.access import Variable
from tfinit.backends.workdir import text_of
from tfinit.core.backend import VARIABLE_FILES

Options = Iterable[tuple[str, str]]  # as ``Invocation.variables``


def read(options: Options, directory: str) -> tuple[Variable, ...]:
    """Files are read at once, since a script may remove them the moment that its engine ends."""
    found = []
    for option, value in options:
        if option == "var":
            found.append(Variable("", value))
        elif text := text_of(os.path.join(directory, value)):
            found.append(Variable(value, text))
    return tuple(found)


def names_in(options: Options) -> tuple[str, ...]:
    """Of each ``-var``. A word with no name before a `=` could be a secret."""
    pairs = (value.partition("=") for option, value in options if option == "var")
    return tuple(name for name, equals, _ in pairs if equals and name.isidentifier())


def for_record(variables: Sequence[Variable]) -> dict[str, str]:
    paths = [one.path for one in variables if one.path]
    return {VARIABLE_FILES: json.dumps(paths)} if paths else {}


def on_record(fingerprint: Mapping[str, str]) -> Options:
    with suppress(ValueError, TypeError):
        return [("var-file", str(one)) for one in json.loads(fingerprint.get(VARIABLE_FILES, ""))]
    return []


def files(variables: Sequence[Variable]) -> dict[str, str]:
    return {_name(number, one): one.text for number, one in enumerate(variables) if one.path}


def as_options(variables: Sequence[Variable], folder: str) -> str:
    """For TF_CLI_ARGS, with their ``files`` in that folder."""
    return shlex.join(
        f"-var-file={folder}/{_name(number, one)}" if one.path else f"-var={one.text}"
        for number, one in enumerate(variables)
    )


def _name(number: int, variable: Variable) -> str:
    """The ending tells the engine whether it is JSON."""
    return f"{number}{os.path.splitext(variable.path)[1]}"

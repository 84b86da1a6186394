"""Values whose meaning depends on what is on the disk."""

import os
from collections.abc import Mapping

from tfinit.core import limits, paths
from tfinit.core.settings import BadInput, unquoted
from tfinit.system.threads import briefly


def absolute(text: str, is_file: bool, source: str, environ: Mapping[str, str]) -> str:
    """Its volume may hang, and then the path gets the benefit of the doubt."""
    try:
        # What exists is meant as it is written, whatever odd characters it has.
        known = briefly(limits.ANSWER, _part_that_exists, text) or ""
        rest = text.removeprefix(known)
        path = os.path.expanduser(known + (rest and paths.read(rest, environ)))
        if path.startswith("~"):
            raise ValueError(f"{text!r} is in the home of a user who is not known here")
        is_wrong = briefly(limits.ANSWER, os.path.isdir if is_file else os.path.isfile, path)
        if is_wrong or (is_file and path.endswith("/")):
            raise ValueError(f"{text!r} is not {'a file' if is_file else 'a directory'}")
    except ValueError as error:
        example = "report.json" if is_file else "/var/lib/tfinit"
        raise BadInput(f"{source}: {error}; write it like {example}") from None
    return os.path.abspath(path)


def shell_line(text: str) -> str:
    """Quotes round the whole line were left by an env file, unless they hold a program's path."""
    line = text.replace("\r\n", "\n").rstrip("\r")
    inner = unquoted(line.strip())
    if inner is None or briefly(limits.ANSWER, os.path.isfile, os.path.expandvars(inner)):
        return line
    return inner if any(map(str.isspace, inner)) else line


def _part_that_exists(path: str) -> str:
    while path and not os.path.exists(path):
        path = os.path.dirname(path)
    return path.rstrip("/")

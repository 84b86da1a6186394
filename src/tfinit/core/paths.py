"""Paths as people write them where no shell reads them first, as in an env file or a manifest."""

import re
from collections.abc import Mapping

from tfinit.core.settings import bare

_VARIABLE = r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})"
_URL = r"([A-Za-z][A-Za-z0-9+.-]+)://"
_NO_PATH = {
    r"\$[({]|\{\{|%[A-Za-z_]{3,}%|<[^>]*>|`": "has a placeholder that nothing has filled in",
    r"^[A-Za-z]:/|\\": "is a Windows path, or has a backslash",
    r"^[\"'\u2018\u201c]|[\"'\u2019\u201d]$": "has a quote with no partner",
    r"[\0-\x1f]": "has a line break or a control character",
    r"^-": "looks like an option",
    r"(?i)^(=.*|true|false|yes|no|on|off|0|1|null|none|nil)$": "is no path",
}


class Unset(ValueError):
    """The path needs a variable that has no value."""


def read(text: str, environ: Mapping[str, str]) -> str:
    """The path that is meant, but for a leading ``~``. Raises ValueError."""

    def expand(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        if not (value := bare(environ.get(name, ""))):
            raise Unset(f"{text!r} needs ${name}, which is not set")
        return value

    path = re.sub(r"""^(["'])([^"']+)\1(?=/)""", r"\2", bare(text))  # as in "$HOME"/state
    path = re.sub(r"^file://(?=/)", "", path)
    _refuse_url(path)
    for pattern, problem in _NO_PATH.items():
        if re.search(pattern, re.sub(_VARIABLE, "x", path)):
            raise ValueError(f"{text!r} {problem}")
    _refuse_url(path := re.sub(_VARIABLE, expand, path))
    return path


def _refuse_url(text: str) -> None:
    if url := re.search(_URL, text):  # the rest of it may hold a password
        raise ValueError(f"{url[0]}... is a URL, and only a local path will do")

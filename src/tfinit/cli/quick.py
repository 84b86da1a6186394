"""The common command line, read without importing click, which would double a launch's time.

Whatever is not plainly ``[OPTIONS] [--] COMMAND`` is left to click, and so is every error.
"""

from typing import Any

from tfinit.cli import options
from tfinit.core.settings import BadInput

SUBCOMMANDS = ("prestop", "recover", "status", "check")


def parse(words: list[str]) -> tuple[dict[str, Any], tuple[str, ...]] | None:
    """The options that were typed, and the command."""
    known = {spelling: option for option in options.ALL for spelling in option.spellings}
    typed: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        word = rest.pop(0)
        spelling, equals, text = word.partition("=") if word.startswith("--") else (word, "", "")
        if not (option := known.get(spelling)):
            return None
        if not isinstance(option.kind, options.Value):
            if equals:
                return None
            typed[option.name] = option.kind == "flag" or typed.get(option.name, 0) + 1
            continue
        if not equals and not rest:
            return None
        try:
            value = option.read(text if equals else rest.pop(0))
        except BadInput:
            return None
        typed[option.name] = (*typed.get(option.name, ()), value) if option.kind.multiple else value
    if rest[:1] == ["--"]:
        del rest[0]
    elif rest and rest[0] in SUBCOMMANDS:
        return None
    return (typed, tuple(rest)) if rest else None

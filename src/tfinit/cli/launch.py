"""``tfinit [OPTIONS] COMMAND``."""

from collections.abc import Mapping
from contextlib import ExitStack

from tfinit.cli.configure import configure
from tfinit.core import options
from tfinit.core.hints import Any
from tfinit.core.settings import BadInput
from tfinit.engines import names
from tfinit.init import supervisor
from tfinit.init.command import Command
from tfinit.shield import inherited, links, lookup
from tfinit.system import host


def supervise(typed: Mapping[str, Any], argv: tuple[str, ...], blocked: frozenset[int]) -> int:
    environ, asked = host.own_environ(), None
    settings = configure(typed, environ, "init")
    if names.is_engine(argv[0], settings.engines):
        from tfinit.core import invocation

        asked = invocation.parse(argv[1:], environ)
    command = Command(argv, environ, blocked, asked, settings.group)
    command.is_front = lookup.is_tfinit((asked and lookup.first_on_path(argv[0], environ)) or "")
    with inherited.left_for_those_below(settings.passed_down), ExitStack() as cleanup:
        if cache := settings.plugin_cache:
            from tfinit.cli import cached_init
        if cache and asked and asked.operation == "init":
            command.file, command.argv = cached_init.through(cache, argv[0], argv)
        elif asked and not settings.shield:
            has_journal = settings.shield is None and invocation.has_journal(asked.operation)
            if has_journal and host.sees_processes and not command.is_front:
                from tfinit.system import taps

                command.taps = taps.in_front_of_output()
        elif settings.shield is not False:
            is_bare = bool(asked) and "/" in argv[0] and lookup.is_program(argv[0])
            needs_own_link = is_bare and not command.is_front
            shielded = links.in_front_of((argv, environ), needs_own_link, settings, cleanup)
            command.argv, command.env = shielded
            command.is_front |= bool(asked) and command.env is not environ
        code = supervisor.supervise(settings, environ, command)
    # After a failure the init may just not have been reached, and the verdict has to come last.
    if cache and settings.is_first_with_cache and code == 0 and not command.file:
        cached_init.warn_if_unused(cache)
    return code


def parse_quickly(words: list[str]) -> tuple[dict[str, Any], tuple[str, ...]] | None:
    """The options and the command, read without click, whose import would double a launch's time.

    Whatever is not plainly ``[OPTIONS] [--] COMMAND`` is left to click, and so is every error.
    """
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
    elif rest and rest[0] in options.SUBCOMMANDS:
        return None
    return (typed, tuple(rest)) if rest else None

"""The options, their variables and their help, and how they become ``Settings``."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from tfinit.core import settings
from tfinit.core.settings import Settings
from tfinit.system import log, tree

PLATFORM_GRACE = ("ARGO_TERMINATION_GRACE_PERIOD_SECONDS", "BUILDKITE_CANCEL_SIGNAL_TIMEOUT")


class Spelled(click.ParamType):  # type: ignore[type-arg]  # older clicks take no argument
    """A value that a function reads, raising ValueError with an example."""

    def __init__(self, name: str, parse: Callable[[str], Any], words: tuple[str, ...] = ()) -> None:
        self.name, self._parse, self._words = name, parse, words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            name = param.opts[0] if param else self.name
            source = ctx and param and ctx.get_parameter_source(param.name or "")
            if param and source is click.core.ParameterSource.ENVIRONMENT:
                name = str(param.envvar)
            raise click.UsageError(f"{name}: {error}") from None

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        from click.shell_completion import CompletionItem

        if self.name in ("FILE", "DIR"):
            return [CompletionItem(incomplete, type=self.name.lower())]
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]


def _one_of(*words: str) -> Spelled:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(f"{text!r} is not a choice; write it like {' or '.join(words)}")
        return word

    return Spelled("|".join(words), parse, words)


def _path(name: str, wrong: Callable[[str], bool], what: str, example: str) -> Spelled:
    def parse(text: str) -> str | None:
        path = os.path.expanduser(text)
        if wrong(path):
            raise ValueError(f"{text!r} is not {what}; write it like {example}")
        return os.path.abspath(path) if text else None

    return Spelled(name, parse)


_LIMIT = Spelled("DURATION", settings.parse_limit)
_DURATION = Spelled("DURATION", settings.parse_duration)
_FILE = _path("FILE", lambda it: os.path.isdir(it) or it.endswith("/"), "a file", "report.json")
_DIR = _path("DIR", os.path.isfile, "a directory", "/var/lib/tfinit")
_SIGNAL = Spelled("SIGNAL", settings.parse_signal)


class Option(click.Option):
    """An option with its section of the help, and with a variable if it has one."""

    def __init__(self, section: str, names: str, help: str, variable: bool, **more: Any) -> None:
        words = names.split()
        envvar = "TFINIT_" + words[0].lstrip("-").upper().replace("-", "_") if variable else None
        if "type" in more:
            more["metavar"] = more["type"].name
        super().__init__(words, envvar=envvar, help=help, **more)
        self.section = section

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # Before a subcommand gets its turn, the variable has been read or overridden.
        return None if ctx.parent else super().resolve_envvar_value(ctx)

    def value_from_envvar(self, ctx: click.Context) -> Any:
        text = self.resolve_envvar_value(ctx)
        if not text or not (self.is_flag or self.count):
            return super().value_from_envvar(ctx)
        try:
            return int(text) if self.count and text.isdecimal() else settings.parse_switch(text)
        except ValueError as error:
            raise click.UsageError(f"{self.envvar}: {error}") from None


def _section(name: str, variables: bool, *rows: tuple[str, str, dict[str, Any]]) -> list[Option]:
    return [Option(name, names, help, variables, **more) for names, help, more in rows]


_FLAG = {"is_flag": True}

STOPPING = _section(
    "Stopping",
    True,
    ("--grace", "The platform's grace period; everything fits inside.", {"type": _LIMIT}),
    ("--drain", "Let engines run on this long before the interrupt.", {"type": _DURATION}),
    ("--forward-first", "Signal the command at once: it drains by itself.", _FLAG),
    (
        "--engine",
        "Another executable name that is an engine; repeatable.",
        {"type": Spelled("GLOB", str), "multiple": True},
    ),
)
RESULTS = _section(
    "Locks and results",
    True,
    (
        "--unlock",
        "Release our lock; only with a saved state; never.",
        {"type": _one_of(*settings.POLICIES)},
    ),
    ("--no-early-probe", "Do not read a lock's ID while its run works.", _FLAG),
    ("--assume-dead-after", "Take this long a silence for death.", {"type": _LIMIT}),
    ("--state-dir", "Keep run records and rescued state here.", {"type": _DIR}),
    ("--hook", "Run this with sh -c before exiting.", {"type": Spelled("CMD", str)}),
    ("--hook-timeout", "Kill the hook after this long (10s).", {"type": _LIMIT}),
    ("--report", "Write the verdict here as JSON.", {"type": _FILE}),
    ("--log-format", "The format of the log on stderr.", {"type": _one_of("text", "json")}),
    ("--verbose -v", "Log more.", {"count": True}),
    ("--quiet -q", "Log only errors.", _FLAG),
)
CACHE = _section(
    "Locks and results",
    True,
    ("--plugin-cache", "Share providers between inits safely.", {"type": _DIR}),
)
INIT = _section(
    "As in tini and dumb-init",
    False,
    ("-g group", "Give the command a process group, and signal that.", _FLAG),
    ("--single-child -c", "Signal only the command (the default).", _FLAG),
    ("-s subreaper", "Adopt orphans (always on).", _FLAG),
    ("-w warn_reaped", "Warn of each orphan that is reaped.", _FLAG),
    ("-p parent_death", "Get this signal when the parent dies.", {"type": _SIGNAL}),
    (
        "-e successes",
        "Turn this exit code into 0; repeatable.",
        {"type": Spelled("CODE", settings.parse_exit_code), "multiple": True},
    ),
    (
        "--rewrite -r",
        "Pass one signal on as another; 0 drops it.",
        {"type": Spelled("FROM:TO", settings.parse_rewrite), "multiple": True},
    ),
)


def configure(given: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Set up the log and build the settings from the options' values."""
    log.configure(_verbosity(given, environ), json=given.get("log_format") == "json")
    chosen = {name: given[name] for name in Settings._fields if given.get(name) is not None}
    chosen["engines"] = tuple(given.get("engine") or ())
    chosen["rewrites"] = dict(given.get("rewrite") or ())
    group = given.get("group") or "TINI_KILL_PROCESS_GROUP" in environ
    chosen["group"] = group and not given.get("single_child")
    chosen.setdefault("grace", _platform_grace(environ))
    for name in _inherited_from_outer_tfinit(environ):
        if chosen.get(name) in (environ[f"TFINIT_{name.upper()}"], _absolute(environ, name)):
            del chosen[name]
    return Settings(**chosen)


def _verbosity(given: Mapping[str, Any], environ: Mapping[str, str]) -> int:
    if given.get("quiet"):
        return 0
    if given.get("verbose") or not (text := environ.get("TINI_VERBOSITY", "").strip()):
        return 1 + int(given.get("verbose") or 0)
    if not text.isdecimal():
        raise click.UsageError(f"TINI_VERBOSITY: {text!r} is not a number; write it like 2")
    return int(text)


def _platform_grace(environ: Mapping[str, str]) -> float | None:
    for name in PLATFORM_GRACE:
        if text := environ.get(name):
            try:
                return settings.parse_duration(text) or None
            except ValueError as error:  # not the user's doing, so no reason to refuse
                log.warning(f"ignoring {name}: {error}")
    return None


def _inherited_from_outer_tfinit(environ: Mapping[str, str]) -> list[str]:
    """Which of the hook and the report are, by their variables, an enclosing tfinit's job."""
    variables = {name: f"TFINIT_{name.upper()}" for name in ("hook", "report")}
    ours = {name: environ[it] for name, it in variables.items() if environ.get(it)}
    outer = tree.enclosing_tfinit() if ours else None
    return [name for name, value in ours.items() if outer and outer.get(variables[name]) == value]


def _absolute(environ: Mapping[str, str], name: str) -> str:
    return os.path.abspath(os.path.expanduser(environ[f"TFINIT_{name.upper()}"]))

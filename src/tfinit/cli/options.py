"""The options, their variables and their help, and how they become ``Settings``."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import click

from tfinit.core import settings
from tfinit.core.settings import Settings
from tfinit.system import log, tree
from tfinit.system.threads import briefly

PLATFORM_GRACE = ("ARGO_TERMINATION_GRACE_PERIOD_SECONDS", "BUILDKITE_CANCEL_SIGNAL_TIMEOUT")
FOR_DISK = 0.25

Kind = dict[str, Any]  # what click is told about an option's value


class Spelled(click.ParamType):  # type: ignore[type-arg]  # older clicks take no argument
    """A value that a function reads, raising ValueError with an example."""

    def __init__(self, name: str, parse: Callable[[str], Any], words: tuple[str, ...]) -> None:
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


def _value(name: str, parse: Callable[[str], Any], *words: str, multiple: bool = False) -> Kind:
    return {"type": Spelled(name, parse, words), "metavar": name, "multiple": multiple}


def _one_of(*words: str) -> Kind:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(f"{text!r} is not a choice; write it like {' or '.join(words)}")
        return word

    return _value("|".join(words), parse, *words)


def _path(name: str, wrong: Callable[[str], bool], what: str, example: str) -> Kind:
    def parse(text: str) -> str | None:
        path = os.path.expanduser(text)
        is_wrong = briefly(FOR_DISK, wrong, path)  # its volume may hang
        if is_wrong:
            raise ValueError(f"{text!r} is not {what}; write it like {example}")
        return os.path.abspath(path) if text else None

    return _value(name, parse)


class Option(click.Option):
    """An option with its section of the help, and with a variable if it has one."""

    def __init__(self, section: str, variable: bool, names: str, kind: Kind, help: str) -> None:
        words = names.split()
        envvar = variable_of(words[0]) if variable else None
        super().__init__(words, envvar=envvar, help=help, **kind)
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


def variable_of(option: str) -> str:
    return "TFINIT_" + option.lstrip("-").upper().replace("-", "_")


def _section(name: str, variables: bool, *rows: tuple[str, Kind, str]) -> list[Option]:
    return [Option(name, variables, *row) for row in rows]


_FLAG = {"is_flag": True}
_LIMIT = _value("DURATION", settings.parse_limit)
_DURATION = _value("DURATION", settings.parse_duration)
_FILE = _path("FILE", lambda path: os.path.isdir(path) or path[-1:] == "/", "a file", "report.json")
_DIR = _path("DIR", os.path.isfile, "a directory", "/var/lib/tfinit")
_SIGNAL = _value("SIGNAL", settings.parse_signal)
_GLOBS = _value("GLOB", str, multiple=True)
_CODES = _value("CODE", settings.parse_exit_code, multiple=True)
_REWRITES = _value("FROM:TO", settings.parse_rewrite, multiple=True)

STOPPING = _section(
    "Stopping",
    True,
    ("--grace", _LIMIT, "The platform's grace period; everything fits inside."),
    ("--reserve", _LIMIT, "Keep this much of it for forcing and the release."),
    ("--drain", _DURATION, "Let engines run on this long before the interrupt."),
    ("--forward-first", _FLAG, "Signal the command at once: it drains by itself."),
    ("--engine", _GLOBS, "Another executable name that is an engine; repeatable."),
)
RESULTS = _section(
    "Locks and results",
    True,
    ("--unlock", _one_of(*settings.POLICIES), "Release our lock; only with a saved state; never."),
    ("--no-early-probe", _FLAG, "Do not read a lock's ID while its run works."),
    ("--assume-dead-after", _LIMIT, "Take this long a silence for death."),
    ("--state-dir", _DIR, "Keep run records and rescued state here."),
    ("--hook", _value("CMD", str), "Run this with sh -c before exiting."),
    ("--hook-timeout", _LIMIT, "Kill the hook after this long (10s)."),
    ("--report", _FILE, "Write the verdict here as JSON."),
    ("--log-format", _one_of("text", "json"), "The format of the log on stderr."),
    ("--verbose -v", {"count": True}, "Log more."),
    ("--quiet -q", _FLAG, "Log only errors."),
)
CACHE = _section(
    "Locks and results", True, ("--plugin-cache", _DIR, "Share providers between inits safely.")
)
INIT = _section(
    "As in tini and dumb-init",
    False,
    ("-g group", _FLAG, "Give the command a process group, and signal that."),
    ("--single-child -c", _FLAG, "Signal only the command (the default)."),
    ("-s subreaper", _FLAG, "Adopt orphans (always on)."),
    ("-w warn_reaped", _FLAG, "Warn of each orphan that is reaped."),
    ("-p parent_death", _SIGNAL, "Get this signal when the parent dies."),
    ("-e successes", _CODES, "Turn this exit code into 0; repeatable."),
    ("--rewrite -r", _REWRITES, "Pass one signal on as another; 0 drops it."),
)
ALL = [*STOPPING, *RESULTS, *CACHE, *INIT]


def configure(given: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Set up the log and build the settings from the options' values."""
    log.configure(_verbosity(given, environ), json=given.get("log_format") == "json")
    chosen = {name: given[name] for name in Settings._fields if given.get(name) is not None}
    chosen["engines"] = tuple(given.get("engine") or ())
    chosen["rewrites"] = dict(given.get("rewrite") or ())
    group = given.get("group") or "TINI_KILL_PROCESS_GROUP" in environ
    chosen["group"] = group and not given.get("single_child")
    chosen.setdefault("grace", _platform_grace(environ))
    if (reserve := chosen.get("reserve", 0)) >= (grace := chosen["grace"] or inf):
        raise click.UsageError(
            f"--reserve ({reserve:g}s) is a part of the grace period ({grace:g}s), and leaves the "
            f"engines no time; write it like --reserve {grace / 4:g}s"
        )
    for name in ("hook", "report"):
        if _is_for_outer_tfinit(variable_of(name), chosen.get(name), environ):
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


def _is_for_outer_tfinit(variable: str, value: str | None, environ: Mapping[str, str]) -> bool:
    """Whether the value comes from a variable that makes it an enclosing tfinit's job."""
    text = environ.get(variable)
    if not text or (tree.enclosing_tfinit() or {}).get(variable) != text:
        return False
    return value in (text, os.path.abspath(os.path.expanduser(text)))

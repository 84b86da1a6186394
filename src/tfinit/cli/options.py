"""The options, their variables and their help, and how they become ``Settings``."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, Literal, NamedTuple

from tfinit.core import settings
from tfinit.core.settings import BadInput, Settings
from tfinit.system import log, tree
from tfinit.system.threads import briefly

PLATFORM_GRACE = (
    "ARGO_TERMINATION_GRACE_PERIOD_SECONDS",
    "BUILDKITE_CANCEL_SIGNAL_TIMEOUT",
    "BUILDKITE_SIGNAL_GRACE_PERIOD_SECONDS",
)
FOR_DISK = 0.25


class Value(NamedTuple):
    name: str
    parse: Callable[[str], Any]  # raises ValueError, with an example
    words: tuple[str, ...] = ()  # to complete
    multiple: bool = False


Kind = Value | Literal["flag", "count"]


class Option(NamedTuple):
    section: str
    name: str
    spellings: list[str]
    variable: str | None
    kind: Kind
    help: str

    def read(self, text: str, source: str | None = None) -> Any:
        try:
            if isinstance(self.kind, Value):
                return self.kind.parse(text)
            is_count = self.kind == "count" and text.isdecimal()
            return int(text) if is_count else settings.parse_switch(text)
        except ValueError as error:
            raise BadInput(f"{source or self.spellings[0]}: {error}") from None


def _one_of(*words: str) -> Value:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(f"{text!r} is not a choice; write it like {' or '.join(words)}")
        return word

    return Value("|".join(words), parse, words)


def _path(name: str, wrong: Callable[[str], bool], what: str, example: str) -> Value:
    def parse(text: str) -> str | None:
        path = os.path.expanduser(text)
        is_wrong = briefly(FOR_DISK, wrong, path)  # its volume may hang
        if is_wrong:
            raise ValueError(f"{text!r} is not {what}; write it like {example}")
        return os.path.abspath(path) if text else None

    return Value(name, parse)


def variable_of(option: str) -> str:
    return "TFINIT_" + option.lstrip("-").upper().replace("-", "_")


def _section(name: str, variables: bool, *rows: tuple[str, Kind, str]) -> list[Option]:
    options = []
    for names, kind, help in rows:
        words = names.split()
        key = words.pop() if words[-1][0] != "-" else words[0].lstrip("-").replace("-", "_")
        options.append(
            Option(name, key, words, variable_of(key) if variables else None, kind, help)
        )
    return options


_LIMIT = Value("DURATION", settings.parse_limit)
_DURATION = Value("DURATION", settings.parse_duration)
_FILE = _path("FILE", lambda path: os.path.isdir(path) or path[-1:] == "/", "a file", "report.json")
_DIR = _path("DIR", os.path.isfile, "a directory", "/var/lib/tfinit")
_SIGNAL = Value("SIGNAL", settings.parse_signal)
_GLOBS = Value("GLOB", str, multiple=True)
_CODES = Value("CODE", settings.parse_exit_code, multiple=True)
_REWRITES = Value("FROM:TO", settings.parse_rewrite, multiple=True)

STOPPING = _section(
    "Stopping",
    True,
    ("--grace", _LIMIT, "The platform's grace period; everything fits inside."),
    ("--reserve", _LIMIT, "Keep this much of it for forcing and the release."),
    ("--drain", _DURATION, "Let engines run on this long before the interrupt."),
    ("--forward-first", "flag", "Signal the command at once: it drains by itself."),
    ("--engine", _GLOBS, "Another executable name that is an engine; repeatable."),
)
RESULTS = _section(
    "Locks and results",
    True,
    (
        "--unlock",
        _one_of(*settings.POLICIES),
        "When to release a lock that our own run left (safe).",
    ),
    ("--no-early-probe", "flag", "Do not read a lock's ID while its run works."),
    ("--assume-dead-after", _LIMIT, "Call a run dead after this silence."),
    ("--records", _one_of("directory", "kubernetes"), "Where run records live."),
    ("--state-dir", _DIR, "Keep records here (~/.local/state/tfinit)."),
    ("--hook", Value("CMD", str), "Run this with sh -c before exiting."),
    ("--on-run", Value("CMD", str), "Run this for each run released or needing attention."),
    ("--hook-timeout", _LIMIT, "Kill either after this long (10s)."),
    ("--report", _FILE, "Write the outcome here as JSON."),
    ("--log-format", _one_of("text", "json"), "The format of the log on stderr."),
    ("--verbose -v", "count", "Log more."),
    ("--quiet -q", "flag", "Log only errors."),
)
COMMAND = _section(
    "Locks and results",
    True,
    ("--plugin-cache", _DIR, "Share providers between inits safely."),
    ("--shield", "flag", "Also give each shielded run a session of its own."),
)
COMMAND += _section(
    "Locks and results",
    False,
    ("--no-shield", "flag", "Only watch: no journal. As TFINIT_SHIELD=false."),
)
INIT = _section(
    "As in tini and dumb-init",
    False,
    ("-g group", "flag", "Give the command a process group, and signal that."),
    ("--single-child -c", "flag", "Signal only the command (the default)."),
    ("-s subreaper", "flag", "Adopt orphans (always on)."),
    ("-w warn_reaped", "flag", "Warn of each orphan that is reaped."),
    ("-p parent_death", _SIGNAL, "Get this signal when the parent dies."),
    ("-e successes", _CODES, "Turn this exit code into 0; repeatable."),
    ("--rewrite -r", _REWRITES, "Pass one signal on as another; 0 drops it."),
)
ALL = [*STOPPING, *RESULTS, *COMMAND, *INIT]


def from_variables(environ: Mapping[str, str], typed: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The options' values. One that was ``typed`` wins, and its variable is not even read."""
    given = dict(typed)
    for option in ALL:
        if option.name not in given and (text := environ.get(option.variable or "")):
            if isinstance(option.kind, Value) and option.kind.multiple:
                words = text.replace(",", " ").split()
                given[option.name] = tuple(option.read(word, option.variable) for word in words)
            else:
                given[option.name] = option.read(text, option.variable)
    return given


def configure(given: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """Set up the log and build the settings from the options' values."""
    log_format = given.get("log_format")
    log.configure(_verbosity(given, environ), json=log_format and log_format == "json")
    chosen = {name: given[name] for name in Settings._fields if given.get(name) is not None}
    if given.get("no_shield"):
        chosen["shield"] = False
    chosen["engines"] = tuple(given.get("engine") or ())
    chosen["rewrites"] = dict(given.get("rewrite") or ())
    group = given.get("group") or "TINI_KILL_PROCESS_GROUP" in environ
    chosen["group"] = bool(group) and not given.get("single_child")
    chosen.setdefault("grace", _platform_grace(environ))
    if (reserve := chosen.get("reserve", 0)) >= (grace := chosen["grace"] or inf):
        raise BadInput(
            f"--reserve ({reserve:g}s) is a part of the grace period ({grace:g}s), and leaves the "
            f"engines no time; write it like --reserve {grace / 4:g}s"
        )
    for name in ("hook", "on_run", "report"):
        if _is_for_outer_tfinit(variable_of(name), chosen.get(name), environ):
            del chosen[name]
    return Settings(**chosen)


def _verbosity(given: Mapping[str, Any], environ: Mapping[str, str]) -> int | None:
    if given.get("quiet"):
        return 0
    if given.get("verbose"):
        return 1 + int(given["verbose"])
    if not (text := environ.get("TINI_VERBOSITY", "").strip()):
        return None
    if not text.isdecimal():
        raise BadInput(f"TINI_VERBOSITY: {text!r} is not a number; write it like 2")
    return int(text)


def _platform_grace(environ: Mapping[str, str]) -> float | None:
    for name in PLATFORM_GRACE:
        if text := environ.get(name):
            try:
                return settings.parse_duration(text) or None
            except ValueError as error:  # not the user's doing, so no reason to refuse
                log.warning("setting_ignored", f"ignoring {name}: {error}")
    return None


def _is_for_outer_tfinit(variable: str, value: str | None, environ: Mapping[str, str]) -> bool:
    """Whether the value comes from a variable that makes it an enclosing tfinit's job."""
    text = environ.get(variable)
    above = tree.tfinits_above() if text else []
    if not text or not above or (above[0][1].environ or {}).get(variable) != text:
        return False
    return value in (text, os.path.abspath(os.path.expanduser(text)))

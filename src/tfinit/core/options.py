"""The options, with their variables, the spelling of their values, and their help."""

from collections.abc import Callable, Mapping

from tfinit.core import settings
from tfinit.core.hints import Any, Literal, NamedTuple
from tfinit.core.settings import BadInput, bare, split_list

HOOK_MARK = "TFINIT_VERDICT"  # a hook has this variable, and so has all that it starts


class Value(NamedTuple):
    name: str
    parse: Callable[[str], Any]  # raises ValueError, with an example
    words: tuple[str, ...] = ()  # to complete
    multiple: bool = False
    is_verbatim: bool = False  # what it means depends on the disk, so it is read later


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
                return self.kind.parse(text if self.kind.is_verbatim else bare(text))
            word = bare(text)
            is_count = self.kind == "count" and word.isdecimal()
            return int(word) if is_count else settings.parse_switch(word)
        except ValueError as error:
            raise BadInput(f"{source or self.spellings[0]}: {error}") from None


def _one_of(*words: str) -> Value:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise ValueError(f"{text!r} is not a choice; write it like {' or '.join(words)}")
        return word

    return Value("|".join(words), parse, words)


def variable_of(option: str) -> str:
    return "TFINIT_" + option.lstrip("-").upper().replace("-", "_")


def _section(title: str, *rows: tuple[str, Kind, str]) -> list[Option]:
    """A row begins with the option's spellings, and its name if that is another."""
    options = []
    for names, kind, help in rows:
        words = names.split()
        key = words.pop() if words[-1][0] != "-" else words[0].lstrip("-").replace("-", "_")
        variable = None if title == _AS_TINI or key == "no_shield" else variable_of(key)
        options.append(Option(title, key, words, variable, kind, help))
    return options


_OTHERS, _AS_TINI = "Other options", "As in tini and dumb-init"
POLICY = _one_of(*settings.POLICIES)
_LIMIT = Value("DURATION", settings.parse_limit)
_DURATION = Value("DURATION", settings.parse_duration)
_FILE, _DIR, _CMD = (Value(name, str, is_verbatim=True) for name in ("FILE", "DIR", "CMD"))
_SIGNAL = Value("SIGNAL", settings.parse_signal)
_GLOBS = Value("GLOB", str, multiple=True)
_CODES = Value("CODE", settings.parse_exit_code, multiple=True)
_REWRITES = Value("FROM:TO", settings.parse_rewrite, multiple=True)

STOPPING = _section(
    _OTHERS,
    ("--grace", _LIMIT, "The platform's grace period; everything fits inside."),
    ("--reserve", _LIMIT, "The part of --grace for forcing and the release."),
    ("--drain", _DURATION, "Let engines run on this long before the interrupt."),
    ("--finish", _DURATION, "Then give calls in flight this long to end (0.5s)."),
    ("--forward-first", "flag", "Signal the command at once: it drains by itself."),
    ("--engine", _GLOBS, "Another executable name that is an engine; repeatable."),
)
RESULTS = _section(
    _OTHERS,
    ("--unlock", POLICY, "When to release a lock that our own run left (safe)."),
    ("--no-early-probe", "flag", "Do not read a lock's ID while its run works."),
    ("--assume-dead-after", _LIMIT, "Call a run dead after this silence."),
    ("--records", _one_of("directory", "kubernetes"), "With no volume, keep records in Leases."),
    ("--state-dir", _DIR, "Keep records of runs here, for the retry to find."),
    ("--hook", _CMD, "Run this with sh -c before exiting."),
    ("--on-run", _CMD, "Run this for each run released or needing attention."),
    ("--hook-timeout", _LIMIT, "Kill either after this long (10s)."),
    ("--report", _FILE, "Write the outcome here as JSON."),
    ("--log-format", _one_of("text", "json"), "The format of the log on stderr."),
    ("--verbose -v", "count", "Log more."),
    ("--quiet -q", "flag", "Log only errors."),
)
COMMAND = _section(
    _OTHERS,
    ("--plugin-cache", _DIR, "Share providers between inits safely."),
    ("--shield", "flag", "Also give each shielded run a session of its own."),
    ("--no-shield", "flag", "Only watch: no journal. As TFINIT_SHIELD=false."),
)
INIT = _section(
    _AS_TINI,
    ("-g group", "flag", "Give the command a process group, and signal that."),
    ("--single-child -c", "flag", "Signal only the command (the default)."),
    ("-s subreaper", "flag", "Adopt orphans (always on)."),
    ("-w warn_reaped", "flag", "Warn of each orphan that is reaped."),
    ("-p parent_death", _SIGNAL, "Get this signal when the parent dies."),
    ("-e successes", _CODES, "Turn this exit code into 0; repeatable."),
    ("--rewrite -r", _REWRITES, "Pass one signal on as another; 0 drops it."),
)
SUBCOMMANDS = ("prestop", "recover", "status", "check")
ALL = [*STOPPING, *RESULTS, *COMMAND, *INIT]
VARIABLES = {option.variable for option in ALL if option.variable} | {"TFINIT_INSTALL"}
_ENDINGS = tuple(variable.removeprefix("TFINIT") for variable in VARIABLES)


def suspects(environ: Mapping[str, str]) -> list[str]:
    """The variables that may be misspelt ones of ours. Every launch asks, so this is crude."""
    found = []
    for name in environ.keys() - VARIABLES:
        upper = name.upper()
        if "TFINIT" in upper or (upper.endswith(_ENDINGS) and "I" in upper[:6]):
            found.append(name)
    return sorted(name for name in found if bare(environ[name]))


def from_variables(environ: Mapping[str, str], typed: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The options' values. One that was ``typed`` wins, and its variable is not even read."""
    given = dict(typed)
    for option in ALL:
        if option.name not in given and (text := environ.get(option.variable or "")) and bare(text):
            if isinstance(option.kind, Value) and option.kind.multiple:
                words = split_list(text)
                given[option.name] = tuple(option.read(word, option.variable) for word in words)
            else:
                given[option.name] = option.read(text, option.variable)
    return given


def log_style(given: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[int, bool]:
    """The verbosity, and whether the log is JSON."""
    verbosity = 0 if given.get("quiet") else 1 + int(given.get("verbose") or 0)
    if verbosity == 1 and (text := bare(environ.get("TINI_VERBOSITY", ""))):
        if not text.isdecimal():
            raise BadInput(f"TINI_VERBOSITY: {text!r} is not a number; write it like 2")
        verbosity = int(text)
    return verbosity, given.get("log_format") == "json"

"""What the user asked for, and how its values are spelled. It is fixed before anything starts."""

import re
import signal
from collections.abc import Mapping

from tfinit.core.hints import Literal, NamedTuple

Policy = Literal["own", "safe", "never"]
POLICIES: tuple[Policy, ...] = ("own", "safe", "never")  # each stricter than the last
LEASES = "kubernetes"  # in place of a state directory's path, which is absolute
USAGE_ERROR = 125  # not 2, which to Terraform's users means "changes pending"


class BadInput(Exception):
    """Its text is for the user."""


def stricter(*policies: Policy) -> Policy:
    return max(policies, key=POLICIES.index)


class Settings(NamedTuple):
    grace: float | None = None
    reserve: float | None = None
    drain: float | None = None
    finish: float | None = None
    forward_first: bool = False
    unlock: Policy = "safe"
    no_early_probe: bool = False
    assume_dead_after: float | None = None
    hook: str | None = None
    on_run: str | None = None
    hook_timeout: float = 10.0
    records: Literal["directory", "kubernetes"] = "directory"
    state_dir: str | None = None
    report: str | None = None
    engines: tuple[str, ...] = ()
    plugin_cache: str | None = None
    is_first_with_cache: bool = True  # it has not come from a tfinit above
    shield: bool | None = None  # None is the default: shielded, but with no session of its own
    grace_is_from_above: bool = False  # it is that of a tfinit above, which keeps to it for us
    recovers_all: bool = True  # at its start; a tfinit above may have done so in that directory
    unlock_above: Policy = "own"  # the strictest policy above us, which holds for our own runs
    home: Mapping[str, str] = {}  # the variables that say where the default state directory is
    passed_down: Mapping[str, str] = {}  # for the tfinits below us
    group: bool = False
    warn_reaped: bool = False
    successes: tuple[int, ...] = ()
    parent_death: int | None = None
    rewrites: Mapping[int, int] = {}


_CLOSING_QUOTE = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_UNSEEN = " \t\r\n\u00a0\u202f\u200b\ufeff"


def bare(text: str) -> str:
    """A value without the quotes, blanks and comment that an env file or a template leaves."""
    text = text.strip(_UNSEEN)
    if "#" in text and unquoted(text) is None:  # but "Build #12" and "run #a1.json" are paths
        text = re.sub(r"(^|\s)#( .*|[A-Za-z#][^/.\n]*)?\Z", "", text).strip(_UNSEEN)
    while (inner := unquoted(text)) is not None:
        text = inner.strip(_UNSEEN)
    return text


def unquoted(text: str) -> str | None:
    """What is inside, if the whole text is in one pair of quotes."""
    closing = _CLOSING_QUOTE.get(text[:1])
    return text[1:-1] if closing and text.find(closing, 1) == len(text) - 1 > 0 else None


def split_list(text: str) -> list[str]:
    """At commas and spaces. A template writes a list in brackets."""
    text = bare(text)
    if text[:1] == "[" and text.rfind("[") == 0 and text.find("]") == len(text) - 1:
        text = text[1:-1]
    return list(filter(None, map(bare, text.replace(",", " ").split())))


_YEAR = 365 * 24 * 3600
_PART = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *([a-z]*) *"
_UNITS = dict.fromkeys(("ms", "msec"), 0.001)
_UNITS |= dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)
_UNITS |= dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
_UNITS |= dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600)


def parse_duration(text: str) -> float:
    """Seconds in ``90``, ``90s``, ``1.5m``, ``1h30m`` or ``500ms``."""
    rest = text.strip().lower()
    if (whole := rest.removesuffix("s")).isascii() and whole.isdecimal() and len(whole) < 8:
        return float(whole)  # this spares most launches the compiling of the pattern
    parts = []
    while part := re.match(_PART, rest):
        parts.append((float(part[1]), part[2]))
        rest = rest[part.end() :]
    if len(parts) == 1 and not parts[0][1]:
        parts = [(parts[0][0], "s")]
    if rest or not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it like 90, 30s, 1.5m or 1h30m")
    seconds = sum(number * _UNITS[unit] for number, unit in parts)
    if seconds > _YEAR:
        raise ValueError(f"{text!r} is more than a year; write it like 30s or 1h30m")
    return seconds


def parse_limit(text: str) -> float:
    """A duration in which something has to fit."""
    if seconds := parse_duration(text):
        return seconds
    raise ValueError(f"{text!r} leaves no time at all; write it like 30s")


def parse_signal(text: str) -> int:
    """``TERM``, ``SIGTERM``, ``term`` or ``15``."""
    word = text.strip().upper()
    if re.fullmatch("[0-9]{1,3}", word) and int(word) in signal.valid_signals():
        return int(word)
    try:
        return signal.Signals["SIG" + word.removeprefix("SIG")]
    except KeyError:
        raise ValueError(f"{text!r} is not a signal; write it like TERM, SIGTERM or 15") from None


def parse_rewrite(text: str) -> tuple[int, int]:
    """``FROM:TO``, where a ``TO`` of 0 drops the signal."""
    source, colon, target = text.partition(":")
    if not colon:
        raise ValueError(f"{text!r} is not FROM:TO; write it like TERM:QUIT or 15:3")
    number = parse_signal(source)
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"{source!r} cannot be caught; write it like TERM:QUIT")
    return number, 0 if target.strip() == "0" else parse_signal(target)


def parse_exit_code(text: str) -> int:
    if re.fullmatch("[0-9]{1,3}", text.strip()) and int(text) < 256:
        return int(text)
    raise ValueError(f"{text!r} is not an exit code from 0 to 255; write it like 143")


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "y", "on", "0", "false", "no", "n", "off"):
        raise ValueError(f"{text!r} is neither on nor off; write it like true or false")
    return word in ("1", "true", "yes", "y", "on")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

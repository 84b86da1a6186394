"""Logging that goes to stderr only, never raises and never blocks."""

import os
import select
import stat
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from tfinit.system import host
from tfinit.system.portable import is_ready

if TYPE_CHECKING:
    from tfinit.core.codes import Code

_LEVELS = {"error": 0, "warning": 1, "info": 1, "debug": 2}


class AlreadySaid(OSError):
    """A failure that has had its line in the log."""


class _Stderr:
    """The sink and its settings. A line that does not fit into a full pipe is dropped."""

    verbosity = 1
    json = False
    chosen = False, False  # whether the user has set each of those
    fd = 2
    logger: Any = None

    def write(self, line: str) -> None:
        data = (line + "\n").encode(errors="backslashreplace")
        while data and is_ready(self.fd, select.POLLOUT):
            data = data[os.write(self.fd, data[: select.PIPE_BUF]) :]

    error = warning = info = debug = write


_stderr = _Stderr()
_faults: set[tuple[str, str]] = set()


def configure(verbosity: int | None, json: bool | None) -> None:
    _stderr.chosen = verbosity is not None, json is not None
    _stderr.verbosity, _stderr.json = 1 if verbosity is None else verbosity, bool(json)


def style() -> tuple[int, bool]:
    return _stderr.verbosity, _stderr.json


def inherit(verbosity: int, json: bool) -> None:
    """Another tfinit's ``style``, where the user has not set ours."""
    _stderr.verbosity = _stderr.verbosity if _stderr.chosen[0] else verbosity
    if not _stderr.chosen[1] and json != _stderr.json:
        _stderr.json = json
        reopen()


def reopen() -> None:
    """Descriptor 2 has been replaced."""
    if _stderr.fd != 2:
        os.close(_stderr.fd)
    _stderr.fd, _stderr.logger = 2, None


def printable(text: str) -> str:
    """Text from outside, with nothing in it that could forge a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _render_text(_: Any, level: str, event: MutableMapping[str, Any]) -> str:
    prefix = f"tfinit: {level}:" if level in ("error", "warning") else "tfinit:"
    line = f"{prefix} {event.pop('event')}"
    hidden = ("code", "run_id", *(("dir", "workspace") if "state_address" in event else ()))
    fields = ", ".join(f"{key}={value}" for key, value in event.items() if key not in hidden)
    return printable(f"{line} ({fields})" if fields else line)


def _logger() -> Any:
    # Imported at the first line: it costs more than all the rest, and most runs log nothing.
    import structlog

    path = host.descriptor_path(os.getpid(), 2)
    if path and (os.isatty(2) or stat.S_ISFIFO(os.fstat(2).st_mode)):
        # Making descriptor 2 itself non-blocking would change it for the command too.
        with suppress(OSError):
            _stderr.fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    as_json: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ]
    processors = as_json if _stderr.json else [_render_text]
    return structlog.wrap_logger(_stderr, processors, structlog.BoundLogger)


def emit(level: str, code: "Code", event: str, /, **fields: object) -> None:
    if _LEVELS[level] <= _stderr.verbosity:
        fields = {"code": code} | fields
        try:
            _stderr.logger = _stderr.logger or _logger()
            getattr(_stderr.logger, level)(event, **fields)
        except Exception:  # as when no descriptor is left for the import
            with suppress(Exception):
                _stderr.write(_render_bare(level, {"event": event, **fields}))


def _render_bare(level: str, event: dict[str, object]) -> str:
    if not _stderr.json:
        return _render_text(None, level, event)
    import json

    return json.dumps(event | {"level": level}, default=str)


def debug(code: "Code", event: str, /, **fields: object) -> None:
    emit("debug", code, event, **fields)


def info(code: "Code", event: str, /, **fields: object) -> None:
    emit("info", code, event, **fields)


def warning(code: "Code", event: str, /, **fields: object) -> None:
    emit("warning", code, event, **fields)


def error(code: "Code", event: str, /, **fields: object) -> None:
    emit("error", code, event, **fields)


def fault(what: str, cause: Exception) -> None:
    """Log a failure to do ``what``, once for each kind of failure."""
    kind = what, type(cause).__name__
    if kind not in _faults and not isinstance(cause, AlreadySaid):
        _faults.add(kind)
        if isinstance(cause, OSError):
            return error("fault", f"could not {what}: {cause}")
        # The text of any other exception could quote a credential.
        error(
            "fault", f"could not {what}: {kind[1]} at {_place_of(cause)}; this is a bug in tfinit"
        )


def _place_of(cause: Exception) -> str:
    place, step = "an unknown place", cause.__traceback__
    while step:
        if (module := step.tb_frame.f_globals.get("__name__", "")).startswith("tfinit."):
            place = f"{module} line {step.tb_lineno}"
        step = step.tb_next
    return place


@contextmanager
def contained(what: str) -> Iterator[None]:
    """The init outlives its own faults."""
    try:
        yield
    except Exception as cause:
        fault(what, cause)

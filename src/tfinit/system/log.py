"""Logging that goes to stderr only, never raises and never blocks."""

import os
import select
import stat
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial

from tfinit.core.hints import TYPE_CHECKING, Any
from tfinit.system import host
from tfinit.system.posix import is_ready

if TYPE_CHECKING:
    from tfinit.core.codes import Code
    from tfinit.system.log_backlog import Backlog

_LEVELS = {"error": 0, "warning": 1, "info": 1, "debug": 2}


class AlreadySaid(OSError):
    """A failure that has had its line in the log."""


class _Stderr:
    """The sink and its settings. A line that does not fit into a full pipe waits in a backlog."""

    verbosity = 1
    json = False
    fd = 2
    logger: Any = None
    backlog: "Backlog | None" = None
    is_leaving = False

    def write(self, line: str) -> None:
        data = (line + "\n").encode(errors="backslashreplace")
        with suppress(BlockingIOError):
            while data and not self.backlog and is_ready(self.fd, select.POLLOUT):
                data = data[os.write(self.fd, data[: select.PIPE_BUF]) :]
        if data:
            from tfinit.system.log_backlog import Backlog

            self.backlog = self.backlog or Backlog(self.fd)
            self.backlog.fd = self.fd
            self.backlog.put(data)
            if self.is_leaving:
                self.backlog.make_room()

    error = warning = info = debug = write


_stderr = _Stderr()
_faults: set[tuple[str, object]] = set()
beside: list[Any] = []  # the spools that copy an engine's output to where the log goes


def configure(verbosity: int, json: bool) -> None:
    _stderr.verbosity, _stderr.json = verbosity, json
    if verbosity >= _LEVELS["debug"]:  # once the command runs, a short run could pass unseen
        with suppress(Exception):
            import structlog  # noqa: F401


def reopen() -> None:
    """Call it when descriptor 2 has been replaced."""
    if _stderr.backlog:
        _stderr.backlog.fd = 2
    if _stderr.fd != 2:
        os.close(_stderr.fd)
    _stderr.fd, _stderr.logger = 2, None


def is_behind_output() -> bool:
    """Whether a line would come out before some of what an engine has already written."""
    return any(spool.size for spool in beside)


def has_slow_reader() -> bool:
    return _stderr.backlog is not None or not is_ready(2, select.POLLOUT)


def flush() -> bool:
    """For our exit. It does not wait, and says whether every line is out."""
    _stderr.is_leaving = True
    return not _stderr.backlog or _stderr.backlog.make_room()


def printable(text: str) -> str:
    """Text from outside, with nothing in it that could forge a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _render_text(_: Any, level: str, event: MutableMapping[str, Any]) -> str:
    prefix = f"tfinit: {level}:" if level in ("error", "warning") else "tfinit:"
    line = f"{prefix} {event.pop('event')}"
    hidden = (
        "code",
        "run_id",
        "address",
        "action",
        *(("dir", "workspace") if "state_address" in event else ()),
    )
    fields = ", ".join(f"{key}={value}" for key, value in event.items() if key not in hidden)
    return printable(f"{line} ({fields})" if fields else line)


def _logger() -> Any:
    # This import costs more than the whole launch, and most runs log nothing.
    import structlog

    path = host.descriptor_path(os.getpid(), 2)
    if path and (os.isatty(2) or stat.S_ISFIFO(os.fstat(2).st_mode)):
        # Making descriptor 2 itself non-blocking would change it for the command too.
        with suppress(OSError):
            _stderr.fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    steps = structlog.processors
    as_json: list[Any] = [steps.add_log_level, steps.TimeStamper(fmt="iso"), steps.JSONRenderer()]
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


debug, info = partial(emit, "debug"), partial(emit, "info")
warning, error = partial(emit, "warning"), partial(emit, "error")


def fault(what: str, cause: BaseException) -> None:
    """Log a failure to do ``what``, unless that very failure has been logged before."""
    if isinstance(cause, OSError):
        kind, text = cause.errno or str(cause), str(cause)
    else:  # the text of any other exception could quote a credential
        kind = text = f"{type(cause).__name__} at {_place_of(cause)}; this is a bug in tfinit"
    if (what, kind) not in _faults and not isinstance(cause, AlreadySaid):
        _faults.add((what, kind))
        error("fault", f"could not {what}: {text}")


def _place_of(cause: BaseException) -> str:
    place, step = "an unknown place", cause.__traceback__
    while step:
        if (module := step.tb_frame.f_globals.get("__name__", "")).startswith("tfinit."):
            place = f"{module} line {step.tb_lineno}"
        step = step.tb_next
    return place


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log a fault in this block and go on, since the init has to outlive its own faults."""
    try:
        yield
    except Exception as cause:
        fault(what, cause)

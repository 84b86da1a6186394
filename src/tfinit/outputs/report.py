"""The report: each run's verdict as JSON."""

import errno
import os
import select
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tfinit.core import limits
from tfinit.core.holder import Holder
from tfinit.core.untracked import KINDS, Untracked
from tfinit.core.verdict import Verdict, from_anywhere
from tfinit.outputs.messages import repair_command
from tfinit.outputs.wording import words
from tfinit.system.files import replacing
from tfinit.system.posix import is_ready


def as_json(verdict: Verdict) -> dict[str, Any]:
    run, lock = verdict.run, verdict.lock
    as_they_are = "operation state_address directory workspace executable pid interrupts"
    times = ("started", "seen_holding", "interrupted", "forced", "ended")
    return {
        "id": run.id,
        "lock": lock.word,
        "lock_id": lock.lock_id,
        "state": verdict.state,
        "blocks_retry": verdict.risk.blocks_retry,
        "why": words(lock.why, lock.life),
        "manual_command": from_anywhere(run, lock.manual) or None,
        "portable_command": lock.manual or None,
        "holder": lock.holder and holder_as_json(lock.holder),
        "unsaved_state": run.unsaved,
        "restore_command": from_anywhere(run, verdict.restore),
        "repair_command": repair_command(verdict),
        "untracked": untracked_as_json(run.untracked),
        **{name: getattr(run, name) for name in as_they_are.split()},
        "backend": run.backend and run.backend.type,
        "exit_code": run.exit_code if (run.exit_code or 0) >= 0 else 128 - (run.exit_code or 0),
        "times": {name: timestamp(getattr(run, name)) for name in times}
        | {"settled": timestamp(verdict.settled)},
    }


def holder_as_json(holder: Holder) -> dict[str, Any]:
    named = {name: getattr(holder, name) for name in ("id", "who", "operation")}
    return named | {"created": timestamp(holder.created)}


def untracked_as_json(untracked: Untracked | None) -> dict[str, Any] | None:
    if untracked is None:
        return None
    lists = {kind: [one._asdict() for one in getattr(untracked, kind)] for kind in KINDS}
    shown = "imports", "compared", "complete", "omitted"
    return lists | {name: getattr(untracked, name) for name in shown}


def write(path: str, document: bytes) -> None:
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if is_special or path in ("/dev/stdout", "/dev/stderr"):
        # A device or pipe must not be replaced, nor waited for without end.
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            while document and is_ready(fd, select.POLLOUT, limits.LAST_WRITES):
                with suppress(BlockingIOError):
                    document = document[os.write(fd, document) :]
            if document:
                raise TimeoutError(errno.ETIMEDOUT, "its reader is stuck")
        finally:
            os.close(fd)
    else:
        with replacing(os.path.realpath(path), 0o666, durable=False) as file:
            file.write(document)


def timestamp(time: float | None) -> str | None:
    if time is None:
        return None
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"

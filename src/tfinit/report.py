"""The verdict: what became of each run's lock and state, for people and as JSON."""

import json
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tfinit import log
from tfinit.files import replacing
from tfinit.locks.client import in_place
from tfinit.locks.release import Outcome
from tfinit.runs.run import Run, State

MOST_RUNS = 100

_STATES: dict[State, str] = {
    "saved": "",
    "uncertain": "the run was cut short, so resources may be untracked",
    "errored": "the upload failed",
    "unknown": "the run's end was not seen, so resources may be untracked",
}


class Verdict(NamedTuple):
    run: Run
    outcome: Outcome
    state: State
    unsaved: str | None = None  # the state that could not be uploaded
    settled: float | None = None

    @property
    def restore(self) -> str | None:
        return in_place(self.run, "state", "push", self.unsaved) if self.unsaved else None

    @property
    def needs_attention(self) -> bool:
        return self.outcome.remains or self.state != "saved"

    def lock_line(self) -> str:
        lock, why, _, _, manual = self.outcome
        line = f"lock {lock}" if lock == "free" else f"lock {lock}: {why}"
        if not manual:
            return line
        advice = "To release it" if lock == "kept" else "If it is stale, release it with"
        return f"{line}. {advice}: {manual}"

    def state_line(self) -> str:
        line = ": ".join(filter(None, (f"state {self.state}", _STATES[self.state])))
        return f"{line}. Restore it with: {self.restore}" if self.restore else line

    def say(self) -> None:
        where = subject(self.run)
        log.emit("error" if self.outcome.remains else "info", self.lock_line(), **where)
        log.emit("info" if self.state == "saved" else "error", self.state_line(), **where)

    def as_json(self) -> dict[str, Any]:
        run, outcome = self.run, self.outcome
        holder = outcome.holder
        times = ("started", "seen_holding", "interrupted", "forced", "ended")
        return {
            "lock": outcome.lock,
            "lock_id": outcome.lock_id,
            "state": self.state,
            "why": outcome.why,
            "manual_command": outcome.manual,
            "holder": holder
            and {
                "id": holder.id,
                "who": holder.who,
                "operation": holder.operation,
                "created": timestamp(holder.created),
            },
            "unsaved_state": self.unsaved,
            "restore_command": self.restore,
            "operation": run.operation,
            "directory": run.directory,
            "workspace": run.workspace,
            "backend": run.backend and run.backend.type,
            "executable": run.executable,
            "pid": run.pid,
            "exit_code": run.exit_code if (run.exit_code or 0) >= 0 else 128 - (run.exit_code or 0),
            "interrupts": run.interrupts,
            "times": {name: timestamp(getattr(run, name)) for name in times}
            | {"settled": timestamp(self.settled)},
        }


class Ledger:
    """The latest verdict on each run, in bounded space."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.omitted = 0
        self.problems: list[str] = []
        self.on_change: Callable[[], None] = lambda: None

    def note(self, verdict: Verdict) -> None:
        self.drop(verdict.run)
        self.verdicts[_key(verdict.run)] = verdict
        if len(self.verdicts) > MOST_RUNS:
            # The oldest goes, but one that nobody needs to see goes first.
            ended = [key for key, it in self.verdicts.items() if it.settled]
            dull = [key for key in ended if not self.verdicts[key].needs_attention]
            for key in (dull or ended)[:1]:
                del self.verdicts[key]
                self.omitted += 1
        self.on_change()

    def drop(self, run: Run) -> None:
        self.verdicts.pop(_key(run), None)

    def document(self, reason: str, exit_code: int, hook: dict[str, Any] | None) -> bytes:
        report = {
            "version": 1,
            "reason": reason,
            "exit_code": exit_code,
            "runs": [verdict.as_json() for verdict in self.verdicts.values()],
            "runs_omitted": self.omitted,
            "problems": self.problems,
            "hook": hook,
        }
        return json.dumps(report, indent=2).encode() + b"\n"


def write(path: str, document: bytes) -> None:
    if path in ("/dev/stdout", "/dev/stderr") or (
        os.path.exists(path) and not os.path.isfile(path)
    ):
        # A device or pipe must not be replaced, nor waited for.
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            os.write(fd, document)
        finally:
            os.close(fd)
    else:
        with replacing(os.path.realpath(path), 0o666, durable=False) as file:
            file.write(document)


def subject(run: Run) -> dict[str, object]:
    """The fields that tell a log's reader which run is meant."""
    where: dict[str, object] = {"run": run.operation, "dir": run.directory}
    return where if run.workspace == "default" else where | {"workspace": run.workspace}


def timestamp(time: float | None) -> str | None:
    if time is None:
        return None
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _key(run: Run) -> str:
    return f"{run.id}-{run.started}"  # a recovered run may have had the same pid elsewhere

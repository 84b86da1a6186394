"""The verdict: what became of each run's lock and state, for people and as JSON."""

import json
import os
import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tfinit.core.ownership import NOT_YET
from tfinit.core.run import Run, State
from tfinit.locks.client import in_place
from tfinit.locks.settle import Outcome
from tfinit.system import log
from tfinit.system.files import replacing

MOST_RUNS = 100

STATES: dict[State, str] = {
    "saved": "",
    "uncertain": "the run was cut short, so resources may be untracked",
    "errored": "the upload failed",
    "unknown": "the run's end was not seen, so resources may be untracked",
}


class Verdict(NamedTuple):
    run: Run
    outcome: Outcome
    state: State
    settled: float | None = None
    calm: bool = False  # its lock could not be read, but nothing suggests that the run failed
    state_dir: str | None = None  # where its record is

    @property
    def restore(self) -> str | None:
        return in_place(self.run, "state", "push", self.run.unsaved) if self.run.unsaved else None

    @property
    def unremarkable(self) -> bool:
        """Nothing shows that its state was saved, but nor does anything suggest otherwise."""
        hidden = self.state == "unknown" and self.run.ended is not None
        return hidden and (self.calm or self.outcome.lock in ("free", "unchecked", "foreign"))

    @property
    def needs_attention(self) -> bool:
        return self.outcome.remains or not (self.state == "saved" or self.unremarkable)

    @property
    def released_in_doubt(self) -> bool:
        return self.run.unlock_sent and self.run.state(unlocked=False) != "saved"

    @property
    def crashed(self) -> bool:
        run = self.run
        left_its_lock = run.status is None and not run.interrupts and bool(self.outcome.lock_id)
        return (run.died or left_its_lock) and not run.forced

    def lock_line(self) -> str:
        lock, why, _, _, manual = self.outcome
        line = f"lock {lock}" if lock == "free" else f"lock {lock}: {why}"
        if not manual:
            return line
        if self.state_dir:
            accept = (
                f"`tfinit recover --state-dir {shlex.quote(self.state_dir)} --accept {self.run.id}`"
            )
            if lock == "kept" and "--unlock is safe" in why:
                return f"{line}. Check the state, then run {accept}, or by hand: {manual}"
            if why.startswith(NOT_YET.why) and not self.outcome.holder:
                return f"{line}. Once you know that it is dead, run {accept}"
        advice = "To release it" if lock == "kept" else "If it is stale, release it with"
        return f"{line}. {advice}: {manual}"

    def state_line(self) -> str:
        if self.unremarkable:
            hidden = "this system hides the engine's exit code"
            if self.run.read_only:
                hidden = "a failed upload leaves none in a read-only directory"
            return f"state unknown: there is no sign of a loss, but {hidden}"
        line = ": ".join(filter(None, (f"state {self.state}", STATES[self.state])))
        return f"{line}. Restore it with: {self.restore}" if self.restore else line

    def say(self) -> None:
        where = subject(self.run)
        log.emit(
            "error" if self.outcome.remains and not self.calm else "info", self.lock_line(), **where
        )
        calm = self.state == "saved" or self.unremarkable
        log.emit("info" if calm else "error", self.state_line(), **where)

    def as_json(self) -> dict[str, Any]:
        run, outcome = self.run, self.outcome
        holder = outcome.holder
        times = ("started", "seen_holding", "interrupted", "forced", "ended")
        return {
            "id": run.id,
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
            "unsaved_state": run.unsaved,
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
    return f"{run.key}-{run.started}"  # a recovered run may have had the same pid elsewhere

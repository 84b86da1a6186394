"""A verdict in words."""

import shlex
from typing import cast

from tfinit.core import advice
from tfinit.core.codes import Code
from tfinit.core.invocation import has_journal
from tfinit.core.ownership import NOT_YET
from tfinit.core.run import Run, State
from tfinit.core.settings import LEASES
from tfinit.core.verdict import WOULD_RELEASE, Verdict
from tfinit.system import log

_STATES: dict[State, str] = {
    "saved": "",
    "uncertain": "the run was cut short, so resources may be untracked",
    "errored": "the upload failed",
    "unknown": "the run's end was not seen, so resources may be untracked",
}


def lock_line(verdict: Verdict) -> str:
    word, why, _, holder, manual = verdict.lock
    line = f"lock {word}" if word == "free" else f"lock {word}: {why}"
    if why.startswith(WOULD_RELEASE):
        return f"lock {why.removeprefix('it ')}"
    if not manual:
        return line
    if verdict.state_dir:
        option = "--records" if verdict.state_dir == LEASES else "--state-dir"
        place = f"{option} {shlex.quote(verdict.state_dir)}"
        accept = f"`tfinit recover {place} --accept {verdict.run.id}`"
        if word == "kept" and "--unlock is safe" in why:
            return f"{line}. Check the state, then run {accept}, or by hand: {manual}"
        if why.startswith(NOT_YET.why) and not holder:
            return f"{line}. Once you know that it is dead, run {accept}"
    advice = "To release it" if word == "kept" else "If it is stale, release it with"
    return f"{line}. {advice}: {manual}"


def state_line(verdict: Verdict) -> str:
    run = verdict.run
    if verdict.state == "unknown" and run.ended and run.unsearched:
        return (
            "state unknown: tfinit has not been able to look for errored.tfstate in the run's "
            "directory. If there is one, the upload failed"
        )
    if verdict.unremarkable:
        hidden = "this system hides the engine's exit code"
        if run.read_only:
            hidden = "a failed upload leaves none in a read-only directory"
        return f"state unknown: there is no sign of a loss, but {hidden}"
    cause = why(run, verdict.state, is_final=verdict.settled is not None)
    line = ": ".join(filter(None, (f"state {verdict.state}", cause)))
    return f"{line}. Restore it with: {verdict.restore}" if verdict.restore else line


def why(run: Run, state: State, is_final: bool = True) -> str:
    """What is wrong with a state."""
    untracked = run.untracked
    if state in ("saved", "errored") or not has_journal(run.operation):
        return _STATES[state]
    if untracked is None and not is_final:
        return f"{_STATES[state]}. If the run kept a journal, its recovery will name them"
    if untracked is None:
        return (
            f"{_STATES[state]}. There is no journal, so tfinit cannot say which: compare the "
            "run's output with the state. A recorded run keeps one with --shield"
        )
    if untracked.all_clear:
        return "the run was cut short, but its journal shows no resource at risk"
    count = sum(map(len, untracked[:3])) + untracked.omitted
    at_risk = f"{count} resource{'s' * (count != 1)}" if count else "no resource known to be"
    parts = [f"the run was cut short, with {at_risk} at risk"]
    parts += [] if untracked.compared else ["The state was not read, so it may have some of them"]
    parts += [] if untracked.complete else ["The journal has gaps, so there may be more"]
    return ". ".join(parts)


def resource_lines(run: Run) -> list[str]:
    """Where the import blocks are, and then each resource at risk."""
    if not (untracked := run.untracked):
        return []
    lines = list(advice.lines(untracked, run.engine))
    if path := untracked.imports:
        lines.insert(0, f"import blocks are in {path}; copy that into the root module, and plan")
    if untracked.omitted:
        lines.append(f"and {untracked.omitted} more{', which that file names' if path else ''}")
    return lines


def say(verdict: Verdict) -> None:
    lock, label = verdict.lock, verdict.label
    alarming = lock.remains and not verdict.calm and not lock.why.startswith(WOULD_RELEASE)
    code = cast(Code, f"lock_{lock.word}")
    log.emit("error" if alarming else "info", code, lock_line(verdict), **label)
    level = "info" if verdict.state == "saved" or verdict.unremarkable else "error"
    label = {name: value for name, value in label.items() if name not in ("lock_id", "holder")}
    log.emit(level, cast(Code, f"state_{verdict.state}"), state_line(verdict), **label)
    for line in resource_lines(verdict.run):
        log.emit(level, "resource_at_risk", line, **label)

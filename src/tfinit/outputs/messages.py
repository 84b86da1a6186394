"""A verdict in words."""

import shlex

from tfinit.core.ownership import NOT_YET
from tfinit.core.run import State
from tfinit.core.verdict import Verdict
from tfinit.system import log

STATES: dict[State, str] = {
    "saved": "",
    "uncertain": "the run was cut short, so resources may be untracked",
    "errored": "the upload failed",
    "unknown": "the run's end was not seen, so resources may be untracked",
}


def lock_line(verdict: Verdict) -> str:
    word, why, _, holder, manual = verdict.lock
    line = f"lock {word}" if word == "free" else f"lock {word}: {why}"
    if not manual:
        return line
    if verdict.state_dir:
        place = shlex.quote(verdict.state_dir)
        accept = f"`tfinit recover --state-dir {place} --accept {verdict.run.id}`"
        if word == "kept" and "--unlock is safe" in why:
            return f"{line}. Check the state, then run {accept}, or by hand: {manual}"
        if why.startswith(NOT_YET.why) and not holder:
            return f"{line}. Once you know that it is dead, run {accept}"
    advice = "To release it" if word == "kept" else "If it is stale, release it with"
    return f"{line}. {advice}: {manual}"


def state_line(verdict: Verdict) -> str:
    if verdict.unremarkable:
        hidden = "this system hides the engine's exit code"
        if verdict.run.read_only:
            hidden = "a failed upload leaves none in a read-only directory"
        return f"state unknown: there is no sign of a loss, but {hidden}"
    line = ": ".join(filter(None, (f"state {verdict.state}", STATES[verdict.state])))
    return f"{line}. Restore it with: {verdict.restore}" if verdict.restore else line


def say(verdict: Verdict) -> None:
    alarming = verdict.lock.remains and not verdict.calm
    log.emit("error" if alarming else "info", lock_line(verdict), **verdict.run.label)
    calm = verdict.state == "saved" or verdict.unremarkable
    log.emit("info" if calm else "error", state_line(verdict), **verdict.run.label)

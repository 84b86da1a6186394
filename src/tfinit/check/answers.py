"""What ``tfinit check --here`` has learnt about a runner, and what follows from it for a run."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from tfinit.check.rules import Problem
from tfinit.core.budget import share_out
from tfinit.core.settings import Settings
from tfinit.system import log

_UNHEARD = {"no-tfinit", "shell-in-front", "stop-dropped"}
_KILLED_EARLY = {"budget-too-long", "prestop-sleep"}
_FORGETS = {"no-records", "state-dir", "no-lease-rights", "no-tfinit"}


class Answer(NamedTuple):
    subject: str
    found: str | Problem  # a text means that nothing was found wrong


def problems(answers: Sequence[Answer]) -> list[Problem]:
    return [one.found for one in answers if isinstance(one.found, Problem)]


def if_stopped(rules: set[str], settings: Settings) -> str:
    if rules & _UNHEARD:
        return "The engine may not hear of it, and is then killed with its lock held."
    wait = "is never forced"
    if rules & _KILLED_EARLY:
        wait = "is killed with its lock held if it is slow"
    elif settings.grace:
        wait = f"is forced after {share_out(settings, runs=1).force:.0f}s"
    retry = "is refused until a repair"
    if rules & {*_FORGETS, "no-journal", "unsafe-retry"}:
        retry = "may go ahead, and make it again"
    return f"The engine gets one interrupt, and {wait}. If a create is cut off, a retry {retry}."


def if_killed(rules: set[str], settings: Settings, leaves_lock: bool) -> str:
    if rules & {*_FORGETS, "unsafe-retry"} and not leaves_lock:
        return "A retry may go ahead, and make again what the state has lost."
    if rules & _FORGETS:
        return "Its lock stays until a person removes it, and nothing says what the state has lost."
    if "unsafe-retry" in rules:
        return "The next run releases its lock, and may make again what the state has lost."
    named = "asks about" if rules & {"no-journal", "journal-gaps"} else "imports"
    unsafe = f"An unsafe retry is refused, and a repair {named} what the state has lost."
    if not leaves_lock:
        return unsafe
    if rules & {"lock-unreadable", "unknown-backend"} or settings.unlock == "never":
        return f"{unsafe} A person has to release its lock."
    return f"{unsafe} Otherwise its lock is released, if a probe works and it is shown dead."


def render(answers: Sequence[Answer], settings: Settings, leaves_lock: bool, as_json: bool) -> str:
    rules = {one.rule for one in problems(answers)}
    stopped, killed = if_stopped(rules, settings), if_killed(rules, settings, leaves_lock)
    if as_json:
        facts = [{"subject": s, "fact": it} for s, it in answers if not isinstance(it, Problem)]
        findings = [{"subject": s} | it._asdict() for s, it in answers if isinstance(it, Problem)]
        outlook = {"if_stopped": stopped, "if_killed": killed}
        return json.dumps({"version": 1, "facts": facts, "findings": findings} | outlook, indent=2)
    lines = []
    for subject, found in answers:
        head = f"{subject.capitalize() + ':':<9}"
        if isinstance(found, Problem):
            lines.append(f"{head}{found.problem} [{found.rule}]")
            lines += [f"  Then:  {found.consequence}.", f"  Fix:   {found.fix}."]
        else:
            lines.append(head + found)
    lines += ["", f"If a run is stopped: {stopped}", f"If it is killed:     {killed}"]
    lines.append(f"Findings: {len(problems(answers))}.")
    return "\n".join(map(log.printable, lines))

"""The termination message, which ``kubectl describe pod`` shows after the container is gone."""

import os

from tfinit.core.verdict import Verdict
from tfinit.outputs.messages import lock_line, resource_lines, retry_line, state_line
from tfinit.system import log, tree

PATH = "/dev/termination-log"
LIMIT = 4096  # the kubelet keeps only this much
PREFIX = "tfinit: "


def wanted() -> bool:
    return os.access(PATH, os.W_OK) and not tree.tfinits_above()


def write(ours: bytes) -> None:
    # The file is a bind mount and cannot be replaced. Cutting it last never leaves it empty.
    with open(PATH, "r+b") as file:
        lines = file.read(LIMIT).splitlines(keepends=True)
        theirs = b"".join(line for line in lines if not line.startswith(PREFIX.encode()))
        file.seek(0)
        file.write((ours + theirs)[:LIMIT])
        file.truncate()


def compose(
    verdicts: list[Verdict], reason: str, exit_code: int | None, has_command: bool = True
) -> bytes:
    """Whole lines only, since half a command is worse than none; what needs attention first."""
    verdicts = [verdict for verdict in verdicts if verdict.run.locking or verdict.needs_attention]
    if reason == "exited" and not any(verdict.needs_attention for verdict in verdicts):
        return b""
    if exit_code is None:
        message = _line("not finished; if this is the last word, the container was killed")
    else:
        message = _line(f"{reason}, exit code {exit_code}" if has_command else reason)
    parts, left_out, room = [], 0, LIMIT - 128 - len(message)
    for verdict in sorted(verdicts, key=lambda one: (not one.needs_attention, -one.run.started)):
        run = verdict.run
        lines = _line(f"{run.operation} of {run.state_address or run.directory}")
        lines += _line("  " + lock_line(verdict)) + _line("  " + state_line(verdict))
        last = _line("  " + text) if (text := retry_line(verdict)) else b""
        if len(lines + last) < room:
            parts.append((lines, run, last))
            room -= len(lines + last)
        else:
            left_out += 1
    is_cut = False
    for lines, run, last in parts:  # every run's lock comes before any run's resources
        message += lines
        fitting = b""
        for line in (_line("  " + text) for text in reversed(resource_lines(run))):
            if len(line) < room:  # from the end, which has the path of the whole list
                fitting, room = line + fitting, room - len(line)
            else:
                is_cut = True
        message += fitting + last
    message += _line("there are more resources; see the log") if is_cut else b""
    return message + (_line(f"and {left_out} more runs; see the log") if left_out else b"")


def _line(text: str) -> bytes:
    return f"{PREFIX}{log.printable(text)}\n".encode()

"""A question to the person at the terminal."""

import os
import termios
from collections.abc import Mapping

from tfinit.core.stop import Stop
from tfinit.system import attempt, log, tasks
from tfinit.system.posix import terminal_group

# Some CI systems give their jobs a terminal, at which nobody would ever answer.
UNATTENDED = ("CI", "TF_IN_AUTOMATION")


def is_possible(environ: Mapping[str, str]) -> bool:
    is_attended = not any(map(environ.get, UNATTENDED))
    return is_attended and os.isatty(0) and terminal_group() == os.getpgrp()


async def ask(text: str, stop: Stop) -> str:
    """The answer. It is empty if a stop begins, or the terminal fails."""
    with log.contained("ask"), open("/dev/tty", "r+b", buffering=0) as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed ahead is no answer to this
        terminal.write(text.encode())
        if not await tasks.until(lambda: stop.began is not None, fd=terminal.fileno()):
            return os.fsdecode(attempt(terminal.read, 4096) or b"").strip()
    return ""

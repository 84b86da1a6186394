"""Asking the person at the terminal whether an apply that is not safe may go ahead."""

import os
import termios
from collections.abc import Mapping

from tfinit.core.stop import Stop
from tfinit.system import log, tasks
from tfinit.system.portable import attempt, terminal_group

# Some CI systems give their jobs a terminal, at which nobody would ever answer.
UNATTENDED = ("CI", "TF_IN_AUTOMATION")


def can_ask(environ: Mapping[str, str]) -> bool:
    is_attended = not any(map(environ.get, UNATTENDED))
    return is_attended and os.isatty(0) and terminal_group() == os.getpgrp()


async def go_ahead(why: str, stop: Stop) -> bool:
    text = (
        f"\ntfinit: {log.printable(why)}.\n"
        "  Apply all the same? That releases a kept lock, and deletes a rescued state.\n"
        "  Only 'yes' goes ahead: "
    )
    with log.contained("ask"), open("/dev/tty", "r+b", buffering=0) as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed ahead is no answer to this
        terminal.write(text.encode())
        if await tasks.until(lambda: stop.began is not None, fd=terminal.fileno()):
            return False
        return (attempt(terminal.read, 1024) or b"").strip() == b"yes"
    return False

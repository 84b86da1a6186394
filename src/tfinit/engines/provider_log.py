"""Counting a provider's answers in its log, while its engine is paused and cannot read that.

The library that providers are built on logs each call that it has served, whatever TF_LOG is.
The log also holds secrets, so nothing of it is kept but the counts.
"""

import os
import re
from collections import Counter
from contextlib import suppress

from tfinit.core.process import Process
from tfinit.system import host, tasks, tree
from tfinit.system.posix import if_spare

_SERVED = re.compile(
    rb'"@message":"Served request".*?"tf_resource_type":"([^"]+)","tf_rpc":"(\w+)"'
)
# A create or an update begins after the first of these, and a delete after one of the others.
_LAST_QUESTIONS = b"PlanResourceChange", b"UpgradeResourceState", b"UpgradeResourceIdentity"
_LONGEST_LINE = 4096  # that one was measured at 450 bytes


class Answers:
    """What an engine's providers have answered since it was paused."""

    def __init__(self) -> None:
        self.applied = Counter[str]()  # creates, updates and deletes, by their resource's type
        self.has_prepared = False  # they have answered an operation's last question

    async def read(self, provider: Process) -> None:
        """Until the provider has ended. Unless somebody reads, it hangs once the pipe is full."""
        if (fd := _open(provider)) is None:
            return
        try:
            rest = b""
            while True:
                with suppress(BlockingIOError):
                    if not (data := os.read(fd, 1 << 20)):
                        return
                    lines, _, rest = (rest[-_LONGEST_LINE:] + data).rpartition(b"\n")
                    self.count(lines)
                await tasks.until(fd=fd)
        finally:
            os.close(fd)

    def count(self, lines: bytes) -> None:
        for kind, call in _SERVED.findall(lines):
            self.applied[kind.decode(errors="replace")] += call == b"ApplyResourceChange"
            self.has_prepared |= call in _LAST_QUESTIONS


def may_read(provider: Process) -> bool:
    if (fd := _open(provider)) is not None:
        os.close(fd)
    return fd is not None or not tree.alive(provider)


def _open(provider: Process) -> int | None:
    with suppress(OSError):
        if os.readlink(path := host.descriptor_path(provider.pid, 2) or "").startswith("pipe:"):
            return if_spare(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    return None

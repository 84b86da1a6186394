"""gVisor, a kernel in user space. Its /proc has the fields of Linux, but leaves many at zero."""

import time

from tfinit.core.process import Place, Process
from tfinit.system.interface import Host
from tfinit.system.linux import PARENT, Linux, _link, _read


class Gvisor(Linux):
    knows_keyboard = False
    _signals_at_once = 1  # a longer read is padded

    def __init__(self) -> None:
        super().__init__()
        self._lists_children = False  # where it has that file, threads are in it too

    def place(self) -> Place:
        # Each process shows a namespace of its own, and only some versions have a boot ID.
        return Place("", "", "gvisor")

    def address(self, name: str) -> str | None:
        return None  # a socket's peer is shown as the caller itself, so nobody could be trusted

    def _is_executing(self, fields: list[bytes]) -> bool:
        return False

    def _has_only_forked(self, pid: int, fields: list[bytes]) -> bool:
        ours, parents = (
            (_link(f"/proc/{one}/exe"), _read(f"/proc/{one}/cmdline"), _link(f"/proc/{one}/cwd"))
            for one in (pid, int(fields[PARENT]))
        )
        return ours == parents

    def started_by(self, process: Process) -> float:
        return time.time()

    def exit_status(self, process: Process, fd: int | None) -> int | None:
        return None  # a zombie's reads 0, however it ended

    interrupts = Host.interrupts
    count_interrupt = Host.count_interrupt
    claim = Host.claim

"""The host on any POSIX system, through psutil. Linux needs exact answers, and a faster launch."""

import os
import signal
from contextlib import suppress

import psutil

from tfinit.core.events import Signal
from tfinit.core.process import Launch, Place, Process, ProcessInfo
from tfinit.system.interface import Host
from tfinit.system.posix import CATCHABLE, FROM_TERMINAL, attempt, terminal_group


class Portable(Host):
    def open_signals(self) -> int:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # A handler for a fault would loop, and a SIGPIPE of our own would look like any other.
        own = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
        heard = CATCHABLE - own - {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU}
        for number in heard:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, heard)
        return reader

    def read_signals(self, fd: int) -> list[Signal]:
        return [
            Signal(number, number in FROM_TERMINAL and terminal_group() == os.getpgrp(), True)
            for number in attempt(os.read, fd, 256) or b""
        ]

    def place(self) -> Place:
        return Place(os.uname().nodename, str(round(self.booted())), "")

    def booted(self) -> float:
        return psutil.boot_time()

    def _zombie(self, pid: int) -> Process | None:
        with suppress(psutil.Error):
            if (found := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
                return Process(pid, round(found.create_time() * 1000))
        return None

    def pids(self) -> list[int]:
        return psutil.pids()

    def parent_of(self, pid: int) -> int | None:
        with suppress(psutil.Error):
            return psutil.Process(pid).ppid()
        return None

    def look(self, pid: int) -> ProcessInfo | None:
        with suppress(psutil.Error):
            found = psutil.Process(pid)
            if found.status() == psutil.STATUS_ZOMBIE:
                return None
            executable = ""
            with suppress(psutil.AccessDenied):
                executable = found.exe()
            with suppress(psutil.Error):  # its parent may end at this very moment
                parent = found.parent()
                if parent and (parent.cmdline(), parent.cwd()) == (found.cmdline(), found.cwd()):
                    executable = "" if parent.exe() == executable else executable
            process = Process(pid, round(found.create_time() * 1000))
            return ProcessInfo(process, found.ppid(), found.name(), executable)
        return None

    def program(self, pid: int) -> str:
        with suppress(psutil.Error):
            return psutil.Process(pid).exe()
        return ""

    def launch(self, pid: int) -> Launch | None:
        with suppress(psutil.Error):
            found = psutil.Process(pid)
            environ = None
            with suppress(psutil.AccessDenied):
                environ = found.environ()
            return Launch(found.cmdline(), environ, found.uids().real)
        return None

    def directory(self, pid: int) -> str | None:
        with suppress(psutil.Error):
            return psutil.Process(pid).cwd()
        return None

    def started_at(self, process: Process) -> float:
        return process.born / 1000 - 0.001

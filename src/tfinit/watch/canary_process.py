"""What the canary does in its own process. ``canary.py`` says why it exists."""

import json
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from tfinit.core.liveness import HEARTBEAT
from tfinit.records import directory as records
from tfinit.system import log, system, tree
from tfinit.system.loop import Loop
from tfinit.system.pipes import Pipe, Pipes
from tfinit.system.portable import Process, Received
from tfinit.system.spawn import close_all_but

SAME_BLOW = 0.1  # a kill of everything, one process at a time, reaches the rest within this
TICK = 0.05


class Line:
    """JSON messages over a socket."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.fd = end.fileno()
        self._partial = b""
        end.setblocking(False)

    def send(self, *message: object) -> None:
        with suppress(OSError):
            self.end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """None once the other side is gone."""
        try:
            data = self.end.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            return None
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None


class _Ward:
    def __init__(self, engine: Process, rescue: bool, outer: list[int] | None) -> None:
        self.engine, self.rescue = engine, rescue
        self.record = ""
        self.interrupts = 0
        self.outer = Process(*outer) if outer else None
        self.fd = system.open_process(engine)
        self.pipes: list[Pipe] = []

    def note_outlived(self) -> None:
        """Tell a later recovery that the engine did not die with its tfinit."""
        with suppress(OSError, ValueError):
            record = records.load(self.record)
            record.outlived = True
            records.save(self.record, record)

    def note_end(self) -> None:
        with suppress(OSError, ValueError):
            status = system.exit_status(self.engine, self.fd)
            record = records.note_end(self.record, status, self.interrupts)
            for member in record.members:  # a recovery in another container could not
                tree.send(member, signal.SIGKILL)


class CanaryProcess:
    def __init__(self, end: socket.socket, title: str, keep: list[int]) -> None:
        close_all_but([end.fileno(), *keep])
        log.configure(verbosity=-1, json=False)
        # A pattern that matches tfinit but not the engine must not match the canary either.
        system.retitle(title)
        self._line = Line(end)
        self._wards: dict[Process, _Ward] = {}
        self._alone = False
        self._life_files = keep
        self._loop = Loop(self._on_signal)
        self._loop.watch(self._line.fd, self._listen)

    def run(self) -> None:
        while not self._alone:
            self._loop.wait(float("inf"))
        pipes = Pipes(self._loop, lambda: None)
        for ward in self._wards.values():
            ward.pipes = pipes.hold(ward.engine.pid)
        time.sleep(SAME_BLOW)
        for ward in self._wards.values():
            ward.note_outlived()
        while self._wards:
            self._loop.take_signals()
            pipes.check()
            self._beat()
            for ward in list(self._wards.values()):
                ward.interrupts = max(ward.interrupts, system.interrupts(ward.engine))
                if system.presence(ward.engine) == "gone":
                    pipes.let_go(ward.pipes)
                    ward.note_end()
                    system.forget_interrupts(ward.engine)
                    del self._wards[ward.engine]
                elif self._may_interrupt(ward) and system.count_interrupt(ward.engine, 1):
                    ward.rescue = True  # even if the count could not be kept, once is all
                    ward.interrupts = max(ward.interrupts, 1)
                    tree.send(ward.engine, signal.SIGINT)
            self._loop.wait(time.monotonic() + TICK)

    def _beat(self) -> None:
        for fd in self._life_files:
            with suppress(OSError):
                if abs(time.time() - os.fstat(fd).st_mtime) > HEARTBEAT:
                    os.utime(fd)

    def _may_interrupt(self, ward: _Ward) -> bool:
        return not ward.rescue and all(it.outer != ward.engine for it in self._wards.values())

    def _on_signal(self, received: Received) -> None:
        if received.number in (signal.SIGINT, signal.SIGTERM):
            for ward in self._wards.values():
                ward.interrupts += 1
                system.count_interrupt(ward.engine, 1)
            self._line.send("heard", *received, time.time())

    def _listen(self) -> None:
        messages = self._line.receive()
        if messages is None:
            self._alone = True
            self._loop.unwatch(self._line.fd)
        for kind, *details in messages or ():
            if kind == "ask":
                self._loop.take_signals()
                self._line.send("answer")
            elif kind == "guard":
                engine = Process(*details[0])
                self._wards[engine] = _Ward(engine, *details[1:])
            elif kind == "record":
                self._wards[Process(*details[0])].record = details[1]
            elif (ward := self._wards.pop(Process(*details[0]), None)) and ward.fd is not None:
                os.close(ward.fd)

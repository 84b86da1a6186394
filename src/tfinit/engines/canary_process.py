"""What the canary does in its own process. ``canary.py`` says why it exists."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

from tfinit.core import limits
from tfinit.core.events import Signal
from tfinit.core.process import Process
from tfinit.engines.pipes import Pipe, Pipes
from tfinit.engines.provisioners import Provisioners
from tfinit.journal.writer import go_on_with
from tfinit.records.directory import Directory
from tfinit.records.life import note_end, note_outlived
from tfinit.system import attempt, host, log, spawn, tasks, tree
from tfinit.system.channel import Channel
from tfinit.system.loop import Loop
from tfinit.system.taps import Tap
from tfinit.system.threads import off_loop, prepare_alarm


class _Guarded:
    def __init__(self, engine: Process, spared: bool, outer: list[int] | None) -> None:
        self.engine, self.spared = engine, spared
        self.outer = Process(*outer) if outer else None
        self.pidfd = host.open_process(engine)
        self.record: list[str] | None = None  # its directory and name
        self.interrupts = 0


class CanaryProcess:
    def __init__(self, line: Channel, title: str, taps: Sequence[Tap]) -> None:
        spawn.close_all_but([line.fd, *(kept for tap in taps for kept in tap.forked())])
        self._taps = taps
        log.configure(verbosity=-1, json=False)
        # A pattern that matches tfinit but not the engine must not match the canary either.
        host.retitle(title)
        self._channel = line
        self._guarded: dict[Process, _Guarded] = {}
        self._loop = Loop()

    def run(self) -> None:
        main = tasks.start(self._serve(), "service")
        while not main.done:
            for event in self._loop.events(inf):
                if isinstance(event, Signal):
                    self._on_signal(event)
                elif event == "asked":  # this is in the queue behind every earlier signal
                    self._channel.send("answer")

    def _on_signal(self, received: Signal) -> None:
        if received.number in (signal.SIGINT, signal.SIGTERM):
            for guarded in self._guarded.values():
                guarded.interrupts += 1
                host.count_interrupt(guarded.engine, 1)
            self._channel.send("heard", received.number, received.keyboard, time.time())

    def _on_message(self, kind: str, *details: Any) -> None:
        if kind == "ask":
            self._loop.take_signals()
            tasks.post("asked")
        elif kind == "guard":
            self._guarded[Process(*details[0])] = _Guarded(Process(*details[0]), *details[1:])
        elif kind == "record":
            self._guarded[Process(*details[0])].record = details[1]
        elif (gone := self._guarded.pop(Process(*details[0]), None)) and gone.pidfd is not None:
            os.close(gone.pidfd)

    async def _serve(self) -> None:
        await self._channel.listen(self._on_message)
        if not self._guarded:
            return
        pipes = Pipes()
        await self._take_over_output()
        for guarded in self._guarded.values():
            tasks.start(self._see_through(guarded, pipes), "settle")
        tasks.start(self._beat(), "service")
        while tasks.count("settle"):
            pipes.check_readers({engine.pid for engine in self._guarded})
            await tasks.until(seconds=limits.ALERT_POLL)
        for tap in self._taps:
            tap.spool.is_awaited = True
        await tasks.until(lambda: not any(tap.spool.size for tap in self._taps), limits.LAST_OUTPUT)

    async def _take_over_output(self) -> None:
        prepare_alarm()
        records = [one.record for one in self._guarded.values() if one.record and not one.outer]
        for tap in self._taps:
            if records and tap is self._taps[0]:
                with suppress(OSError), tasks.within(limits.MOMENT):
                    path, name = records[0]
                    tap.observe = await off_loop(go_on_with, Directory(path), name)
            tap.start()

    async def _see_through(self, guarded: _Guarded, pipes: Pipes) -> None:
        engine, held = guarded.engine, list[Pipe]()
        await pipes.hold(engine.pid, held)
        await tasks.pause(limits.MOMENT)  # whoever killed tfinit may be killing everything
        noting = tasks.start(self._note(guarded, note_outlived), "record")
        while True:
            guarded.interrupts = max(guarded.interrupts, host.interrupts(engine))
            if host.presence(engine) == "gone":
                break
            has_inner = any(other.outer == engine for other in self._guarded.values())
            if not guarded.spared and not has_inner and host.count_interrupt(engine, 1):
                # It is spared from now on, in case the count could not be stored.
                guarded.spared, guarded.interrupts = True, max(guarded.interrupts, 1)
                if tree.alive(engine):  # or its pid may be another's
                    attempt(tree.interrupt, engine)
                tree.send(engine, signal.SIGCONT)  # tfinit may have been holding it
            await tasks.pause(limits.ALERT_POLL)
        status = host.exit_status(engine, guarded.pidfd)
        for tap in self._taps:
            tap.catch_up()
        pipes.let_go(engine.pid, held)
        host.forget_interrupts(engine)
        del self._guarded[engine]
        with tasks.within(limits.LAST_OUTPUT):
            if await tasks.until(lambda: noting.done):
                run = await self._note(guarded, note_end, status, guarded.interrupts)
                left = set(run.members if run else ())  # a later recovery may not see them
                await Provisioners().ask_to_end(left)
                await tree.end_all(left)

    async def _note(self, guarded: _Guarded, change: Any, *details: object) -> Any:
        with suppress(OSError, ValueError):
            if guarded.record:
                directory, name = guarded.record
                return await off_loop(change, Directory(directory), name, *details)

    async def _beat(self) -> None:
        while True:
            for fd in self._channel.received_fds:
                with suppress(OSError):
                    await off_loop(os.utime, fd)
            await tasks.pause(limits.HEARTBEAT)

"""Between an engine and its state: settling the dead runs there, and refusing an unsafe apply.

An engine that is our command waits for this. Any other has already started, so it is held while
there is something to look into, and interrupted if it has to be refused.
"""

import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from tfinit.backends import access
from tfinit.backends.access import Own
from tfinit.core.risk import lock_outlasts
from tfinit.core.run import Run
from tfinit.core.run_events import ProblemFound, VerdictReached
from tfinit.core.stop import Do
from tfinit.core.verdict import GONE_EARLIER, Verdict
from tfinit.init import question
from tfinit.init.command import Command
from tfinit.init.recover import recovery_for
from tfinit.init.supervisor import EngineDriver
from tfinit.locks.blocks import blocks_in
from tfinit.locks.case import Case
from tfinit.locks.recovery import FOR_LIST, Recovery, longest
from tfinit.outputs import messages
from tfinit.records.format import verdict_from_json, verdict_to_json
from tfinit.records.store import Store, open_store
from tfinit.shield import lookup
from tfinit.system import log, sockets, tasks, tree
from tfinit.system.channel import Channel
from tfinit.system.threads import in_background, off_loop

LONGEST_HOLD = 10.0  # a Consul session lapses after 15 s
TO_HEAR = 0.5  # a tfinit below hangs up as soon as it has told of a refusal


class Gate:
    def __init__(self, driver: EngineDriver, command: Command) -> None:
        self._driver, self._command, self._stop = driver, command, driver.stop
        self._settings = driver.settings
        self._under_way: list[Recovery] = []
        self._spoken_of: set[str] = set()
        self._callers: list[Channel] = []
        self._admitted: Own | None = None  # the state that the command was let onto
        self._has_rival = False  # another run on that state was alive at the time

    def before_command(self, take_turn: Callable[[Own], Awaitable[None]]) -> None:
        tasks.start(self._before_command(take_turn), "settle")

    def on_new_run(self, ours: Case) -> None:
        tasks.start(self._beside(ours), "service")

    async def wind_up(self) -> None:
        for recovery in self._under_way:
            await recovery.wind_up()
        # News of a refusal can come together with the command's end, and belongs in the report.
        if self._callers:
            await tasks.until(lambda: not any(one.open for one in self._callers), TO_HEAR)
            await tasks.until(seconds=0)  # so that the loop takes in what they said

    def hear_from_below(self, fd: int) -> Coroutine[Any, Any, None]:
        """Of an apply that was refused, and so had no engine by which we could find its tfinit."""

        def note(line: str, *blocks: Any) -> None:
            self._report(line, list(map(verdict_from_json, blocks)))

        caller = Channel(fd)
        self._callers = [one for one in self._callers if one.open] + [caller]
        return caller.listen(note)

    # An engine that is our command

    async def _before_command(self, take_turn: Callable[[Own], Awaitable[None]]) -> None:
        settings, program, tried = self._settings, self._command.program, set[str]()
        has_directory = settings.state_dir and settings.records == "directory"
        if has_directory and settings.recovers_all and (store := open_store(settings)):
            tried = (await self._recover(store)).tried
        if not program.uses_state or program.is_front or not (own := await self._own_state()):
            return
        await take_turn(own)
        if not own[1] or not (store := open_store(settings, own[0].state_address)):
            return
        self._admitted, admits = own, self._is_refusable(own[0])
        if admits or not has_directory:
            await self._recover(store, own=own, admits=admits, skip=tried)
        blocks, self._has_rival = await self._blocks(store, own) if admits else ([], False)
        if blocks and self._stop.began is None:
            await self._ask_or_refuse(store, own, blocks)

    async def _own_state(self) -> Own | None:
        program = self._command.program
        env, file = dict(program.env), program.file or program.argv[0]
        with log.contained("read the engine's directory"), tasks.patience(FOR_LIST):
            path = file if "/" in file else await off_loop(lookup.on_path, file, env)
            if program.asked:
                return await off_loop(
                    access.here, os.path.abspath(path or file), program.asked, env
                )
        return None

    async def _ask_or_refuse(self, store: Store, own: Own, blocks: list[Verdict]) -> None:
        await self._tell_of(blocks)
        asked = self._command.program.asked
        may_ask = asked and asked.may_ask and question.can_ask(self._command.program.env)
        if may_ask and await question.go_ahead(messages.why_refused(blocks), self._stop):
            await self._recover(store, own=own, admits=True, accept=[one.run.id for one in blocks])
        elif self._stop.began is None:
            self._command.refuse()
            self._refuse(store, own[0], blocks)

    # An engine that is at work

    async def _beside(self, ours: Case) -> None:
        own, has_rival = (ours.run, ours.access), self._has_rival
        if not own[1] or not (store := open_store(self._settings, ours.run.state_address)):
            return
        is_admitted = self._admitted and self._admitted[0].state_address == ours.run.state_address
        self._admitted = None
        if not self._is_refusable(ours.run):
            if not is_admitted and not (self._settings.state_dir and store.is_trusted):
                await self._recover(store, own=own, beside=ours)
            return
        if not is_admitted:
            blocks, has_rival = await self._blocks(store, own, ours.run.id)
            # A dead run's lock keeps out an engine that locks, unless it is gone by now.
            are_locked = all(one.lock != GONE_EARLIER and lock_outlasts(one.run) for one in blocks)
            if blocks and not (are_locked and ours.run.locking):
                return await self._hold(ours)
            tasks.start(self._recover(store, own=own, beside=ours), "service")
            has_rival |= bool(blocks)
        # It may have queued for the lock behind a run that has ended badly since.
        if has_rival and ours.run.locking:
            await tasks.until(lambda: ours.run.seen_holding or ours.run.ended)
            await self._hold(ours)

    async def _hold(self, ours: Case) -> None:
        own, key, tracker = (ours.run, ours.access), ours.run.key, self._driver.tracker
        if ours.run.ended or not (store := open_store(self._settings, ours.run.state_address)):
            return
        tracker.hold(key)
        try:
            with tasks.patience(LONGEST_HOLD):
                await self._recover(store, own=own, beside=ours, admits=True)
            blocks, _ = await self._blocks(store, own, ours.run.id)
            if blocks and self._stop.began is None and not ours.run.ended:
                if ours.run.pid == self._command.pid:
                    self._command.refuse()
                ours.is_refused = True
                tracker.take([(Do.INTERRUPT, key)])
                await self._tell_of(blocks)
                self._refuse(store, ours.run, blocks)
        finally:
            tracker.let_on(key)

    # Either

    def _is_refusable(self, run: Run) -> bool:
        return self._settings.unlock != "own" and run.creates

    async def _recover(self, store: Store, **how: Any) -> Recovery:
        recovery = recovery_for(self._driver, store, spoken_of=self._spoken_of, **how)
        self._under_way = [one for one in self._under_way if not one.is_over] + [recovery]

        async def work() -> None:
            with log.contained(_reading(store)):
                in_background(store.mark_as_used)
                await recovery.run()

        task = tasks.start(work(), "settle", longest(store.is_trusted))
        await tasks.until(lambda: task.done)
        return recovery

    async def _blocks(self, store: Store, own: Own, but: str = "") -> tuple[list[Verdict], bool]:
        with log.contained(_reading(store)), tasks.patience(FOR_LIST):
            return await off_loop(blocks_in, store, own, but)
        return [], False

    async def _tell_of(self, blocks: list[Verdict]) -> None:
        await tasks.until(seconds=0)  # so that the recovery's own lines come first
        for block in blocks:
            if block.run.id not in self._spoken_of:
                messages.say_state(block)

    def _refuse(self, store: Store, run: Run, blocks: list[Verdict]) -> None:
        line = messages.refusal(store.path, blocks)
        log.error("apply_refused", line, state_address=run.state_address)
        self._report(line, blocks)
        self._spoken_of.clear()
        for above, _ in tree.tfinits_above():
            sockets.tell(above.pid, sockets.REFUSING, line, *map(verdict_to_json, blocks))

    def _report(self, line: str, blocks: list[Verdict]) -> None:
        tasks.post(ProblemFound(line))
        known = {one.run.id for one in self._driver.results.verdicts.values() if one.settled}
        for block in blocks:
            if block.run.id not in known:
                tasks.post(VerdictReached(block.run.id, block))


def _reading(store: Store) -> str:
    return "read the state directory" if store.is_trusted else "read the records"

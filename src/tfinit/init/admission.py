"""Between an engine and its state: settling the dead runs there, and refusing an unsafe apply.

An engine that is our command waits for this. Any other has already started, so it is held while
there is something to look into, and interrupted if it has to be refused.
"""

import os
from collections.abc import Coroutine, Mapping
from typing import Any

from tfinit.backends.access import Located
from tfinit.core import limits, risk
from tfinit.core.run import Run
from tfinit.core.stop import Action, Do, Stop
from tfinit.core.verdict import GONE_EARLIER, ProblemFound, Verdict, VerdictReached
from tfinit.engines.directory import locate_here
from tfinit.engines.tracker import Tracker
from tfinit.init.command import Command
from tfinit.locks.blocks import blocks_in
from tfinit.locks.errand import Errand
from tfinit.locks.live_run import WatchedRun
from tfinit.locks.recovery import Recovery
from tfinit.outputs import asking, messages
from tfinit.records.format import verdict_from_json, verdict_to_json
from tfinit.records.places import open_store
from tfinit.records.store import Store
from tfinit.shield import lookup, turns
from tfinit.system import log, sockets, tasks, tree
from tfinit.system.channel import Channel
from tfinit.system.threads import in_background, off_loop


class Admission:
    def __init__(
        self, environ: Mapping[str, str], stop: Stop, tracker: Tracker, command: Command
    ) -> None:
        self._environ, self._stop, self._tracker, self._command = environ, stop, tracker, command
        self._settings = stop.settings
        self._under_way: list[Recovery] = []
        self._spoken_of: dict[str, Verdict] = {}
        self._callers: list[Channel] = []
        self._admitted: Run | None = None  # it has the state that the command was let onto
        self._has_rival = False  # another run on that state was alive at the time

    async def wind_up(self) -> None:
        for recovery in self._under_way:
            await recovery.wind_up()
        # News of a refusal can come together with the command's end, and belongs in the report.
        if self._callers:
            lines = self._callers
            await tasks.until(lambda: not any(one.open for one in lines), limits.SLOW_ANSWER)
            await tasks.until(seconds=0)  # so that the loop takes in what they said

    def hear_of(self, fd: int) -> Coroutine[Any, Any, None]:
        """A tfinit below calls us if it has refused an apply, or we have missed its engine."""

        def note(kind: str, *details: Any) -> None:
            if kind == "refused":
                tasks.post(ProblemFound(details[0], tuple(map(verdict_from_json, details[1:]))))
            elif kind == "verdict":
                tasks.post(VerdictReached(details[0], verdict_from_json(details[1]), details[2]))

        self._callers = [*(one for one in self._callers if one.open), Channel(fd)]
        return self._callers[-1].listen(note)

    # An engine that is our command

    async def before_command(self, takes_turns: bool) -> None:
        settings, command, tried = self._settings, self._command, set[str]()
        has_directory = settings.state_dir and settings.records == "directory"
        if has_directory and settings.recovers_all and (store := await self._store_for(None)):
            given = command.asked.variables if command.asked else ()
            tried = (await self._recover(store, given=given)).tried
        if not command.uses_state or command.is_front or not (own := await self._own_state()):
            return
        command.creates = own.run.creates
        if takes_turns:
            await turns.take(own.run, self._stop, self._is_finishing, self._is_finished)
        if not own.access or not (store := await self._store_for(own.run)):
            return
        self._admitted, admits = own.run, self._is_refusable(own.run)
        if admits or not has_directory:
            await self._recover(store, own=own, admits=admits, skip=tried)
        blocks, self._has_rival = await self._blocks(store, own) if admits else ([], False)
        if not blocks or self._stop.began is not None:
            return
        await self._tell_of(blocks)
        may_ask = command.asked and command.asked.may_ask and asking.is_possible(command.env)
        if may_ask and await _go_ahead(messages.why_refused(blocks), self._stop):
            await self._recover(store, own=own, admits=True, accept=[one.run.id for one in blocks])
        elif self._stop.began is None:
            command.refuse()
            self._refuse(store, own.run, blocks)

    async def _own_state(self) -> Located | None:
        command = self._command
        env, file = dict(command.env), command.file or command.argv[0]
        with log.contained("read the engine's directory"), tasks.within(limits.DISK_HANG):
            path = file if "/" in file else await off_loop(lookup.on_path, file, env)
            if command.asked:
                program = os.path.abspath(path or file)
                return await off_loop(locate_here, program, command.asked, env)
        return None

    def _is_finishing(self) -> bool:
        is_interrupted = any(engine.run.interrupts for engine in self._tracker.engines.values())
        return is_interrupted or self._command.state == "ended" or self._stop.began is not None

    def _is_finished(self) -> bool:
        return self._command.state == "ended" and not self._tracker.following.by_key

    # An engine that is at work

    def on_new_run(self, ours: WatchedRun) -> None:
        tasks.start(self._beside(ours), "service")

    async def _beside(self, ours: WatchedRun) -> None:
        run, has_rival = ours.run, self._has_rival
        own = Located(run, ours.access)
        if not own.access or not (store := await self._store_for(run)):
            return
        is_admitted = self._admitted and self._admitted.state_address == run.state_address
        self._admitted = None
        if not self._is_refusable(run):
            if not is_admitted and not (self._settings.state_dir and store.is_trusted):
                await self._recover(store, own=own, beside=ours)
            return
        if not is_admitted:
            blocks, has_rival = await self._blocks(store, own)
            # A dead run's lock keeps out an engine that locks, unless it is gone by now.
            are_locked = all(
                it.lock != GONE_EARLIER and risk.lock_outlasts(it.run) for it in blocks
            )
            if blocks and not (are_locked and run.locking):
                return await self._hold(ours)
            tasks.start(self._recover(store, own=own, beside=ours), "service")
            has_rival |= bool(blocks)
        # It may have queued for the lock behind a run that has ended badly since.
        if has_rival and run.locking:
            await tasks.until(lambda: ours.run.seen_holding or ours.run.ended)
            await self._hold(ours)

    async def _hold(self, ours: WatchedRun) -> None:
        if ours.run.ended:
            return
        ours.engine.hold(self._tracker.command_group)
        try:
            with tasks.within(limits.LONGEST_HOLD):
                if not (store := await self._store_for(ours.run)):
                    return
                own = Located(ours.run, ours.access)
                await self._recover(store, own=own, beside=ours, admits=True)
            blocks, _ = await self._blocks(store, own)
            if blocks and self._stop.began is None and not ours.run.ended:
                if ours.run.pid == self._command.pid:
                    self._command.refuse()
                ours.is_refused = True
                interrupt = Action(Do.INTERRUPT, ours.run.key)
                step = self._tracker.steps.take([interrupt], why=None)
                await tasks.until(lambda: step.done)
                await self._tell_of(blocks)
                self._refuse(store, ours.run, blocks)
        finally:
            ours.engine.let_on()

    def _is_refusable(self, run: Run) -> bool:
        return self._settings.unlock != "own" and run.creates

    async def _store_for(self, run: Run | None) -> Store | None:
        with log.contained("open the records"):
            return await off_loop(open_store, self._settings, run and run.state_address)
        return None

    async def _recover(self, store: Store, **how: Any) -> Recovery:
        recovery = Recovery(Errand(store, self._environ, self._stop, self._spoken_of, **how))
        self._under_way = [one for one in self._under_way if not one.is_over] + [recovery]

        async def work() -> None:
            with log.contained(f"read {store.title}"):
                in_background(store.mark_as_used)
                await recovery.run()

        task = tasks.start(work(), "settle", recovery.longest)
        await tasks.until(lambda: task.done)
        return recovery

    async def _blocks(self, store: Store, own: Located) -> tuple[list[Verdict], bool]:
        with log.contained(f"read {store.title}"), tasks.within(limits.DISK_HANG):
            return await off_loop(blocks_in, store, own)
        return [], False

    async def _tell_of(self, blocks: list[Verdict]) -> None:
        await tasks.until(seconds=0)  # so that the recovery's own lines come first
        for block in blocks:
            if block.run.id not in self._spoken_of:
                messages.say_state(block)

    def _refuse(self, store: Store, run: Run, blocks: list[Verdict]) -> None:
        line = messages.refusal(store.path, blocks)
        log.error("apply_refused", line, state_address=run.state_address)
        tasks.post(ProblemFound(line, tuple(blocks)))
        # Our recovery has read the lock, and the tfinits above are to hear one account of it.
        blocks = [one._replace(lock=self._spoken_of.get(one.run.id, one).lock) for one in blocks]
        self._spoken_of.clear()
        for above in tree.tfinits_above():
            sockets.tell(above.pid, sockets.UNASKED, "refused", line, *map(verdict_to_json, blocks))


async def _go_ahead(why: str, stop: Stop) -> bool:
    """Ask the person at the terminal."""
    text = f"\ntfinit: {log.printable(why)}.\n"
    text += "  Apply all the same? That releases a kept lock, and deletes a rescued state.\n"
    text += "  Only 'yes' goes ahead: "
    return await asking.ask(text, stop) == "yes"

"""Scripts that manage their engine themselves, and so have to hear of a stop early.

Such a script has a plan for its signal, such as a watchdog and then an upload, and under tini it
has the whole grace period for that. It is known only by what the kernel shows: it catches the
signal, and so does everything above it.

Behind the shield it can do the engine no harm, and hears after a moment for the first save. Without
the shield only a shell hears, and its engine is paused meanwhile, so that the script's interrupt
and ours count as one. Nobody hears early if that could end something which the engine needs: a
tunnel, a server with callers on this host, or whatever a bash EXIT trap cleans up.
"""

import signal
from collections.abc import Sequence
from itertools import pairwise

from tfinit.core import limits
from tfinit.core.process import ProcessInfo
from tfinit.core.stop import Stop
from tfinit.engines import names, scripts
from tfinit.engines.engine import Engine
from tfinit.engines.following import Following
from tfinit.system import host, tasks, tree


class Managers:
    def __init__(self, following: Following, stop: Stop, number: int) -> None:
        self._following, self._stop, self._number = following, stop, number

    async def wake(self, engines: list[Engine], walk: Sequence[ProcessInfo], command: int) -> None:
        """If the command manages all of its engines, it has its signal when this returns."""
        chains = {one: scripts.chain_above(one, walk) for one in engines if not one.outer}
        chains = {one: it for one, it in chains.items() if it and it[0].process.pid == command}
        managers = [self._managers_of(engine, chain) for engine, chain in chains.items()]
        if not (managers and all(managers)) or _has_tunnel(walk, engines, chains):
            return
        owners = self._following.owners
        exposed = [one for one in chains if not (owners.has_keeper(one) or one.run.interrupts)]
        try:
            # While it is paused, a signal from its script stays pending, where we can see it.
            for engine in exposed:
                engine.hold(None)
            if await tasks.soon(lambda: all(host.is_stopped(one.run.pid) for one in exposed)):
                await self._tell(managers, exposed, walk)
        finally:
            for engine in exposed:
                if engine.has_signal_pending:
                    engine.count_first_interrupt()
                engine.let_on()

    async def _tell(
        self, managers: list[list[ProcessInfo]], exposed: list[Engine], walk: Sequence[ProcessInfo]
    ) -> None:
        stop, pauses, globs = self._stop, self._following.pauses, self._stop.settings.engines
        stop.on_manager_found()
        await tasks.until(lambda: stop.command.is_through)
        chosen, command = {info for chain in managers for info in chain}, managers[0][0]
        pids = {info.process.pid for info in chosen}
        chosen |= {one for one in walk if one.parent in pids and names.is_shield(one, globs)}
        if tree.is_tfinit(command):  # it now begins its own stop, and wakes those below it
            pauses.let_go({info.process for info in chosen})
            woken = []
        else:
            heard = stop.command.first.number if stop.command.went_to_group else None
            woken = await pauses.wake({info.process for info in chosen}, heard)

        def are_signalled() -> bool:
            pauses.wake_signalled()
            return all(engine.has_signal_pending for engine in exposed)

        if await tasks.soon(are_signalled):
            return
        known = {info.process for info in walk}
        if any(one.process not in known for one in tree.below(command.process.pid)):
            await tasks.soon(are_signalled, limits.LONGEST_SIGNAL_SPREAD)  # its trap is at work
        else:  # its trap is waiting for the engine to end, and must not run before the release
            pauses.pause_again(woken)
            await tasks.soon(lambda: all(host.is_stopped(one.info.process.pid) for one in woken))

    def _managers_of(self, engine: Engine, chain: list[ProcessInfo]) -> list[ProcessInfo]:
        found, is_shielded = list[ProcessInfo](), self._following.owners.has_keeper(engine)
        pids = [*(info.process.pid for info in chain), engine.run.pid]
        for info, (pid, child) in zip(chain, pairwise(pids), strict=True):
            shares_group = tree.group_of(pid) == tree.group_of(engine.run.pid)
            if tree.is_tfinit(info):
                is_manager = not found and not names.is_shield(info, self._stop.settings.engines)
            elif host.reacts_to(pid, self._number) != "catch" or not tree.may_signal(pid):
                is_manager = False
            elif scripts.runs_scripts(info):
                is_manager = "make" not in info.name
                is_manager &= _may_hear(pid, child, is_shielded, shares_group)
            else:  # a program may answer by killing its engine, which only the shield can undo
                # One that has made a group for it, as `timeout` does, signals that group.
                has_made_group = info.name == "timeout" or not self._stop.settings.group
                has_made_group &= shares_group and tree.group_of(pid) == pid
                is_manager = (
                    is_shielded and not has_made_group and scripts.uses_of(pid) <= {"never"}
                )
            if not is_manager:
                break
            found.append(info)
        return [] if all(map(tree.is_tfinit, found)) else found


def _may_hear(shell: int, child: int, is_shielded: bool, shares_group: bool) -> bool:
    """A shell runs its trap only after a command in the foreground, so hearing early is harmless.

    But bash catches every fatal signal for the sake of an EXIT trap, which it would run at once.
    """
    if tree.group_of(child) != tree.group_of(shell):  # with job control it sees an engine's pause
        return is_shielded
    is_in_background = host.reacts_to(child, signal.SIGINT) == "ignore"
    if is_in_background and is_shielded:  # at a terminal, `kill 0` would still reach the engine
        return not shares_group
    return is_in_background or host.reacts_to(shell, signal.SIGVTALRM) != "catch"


def _has_tunnel(
    walk: Sequence[ProcessInfo], engines: list[Engine], chains: dict[Engine, list[ProcessInfo]]
) -> bool:
    """Whether anything beside the engines listens on a socket, which a trap might close."""
    known = {info.process for chain in chains.values() for info in chain}
    known |= {process for one in engines for process in (one.process, *one.run.members)}
    others = (info for info in walk if info.process not in known and not tree.is_tfinit(info))
    return any(scripts.uses_of(info.process.pid) for info in others)

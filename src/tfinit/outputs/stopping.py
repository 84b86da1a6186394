"""What a person is told of a stop."""

import os
import time
from math import ceil, inf

from tfinit.core.address import listed
from tfinit.core.events import Signal, Trigger
from tfinit.core.process import ProcessInfo
from tfinit.core.settings import signal_name
from tfinit.core.stop import Phase, Stop, World
from tfinit.engines import names
from tfinit.system import log

TRIGGERS = {
    Trigger.PRE_STOP: "preStop",
    Trigger.ENGINE_LEFT: "the command exited and left an engine",
    Trigger.NO_READER: "the reader of an engine's output is gone",
    Trigger.CALLER_GONE: "the engine's caller has killed it, or died",
    Trigger.ABOVE_STOPS: "the tfinit above is stopping",
    Trigger.ABOVE_ENDED: "the tfinit above has ended",
    Trigger.ABOVE_KILLED: "the tfinit above was killed",
}


def announce(stop: Stop, cause: Trigger | Signal, world: World, walk: list[ProcessInfo]) -> None:
    grace = stop.deadlines.settings.grace
    if stop.deadlines.runs:
        why = signal_name(cause.number) if isinstance(cause, Signal) else TRIGGERS[cause]
        limit = f", with {grace:g}s to do it in" if grace else ""
        log.info("stopping", f"stopping: {why}{limit}")
    for info in names.unknown_engines(walk, stop.settings.engines):
        log.warning(
            "engine_out_of_reach",
            f"{info.executable} (pid {info.process.pid}) has providers but is no known engine, so "
            "it is not interrupted and its lock may stay; if it is one, name it with --engine",
        )
    for engine in (one for one in world.engines if not one.reachable):
        log.warning(
            "engine_out_of_reach",
            f"{_named(engine.key)} is another user's, so it cannot be interrupted; "
            "the command gets the signal instead. To protect it, run tfinit as that user",
        )
    if grace is None and os.getpid() == 1:
        line = "this stop has no deadline; to be done before the platform's SIGKILL, "
        line += "set --grace or TFINIT_GRACE to its grace period, such as 30s"
        log.warning("no_deadline", line)


def show_progress(stop: Stop, world: World) -> None:
    engines, times = world.engines, stop.times
    who = _named(engines[0].key) if len(engines) == 1 else f"{len(engines)} engines"
    if awaited := [address for engine in engines for address in engine.awaited]:
        last = max(engine.held_until for engine in engines if engine.awaited)
        what, then = f"{listed(awaited)} to finish", "interrupting"
        at = min(last, times.last_interrupt)
    elif stop.lets_finish(world):
        what, then, at = f"{who} to finish", "interrupting", times.interrupt_answer
    elif engines and stop.phase is Phase.DRAIN:
        what, then, at = f"{who} to finish", "interrupting", times.interrupt
    elif engines:
        what, then, at = f"{who} to stop", "forcing", times.force
    elif world.tasks:
        what, then, at = "the backend", "giving up", times.finish
    elif world.keepers:
        what = "a shield to end, or for its output to be read"
        then, at = "giving up", stop.keepers_until
    else:
        what, then, at = "the command to exit", "killing it", times.finish
    left = f"{then} in {ceil(max(0, at - time.monotonic()))}s" if at < inf else "no deadline"
    log.info("waiting", f"waiting for {what}; {left}")


def _named(key: str) -> str:
    return f"the engine (pid {key.partition('-')[0]})"

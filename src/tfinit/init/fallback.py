"""What is left when the supervisor has failed: forwarding, reaping and the deadline.

It needs no descriptor, thread, import or /proc, and as little of our own code as it can.
"""

import os
import signal
import time
from contextlib import suppress
from math import inf

from tfinit.core import limits
from tfinit.core.events import Reaped, Signal
from tfinit.core.stop import Stop
from tfinit.init.command import Command
from tfinit.system import log, spawn, tasks
from tfinit.system.posix import CATCHABLE

KILL_AT = 0.95  # of the budget
_OUR_OWN = (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTIN, signal.SIGTTOU)


def as_tini(command: Command, stop: Stop) -> int:
    line = "from here on, signals are only passed to the command, as tini does. No engine is "
    line += "interrupted and no lock released: after a stop, check the lock and the state"
    log.error("supervision_ended", line)
    signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if stop.began is not None and not command.pid:
        return 128 + stop.command.first.number
    if command.state == "waiting":
        command.taps = []
        command.start()
    events = tasks.unhandled()
    numbers = [event.number for event in events if type(event) is Signal]
    if stop.began is not None and not command.signalled and not numbers:
        numbers.append(stop.command.first.number)
    if stop.began is not None:  # it may be paused
        numbers.append(signal.SIGCONT)
    statuses = [event.get(command.pid) for event in events if isinstance(event, Reaped)]
    # Our descriptors are closed, since a spare pipe end would hang a writer. That also tells the
    # helper to resume whatever we have paused.
    log.reopen()
    # The threads that copy an engine's output go on, or it would die of SIGPIPE.
    kept = sorted(tap.source for tap in command.taps)
    for after, before in zip([2, *kept], [*kept, 1 << 16], strict=True):
        os.closerange(after + 1, before)

    code, began, grace = command.code, stop.began, stop.deadlines.settings.grace or inf
    while code is None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                statuses += [child[1]] if child[0] == command.pid else []
        if ends := [one for one in statuses if one is not None and not os.WIFSTOPPED(one)]:
            code = spawn.exit_code(ends[0])
            break
        if began is None and signal.SIGTERM in numbers:
            began = time.monotonic()
        left = inf if began is None else began + grace * KILL_AT - time.monotonic()
        for number in [signal.SIGKILL] if left <= 0 else numbers:
            if number not in _OUR_OWN and (sent := stop.settings.rewrites.get(number, number)):
                with suppress(OSError):
                    os.kill(-command.pid if command.own_group else command.pid, sent)
        if 0 < left < inf:
            signal.setitimer(signal.ITIMER_REAL, left)
        numbers = [signal.sigwait(CATCHABLE)]
    for tap in command.taps:
        with suppress(Exception):
            tap.finish()
            tap.spool.wait_until_below(1, limits.ANSWER)
    return 0 if code in stop.settings.successes else code

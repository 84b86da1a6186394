"""A shielded run waits for an earlier one on the same state that is only finishing.

A caller that kills its engine starts the next at once, while the keeper of the first still saves
and unlocks. So each keeper listens on a socket that is named after its state. To a caller it says
"wait" and stays on the line until its lock is settled, or else it hangs up.
"""

import os
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress

from tfinit.core import limits
from tfinit.core.run import Run
from tfinit.core.stop import Stop
from tfinit.system import attempt, host, log, sockets, tasks, tree

Condition = Callable[[], bool]
SEATS = 8  # keepers on one state that can be found; all but one would be queueing for its lock


async def take(run: Run, stop: Stop, is_finishing: Condition, is_finished: Condition) -> None:
    async def answer(fd: int) -> None:
        await tasks.pause(limits.POLL)  # the news of our front's death may be just behind the call
        if is_finishing() and not is_finished():
            attempt(os.write, fd, b".")
            await tasks.until(is_finished)
        os.close(fd)

    with log.contained("look for an earlier run on this state"):
        # Two states that share a name only wait for each other.
        state = f"{zlib.crc32(ascii(run.state_address).encode()):08x}"
        seats = list(filter(None, (host.address(f"state-{state}-{n}") for n in range(SEATS))))
        for seat in seats:
            await _wait_for(seat, stop)
        for seat in seats:
            with suppress(OSError):
                return sockets.listen_at(seat, answer)


async def _wait_for(seat: str, stop: Stop) -> None:
    def is_stopping() -> bool:
        return stop.began is not None

    with socket.socket(socket.AF_UNIX) as line:
        line.setblocking(False)
        if line.connect_ex(seat) or sockets.peer(line)[1] not in (0, os.getuid()):
            return
        if any(above.pid == sockets.peer(line)[0] for above in tree.tfinits_above()):
            return  # we are its hook or its provisioner, so it is waiting for us
        await tasks.until(is_stopping, limits.WIND_UP, line.fileno())
        if attempt(line.recv, 1):
            pid = sockets.peer(line)[0]
            what = "an earlier run on this state to finish"
            log.info("waiting", f"waiting for {what} (its tfinit is pid {pid})")
            await tasks.until(is_stopping, fd=line.fileno())

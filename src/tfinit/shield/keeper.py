"""The shield's keeper is an ordinary supervisor with this beside it: its lines to other tfinits."""

import time
from collections.abc import Callable
from typing import Any

from tfinit.core import limits
from tfinit.core.events import KeyPressed, StopRequested, Trigger
from tfinit.core.stop import Stop
from tfinit.shield.front import Word
from tfinit.system import log, sockets, tasks
from tfinit.system.channel import Channel


class Keeper:
    """``is_left_behind`` says whether the tfinit above has ended before our engine has started."""

    def __init__(self, front: Channel | None, is_left_behind: Callable[[], bool]) -> None:
        self._front, self.is_left_behind = front, is_left_behind

    def listen(self, stop: Stop) -> None:
        self._stop = stop
        if self._front:
            tasks.start(self._watch(self._front), "service")
        with log.contained("listen for a stop"):
            sockets.listen(sockets.KEEPER, lambda fd: Channel(fd).listen(self._on_message))

    def tell_done(self, code: int, has_started: bool) -> None:
        if code > 128 and not has_started:  # so early, the signal would have killed the engine
            self.tell("ended", code - 128)
        self.tell("done", 0)

    def abandon(self, trigger: Trigger) -> None:
        """Nobody is left to give up on the engine, so its stop needs a deadline of our own."""
        if trigger is Trigger.ABOVE_KILLED:
            self._stop.deadlines.take_over()
        self._stop.deadlines.offer_grace(limits.ABANDONED_STOP)
        tasks.post(StopRequested(trigger))

    def tell(self, word: Word, number: int) -> None:
        if self._front:
            self._front.send(word, number)

    async def _watch(self, front: Channel) -> None:
        await front.listen(lambda _, number: tasks.post(KeyPressed(number)))
        self.abandon(Trigger.CALLER_GONE)

    def _on_message(self, kind: str, *details: Any) -> None:
        if kind == "stop if waiting":
            tasks.post(StopRequested(Trigger.ABOVE_STOPS, only_before_start=True))
        elif kind == "stop within":
            tasks.post(StopRequested(Trigger.ABOVE_STOPS))
            self._stop.limit(time.monotonic() + details[0])
        elif kind == "grace":
            self._stop.deadlines.offer_grace(*details)

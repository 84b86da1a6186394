"""What every way of reading and releasing a lock has in common."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import inf

from tfinit.backends.base import Access
from tfinit.core.holder import ProbeResult
from tfinit.core.run import Run
from tfinit.core.verdict import by_hand
from tfinit.system import jobs, tasks
from tfinit.system.jobs import Job, Result

ATTEMPT = 10.0

# What a failure is put down to. The text itself is never shown: it can quote credentials.
_CAUSES = {
    r"no room for a scratch": "there is no room in /dev/shm or the temporary directory",
    r"^3\d\d ": "the backend answered with a redirect that could not be followed",
    r"(?i)encrypt": "the state is encrypted",
    r"(?i)\b40[13]\b|denied|forbidden|unauthorized|credential": "the backend refused access",
    r"(?i)refused|no such host|unreachable|reset by|not known": "the backend is unreachable",
    r"timed out": "the backend did not answer",
    r"(?i)certificate|x509": "the backend's certificate was not accepted",
    r"\b5\d\d\b": "the backend answered with an error",
}


class Client(ABC):
    takes_lock = False  # reading a free lock takes it for a moment
    peek_takes_lock = False
    to_take_lock = 1.0  # at least this must be left for a probe that could leave a lock if killed
    to_answer = ATTEMPT  # for a job that takes no lock
    most_output = jobs.MOST_OUTPUT

    def __init__(self, run: Run, access: Access) -> None:
        self.run, self.access = run, access
        self.slowest = 0.0
        self._started = False  # the last job did

    @abstractmethod
    async def read(self) -> ProbeResult: ...

    async def peek(self, wanted: Callable[[], bool] = lambda: True) -> ProbeResult:
        """The holder, while the run is at work. Asks ``wanted`` just before it takes a lock."""
        return await self.read()

    @abstractmethod
    async def release(self, lock_id: str) -> None:
        """Try; only the next ``read`` says whether it worked."""

    def manual(self, lock_id: str) -> str:
        return by_hand(self.run, "force-unlock", lock_id)

    async def perform(
        self,
        work: Sequence[str] | Callable[[], str],
        env: Mapping[str, str],
        directory: str = "/",
        takes_lock: bool = False,
        wanted: Callable[[], bool] = lambda: True,
    ) -> Result:
        began, self._started = inf, False

        def admit() -> bool:
            nonlocal began
            needed = max(self.to_take_lock, 1.5 * self.slowest) if takes_lock else 0
            began = time.monotonic()
            self._started = tasks.time_left() > needed and wanted()
            return self._started

        timeout = inf if takes_lock else self.to_answer
        # An unlock that outlived us would outlive our claim; a probe has its lock to give back.
        job = Job(work, env, directory, timeout, None, admit, not takes_lock, self.most_output)
        result = await jobs.run(job)
        self.slowest = max(self.slowest, time.monotonic() - began)
        return result


def probe_id_for(run: Run) -> str:
    """Made from the record, so that a recovery knows a stray probe even if no write got through."""
    import uuid

    name = f"tfinit {run.key} {run.started} {run.who!a}"
    return run.probe_id or str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def may_pass(problem: str) -> bool:
    return bool(re.search("unreachable|did not answer|no answer|with an error", problem))


def problem_in(result: Result) -> ProbeResult:
    if result.code is None:
        return ProbeResult(problem="there was no answer in the time left")
    if result.code in (126, 127):
        return ProbeResult(problem="the engine could not be started")
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, result.output))
    return ProbeResult(problem=next(causes, "the answer was not understood"))

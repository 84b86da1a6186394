"""What every way of reading and releasing a lock has in common."""

import re
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from tfinit.core.holder import Reading
from tfinit.core.run import Run
from tfinit.system.tasks import Job, Result, Task

HELPER = "TFINIT_HELPER"  # marks our probes, so that an outer tfinit does not take them for runs
ATTEMPT = 10.0
TO_TAKE_A_LOCK = 1.0  # at least this must be left for a probe that could leave a lock if killed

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


class Access(NamedTuple):
    """All it takes to reach a lock, credentials included. Never logged or stored."""

    executable: str
    environ: Mapping[str, str]
    type: str
    config: Mapping[str, Any]
    doubt: str = ""  # why this may not be the account, cluster or address that the run used
    from_record: bool = False  # so the state may have been deleted since

    @property
    def settings(self) -> dict[str, Any]:
        return {**{k: v for k, v in self.environ.items() if k.isupper()}, **self.config}

    def get(self, *names: str) -> Any:
        """The first of these settings and variables that is set."""
        return next(filter(None, map(self.settings.get, names)), "")


class Client(ABC):
    takes_lock = False  # reading a free lock takes it for a moment
    peek_takes_lock = False

    def __init__(self, run: Run, access: Access, deadline: Callable[[], float]) -> None:
        self.run, self.access, self.deadline = run, access, deadline
        self._slowest = 0.0
        self._started = False  # the last job did

    @abstractmethod
    def read(self) -> Task[Reading]: ...

    def peek(self, wanted: Callable[[], bool]) -> Task[Reading]:
        """The holder, while the run is at work. Asks ``wanted`` just before it takes a lock."""
        return (yield from self.read())

    @abstractmethod
    def release(self, lock_id: str) -> Task[None]:
        """Try; only the next ``read`` says whether it worked."""

    def manual(self, lock_id: str) -> str:
        return in_place(self.run, "force-unlock", lock_id)

    def perform(
        self,
        work: Sequence[str] | Callable[[], str],
        env: Mapping[str, str],
        directory: str = "/",
        takes_lock: bool = False,
        wanted: Callable[[], bool] = lambda: True,
    ) -> Task[Result]:
        began, self._started = inf, False

        def admit() -> bool:
            nonlocal began
            needed = max(TO_TAKE_A_LOCK, 1.5 * self._slowest) if takes_lock else 0
            began = time.monotonic()
            self._started = self.deadline() - began > needed and wanted()
            return self._started

        timeout = inf if takes_lock else ATTEMPT
        # An unlock that outlived us would outlive our claim; a probe has its lock to give back.
        job = Job(work, self.deadline, env, directory, timeout, None, admit, not takes_lock)
        (result,) = yield [job]
        self._slowest = max(self._slowest, time.monotonic() - began)
        return result


def probe_id_for(run: Run) -> str:
    """Made from the record, so that a recovery knows a stray probe even if no write got through."""
    import uuid

    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"tfinit {run.key} {run.started} {run.who!a}"))


def problem_in(result: Result) -> Reading:
    if result.code is None:
        return Reading(problem="there was no answer in the time left")
    if result.code in (126, 127):
        return Reading(problem="the engine could not be started")
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, result.output))
    return Reading(problem=next(causes, "the answer was not understood"))


def in_place(run: Run, *arguments: str) -> str:
    """A shell command that runs the run's engine where it ran."""
    variables = {"TF_DATA_DIR": run.data_dir}
    variables["TF_WORKSPACE"] = None if run.workspace == "default" else run.workspace
    words = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
    words.append(shlex.join([run.executable, *arguments]))
    return (f"cd {shlex.quote(run.directory)} && " if run.directory else "") + " ".join(words)

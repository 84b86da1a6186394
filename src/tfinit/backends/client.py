"""Reading and releasing a lock, and reading a state. A backend overrides what is different there.

``force-unlock`` with a wrong ID shows the holder, and takes no lock. Where it shows none, the
probe is a dry run of ``state rm``, which takes a free lock for a moment.
"""

import importlib
import re
from collections.abc import Callable

from tfinit.backends import lock_info
from tfinit.backends.access import Access
from tfinit.backends.calling import NO_ROOM, Caller
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.reasons import Reason, Why
from tfinit.core.run import Run
from tfinit.core.verdict import by_hand
from tfinit.system.jobs import Job, Result, Wanted, always
from tfinit.system.threads import off_loop

ANY_HOLDER = Holder("LOCK_ID")  # for a command in which a person has to fill the ID in
LIST = ("workspace", "list", "-no-color")
_FORCE_UNLOCK = ("force-unlock", "-no-color", "-force")
_SHOW_HOLDER = (*_FORCE_UNLOCK, "1")  # no lock has this ID, and gcs would reject all but a number
_GOT_THE_LOCK = "No state file|No matching objects|Would (have )?remove|Failed to refresh state"
# The engine's own text is never shown, since it can quote credentials.
_CAUSES = {
    r"(?i)encrypt": Why.ENCRYPTED,
    r"(?i)\b40[13]\b|denied|forbidden|unauthorized|credential": Why.REFUSED,
    r"(?i)refused|no such host|unreachable|reset by|not known": Why.UNREACHABLE,
    r"timed out": Why.TIMED_OUT,
    r"(?i)certificate|x509": Why.CERTIFICATE,
    r"\b5\d\d\b": Why.SERVER_ERROR,
}


class Client(Caller):
    takes_lock = True  # reading a free lock takes it for a moment
    peek_takes_lock = False
    free_signs: tuple[str, ...] = ()  # force-unlock says all of these of a free lock
    creates_default = False  # any call creates a missing default state, and lists it regardless
    locks_to_pull = False  # outside the default workspace, an engine takes the lock even to read
    hides_refusals = False  # the engine lists no workspace if it may not see them
    saves_in_steps = False  # a kill between them leaves ``damage``
    state_rm: tuple[str, ...] = ("state", "rm", "-no-color", "-dry-run", "-lock-timeout=0s")

    def __init__(self, run: Run, access: Access) -> None:
        super().__init__(run, access)
        self._stray = False
        is_doubtful = access.from_record or run.backend_guessed
        self._state_exists = run.seen_holding is not None and not is_doubtful

    @staticmethod
    def urls(access: Access) -> list[str]:
        """Those of the backend, if tfinit speaks HTTP to it itself."""
        return []

    async def read(self) -> ProbeResult:
        reading = await self._read()
        # Only the real directory has an encryption block, or a helper on a relative path.
        may_move = not (self._in_place or self._stray)
        if reading.problem and may_move and await self._checkout():
            self._in_place = True
            there = await self._read()
            self._in_place = not there.problem
            reading = reading if there.problem else there
        return reading._replace(stray=self._stray)

    async def peek(self, wanted: Wanted = always) -> ProbeResult:
        """The holder, while the run is at work. It asks ``wanted`` just before it takes a lock."""
        if self.run.backend and not self.run.backend.shows_holder:
            return ProbeResult(problem=Why.NO_PEEK)
        if not self._state_exists and (instead := await self._look_for_state()):
            return instead
        result = await self._in_scratch(_SHOW_HOLDER, self._target())
        if "encrypt" in result.output.lower() and not lock_info.from_output(result.output):
            self._in_place = True
            result = await self._engine(_SHOW_HOLDER, may_init=False)
        return self._understand(result, locked=False)

    async def release(self, holder: Holder) -> None:
        """Only the next ``read`` says whether this has worked."""
        await self._engine([*_FORCE_UNLOCK, holder.id])

    @property
    def unlock_compares_id(self) -> bool:
        """It does wherever a ``force-unlock`` with a wrong ID is our probe."""
        return not self.takes_lock and not isinstance(self, DirectClient)

    async def release_unread(self, holder: Holder) -> bool:
        """Only where the unlock compares the ID. True if it claims to have found that lock."""
        return (await self._engine([*_FORCE_UNLOCK, holder.id], may_init=False)).code == 0

    def manual(self, holder: Holder) -> str:
        """The command with which a person releases that lock."""
        return by_hand(self.run, "force-unlock", holder.id)

    @property
    def prober(self) -> Holder:
        """The holder of a lock that a probe of ours has failed to give back."""
        return ANY_HOLDER

    async def read_state(self, adjust: Callable[[Job], Job]) -> str | None:
        """The state, amid any warnings. It is empty if there is none. This takes no lock.

        ``adjust`` may change each job that prints it, such as its limits.
        """
        if not self._state_exists and (instead := await self._look_for_state()):
            return None if instead.problem else ""
        self._adjust = adjust
        result = await self._engine(("state", "pull"), may_init=False)
        if result.code and await self._checkout():
            self._in_place = not self.locks_to_pull or self.run.workspace == "default"
            result = await self._engine(("state", "pull"), may_init=False)
        return result.output if result.code == 0 else None

    async def damage(self, adjust: Callable[[Job], Job]) -> Reason | None:
        """What a run that was cut off in a save has left, that would fail every later run.

        ``adjust`` is as for ``read_state``, since this may print the state too.
        """
        return None

    async def _read(self) -> ProbeResult:
        if not self._state_exists and (instead := await self._look_for_state()):
            return instead
        if not self.takes_lock:
            return self._understand(await self._engine(_SHOW_HOLDER), locked=False)
        result = await self._engine([*self.state_rm, "tfinit_probe.none"], locks=True)
        reading = self._understand(result, locked=True)
        if reading.problem:
            self._stray |= self._has_started and _may_have_left_lock(result)
        elif not reading.holder:
            self._stray = False
        elif self.run.backend and self.run.backend.names_holder:
            self._stray = reading.holder.operation == "state-rm" != self.run.operation
        return reading

    def _understand(self, result: Result, locked: bool) -> ProbeResult:
        """``locked``: it is the result of an attempt to lock."""
        text = " ".join(result.output.split())
        if result.code not in (0, 1) or "Error releasing the state lock" in text:
            return problem_in(result)
        if found := self._holder_in(result.output):
            return ProbeResult(found)
        signs = (_GOT_THE_LOCK,) if locked else self.free_signs
        is_free = signs and all(re.search(sign, text) for sign in signs)
        return ProbeResult() if is_free else problem_in(result)

    def _holder_in(self, output: str) -> Holder | None:
        return lock_info.from_output(output)

    async def _look_for_state(self) -> ProbeResult | None:
        """What to say in place of a probe, which would create a missing state. None to go on."""
        if self.run.workspace != "default":
            return self._find_in_list(await self._engine(LIST, may_init=False), self.run.workspace)
        doubt = self.access.doubt
        return ProbeResult(problem=doubt) if doubt and self.creates_default else None

    def _find_in_list(self, result: Result, name: str) -> ProbeResult | None:
        if result.code != 0:
            return problem_in(result)
        listed = re.findall(r"(?m)^[* ] (\S*)$", result.output)
        if name in listed:
            self._state_exists = True
            return None
        is_cut_off = "default" not in listed  # a very long list loses its beginning
        return ProbeResult(problem=Why.NO_WORKSPACE if self.hides_refusals or is_cut_off else None)


def may_pass(problem: Reason | None) -> bool:
    return problem in (Why.UNREACHABLE, Why.TIMED_OUT, Why.NO_ANSWER_IN_TIME, Why.SERVER_ERROR)


def problem_in(result: Result) -> ProbeResult:
    by_code = {None: Why.NO_ANSWER_IN_TIME, NO_ROOM: Why.NO_ROOM}
    by_code |= dict.fromkeys((126, 127), Why.NO_ENGINE)
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, result.output))
    return ProbeResult(problem=by_code.get(result.code) or next(causes, Why.NOT_UNDERSTOOD))


def _may_have_left_lock(result: Result) -> bool:
    if result.code not in (0, 1):
        return result.code not in (NO_ROOM, 126, 127)
    text = " ".join(result.output.split())
    # An error in reply to the lock request does not show that it had no effect.
    unanswered = "Error acquiring the state lock" in text and "already locked" not in text
    return unanswered or "Error releasing the state lock" in text


class DirectClient(Client):
    """For a backend that tfinit speaks HTTP to itself."""

    def _curl(self, url: str) -> str:
        """curl has other rules for proxies, so it is told where the engine goes direct."""
        from tfinit.system.proxies import direct_servers

        environ = self.access.environ
        has_proxy = any(name.lower().endswith("_proxy") for name in environ)
        return "curl --noproxy '*'" if has_proxy and direct_servers([url], environ) else "curl"

    async def _ask(
        self, work: Callable[[], object], locks: bool = False, wanted: Wanted = always
    ) -> ProbeResult:
        """The requests are made in a process that can be killed, with the engine's environment."""
        await off_loop(importlib.import_module, "tfinit.system.http")
        result = await self._perform(Job(work, self.access.environ), locks, wanted)
        return result.value or problem_in(result)._replace(stray=locks and self._has_started)

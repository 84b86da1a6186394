"""All that was observed of one engine's life. A record holds this, so it has no secret."""

import os
import shlex
import signal
import zlib
from typing import Any, Literal, NamedTuple

from tfinit.core.backend import Backend
from tfinit.core.invocation import exits_2_only_in_a_crash
from tfinit.core.pod import Pod
from tfinit.core.process import Place, Process
from tfinit.core.settings import Policy
from tfinit.core.untracked import Untracked

# off       --no-shield
# bypassed  the engine was not called through the shield
NoJournal = Literal["off", "bypassed"]
# What vouches for a lock's ID: work that surely followed the read, or only a provider or prompt
# that was there soon after it.
IdProof = Literal["firm", "provider", "prompt"]
# Where a run's work is done. With a server's run, the engine here is only a client that shows logs.
Host = Literal["here", "server"]
PANIC, GO_FATAL = 11, 2
_MAY_EXECUTE_ON_SERVER = "plan", "apply", "destroy", "refresh"


class Repair(NamedTuple):
    """How far the repair of a run has come. Each entry is noted before its step is taken."""

    pushed: bool = False  # once the run has nothing `unsaved`, that is in the backend
    has_mended: bool = False  # it has changed the state in another way, so a plan is due
    absent: tuple[str, ...] = ()  # a person has said that these addresses have no new object
    found: dict[str, str] = {}  # a person has given the IDs for these, of which this has checksums
    imported: tuple[str, ...] = ()  # the state may have these under other IDs than were printed
    moves: dict[str, str] = {}  # from `moved` blocks; once one is made, no plan shows the rest
    is_done: bool = False


class Run(NamedTuple):
    pid: int
    born: int
    executable: str
    operation: str
    started: float  # like all times here, by the wall clock, which a lock's `Created` is
    locking: bool = False
    detailed_exit_code: bool = False
    who: tuple[str, ...] = ()  # what it may have written as `Who`
    version: str = ""

    directory: str | None = None
    data_dir: str | None = None
    workspace: str = "default"
    backend: Backend | None = None  # its address only
    backend_guessed: bool = False  # the saved plan was unreadable; this is the directory's

    seen_on: Host | None = None  # by its providers, or by its journal
    seen_holding: float | None = None  # the first sighting
    clock_stepped: bool = False  # before that sighting, so its times cannot be compared to a lock's
    lock_id: str | None = None  # trusted after the early read, or judged to be its own afterwards
    id_proof: IdProof = "firm"
    probe_id: str | None = None  # set for as long as a probe of ours may hold the lock
    contested: bool = False  # another tfinit may have released its lock
    unlock_sent: bool = False

    members: tuple[Process, ...] = ()  # all below it, also those that it has lost since
    providers: tuple[Process, ...] = ()

    interrupts: int = 0  # those that we know of
    interrupted: float | None = None
    forced: float | None = None
    lost_providers: bool = False  # they were signalled while it worked, or its journal says so

    ended: float | None = None  # only if somebody saw it end
    status: int | None = None  # as from wait(); None if it was not to be had
    left_providers: bool = False  # they or its provisioners outlived it, however briefly
    unsaved: str | None = None  # the file with the state that it could not upload
    read_only: bool = False  # its directory is, so a failed upload would have left no file
    unsearched: bool = False  # its directory has not been searched for that file
    untracked: Untracked | None = None  # None without a journal
    why_no_journal: NoJournal | None = None
    adds_nothing: bool = False  # it is an apply, or applies a plan, with -destroy or -refresh-only
    replaces_taint: bool = False  # by its saved plan; on disk this is a mark in its journal
    unlocked: bool | None = None  # by the engine itself; False if its lock was found after its end
    overruled: bool = False  # a person has accepted the risk, or has removed its lock
    variables: tuple[str, ...] = ()  # the names of those in its -var or its saved plan
    parallelism: int = 10
    serial: int | None = None  # the state has no higher one, unless somebody else has written
    repair: Repair | None = None

    @property
    def key(self) -> str:
        """Tells it from every other run in its PID namespace."""
        return f"{self.pid}-{self.born}"

    @property
    def id(self) -> str:
        """What a person calls it by."""
        return f"{zlib.crc32(f'{self.key}-{self.started}'.encode()):08x}"

    @property
    def program(self) -> str:
        """What a person calls its engine."""
        return "tofu" if "tofu" in os.path.basename(self.executable) else "terraform"

    @property
    def engine(self) -> str:
        """What a person types to use its state, in any checkout that is initialised for it."""
        if self.workspace == "default" and self.backend and not self.backend.has_default_workspace:
            return self.program
        return f"TF_WORKSPACE={shlex.quote(self.workspace)} {self.program}"

    @property
    def state_address(self) -> str | None:
        return self.backend and self.backend.address(self.workspace, self.directory or "")

    @property
    def label(self) -> dict[str, object]:
        """The fields that tell a log's reader which run and lock are meant."""
        lock = {"lock_id": self.lock_id, "holder": self.seen_holding and "".join(self.who[:1])}
        return self.state_label | {name: value for name, value in lock.items() if value}

    @property
    def state_label(self) -> dict[str, object]:
        fields: dict[str, object] = {"run": self.operation, "run_id": self.id}
        fields |= {"state_address": self.state_address, "dir": self.directory}
        fields |= {"workspace": self.workspace != "default" and self.workspace}
        return {name: value for name, value in fields.items() if value}

    @property
    def executes(self) -> Host | None:
        """None if we cannot tell. A prompt shows nothing, since a server's client asks too."""
        has_server = self.backend is not None and self.backend.executes_runs
        if not (has_server and self.operation in _MAY_EXECUTE_ON_SERVER):
            return "here"
        return "here" if self.providers or self.unsaved else self.seen_on

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal."""
        if self.status is None:
            return None
        return -os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else self.status >> 8

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 or (self.exit_code == GO_FATAL and self.detailed_exit_code)

    @property
    def creates(self) -> bool:
        """Whether it can make objects that its state should have."""
        return self.operation == "apply" and not self.adds_nothing

    @property
    def still_locks(self) -> bool:
        """Its lock was found after its end, and nobody is known to have removed it."""
        return self.unlocked is False and not (self.unlock_sent or self.overruled)

    @property
    def bars_writes(self) -> bool:
        """Its lock is still there, and the backend lets no write pass that lock."""
        return self.still_locks and self.backend is not None and self.backend.guards_writes

    @property
    def never_began(self) -> bool:
        """SIGINT and SIGTERM kill an engine only while it starts, which is before it locks."""
        return self.exit_code in (-signal.SIGINT, -signal.SIGTERM) and self.seen_holding is None

    @property
    def died(self) -> bool:
        """It is shown to have ended without running its own clean-up."""
        code = self.exit_code
        if code is None:
            return self.left_providers
        if code == GO_FATAL:
            only_crash = exits_2_only_in_a_crash(self.operation) and not self.detailed_exit_code
            return self.left_providers or only_crash
        return code == PANIC or (code < 0 and not self.never_began)


class Observed:
    """The one writer of a run. Whoever learns a fact notes it here, and all read the same run."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def note(self, **facts: Any) -> None:
        if any(getattr(self.run, name) != value for name, value in facts.items()):
            self.run = self.run._replace(**facts)

    def merge(self, told: Run) -> None:
        """Take in what the tfinit below us that owns the run knows of it."""
        theirs = "version seen_on seen_holding lock_id forced unsaved"
        either = "interrupts lost_providers left_providers contested clock_stepped unlock_sent"
        self.note(
            **{name: getattr(told, name) or getattr(self.run, name) for name in theirs.split()},
            **{name: max(getattr(told, name), getattr(self.run, name)) for name in either.split()},
            probe_id=told.probe_id,
            id_proof=told.id_proof,
            status=told.status if self.run.status is None else self.run.status,
        )


class Record(NamedTuple):
    """What is kept of a run, for whoever has to settle it if its tfinit is killed."""

    run: Run
    supervisor: Process
    place: Place
    life_file: str | None = None  # device and inode of the file that its tfinit keeps locked
    held_by_init: bool = False  # PID 1 holds that lock, so it outlasts the run
    policy: Policy = "own"
    outlived: bool = False  # the engine was seen alive after its tfinit
    given_up: bool = False  # its tfinit could not settle it, and is done with it
    accepted: bool = False  # a person has dealt with its state
    released: float | None = None  # when its lock was released, if this record is a warning
    pod: Pod | None = None

    def policy_with(self, asked: Policy) -> Policy:
        """What ``safe`` has kept stays kept, whoever recovers it, until it is accepted."""
        if asked == "never":
            return asked
        return "safe" if "safe" in (asked, self.policy) and not self.accepted else "own"

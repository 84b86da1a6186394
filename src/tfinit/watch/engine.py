"""One engine while it lives: learning what it does, sighting it with its lock, signalling it."""

import os
import pwd
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from tfinit.core import invocation
from tfinit.core.ownership import EarlyRead, Sighting
from tfinit.core.run import Run
from tfinit.core.settings import Policy, stricter
from tfinit.locks.client import Access
from tfinit.system import system, tree
from tfinit.system.pipes import Pipe
from tfinit.system.portable import Launch, Process, Sight
from tfinit.terraform import access, names, workdir

if TYPE_CHECKING:
    from tfinit.records.directory import Keeper
    from tfinit.watch.inner import Inner

CLOCK_STEP = 0.05  # slewing moves the boot clock along with the wall clock; only a step does not
EAGER_FOR = 10.0  # an engine with no sighting by then is queueing, or has no provider


class Live:
    def __init__(self, sight: Sight, launch: Launch) -> None:
        self.process, self.parent = sight.process, sight.parent
        self.argv0, *self.arguments = launch.argv or [""]
        self.environ = launch.environ
        self.asked = invocation.parse(self.arguments, self.environ or {})
        self.run = Run(
            *sight.process,
            sight.executable,
            self.asked.operation,
            system.started_at(sight.process),
            self.asked.locking,
            self.asked.detailed_exit_code,
            _who(launch),
        )
        self.access: Access | None = None
        self.outer: Live | None = None
        self.members: set[Process] = set()  # all below it, also those that it has lost since
        self.providers: set[Process] = set()
        self.workers: set[Process] = set()  # providers and provisioners, which it waits for
        self.pipes: list[Pipe] = []
        self.fd: int | None = None
        self.binary: int | None = None  # its executable, in case the file is replaced
        self.announced = False  # its sighting is in the report
        self.wants_id = False  # an early read is yet to come, or to be vouched for
        self.was_read = self.probing = False
        self.early_read: EarlyRead | None = None
        self.inners: list[Inner] = []  # the tfinits between it and us, innermost first
        self.used: tuple[Inner, ...] = ()  # those, and the ones that have died
        self.steps_due: dict[str, float] = {}  # those that we asked its owner to take, and when
        self.keeper: Keeper | None = None  # that of a tfinit that we took it over from
        self.policy: Policy = "own"  # the strictest of the tfinits below
        self.ask_owner_at = time.monotonic() + 1  # whether it knows of the run at all
        self.held_by_init = False
        self._found = self._sighted = time.monotonic()
        self._next_prompt_check = 0.0
        self._sent = self._heard = 0
        self._provisioners: set[Process] = set()
        self._at_work: set[Process] = set()  # providers and provisioners, at the last walk
        self._read_directory(self._first_directory())

    @property
    def inner(self) -> "Inner | None":
        """The tfinit that owns it, unless we do."""
        return self.inners[0] if self.inners else None

    @property
    def unsighted(self) -> bool:
        run = self.run
        sightable = invocation.locks_first(run.operation, names.family(run.executable))
        return run.locking and run.seen_holding is None and sightable

    @property
    def eager(self) -> bool:
        wanted = (self.unsighted or (self.wants_id and not self.run.lock_id)) and not self.inner
        return wanted and time.monotonic() < self._found + EAGER_FOR

    def held_for(self) -> float:
        """Seconds since the first sighting."""
        return time.monotonic() - self._sighted

    def sighting(self) -> Sighting | None:
        """What shows it at work with its lock at this very moment."""
        at, now = self.held_for(), time.time()
        starts = [system.started_at(it) for it in self._at_work if tree.alive(it)]
        if not (starts or self._is_prompting()) or not tree.alive(self.process):
            return None
        return Sighting(at, at - (now - max(starts)) if starts else None)

    def way_to_lock(self) -> Access | None:
        if self.access and self.binary is not None:
            with suppress(OSError):
                if os.path.samestat(os.fstat(self.binary), os.stat(self.run.executable)):
                    return self.access
            held = system.descriptor_path(os.getpid(), self.binary)
            return self.access._replace(executable=held or self.access.executable)
        return self.access

    def runs_same_file(self) -> bool:
        """Whether it is still the program that it was, perhaps under a new name."""
        if self.binary is None or (now := system.open_executable(self.process.pid)) is None:
            return False
        same = os.path.sameopenfile(self.binary, now)
        os.close(now)
        return same

    def observe(self, below: list[Sight]) -> bool:
        """Take in one walk of the tree. True if its record is out of date now."""
        before = self.members, self.providers, self.run.seen_holding
        children = [it for it in below if it.parent == self.process.pid and it.executable]
        present = {it.process for it in below}
        # A dead provider that nobody has collected yet may be about to show a crash.
        self.members = present | set(filter(system.exists, self.members - present))
        providers = {it.process for it in children if names.is_provider(it)}
        self.providers = providers | (self.providers & self.members)
        self._at_work = providers or self._provisioners_among(children)
        self.workers = self._at_work | (self.workers & self.members)
        if self.unsighted and self._at_work:
            self._sight(min(map(system.started_by, self._at_work)))
        return (self.members, self.providers, self.run.seen_holding) != before

    def look_for_prompt(self) -> bool:
        """True if it was just sighted waiting for an answer that it needs the lock to ask for."""
        if not self.unsighted or not self.run.directory or not self._is_prompting():
            return False
        # OpenTofu asks for a variable in a backend block or module source before it locks.
        terraform = names.family(self.run.executable) == "terraform"
        if terraform or not workdir.declares_variables(self.run.directory):
            self._sight(time.time())
        return not self.unsighted

    def learn_from_owner(self) -> bool:
        """Take in what the tfinit below has told us. True if that was anything new."""
        told = self.inner and self.inner.news.get(self.run.key)
        if not told:
            return False
        run = self.run
        before = vars(run).copy()
        for name in ("version", "seen_holding", "lock_id", "probe_id", "forced", "unsaved"):
            setattr(run, name, getattr(told, name) or getattr(run, name))
        for name in (
            "interrupts",
            "lost_providers",
            "left_providers",
            "contested",
            "clock_stepped",
        ):
            setattr(run, name, max(getattr(told, name), getattr(run, name)))
        run.probe_id, run.id_proof = told.probe_id, told.id_proof
        run.unlock_sent |= told.unlock_sent
        run.status = told.status if run.status is None else run.status
        return vars(run) != before

    def take_over(self) -> None:
        """From a tfinit below that has died, or never saw it."""
        self.learn_from_owner()
        inner = self.inners.pop(0)
        self.policy = stricter(self.policy, inner.policy)
        if inner.may_inherit and self.run.key in inner.news:
            self.keeper = inner.keeper or self.keeper
        elif self.run.key not in inner.verdicts:
            # It may have released the lock, or have left a record that a recovery will act on.
            self.run.contested |= bool(self.run.ended or inner.keeper or not inner.link)

    def interrupt(self, nth: int) -> bool:
        """Send its first or second interrupt, unless something else has."""
        self.count_interrupts()
        if self.run.interrupts >= nth:
            return False
        ours = system.count_interrupt(self.process, nth)
        if ours:
            tree.send(self.process, signal.SIGINT)
            self._sent += 1
        self.count_interrupts(at_least=nth)
        return ours

    def hear(self, number: int) -> None:
        """A signal reached it that we did not send."""
        self._heard += 1
        self.run.lost_providers |= number == signal.SIGTERM and bool(self.providers)
        system.count_interrupt(self.process, min(self._sent + self._heard, 2))
        self.count_interrupts()

    def count_interrupts(self, at_least: int = 0) -> None:
        run = self.run
        counted = system.interrupts(self.process)
        run.interrupts = max(run.interrupts, self._sent + self._heard, counted, at_least)
        if run.interrupts and run.interrupted is None:
            run.interrupted = time.time()

    def kill_providers(self) -> bool:
        providers = [provider for provider in self.providers if tree.alive(provider)]
        for provider in providers:
            tree.send(provider, signal.SIGKILL)
        self.run.lost_providers |= bool(providers)
        return bool(providers)

    def end(self, status: int | None) -> None:
        run = self.run
        run.ended, run.status = time.time(), status
        run.left_providers |= any(map(system.exists, self.workers))
        self._check_clock()
        system.forget_interrupts(self.process)

    def close(self) -> None:
        if self.binary is not None:
            os.close(self.binary)
            self.binary = None

    def _is_prompting(self) -> bool:
        if time.monotonic() < self._next_prompt_check:
            return False
        if system.is_prompting(self.process.pid):
            return True
        self._next_prompt_check = time.monotonic() + (0.02 if self.eager else 0.5)
        return False

    def _check_clock(self) -> None:
        if self.run.seen_holding is None:
            moved = abs(system.started_at(self.process) - self.run.started)
            self.run.clock_stepped |= moved > CLOCK_STEP

    def _sight(self, at: float) -> None:
        directory = system.directory(self.process.pid)
        if directory and directory != self.run.directory:
            self._read_directory(directory)
        self._check_clock()
        self.run.seen_holding, self._sighted = at, time.monotonic()

    def _provisioners_among(self, children: list[Sight]) -> set[Process]:
        # Seen twice, since for an instant after starting any child the engine has both ends.
        before, pid = self._provisioners, self.process.pid
        now = {it.process for it in children if system.is_provisioner(pid, it.process.pid)}
        self._provisioners = now
        return before & now

    def _first_directory(self) -> str | None:
        """It may or may not have obeyed -chdir yet; the sighting settles that."""
        directory, chdir = system.directory(self.process.pid), self.asked.chdir
        if directory and chdir and os.path.isdir(os.path.join(directory, chdir)):
            return os.path.realpath(os.path.join(directory, chdir))
        return directory

    def _read_directory(self, directory: str | None) -> None:
        run, environ = self.run, self.environ
        run.directory, run.backend, self.access = directory, None, None
        if environ is not None:
            self.access = access.for_engine(run, environ, self.asked.plan_file)


def _who(launch: Launch) -> list[str]:
    try:
        users = [pwd.getpwuid(launch.uid).pw_name]
    except KeyError:
        users = [(launch.environ or {}).get("USER", ""), ""]
    return [f"{user}@{os.uname().nodename}" for user in users]

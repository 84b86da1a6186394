"""One engine while it lives: learning what it does, sighting it with its lock, signalling it."""

import os
import pwd
import signal
import time

from tfinit.locks import access
from tfinit.locks.client import Access
from tfinit.process import system, tree
from tfinit.process.pipes import Pipe
from tfinit.process.portable import Launch, Process, Sight
from tfinit.runs import invocation, names, workdir
from tfinit.runs.run import Run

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
        self.pipes: list[Pipe] = []
        self.fd: int | None = None
        self.announced = False  # its sighting is in the report
        self.reading_id = False
        self.id_due: float | None = None  # when to read its lock's ID; infinite once begun
        self._found = time.monotonic()
        self._next_prompt_check = 0.0
        self._sent = self._heard = 0
        self._provisioners: set[Process] = set()
        self._read_directory(self._first_directory())

    @property
    def unsighted(self) -> bool:
        run = self.run
        return run.locking and run.seen_holding is None and run.operation in invocation.SIGHTABLE

    @property
    def eager(self) -> bool:
        return self.unsighted and time.monotonic() < self._found + EAGER_FOR

    def observe(self, below: list[Sight]) -> bool:
        """Take in one walk of the tree. True if its record is out of date now."""
        before = self.members, self.providers, self.run.seen_holding
        children = [it for it in below if it.parent == self.process.pid and it.executable]
        present = {it.process for it in below}
        self.members = present | set(filter(tree.alive, self.members - present))
        providers = {it.process for it in children if names.is_provider(it.executable)}
        self.providers = providers | (self.providers & self.members)
        if self.unsighted and (proof := providers or self._provisioners_among(children)):
            self._sight(min(map(system.started_by, proof)))
        return (self.members, self.providers, self.run.seen_holding) != before

    def look_for_prompt(self) -> bool:
        """True if it was just sighted waiting for an answer that it needs the lock to ask for."""
        if not self.unsighted or time.monotonic() < self._next_prompt_check:
            return False
        self._next_prompt_check = time.monotonic() + (0.02 if self.eager else 0.5)
        if not self.run.directory or not system.is_prompting(self.process.pid):
            return False
        # OpenTofu asks for a variable in a backend block or module source before it locks.
        terraform = names.family(self.run.executable) == "terraform"
        if terraform or not workdir.declares_variables(self.run.directory):
            self._sight(time.time())
        return not self.unsighted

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
        run.left_providers = any(map(tree.alive, self.providers))
        system.forget_interrupts(self.process)

    def _sight(self, at: float) -> None:
        directory = system.directory(self.process.pid)
        if directory and directory != self.run.directory:
            self._read_directory(directory)
        self.run.seen_holding = at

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

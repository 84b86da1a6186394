"""One engine while it lives: what is seen of it. Only the tracker holds one."""

import os
import signal
import time
from math import inf
from typing import Any

from tfinit.backends.base import Access
from tfinit.core import invocation
from tfinit.core.ownership import Sighting
from tfinit.core.process import Launch, Process, ProcessInfo
from tfinit.core.run import Run
from tfinit.core.run_events import Inherited
from tfinit.core.settings import Policy
from tfinit.engines import names
from tfinit.engines.pipes import Pipe
from tfinit.system import host, tasks, tree

CLOCK_STEP = 0.05  # slewing moves the boot clock along with the wall clock; only a step does not
EAGER_FOR = 10.0  # an engine with no sighting by then is queueing, or has no provider
EAGER_AFTER_SIGHTING = 1.5  # until its lock's ID is known, only its providers can show a kill


class Engine:
    def __init__(self, info: ProcessInfo, launch: Launch) -> None:
        self.process, self.parent, self.launch = info.process, info.parent, launch
        self.asked = invocation.parse(launch.argv[1:], launch.environ or {})
        operation, started = self.asked.operation, host.started_at(info.process)
        self.run = Run(*info.process, info.executable, operation, started, self.asked.locking)
        self.note(detailed_exit_code=self.asked.detailed_exit_code)
        self.note(adds_nothing=operation == "apply" and not self.asked.creates)
        self.note(directory=host.directory(info.process.pid), unsearched=True)
        family, self.is_rescue = names.family_of(info), invocation.is_rescue(operation)
        self.sightable = self.run.locking and invocation.locks_first(operation, family)
        self.access: Access | None = None
        self.locating: tasks.Task | None = None  # reads its directory
        self.published: object = None  # what the supervisor was last told
        self.outer: Engine | None = None  # the engine in whose provisioner it runs
        self.owned = True  # no tfinit below us owns its run
        self.owner_asked = time.monotonic()  # if one does: when we last asked it for news
        self.policy: Policy = "own"
        self.inherited: Inherited | None = None
        self.workers: set[Process] = set()  # providers and provisioners, which it waits for
        self.pipes: list[Pipe] = []
        self.unguarded = inf, inf  # when it had no canary, by the monotonic clock
        self.has_canary = False
        self.is_held = False  # we have stopped it, until we know whether it may apply
        self.sweep = 0
        self.reachable = tree.may_signal(info.process.pid)
        self.lost_reader = False  # and that has been acted on
        self.pidfd: int | None = None
        self.binary: int | None = None  # its executable, in case the file is replaced
        self.prompts_count: bool | None = True if family == "terraform" else None
        self._eager_until = time.monotonic() + EAGER_FOR
        self._next_prompt_check = 0.0
        self._sent = self._heard = 0
        self._provisioners: set[Process] = set()
        self._at_work: set[Process] = set()  # providers and provisioners, at the last walk

    def note(self, **facts: Any) -> None:
        if any(getattr(self.run, name) != value for name, value in facts.items()):
            self.run = self.run._replace(**facts)

    def stop_locating(self) -> None:
        if self.locating:
            self.locating.cancel()
        self.locating = None

    @property
    def unsighted(self) -> bool:
        return self.sightable and self.run.seen_holding is None

    @property
    def eager(self) -> bool:
        return self.sightable and self.owned and time.monotonic() < self._eager_until

    @property
    def saving(self) -> bool:
        return bool(self.run.seen_holding and self.run.interrupts and not self._at_work)

    def runs_same_file(self) -> bool:
        """Whether it is still the program that it was, perhaps under a new name."""
        if self.binary is None or (now := host.open_executable(self.process.pid)) is None:
            return False
        same = os.path.sameopenfile(self.binary, now)
        os.close(now)
        return same

    # Sightings

    def observe(self, below: list[ProcessInfo]) -> None:
        """Take in one walk of the tree."""
        children = [info for info in below if info.parent == self.process.pid and info.executable]
        present = {info.process for info in below}
        # A dead provider that nobody has collected yet may be about to show a crash.
        members = present | set(filter(host.exists, set(self.run.members) - present))
        providers = {info.process for info in children if names.is_provider(info)}
        self._at_work = providers or self._provisioners_among(children)
        self.workers = self._at_work | (self.workers & members)
        providers |= members.intersection(self.run.providers)
        self.note(members=tuple(sorted(members)), providers=tuple(sorted(providers)))
        if self.unsighted and self._at_work:
            self.sight(min(map(host.started_by, self._at_work)))

    def is_prompting(self) -> bool:
        if time.monotonic() < self._next_prompt_check:
            return False
        if host.is_prompting(self.process.pid):
            return True
        self._next_prompt_check = time.monotonic() + (0.02 if self.eager else 0.5)
        return False

    def sight(self, at: float) -> None:
        self._check_clock()
        self._eager_until = time.monotonic() + EAGER_AFTER_SIGHTING
        self.note(seen_holding=at)

    def sighting(self) -> Sighting | None:
        """What shows it at work at this very moment."""
        now, to_monotonic = time.monotonic(), time.monotonic() - time.time()
        starts = [host.started_at(worker) for worker in self._at_work if tree.alive(worker)]
        if not (starts or self.is_prompting()) or not tree.alive(self.process):
            return None
        return Sighting(now, max(starts) + to_monotonic if starts else None)

    def _provisioners_among(self, children: list[ProcessInfo]) -> set[Process]:
        # Seen twice, since for an instant after starting any child the engine has both ends.
        before, pid = self._provisioners, self.process.pid
        now = {info.process for info in children if host.is_provisioner(pid, info.process.pid)}
        self._provisioners = now
        return before & now

    def _check_clock(self) -> None:
        moved = abs(host.started_at(self.process) - self.run.started)
        if self.run.seen_holding is None and moved > CLOCK_STEP:
            self.note(clock_stepped=True)

    # Interrupts, and its end

    def count_interrupts(self, sent: int = 0, at_least: int = 0) -> None:
        self._sent += sent
        known = (self.run.interrupts, self._sent + self._heard, host.interrupts(self.process))
        if count := max(*known, at_least):
            self.note(interrupts=count, interrupted=self.run.interrupted or time.time())

    def hear(self, number: int) -> None:
        """A signal reached it that we did not send."""
        self._heard += 1
        if number == signal.SIGTERM and self.run.providers:
            self.note(lost_providers=True)
        host.count_interrupt(self.process, min(self._sent + self._heard, 2))
        self.count_interrupts()

    def end(self, status: int | None) -> None:
        self._check_clock()
        left = self.run.left_providers or any(map(host.exists, self.workers))
        self.note(ended=time.time(), status=status, left_providers=left)
        host.forget_interrupts(self.process)

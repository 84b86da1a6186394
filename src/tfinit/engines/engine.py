"""One engine, from when it is found until its run is settled."""

import os
import signal
import time
from collections.abc import Callable
from math import inf

from tfinit.backends.access import Access
from tfinit.core import invocation, limits
from tfinit.core.ownership import Sighting
from tfinit.core.process import Launch, Process, ProcessInfo
from tfinit.core.run import Observed, Run
from tfinit.core.settings import Policy
from tfinit.engines import names
from tfinit.engines.pipes import Pipe
from tfinit.engines.provisioners import Provisioners
from tfinit.system import attempt, host, tasks, tree
from tfinit.system.posix import terminal_group

# The store of a dead tfinit whose run we take over, its name in that store, and its life file.
Inherited = tuple[str, str, int | None]


class Engine(Observed):
    def __init__(self, info: ProcessInfo, launch: Launch) -> None:
        self.process, self.parent, self.launch = info.process, info.parent, launch
        self.asked = invocation.parse(launch.argv[1:], launch.environ or {})
        operation, started = self.asked.operation, host.started_at(info.process)
        super().__init__(Run(*info.process, info.executable, operation, started))
        self.note(locking=self.asked.locking)
        self.note(detailed_exit_code=self.asked.detailed_exit_code)
        self.note(adds_nothing=operation == "apply" and not self.asked.creates)
        self.note(directory=host.directory(info.process.pid), unsearched=True)
        family, self.is_rescue = names.family_of(info), invocation.is_rescue(operation)
        self.sightable = self.run.locking and invocation.locks_first(operation, family)
        self.access: Access | None = None
        self.locating: tasks.Task | None = None  # reads its directory
        self.holding_pipes: tasks.Task | None = None
        self.published: object = None  # what the supervisor was last told
        self.outer: Engine | None = None  # the engine in whose provisioner it runs
        self.is_visitor = False  # it is not below us, and was at work before we looked for it
        self.owned = True  # no tfinit below us owns its run
        self.owner_asked = time.monotonic()  # if one does: when we last asked it for news
        self.policy: Policy = "own"
        self.inherited: Inherited | None = None
        self.workers: set[Process] = set()  # providers and provisioners, which it waits for
        self.pipes: list[Pipe] = []
        self.provisioners = Provisioners()
        self.unguarded = inf, inf  # from when to when it had no canary, by the monotonic clock
        self.has_canary = False
        self.is_held = False  # we have stopped it, until we know whether it may apply
        # The addresses whose operations await a provider. It gives None unless it is applying.
        self.in_flight: Callable[[], list[str] | None] | None = None  # if we keep its journal
        self.sweep, self.awaited, self.held_until = 0, tuple[str, ...](), inf  # as in its summary
        self.reachable = tree.may_signal(info.process.pid)
        self.lost_reader = False  # its output has no reader, and we have acted on that
        self.pidfd: int | None = None
        self.binary: int | None = None  # its executable, in case the file is replaced
        self.prompts_count: bool | None = True if family == "terraform" else None
        self._eager_until = time.monotonic() + limits.FRESH_EVIDENCE
        self._next_prompt_check = 0.0
        self._sent = self._heard = 0
        self._provisioners: set[Process] = set()
        self._at_work: set[Process] = set()  # providers and provisioners, at the last walk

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

    @property
    def may_finish(self) -> bool:
        return invocation.has_journal(self.run.operation) and not self.run.interrupts

    @property
    def has_our_interrupt(self) -> bool:
        return self._sent > 0

    @property
    def has_signal_pending(self) -> bool:
        return any(host.has_pending(self.run.pid, one) for one in (signal.SIGINT, signal.SIGTERM))

    def runs_same_file(self) -> bool:
        """Whether it is still the program that it was, perhaps under a new name."""
        if self.binary is None or (now := host.open_executable(self.process.pid)) is None:
            return False
        same = os.path.sameopenfile(self.binary, now)
        os.close(now)
        return same

    def observe(self, below: list[ProcessInfo]) -> None:
        """Take in one walk of the tree."""
        children = [info for info in below if info.parent == self.process.pid and info.executable]
        present = {info.process for info in below}
        # A dead provider that nobody has collected yet may be about to show a crash.
        members = present | set(filter(host.exists, set(self.run.members) - present))
        providers = {info.process for info in children if names.is_provider(info)}
        others = [info for info in children if info.process not in providers]
        self.provisioners.hold(self.process.pid, others if self.owned else ())
        self._at_work = providers or self._provisioners_among(children)
        self.workers = self._at_work | (self.workers & members)
        providers |= members.intersection(self.run.providers)
        self.note(members=tuple(sorted(members)), providers=tuple(sorted(providers)))
        if self.unsighted and self._at_work:
            self.sight(min(map(host.started_by, self._at_work)))

    def check_for_prompt(self) -> bool:
        """Whether it waits for input. That takes a file for each thread, so it is rationed."""
        if time.monotonic() < self._next_prompt_check:
            return False
        if host.is_prompting(self.process.pid):
            return True
        rest = limits.POLL if self.eager else limits.SLOW_ANSWER
        self._next_prompt_check = time.monotonic() + rest
        return False

    def sight(self, at: float) -> None:
        self._check_clock()
        # Until the early read has its lock's ID, only its providers can show that it was killed.
        self._eager_until = time.monotonic() + limits.PROBE + limits.SLOW_ANSWER
        self.note(seen_holding=at)

    def take_sighting(self) -> Sighting | None:
        """What shows it at work at this very moment."""
        now, to_monotonic = time.monotonic(), time.monotonic() - time.time()
        starts = [host.started_at(worker) for worker in self._at_work if tree.alive(worker)]
        if not (starts or self.check_for_prompt()) or not tree.alive(self.process):
            return None
        return Sighting(now, max(starts) + to_monotonic if starts else None)

    def _provisioners_among(self, children: list[ProcessInfo]) -> set[Process]:
        # It has to be seen twice, since an engine briefly has both ends of any child's pipe.
        before, pid = self._provisioners, self.process.pid
        # Terraform runs `uname` on such a pipe before it locks, and may be slow to close its end.
        others = (info for info in children if info.name != "uname")
        now = {info.process for info in others if host.is_provisioner(pid, info.process.pid)}
        self._provisioners = now
        return before & now

    def _check_clock(self) -> None:
        moved = abs(host.started_at(self.process) - self.run.started)
        if self.run.seen_holding is None and moved > limits.CLOCK_STEP:
            self.note(clock_stepped=True)

    def count_interrupts(self, sent: int = 0, at_least: int = 0) -> None:
        self._sent += sent
        known = (self.run.interrupts, self._sent + self._heard, host.interrupts(self.process))
        if count := max(*known, at_least):
            self.note(interrupts=count, interrupted=self.run.interrupted or time.time())

    def count_first_interrupt(self) -> None:
        """It has had one, which may be one that we know of."""
        host.count_interrupt(self.process, 1)
        self.count_interrupts(at_least=1)

    def hear(self, number: int) -> None:
        """A signal reached it that we did not send."""
        self._heard += 1
        if number == signal.SIGTERM and self.run.providers:
            self.note(lost_providers=True)
        host.count_interrupt(self.process, min(self._sent + self._heard, 2))
        self.count_interrupts()

    def may_pause(self, command_group: int | None) -> bool:
        """Not if its parent would act on that, nor if it is paused already."""
        parent, group = host.look(self.parent), tree.group_of(self.run.pid)
        is_shells_job = terminal_group() == group and group != command_group
        is_watched = not parent or parent.name in tree.FOLLOWERS or is_shells_job
        return not (is_watched or host.is_stopped(self.run.pid))

    def hold(self, command_group: int | None) -> None:
        """Pause it until ``let_on``."""
        if self.may_pause(command_group):
            self.is_held = True
            attempt(tree.send, self.process, signal.SIGSTOP)

    def let_on(self) -> None:
        if self.is_held:
            self.is_held = False
            attempt(tree.send, self.process, signal.SIGCONT)

    def note_left_behind(self, strays: set[Process]) -> None:
        """Call it the moment that it has ended, since a provider may outlive it only briefly."""
        self.workers |= strays
        left = self.run.left_providers or any(map(host.exists, self.workers))
        self.note(members=tuple(sorted({*self.run.members, *strays})), left_providers=left)

    def end(self, status: int | None) -> None:
        self._check_clock()
        self.note(ended=time.time(), status=status)
        host.forget_interrupts(self.process)

"""The latest verdict on each run, in bounded space, and getting it to those who asked."""

import errno
import json
import time
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from tfinit.core import limits
from tfinit.core.invocation import changes_resources
from tfinit.core.stop import Stop
from tfinit.core.verdict import ProblemFound, Verdict, VerdictReached
from tfinit.outputs import hook, messages, report, termination
from tfinit.system import log, log_backlog, tasks
from tfinit.system.threads import off_loop

MOST_RUNS = 100
ON_RUN_AT_ONCE = 3  # fewer than may start together, so that there is always room for a probe


class Results:
    def __init__(self, environ: Mapping[str, str], stop: Stop, has_command: bool) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.problems: list[str] = []
        self._settings, self._environ, self._stop = stop.settings, environ, stop
        self._has_command = has_command
        self._omitted = self._announcing = 0
        self._hook: dict[str, Any] | None = None
        self._changed = self._finished = False
        self._unsaid: list[Verdict] = []
        self._said_below: list[str] = []  # the runs that a tfinit below has spoken of in this stop
        self._message = tasks.start(self._keep_termination_message(), "service")

    def take(self, event: object) -> None:
        match event:
            case VerdictReached(key, verdict, speak, ended_at):
                if verdict and key == verdict.run.key and key not in self.verdicts:
                    ago = max(0, time.time() - (verdict.run.ended or inf))
                    ended_at = ended_at or time.monotonic() - ago  # it was too brief to watch
                if verdict and ended_at is not None:
                    crashed_at = ended_at if verdict.crashed else -inf
                    self._stop.on_verdict(bool(verdict.run.forced), crashed_at)
                # News of a run that had ended before the stop can come after its beginning.
                was_over = (
                    ended_at < (self._stop.began or inf) if ended_at else key in self.verdicts
                )
                # A recovered run goes by its ID, and is no part of this stop either.
                if verdict and key == (run := verdict.run).key and not was_over:
                    # A server's client exits 0 at an interrupt, though its run is not done.
                    is_done = run.succeeded and run.executes == "here"
                    was_struck = run.died or run.never_began
                    is_cut_short = bool(was_struck or run.interrupts or run.forced) and not is_done
                    self._stop.on_run(key, is_cut_short, changes_resources(run.operation))
                self._note(key, verdict, speak)
            case ProblemFound(text, blocks):
                self.problems.append(text)
                known = {one.run.id for one in self.verdicts.values() if one.settled}
                for block in (one for one in blocks if one.run.id not in known):
                    self._note(block.run.id, block, speak=False)

    def _note(self, key: str, verdict: Verdict | None, speak: bool) -> None:
        earlier = self.verdicts.pop(key, None)
        self._changed = True
        if not verdict:
            return
        # A recovery may meet a run that we have watched.
        for name, known in list(self.verdicts.items()) if verdict.settled else ():
            if known.settled and known.run.id == verdict.run.id:
                earlier = self.verdicts.pop(name)
        known_before = earlier and earlier.run.untracked
        has_list = verdict.run.untracked and verdict.run.untracked.imports
        if known_before and known_before.imports and verdict.risk.blocks_retry and not has_list:
            verdict = verdict._replace(run=verdict.run._replace(untracked=known_before))
        self.verdicts[key] = verdict
        if len(self.verdicts) > MOST_RUNS:
            # The oldest goes, but one that nobody needs to see goes first.
            ended = [name for name, known in self.verdicts.items() if known.settled]
            dull = [name for name in ended if not self.verdicts[name].needs_attention]
            for name in (dull or ended)[:1]:
                del self.verdicts[name]
                self._omitted += 1
        # Each of several tfinits below us passes a verdict on.
        if earlier and earlier.settled and earlier.lock[:2] == verdict.lock[:2]:
            return
        if (
            not speak
            and verdict.settled
            and verdict.needs_attention
            and self._stop.began is not None
        ):
            self._said_below.append(key)
        if speak:
            self._unsaid.append(verdict)
            if log.is_behind_output():
                tasks.start(self._say_after_output(), "service")
            else:
                self._say()
        if self._settings.on_run and verdict.settled and verdict.is_news:
            tasks.start(self._announce(self._settings.on_run, verdict), "news")

    async def _say_after_output(self) -> None:
        """A verdict amid thousands of the engine's lines would not be found."""
        while log.is_behind_output():
            await tasks.until(lambda: not log.is_behind_output(), limits.MOMENT)
        self._say()

    def _say(self) -> None:
        while self._unsaid:
            messages.say(self._unsaid.pop(0))

    async def _announce(self, line: str, verdict: Verdict) -> None:
        await tasks.until(lambda: self._announcing < ON_RUN_AT_ONCE)
        code, reason = report.as_json(verdict)["exit_code"], verdict.reason
        env = hook.variables(self._environ, reason, code, [verdict])
        document = _report(reason, code, [verdict])
        self._announcing += 1
        try:
            await hook.run("--on-run", line, env, self._settings.hook_timeout, document)
        finally:
            self._announcing -= 1

    async def run_hook(self) -> None:
        stop, line, timeout = self._stop, self._settings.hook or "", self._settings.hook_timeout
        env = hook.variables(self._environ, stop.reason, stop.exit_code, [*self.verdicts.values()])
        self._hook = await hook.run("the hook", line, env, timeout, self._document())

    async def finish(self) -> None:
        for verdict in self.verdicts.values():
            matters = verdict.lock.remains or (verdict.run.ended and verdict.risk.in_doubt)
            if matters and not verdict.settled:  # time ran out
                self._unsaid.append(verdict)
        # Behind a slow reader, what a tfinit below has said may be lost, or buried by our lines.
        if self._stop.began is not None and log.has_slow_reader():
            self._unsaid += filter(None, map(self.verdicts.get, self._said_below))
        if self._unsaid and self._stop.began is not None:
            await self._end_output()
        self._say()
        log.flush()
        self._changed = self._finished = True
        if self._settings.report:
            with log.contained("report"):
                await off_loop(report.write, self._settings.report, self._document())
        with tasks.within(max(self._stop.times.exit - time.monotonic(), limits.MOMENT)):
            while not log.flush() and await tasks.pause(limits.POLL):
                pass
        await tasks.until(lambda: self._message.done)

    async def _end_output(self) -> None:
        """The stop has given up on the engine's last output, which must not bury the verdict."""
        for spool in (one for one in log.beside if one.size):
            is_short = spool.size < log_backlog.LARGEST_PIPE / 2
            if not (log_backlog.enlarge(spool.fd, log_backlog.LARGEST_PIPE) and is_short):
                spool.error = errno.EPIPE  # so it discards all but the write that it is in
        await tasks.until(
            lambda: not log.is_behind_output(), min(limits.ANSWER, tasks.time_left() / 3)
        )

    def _document(self) -> bytes:
        rest = {"runs_omitted": self._omitted, "problems": self.problems, "hook": self._hook}
        return _report(self._stop.reason, self._stop.exit_code or 0, self.verdicts.values(), **rest)

    async def _keep_termination_message(self) -> None:
        wanted = await off_loop(termination.wanted)
        while wanted and (self._changed or not self._finished):
            await tasks.until(lambda: self._changed)
            self._changed, stop = False, self._stop
            ending = stop.reason, stop.exit_code, self._has_command
            text = termination.compose(list(self.verdicts.values()), *ending)
            with log.contained("write the termination message"):
                await off_loop(termination.write, text)


def _report(reason: str, code: int | None, verdicts: Iterable[Verdict], **rest: Any) -> bytes:
    document: dict[str, Any] = {"version": 1, "reason": reason, "exit_code": code}
    document |= {"runs": list(map(report.as_json, verdicts)), "runs_omitted": 0, "problems": []}
    return json.dumps(document | {"hook": None} | rest, indent=2).encode() + b"\n"

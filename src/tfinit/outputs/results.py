"""The latest verdict on each run, in bounded space, and getting it to those who asked."""

import json
from collections.abc import Mapping
from typing import Any

from tfinit.core.stop import Stop
from tfinit.core.verdict import Verdict
from tfinit.outputs import hook, messages, report, termination
from tfinit.system import log, tasks
from tfinit.system.threads import off_loop

MOST_RUNS = 100


class Results:
    def __init__(self, environ: Mapping[str, str], stop: Stop) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.problems: list[str] = []
        self._settings, self._environ, self._stop = stop.settings, environ, stop
        self._omitted = 0
        self._hook: dict[str, Any] | None = None
        self._changed = self._finished = False
        self._message = tasks.start(self._keep_termination_message(), "service")

    def note(self, key: str, verdict: Verdict | None, speak: bool) -> None:
        self.verdicts.pop(key, None)
        self._changed = True
        if not verdict:
            return
        self.verdicts[key] = verdict
        if len(self.verdicts) > MOST_RUNS:
            # The oldest goes, but one that nobody needs to see goes first.
            ended = [name for name, known in self.verdicts.items() if known.settled]
            dull = [name for name in ended if not self.verdicts[name].needs_attention]
            for name in (dull or ended)[:1]:
                del self.verdicts[name]
                self._omitted += 1
        if speak:
            messages.say(verdict)

    async def run_hook(self) -> None:
        verdicts, stop = list(self.verdicts.values()), self._stop
        self._hook = await hook.run(self._environ, verdicts, stop, self._document())

    async def finish(self) -> None:
        for verdict in self.verdicts.values():
            if verdict.lock.remains and not verdict.settled:  # time ran out
                messages.say(verdict)
        self._changed = self._finished = True
        if self._settings.report:
            with log.contained("report"):
                await off_loop(report.write, self._settings.report, self._document())
        await tasks.until(lambda: self._message.done)

    def _document(self) -> bytes:
        stop, runs = self._stop, list(map(report.as_json, self.verdicts.values()))
        head = {"version": 1, "reason": stop.reason, "exit_code": stop.exit_code or 0, "runs": runs}
        rest = {"runs_omitted": self._omitted, "problems": self.problems, "hook": self._hook}
        return json.dumps(head | rest, indent=2).encode() + b"\n"

    async def _keep_termination_message(self) -> None:
        wanted = await off_loop(termination.wanted)
        while wanted and (self._changed or not self._finished):
            await tasks.until(lambda: self._changed)
            self._changed, stop = False, self._stop
            text = termination.compose(list(self.verdicts.values()), stop.reason, stop.exit_code)
            with log.contained("write the termination message"):
                await off_loop(termination.write, text)

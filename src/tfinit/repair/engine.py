"""The engine's commands that a repair needs, run in a real checkout."""

import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tfinit.backends import local, variables
from tfinit.backends.access import Access
from tfinit.backends.calling import HELPER, TAKES_NO_VARIABLES
from tfinit.core import limits
from tfinit.core.run import Run
from tfinit.journal import graph, plan
from tfinit.repair import checkout, mirror
from tfinit.repair.request import EngineOptions
from tfinit.system import jobs, tasks
from tfinit.system.files import scratch_off_loop
from tfinit.system.jobs import Job, Result
from tfinit.system.threads import off_loop

WHOLE = 1 << 40  # as `Job.most_output`
SHORTEST_SECRET = 4  # to hide a shorter value would garble every message
_DROPPED = "TF_CLI_ARGS", "TF_LOG", "TF_TEMP_LOG"
_SUMMARY = re.compile(r"(?m)^(?:.*\bERROR +|[│ ]*)((?:Error|Failed)\b.*)")
_UNSET = re.compile(r'input variable\s+"(\w+)"\s+is\s+not\s+set')

Adjust = Callable[[Job], Job]


class Stuck(Exception):
    """The repair of this state cannot go on. The text is for the user."""


class Engine:
    """``own`` is the state as the checkout has it. No error may quote one of the ``secrets``."""

    def __init__(self, own: Run, access: Access, options: EngineOptions) -> None:
        self.own, self.access, self._options = own, access, options
        self.directory = own.directory or "."
        self.is_writing, self._in_the_way = False, set[mirror.Block]()
        self._planned: list[str] = []  # the addresses in the last plan
        self.secrets = [one.text.partition("=")[2] for one in access.variables if not one.path]
        self.secrets += [one for name, one in access.environ.items() if name.startswith("TF_VAR_")]
        kept = {name: it for name, it in access.environ.items() if not name.startswith(_DROPPED)}
        self._env = kept | {"CHECKPOINT_DISABLE": "1", "TF_INPUT": "0"}
        self._always_takes_variables = own.program == "tofu"
        has_terragrunt = shutil.which("terragrunt", path=access.environ.get("PATH"))
        self.unit = checkout.unit_of(self.directory) if has_terragrunt else None

    @property
    def has_used_mirror(self) -> bool:
        return bool(self._in_the_way)

    async def write(self, verb: str, words: Sequence[str], locks: bool) -> Result:
        """An engine that locks is left to finish if we die. Any other has to end with our claim."""
        options = [f"-lock={str(locks).lower()}"]
        with ExitStack() as cleanup:
            # A pipe would lose its reader with us, and the engine would die with its lock held.
            folder = cleanup.enter_context(await scratch_off_loop({"output": ""}))
            output = cleanup.enter_context(open(os.path.join(folder, "output"), "a+b", buffering=0))

            def adjust(job: Job) -> Job:
                output.truncate(0)
                env = {name: one for name, one in job.env.items() if name != HELPER or not locks}
                job = job._replace(env=env, output=output.fileno())
                return job._replace(dies_with_us=not locks, is_run=locks)

            def said() -> str:
                return os.pread(output.fileno(), jobs.MOST_OUTPUT, 0).decode(errors="replace")

            self.is_writing = True
            cleanup.callback(setattr, self, "is_writing", False)
            if verb == "import":
                result = await self._import(
                    [*options, *self._options.for_import], words, adjust, said
                )
            else:
                result = await self._run(verb, [*options, *words], adjust, said)
        return result

    async def _import(
        self, options: list[str], words: Sequence[str], adjust: Adjust, said: Callable[[], str]
    ) -> Result:
        """Each try can show more blocks that are in the way. One that fails has written nothing."""
        while True:
            blocks = self._in_the_way
            with await scratch_off_loop({}) as folder:
                root = os.path.realpath(folder) if blocks else ""
                if blocks:
                    await off_loop(mirror.make, root, self.directory, blocks, self._planned)
                result = await self._run("import", [*options, *words], adjust, said, root)
            named = mirror.blocks_named_in(result.output, self.directory, root)
            if not result.code or named <= self._in_the_way:
                return result
            self._in_the_way = blocks | named

    async def plan(self) -> tuple[plan.Plan, list[str]]:
        """It writes nothing, so it needs no lock."""
        with await scratch_off_loop({"plan": ""}) as folder:
            file = os.path.join(folder, "plan")
            options = ["-lock=false", f"-out={file}", *self._options.for_plan]
            began = time.monotonic()
            # In a workspace, Consul is locked even for a reading, and refuses a lock for some
            # seconds after a release.
            while "failed to lock state in" in (result := await self._run("plan", options)).output:
                if time.monotonic() > began + limits.OUTAGE or not await tasks.pause(limits.PROBE):
                    break
            if result.code == 0:
                result = await self._run("show", ["-json", file], _keeping_all)
        if result.code != 0:
            raise Stuck(f"could not plan: {self.complaint(result)}")
        try:
            changes, deposed = await off_loop(plan.parse, result.output)
        except ValueError:
            raise Stuck("could not plan: the engine's `show -json` was not understood") from None
        self._planned = [it.address for it in changes.values() if it.creates or not it.destroys]
        return changes, deposed

    async def graph(self) -> graph.Graph:
        """If it fails, nothing is known to wait for anything, which only means more questions."""
        return graph.parse((await self._run("graph", ["-type=plan"], _keeping_all)).output)

    async def pull(self, adjust: Adjust) -> str | None:
        result = await self._run("state pull", [], adjust)
        return result.output if result.code == 0 else None

    async def decrypt(self, path: str) -> str | None:
        """`state push` takes no encrypted file, so that is first read as a local state."""
        with await scratch_off_loop(local.in_place_of_backend(path)) as folder:
            for name in os.listdir(self.directory):
                if not name.startswith((".terraform", "terraform.tfstate")):
                    os.symlink(os.path.join(self.directory, name), os.path.join(folder, name))

            def adjust(job: Job) -> Job:
                env = {**job.env, "TF_WORKSPACE": "default", "TF_DATA_DIR": ""}
                return _keeping_all(job)._replace(env=env, directory=folder)

            return await self.pull(adjust)

    def complaint(self, result: Result) -> str:
        """Only the summary of its error, since the rest can quote the configuration."""
        if result.code in (126, 127):
            return f"{self.own.executable} could not be run"
        if unset := _UNSET.search(result.output):
            return f"the variable {unset[1]} is not set. Add the run's -var or -var-file after --"
        found = _SUMMARY.search(result.output)
        text = found[1].removeprefix("Error: ").strip() if found else f"exit code {result.code}"
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "...") if len(secret) >= SHORTEST_SECRET else text
        return re.sub(r"(://)[^/\s]*@|(://[^?\s]*)\?\S*", r"\1\2", text)

    async def _run(
        self,
        verb: str,
        words: Sequence[str],
        adjust: Adjust = lambda job: job,
        said: Callable[[], str] = str,
        root: str = "",  # of a mirror to run in
    ) -> Result:
        elsewhere = [f"-chdir={root}{self.directory}"] if root else []
        argv = [self.access.executable, *elsewhere, *verb.split(), "-no-color", *words]
        env, directory = self._env | {HELPER: str(os.getpid())}, self.directory
        evaluates = verb in ("import", "plan")
        if evaluates and self.unit:
            # An init could lead to another state than the one that we have checked.
            env |= {"TG_TF_PATH": argv[0], "TG_NO_AUTO_INIT": "true", "TG_NO_COLOR": "true"}
            env |= {"TG_NON_INTERACTIVE": "true", "TG_TF_FORWARD_STDOUT": "true"}
            # `run` cannot pass -chdir on. `exec` gives the same inputs, but no extra arguments.
            call = ["exec", "--", *argv] if root else ["run", "--", *argv[1:]]
            argv, directory = ["terragrunt", *call], self.unit
        given = self.access.variables if evaluates or self._always_takes_variables else ()
        with await scratch_off_loop(variables.files(given)) as folder:
            # Other users can read a command line, and not an environment.
            env[f"TF_CLI_ARGS_{verb.replace(' ', '_')}"] = variables.as_options(given, folder)
            result = await jobs.run(adjust(Job(argv, env, directory, dies_with_us=True)))
        result = result._replace(output=result.output or said())
        # If it took the lock, the probe that follows its end could be in the way of the next step.
        await tasks.until(seconds=0)
        await tasks.until(lambda: tasks.count("settle") <= 1)
        if given and not evaluates and result.code == 1 and TAKES_NO_VARIABLES in result.output:
            self._always_takes_variables = False
            return await self._run(verb, words, adjust, said)
        return result


def _keeping_all(job: Job) -> Job:
    return job._replace(most_output=WHOLE)

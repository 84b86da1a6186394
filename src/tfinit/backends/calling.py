"""Running a run's own engine against its backend.

It runs in a scratch directory with nothing but a backend block, since the real directory may be
gone, hold broken files, or lack its providers.
"""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from math import inf
from typing import Any

from tfinit.backends import variables, workdir
from tfinit.backends.access import Access
from tfinit.core import limits
from tfinit.core.run import Run
from tfinit.system import jobs, tasks
from tfinit.system.files import scratch_off_loop
from tfinit.system.jobs import Job, Result, Wanted
from tfinit.system.threads import off_loop

HELPER = "TFINIT_HELPER"  # our probes have it, so that a tfinit above does not take them for runs
ENGINE_MEMORY = 90 << 20
NO_ROOM = 125  # in place of an exit code, if there is no room for the scratch directory
_WANTS_INIT = r"(?i)(terraform|tofu)\s+init|initialization required|decode current backend"
TAKES_NO_VARIABLES = "flag provided but not defined: -var"  # Terraform, and OpenTofu before 1.8

_DROPPED: tuple[str, ...] = ("TF_CLI_ARGS", "TF_DATA_DIR")  # `-lock=false` would fake a free lock
_DROPPED += ("TF_LOG", "TF_TEMP_LOG")  # a log would hold secrets
_DROPPED += ("TF_PLUGIN_CACHE_DIR", "OTEL_", "GOGC", "GOMEMLIMIT")  # these can cost seconds
Target = tuple[Access, str]  # the settings and the workspace by which an engine reaches a state
_versions: dict[tuple[int, int, int], str | None] = {}


class Caller:
    empty_block = ""  # some engines save this setting as an empty list when it is not set
    to_take_lock = limits.PROBE  # a job that takes the lock starts only with this much time left

    def __init__(self, run: Run, access: Access) -> None:
        self.run, self.access = run, access
        self.slowest = 0.0  # the time that the slowest job took
        self.to_answer = limits.REQUEST  # for a job that takes no lock
        self._adjust: Callable[[Job], Job] = lambda job: job
        self._has_started = False  # the last job has
        self._in_place = False  # the engine runs in a real checkout

    def _target(self) -> Target:
        return self.access, self.run.workspace

    def _environment(self, access: Access, workspace: str) -> dict[str, str]:
        return _environment(access) | {"TF_WORKSPACE": workspace}

    def _block(self, access: Access) -> dict[str, Any]:
        return {"backend": {access.type: access.config}}

    async def _perform(
        self, job: Job, takes_lock: bool = False, wanted: Wanted = jobs.always
    ) -> Result:
        began, self._has_started = inf, False

        def admit() -> bool:
            nonlocal began
            needed = max(self.to_take_lock, 1.5 * self.slowest) if takes_lock else 0
            began = time.monotonic()
            self._has_started = tasks.time_left() > needed and wanted()
            return self._has_started

        timeout = inf if takes_lock else self.to_answer
        # An unlock must die with us, because our claim does. A probe that has taken the lock must
        # live on, to give it back.
        job = job._replace(timeout=timeout, admit=admit, dies_with_us=not takes_lock)
        result = await jobs.run(self._adjust(job))
        self.slowest = max(self.slowest, time.monotonic() - began)
        if result.code is None and self._has_started and not takes_lock:
            # If CPU is short or the backend slow, another try of the same length would fail too.
            # It may be only this connection that hangs, so time is left for one quick try.
            longer = min(2 * timeout, 4 * limits.REQUEST, tasks.time_left() - limits.RELEASE)
            self.to_answer = max(limits.REQUEST, longer)
        return result

    async def _engine(
        self, arguments: Sequence[str], locks: bool = False, may_init: bool = True
    ) -> Result:
        if not (self._in_place and (checkout := await self._checkout())):
            return await self._in_scratch(arguments, self._target(), locks, may_init)
        env = self._environment(self.access, self.run.workspace)
        env["TF_DATA_DIR"] = checkout[1] or ""
        job = Job([self.access.executable, *arguments], env, checkout[0])
        result = await self._with_variables(job, locks) if self.access.variables else None
        if result and not (result.code == 1 and TAKES_NO_VARIABLES in result.output):
            return result
        self.access = self.access._replace(variables=())
        return await self._perform(job, locks)

    async def _with_variables(self, job: Job, locks: bool) -> Result | None:
        """None if there is no room for their files."""
        files = variables.files(self.access.variables)
        with (
            suppress(OSError),
            await scratch_off_loop(files) if files else nullcontext("") as folder,
        ):
            options = variables.as_options(self.access.variables, folder)
            return await self._perform(job._replace(env={**job.env, "TF_CLI_ARGS": options}), locks)
        return None

    async def _in_scratch(
        self, arguments: Sequence[str], target: Target, locks: bool = False, may_init: bool = True
    ) -> Result:
        """An init would create a missing state."""
        access, workspace = target
        argv, env = [access.executable, *arguments], self._environment(access, workspace)
        if re.search(r"\b(var|local)\.", env.get("TF_ENCRYPTION", "")):
            del env["TF_ENCRYPTION"]  # only a checkout declares those, and most locks need no key
        try:
            with await scratch_off_loop(_initialised(access, self._block(access))) as folder:
                result = await self._perform(Job(argv, env, folder), locks)
            if not _wants_init(result):
                return result
            files = _initialised(access, self._block(access), self.empty_block)
            with await scratch_off_loop(files) as folder:
                if self.empty_block:
                    result = await self._perform(Job(argv, env, folder), locks)
                if may_init and _wants_init(result):
                    await self._perform(Job([argv[0], "init", "-reconfigure"], env, folder), locks)
                    result = await self._perform(Job(argv, env, folder), locks)
                return result
        except TimeoutError:
            return Result(None)
        except OSError:
            return Result(NO_ROOM)

    async def _checkout(self) -> tuple[str, str | None] | None:
        """The run's directory or else ours, if it is initialised for this very state."""
        run, access = self.run, self.access
        for directory, data_dir in filter(None, [(run.directory, run.data_dir), access.checkout]):
            with suppress(TimeoutError):
                found = (
                    await off_loop(workdir.backend_in, directory, data_dir) if directory else None
                )
                if directory and found == (access.type, access.config):
                    return directory, data_dir
        return None


async def version_of(access: Access) -> str:
    """Empty if it cannot be read. Each executable is asked only once."""
    try:
        file = await off_loop(os.stat, access.executable)
    except OSError:
        return ""
    key = file.st_dev, file.st_ino, file.st_ctime_ns  # a path under /proc is soon used again
    await tasks.until(lambda: _versions.get(key, "") is not None)
    if key not in _versions:
        _versions[key] = None
        try:
            result = await jobs.run(Job([access.executable, "version"], _environment(access)))
            if match := re.search(r"(?m)^\w+ v(\d\S*)", result.output):
                _versions[key] = match[1]
        finally:
            if _versions[key] is None:
                del _versions[key]
    return _versions.get(key) or ""


def _wants_init(result: Result) -> bool:
    return result.code == 1 and bool(re.search(_WANTS_INIT, result.output))


def _environment(access: Access) -> dict[str, str]:
    env = {name: value for name, value in access.environ.items() if not name.startswith(_DROPPED)}
    if "GODEBUG" in env:  # its other switches can be what makes TLS or DNS work
        switches = env["GODEBUG"].split(",")
        kept = [switch for switch in switches if not re.search("^gc|trace|efence", switch)]
        env["GODEBUG"] = ",".join(kept)
    env.pop("TF_WORKSPACE", None)
    return env | {"CHECKPOINT_DISABLE": "1", "TF_INPUT": "0", HELPER: str(os.getpid())}


def _initialised(access: Access, block: dict[str, Any], empty_block: str = "") -> dict[str, str]:
    """What ``init`` would leave. The engine mends the hash when it finds the settings equal."""
    kind, config = access.type, access.config
    if empty_block:
        config = {empty_block: [], **config}
    saved = {"version": 3, "backend": {"type": kind, "config": config, "hash": 0}}
    main = json.dumps({"terraform": block})
    files = {"backend.tf.json": main, ".terraform/terraform.tfstate": json.dumps(saved)}
    # OpenTofu began to evaluate a backend's values in the release that began to prefer this name.
    escaped = re.sub(r"([$%])\{", r"\1\1{", main)
    return files | ({"backend.tofu.json": escaped} if escaped != main else {})

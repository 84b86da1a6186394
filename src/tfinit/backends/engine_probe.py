"""Reading and releasing a lock with the run's own engine.

It runs in a scratch directory with nothing but a backend block: the real one may be gone, or hold
broken files, or lack its providers.
"""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress

from tfinit.backends import workdir
from tfinit.backends.base import HELPER, TRAITS, Access
from tfinit.backends.client import Client, problem_in
from tfinit.core import holder
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.run import Run
from tfinit.journal import statefile
from tfinit.system import jobs, tasks
from tfinit.system.files import scratch_off_loop
from tfinit.system.jobs import Job, Result
from tfinit.system.threads import off_loop

ENGINE_MEMORY = 90 << 20
_FORCE_UNLOCK = ("force-unlock", "-no-color", "-force")
_SHOW_HOLDER = (*_FORCE_UNLOCK, "1")  # no such ID; a number, since gcs rejects anything else unseen
_STATE_RM = ("state", "rm", "-no-color", "-dry-run", "-lock-timeout=0s")
_PULL = ("state", "pull")
_LIST = ("workspace", "list", "-no-color")
_GOT_THE_LOCK = "No state file|No matching objects|Would (have )?remove|Failed to refresh state"
_WANTS_INIT = r"(?i)(terraform|tofu)\s+init|initialization required|decode current backend"

_HOSTED = ("remote", "cloud")
# These create a missing default state too, and list it whether or not it exists.
_CREATE_DEFAULT = ("gcs", "kubernetes", "azurerm")
# Some engines save these as an empty list when they are not set. A record leaves them out.
_EMPTY_BLOCKS = {"kubernetes": "exec", "oss": "assume_role", "cos": "assume_role"}

_DROPPED = (
    *("TF_CLI_ARGS", "TF_DATA_DIR"),  # `-lock=false` would fake a free lock
    *("TF_LOG", "TF_TEMP_LOG"),  # a log would hold secrets
    *("TF_PLUGIN_CACHE_DIR", "OTEL_", "GOGC", "GOMEMLIMIT"),  # these can cost seconds
)

_versions: dict[tuple[int, int, int], str | None] = {}


class EngineClient(Client):
    def __init__(self, run: Run, access: Access) -> None:
        super().__init__(run, access)
        self._traits = TRAITS[access.type]
        self.takes_lock |= self._traits.probe == "state-rm"
        self._in_place = self._stray = False
        self._table_in_doubt = bool(access.doubt) and len(self._halves()) > 1
        self._exists = run.seen_holding is not None and not access.from_record

    async def read(self) -> ProbeResult:
        if self._table_in_doubt:  # the lock file is the same from every account
            table = await self._without("use_lockfile")._read()
            if not table.holder or table.holder.id != self.run.lock_id:
                return table
            self._table_in_doubt = False
        reading = await self._read()
        if reading.problem and len(self._halves()) > 1:
            reading = await self._read_each_half()
        # Only the real directory has an encryption block, or a helper on a relative path.
        may_move = not (self._in_place or self._stray)
        if reading.problem and may_move and await self._directory_unchanged():
            self._in_place = True
            there = await self._read()
            self._in_place = not there.problem
            reading = reading if there.problem else there
        return reading._replace(stray=self._stray)

    async def peek(self, wanted: Callable[[], bool] = lambda: True) -> ProbeResult:
        if self._traits.probe == "state-rm":
            return ProbeResult(problem="it cannot be read without taking it")
        if not self._exists and (instead := await self._look_for_state()):
            return instead
        result = await self._in_scratch(_SHOW_HOLDER, *self._target())
        if "encrypt" in result.output.lower() and not holder.from_output(result.output):
            self._in_place = True
            result = await self._engine(_SHOW_HOLDER, may_init=False)
        return self._understand(result, locked=False)

    async def release(self, lock_id: str) -> None:
        await self._engine([*_FORCE_UNLOCK, lock_id])

    async def pull(self) -> str | None:
        """The state, amid any warnings. This takes no lock."""
        if not self._exists and (instead := await self._look_for_state()):
            return None if instead.problem else ""
        self.most_output = statefile.LARGEST
        result = await self._engine(_PULL, may_init=False)
        if result.code and await self._directory_unchanged():
            self._in_place = self.access.type != "consul" or self.run.workspace == "default"
            result = await self._engine(_PULL, may_init=False)
        return result.output if result.code == 0 else None

    async def _read(self) -> ProbeResult:
        if not self._exists and (instead := await self._look_for_state()):
            return instead
        if not self.takes_lock:
            return self._understand(await self._engine(_SHOW_HOLDER), locked=False)
        extra = ["-ignore-remote-version"] if self.access.type in _HOSTED else []
        result = await self._engine([*_STATE_RM, *extra, "tfinit_probe.none"], locks=True)
        reading = self._understand(result, locked=True)
        if reading.problem:
            self._stray |= self._started and _may_have_left_lock(result)
        elif not reading.holder:
            self._stray = False
        elif self._traits.names_holder:
            self._stray = reading.holder.operation == "state-rm" != self.run.operation
        return reading

    def _understand(self, result: Result, locked: bool) -> ProbeResult:
        """``locked``: it is the result of an attempt to lock."""
        text = " ".join(result.output.split())
        if result.code not in (0, 1) or "Error releasing the state lock" in text:
            return problem_in(result)
        if self._traits.names_holder:
            found = holder.from_output(result.output)
        else:  # the `Lock Info` here is the probe's own
            match = re.search(r'already locked \(lock ID: "([^"]+)"\)', text)
            found = Holder(match[1]) if match and holder.is_id(match[1]) else None
        if found:
            return ProbeResult(found)
        free = [_GOT_THE_LOCK] if locked else [self._traits.free[half] for half in self._halves()]
        if free and all(re.search(pattern, text) for pattern in free):
            return ProbeResult()
        return problem_in(result)

    async def _look_for_state(self) -> ProbeResult | None:
        """What to say in place of a probe, which would create a missing state. None to go on."""
        kind, name, doubt = self.access.type, self.run.workspace, self.access.doubt
        if kind in _HOSTED:
            search, name = _search_for(self.access, name)
            result = await self._in_scratch(_LIST, search, "default", may_init=False)
        elif name == "default":
            return ProbeResult(problem=doubt) if doubt and kind in _CREATE_DEFAULT else None
        elif kind == "s3" and not self._in_place:
            return None
        else:
            result = await self._engine(_LIST, may_init=False)
        if result.code != 0:
            return problem_in(result)
        listed = re.findall(r"(?m)^[* ] (\S*)$", result.output)
        if name in listed:
            self._exists = True
            return None
        # These engines take a refusal for an empty list. And a long list loses its beginning.
        if kind in ("s3", *_HOSTED) or "default" not in listed:
            return ProbeResult(problem="the workspace is gone, or these credentials cannot see it")
        return ProbeResult()

    def _halves(self) -> list[str]:
        return [key for key in self._traits.free if not key or self.access.get(key)]

    def _without(self, half: str) -> "EngineClient":
        config = {name: value for name, value in self.access.config.items() if name != half}
        return EngineClient(self.run, self.access._replace(config=config))

    async def _read_each_half(self) -> ProbeResult:
        """With one of two locks missing, OpenTofu does not show who holds the other."""
        for half in self._halves():
            reading = await self._without(half)._read()
            if reading.holder or reading.problem:
                return reading
        return ProbeResult()

    def _target(self) -> tuple[Access, str]:
        """s3 creates a missing workspace, but not a missing default state of the same key."""
        access, workspace = self.access, self.run.workspace
        if access.type == "consul" and workspace != "default":  # it would lock even to read
            path = f"{access.get('path')}-env:{workspace}"
            return access._replace(config={**access.config, "path": path}), "default"
        if access.type != "s3" or workspace == "default":
            return access, workspace
        prefix = access.config.get("workspace_key_prefix", "env:")
        key = posixpath.normpath(f"{prefix}/{workspace}/{access.get('key')}").lstrip("/")
        return access._replace(config={**access.config, "key": key}), "default"

    async def _engine(
        self, arguments: Sequence[str], locks: bool = False, may_init: bool = True
    ) -> Result:
        run = self.run
        if not (self._in_place and run.directory and await self._directory_unchanged()):
            return await self._in_scratch(arguments, *self._target(), locks, may_init)
        env = _environment(self.access, run.workspace) | {"TF_DATA_DIR": run.data_dir or ""}
        return await self.perform([self.access.executable, *arguments], env, run.directory, locks)

    async def _in_scratch(
        self,
        arguments: Sequence[str],
        access: Access,
        workspace: str,
        locks: bool = False,
        may_init: bool = True,  # init creates a missing state too
    ) -> Result:
        argv, env = [access.executable, *arguments], _environment(access, workspace)
        try:
            with await scratch_off_loop(_initialised(access)) as folder:
                result = await self.perform(argv, env, folder, locks)
            if not _wants_init(result):
                return result
            files = _initialised(access, _EMPTY_BLOCKS.get(access.type))
            with await scratch_off_loop(files) as folder:
                if access.type in _EMPTY_BLOCKS:
                    result = await self.perform(argv, env, folder, locks)
                if may_init and _wants_init(result):
                    await self.perform([argv[0], "init", "-reconfigure"], env, folder, locks)
                    result = await self.perform(argv, env, folder, locks)
                return result
        except TimeoutError:
            return Result(None)
        except OSError as error:
            return Result(1, str(error))

    async def _directory_unchanged(self) -> bool:
        run, access = self.run, self.access
        with suppress(TimeoutError):
            if run.directory:
                found = await off_loop(workdir.backend_in, run.directory, run.data_dir)
                return found == (access.type, access.config)
        return False


class AzureClient(EngineClient):
    """The azurerm backend, whose lock is a lease on the state's blob.

    ``force-unlock`` reads only the holder's description, which is written after the lease is taken
    and erased before it is released. The engine, which has the credentials, looks at the lease
    itself only when it tries to lock.
    """

    takes_lock = True
    _described = False  # without that, force-unlock cannot release the lease

    async def release(self, lock_id: str) -> None:
        self._described = False
        await super().release(lock_id)

    def manual(self, lock_id: str) -> str:
        if self._described:
            return super().manual(lock_id)
        get, workspace = self.access.get, self.run.workspace
        blob = get("key") + ("" if workspace == "default" else f"env:{workspace}")
        words = ["--account-name", get("storage_account_name")]
        words += ["--container-name", get("container_name"), "--blob-name", blob]
        if str(get("use_azuread_auth", "ARM_USE_AZUREAD")).lower() in ("1", "true"):
            words += ["--auth-mode", "login"]
        return f"az storage blob lease break {shlex.join(words)}"

    def _understand(self, result: Result, locked: bool) -> ProbeResult:
        reading = super()._understand(result, locked)
        self._described = reading.holder is not None
        if not reading.holder and "state blob is already locked" in result.output:
            return ProbeResult(problem="the state's blob is leased, and nothing says by whom")
        if not locked and reading == ProbeResult():
            return ProbeResult(problem="nothing says who holds the state's blob")
        return reading


async def version_of(access: Access) -> str:
    """Empty if it cannot be read. Each executable is asked only once."""
    try:
        file = await off_loop(os.stat, access.executable)
    except OSError:
        return ""
    key = file.st_dev, file.st_ino, file.st_ctime_ns  # a path under /proc is soon another file's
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


def _may_have_left_lock(result: Result) -> bool:
    if result.code not in (0, 1):
        return result.code not in (126, 127)
    text = " ".join(result.output.split())
    # An error in reply to the lock request does not show that it had no effect.
    unanswered = "Error acquiring the state lock" in text and "already locked" not in text
    return unanswered or "Error releasing the state lock" in text


def _search_for(access: Access, workspace: str) -> tuple[Access, str]:
    """A backend that asks the server for this workspace, and the name that it lists it by.

    Given a workspace's whole name, an engine lists it without asking.
    """
    mapping = access.get("workspaces") or {}
    prefix = mapping.get("prefix", "")
    name = mapping.get("name") or prefix + workspace.removeprefix(prefix)
    start = name[:-1] or name
    config = {"workspaces": {"prefix": start}, "token": access.get("token")}
    for setting in ("hostname", "organization"):
        variables = [f"TF_CLOUD_{setting.upper()}"] if access.type == "cloud" else []
        config[setting] = access.get(setting, *variables)
    config = {setting: value for setting, value in config.items() if value}
    return access._replace(type="remote", config=config), name.removeprefix(start)


def _environment(access: Access, workspace: str = "default") -> dict[str, str]:
    env = {name: value for name, value in access.environ.items() if not name.startswith(_DROPPED)}
    if "GODEBUG" in env:  # its other switches can be what makes TLS or DNS work
        switches = env["GODEBUG"].split(",")
        kept = [switch for switch in switches if not re.search("^gc|trace|efence", switch)]
        env["GODEBUG"] = ",".join(kept)
    env["TF_WORKSPACE"] = workspace
    if access.type == "cloud" and workspace == "default":
        del env["TF_WORKSPACE"]  # there it names a remote workspace
    return env | {"CHECKPOINT_DISABLE": "1", "TF_INPUT": "0", HELPER: str(os.getpid())}


def _initialised(access: Access, empty_block: str | None = None) -> dict[str, str]:
    """What ``init`` would leave. The engine mends the hash when it finds the settings equal."""
    kind, config = access.type, access.config
    block = {"cloud": config} if kind == "cloud" else {"backend": {kind: config}}
    if empty_block:
        config = {empty_block: [], **config}
    saved = {"version": 3, "backend": {"type": kind, "config": config, "hash": 0}}
    return {
        "backend.tf.json": json.dumps({"terraform": block}),
        ".terraform/terraform.tfstate": json.dumps(saved),
    }

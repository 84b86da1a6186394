"""Reading and releasing a lock with the run's own engine.

It runs in a scratch directory with nothing but a backend block: the real one may be gone, or hold
broken files, or lack its providers.
"""

import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Sequence

from tfinit.core import holder
from tfinit.core.backends import TRAITS
from tfinit.core.holder import Holder, Reading
from tfinit.core.run import Run
from tfinit.locks.client import HELPER, Access, Client, problem_in
from tfinit.system import tasks
from tfinit.system.files import scratch
from tfinit.system.tasks import Job, Result, Task
from tfinit.terraform import workdir

NO_SUCH_ID = "1"  # a number, because gcs rejects anything else unseen
_FORCE_UNLOCK = ("force-unlock", "-no-color", "-force")
_STATE_RM = ("state", "rm", "-no-color", "-dry-run", "-lock-timeout=0s")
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
    def __init__(self, run: Run, access: Access, deadline: Callable[[], float]) -> None:
        super().__init__(run, access, deadline)
        self._traits = TRAITS[access.type]
        self.takes_lock = self._traits.probe == "state-rm"
        self._in_place = False
        self._stray = False
        self._table_in_doubt = bool(access.doubt) and len(self._halves()) > 1
        self._exists = run.seen_holding is not None and not access.from_record

    def read(self) -> Task[Reading]:
        if self._table_in_doubt:  # the lock file is the same from every account
            table = yield from self._without("use_lockfile")._read()
            if not table.holder or table.holder.id != self.run.lock_id:
                return table
            self._table_in_doubt = False
        reading = yield from self._read()
        if reading.problem and len(self._halves()) > 1:
            reading = yield from self._read_each_half()
        # Only the real directory has an encryption block, or a helper on a relative path.
        if reading.problem and not (self._in_place or self._stray) and self._directory_unchanged():
            self._in_place = True
            there = yield from self._read()
            self._in_place = not there.problem
            reading = reading if there.problem else there
        return reading._replace(stray=self._stray)

    def peek(self, wanted: Callable[[], bool]) -> Task[Reading]:
        if self._traits.probe == "state-rm":
            return Reading(problem="it cannot be read without taking it")
        result = yield from self._in_scratch([*_FORCE_UNLOCK, NO_SUCH_ID], *self._target())
        if "encrypt" in result.output.lower() and not holder.from_output(result.output):
            self._in_place = True
            result = yield from self._engine([*_FORCE_UNLOCK, NO_SUCH_ID], may_init=False)
        return self._understand(result, locked=False)

    def release(self, lock_id: str) -> Task[None]:
        yield from self._engine([*_FORCE_UNLOCK, lock_id])

    def _read(self) -> Task[Reading]:
        if not self._exists and (instead := (yield from self._look_for_state())):
            return instead
        if not self.takes_lock:
            result = yield from self._engine([*_FORCE_UNLOCK, NO_SUCH_ID])
            return self._understand(result, locked=False)
        extra = ["-ignore-remote-version"] if self.access.type in _HOSTED else []
        result = yield from self._engine([*_STATE_RM, *extra, "tfinit_probe.none"], locks=True)
        reading = self._understand(result, locked=True)
        if reading.problem:
            self._stray |= self._started and _may_have_left_lock(result)
        elif not reading.holder:
            self._stray = False
        elif self._traits.names_holder:
            self._stray = reading.holder.operation == "state-rm" != self.run.operation
        return reading

    def _understand(self, result: Result, locked: bool) -> Reading:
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
            return Reading(found)
        free = [_GOT_THE_LOCK] if locked else [self._traits.free[it] for it in self._halves()]
        if free and all(re.search(pattern, text) for pattern in free):
            return Reading()
        return problem_in(result)

    def _look_for_state(self) -> Task[Reading | None]:
        """What to say in place of a probe, which would create a missing state. None to go on."""
        kind, name, doubt = self.access.type, self.run.workspace, self.access.doubt
        if kind in _HOSTED:
            search, name = _search_for(self.access, name)
            result = yield from self._in_scratch(_LIST, search, "default", may_init=False)
        elif name == "default":
            return Reading(problem=doubt) if doubt and kind in _CREATE_DEFAULT else None
        elif kind == "s3" and not self._in_place:
            return None
        else:
            result = yield from self._engine(_LIST, may_init=False)
        if result.code != 0:
            return problem_in(result)
        listed = re.findall(r"(?m)^[* ] (\S*)$", result.output)
        if name in listed:
            self._exists = True
            return None
        # These engines take a refusal for an empty list. And a long list loses its beginning.
        if kind in ("s3", *_HOSTED) or "default" not in listed:
            return Reading(problem="the workspace is gone, or these credentials cannot see it")
        return Reading()

    def _halves(self) -> list[str]:
        return [key for key in self._traits.free if not key or self.access.get(key)]

    def _without(self, half: str) -> "EngineClient":
        config = {name: it for name, it in self.access.config.items() if name != half}
        return EngineClient(self.run, self.access._replace(config=config), self.deadline)

    def _read_each_half(self) -> Task[Reading]:
        """With one of two locks missing, OpenTofu does not show who holds the other."""
        for half in self._halves():
            reading = yield from self._without(half)._read()
            if reading.holder or reading.problem:
                return reading
        return Reading()

    def _target(self) -> tuple[Access, str]:
        """s3 creates a missing workspace, but not a missing default state of the same key."""
        access, workspace = self.access, self.run.workspace
        if access.type != "s3" or workspace == "default":
            return access, workspace
        prefix = access.config.get("workspace_key_prefix", "env:")
        key = posixpath.normpath(f"{prefix}/{workspace}/{access.get('key')}").lstrip("/")
        return access._replace(config={**access.config, "key": key}), "default"

    def _engine(
        self, arguments: Sequence[str], locks: bool = False, may_init: bool = True
    ) -> Task[Result]:
        run = self.run
        if not (self._in_place and run.directory and self._directory_unchanged()):
            return (yield from self._in_scratch(arguments, *self._target(), locks, may_init))
        env = _environment(self.access, run.workspace) | {"TF_DATA_DIR": run.data_dir or ""}
        argv = [self.access.executable, *arguments]
        return (yield from self.perform(argv, env, run.directory, locks))

    def _in_scratch(
        self,
        arguments: Sequence[str],
        access: Access,
        workspace: str,
        locks: bool = False,
        may_init: bool = True,  # init creates a missing state too
    ) -> Task[Result]:
        argv, env = [access.executable, *arguments], _environment(access, workspace)
        try:
            with scratch(_initialised(access)) as folder:
                result = yield from self.perform(argv, env, folder, locks)
            if not _wants_init(result):
                return result
            with scratch(_initialised(access, _EMPTY_BLOCKS.get(access.type))) as folder:
                if access.type in _EMPTY_BLOCKS:
                    result = yield from self.perform(argv, env, folder, locks)
                if may_init and _wants_init(result):
                    yield from self.perform([argv[0], "init", "-reconfigure"], env, folder, locks)
                    result = yield from self.perform(argv, env, folder, locks)
                return result
        except OSError as error:
            return Result(1, str(error))

    def _directory_unchanged(self) -> bool:
        run, access = self.run, self.access
        found = run.directory and workdir.backend_in(run.directory, run.data_dir)
        return found == (access.type, access.config)


def learn_version(run: Run, access: Access, deadline: Callable[[], float]) -> Task[None]:
    """Fill in ``run.version``, asking each executable only once."""
    try:
        file = os.stat(access.executable)
    except OSError:
        return
    key = file.st_dev, file.st_ino, file.st_ctime_ns  # a path under /proc is soon another file's
    while key in _versions and _versions[key] is None and time.monotonic() < deadline():
        yield 0.005
    if key not in _versions:
        _versions[key] = None
        try:
            job = Job([access.executable, "version"], deadline, _environment(access))
            result = yield from tasks.run(job)
            if match := re.search(r"(?m)^\w+ v(\d\S*)", result.output):
                _versions[key] = match[1]
        finally:
            if _versions[key] is None:
                del _versions[key]
    run.version = run.version or _versions.get(key) or ""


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
    env = {name: it for name, it in access.environ.items() if not name.startswith(_DROPPED)}
    if "GODEBUG" in env:  # its other switches can be what makes TLS or DNS work
        switches = env["GODEBUG"].split(",")
        env["GODEBUG"] = ",".join(it for it in switches if not re.search("^gc|trace|efence", it))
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

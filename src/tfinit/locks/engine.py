"""Reading and releasing a lock with the run's own engine.

It runs in a scratch directory with nothing but a backend block: the real one may be gone, or hold
broken files, or lack its providers.
"""

import json
import os
import re
import time
from collections.abc import Callable
from typing import Any

from tfinit.files import scratch
from tfinit.locks import holder
from tfinit.locks.backends import TRAITS
from tfinit.locks.client import HELPER, Access, Client, problem_in
from tfinit.locks.holder import Holder, Reading
from tfinit.process import tasks
from tfinit.process.tasks import Job, Result, Task
from tfinit.runs import workdir
from tfinit.runs.run import Run

NO_SUCH_ID = "1"  # a number, because gcs rejects anything else unseen
_STATE_RM = ("state", "rm", "-no-color", "-dry-run", "-lock-timeout=0s")
_GOT_THE_LOCK = "No state file|No matching objects|Would (have )?remove|Failed to refresh state"

_WANTS_INIT = r"(?i)(terraform|tofu)\s+init|initialization required|decode current backend"

_versions: dict[tuple[str, float], str | None] = {}


class EngineClient(Client):
    def __init__(self, run: Run, access: Access, deadline: Callable[[], float]) -> None:
        super().__init__(run, access, deadline)
        self._traits = TRAITS[access.type]
        self.takes_lock = self._traits.probe == "state-rm"
        self._in_place = False

    def read(self) -> Task[Reading]:
        reading = yield from self._read()
        if reading.problem and len(self._halves()) > 1:
            reading = yield from self._read_each_half()
        # Only the real directory has an encryption block, or a helper on a relative path.
        if reading.problem and not self._in_place and self._directory_unchanged():
            self._in_place = True
            if not (there := (yield from self._read())).problem:
                return there
            self._in_place = False
        return reading

    def release(self, lock_id: str) -> Task[None]:
        yield from self._engine("force-unlock", "-no-color", "-force", lock_id)

    def _read(self) -> Task[Reading]:
        if self.takes_lock:
            extra = [] if self._traits.names_holder else ["-ignore-remote-version"]
            result = yield from self._engine(*_STATE_RM, *extra, "tfinit_probe.none", locks=True)
        else:
            result = yield from self._engine("force-unlock", "-no-color", "-force", NO_SUCH_ID)
        text = " ".join(result.output.split())
        if result.code is None or "Error releasing the state lock" in text:
            return problem_in(result)
        if self._traits.names_holder:
            found = holder.from_output(result.output)
        else:  # the `Lock Info` here is the probe's own
            match = re.search(r'already locked \(lock ID: "([^"]+)"\)', text)
            found = Holder(match[1]) if match and holder.is_id(match[1]) else None
        if found:
            return Reading(found)
        free = [self._traits.free[half] for half in self._halves()]
        if all(re.search(pattern, text) for pattern in free or [_GOT_THE_LOCK]):
            return Reading()
        return problem_in(result)

    def _halves(self) -> list[str]:
        return [key for key in self._traits.free if not key or self.access.get(key)]

    def _read_each_half(self) -> Task[Reading]:
        """With one of two locks missing, OpenTofu does not show who holds the other."""
        for half in self._halves():
            config = {name: it for name, it in self.access.config.items() if name != half}
            access = self.access._replace(config=config)
            reading = yield from EngineClient(self.run, access, self.deadline)._read()
            if reading.holder or reading.problem:
                return reading
        return Reading()

    def _engine(self, *arguments: str, locks: bool = False) -> Task[Result]:
        argv = [self.access.executable, *arguments]
        env = _environment(self.access) | {"TF_WORKSPACE": self.run.workspace}
        if self.access.type == "cloud" and self.run.workspace == "default":
            del env["TF_WORKSPACE"]  # there it names a remote workspace
        if self._in_place and self.run.directory and self._directory_unchanged():
            env["TF_DATA_DIR"] = self.run.data_dir or ""
            return (yield from self.perform(argv, env, self.run.directory, locks))
        with scratch() as folder:
            _lay_out(folder, self.access)
            result = yield from self.perform(argv, env, folder, locks)
            if not re.search(_WANTS_INIT, result.output):
                return result
            # Settings from a record lack what this engine's own init would have filled in.
            yield from self.perform([argv[0], "init", "-reconfigure"], env, folder, locks)
            return (yield from self.perform(argv, env, folder, locks))

    def _directory_unchanged(self) -> bool:
        run, access = self.run, self.access
        found = run.directory and workdir.backend_in(run.directory, run.data_dir)
        return found == (access.type, access.config)


def learn_version(run: Run, access: Access, deadline: Callable[[], float]) -> Task[None]:
    """Fill in ``run.version``, asking each executable only once."""
    try:
        key = access.executable, os.stat(access.executable).st_ctime
    except OSError:
        return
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


def _environment(access: Access) -> dict[str, str]:
    # `-lock=false` in TF_CLI_ARGS would fake a free lock, and a log would hold secrets.
    dropped = ("TF_CLI_ARGS", "TF_DATA_DIR", "TF_LOG", "TF_TEMP_LOG", "TF_PLUGIN_CACHE_DIR")
    kept = {name: it for name, it in access.environ.items() if not name.startswith(dropped)}
    return kept | {"CHECKPOINT_DISABLE": "1", "TF_INPUT": "0", HELPER: str(os.getpid())}


def _lay_out(folder: str, access: Access) -> None:
    """What ``init`` would leave. The engine mends the hash when it finds the settings equal."""
    kind, config = access.type, access.config
    block = {"cloud": config} if kind == "cloud" else {"backend": {kind: config}}
    os.mkdir(os.path.join(folder, ".terraform"))
    for name, content in (
        ("backend.tf.json", {"terraform": block}),
        (".terraform/terraform.tfstate", _saved(kind, config)),
    ):
        with open(os.path.join(folder, name), "w") as file:
            json.dump(content, file)


def _saved(kind: str, config: Any) -> dict[str, Any]:
    return {"version": 3, "backend": {"type": kind, "config": config, "hash": 0}}

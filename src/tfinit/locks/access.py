"""The way to a run's lock: from the engine itself while it lives, and later from its record."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tfinit.locks import backends
from tfinit.locks.client import Access
from tfinit.runs import names, workdir
from tfinit.runs.run import Run


def for_engine(run: Run, environ: Mapping[str, str], plan_file: str | None) -> Access | None:
    """Read ``run.directory``, and note in ``run`` where its state is."""
    if not (directory := run.directory):
        return None
    run.data_dir = environ.get("TF_DATA_DIR") or None
    run.workspace = workdir.workspace_in(directory, environ)
    backend = workdir.backend_in(directory, run.data_dir)
    if plan_file:
        saved = workdir.backend_in_plan(plan_file, directory)
        run.backend_guessed = saved is None
        backend, run.workspace = saved or (backend, run.workspace)
    if not backend:
        return None
    access = Access(run.executable, workdir.anchor_paths(environ, directory), *backend)
    run.backend = backends.address_of(access.type, access.settings)
    return access


def for_record(run: Run, environ: Mapping[str, str], globs: tuple[str, ...]) -> Access | None:
    """The record's address with our credentials. None if the address cannot be made whole."""
    if run.backend is None:
        return None
    kind, recorded, _ = run.backend
    executable = run.executable
    if not (names.is_engine(executable, globs) and os.access(executable, os.X_OK)):
        name = names.family(executable) or os.path.basename(executable)
        executable = shutil.which(name, path=environ.get("PATH")) or name

    here = "/"
    with suppress(OSError):
        here = os.getcwd()
    env = workdir.anchor_paths(environ, here)
    config: dict[str, Any] = {}
    # A directory that is initialised for the same address has what -backend-config gave it.
    wanted = {name: value for name, value in recorded.items() if not name.isupper()}
    for directory, data_dir in ((run.directory, run.data_dir), (here, env.get("TF_DATA_DIR"))):
        found = workdir.backend_in(directory, data_dir) if directory else None
        if found and backends.address_of(*found)[:2] == (kind, wanted):
            config = dict(found.config)

    ours = backends.address_of(kind, env | config).settings
    for name in backends.address_names(kind):
        settings, value = env if name.isupper() else config, recorded.get(name)
        if value == ours.get(name) or _is_lost_file(name, value):
            continue
        if backends.HIDDEN in str(value):
            return None
        if value is None:
            del settings[name]  # probing the wrong server would say "free"
        else:
            settings[name] = value if settings is config else str(value)
    return Access(executable, env, kind, config)


def _is_lost_file(name: str, value: Any) -> bool:
    """A kubeconfig, say, that went with the old checkout: ours has to do."""
    paths = value if isinstance(value, list) else [value]
    return bool(value) and workdir.names_a_path(name) and not any(map(_exists, paths))


def _exists(path: Any) -> bool:
    return os.path.exists(os.path.expanduser(str(path)))

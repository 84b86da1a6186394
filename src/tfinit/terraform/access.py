"""The way to a run's lock: from the engine itself while it lives, and later from its record."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tfinit.core import backends
from tfinit.core.run import Backend, Run
from tfinit.locks.client import Access
from tfinit.terraform import marks, names, workdir
from tfinit.terraform.local_files import expand

_KUBECONFIG = {"config_path", "config_paths", "KUBE_CONFIG_PATH", "KUBE_CONFIG_PATHS"}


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
    run.backend = backends.address_of(access.type, access.settings)._replace(marks=marks.of(access))
    return _aimed(access, run, run.backend)


def refreshed(run: Run, access: Access) -> Access | None:
    """For just before a probe, since files change under a run. None: do not probe."""
    if not run.backend or not run.backend.marks:
        return access
    theirs = run.backend.marks
    doubt = marks.doubt(theirs, marks.of(access, theirs.get("salt")))
    return None if doubt is None else access._replace(doubt=doubt)


def for_record(run: Run, environ: Mapping[str, str], globs: tuple[str, ...]) -> Access | None:
    """The record's address with our credentials. None if that may lead to another state."""
    if (backend := run.backend) is None:
        return None
    if backend.type == "oci" and "region" not in backend.settings:
        return None
    executable = run.executable
    if not (names.is_engine(executable, globs) and os.access(executable, os.X_OK)):
        name = names.family(executable) or os.path.basename(executable)
        executable = shutil.which(name, path=environ.get("PATH")) or name

    here = "/"
    with suppress(OSError):
        here = os.getcwd()
    env = workdir.anchor_paths(environ, here)
    ways: list[Access | None] = []
    for config, is_the_runs in _configs(run, backend, here, env.get("TF_DATA_DIR")):
        access = _readdressed(
            Access(executable, env, backend.type, config, from_record=True), backend
        )
        if access and (backend.marks or _needs_no_marks(access, backend, is_the_runs)):
            # Our own kubeconfig may have the run's cluster under another name.
            aims = backend, backend._replace(marks={})
            ways += [refreshed(run, _aimed(access, run, it)) for it in aims]
    return min(filter(None, ways), key=lambda it: bool(it.doubt), default=None)


def why_none(run: Run) -> str:
    """What to say when there is no way to a run's lock."""
    kind = run.backend and run.backend.type
    if kind == "kubernetes":
        return "no kubeconfig or service account here is shown to lead to the run's cluster"
    if kind == "oci":
        return "the backend block names no region, so the run's is not known"
    return (
        "the address here is not shown to be the run's: its query, headers, user name or "
        "profile's endpoint differ or are missing, and a record does not keep them"
    )


def _configs(
    run: Run, backend: Backend, here: str, data_dir: str | None
) -> Iterator[tuple[dict[str, Any], bool]]:
    """What -backend-config gave a directory with this address, and whether the run saw it."""
    known = backends.recorded_names(backend)
    wanted = {name: it for name, it in backend.settings.items() if not name.isupper()}
    for place in ((here, data_dir), (run.directory, run.data_dir)):
        directory, data_dir = place
        if not directory or not (found := workdir.backend_in(directory, data_dir)):
            continue
        kind, address = found.type, _address_as_in(backend, found.config)
        if (kind, {k: v for k, v in address.items() if k in known}) == (backend.type, wanted):
            # Every pod has a /workspace, so the path alone does not make it the run's.
            is_old = workdir.initialised_before(directory, data_dir, run.started)
            yield found.config, is_old and place == (run.directory, run.data_dir)
    yield {}, False


def _address_as_in(backend: Backend, settings: Mapping[str, Any]) -> dict[str, Any]:
    """As that record would have it: format 1 left out every empty setting."""
    address = backends.address_of(backend.type, settings).settings
    return {name: value for name, value in address.items() if backend.marks or value != ""}


def _readdressed(access: Access, backend: Backend) -> Access | None:
    """With the recorded address in place of ours. None if we lack a part that is hidden there."""
    env, config = dict(access.environ), dict(access.config)
    ours = _address_as_in(backend, access.settings)
    lost = _lost_files(backend, env)
    for name in backends.recorded_names(backend):
        settings, value = env if name.isupper() else config, backend.settings.get(name)
        if value == ours.get(name) or name in lost:
            continue
        if backends.HIDDEN in str(value):
            return None
        if value is None:
            del settings[name]  # probing the wrong server would say "free"
        else:
            settings[name] = value if settings is config else str(value)
    return access._replace(environ=env, config=config)


def _needs_no_marks(access: Access, backend: Backend, is_the_runs: bool) -> bool:
    """Format 1 has none, so only the run's own files can supply what its record left out."""
    if _lost_files(backend, access.environ) & _KUBECONFIG:
        return False
    hidden = backends.hidden_parts(access.type, access.settings).keys() - {"username"}
    return not hidden or (is_the_runs and not any(map(str.isupper, hidden)))


def _lost_files(backend: Backend, environ: Mapping[str, str]) -> set[str]:
    """The settings whose files went with the old checkout: ours have to do."""
    lost = set()
    for name, value in backend.settings.items():
        paths = value if isinstance(value, list) else str(value).split(":")
        found = any(os.path.exists(expand(str(path), environ)) for path in paths)
        if value and workdir.names_a_path(name) and not found:
            lost |= _KUBECONFIG if name in _KUBECONFIG else {name}
    return lost


def _aimed(access: Access, run: Run, backend: Backend) -> Access:
    """At the one context or workspace that the run used."""
    if context := backend.marks.get("context"):
        return access._replace(environ={**access.environ, "KUBE_CTX": context})
    chosen = access.config.get("workspaces")
    if access.type == "cloud" and isinstance(chosen, dict) and isinstance(chosen.get("tags"), dict):
        # From Terraform 1.10 on, tags are saved with their type, in a form that no block takes.
        chosen = {"name": run.workspace} | {k: v for k, v in chosen.items() if k != "tags"}
        return access._replace(config={**access.config, "workspaces": chosen})
    return access

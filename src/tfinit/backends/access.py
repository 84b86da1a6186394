"""The way to a run's lock: from the engine itself while it lives, and later from its record."""

import os
import pwd
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from tfinit.backends import base as backends
from tfinit.backends import fingerprints as marks
from tfinit.backends import workdir
from tfinit.backends.base import Access
from tfinit.core.invocation import Invocation
from tfinit.core.process import Launch
from tfinit.core.run import Backend, Run
from tfinit.engines import names
from tfinit.system.portable import attempt

LOCATED = (
    *("who", "directory", "data_dir", "workspace", "backend"),
    *("backend_guessed", "adds_nothing", "replaces_taint"),
)
OWN = ("executable", "directory", "data_dir", "backend")
Own = tuple[Run, Access | None]
_KUBECONFIG = {"config_path", "config_paths", "KUBE_CONFIG_PATH", "KUBE_CONFIG_PATHS"}


def for_engine(run: Run, launch: Launch, asked: Invocation) -> tuple[Run, Access | None]:
    """The run with the ``LOCATED`` fields read from its directory, and the way to its lock."""
    directory, environ = run.directory, launch.environ
    # It may or may not have obeyed -chdir yet; the sighting settles that.
    if directory and asked.chdir and os.path.isdir(os.path.join(directory, asked.chdir)):
        directory = os.path.realpath(os.path.join(directory, asked.chdir))
    run = run._replace(who=_who(launch), directory=directory, backend=None)
    if not directory or environ is None:
        return run, None
    data_dir = environ.get("TF_DATA_DIR") or None
    configured = workdir.backend_in(directory, data_dir)
    run = run._replace(data_dir=data_dir, workspace=workdir.workspace_in(directory, environ))
    run = run._replace(backend_guessed=bool(asked.plan_file))
    if asked.plan_file and (plan := workdir.plan_in(directory, asked.plan_file)):
        configured = plan.backend, plan.config
        run = run._replace(workspace=plan.workspace, backend_guessed=False)
        run = run._replace(adds_nothing=plan.adds_nothing, replaces_taint=plan.replaces_taint)
    if not configured:
        return run, None
    if configured[0] == "local" and asked.state_file:
        configured = "local", {**configured[1], "path": os.path.join(directory, asked.state_file)}
    access = Access(run.executable, workdir.anchor_paths(environ, directory), *configured)
    backend = backends.address_of(access.type, access.settings)._replace(marks=marks.of(access))
    return run._replace(backend=backend), _aimed(access, run, backend)


def here(executable: str, asked: Invocation, environ: Mapping[str, str]) -> Own:
    """For an engine that is about to be started in our directory."""
    run = Run(0, 0, executable, asked.operation, 0, asked.locking, directory=attempt(os.getcwd))
    run = run._replace(adds_nothing=asked.operation == "apply" and not asked.creates)
    return for_engine(run, Launch([executable], dict(environ), os.getuid()), asked)


def with_own_settings(run: Run, own: Own | None) -> Own:
    """For a record that anybody may have written. It chooses no program, directory or address."""
    untracked = run.untracked and run.untracked._replace(imports=None)
    run = run._replace(untracked=untracked, executable=run.program, directory=None, data_dir=None)
    ours, access = own or (run, None)
    if not (access and run.backend and ours.backend) or ours.backend_guessed:
        return run, None
    if (run.backend.type, run.workspace) != (ours.backend.type, ours.workspace):
        return run, None
    if run._replace(directory=ours.directory).state_address != ours.state_address:
        return run, None
    if not backends.covers(ours.backend, run.backend):
        return run, None
    theirs = run.backend.marks
    doubt = marks.doubt(theirs, marks.of(access, theirs.get("salt")))
    if doubt is None or run.backend.settings != ours.backend.settings:
        doubt = "its backend's settings differ from ours, so this may be another state"
    run = run._replace(**{name: getattr(ours, name) for name in OWN})
    return run, access._replace(doubt=doubt, from_record=True)


def _who(launch: Launch) -> tuple[str, ...]:
    try:
        users = [pwd.getpwuid(launch.uid).pw_name]
    except KeyError:
        users = [(launch.environ or {}).get("USER", ""), ""]
    return tuple(f"{user}@{os.uname().nodename}" for user in users)


def refreshed(run: Run, access: Access) -> Access | None:
    """For just before a probe, since files change under a run. None: do not probe."""
    if not run.backend:
        return access
    theirs = run.backend.marks
    doubt = marks.doubt(theirs, marks.of(access, theirs.get("salt")))
    return None if doubt is None else access._replace(doubt=doubt)


def for_record(
    run: Run, environ: Mapping[str, str], globs: tuple[str, ...], here: str | None = None
) -> Access | None:
    """The record's address with our credentials. None if that may lead to another state.

    ``here`` is our own engine's directory, if that is not the current one.
    """
    backend = run.backend
    if not backend or (backend.type == "oci" and "region" not in backend.settings):
        return None
    executable = run.executable
    if not (names.is_engine(executable, globs) and os.access(executable, os.X_OK)):
        name = names.family(executable) or os.path.basename(executable)
        executable = shutil.which(name, path=environ.get("PATH")) or name

    here = here or attempt(os.getcwd) or "/"
    env = workdir.anchor_paths(environ, here)
    ways: list[Access | None] = []
    for config in _configs(run, backend, (here, env.get("TF_DATA_DIR"))):
        ours = Access(executable, env, backend.type, config, from_record=True)
        if access := _readdressed(ours, backend):
            # Our own kubeconfig may have the run's cluster under another name.
            aims = backend, backend._replace(marks={})
            ways += [refreshed(run, _aimed(access, run, aim)) for aim in aims]
    return min(filter(None, ways), key=lambda way: bool(way.doubt), default=None)


def is_same_state(theirs: Run, own: Own) -> bool:
    """Two clusters or servers can each have a state at one address. In doubt, it is the same."""
    ours, access = own
    if not (theirs.backend and ours.backend) or theirs.state_address != ours.state_address:
        return False
    if backends.servers(theirs.backend) != backends.servers(ours.backend):
        return False
    recorded = theirs.backend.marks
    found = marks.of(access, recorded.get("salt")) if access else {}
    known = {"cluster", "database"} & recorded.keys() & found.keys()
    return all(recorded[name] == found[name] for name in known)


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


def _configs(run: Run, backend: Backend, ours: tuple[str, str | None]) -> Iterator[dict[str, Any]]:
    """What -backend-config gave a directory with this address."""
    wanted = {name: value for name, value in backend.settings.items() if not name.isupper()}
    for directory, data_dir in (ours, (run.directory, run.data_dir)):
        found = workdir.backend_in(directory, data_dir) if directory else None
        if found and backends.address_of(*found) == Backend(backend.type, wanted):
            yield found[1]
    yield {}


def _readdressed(access: Access, backend: Backend) -> Access | None:
    """With the recorded address in place of ours. None if we lack a part that is hidden there."""
    env, config = dict(access.environ), dict(access.config)
    ours = backends.address_of(backend.type, access.settings).settings
    lost = _lost_files(backend, env)
    for name in backends.recorded_names(backend.type):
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


def _lost_files(backend: Backend, environ: Mapping[str, str]) -> set[str]:
    """The settings whose files went with the old checkout: ours have to do."""
    lost = set()
    for name, value in backend.settings.items():
        paths = value if isinstance(value, list) else str(value).split(":")
        found = any(os.path.exists(workdir.expand(str(path), environ)) for path in paths)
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

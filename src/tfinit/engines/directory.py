"""What an engine's directory says about its run: its backend, and a state that was not uploaded."""

import os
import pwd
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from tfinit import backends
from tfinit.backends import variables, workdir
from tfinit.backends.access import Access, Located
from tfinit.core.invocation import Invocation
from tfinit.core.process import Launch
from tfinit.core.run import Run
from tfinit.system.files import read_small
from tfinit.system.posix import attempt

# The fields of a run that ``locate`` fills in.
LOCATED = "who directory data_dir workspace backend backend_guessed adds_nothing replaces_taint"
LOCATED += " variables parallelism"


def locate(run: Run, launch: Launch, asked: Invocation) -> Located:
    directory, environ = run.directory, launch.environ
    # It may not have obeyed -chdir yet. This guess is checked when the engine is first sighted.
    if directory and asked.chdir and os.path.isdir(os.path.join(directory, asked.chdir)):
        directory = os.path.realpath(os.path.join(directory, asked.chdir))
    run = run._replace(who=_who(launch), directory=directory, backend=None)
    if not directory or environ is None:
        return Located(run, None)
    data_dir = environ.get("TF_DATA_DIR") or None
    configured = workdir.backend_in(directory, data_dir)
    selected = _workspace_in(directory, environ)
    run = run._replace(data_dir=data_dir, workspace=asked.workspace or selected)
    run = run._replace(backend_guessed=bool(asked.plan_file))
    run = run._replace(variables=variables.names_in(asked.variables), parallelism=asked.parallelism)
    if asked.plan_file:
        from tfinit.engines import planfile

        with suppress(ValueError):
            plan = planfile.read(os.path.join(directory, asked.plan_file))
            configured = workdir.configured(plan.backend, plan.config, directory)
            run = run._replace(workspace=plan.workspace, backend_guessed=False)
            run = run._replace(adds_nothing=plan.adds_nothing, replaces_taint=plan.replaces_taint)
            run = run._replace(variables=plan.variables)
    if not configured:
        return Located(run, None)
    kind, config = backends.named(configured[0]), configured[1]
    if kind.obeys_state_option and asked.state_file:
        config["path"] = os.path.join(directory, asked.state_file)
    access = Access(run.executable, workdir.anchor_paths(environ, directory), *configured)
    access = access._replace(variables=variables.read(asked.variables, directory))
    fingerprint = kind.fingerprint_of(access) | variables.for_record(access.variables)
    backend = backends.of(access.type, access.settings, fingerprint)
    access = kind.aimed(access, run.workspace, backend.fingerprint)
    return Located(run._replace(backend=backend), access)


def locate_here(executable: str, asked: Invocation, environ: Mapping[str, str]) -> Located:
    """For an engine that is about to be started in our directory."""
    run = Run(0, 0, executable, asked.operation, 0, asked.locking, directory=attempt(os.getcwd))
    run = run._replace(adds_nothing=asked.operation == "apply" and not asked.creates)
    return locate(run, Launch([executable], dict(environ), os.getuid()), asked)


def declares_variables(directory: str) -> bool:
    try:
        names = [name for name in os.listdir(directory) if re.search(r"\.(tf|tofu)\b", name)]
        return any(b"variable" in read_small(os.path.join(directory, name)) for name in names)
    except OSError:
        return True


def failed_upload(run: Run, since: float) -> str | None:
    """The ``errored.tfstate`` that this run wrote. Raises OSError if we cannot tell."""
    if run.succeeded:
        return None
    if not run.directory:
        raise FileNotFoundError
    path = os.path.join(run.directory, "errored.tfstate")
    try:
        file = os.stat(path)
    except FileNotFoundError:
        os.stat(run.directory)  # it may have been removed with the file in it
        return None
    return path if stat.S_ISREG(file.st_mode) and file.st_mtime >= since else None


def is_read_only(run: Run) -> bool:
    directory = run.directory or ""
    return os.path.isdir(directory) and not os.access(directory, os.W_OK)


def _workspace_in(directory: str, environ: Mapping[str, str]) -> str:
    path = workdir.data_path(directory, environ.get("TF_DATA_DIR"), "environment")
    selected = environ.get("TF_WORKSPACE") or os.fsdecode(attempt(read_small, path) or b"").strip()
    return selected or "default"


def _who(launch: Launch) -> tuple[str, ...]:
    try:
        users = [pwd.getpwuid(launch.uid).pw_name]
    except KeyError:
        users = [(launch.environ or {}).get("USER", ""), ""]
    return tuple(f"{user}@{os.uname().nodename}" for user in users)

"""Reading an engine's files while they are still there: its directory, and those that it names."""

import json
import os
import re
import stat
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfinit.core.run import Run
from tfinit.system.files import read_small
from tfinit.system.portable import attempt

if TYPE_CHECKING:
    from tfinit.engines.planfile import Plan

LARGEST = 16 << 20  # a kubeconfig with hundreds of clusters passes 1 MiB
_NAMES_A_PATH = re.compile(
    r"(.*_(files?|paths?|dir|bundle|cacert|capath|client_cert|client_key)|.*credentials|kubeconfig)",
    re.IGNORECASE,
)

# A backend's type and settings, as ``init`` left them. With credentials, so it stays in memory.
Configured = tuple[str, dict[str, Any]]


def data_path(directory: str, data_dir: str | None, *inside: str) -> str:
    return os.path.join(directory, data_dir or ".terraform", *inside)


def backend_in(directory: str, data_dir: str | None) -> Configured | None:
    """None if we cannot tell."""
    try:
        saved = json.loads(read_small(data_path(directory, data_dir, "terraform.tfstate")))
        if saved.get("state_store"):
            return "state_store", {}
        backend = saved.get("backend") or {"type": "local"}
        return _configured(backend["type"], backend.get("config") or {}, directory)
    except FileNotFoundError:
        return ("local", {}) if os.path.isdir(directory) else None
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return None


def plan_in(directory: str, path: str) -> "Plan | None":
    """None if it cannot be read."""
    from tfinit.engines import planfile

    path = os.path.join(directory, path)
    try:
        plan = planfile.read(path if os.path.isfile(path) else "")
    except ValueError:
        return None
    return plan._replace(config=_configured(plan.backend, plan.config, directory)[1])


def _configured(kind: str, config: dict[str, Any], directory: str) -> Configured:
    return str(kind), anchor_paths(_without_nulls(config), directory)


def workspace_in(directory: str, environ: Mapping[str, str]) -> str:
    path = data_path(directory, environ.get("TF_DATA_DIR"), "environment")
    selected = environ.get("TF_WORKSPACE") or os.fsdecode(attempt(read_small, path) or b"").strip()
    return selected or "default"


def names_a_path(name: str) -> bool:
    return bool(_NAMES_A_PATH.fullmatch(name))


def anchor_paths(settings: Mapping[str, Any], directory: str) -> dict[str, Any]:
    """Make relative paths absolute, since a probe runs elsewhere."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if value and isinstance(value, str) and os.path.exists(os.path.join(directory, value)):
            return os.path.join(directory, value)
        return value

    anchored = {name: anchor(value) for name, value in settings.items() if names_a_path(name)}
    if isinstance(paths := settings.get("KUBE_CONFIG_PATHS"), str):
        anchored["KUBE_CONFIG_PATHS"] = ":".join(anchor(paths.split(":")))
    return {**settings, **anchored}


def expand(path: str, environ: Mapping[str, str]) -> str:
    """``~`` is the engine's home, which need not be ours."""
    home = environ.get("HOME")
    return home + path[1:] if home and path.startswith("~/") else os.path.expanduser(path)


def text_of(path: str) -> str:
    """Empty if it cannot be read. A pipe is left alone: what we read, the engine would miss."""
    data = attempt(read_small, path, LARGEST) if os.path.isfile(path) else None
    return (data or b"").decode("utf-8-sig", "replace")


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


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

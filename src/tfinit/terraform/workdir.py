"""Reading an engine's directory while it is still there: backend, workspace, failed upload."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tfinit.core.run import Run
from tfinit.system.files import read_small, replacing

_NAMES_A_PATH = re.compile(
    r"(.*_(files?|paths?|dir|bundle|cacert|capath|client_cert|client_key)|.*credentials|kubeconfig)",
    re.IGNORECASE,
)


class Configured(NamedTuple):
    """A backend as ``init`` left it. It can hold credentials, so it stays in memory."""

    type: str
    config: dict[str, Any]


def data_path(directory: str, data_dir: str | None, *inside: str) -> str:
    return os.path.join(directory, data_dir or ".terraform", *inside)


def backend_in(directory: str, data_dir: str | None) -> Configured | None:
    """None if we cannot tell."""
    try:
        saved = json.loads(read_small(data_path(directory, data_dir, "terraform.tfstate")))
        if saved.get("state_store"):
            return Configured("state_store", {})
        backend = saved.get("backend") or {"type": "local"}
        return configured(backend["type"], backend.get("config") or {}, directory)
    except FileNotFoundError:
        return Configured("local", {}) if os.path.isdir(directory) else None
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return None


def initialised_before(directory: str, data_dir: str | None, when: float) -> bool:
    try:
        return os.stat(data_path(directory, data_dir, "terraform.tfstate")).st_mtime <= when
    except OSError:
        return False


def backend_in_plan(path: str, directory: str) -> tuple[Configured, str] | None:
    from tfinit.terraform import planfile

    try:
        path = os.path.join(directory, path)
        kind, config, workspace = planfile.backend_of(path if os.path.isfile(path) else "")
    except ValueError:
        return None
    return configured(kind, config, directory), workspace


def configured(kind: str, config: dict[str, Any], directory: str) -> Configured:
    return Configured(str(kind), anchor_paths(_without_nulls(config), directory))


def workspace_in(directory: str, environ: Mapping[str, str]) -> str:
    selected = environ.get("TF_WORKSPACE")
    with suppress(OSError):
        path = data_path(directory, environ.get("TF_DATA_DIR"), "environment")
        selected = selected or os.fsdecode(read_small(path)).strip()
    return selected or "default"


def names_a_path(name: str) -> bool:
    return bool(_NAMES_A_PATH.fullmatch(name))


def anchor_paths(settings: Mapping[str, Any], directory: str) -> dict[str, Any]:
    """Make relative paths absolute, since a probe runs elsewhere."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if value and isinstance(value, str):
            path = os.path.join(directory, value)
            return path if os.path.exists(path) else value
        return value

    anchored = {name: anchor(it) if names_a_path(name) else it for name, it in settings.items()}
    if isinstance(paths := settings.get("KUBE_CONFIG_PATHS"), str):
        anchored["KUBE_CONFIG_PATHS"] = ":".join(anchor(paths.split(":")))
    return anchored


def declares_variables(directory: str) -> bool:
    try:
        names = [name for name in os.listdir(directory) if re.search(r"\.(tf|tofu)\b", name)]
        return any(b"variable" in read_small(os.path.join(directory, name)) for name in names)
    except OSError:
        return True


def failed_upload(run: Run, since: float) -> str | None:
    """The ``errored.tfstate`` that this run wrote."""
    if run.directory and not run.succeeded:
        path = os.path.join(run.directory, "errored.tfstate")
        with suppress(OSError):
            if os.path.isfile(path) and os.stat(path).st_mtime >= since:
                return path
    return None


def rescue(source: str, run: Run, state_dir: str) -> str:
    """Copy a state that was not uploaded to where it outlives the directory."""
    target = os.path.join(state_dir, "rescued", f"{int(run.started)}-{run.key}.tfstate")
    with open(source, "rb") as state, replacing(target) as copy:
        shutil.copyfileobj(state, copy)
    return target


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

"""The backend's settings as ``init`` left them in a directory, and the files that they name."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from tfinit.system.files import read_small
from tfinit.system.posix import attempt

LARGEST = 16 << 20  # a kubeconfig with hundreds of clusters passes 1 MiB
_PATH_ENDINGS = r"files?|paths?|dir|bundle|cacert|capath|client_cert|client_key"
_NAMES_A_PATH = re.compile(rf"(?i).*_({_PATH_ENDINGS})|.*credentials|kubeconfig")

# A backend's type and settings. They can hold credentials, so they stay in memory.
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
        return configured(backend["type"], backend.get("config") or {}, directory)
    except FileNotFoundError:
        return ("local", {}) if os.path.isdir(directory) else None
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return None


def configured(kind: str, config: dict[str, Any], directory: str) -> Configured:
    return str(kind), anchor_paths(_without_nulls(config), directory)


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
    for name in anchored:
        if name.endswith("_PATHS"):
            anchored[name] = ":".join(anchor(str(settings[name]).split(":")))
    return {**settings, **anchored}


def expand(path: str, environ: Mapping[str, str]) -> str:
    """``~`` is the engine's home, which need not be ours."""
    home = environ.get("HOME")
    return home + path[1:] if home and path.startswith("~/") else os.path.expanduser(path)


def text_of(path: str) -> str:
    """Empty if it cannot be read. A pipe is left alone, or the engine would miss what we read."""
    data = attempt(read_small, path, LARGEST) if os.path.isfile(path) else None
    return (data or b"").decode("utf-8-sig", "replace")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

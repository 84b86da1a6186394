"""Reading the files that an engine's settings name, as that engine would find them."""

import os
from collections.abc import Mapping

from tfinit.system.files import read_small

LARGEST = 16 << 20  # a kubeconfig with hundreds of clusters passes 1 MiB


def expand(path: str, environ: Mapping[str, str]) -> str:
    """``~`` is the engine's home, which need not be ours."""
    home = environ.get("HOME")
    return home + path[1:] if home and path.startswith("~/") else os.path.expanduser(path)


def text_of(path: str) -> str:
    """Empty if it cannot be read. A pipe is left alone: what we read, the engine would miss."""
    try:
        data = read_small(path, LARGEST) if os.path.isfile(path) else b""
    except OSError:
        return ""
    return data.decode("utf-8-sig", "replace")

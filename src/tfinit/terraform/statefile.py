"""Which objects a state has. The rest of it, secrets included, is dropped at once."""

import json
import os
import re

from tfinit.core.address import Instance
from tfinit.core.backends import Access
from tfinit.core.journal import Objects
from tfinit.core.run import Run
from tfinit.system.files import read_small

LARGEST = 128 << 20


def objects_in(text: str) -> Objects | None:
    """None unless it is a state in the clear, or empty. Warnings may surround it."""
    if not (start := re.search(r"(?m)^\{", text)):
        return None if text.strip() else {}
    try:
        state = json.JSONDecoder().raw_decode(text, start.start())[0]
        found: dict[Instance, str | None] = {}
        for resource in state["resources"]:
            for one in resource["instances"] if resource["mode"] == "managed" else ():
                parts = resource.get("module", ""), resource["type"], resource["name"]
                saved = (one.get("attributes") or one.get("attributes_flat") or {}).get("id")
                if not one.get("deposed"):
                    found[Instance(*parts, one.get("index_key"))] = saved and str(saved)
        return found if state["version"] == 4 else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def local_objects(run: Run, access: Access) -> Objects | None:
    path = access.get("path") or "terraform.tfstate"
    if run.workspace != "default":
        folder = access.get("workspace_dir") or "terraform.tfstate.d"
        path = os.path.join(folder, run.workspace, "terraform.tfstate")
    if not run.directory or not os.path.isdir(run.directory):
        return None
    try:
        data = read_small(os.path.join(run.directory, path), LARGEST)
    except FileNotFoundError:
        return {}
    return objects_in(data.decode(errors="replace"))

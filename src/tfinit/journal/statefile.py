"""Which objects a state has. The rest of it, secrets included, is dropped at once."""

import json
import os
import re
from typing import NamedTuple

from tfinit.backends.base import Access
from tfinit.core.address import Instance
from tfinit.core.run import Run
from tfinit.journal.compare import Objects, Saved
from tfinit.system.files import read_small

LARGEST = 128 << 20


class Snapshot(NamedTuple):
    objects: Objects = {}
    serial: int = -1

    def includes(self, other: "Snapshot") -> bool:
        """Whether that state has been pushed into this one."""
        saved = {(at, one.id) for at, one in self.objects.items()}
        theirs = {(at, one.id) for at, one in other.objects.items()}
        return self.serial >= other.serial and saved >= theirs


def parse(text: str) -> Snapshot | None:
    """None unless it is a state in the clear, or empty. Warnings may surround it."""
    if not (start := re.search(r"(?m)^\{", text)):
        return None if text.strip() else Snapshot()
    try:
        state = json.JSONDecoder().raw_decode(text, start.start())[0]
        found: dict[Instance, Saved] = {}
        for resource in state["resources"]:
            for one in resource["instances"] if resource["mode"] == "managed" else ():
                parts = resource.get("module", ""), resource["type"], resource["name"]
                saved = (one.get("attributes") or one.get("attributes_flat") or {}).get("id")
                if not one.get("deposed"):
                    is_tainted = one.get("status") == "tainted"
                    found[Instance(*parts, one.get("index_key"))] = Saved(
                        saved and str(saved), is_tainted
                    )
        return Snapshot(found, int(state["serial"])) if state["version"] == 4 else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def read(path: str) -> Snapshot | None:
    return parse(read_small(path, LARGEST).decode(errors="replace"))


def read_local(run: Run, access: Access) -> Snapshot | None:
    path = access.get("path") or "terraform.tfstate"
    if run.workspace != "default":
        folder = access.get("workspace_dir") or "terraform.tfstate.d"
        path = os.path.join(folder, run.workspace, "terraform.tfstate")
    if not run.directory or not os.path.isdir(run.directory):
        return None
    try:
        return read(os.path.join(run.directory, path))
    except FileNotFoundError:
        return Snapshot()

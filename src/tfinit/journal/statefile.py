"""Which objects a state has. The rest of it, secrets included, is dropped at once."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from tfinit.core.address import Instance


class Saved(NamedTuple):
    """An object in a state."""

    id: str | None
    tainted: bool = False


Objects = Mapping[Instance, Saved]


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
                    instance = Instance(*parts, one.get("index_key"))
                    found[instance] = Saved(saved and str(saved), is_tainted)
        return Snapshot(found, int(state["serial"])) if state["version"] == 4 else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None

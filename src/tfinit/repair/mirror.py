"""A stand-in for a checkout, in which some blocks have their instances spelled out.

`import` fails outright if any block's `count` or `for_each` depends on a resource that is not made
yet, though a plan copes with that. So an override gives those blocks the instances that the plan
has. It must never lie in the real checkout, where an apply could find it.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from tfinit.core import address
from tfinit.system import attempt

_UNKNOWN = re.compile(r"Invalid (count|for_each) argument\s+on (.+) line \d+, in ([^:\n]+):")


class Block(NamedTuple):
    folder: str
    labels: tuple[str, ...]  # such as resource, its type and its name
    argument: str

    def instances(self, planned: Collection[str]) -> int | str:
        """One module's files can serve several calls, so these are the keys in all of them."""
        name = re.escape(".".join(self.labels[self.labels[0] == "resource" :]))
        found = (re.findall(rf"(?:^|\.){name}\[({address.KEY})\]", at) for at in planned)
        keys = sorted({key for some in found for key in some})
        if self.argument == "count":
            return max((int(key) + 1 for key in keys if key.isdecimal()), default=0)
        listed = ", ".join(key for key in keys if not key.isdecimal())
        # Only the keys are known, and this is a value of any type that is unknown until an apply.
        return f"${{{{ for key in [{listed}] : key => jsondecode(timestamp()) }}}}"


def blocks_named_in(output: str, directory: str, root: str) -> set[Block]:
    """By the errors of an engine that ran in ``directory``, or in its mirror below ``root``."""
    found = set()
    for argument, file, where in _UNKNOWN.findall(output):
        path = os.path.normpath(os.path.join(root + directory, file)).removeprefix(root)
        labels = tuple(re.findall(r'[^\s".]+', where))
        if len(labels) == (2 if labels[0] == "module" else 3):
            found.add(Block(os.path.dirname(path), labels, argument))
    return found


def make(root: str, directory: str, blocks: Collection[Block], planned: Collection[str]) -> None:
    """Below ``root``, each path leads to the real file, so that relative paths mean the same."""
    overrides: dict[str, dict[str, Any]] = {directory: {}}
    for block in blocks:
        place = overrides.setdefault(block.folder, {})
        for label in block.labels:
            place = place.setdefault(label, {})
        place[block.argument] = block.instances(planned)
    for folder, override in overrides.items():
        os.makedirs(root + folder, exist_ok=True)
        with open(f"{root}{folder}/~_override.tf.json", "x") as file:
            json.dump(override, file)
    for mirrored, _, _ in list(os.walk(root)):
        real = mirrored.removeprefix(root) or "/"
        for name in attempt(os.listdir, real) or ():
            with suppress(FileExistsError):
                os.symlink(os.path.join(real, name), os.path.join(mirrored, name))

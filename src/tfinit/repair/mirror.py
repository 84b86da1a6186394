"""A stand-in for a checkout, in which some blocks have no instances.

`import` fails outright if any block's `count` or `for_each` depends on a resource that is not made
yet, though a plan copes with that. Those blocks have no bearing on the object to import, so an
override empties them. It must never lie in the real checkout, where an apply could find it.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from tfinit.core.address import split, without_keys
from tfinit.system import attempt

_UNKNOWN = re.compile(r"Invalid (count|for_each) argument\s+on (.+) line \d+, in ([^:\n]+):")


class Block(NamedTuple):
    folder: str
    labels: tuple[str, ...]  # such as resource, its type and its name
    argument: str

    def may_hold(self, address: str) -> bool:
        instance, modules = split(address), without_keys(address).split(".")[1:-2:2]
        is_its_module = self.labels[0] == "module" and self.labels[1] in modules
        return is_its_module or self.labels == ("resource", instance.type, instance.name)


def blocks_named_in(output: str, directory: str, root: str) -> set[Block]:
    """By the errors of an engine that ran in ``directory``, or in its mirror below ``root``."""
    found = set()
    for argument, file, where in _UNKNOWN.findall(output):
        path = os.path.normpath(os.path.join(root + directory, file)).removeprefix(root)
        labels = tuple(re.findall(r'[^\s".]+', where))
        if len(labels) == (2 if labels[0] == "module" else 3):
            found.add(Block(os.path.dirname(path), labels, argument))
    return found


def make(root: str, directory: str, blocks: Collection[Block]) -> None:
    """Below ``root``, each path leads to the real file, so that relative paths mean the same."""
    overrides: dict[str, dict[str, Any]] = {directory: {}}
    for block in blocks:
        place = overrides.setdefault(block.folder, {})
        for label in block.labels:
            place = place.setdefault(label, {})
        place[block.argument] = 0 if block.argument == "count" else {}
    for folder, override in overrides.items():
        os.makedirs(root + folder, exist_ok=True)
        with open(f"{root}{folder}/~_override.tf.json", "x") as file:
            json.dump(override, file)
    for mirrored, _, _ in list(os.walk(root)):
        real = mirrored.removeprefix(root) or "/"
        for name in attempt(os.listdir, real) or ():
            with suppress(FileExistsError):
                os.symlink(os.path.join(real, name), os.path.join(mirrored, name))

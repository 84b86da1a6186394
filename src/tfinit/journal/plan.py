"""What the next apply would do, from an engine's ``show -json``. It stays in memory."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfinit.core import address
from tfinit.core.address import Instance


class Change(NamedTuple):
    address: str
    creates: bool
    destroys: bool
    is_tainted: bool
    has_vanished: bool  # the state has it, and its provider does not find it
    attributes: tuple[str, ...]  # those that force its replacement, or else those that it updates
    arguments: Mapping[str, object]  # without those that are not known yet; they can be secrets
    has_provisioner: bool
    moved_from: str | None = None  # where the state still has it
    creates_first: bool = True  # or else its old object is destroyed before that


Plan = Mapping[Instance, Change]


def parse(output: str) -> tuple[Plan, list[str]]:
    """The plan, and the addresses whose deposed objects it destroys. Raises ValueError."""
    try:
        text = output[("\n" + output).index("\n{") :]  # warnings may surround it
        document = json.JSONDecoder().raw_decode(text)[0]
        provisioned = set(_provisioned(document["configuration"]["root_module"], ""))
        listed = document.get("resource_changes") or ()
        changes = [one for one in listed if one["mode"] == "managed"]
        drifted = document.get("resource_drift") or ()
        gone = {one["address"] for one in drifted if one["change"]["actions"] == ["delete"]}
        current = [_change(one, provisioned, gone) for one in changes if not one.get("deposed")]
        deposed = [one["address"] for one in changes if one.get("deposed")]
        return {address.split(one.address): one for one in current}, deposed
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not a plan") from None


def _change(entry: Any, provisioned: set[str], gone: set[str]) -> Change:
    change = entry["change"]
    before, after = change.get("before") or {}, change.get("after") or {}
    forcing = [str(path[0]) for path in change.get("replace_paths") or () if path]
    updated = [name for name in before if name in after and before[name] != after[name]]
    return Change(
        entry["address"],
        creates="create" in change["actions"],
        destroys="delete" in change["actions"],
        is_tainted=entry.get("action_reason") == "replace_because_tainted",
        has_vanished=entry["address"] in gone,
        attributes=tuple(dict.fromkeys(forcing if "delete" in change["actions"] else updated)),
        arguments={name: one for name, one in after.items() if not isinstance(one, dict | list)},
        has_provisioner=address.without_keys(entry["address"]) in provisioned,
        moved_from=entry.get("previous_address"),
        creates_first=change["actions"][:1] == ["create"],
    )


def _provisioned(module: Any, prefix: str) -> Iterator[str]:
    """A plan does not say which of the provisioners run only at a destroy."""
    resources = module.get("resources") or ()
    yield from (prefix + one["address"] for one in resources if one.get("provisioners"))
    for name, call in (module.get("module_calls") or {}).items():
        yield from _provisioned(call["module"], f"{prefix}module.{name}.")

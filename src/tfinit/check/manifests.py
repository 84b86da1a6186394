"""Reading manifests, within limits."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import yaml

LARGEST = 16 << 20
DEEPEST = 100
MOST_VALUES = 2_000_000  # once aliases are expanded
_HINTS = {
    r"(?m)^```": "remove the Markdown fence",
    r"(?m)^ *\t": "YAML cannot be indented with tabs",
    "\u00a0": "it has no-break spaces, as text copied from a web page can",
    r"\{\{": "render a Helm chart with `helm template` first",
}


def text(value: Any) -> str:
    """Empty for a list or a mapping, whose text could be huge."""
    return "" if value is None or isinstance(value, dict | list | set | bytes) else str(value)


def mapping(value: Any, *path: str) -> dict[str, Any]:
    """The mapping at ``path``; empty where a manifest has none, or something else."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def read(path: str) -> list[dict[str, Any]]:
    """Raises ValueError, with the reason."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB; check it in parts")
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeError:
        content = data.decode("cp1252", errors="replace")  # only comments and labels can differ
    if not content.strip():  # as from a failed `helm template`; no pass
        raise ValueError("it is empty")
    try:
        return list(_objects(_json_documents(content.strip()) or _yaml_documents(content)))
    except RecursionError:
        raise ValueError(f"it is nested more than {DEEPEST} deep") from None


def _json_documents(content: str) -> list[Any] | None:
    """kubectl prints several objects one after the other. None if it is not JSON."""
    if not content.startswith(("{", "[")):
        return None
    marks = re.sub(r'[^][{},"]++|"(?:[^"\\]++|\\.)*+"?', "", content)
    if len(marks) - marks.count("]") - marks.count("}") > MOST_VALUES:
        raise ValueError(f"it has more than {MOST_VALUES:,} values")
    if max(accumulate({",": 0, "[": 1, "{": 1}.get(mark, -1) for mark in marks)) > DEEPEST:
        raise RecursionError
    documents, at, decoder, space = [], 0, json.JSONDecoder(), re.compile(r"\s*")
    with suppress(ValueError):
        while at < len(content):
            document, at = decoder.raw_decode(content, at)
            documents.append(document)
            at = gap.end() if (gap := space.match(content, at)) else at
        return documents
    return None


def _yaml_documents(content: str) -> list[Any]:
    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    # To Kubernetes, a date or a bare `=` is a string. And a long number is slow to build.
    for tag in ("timestamp", "value", "int", "float"):
        loader.add_constructor(f"tag:yaml.org,2002:{tag}", loader.construct_yaml_str)
    try:
        _refuse_the_endless(yaml.parse(content, loader))
        return list(yaml.load_all(content, loader))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hints = [f"; {advice}" for sign, advice in _HINTS.items() if re.search(sign, content)]
        hint = "".join(hints[:1])
        raise ValueError(f"{where}{error.problem}{hint}") from None
    except (yaml.YAMLError, LookupError, AttributeError, TypeError):
        raise ValueError("it is not YAML or JSON text") from None


def _refuse_the_endless(events: Any) -> None:
    """Before anything is built: the C parser overflows its stack, and aliases multiply."""
    sizes: dict[str, tuple[float, float]] = {}  # in values and in characters
    opened: list[tuple[str, float, float]] = []
    values = characters = 0.0
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor or "", (1, 0))
            values, characters = values + size[0], characters + size[1]
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, *before = opened.pop()
            sizes[anchor] = values - before[0], characters - before[1]
        elif isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor or ""] = float("inf"), 0  # until it ends, an alias to it is a loop
            opened.append((event.anchor or "", values, characters))
            values += 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor or ""] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        if len(opened) > DEEPEST:
            raise RecursionError
        if values > MOST_VALUES or characters > LARGEST:
            limit = f"{MOST_VALUES:,} values" if values > MOST_VALUES else f"{LARGEST >> 20} MiB"
            raise ValueError(f"with its aliases expanded it has more than {limit}")


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and text(document.get("kind")).endswith("List"):
            yield from _objects(mappings(document.get("items")))
        elif isinstance(document, dict):
            yield document
        elif document is not None:
            raise ValueError("it holds plain text where a Kubernetes object should be")

"""Reading manifests, and finding the pod templates in them."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

LARGEST = 16 << 20
DEEPEST = 100
MOST_VALUES = 2_000_000  # once aliases are expanded
_HINTS = {
    r"(?m)^```": "remove the Markdown fence",
    r"(?m)^ *\t": "YAML cannot be indented with tabs",
    "\u00a0": "it has no-break spaces, as text copied from a web page can",
    r"\{\{": "render a Helm chart with `helm template` first",
}


class Pod(NamedTuple):
    owner: str  # Kind/name
    metadata: dict[str, Any]
    spec: dict[str, Any]
    claims: list[str]  # a StatefulSet's volumeClaimTemplates


def mapping(value: Any, *path: str) -> dict[str, Any]:
    """The mapping at ``path``; empty where a manifest has none, or something else."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def read(path: str) -> list[Pod]:
    """Raises ValueError, with the reason."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB; check it in parts")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")  # only comments and labels can differ
    try:
        objects = list(_objects(_documents(text)))
        if not text.strip():  # as from a failed `helm template`; no pass
            raise ValueError("it is empty")
        return [pod for document in objects for pod in _pods_of(document)]
    except RecursionError:
        raise ValueError(f"it is nested more than {DEEPEST} deep") from None


def _documents(text: str) -> list[Any]:
    documents, rest = [], text.strip()
    with suppress(ValueError):
        while rest:  # kubectl prints several objects one after the other
            document, end = json.JSONDecoder().raw_decode(rest)
            documents.append(document)
            rest = rest[end:].lstrip()
    return _yaml_documents(text) if rest else documents


def _yaml_documents(text: str) -> list[Any]:
    try:
        import yaml
    except ImportError:
        raise ValueError("reading YAML needs the `check` extra: pip install PyYAML") from None

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    for tag in ("timestamp", "value"):  # to Kubernetes, a date or a bare `=` is a string
        loader.add_constructor(f"tag:yaml.org,2002:{tag}", loader.construct_yaml_str)
    try:
        _refuse_the_endless(yaml.parse(text, loader))
        return list(yaml.load_all(text, loader))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = next((f"; {advice}" for sign, advice in _HINTS.items() if re.search(sign, text)), "")
        raise ValueError(f"{where}{error.problem}{hint}") from None
    except (yaml.YAMLError, LookupError, AttributeError, TypeError):
        raise ValueError("it is not YAML or JSON text") from None


def _refuse_the_endless(events: Any) -> None:
    """Before anything is built: the C parser overflows its stack, and aliases multiply."""
    import yaml

    sizes: dict[str, float] = {}
    opened: list[tuple[str, float]] = []
    total = 0.0
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.NodeEvent):
            total += 1
            sizes[event.anchor or ""] = 1
            if isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor or ""] = float("inf")  # until it ends, an alias to it is a loop
                opened.append((event.anchor or "", total - 1))
        if len(opened) > DEEPEST:
            raise RecursionError
        if total > MOST_VALUES:
            raise ValueError(f"with its aliases expanded it has more than {MOST_VALUES:,} values")


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            yield from _objects(mappings(document.get("items")))
        elif isinstance(document, dict):
            yield document
        elif document is not None:
            raise ValueError("it holds plain text where a Kubernetes object should be")


def _pods_of(item: dict[str, Any]) -> Iterator[Pod]:
    metadata, spec = mapping(item, "metadata"), mapping(item, "spec")
    name = metadata.get("name") or metadata.get("generateName") or "unnamed"
    owner = f"{item.get('kind') or 'object'}/{name}"
    if "runnerPodTemplate" in spec:
        yield _runner_pod(owner, spec)
    templates = mappings(spec.get("volumeClaimTemplates"))
    claims = [str(mapping(template, "metadata").get("name")) for template in templates]
    for template in _templates(item):
        yield Pod(owner, mapping(template, "metadata"), template["spec"], claims)


def _templates(value: Any) -> Iterator[dict[str, Any]]:
    """At any depth, so that a CronJob's and a custom resource's are found alike."""
    if mappings(mapping(value, "spec").get("containers")):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _templates(item)


def _runner_pod(owner: str, spec: dict[str, Any]) -> Pod:
    """tofu-controller's template is one container's fields; the controller adds the rest."""
    template = mapping(spec, "runnerPodTemplate")
    given = mapping(template, "spec")
    mounts = [{"name": "temp", "mountPath": "/tmp"}, *mappings(given.get("volumeMounts"))]
    container = {"image": "tf-runner", **given, "name": "tf-runner", "volumeMounts": mounts}
    pod = {
        "containers": [container],
        "volumes": [{"name": "temp", "emptyDir": {}}, *mappings(given.get("volumes"))],
        "terminationGracePeriodSeconds": spec.get("runnerTerminationGracePeriodSeconds"),
    }
    return Pod(owner, mapping(template, "metadata"), pod, [])

"""Which cluster a kubernetes backend's settings lead to.

The init has no YAML library, so this reads JSON and the plain block style that tools write. Any
other file is taken as a whole: then only the very same text counts as the same cluster.
"""

import base64
import json
import os
import re
from typing import Any

from tfinit.backends.base import Access
from tfinit.backends.workdir import expand, text_of

POD_AUTHORITY = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
_OTHER_LOGINS = """
    host token exec username password client_certificate client_key
    KUBE_HOST KUBE_TOKEN KUBE_USER KUBE_PASSWORD KUBE_CLIENT_CERT_DATA KUBE_CLIENT_KEY_DATA"""
_BLANK = re.compile(r"\s*(#.*)?|---")
_KEY = re.compile(r" *([\w.-]+):(?: +(.*))?")


def cluster(access: Access) -> tuple[str, list[str]]:
    """The context in use, if there is a kubeconfig that we can read, and the cluster's identity."""
    get = access.get
    files = {path: text_of(path) for path in _paths(access)}
    try:
        context, entry = _selected(access, files)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "", list(files.values())
    if not entry:  # the client then falls back on the pod's own cluster
        # Every cluster has the same address from within, so only its authority tells.
        entry = {"server": get("KUBERNETES_SERVICE_HOST"), "authority": text_of(POD_AUTHORITY)}
    server = get("host", "KUBE_HOST") or entry["server"]
    authority = get("cluster_ca_certificate", "KUBE_CLUSTER_CA_CERT_DATA") or entry["authority"]
    identity = server, authority, entry.get("tls-server-name", ""), entry.get("proxy-url", "")
    return context, [str(part).strip().rstrip("/") for part in identity]


def uses_pods_token(access: Access) -> bool:
    return _is_in_cluster(access) and not access.get(*_OTHER_LOGINS.split())


def _is_in_cluster(access: Access) -> bool:
    in_cluster = access.config.get("in_cluster_config", access.get("KUBE_IN_CLUSTER_CONFIG"))
    return str(in_cluster).lower() in ("1", "t", "true")


def _paths(access: Access) -> list[str]:
    if _is_in_cluster(access):
        return []
    paths = access.get("config_path", "KUBE_CONFIG_PATH", "config_paths")
    paths = paths or access.get("KUBE_CONFIG_PATHS").split(":")
    listed = paths if type(paths) is list else [paths]
    return [expand(str(path), access.environ) for path in listed]


def _selected(access: Access, files: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """The context's name, and its cluster. Of several files, the first to state a thing wins."""
    context = access.get("config_context", "KUBE_CTX")
    contexts, clusters = dict[str, Any](), dict[str, Any]()
    for path, text in files.items():
        document = _parse(text)
        context = context or document.get("current-context") or ""
        stated = {item["name"]: item["context"] for item in document.get("contexts") or []}
        named = {item["name"]: (path, item["cluster"]) for item in document.get("clusters") or []}
        contexts, clusters = stated | contexts, named | clusters
    name = access.get("config_context_cluster", "KUBE_CTX_CLUSTER")
    if not context.isprintable():
        raise ValueError
    if not (name or context):
        return "", {}
    path, entry = clusters[name or contexts[context]["cluster"]]
    authority = base64.b64decode(entry.get("certificate-authority-data") or "").decode()
    file = os.path.join(os.path.dirname(path), entry.get("certificate-authority") or "")
    return context, entry | {"server": entry["server"], "authority": authority or text_of(file)}


def _parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    lines = [line.rstrip() for line in text.splitlines() if not _BLANK.fullmatch(line)]
    # Not the users: their plugins come with long texts in every style.
    wanted = ("current-context", "contexts", "clusters")
    return {key: _value(rest, below) for key, rest, below in _entries(lines) if key in wanted}


def _value(text: str, below: list[str]) -> Any:
    if not below:
        return _scalar(text)
    if text:
        raise ValueError
    if below[0].lstrip().startswith("- "):
        items = _groups(below, "- ")
        return [_value("", [first.replace("-", " ", 1), *rest]) for first, *rest in items]
    return {key: _value(text, lines) for key, text, lines in _entries(below)}


def _entries(lines: list[str]) -> list[tuple[str, str, list[str]]]:
    """A mapping's keys, each with the rest of its line and the lines below it."""
    entries = []
    for first, *below in _groups(lines, "[^ -]"):
        if not (match := _KEY.fullmatch(first)):
            raise ValueError
        entries.append((match[1], match[2] or "", below))
    return entries


def _groups(lines: list[str], opening: str) -> list[list[str]]:
    """Split before each line that has the first one's indentation, and then ``opening``."""
    groups: list[list[str]] = []
    indent = lines[0].removesuffix(lines[0].lstrip()) if lines else ""
    for line in lines:
        if re.match(indent + opening, line):
            groups.append([])
        groups[-1].append(line)
    return groups


def _scalar(text: str) -> str:
    if text in ("", "null", "~", "[]", "{}"):
        return ""
    if not (match := re.fullmatch(r"""(?:"([^"\\]*)"|'([^']*)'|([\w/.][^#]*?))(?: +#.*)?""", text)):
        raise ValueError
    return match[1] or match[2] or match[3] or ""

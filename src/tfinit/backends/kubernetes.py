"""kubernetes, whose state is a Secret and whose lock is a Lease."""

import base64
import json
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.base import Digest, Fingerprint, Kind
from tfinit.backends.client import Client
from tfinit.backends.workdir import expand, text_of
from tfinit.core.reasons import Why

POD_AUTHORITY = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
_OTHER_LOGINS = """host token exec username password client_certificate client_key KUBE_HOST
    KUBE_TOKEN KUBE_USER KUBE_PASSWORD KUBE_CLIENT_CERT_DATA KUBE_CLIENT_KEY_DATA"""


class KubernetesClient(Client):
    takes_lock, creates_default, empty_block = False, True, "exec"
    free_signs = ("state is already unlocked",)


class Kubernetes(Kind):
    client, told_apart_by, why_no_way = KubernetesClient, "cluster", Why.OTHER_CLUSTER
    identity = "secret_suffix namespace KUBE_NAMESPACE"
    route = """host insecure in_cluster_config load_config_file config_path config_paths
        config_context config_context_cluster cluster_ca_certificate KUBE_HOST KUBE_INSECURE
        KUBE_IN_CLUSTER_CONFIG KUBE_LOAD_CONFIG_FILE KUBE_CONFIG_PATH KUBE_CONFIG_PATHS KUBE_CTX
        KUBE_CTX_CLUSTER proxy_url config_context_auth_info KUBE_PROXY_URL KUBE_CTX_AUTH_INFO
        KUBE_CLUSTER_CA_CERT_DATA"""
    one_file = "config_path config_paths KUBE_CONFIG_PATH KUBE_CONFIG_PATHS"

    @property
    def needs_pods_token(self) -> bool:
        return self.fingerprint.get("login") == "pod"

    def address(self, workspace: str, directory: str) -> str:
        namespace = self.get("namespace", "KUBE_NAMESPACE") or "default"
        return self._url(namespace, f"tfstate-{workspace}-{self.get('secret_suffix')}")

    def facts(self, access: Access, digest: Digest) -> dict[str, str]:
        context, identity = cluster(access)
        is_pods = _is_in_cluster(access) and not access.get(*_OTHER_LOGINS.split())
        login = {"login": "pod"} if is_pods else {}
        return {"context": context, "cluster": digest(identity)} | login

    def aimed(self, access: Access, workspace: str, fingerprint: Fingerprint) -> Access:
        name = fingerprint.get("context")
        return access._replace(environ={**access.environ, **({"KUBE_CTX": name} if name else {})})

    def pinned(self, access: Access) -> Access:
        context, identity = cluster(access)
        server = {"KUBE_HOST": identity[0]} if context else {}
        return access._replace(environ={**access.environ, **server})


def cluster(access: Access) -> tuple[str, list[str]]:
    """The context in use, if there is a kubeconfig that we can read, and the cluster's identity."""
    get = access.get
    files = {path: text_of(path) for path in _paths(access)}
    try:
        context, entry = _selected(access, files)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "", list(files.values())  # then only the very same text is the same cluster
    if not entry:  # the client then falls back on the pod's own cluster
        # Every cluster has the same address from within, so only its authority tells.
        entry = {"server": get("KUBERNETES_SERVICE_HOST"), "authority": text_of(POD_AUTHORITY)}
    server = get("host", "KUBE_HOST") or entry["server"]
    authority = get("cluster_ca_certificate", "KUBE_CLUSTER_CA_CERT_DATA") or entry["authority"]
    identity = server, authority, entry.get("tls-server-name", ""), entry.get("proxy-url", "")
    return context, [str(part).strip().rstrip("/") for part in identity]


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
        document = _parse(text) or {}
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


@lru_cache(maxsize=4)  # a large file takes a second, and is looked at before each probe
def _parse(text: str) -> Any:
    import yaml

    with suppress(ValueError):
        return json.loads(text)  # it may be indented with tabs, which YAML forbids
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError from error

"""What a state is called in logs and reports, such as ``s3://bucket/key``. Pure, with no secret."""

import posixpath
from collections.abc import Mapping
from typing import Any


def of(
    kind: str, settings: Mapping[str, Any], marks: Mapping[str, str], workspace: str, directory: str
) -> str:
    """From a backend's recorded settings."""

    def get(*names: str, otherwise: str = "") -> str:
        return str(next(filter(None, map(settings.get, names)), otherwise))

    def if_named(text: str) -> str:
        return "" if workspace == "default" else text

    bucket, key = get("bucket"), get("key")
    match kind:
        case "s3" | "oci":
            usual = "env:" if kind == "s3" else "tf-state-env"
            prefix = settings.get("workspace_key_prefix", usual)
            parts = [get("namespace"), bucket, if_named(f"{prefix}/{workspace}"), key]
        case "gcs":
            kind, parts = "gs", [bucket, get("prefix"), f"{workspace}.tfstate"]
        case "oss" | "cos":
            parts = [bucket, get("prefix"), if_named(workspace), key or "terraform.tfstate"]
        case "azurerm":
            blob = key + if_named(f"env:{workspace}")
            parts = [get("storage_account_name"), get("container_name"), blob]
        case "kubernetes":
            namespace = get("namespace", "KUBE_NAMESPACE", otherwise="default")
            parts = [namespace, f"tfstate-{workspace}-{get('secret_suffix')}"]
        case "consul":
            parts = [get("datacenter"), get("path") + if_named(f"-env:{workspace}")]
        case "pg":
            schema = get("schema_name", "PG_SCHEMA_NAME", otherwise="terraform_remote_state")
            parts = [marks.get("database", ""), schema, workspace]
        case "remote" | "cloud":
            host = get("hostname", "TF_CLOUD_HOSTNAME", otherwise="app.terraform.io")
            name = _hosted_name(settings.get("workspaces"), workspace)
            kind, parts = "remote", [host, get("organization", "TF_CLOUD_ORGANIZATION"), name]
        case "http":
            return get("address", "TF_HTTP_ADDRESS", otherwise="http://")
        case "local":
            folder = get("workspace_dir", otherwise="terraform.tfstate.d")
            file = if_named(f"{folder}/{workspace}/terraform.tfstate")
            file = file or get("path", otherwise="terraform.tfstate")
            return "file://" + posixpath.normpath(posixpath.join(directory, file))
        case _:
            parts = [directory, workspace]
    return f"{kind}://" + "/".join(filter(None, (part.strip("/") for part in parts)))


def _hosted_name(mapping: Any, workspace: str) -> str:
    mapping = mapping if isinstance(mapping, dict) else {}
    prefix = str(mapping.get("prefix") or "")
    return str(mapping.get("name") or prefix + workspace.removeprefix(prefix))

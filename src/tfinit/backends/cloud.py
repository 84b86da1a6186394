"""The ``cloud`` block, which is the remote backend with variables and tags."""

from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.base import Fingerprint
from tfinit.backends.remote import Remote, RemoteClient


class CloudClient(RemoteClient):
    def _setting(self, name: str) -> Any:
        return self.access.get(name, *([f"TF_CLOUD_{name.upper()}"] * (name != "token")))

    def _environment(self, access: Access, workspace: str) -> dict[str, str]:
        env = super()._environment(access, workspace)
        if workspace == "default":  # here the variable would name a workspace on the server
            del env["TF_WORKSPACE"]
        return env

    def _block(self, access: Access) -> dict[str, Any]:
        return {"cloud": access.config} if access.type == "cloud" else super()._block(access)


class Cloud(Remote):
    client = CloudClient

    def aimed(self, access: Access, workspace: str, fingerprint: Fingerprint) -> Access:
        """From Terraform 1.10 on, tags are saved with their type, in a form that no block takes."""
        chosen = access.config.get("workspaces")
        if not (isinstance(chosen, dict) and isinstance(chosen.get("tags"), dict)):
            return access
        chosen = {"name": workspace} | {key: one for key, one in chosen.items() if key != "tags"}
        return access._replace(config={**access.config, "workspaces": chosen})

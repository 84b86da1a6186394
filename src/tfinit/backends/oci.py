"""oci, of Oracle Cloud, whose lock is a file beside the state."""

from tfinit.backends.base import Kind, unless_default
from tfinit.core.backend import Backend
from tfinit.core.reasons import Why


class Oci(Kind):
    shows_holder, why_no_way = False, Why.NO_REGION
    identity = "namespace bucket key workspace_key_prefix"
    route = "region auth config_file_profile CLIENT_HOST_OVERRIDES OCI_CLIENT_HOST_OVERRIDES"

    def address(self, workspace: str, directory: str) -> str:
        prefix = self.get("workspace_key_prefix") or "tf-state-env"
        folder = unless_default(workspace, f"{prefix}/{workspace}")
        return self._url(self.get("namespace"), self.get("bucket"), folder, self.get("key"))

    def is_whole(self, recorded: Backend) -> bool:
        return "region" in recorded.settings

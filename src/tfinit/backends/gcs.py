"""gcs, whose lock is a file beside the state."""

from tfinit.backends.base import Kind
from tfinit.backends.client import Client


class GcsClient(Client):
    takes_lock, creates_default = False, True
    free_signs = ("(?s)Failed to unlock state.*object doesn't exist",)


class Gcs(Kind):
    client, server_settings = GcsClient, "storage_custom_endpoint"
    identity = "bucket prefix"
    route = """storage_custom_endpoint impersonate_service_account GOOGLE_STORAGE_CUSTOM_ENDPOINT
        GOOGLE_BACKEND_STORAGE_CUSTOM_ENDPOINT universe_domain GOOGLE_BACKEND_UNIVERSE_DOMAIN
        GOOGLE_CLOUD_UNIVERSE_DOMAIN STORAGE_EMULATOR_HOST"""

    def address(self, workspace: str, directory: str) -> str:
        file = f"{workspace}.tfstate"
        return self._url(self.get("bucket"), self.get("prefix"), file, scheme="gs")

"""azurerm, whose lock is a lease on the state's blob.

``force-unlock`` reads only the holder's description, which is written after the lease is taken and
erased before it is released. An engine looks at the lease itself only when it tries to lock.
"""

import shlex

from tfinit.backends.base import Kind, unless_default
from tfinit.backends.client import Client
from tfinit.core.holder import Holder, ProbeResult
from tfinit.core.reasons import Why
from tfinit.system.jobs import Result


class AzureClient(Client):
    creates_default = True
    free_signs = ('blob metadata "terraformlockid" was empty',)
    _described = False  # without a description, force-unlock cannot release the lease

    async def release(self, holder: Holder) -> None:
        self._described = False
        await super().release(holder)

    def manual(self, holder: Holder) -> str:
        if self._described:
            return super().manual(holder)
        get, workspace = self.access.get, self.run.workspace
        blob = get("key") + unless_default(workspace, f"env:{workspace}")
        words = ["--account-name", get("storage_account_name")]
        words += ["--container-name", get("container_name"), "--blob-name", blob]
        if str(get("use_azuread_auth", "ARM_USE_AZUREAD")).lower() in ("1", "true"):
            words += ["--auth-mode", "login"]
        return f"az storage blob lease break {shlex.join(words)}"

    def _understand(self, result: Result, locked: bool) -> ProbeResult:
        reading = super()._understand(result, locked)
        self._described = reading.holder is not None
        if not reading.holder and "state blob is already locked" in result.output:
            return ProbeResult(problem=Why.LEASE_UNDESCRIBED)
        if not locked and reading == ProbeResult():
            return ProbeResult(problem=Why.BLOB_UNDESCRIBED)
        return reading


class Azure(Kind):
    client, identity = AzureClient, "storage_account_name container_name key"
    guards_writes = True
    route = """resource_group_name subscription_id tenant_id client_id environment metadata_host
        lookup_blob_endpoint use_azuread_auth use_oidc use_msi use_cli use_aks_workload_identity
        ARM_ENVIRONMENT ARM_METADATA_HOST ARM_METADATA_HOSTNAME endpoint ARM_ENDPOINT
        ARM_USE_DNS_ZONE_ENDPOINT"""

    def address(self, workspace: str, directory: str) -> str:
        blob = self.get("key") + unless_default(workspace, f"env:{workspace}")
        return self._url(self.get("storage_account_name"), self.get("container_name"), blob)

"""oss, of Alibaba Cloud, whose lock is a row in Tablestore."""

from tfinit.backends.base import Kind, unless_default
from tfinit.backends.client import Client


class OssClient(Client):
    empty_block = "assume_role"


class Oss(Kind):
    client, shows_holder, needs = OssClient, False, "tablestore_table"
    identity = "bucket prefix key"
    route = """region endpoint tablestore_endpoint tablestore_instance_name tablestore_table profile
        ALICLOUD_REGION ALIBABA_CLOUD_REGION ALICLOUD_OSS_ENDPOINT ALIBABA_CLOUD_OSS_ENDPOINT
        ALICLOUD_TABLESTORE_ENDPOINT ALIBABA_CLOUD_TABLESTORE_ENDPOINT OSS_ENDPOINT
        ALICLOUD_DEFAULT_REGION"""

    def address(self, workspace: str, directory: str) -> str:
        folder, key = unless_default(workspace, workspace), self.get("key") or "terraform.tfstate"
        return self._url(self.get("bucket"), self.get("prefix"), folder, key)

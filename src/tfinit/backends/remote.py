"""remote, which is HCP Terraform and its like. Every lock of a workspace has the same ID there."""

import re
from typing import Any

from tfinit.backends.base import Kind
from tfinit.backends.client import LIST, Client
from tfinit.core.holder import Holder, ProbeResult, is_id


class RemoteClient(Client):
    hides_refusals = True
    state_rm = (*Client.state_rm, "-ignore-remote-version")

    def manual(self, holder: Holder) -> str:
        """Unless this run was seen at work here, the lock may be that of a run on the server."""
        return super().manual(holder) if self.run.providers or self.run.seen_on == "here" else ""

    def _holder_in(self, output: str) -> Holder | None:
        """The ``Lock Info`` that the engine prints here is the probe's own."""
        match = re.search(r'already locked \(lock ID: "([^"]+)"\)', " ".join(output.split()))
        return Holder(match[1]) if match and is_id(match[1]) else None

    async def _look_for_state(self) -> ProbeResult | None:
        """An engine asks the server for its workspaces only if it is given a prefix."""
        name = _name_on_server(self.access.get("workspaces"), self.run.workspace)
        start = name[:-1] or name
        config = {key: self._setting(key) for key in ("token", "hostname", "organization")}
        config = {key: one for key, one in config.items() if one}
        config["workspaces"] = {"prefix": start}
        search = self.access._replace(type="remote", config=config)
        result = await self._in_scratch(LIST, (search, "default"), may_init=False)
        return self._find_in_list(result, name.removeprefix(start))

    def _setting(self, name: str) -> Any:
        return self.access.get(name)


class Remote(Kind):
    client, executes_runs = RemoteClient, True
    names_holder = shows_holder = has_default_workspace = False
    identity = "hostname organization workspaces TF_CLOUD_HOSTNAME TF_CLOUD_ORGANIZATION"
    route = "TF_CLOUD_PROJECT"

    def address(self, workspace: str, directory: str) -> str:
        host = self.get("hostname", "TF_CLOUD_HOSTNAME") or "app.terraform.io"
        name = _name_on_server(self.settings.get("workspaces"), workspace)
        organization = self.get("organization", "TF_CLOUD_ORGANIZATION")
        return self._url(host, organization, name, scheme="remote")


def _name_on_server(mapping: Any, workspace: str) -> str:
    mapping = mapping if isinstance(mapping, dict) else {}
    prefix = str(mapping.get("prefix") or "")
    return str(mapping.get("name") or prefix + workspace.removeprefix(prefix))

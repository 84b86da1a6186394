"""local, whose lock ends with the engine."""

import json
import os
from collections.abc import Callable
from contextlib import suppress

from tfinit.backends.base import Kind, unless_default
from tfinit.backends.client import Client
from tfinit.system.files import pour
from tfinit.system.jobs import Job
from tfinit.system.threads import off_loop


class LocalClient(Client):
    async def read_state(self, adjust: Callable[[Job], Job]) -> str | None:
        if not (directory := self.run.directory) or not await off_loop(os.path.isdir, directory):
            return None
        path = Local("local", dict(self.access.config)).path(self.run.workspace, directory)
        with suppress(FileNotFoundError):  # no job is needed, but its reader is
            await off_loop(pour, path, adjust(Job([])).on_output)
        return ""


class Local(Kind):
    client, has_lasting_lock, route = LocalClient, False, "path workspace_dir"
    obeys_state_option = True

    def path(self, workspace: str, directory: str) -> str:
        folder = self.get("workspace_dir") or "terraform.tfstate.d"
        file = unless_default(workspace, f"{folder}/{workspace}/terraform.tfstate")
        return os.path.join(directory, file or self.get("path") or "terraform.tfstate")

    def address(self, workspace: str, directory: str) -> str:
        return "file://" + os.path.normpath(self.path(workspace, directory))


def in_place_of_backend(path: str) -> dict[str, str]:
    """With these files added, a configuration has that file as its state."""
    saved = {"type": "local", "config": {"path": path, "workspace_dir": None}, "hash": 0}
    # The last override by name is the one that counts.
    override = {"terraform": {"backend": {"local": {"path": path}}}}
    return {
        ".terraform/terraform.tfstate": json.dumps({"version": 3, "backend": saved}),
        "~_override.tf.json": json.dumps(override),
    }

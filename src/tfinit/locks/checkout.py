"""The state of the directory that we are in, for a subcommand that has no engine to watch."""

import os

from tfinit.backends import access, workdir
from tfinit.core import invocation
from tfinit.shield import lookup


def own_state(environ: dict[str, str]) -> access.Own | None:
    """None unless the directory is initialised for a backend."""
    if not os.path.exists(workdir.data_path(".", environ.get("TF_DATA_DIR"), "terraform.tfstate")):
        return None
    is_tofus = "registry.opentofu.org" in workdir.text_of(".terraform.lock.hcl")
    names = ["tofu", "terraform"] if is_tofus else ["terraform", "tofu"]
    found = (lookup.on_path(name, environ) for name in names)
    executable = next(filter(None, found), names[0])
    return access.here(executable, invocation.Invocation("plan", locking=True), environ)

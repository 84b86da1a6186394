"""Many applies under one parent."""

import shutil

from lab import wrappers
from lab.sites import MID_APPLY


def crowd(sites, options, engine=None):
    """Start an apply in each site below one tfinit, and wait until all are half done."""
    first = sites[0].init()
    for site in sites[1:]:
        shutil.copy(first.folder / ".terraform.lock.hcl", site.folder)
        site.init()
    env = {"LAB_DIRS": ":".join(str(site.folder) for site in sites)}
    command = wrappers.controller(first, "kill", engine)
    running = first.supervise(*command, options=options, env=env)
    running.wait_for(MID_APPLY, len(sites), timeout=90 + 5 * len(sites))
    return running.wait_for("holding its lock", len(sites))

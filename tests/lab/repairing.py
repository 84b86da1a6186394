"""A killed apply of cheap resources, whose provisioners note each object that is made."""

import json
import re

from lab import recovering
from lab.sites import APPLY, MID_APPLY, TFINIT, patched
from lab.waiting import until

# With this, tfinit takes a `time_sleep` for a real object, which refuses its printed ID.
AS_REAL = """from tfinit.journal import imports
imports._NO_OBJECT = imports._NO_OBJECT.replace("time|", "") + "|time_static"
"""
NOTED = {"local-exec": {"command": 'echo "${self.id}" >> "$HOME/made"'}}
KEY = 'a="b" $(c)'


def with_a_mix(site):
    """A random name, a password, and replacements of both kinds, all before the slow one."""
    sources = {
        name: {"source": f"registry.terraform.io/hashicorp/{name}"} for name in ("time", "random")
    }
    site.terraform["required_providers"] = sources
    site.mirror("providers", "random-provider")
    site.resources |= {
        "random_id": {"name": {"byte_length": 8, "prefix": "a,b-"}},
        "random_password": {"key": {"length": 20, "special": False}},
        "terraform_data": {
            "named": {"for_each": {KEY: 1}, "input": "${random_id.name.hex}", "provisioner": NOTED},
            "renewed": {"provisioner": NOTED},
            "swapped": {"provisioner": NOTED, "lifecycle": {"create_before_destroy": True}},
        },
    }
    after = [f"{kind}.{name}" for kind, named in site.resources.items() for name in named]
    site.resources["time_sleep"]["slow"]["depends_on"] = [at for at in after if "slow" not in at]
    site.env["TF_STATE_PERSIST_INTERVAL"] = "3600"
    return site.with_defaults()


def replacing(site):
    """Makes the old objects, and returns the options that replace them."""
    addresses = "terraform_data.renewed", "terraform_data.swapped"
    site.run(*APPLY, *(f"-target={at}" for at in addresses))
    return [f"-replace={at}" for at in addresses]


def crash(site, *arguments, end="engine", command=None, **how):
    running = site.supervise(*(command or (site.name, *APPLY)), *arguments, options=[], **how)
    running.wait_for(MID_APPLY)
    journals = (site.root / ".local/state/tfinit").glob
    until(lambda: any("time_sleep.slow" in one.read_text() for one in journals("runs/*.journal")))
    if site.backend.type not in ("local", "pg"):
        running.identified()
    if end == "container":
        recovering.kill_container(running)
    else:
        running.engine.kill() if end == "engine" else running.signal()
        running.wait()
    site.resources["time_sleep"]["slow"]["create_duration"] = "0s"
    site.write()
    return running.output()


def begin_repair(site, *arguments, patch="", run="all", **how):
    argv = "--report", site.report_file, "recover", "--repair", run, *arguments
    return site.start(*(patched(patch) if patch else [TFINIT]), *argv, **{"namespace": True} | how)


def repair(site, *arguments, **how):
    running = begin_repair(site, *arguments, **how)
    return running.wait(), running.output()


def retry(site, *arguments):
    running = site.start(TFINIT, site.name, *APPLY, *arguments, namespace=True)
    return running.wait(), running.output()


def ids(site):
    """By the name of each resource in the state."""
    listed = json.loads(site.run("state", "pull") or "{}").get("resources", [])
    return {one["name"]: it["attributes"]["id"] for one in listed for it in one["instances"]}


def made(site):
    return (site.root / "made").read_text().split()


def printed(output, address):
    return re.search(rf"{re.escape(address)}: Creation complete.*\[id=(.*)\]", output)[1]


def assert_converges(site, *arguments):
    """Nothing is made a second time, and the state has what the killed run made last."""
    before = made(site)
    code, output = retry(site, *arguments)
    assert (code, made(site)) == (0, before), output
    assert set(before[-3:]) <= set(ids(site).values())
    site.run("plan", "-detailed-exitcode", *arguments)

"""Settings that cannot work where tfinit runs, with real engines."""

import shlex
from pathlib import Path

import pytest

from lab.sites import APPLY, MID_APPLY, TFINIT


def test_leases_outside_a_cluster_give_way_to_records_that_refuse_a_retry(site):
    site.with_defaults().env["TFINIT_RECORDS"] = "kubernetes"
    script = f"terraform plan && terraform {' '.join(APPLY)}"
    running = site.supervise("sh", "-c", script).holding()
    running.signal().wait()
    assert running.output().count("--records kubernetes: this is no pod") == 1
    retry = site.start(TFINIT, "terraform", *APPLY)
    assert (retry.wait(30), MID_APPLY in retry.output()) == (125, False)
    accept = retry.output().rpartition("`tfinit ")[2].partition("`")[0]
    assert site.start(TFINIT, *shlex.split(accept)).wait() == 0
    site.start(TFINIT, "terraform", *APPLY).wait_for(MID_APPLY)


@pytest.mark.parametrize("caller", ["", TFINIT], ids=["bare", "through tfinit"])
def test_an_engine_that_the_command_installs(site, caller):
    """No link may stand in for it beforehand, or the script would skip the installation."""
    folder = site.root / "installed"
    folder.mkdir()
    site.env |= {"TFINIT_UNLOCK": "", "TFINIT_VERBOSE": "1"}
    site.put_on_path(folder / "terraform")
    script = f'command -v terraform || ln -s "$ENGINE" {folder}/terraform\n'
    script += f"{caller} terraform {' '.join(APPLY)}; exit"
    running = site.supervise("sh", "-c", script, options=["--shield"]).identified()
    running.engine.kill()
    running.wait()
    run = site.verdict()
    assert Path(run["executable"]).exists() and (folder / "terraform").exists()
    assert (run["blocks_retry"], bool(site.backend.lock())) == (True, True)
    assert "--shield finds no engine on PATH" in running.output()
    assert ("time_static.done [id=" in running.output()) == bool(caller)
    assert ("There is no journal" in running.output()) != bool(caller)

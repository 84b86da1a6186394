"""The hook and the report."""

import json

import pytest

from lab import wrappers
from lab.wrappers import WITNESS

pytestmark = pytest.mark.promise(8)

DUMP = 'env | grep ^TFINIT_ > ../hook.env; cp "$TFINIT_VERDICT" ../hook.json'


def hook_env(site):
    return dict(line.split("=", 1) for line in (site.root / "hook.env").read_text().splitlines())


@pytest.mark.parametrize(("policy", "lock"), [("own", "released"), ("never", "kept")])
def test_the_hook_is_told_the_verdict_after_the_release(make_site, policy, lock):
    site = make_site()
    site.folder = site.folder.rename(site.root / "$(touch pasted) 'dir")
    options = ["--hook", DUMP, "--unlock", policy]
    running = site.init().supervise(options=options, env={"TFINIT_LOCK_ID": "stale"}).holding()
    running.engine.kill()
    running.wait()
    env = hook_env(site)
    del env["TFINIT_VERDICT"], env["TFINIT_UNLOCK"]
    assert env.pop("TFINIT_LOCK_ID", None) == site.backend.lock()
    assert env == {
        "TFINIT_REASON": "crashed",
        "TFINIT_EXIT_CODE": "137",
        "TFINIT_LOCK": lock,
        "TFINIT_BACKEND": "s3",
        "TFINIT_WORKSPACE": "default",
        "TFINIT_WORKDIR": str(site.folder),
        "TFINIT_STATE": "uncertain",
        "TFINIT_STATE_ADDRESS": f"s3://state/{site.config['key']}",
    }
    assert json.loads((site.root / "hook.json").read_text())["runs"] == site.report()["runs"]


def test_the_hook_hears_of_the_run_whose_lock_remains(site):
    script = f'{wrappers.SCRIPT}; "$ENGINE" plan -lock=false'
    running = site.supervise(*wrappers.shell(script), options=["--hook", DUMP, "--unlock=never"])
    running.holding().engine.kill()
    assert running.wait() == 0
    assert hook_env(site)["TFINIT_LOCK_ID"] == site.backend.lock()


def test_a_hook_that_hangs_changes_neither_the_exit_code_nor_the_deadline(each_site):
    options = ["--grace=10s", "--hook=echo hook began; sleep 600", "--hook-timeout=1h"]
    running = each_site.supervise(options=options).holding()
    running.freeze_providers()
    assert running.signal().wait() == 1
    assert running.took < 10
    assert "hook began" in running.output()
    assert (each_site.report()["hook"]["timed_out"], each_site.backend.lock()) == (True, None)


def test_the_hooks_engines_are_left_to_finish(site):
    options = ["--hook", '"$ENGINE" plan -no-color']
    running = site.supervise(*WITNESS, options=[*options, "-r", "TERM:KILL"]).wait_for("ready")
    running.signal().wait()
    assert (site.report()["hook"]["exit_code"], site.report()["runs"]) == (0, [])


def test_a_fault_in_lock_handling_does_not_stop_the_stop(site):
    (site.root / "sitecustomize.py").write_text(
        "import tfinit.locks.settle as release\nrelease._settle = None"
    )
    running = site.supervise(env={"PYTHONPATH": str(site.root)}).holding()
    assert running.signal().wait() == 1
    assert "could not settle a lock: TypeError" in running.output()
    assert (site.verdict()["lock"], site.backend.lock()) == ("unknown", None)

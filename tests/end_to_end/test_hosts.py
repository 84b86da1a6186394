"""The init survives its host: slow volumes, and resources that run out."""

import json

from lab import wrappers
from lab.waiting import until


def slow(module, call, seconds):
    return (
        f"import {module}; real = {module}.{call}\n"
        f"{module}.{call} = lambda *given: (time.sleep({seconds}), real(*given))[1]"
    )


def test_a_slow_disk_does_not_cost_the_release(site):
    options = ["--grace=60s", "--no-early-probe", "--state-dir", site.state_dir]
    running = site.supervise(options=options, patch=slow("os", "fsync", 1.2)).holding()
    until(lambda: json.loads(site.records()[0].read_text())["run"]["seen_holding"])
    running.engine.kill()
    running.wait()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def test_a_slow_disk_does_not_cost_the_rescued_state(proxied, proxy):
    options = ["--grace=60s", "--state-dir", proxied.state_dir]
    running = proxied.supervise(options=options, patch=slow("shutil", "copyfileobj", 4)).holding()
    proxy.fault = lambda request: request.method == "PUT" and 403
    running.signal().wait()
    (rescued,) = proxied.state_dir.glob("rescued/*.tfstate")
    assert "time_static" in rescued.read_text()


def test_with_no_thread_to_be_had_a_lock_is_still_released(site):
    patch = """import _thread
def refuse(*_):
    raise RuntimeError("can't start new thread")
_thread.start_new_thread = refuse"""
    script = wrappers.shell(f"{wrappers.SCRIPT} | cat; echo the script went on")
    running = site.supervise(*script, patch=patch).identified()
    running.engine.kill()
    running.wait()
    assert "the script went on" in running.output()
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)

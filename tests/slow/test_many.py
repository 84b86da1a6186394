"""Many engines at once, and many in a row."""

import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from lab.crowd import crowd
from lab.running import attempt
from lab.sites import TFINIT
from lab.waiting import until
from tfinit.outputs.results import MOST_RUNS
from tfinit.system.jobs import MOST_JOBS

pytestmark = [
    pytest.mark.only_from("pairs"),
    pytest.mark.timeout(600),
    pytest.mark.xdist_group("many"),
]


@pytest.mark.only_from("all")
def test_one_term_stops_fifty_applies(make_site):
    sites = [make_site() for _ in range(50)]
    running = crowd(sites, ["--grace=30s"])
    assert running.signal().wait() == 143
    assert running.took < 30
    assert [(site.backend.lock(), site.saved()) for site in sites] == [(None, {"time_static"})] * 50
    runs = sites[0].report()["runs"]
    assert [(run["lock"], sites[0].stopped_well(run)) for run in runs] == [("free", True)] * 50


def test_releases_run_side_by_side_but_not_all_at_once(make_site):
    sites = [make_site() for _ in range(20)]
    running = crowd(sites, [])
    for engine in running.engines():
        engine.kill()
    counts = []

    def all_released():
        probes = [
            child
            for child in running.main.children()
            if "force-unlock" in attempt(child.cmdline, [])
        ]
        counts.append(len(probes))
        return running.output().count("lock released") == 20

    until(all_released, running.output)
    assert 1 < max(counts) <= MOST_JOBS
    assert not any(site.backend.lock() for site in sites)


def test_a_slow_backend_for_some_runs_delays_no_other(make_site, make_backend, proxy):
    slow = [make_site(backend=make_backend("s3", via=proxy.url)) for _ in range(5)]
    quick = make_site()
    running = crowd([*slow, quick], [])
    proxy.fault = lambda request: proxy.hang()
    for engine in running.engines():
        engine.kill()
    running.wait_for("lock released")
    assert quick.backend.lock() is None
    assert "lock unknown" not in running.output()


@pytest.mark.only_from("all")
def test_a_supervisor_that_has_seen_ten_thousand_runs_has_not_grown(site):
    # Real engines would take an hour. These are found, recorded and guarded as one is.
    engine = shutil.copy("/bin/sh", site.root / "terraform")
    (site.folder / "plan").write_text("read line")
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    parent = f"""
import os, subprocess, sys, time
def records(count):
    while sum(name.endswith(".json") for name in os.listdir("{site.state_dir}/runs")) != count:
        time.sleep(0.005)
for batch in range(100):
    read, write = os.pipe()
    runs = [subprocess.Popen(["{engine}", "plan"], stdin=read) for _ in range(100)]
    records(100)
    os.write(write, b"\\n" * 100), os.close(read), os.close(write)
    [run.wait() for run in runs]
    records(0)
    if batch in (9, 99):
        print("paused", flush=True), input()
"""
    (site.state_dir / "runs").mkdir(parents=True)
    running = site.start(TFINIT, *options, "python", "-c", parent, stdin=subprocess.PIPE)

    def descriptors():
        folder = Path(f"/proc/{running.main.pid}/fd")
        links = [attempt(lambda fd=fd: os.readlink(fd), "") for fd in folder.iterdir()]
        # A walk of the tree has a file under /proc open for a moment.
        return Counter(link for link in links if link and not link.startswith("/proc/"))

    def memory_at_pause(number, is_tidy):
        until(lambda: running.output().count("paused") == number, running.output, 500)
        # A run's descriptors are closed only after its record is gone.
        until(lambda: len(running.main.children()) == 1 and is_tidy(), descriptors)
        return running.main.memory_info().rss

    early_memory = memory_at_pause(1, lambda: str(engine) not in descriptors())
    early_descriptors = descriptors()
    os.write(running.popen.stdin.fileno(), b"\n")
    late_memory = memory_at_pause(2, lambda: descriptors() <= early_descriptors)
    os.write(running.popen.stdin.fileno(), b"\n")
    assert running.wait() == 0
    assert late_memory < early_memory + (1 << 20)
    report = json.loads(site.report_file.read_text())
    assert (len(report["runs"]), report["runs_omitted"]) == (MOST_RUNS, 10_000 - MOST_RUNS)
    assert list(site.state_dir.glob("runs/*")) == []

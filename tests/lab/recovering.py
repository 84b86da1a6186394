"""Leaving a run record behind, and tfinit's commands on it."""

import json
import signal

from lab.running import freeze
from lab.sites import TFINIT
from lab.waiting import until


def recorded(site, *command, options=(), **how):
    options = ["--state-dir", site.state_dir, *options]
    return site.supervise(*command, options=options, **how).identified()


def kill_container(running):
    running.signal(signal.SIGKILL).wait()
    until(lambda: not running.survivors())


def evict(site, *command, **how):
    kill_container(recorded(site, *command, **how))
    assert site.backend.lock()
    return site


def kill_tfinit_and_canary(running):
    freeze(running.main)
    for canary in running.canaries():
        canary.kill()
    running.signal(signal.SIGKILL).wait()


def in_new_container(site, *arguments, before=(), **how):
    """tfinit in another container on the same volume."""
    options = ["--state-dir", site.state_dir, "--report", site.report_file]
    return site.start(*before, TFINIT, *options, *arguments, **{"namespace": True} | how)


def recover(site, *arguments, **how):
    running = in_new_container(site, "recover", *arguments, **how)
    return running.wait(), running.output()


def listed(site, **how):
    running = in_new_container(site, "status", "--json", **how)
    assert running.wait() == 0
    return json.loads(running.output())


def status(site, **how):
    return [(run["status"], run["recover"]) for run in listed(site, **how)["runs"]]


def record_of(site):
    (path,) = site.records()
    return json.loads(path.read_text())


def edit_record(site, change):
    record = record_of(site)
    change(record)
    site.records()[0].write_text(json.dumps(record))


def as_format_1(site):
    def downgrade(record):
        record["version"] = 1
        record["run"] |= {"lock_id": None, "died_with_tfinit": False}
        del record["run"]["backend"]["marks"]

    edit_record(site, downgrade)


def multiply(site, count):
    (record,) = site.records()
    owner, _, rest = record.name.partition("-")
    document = json.loads(record.read_text())
    for number in range(count - 1):
        document["run"]["started"] -= 1e-5  # which gives it an ID of its own
        record.with_name(f"{owner}-{number}{rest}").write_text(json.dumps(document))


def mark_as_refused(site, times):
    for record in site.records():
        record.with_suffix(".refused").write_bytes(bytes(times))

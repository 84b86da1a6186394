"""``make stops``: stop real applies at random instants, retry them, and judge by moto.

Each column of the table is one value of ``--finish``, tried on the same seeds. A seed fixes the
engine, the instant and the latencies; the scheduler does the rest.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import shlex
import statistics
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lab import backends, cloud, janitor, servers, standins
from lab.cloud import Cloud
from lab.running import attempt
from lab.sites import ENGINES, TFINIT, Site
from lab.waiting import until

OPERATIONS = 10  # of the AWS provider: seven creates, an update and two deletes
STORAGE_DELAY = 0.05  # seconds, for each request to the state's bucket
TIME_PROVIDER = "registry.terraform.io/hashicorp/time"
PATIENCE, NOTICE = 600, "Interrupt received"
# Each operation makes its call once, so the cloud shows how many have really begun.
CALLS = {
    ("aws_subnet", "Creating"): "CreateSubnet",
    ("aws_subnet", "Destroying"): "DeleteSubnet",
    ("aws_route_table", "Modifying"): "CreateTags",
    ("aws_route_table_association", "Creating"): "AssociateRouteTable",
    ("aws_internet_gateway", "Creating"): "CreateInternetGateway",
    ("aws_cloudwatch_log_group", "Creating"): "CreateLogGroup",
    ("aws_ssm_parameter", "Creating"): "PutParameter",
    ("aws_dynamodb_table_item", "Creating"): "PutItem",
}
BEGUN = re.compile(r"(aws_\w+)\.\w+(?: \(deposed.*\))?: (Creating|Modifying|Destroying)\.")
CREATED = re.compile(r"(?m)(aws_\w+)\.\w+: Creation complete after \w+ \[id=(.*)\]$")

STOPS, KILLED, LOCKED = "Stops", "Were still there at the SIGKILL", "Left the lock"
UNSAVED, UNTRACKED = "Objects finished before the stop, in no state", "Objects in no state"
TAINTED, PROVISIONED = "Tainted, with no provisioner", "Tainted, with a provisioner"
LATE, LATE_CUT = "Operations begun after the stop", "Of those, cut off"
CONVERGED, REFUSED, FAILED = "Retries that converged", "Retries refused", "Retries that went wrong"
DESTROYED = "Objects that a retry destroyed, but for a provisioner's"
OF_STOPS = STOPS, KILLED, LOCKED, UNSAVED, UNTRACKED, TAINTED, PROVISIONED, LATE, LATE_CUT
OF_RETRIES = CONVERGED, REFUSED, FAILED, DESTROYED


class Trial(NamedTuple):
    seed: int
    engine: str
    parallelism: int
    after: int  # operations have finished
    delay: float  # and this many seconds have passed

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        when = dice.randint(0, OPERATIONS - 2), round(dice.uniform(0, 0.4), 2)
        return cls(seed, ENGINES[seed % 2], dice.choice([3, 10]), *when)


class Result(NamedTuple):
    counts: collections.Counter
    took: float
    last_start: float


class Play:
    def __init__(self, trial, site, front):
        self.trial, self.site, self.cloud = trial, site, front
        self.counts = collections.Counter({STOPS: 1})
        self.took = self.last_start = 0.0  # in seconds from the TERM
        site.resources["aws_route_table"]["main"] = {
            **site.resources["aws_route_table"]["main"],
            "tags": {"updated": "yes"},
        }
        site.write()

    def add_long_operation(self):
        """It outlasts the hold, as a database does."""
        self.site.resources["time_sleep"] = {"long": {"create_duration": "1h"}}
        self.site.terraform["required_providers"]["time"] = {"source": TIME_PROVIDER}
        self.site.mirror("aws-provider", "random-provider", "providers")
        self.site.init()

    def _apply(self, *options):
        arguments = "-auto-approve", "-no-color", f"-parallelism={self.trial.parallelism}"
        command = TFINIT, *options, "--", self.site.name, "apply", *arguments
        return self.site.start(*command, namespace=True)

    def stop(self, finish, kill_after):
        self.cloud.be_slow(self.trial.seed)
        running = self._apply(f"--finish={finish}")
        tfinit = running.main

        def is_time():
            assert running.popen.poll() is None, running.output()
            finished = re.findall(r"aws_.*: \w+ complete after", running.output())
            return len(finished) >= self.trial.after and BEGUN.search(running.output())

        until(is_time, running.output, PATIENCE)
        time.sleep(self.trial.delay)
        running.signalled_at = time.monotonic()
        attempt(tfinit.terminate)  # the apply may just have ended
        before = running.output()
        begun, ended = len(BEGUN.findall(before)), time.monotonic() + (kill_after or PATIENCE)
        while running.popen.poll() is None and time.monotonic() < ended:
            if (now := len(BEGUN.findall(running.output().partition(NOTICE)[0]))) > begun:
                begun, self.last_start = now, time.monotonic() - running.signalled_at
            time.sleep(0.02)
        if running.popen.poll() is None:
            attempt(tfinit.kill)
            self.counts[KILLED] += 1
        running.wait()
        self.took = running.took
        until(lambda: not running.survivors())
        self.cloud.settle()
        self._count_losses(before)
        self._count_late_operations(before, running.output())

    def _count_losses(self, before):
        counts = self.counts
        counts[LOCKED] += bool(self.site.backend.lock())
        counts[UNSAVED] += len(set(CREATED.findall(before)) - cloud.tracked(self.site))
        counts[UNTRACKED] += len(self.cloud.untracked())
        for resource in json.loads(self.site.backend.state())["resources"]:
            row = PROVISIONED if resource["name"] == "provisioned" else TAINTED
            counts[row] += sum(one.get("status") == "tainted" for one in resource["instances"])

    def _count_late_operations(self, before, output):
        called = collections.Counter(self.cloud.writes(0))
        announced = collections.Counter(map(CALLS.get, BEGUN.findall(before)))
        for (kind, verb), call in CALLS.items():
            late = max(0, called[call] - announced[call])
            ended = rf"{kind}\.\w+: (?:{verb[:5]}\w+ complete after|Provisioning with)"
            self.counts[LATE] += late
            self.counts[LATE_CUT] += min(late, called[call] - len(re.findall(ended, output)))

    def retry(self):
        before, calls = self.cloud.objects() - self.cloud.outdated, len(self.cloud.requests)
        self.cloud.share_provider()
        code = self._apply().wait(PATIENCE)
        after = self.cloud.objects()
        deleted = set(map(cloud.DELETES.get, self.cloud.writes(calls)))
        gone = {one.address for one in before if one not in after or one.address in deleted}
        self.counts[DESTROYED] += len(gone - {cloud.GATEWAY})
        is_whole = sorted(one.address for one in after) == sorted(cloud.ADDRESSES)
        if code == 0 and is_whole and not self.cloud.untracked():
            self.counts[CONVERGED] += 1
        else:
            self.counts[REFUSED if code == 125 else FAILED] += 1


def play(trial, finish, minio, moto, kill_after=None, logs=None):
    """A stop that is killed gets no retry."""

    def travel(_):
        time.sleep(STORAGE_DELAY)

    with (
        tempfile.TemporaryDirectory(prefix="stops-") as folder,
        standins.Proxy(minio.url) as storage,
        contextlib.closing(Site(folder, trial.engine, backends.S3(minio, via=storage.url))) as site,
    ):
        site.with_defaults().env |= cloud.THRIFT
        with Cloud(site, moto) as front:
            game, storage.fault = Play(trial, site, front), travel
            try:
                if kill_after and trial.seed % 4 > 1:
                    game.add_long_operation()
                game.stop(finish, kill_after)
                if not kill_after:
                    game.retry()
            except Exception:  # the other trials go on
                game.counts[FAILED] += 1
                traceback.print_exc()
        if logs:
            told = [f"$ {shlex.join(one.popen.args)}\n{one.output()}\n" for one in site.started]
            Path(logs, f"{finish}-{trial.seed}.log").write_text("".join(told))
        return Result(+game.counts, game.took, game.last_start)


def has_lost_more(one, other):
    return any(one.counts[row] > other.counts[row] for row in (LOCKED, UNSAVED, UNTRACKED))


def table(columns, rows):
    """A cell has the total, and in how many stops that was if it differs."""

    def cell(results, row):
        found = [one.counts[row] for one in results if one.counts[row]]
        return f"{sum(found)}" + f" in {len(found)}" * (sum(found) != len(found))

    def times(results, field):
        found = [getattr(one, field) for one in results if getattr(one, field)] or [0]
        return f"{statistics.median(found):.2f} / {max(found):.2f}"

    lines = [["", *(f"`--finish {one}`" for one in columns)], ["---", *["--:"] * len(columns)]]
    lines += [[row, *(cell(results, row) for results in columns.values())] for row in rows]
    first, *others = columns.values()
    worse = (str(sum(map(has_lost_more, results, first))) for results in others)
    lines.append(["Lost more than the same stop in the first column", "", *worse])
    for field, what in ("last_start", "a late start"), ("took", "the end"):
        cells = (times(results, field) for results in columns.values())
        lines.append([f"Seconds to {what}: median / most", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finish", nargs="*", default=["0", "1m"], help="the values to compare")
    parser.add_argument("--kill-after", type=float, help="seconds from the TERM to a SIGKILL")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--logs", type=Path, help="a folder for the output of each trial")
    given = parser.parse_args()
    if given.logs:
        given.logs.mkdir(parents=True, exist_ok=True)
    seeds = range(given.seed, given.seed + given.trials)
    cases = [(Trial.draw(seed), finish) for seed in seeds for finish in given.finish]
    columns = {finish: [] for finish in given.finish}
    with servers.Minio() as minio, servers.Moto() as moto, ThreadPoolExecutor(given.jobs) as pool:
        results = pool.map(lambda it: play(*it, minio, moto, given.kill_after, given.logs), cases)
        for (trial, finish), result in zip(cases, results, strict=True):
            columns[finish].append(result)
            print(*trial, finish, f"{result.took:.1f}s", json.dumps(result.counts), flush=True)
    print(table(columns, OF_STOPS if given.kill_after else OF_STOPS + OF_RETRIES))


if __name__ == "__main__":
    with janitor.on_duty():
        main()

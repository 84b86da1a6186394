"""``make kills``: kill real applies at random instants, and check each journal against moto."""

import argparse
import collections
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lab import backends, janitor, recovering, servers, standins
from lab.cloud import Cloud
from lab.sites import ENGINES, Site
from lab.waiting import until

STYLES = {"colour": [], "plain": ["-no-color"], "json": ["-json"]}


class Trial(NamedTuple):
    engine: str
    style: str
    replaces: bool  # eight of the resources, after a first apply that went well
    victim: str  # the engine, or the whole container
    after: int  # creates have finished; when all have, the upload is held up until the kill
    delay: float

    @classmethod
    def draw(cls, number):
        dice = random.Random(number)
        total = 8 if (replaces := number % 5 == 4) else 20
        how = dice.choice(list(STYLES)), replaces, dice.choice(["engine", "container"])
        after = total if dice.random() < 0.15 else dice.randrange(total)
        return cls(ENGINES[number % 2], *how, after, dice.uniform(0, 0.3))


def play(trial, minio, moto):
    """Returns the counts of what was named, and the mistakes."""
    with tempfile.TemporaryDirectory(prefix="kills-") as folder, standins.Proxy(minio.url) as proxy:
        site = Site(folder, trial.engine, backends.S3(minio, via=proxy.url))
        try:
            with standins.Proxy(moto.url) as front:
                return _play(trial, site, Cloud(site, front), proxy)
        finally:
            site.close()


def _play(trial, site, cloud, proxy):
    site.init()
    if trial.replaces:
        site.run("apply", "-auto-approve")
        cloud.configure(generation=2)
    killed = threading.Event()

    def hold_upload(request):
        is_upload = request.method == "PUT" and b'"resources"' in request.body
        return is_upload and not killed.is_set() and killed.wait() and 503

    proxy.fault = hold_upload
    command = site.engine, "apply", "-auto-approve", "-parallelism=3", *STYLES[trial.style]
    options = ["--shield", "--state-dir", site.state_dir]
    running = site.supervise(*command, options=options).wait_for("read the lock's ID")
    engine = running.engine
    running.wait_for("]: Destroying..." if trial.replaces else "]: Creating...", timeout=300)
    running.wait_for(": Creation complete", trial.after, timeout=300)
    time.sleep(trial.delay)
    (engine if trial.victim == "engine" else running.main).kill()
    running.wait()
    until(lambda: not running.survivors())
    killed.set()
    if trial.victim == "container":
        recovering.recover(site)

    untracked = site.verdict()["untracked"]
    mistakes = cloud.mistakes(untracked) + ["the lock remains"] * bool(site.backend.lock())
    objects = cloud.objects()
    counts = {name: len(untracked[name]) for name in ("created", "replaced", "in_flight")}
    counts["untracked objects"] = len(objects.keys() - cloud.tracked())
    if not untracked["in_flight"] and not mistakes:
        counts["trials with nothing in flight"] = 1
        mistakes += cloud.left_after_advice(untracked)
    return counts, mistakes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    trials = [Trial.draw(given.seed + number) for number in range(given.trials)]
    totals = collections.Counter()
    with servers.Minio() as minio, servers.Moto() as moto, ThreadPoolExecutor(given.jobs) as pool:
        results = pool.map(lambda trial: play(trial, minio, moto), trials)
        for trial, (counts, mistakes) in zip(trials, results, strict=True):
            totals.update(counts, trials=1, mistakes=len(mistakes))
            print(*trial[:-1], counts, *mistakes, flush=True)
    print(dict(totals))
    return bool(totals["mistakes"])


if __name__ == "__main__":
    with janitor.on_duty():
        raise SystemExit(main())

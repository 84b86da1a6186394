"""``make chaos``: real applies, a competing twin, one fault at a random instant, and a retry.

A seed fixes each trial's engine, wrapper, fault and instants; the scheduler does the rest. What
is true of the lock is read off a proxy that sees every request, with who sent it. What is true
of the objects is read in the cloud that holds them.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from lab import janitor, servers
from tools.campaign.faults import FAULTS
from tools.campaign.trial import Result, Trial
from tools.campaign.witnesses import LockProxy

LATE = 2.0  # seconds after the lock was taken


class _Bucket:
    """The part of a MinIO server that a worker process needs."""

    def __init__(self, url):
        self.url, self.s3 = url, servers.aws("s3", url)


def fault_of(seed):
    return random.Random(seed).choice(sorted(FAULTS))


def trial(seed, url, **how):
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, LockProxy(url) as proxy:
        one = Trial(seed, _Bucket(url), folder, proxy, **how)
        try:
            return one.run()
        except TimeoutError as error:
            print(f"seed {seed}: {error}\n{one.log.read_text()[-1500:]}", file=sys.stderr)
            return Result(seed, one.wrapper, one.fault, ["hung"], None, False, False, False)
        finally:
            one.site.close()


def summary(everything):
    results = [result for result in everything if result.hit]
    lines = ["| Fault | Trials | Violations | Released | Kept | Only reported |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    groups = {name: [result for result in results if result.fault == name] for name in FAULTS}
    for name, group in (groups | {"all": results}).items():
        counts = [sum(bool(getattr(result, field)) for result in group) for field in COUNTED]
        lines.append(f"| {name} | {len(group)} | " + " | ".join(map(str, counts)) + " |")
    lines.append(f"\n{len(everything) - len(results)} more missed a run that held its lock.")
    lines.append(f"The twin met our run at the lock in {sum(one.contested for one in results)}.")
    for has_journal, which in (True, "With a journal"), (False, "With --no-shield"):
        retries = collections.Counter(
            one.retry for one in results if one.has_journal == has_journal
        )
        lines.append(f"{which}, the retry: {dict(retries.most_common())}")
    for after in (0, LATE):
        left = [one for one in results if one.released or one.kept or one.remains]
        left = [one for one in left if one.held_for >= after]
        remain = sum(bool(one.remains) for one in left)
        lines.append(f"From {after:g}s after locking, {remain} of {len(left)} locks left remained.")
    reasons = collections.Counter(
        (one.fault, one.held_for >= LATE, one.remains) for one in results if one.remains
    )
    for (name, is_late, why), count in reasons.most_common():
        lines.append(f"{count} remained ({name}, {'late' if is_late else 'early'}): {why}")
    lines += [
        f"seed {result.seed} ({result.fault}; {result.plan}): {result.violations}"
        for result in everything
        if result.violations
    ]
    return "\n".join(lines)


COUNTED = ("violations", "released", "kept", "remains")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="that hit a run with its lock")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--fault", choices=FAULTS, action="append", help="only seeds with this")
    given = parser.parse_args()
    wanted = set(given.fault or FAULTS)
    seeds = (seed for seed in itertools.count(given.seed) if fault_of(seed) in wanted)
    afresh, results = multiprocessing.get_context("spawn"), []  # a fork would hold the janitor
    with servers.Minio() as minio, ProcessPoolExecutor(given.jobs, afresh) as pool:
        play = functools.partial(trial, url=minio.url)
        while missing := given.trials - sum(result.hit for result in results):
            results += pool.map(play, list(itertools.islice(seeds, min(missing, 100))))
            print(
                len(results),
                "trials;",
                sum(bool(one.violations) for one in results),
                "wrong",
                flush=True,
            )
    print(summary(results))
    sys.exit(any(result.violations for result in results))


if __name__ == "__main__":
    with janitor.on_duty():
        main()

"""``make chaos``: real applies, a competing twin, and one fault at a random instant.

A seed fixes each trial's engine, wrapper, fault and instants; the scheduler does the rest. What
is true of the lock is read off a proxy that sees every request, with who sent it.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from lab import backends, janitor, servers, wrappers
from lab.running import attempt, is_alive
from lab.sites import APPLY, ENGINES, MID_APPLY, TFINIT, Site
from lab.standins import Proxy
from lab.waiting import until

GRACE = 6
WRAPPERS = ["none", "shell", "controller", "pipe", "nested"]
FAULTS = {}


def fault(name):
    """A fault returns a list of what it hit. One that lies in wait adds to it later."""
    return lambda function: FAULTS.setdefault(name, function)


class Result(NamedTuple):
    seed: int
    plan: str
    fault: str
    violations: list
    remains: str | None  # the reported reason, if our lock is still there
    released: bool
    contested: bool  # the twin and our run met at the lock
    hit: bool  # our run held the lock when the fault came, and the fault found its target


class LockProxy(Proxy):
    """Knows whose the lock is. The twin's requests are told by their User-Agent."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.owner = None
        self.stolen = self.contested = False
        self.busy = 0

    def answer(self, request):
        with self.mutex:
            self.busy += 1
        try:
            return super().answer(request)
        finally:
            with self.mutex:
                self.busy -= 1

    def _pass_on(self, request):
        if not request.path.endswith(".tflock") or request.method not in ("PUT", "DELETE"):
            return super()._pass_on(request)
        sender = "twin" if is_twin(request) else "ours"
        with self.mutex:
            reply = super()._pass_on(request)
            self.contested |= reply[0] == 412
            if reply[0] < 300:
                self.stolen |= request.method == "DELETE" and (self.owner, sender) == (
                    "twin",
                    "ours",
                )
                self.owner = sender if request.method == "PUT" else None
            return reply


def is_twin(request):
    return "lab-twin" in request.headers.get("User-Agent", "")


def send(number, processes):
    """Those that were there to get the signal."""
    reached = []
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process)
    return reached


class Reader(threading.Thread):
    """Copies one of the run's output pipes to its log, until told to close or stall."""

    def __init__(self, log):
        super().__init__(daemon=True)
        self.read, self.write = os.pipe()
        self.log, self.mode = log, "copy"
        os.set_blocking(self.read, False)
        self.start()

    def run(self):
        with open(self.log, "ab", buffering=0) as log:
            while self.mode != "close":
                data = self.mode == "copy" and attempt(lambda: os.read(self.read, 1 << 16))
                log.write(data) if data else time.sleep(0.003)
        os.close(self.read)

    def stall(self):
        """Whether the pipe is now full."""
        self.mode = "stall"
        time.sleep(0.01)
        with contextlib.suppress(OSError):
            fd = os.open(f"/proc/self/fd/{self.read}", os.O_WRONLY | os.O_NONBLOCK)
            try:
                while True:
                    os.write(fd, b"\n" * fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
            except BlockingIOError:
                return True
            finally:
                os.close(fd)
        return False


class Trial:
    """With no ``span`` the fault is aimed: it comes while our run works and the twin queues.

    That run is too long to end by itself.
    """

    def __init__(self, seed, span, minio, folder, proxy):
        self.seed, self.proxy, self.aimed = seed, proxy, span is None
        span = span or 0
        self.chance = chance = random.Random(seed)
        self.fault = chance.choice(sorted(FAULTS))
        self.wrapper = chance.choice(WRAPPERS)
        if self.aimed and self.fault in ("kill the parent", "closed output"):
            self.wrapper = "shell"  # a parent to kill, and the engine's own output to close
        self.pid_1 = chance.random() < 0.7 or self.fault == "full state directory"
        self.instant, self.twin_delay = chance.uniform(0, span), chance.uniform(-0.3, span)
        backend = backends.S3(minio, via=proxy.url)
        self.site = site = Site(folder, chance.choice(ENGINES), backend, 300 if self.aimed else 1)
        site.config["max_retries"] = 2
        self.arguments = [*APPLY, *(["-lock-timeout=20s"] if chance.random() < 0.5 else [])]
        self.stopped_at = None
        self.graceful = True  # nothing but a request to stop was done to the run

    def command(self):
        engine = [self.site.engine, *self.arguments]
        return {
            "none": engine,
            "shell": ["sh", "-c", '"$@"; echo done', "-", *engine],
            "controller": [*wrappers.controller(self.site, "once")[:5], *engine],
            "pipe": ["sh", "-c", '"$@" | cat', "-", *engine],
            "nested": [TFINIT, *engine],
        }[self.wrapper]

    def run(self):
        site = self.site.init()
        site.state_dir.mkdir()
        twin = threading.Timer(max(self.twin_delay, 0), self.start_twin)
        if not self.aimed:
            twin.start()
        time.sleep(max(-self.twin_delay, 0))
        self.log = site.root / "ours"
        self.stdout, self.stderr = Reader(self.log), Reader(self.log)
        options = [f"--grace={GRACE}", "--state-dir", site.state_dir, "--report", site.report_file]
        # The window before Python runs is closed as in the image.
        argv = ["env", "--block-signal=TERM", TFINIT, *options, "--", *self.command()]
        if self.fault == "full state directory":
            fill = 'mount -t tmpfs -o size=4k none "$0"; cat /dev/zero 2>&- >"$0/full"; exec "$@"'
            argv = ["sh", "-c", fill, site.state_dir, *argv]
        streams = {"stdout": self.stdout.write, "stderr": self.stderr.write}
        self.ours = site.start(*argv, namespace=self.pid_1, **streams)
        self.main = self.ours.main
        began = time.monotonic()
        for fd in streams.values():
            os.close(fd)
        try:
            until(lambda: TFINIT in attempt(self.main.cmdline, [TFINIT])[:3])
            time.sleep(max(0, began + self.instant - time.monotonic()))
            if self.aimed:
                until(lambda: MID_APPLY in self.log.read_text(), "our run to be half done")
                twin.start()
                until(lambda: self.proxy.contested, "the twin to ask for the lock")
            self.was_holding = self.proxy.owner == "ours"
            self.targets = FAULTS[self.fault](self)
            self.ours.wait(60)
            self.ended_at = time.monotonic()
            twin.join()
            return self.judge()
        finally:
            twin.cancel()
            if twin.is_alive():
                twin.join()
            self.stdout.mode = self.stderr.mode = "close"

    def start_twin(self):
        """It queues for the lock, holds it at the approval prompt, and changes nothing."""
        script = '"$ENGINE" apply -no-color -lock-timeout=30s'
        answer = "(sleep 0.5; echo no)" if self.seed % 2 else "sleep 4"
        env = {"TF_APPEND_USER_AGENT": "lab-twin"}
        self.site.start("sh", "-c", f"{answer} | {script}", env=env, namespace=True)

    def stop(self, number=signal.SIGTERM):
        # Only TERM is blocked from the first instant; as PID 1 an earlier INT or HUP is dropped.
        status = attempt(Path(f"/proc/{self.main.pid}/status").read_text, "")
        if number == signal.SIGTERM or "SigBlk:\tff" in status:
            self.stopped_at = self.stopped_at or time.monotonic()
        return send(number, [self.main])

    def kill(self, processes):
        self.graceful = False
        return send(signal.SIGKILL, processes)

    def judge(self):
        site, proxy, wrong = self.site, self.proxy, []
        if self.stopped_at and self.ended_at - self.stopped_at > GRACE:
            wrong.append(f"exited {self.ended_at - self.stopped_at:.1f}s after the stop")
        with contextlib.suppress(TimeoutError):
            until(lambda: not self.ours.survivors(), timeout=2)
        if survivors := self.ours.survivors():
            wrong.append(f"left {[attempt(process.cmdline) for process in survivors]}")
        proxy.fault = lambda request: None
        if self.fault == "kill everything":
            site.report_file.unlink(missing_ok=True)
            options = ["--state-dir", site.state_dir, "--report", site.report_file]
            site.start(TFINIT, "recover", *options, namespace=self.pid_1).wait()
        until(lambda: not proxy.busy)
        held = proxy.owner == "ours"

        if proxy.stolen:
            wrong.append("released the twin's lock")
        finished = re.search(r"time_static.done: Creation complete", self.log.read_text())
        runs = site.report()["runs"] if site.report_file.exists() else []
        saved = all(run["state"] == "saved" for run in runs)
        if finished and self.graceful and "time_static" not in site.saved():
            wrong.append("lost a finished resource after a graceful stop")
        elif finished and runs and saved and "time_static" not in site.saved():
            wrong.append("said saved, but a finished resource is missing")
        reasons = [run["why"] for run in runs if run["lock"] in ("kept", "unknown")]
        if held and not reasons:
            wrong.append(f"our lock remains, but the report says {[run['lock'] for run in runs]}")
        if not held and any(run["lock"] == "kept" for run in runs):
            wrong.append("said kept, but our lock is gone")
        plan = f"{site.name}, {self.wrapper}, {'PID 1' if self.pid_1 else 'wrapper'}"
        if wrong:
            text = re.sub(r"\n+", "\n", self.log.read_text())[-2500:]
            print(f"seed {self.seed}: {wrong}\n{text}\n{json.dumps(runs)}", file=sys.stderr)
        return Result(
            *(self.seed, f"{plan}, at {self.instant:.2f}s", self.fault, wrong),
            remains=(reasons or ["not reported"])[0] if held else None,
            released=any(run["lock"] == "released" for run in runs),
            contested=proxy.contested,
            hit=self.was_holding and bool(self.targets),
        )


for _name in ("TERM", "INT", "HUP"):
    fault(_name)(lambda trial, name=_name: trial.stop(signal.Signals[f"SIG{name}"]))


@fault("group signal")
def _(trial):
    trial.stopped_at = time.monotonic()
    trial.graceful = trial.wrapper != "controller"  # it dies of the signal, and kills its engine
    number = trial.chance.choice([signal.SIGTERM, signal.SIGINT])
    # Not with killpg, which would also hit the `unshare` that stands for the container runtime.
    group = [trial.main, *attempt(lambda: trial.main.children(recursive=True), [])]
    leader = trial.ours.popen.pid
    return send(number, [member for member in group if group_of(member) == leader])


def group_of(process):
    return attempt(lambda: os.getpgid(process.pid))


@fault("repeated signals")
def _(trial):
    reached = []
    for _ in range(3):
        reached += trial.stop(trial.chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP]))
        time.sleep(trial.chance.uniform(0, 0.1))
    return reached


@fault("kill the engine")
def _(trial):
    return trial.kill(trial.ours.engines()[:1])


@fault("kill a provider")
def _(trial):
    return trial.kill(trial.ours.providers())


@fault("kill the parent")
def _(trial):
    parents = [attempt(engine.parent) for engine in trial.ours.engines()[:1]]
    return trial.kill([parent for parent in parents if parent and parent != trial.main])


@fault("kill everything")
def _(trial):
    engines = trial.ours.engines()
    trial.kill([trial.main] if trial.pid_1 else [])
    for _ in range(0 if trial.pid_1 else 2):
        attempt(lambda: trial.ours.signal_group(signal.SIGKILL))
        trial.kill(trial.ours.survivors())
    return engines


@fault("paused provider")
def _(trial):
    paused = send(signal.SIGSTOP, trial.ours.providers())
    trial.stop()
    return paused


@fault("closed output")
def _(trial):
    reader, writers = trial.chance.choice([trial.stdout, trial.stderr]), trial.ours.engines()
    reader.mode = "close"
    if trial.chance.random() < 0.5 and not trial.aimed:  # aimed, the loss alone must end the run
        trial.stop()
    return writers


@fault("blocked output")
def _(trial):
    reader = trial.chance.choice([trial.stdout, trial.stderr])
    full = [reader] if reader.stall() else []
    trial.stop()
    return full


@fault("slow backend")
def _(trial):
    delay, delayed = trial.chance.uniform(0.05, 0.4), []

    def hold_up(request):
        if not is_twin(request):
            delayed.append(request)
            time.sleep(delay)

    trial.proxy.fault = hold_up
    trial.stop()
    return delayed


@fault("failing backend")
def _(trial):
    trial.graceful = False
    end, refused = time.monotonic() + trial.chance.uniform(0.1, 2), []

    def refuse(request):
        # Aimed, the outage waits for a request, however slow the machine is.
        if not is_twin(request) and (time.monotonic() < end or (trial.aimed and not refused)):
            refused.append(request)
            return 503

    trial.proxy.fault = refuse
    trial.stop()
    return refused


@fault("full state directory")
def _(trial):
    as_it_sees_it = f"/proc/{trial.main.pid}/root{trial.site.state_dir}"
    full = attempt(lambda: os.statvfs(as_it_sees_it).f_bavail) == 0
    trial.stop()
    return [trial.site.state_dir] if full else []


class _Bucket:
    """The part of a MinIO server that a worker process needs."""

    def __init__(self, url):
        self.url, self.s3 = url, servers.aws("s3", url)


def fault_of(seed):
    return random.Random(seed).choice(sorted(FAULTS))


def trial(seed, span, url):
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, LockProxy(url) as proxy:
        one = Trial(seed, span, _Bucket(url), folder, proxy)
        try:
            return one.run()
        except TimeoutError as error:
            print(f"seed {seed}: {error}\n{one.log.read_text()[-1500:]}", file=sys.stderr)
            return Result(seed, one.wrapper, one.fault, ["hung"], None, False, False, False)
        finally:
            one.site.close()


def undisturbed_span(url):
    """How long a run takes from process start to exit."""
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, Proxy(url) as proxy:
        site = Site(folder, "terraform", backends.S3(_Bucket(url), via=proxy.url), 1).init()
        began = time.monotonic()
        assert site.supervise().wait() == 0
        return time.monotonic() - began


def summary(results):
    lines = ["| Fault | Trials | Violations | Released by tfinit | Our lock remains |"]
    lines.append("|---|--:|--:|--:|--:|")
    groups = {name: [result for result in results if result.fault == name] for name in FAULTS}
    for name, group in (groups | {"all": results}).items():
        counts = [sum(bool(getattr(result, field)) for result in group) for field in COUNTED]
        lines.append(f"| {name} | {len(group)} | " + " | ".join(map(str, counts)) + " |")
    lines.append(
        f"\nThe twin and our run met at the lock in {sum(result.contested for result in results)}."
    )
    lines.append(
        f"The fault hit a run that held its lock in {sum(result.hit for result in results)}."
    )
    reasons = collections.Counter(
        (result.fault, result.remains) for result in results if result.remains
    )
    lines += [f"{count} remained ({name}): {why}" for (name, why), count in reasons.most_common()]
    lines += [
        f"seed {result.seed} ({result.fault}; {result.plan}): {result.violations}"
        for result in results
        if result.violations
    ]
    return "\n".join(lines)


COUNTED = ("violations", "released", "remains")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--fault", choices=FAULTS, help="run only the seeds with this fault")
    given = parser.parse_args()
    seeds = range(given.seed, given.seed + given.trials)
    seeds = [seed for seed in seeds if given.fault in (None, fault_of(seed))]
    afresh = multiprocessing.get_context("spawn")  # a fork would keep the janitor waiting
    with servers.Minio() as minio, ProcessPoolExecutor(given.jobs, afresh) as pool:
        span = max(pool.map(undisturbed_span, [minio.url] * given.jobs))
        print(f"{len(seeds)} trials, each with a fault in its first {span:.2f}s", flush=True)
        results = list(pool.map(trial, seeds, [span] * len(seeds), [minio.url] * len(seeds)))
    print(summary(results))
    sys.exit(any(result.violations for result in results))


if __name__ == "__main__":
    with janitor.on_duty():
        main()

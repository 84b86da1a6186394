"""One trial: a real apply, a competing twin, one fault, a retry, and the judgement of it all."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from lab import backends, objects, wrappers
from lab.kernels import KERNELS
from lab.running import attempt
from lab.sites import APPLY, ENGINES, TFINIT, Site
from lab.waiting import until
from tools.campaign.faults import FAULTS, IN_A_HOLD, NEED_MOUNTS, NEED_SHIELD, send
from tools.campaign.witnesses import Reader

GRACE = 6
WORK = 3  # seconds that the slow calls take together
EARLY = 0.1  # the share of faults that are aimed at the run's start, before it has its lock
SHIELDS = {None: ["--no-shield"], "default": [], "sessions": ["--shield"]}
DESTROYED = "destroys with no warning"
WRAPPERS = ["none", "shell", "controller", "pipe", "nested"]


class Result(NamedTuple):
    seed: int
    plan: str
    fault: str
    violations: list
    remains: str | None  # the reported reason, if our lock is still there and was not kept
    released: bool
    contested: bool  # the twin and our run met at the lock
    hit: bool  # our run held the lock when the fault came, and the fault found its target
    held_for: float = 0.0  # by then
    kept: bool = False  # our lock was shown to be ours, and left to stop an unsafe retry
    retry: str = ""  # what became of the next apply
    has_journal: bool = True


class Trial:
    """An ``aimed`` fault comes while the twin queues, at a run too long to end by itself."""

    def __init__(self, seed, minio, folder, proxy, aimed=False):
        self.seed, self.proxy, self.aimed = seed, proxy, aimed
        self.chance = chance = random.Random(seed)
        self.fault = chance.choice(sorted(FAULTS))
        self.wrapper = chance.choice(WRAPPERS)
        if self.aimed and self.fault in ("kill the parent", "closed output"):
            self.wrapper = "shell"  # a parent to kill, and the engine's own output to close
        self.pid_1 = chance.random() < 0.7 or self.fault in NEED_MOUNTS
        self.shield = chance.choice(list(SHIELDS))
        if self.fault in NEED_SHIELD:
            self.shield = "sessions"
        if self.fault in IN_A_HOLD:
            self.shield = self.shield or "default"  # or there would be no journal
            self.pid_1 &= self.fault != "kill its tfinit in a hold"
        if self.aimed and self.fault == "closed output":
            self.shield = None  # it notices only at the engine's next write
        self.is_early = chance.random() < EARLY and not aimed
        self.instant = chance.uniform(0, 0.5 if self.is_early else WORK + 0.5) * (not aimed)
        self.twin_delay = chance.uniform(-0.3, WORK) * (not aimed)
        proxy.twin_is_eager = chance.random() < 0.5
        backend = backends.S3(minio, via=proxy.url)
        self.site = site = Site(folder, chance.choice(ENGINES), backend).with_defaults()
        site.kernel, site.config["max_retries"] = chance.choice(KERNELS), 2
        site.env |= {"TF_DISABLE_PLUGIN_TLS": "1", "GOGC": "400"}  # these save CPU time
        self.cloud, self.records = objects.Objects(site), site.state_dir
        self.recoveries, self.copy = 0, None
        self.arguments = [*APPLY, *(["-lock-timeout=20s"] if chance.random() < 0.5 else [])]
        # The default keeps the lock of a half-done apply, so it alone would test few releases.
        self.unlock = ["--unlock=own"] * (aimed or chance.random() < 0.5)
        self.calls = 1 if aimed or self.fault in IN_A_HOLD else chance.choice([1, 8])
        self.twin = self.stopped_at = None
        self.graceful = True  # nothing but a request to stop was done to the run

    def command(self):
        engine = [self.site.name, *self.arguments]
        return {
            "none": engine,
            "shell": ["sh", "-c", '"$@"; echo done', "-", *engine],
            "controller": [*wrappers.controller(self.site, "once")[:5], *engine],
            "pipe": ["sh", "-c", '"$@" | cat', "-", *engine],
            "nested": [TFINIT, *engine],
        }[self.wrapper]

    def run(self):
        with self.cloud, contextlib.ExitStack() as self.cleanup:
            self.cloud.declare(self.calls, 300 if self.aimed else WORK / self.calls)
            return self._play()

    def _play(self):
        site = self.site.init()
        site.state_dir.mkdir()
        twin = threading.Timer(max(self.twin_delay, 0), self.start_twin)
        if not self.aimed:
            twin.start()
        time.sleep(max(-self.twin_delay, 0))
        self.log = site.root / "ours"
        self.stdout, self.stderr = Reader(self.log), Reader(self.log)
        options = [f"--grace={GRACE}", "--state-dir", site.state_dir, "--report", site.report_file]
        options += [*self.unlock, *SHIELDS[self.shield]]
        options += [f"--finish={WORK}"] * (self.fault in IN_A_HOLD)
        # The window before Python runs is closed as in the image.
        argv = ["env", "--block-signal=TERM", TFINIT, *options, "--", *self.command()]
        if self.fault == "full state directory":
            small = 'mount -t tmpfs -o size=64k none "$0"; exec "$@"'
            argv = ["sh", "-c", small, site.state_dir, *argv]
        streams = {"stdout": self.stdout.write, "stderr": self.stderr.write}
        self.ours = site.start(*argv, namespace=self.pid_1, **streams)
        self.main = self.ours.main
        self.proxy.is_run_alive = lambda: bool(self.ours.engines())
        began = time.monotonic()
        for fd in streams.values():
            os.close(fd)
        try:
            until(lambda: TFINIT in attempt(self.main.cmdline, [TFINIT])[:3])
            if self.fault == "full state directory":
                self.keep_small_volume()
            if not self.is_early:
                until(lambda: self.proxy.locked_at or self.ours.popen.poll() is not None)
                began = self.proxy.locked_at or began
            time.sleep(max(0, began + self.instant - time.monotonic()))
            if self.aimed:
                until(lambda: objects.UNDER_WAY in self.log.read_text(), "our run to be half done")
                twin.start()
                until(lambda: self.proxy.contested, "the twin to ask for the lock")
            self.was_holding = self.proxy.owner == "ours"
            self.held_for = time.monotonic() - self.proxy.locked_at if self.was_holding else 0.0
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

    def keep_small_volume(self):
        """It is mounted in the container alone, and the retry has to find it too."""
        inside = f"/proc/{self.main.pid}/root{self.site.state_dir}"
        until(lambda: os.stat(inside).st_dev != os.stat(self.site.state_dir).st_dev)
        self.cleanup.callback(os.close, folder := os.open(inside, os.O_RDONLY))
        self.records = f"/proc/{os.getpid()}/fd/{folder}"

    def start_twin(self):
        """It queues for the lock, holds it at the approval prompt, and changes nothing."""
        script = '"$ENGINE" apply -no-color -lock-timeout=30s'
        answer = "(sleep 0.5; echo no)" if self.seed % 2 else "sleep 4"
        env = {"TF_APPEND_USER_AGENT": "lab-twin"}
        self.twin = self.site.start("sh", "-c", f"{answer} | {script}", env=env, namespace=True)

    def stop(self, number=signal.SIGTERM):
        # Only TERM is blocked from the first instant; as PID 1 an earlier INT or HUP is dropped.
        status = attempt(Path(f"/proc/{self.main.pid}/status").read_text, "")
        if number == signal.SIGTERM or "SigBlk:\tff" in status:
            self.stopped_at = self.stopped_at or time.monotonic()
        return send(number, [self.main])

    def above_engine(self, levels):
        """With the shield, its keeper is one above and its front two."""
        found = self.ours.engines()[:1]
        for _ in range(levels):
            found = list(filter(None, [attempt(one.parent) for one in found]))
        return [one for one in found if one != self.main and one.pid != self.ours.popen.pid]

    def recover(self, folder, *options):
        env = {"TF_APPEND_USER_AGENT": "lab-recovery"}
        argv = TFINIT, "recover", "--state-dir", folder, *self.unlock, *options
        return self.site.start(*argv, env=env, namespace=self.pid_1)

    def reported_runs(self):
        """By the run's own tfinit, or by those that recover it."""
        site, reports = self.site, [self.site.report_file]
        if self.recoveries:
            reports = [site.root / f"report{number}" for number in range(self.recoveries)]
            for one in [self.recover(site.state_dir, "--report", path) for path in reports]:
                one.wait()
        if self.copy:
            self.recover(self.copy).wait()
        found = [json.loads(path.read_text()) for path in reports if path.exists()]
        return [run for report in found for run in report["runs"]]

    def mistakes_in_journal(self, runs):
        """The engine's output and the real state are the truth."""
        saved = self.cloud.saved()
        made = re.findall(r"(?m)^(\S+): Creation complete", self.log.read_text())
        lost = set(made) - saved
        for known in filter(None, (run.get("untracked") for run in runs)):
            named = {one["address"] for one in known["created"] + known["in_flight"]}
            if known["complete"] and lost - named:
                yield f"the journal does not name {lost - named}"
            for one in known["created"] if known["compared"] else ():
                if one["address"] in saved:
                    yield f"the journal says that the state lacks {one['address']}"

    def retry(self, runs, wrong):
        """With no option but the place of the records, once the twin is out of the way."""
        self.proxy.turn_twin_away()
        if self.twin:
            self.twin.close()
        if self.proxy.owner == "twin":
            self.site.run("force-unlock", "-force", self.site.backend.lock())
        is_in_sight = self.records == self.site.state_dir
        argv, earlier = (TFINIT, "--state-dir", self.records), len(self.site.started)
        outcomes = self.cloud.retry(*argv, namespace=self.pid_1 and is_in_sight)
        journals = filter(None, (run.get("untracked") for run in runs))
        announced = {one["address"] for known in journals for one in known["tainted"]}
        said = "".join(one.output() for one in self.site.started[earlier:])
        announced |= set(re.findall(r"(?m)^tfinit: .*? untaint (?:-lock=false )?([\w.]+)", said))
        if set(self.cloud.destroyed) - announced:
            outcomes.append(DESTROYED)
        # --no-shield gives up the journal, and with it the refusal and the warning. The summary
        # counts those trials apart.
        harm = [one for one in outcomes if one in (objects.DUPLICATED, DESTROYED)]
        if outcomes[-1] not in (objects.CONVERGED, objects.REFUSED, *(() if self.shield else harm)):
            wrong.append(f"the retry {outcomes[-1]}")
        return (harm or outcomes)[0]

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
        runs = self.reported_runs()
        until(lambda: not proxy.busy)
        held = proxy.owner == "ours"

        if proxy.stolen:
            wrong.append("released the twin's lock")
        finished = set(re.findall(r"(?m)^(\S+): Creation complete", self.log.read_text()))
        if proxy.took_from_live_run:
            wrong.append("released the lock of a live run")
        was_forced = any(run["times"]["forced"] for run in runs)
        if self.graceful and not was_forced and "Two interrupts" in self.log.read_text():
            wrong.append("the engine counted two interrupts")
        wrong += self.mistakes_in_journal(runs)
        saved = all(run["state"] == "saved" for run in runs)
        lost = finished - self.cloud.saved()
        if lost and self.graceful:
            wrong.append("lost a finished resource after a graceful stop")
        elif lost and runs and saved:
            wrong.append("said saved, but a finished resource is missing")
        reasons = [run["why"] for run in runs if run["lock"] in ("kept", "unknown")]
        if held and not reasons:
            wrong.append(f"our lock remains, but the report says {[run['lock'] for run in runs]}")
        if not held and any(run["lock"] == "kept" for run in runs):
            wrong.append("said kept, but our lock is gone")
        plan = f"{site.name}, {self.wrapper}, {'PID 1' if self.pid_1 else 'wrapper'}, {site.kernel}"
        plan += f", shield: {self.shield}, {self.calls} calls, {self.unlock or 'safe'}"
        is_kept = any(run["lock"] == "kept" and run["blocks_retry"] for run in runs)
        hit = self.was_holding and bool(self.targets)
        retry = self.retry(runs, wrong) if self.cloud.made or hit else ""
        if wrong:
            text = re.sub(r"\n+", "\n", self.log.read_text())[-2500:]
            text += f"\nThe retry:\n{site.started[-1].output()[-1500:]}"
            print(f"seed {self.seed}: {wrong}\n{text}\n{json.dumps(runs)}", file=sys.stderr)
        return Result(
            *(self.seed, f"{plan}, at {self.instant:.2f}s", self.fault, wrong),
            remains=(reasons or ["not reported"])[0] if held and not is_kept else None,
            released=any(run["lock"] == "released" for run in runs),
            contested=proxy.contested,
            hit=hit,
            kept=is_kept,
            held_for=self.held_for,
            retry=retry,
            has_journal=bool(self.shield),
        )

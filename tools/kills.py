"""``make kills``: kill real applies at random instants, repair and retry them, and judge by moto.

No option changes what tfinit does. The killed apply starts its own AWS provider. The commands after
it share a running one, since each start costs seconds.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import shlex
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lab import backends, cloud, janitor, servers, standins
from lab.cloud import OPERATIONS, Cloud
from lab.printed import logged, questions, repair_command
from lab.sites import ENGINES, TFINIT, Site
from lab.waiting import until

STYLES = {"colour": [], "plain": ["-no-color"], "json": ["-json"]}
# The values of ``Trial.after`` that are no count of operations.
PLANNING, UPLOADING, UNLOCKING = -1, OPERATIONS, OPERATIONS + 1
BEGUN = re.compile(r": (Destroying|Creating\.\.\.(?! \[id=x))")  # a key has those words too
HEADINGS = "Kills", "Trials", "Of the trials with answers", "Answers", "Objects"
HEADINGS += ("Destroyed after a warning",)
MOST_COMMANDS, PATIENCE = 4, 600


class Trial(NamedTuple):
    seed: int
    engine: str
    style: str
    victim: str  # the engine, or the whole container
    after: int  # operations have finished
    delay: float = 0  # and this many seconds have passed
    saved_plan: bool = False
    stalls: int = 0  # at this write the cloud stalls so long that the engine saves in mid-run

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        how = dice.choice(list(STYLES)), dice.choice(["engine", "container"])
        after, delay = dice.randint(PLANNING, UNLOCKING), round(dice.uniform(0, 0.4), 2)
        saved_plan = dice.random() < 0.2
        stalls = dice.randint(1, after - 3) if after > 3 and dice.random() < 0.3 else 0
        return cls(seed, ENGINES[seed % 2], *how, after, delay, saved_plan, stalls)


class Play:
    """One trial. ``counts`` has what happened, each under a heading and a row."""

    def __init__(self, trial, site, front, storage):
        self.trial, self.site, self.cloud, self.storage = trial, site, front, storage
        self.counts, self.mistakes = collections.Counter(), []
        self._said = []  # all of tfinit's own words
        self._warnings = []  # of the repair's last command, since that is what a person acts on
        self._asked = set()
        self._unnamed = {}  # the objects that the journal has missed, by their addresses

    def run(self):
        self._kill()
        self.cloud.share_provider()
        before, passwords, lost = (
            self.cloud.objects(),
            self.cloud.passwords(),
            self.cloud.untracked(),
        )
        calls = len(self.cloud.requests)
        retry = self._apply("-auto-approve")
        is_refused = self._end(retry) == 125
        if is_refused:
            self.mistakes += [f"the refused retry called {one}" for one in self.cloud.writes(calls)]
        self._check_journal(self._untracked(), lost)
        if is_refused:
            if not self._repair(retry.output()):
                return
            imported = lost & self.cloud.objects() - self.cloud.untracked()
            self.counts["Objects", "imported"] += len(imported)
            before, calls = self.cloud.objects(), len(self.cloud.requests)
            self._end(retry := self._apply("-auto-approve"))
        else:
            self.counts["Trials", "needed no repair"] += 1
        for at, key in self._unnamed.items():
            self.counts["Objects", "missed by the journal"] += 1
            self.mistakes += [f"unnamed, and not asked about: {at} {key}"] * (at not in self._asked)
        if code := retry.wait():
            self.mistakes.append(f"the retry exited {code}")
        self._check_losses(before, passwords, self.cloud.writes(calls))
        self._check_result()
        self._check_secrets(passwords | self.cloud.passwords())

    def _apply(self, *arguments):
        site = self.site
        report = site.root / f"report-{len(site.started)}.json"
        command = site.name, "apply", "-parallelism=3", *STYLES[self.trial.style], *arguments
        return site.start(TFINIT, "--report", report, "--", *command, namespace=True)

    def _end(self, running):
        code = running.wait(PATIENCE)
        until(lambda: not running.survivors())
        self._said += re.findall(r"(?m)^tfinit:.*", running.output())
        return code

    def _kill(self):
        trial, is_over = self.trial, threading.Event()
        if trial.saved_plan:
            self.site.run("plan", "-out=saved")
        planned = len(self.cloud.requests)
        self.cloud.be_slow(trial.seed, trial.stalls)
        running, is_held = self._apply("saved" if trial.saved_plan else "-auto-approve"), []

        def finished():
            return len(re.findall(r": (?:Creation|Destruction) complete", running.output()))

        def hold(request):
            """The apply must not end before its kill. Its saves in mid-run go through."""
            is_upload = request.method == "PUT" and b'"resources"' in request.body
            is_last = request.method == "DELETE" if trial.after == UNLOCKING else is_upload
            if is_last and finished() == OPERATIONS and not is_over.is_set():
                is_held.append(request)
                return is_over.wait() and 503

        def is_time():
            assert running.popen.poll() is None, running.output()
            if trial.after == PLANNING:
                return (
                    self.site.backend.lock() if trial.saved_plan else self.cloud.requests[planned:]
                )
            if trial.after >= UPLOADING:
                return is_held
            return finished() >= trial.after and BEGUN.search(running.output())

        self.storage.fault = hold
        try:
            until(is_time, running.output, PATIENCE)
            time.sleep(trial.delay)
            (running.engine if trial.victim == "engine" else running.main).kill()
            self.counts["Kills", "with a write in flight"] += self.cloud.is_writing()
            self._end(running)
        finally:
            is_over.set()
        self.cloud.settle()
        has_begun = BEGUN.search(running.output())
        phase = "after the last operation" if finished() == OPERATIONS else "among the operations"
        self.counts["Kills", phase if has_begun else "before the first operation"] += 1
        has_saved = json.loads(self.site.backend.state())["serial"] > 1
        self.counts["Kills", "after a save"] += has_saved

    def _untracked(self):
        """What tfinit said of the killed run: at once, or else when it was retried."""
        for path in sorted(self.site.root.glob("report-*.json")):
            for run in json.loads(path.read_text())["runs"]:
                if run["exit_code"] != 0 and run["untracked"]:
                    return run["untracked"]
        return {"created": [], "replaced": [], "in_flight": []}

    def _check_journal(self, untracked, lost):
        made = untracked["created"] + untracked["replaced"]
        named = {(one["address"], one["id"]) for one in made if one["address"][:7] != "random_"}
        cut_off = {one["address"] for one in untracked["in_flight"] if one["action"] == "create"}
        truth = {(one.address, one.id) for one in lost}
        self._unnamed = {at: key for at, key in truth - named if at not in cut_off}
        self.mistakes += [f"false ID: {at} {key}" for at, key in named - truth]
        self.counts["Objects", "that the state lacked"] += len(lost)
        self.counts["Objects", "named with their IDs"] += len(truth & named)

    def _repair(self, refusal):
        """Runs the printed command, and answers its questions, until it succeeds."""
        printed = repair_command(refusal)
        calls, answers = len(self.cloud.requests), []
        for commands in range(1, MOST_COMMANDS + 1):  # noqa: B007
            command = TFINIT, "--log-format=json", *printed[1:], *answers
            repair = self.site.start(*command, namespace=True)
            code, output = repair.wait(PATIENCE), repair.output()
            self._said.append(output)
            self._warnings = logged(output, "repair_warning")
            asked = questions(output)
            if code != 1 or not asked:
                break
            answers = [word for address in asked for word in self._answer(address)]
        self.mistakes += [f"the repair called {call}" for call in self.cloud.writes(calls)]
        if code:
            self.mistakes.append(f"the repair exited {code} at command {commands}")
            return False
        self.mistakes += ["the repair left the lock"] * bool(self.site.backend.lock())
        if not self._asked:
            self.counts["Trials", "were repaired with no answer"] += 1
        else:
            self.counts["Trials", f"needed answers, and {commands} commands"] += 1
            self.counts[
                "Of the trials with answers", "needed one only for the type with no import"
            ] += self._asked == {cloud.ITEM}
        return True

    def _answer(self, address):
        """As a person would, who sees what the cloud holds."""
        self._asked.add(address)
        found = [
            one for one in self.cloud.objects() - self.cloud.outdated if one.address == address
        ]
        if not found:
            self.counts["Answers", "--absent: it was never made"] += 1
        elif found[0].import_id is None:
            self.cloud.delete_item()
            self.counts["Answers", "--absent: it has no import, and was deleted"] += 1
        else:
            is_plain = found[0].import_id == found[0].id
            self.counts[
                "Answers", f"--found: {'its ID' if is_plain else 'an ID of two parts'}"
            ] += 1
            return "--found", f"{address}={found[0].import_id}"
        return "--absent", address

    def _check_losses(self, before, passwords, calls):
        """The two old subnets are not counted: the configuration asks for their end."""
        after, deleted = self.cloud.objects(), set(map(cloud.DELETES.get, calls))
        for one in before - self.cloud.outdated:
            if one in after and one.address not in deleted:
                continue
            if warning := self._warning([one.address], ["destroy", "replace"]):
                words = warning.replace(one.address, cloud.type_of(one.address))
                self.counts["Destroyed after a warning", words] += 1
            else:
                self.mistakes.append(f"destroyed with no warning: {one.address} {one.id}")
        if passwords - self.cloud.passwords():
            self.counts["Objects", "given a new password"] += 1
            if not self._warning([cloud.PASSWORD, cloud.PARAMETER], ["rotate", "update"]):
                self.mistakes.append("the password was changed with no warning")

    def _warning(self, addresses, actions):
        for line in self._warnings:
            if line.get("address") in addresses and line["action"] in actions:
                return line["event"]
        return None

    def _check_result(self):
        objects, mistakes = self.cloud.objects(), self.mistakes
        counts = collections.Counter(one.address for one in objects)
        mistakes += [f"{counts[at]} objects for {at}" for at in cloud.ADDRESSES if counts[at] != 1]
        mistakes += [f"untracked: {one.address} {one.id}" for one in self.cloud.untracked()]
        gateways = [one for one in objects if one.address == cloud.GATEWAY]
        mistakes += [
            f"not provisioned: {one.id}" for one in gateways if not self.cloud.is_provisioned(one)
        ]
        mistakes += ["the lock remains"] * bool(self.site.backend.lock())
        command = self.site.engine, "plan", "-no-color", "-detailed-exitcode"
        plan = self.site.start(*command, namespace=True)
        mistakes += ["the last plan is not clean"] * bool(plan.wait(PATIENCE))

    def _check_secrets(self, passwords):
        printed = "".join(running.output() for running in self.site.started)
        made = re.findall(rf"{cloud.NAME}: Creation complete after \w+ \[id=([^\]]+)", printed)
        reports = [path.read_text() for path in self.site.root.glob("report-*.json")]
        said = "\n".join(self._said + reports)
        self.mistakes += [
            f"tfinit showed {secret}" for secret in {*passwords, *made} if secret in said
        ]


def play(trial, minio, moto, logs=None):
    """Returns the counts and the mistakes. ``logs`` is a folder for the output of each command."""
    with (
        tempfile.TemporaryDirectory(prefix="kills-") as folder,
        standins.Proxy(minio.url) as storage,
        contextlib.closing(Site(folder, trial.engine, backends.S3(minio, via=storage.url))) as site,
    ):
        site.with_defaults().env |= cloud.THRIFT
        with Cloud(site, moto) as front:
            game = Play(trial, site, front, storage)
            try:
                game.run()
            except Exception:  # the other trials go on
                game.mistakes.append(f"the trial broke off: {traceback.format_exc()}")
        if logs:
            told = [f"$ {shlex.join(one.popen.args)}\n{one.output()}\n" for one in site.started]
            Path(logs, f"{trial.seed}.log").write_text("".join(told))
        return +game.counts, game.mistakes


def print_totals(totals):
    for heading in HEADINGS:
        print(f"\n{heading}")
        for row in sorted(row for under, row in totals if under == heading):
            print(f"{totals[heading, row]:6}  {row}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=3, help="a trial waits for part of its time")
    parser.add_argument("--logs", type=Path, help="a folder for the output of each trial")
    given = parser.parse_args()
    if given.logs:
        given.logs.mkdir(parents=True, exist_ok=True)
    trials = [Trial.draw(given.seed + number) for number in range(given.trials)]
    totals, wrong = collections.Counter(), 0
    with servers.Minio() as minio, servers.Moto() as moto, ThreadPoolExecutor(given.jobs) as pool:
        results = pool.map(lambda trial: play(trial, minio, moto, given.logs), trials)
        for trial, (counts, mistakes) in zip(trials, results, strict=True):
            totals.update(counts)
            wrong += len(mistakes)
            print(*trial, *(f"-> {row}" for under, row in counts if under == "Trials"), flush=True)
            print(*(f"    MISTAKE: {one}\n" for one in mistakes), sep="", end="", flush=True)
    print_totals(totals)
    print(f"\n{wrong} mistakes in {len(trials)} trials")
    return bool(wrong)


if __name__ == "__main__":
    with janitor.on_duty():
        raise SystemExit(main())

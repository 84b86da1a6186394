"""A program under test, in a session or PID namespace of its own."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from math import inf
from pathlib import Path

import psutil

from lab.waiting import until

AS_ROOT = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
UNSHARE = ["unshare", *AS_ROOT, "--pid", "--fork", "--mount-proc", "--kill-child"]
# A test runner started with `&` or nohup would pass its ignored signals on.
DEFAULTS = ["env", "--default-signal"]

FOREGROUND_GROUP, FLAGS, STARTED = 8, 9, 22
PF_FORKNOEXEC = 0x40


def attempt(function, otherwise=None):
    try:
        return function()
    except (psutil.Error, OSError):
        return otherwise


def is_alive(process):
    return attempt(lambda: process.is_running() and process.status() != psutil.STATUS_ZOMBIE)


def is_probe(process):
    """Also true of a process that is on its way out, and no longer shows its environment."""
    environ = attempt(process.environ)
    return not environ or "TFINIT_HELPER" in environ


def stat_field(process, number):
    """Numbered as in proc(5). None if the process is gone."""
    stat = attempt(Path(f"/proc/{process.pid}/stat").read_text)
    return int(stat.rpartition(")")[2].split()[number - 3]) if stat else None


def has_called_exec(process):
    flags = stat_field(process, FLAGS)
    return flags is not None and not flags & PF_FORKNOEXEC


def oldest_first(processes):
    """Pids wrap. Within one tick of the clock, those above the latest pid are the older ones."""
    latest = int(Path("/proc/loadavg").read_text().split()[-1])
    return sorted(
        processes, key=lambda one: (stat_field(one, STARTED) or inf, one.pid <= latest, one.pid)
    )


def thread_states(process):
    states = set()
    for thread in attempt(lambda: os.listdir(f"/proc/{process.pid}/task"), []):
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/task/{thread}/stat") as stat:
            states.add(stat.read().rpartition(") ")[2][:1])
    return states


def has_handled_its_signals(process):
    with open(f"/proc/{process.pid}/status") as status:
        return "ShdPnd:\t0000000000000000" in status.read() and thread_states(process) == {"S"}


def freeze(process):
    process.suspend()
    until(lambda: thread_states(process) == {"T"}, "a process to stop")


class Running:
    """``main`` is the program: with ``namespace`` it is PID 1 there."""

    def __init__(self, argv, cwd, env, log, namespace=False, **streams):
        self.log = log
        self.signalled_at = None
        self._tag = uuid.uuid4().hex
        self._namespace = namespace
        with open(log, "ab") as output:
            self.popen = subprocess.Popen(
                [*DEFAULTS, *(UNSHARE if namespace else []), *map(os.fsdecode, argv)],
                cwd=cwd,
                env={name: value for name, value in env.items() if value is not None}
                | {"LAB_RUN": self._tag},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | streams,
            )
        self._top = psutil.Process(self.popen.pid)

    @property
    def main(self):
        return until(self._top.children, self._describe)[0] if self._namespace else self._top

    def children(self, recursive=False):
        return oldest_first(self.main.children(recursive))

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text, times=1, timeout=90):
        def seen():
            over = self.popen.poll() is not None and not self.survivors()
            assert self.output().count(text) >= times or not over, f"no {text!r} in {self.output()}"
            return self.output().count(text) >= times

        until(seen, lambda: f"{text!r} in {self._describe()}", timeout)
        return self

    def holding(self):
        """Wait until the apply is half done, and tfinit has seen it."""
        self.wait_for("time_sleep.slow: Creating...").wait_for("holding its lock")
        # That line comes before the call to the provider, and a stop that overtakes it is lost.
        busy = self.providers()
        busy += filter(None, [attempt(provider.parent) for provider in busy])
        until(lambda: not any({"R", "D"} & thread_states(process) for process in busy * 3))
        return self

    def identified(self, times=1):
        """Wait until tfinit also knows the ID of the run's lock."""
        return self.holding().wait_for("read the lock's ID", times)

    def below(self, prefix):
        """The processes whose executable's name starts with ``prefix``, oldest first."""
        found = (
            attempt(lambda: [self._top, *self._top.children(recursive=True)]) or self.survivors()
        )
        return [
            process
            for process in oldest_first(found)
            if os.path.basename(attempt(process.exe, "")).startswith(prefix) and is_alive(process)
        ]

    def engines(self):
        # An engine's child looks like an engine until its exec, so look again after that.
        names = ("terraform", "tofu")
        started = set(filter(has_called_exec, self.below(names))) - set(self.providers())
        return [one for one in self.below(names) if one in started and not is_probe(one)]

    def canaries(self):
        """Grandchildren first."""
        below = self.main.children(recursive=True)
        return [one for one in below[::-1] if attempt(one.name) == "canary" and is_alive(one)]

    def providers(self):
        return self.below("terraform-provider-")

    @property
    def engine(self):
        return until(self.engines, self._describe)[-1]

    def freeze_providers(self):
        providers = until(self.providers, self._describe)
        for provider in providers:
            freeze(provider)
        return providers

    def signal(self, number=signal.SIGTERM):
        self.signalled_at = self.signalled_at or time.monotonic()
        self.main.send_signal(number)
        return self

    def signal_group(self, number):
        os.killpg(self.popen.pid, number)

    def wait(self, timeout=90):
        until(
            lambda: self.popen.poll() is not None, lambda: f"the end of {self._describe()}", timeout
        )
        self.took = self.signalled_at and time.monotonic() - self.signalled_at
        return self.popen.returncode

    def interrupts(self):
        """How many the engines counted."""
        return sum(map(self.output().count, ("Interrupt received", "Two interrupts received")))

    def survivors(self):
        """All that we started and that lives, wherever it has been re-parented to."""
        everyone = (attempt(lambda pid=pid: psutil.Process(pid)) for pid in psutil.pids())
        return [
            process
            for process in everyone
            if process and attempt(process.environ, {}).get("LAB_RUN") == self._tag
        ]

    def close(self):
        while survivors := self.survivors():
            for process in survivors:
                attempt(process.kill)
        self.popen.kill()
        self.popen.wait()
        for stream in (self.popen.stdin, self.popen.stdout, self.popen.stderr):
            if stream:
                with contextlib.suppress(OSError):
                    stream.close()

    def _describe(self):
        return f"{self.popen.args}:\n{self.output()[-4000:]}"

"""Every kind of stop, for any init. Each stops a real apply as a platform would, and retries it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab import backends, objects, wrappers
from lab.pod import prestop
from lab.running import attempt, freeze
from lab.sites import APPLY, TFINIT, Site
from lab.terminal import Terminal
from lab.waiting import until

UNDER_WAY = 1.5  # seconds from the second object's beginning to the stop
BUDGET = 10
# How many calls the apply has left, and the seconds that each takes. Both outlast the budget.
PACES = {"quick calls": (45, 0.3), "a slow call": (1, 300)}
KINDS = {}


def kind(name, state_survives=True):
    return lambda function: KINDS.setdefault(name, (function, state_survives))


class Scene:
    def __init__(self, cloud, init, pace):
        self.cloud, self.site, self.init, self.ours = cloud, cloud.site, init, init == TFINIT
        self.site.with_defaults().env |= {"TFINIT_GRACE": str(BUDGET), "ENGINE": self.site.name}
        self.terminal, self.steps = None, []  # what its script has to write to `steps`
        self._pace = PACES[pace]
        cloud.declare(*self._pace)
        self.site.init()

    def let_it_take(self, seconds):
        """For a stop that the apply may have to outlast."""
        each = min(seconds, self._pace[1])
        self.cloud.declare(round(seconds / each), each)

    def start(self, *command, before=(), namespace=True):
        argv = [*before, self.init, "--", *(command or (self.site.name, *APPLY))]
        self.running = self.site.start(*argv, namespace=namespace).wait_for(objects.UNDER_WAY)
        time.sleep(UNDER_WAY)
        return self.running

    def type(self, line):
        self.terminal = Terminal(self.site)
        self.running = self.terminal.enter(f"{shlex.quote(str(self.init))} -- {line}; exit")
        self.running.wait_for(objects.UNDER_WAY)
        time.sleep(UNDER_WAY)
        return self.terminal

    @contextlib.contextmanager
    def slow(self, seconds=2):
        """The provider takes this long to stop."""
        providers = self.running.freeze_providers()
        yield
        time.sleep(seconds)
        for provider in providers:
            attempt(provider.resume)


def outcome(name, pace, init, minio):
    """What was wrong by the time of the platform's SIGKILL, and what became of the retry."""
    play, state_survives = KINDS[name]
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        contextlib.closing(Site(folder, "terraform", backends.S3(minio))) as site,
        objects.Objects(site) as cloud,
    ):
        scene = Scene(cloud, init, pace)
        try:
            play(scene)
            running = scene.running
            left = BUDGET - (time.monotonic() - (running.signalled_at or time.monotonic()))
            with contextlib.suppress(TimeoutError):
                until(lambda: not running.survivors(), timeout=left)
            steps = attempt((site.folder / "steps").read_text, "").split()
            faults = {
                "overran": running.survivors(),
                "state lost": state_survives and objects.DONE not in cloud.saved(),
                "2 interrupts": state_survives and running.interrupts() > 1,
                "wrong steps": steps != scene.steps,
            }
            site.close()
        finally:
            if scene.terminal:
                scene.terminal.close()
        return [text for text, found in faults.items() if found], cloud.retry(init, namespace=True)


@kind("TERM, engine is the command")
def _(scene):
    running = scene.start()
    with scene.slow():
        running.signal()


@kind("TERM, behind `sh -c`")
def _(scene):
    scene.start(*wrappers.shell()).signal()


def controller(scene, manner):
    return scene.start(*wrappers.controller(scene.site, manner, scene.site.name))


for _manner, _words in (("kill", "kills"), ("interrupt", "interrupts"), ("ignore", "never exits")):
    kind(f"TERM, controller that {_words}")(
        lambda scene, manner=_manner: controller(scene, manner).signal()
    )


@kind("TERM, behind Terragrunt")
def _(scene):
    command = wrappers.terragrunt(scene.site)
    scene.site.env["TG_TF_PATH"] = scene.site.name
    scene.start(*command).signal()


@kind("TERM, server that drains")
def _(scene):
    controller(scene, "drain").signal()


@kind("TERM three times")
def _(scene):
    running = scene.start()
    with scene.slow():
        for _ in range(3):
            attempt(running.signal) if running.popen.poll() is None else None
            time.sleep(0.02)


@kind("TERM, provider never stops")
def _(scene):
    scene.start().freeze_providers()
    scene.running.signal()


@kind("TERM, init nested in itself")
def _(scene):
    scene.start(scene.init, "--", *wrappers.shell()).signal()


@kind("preStop, then TERM, behind `sh -c`")
def _(scene):
    running = scene.start(*wrappers.shell())
    if scene.ours:
        prestop(scene.site, running).wait()
    running.signal()


@kind("INT, then TERM")
def _(scene):
    running = scene.start(namespace=False)
    with scene.slow():
        running.signal(signal.SIGINT).wait_for("Interrupt received").signal()


@kind("TERM to the group")
def _(scene):
    running = scene.start(namespace=False)
    with scene.slow():
        running.signal_group(signal.SIGTERM)


@kind("TERM to every process")
def _(scene):
    running = scene.start(namespace=False)
    with scene.slow():
        for process in [*reversed(running.main.children(recursive=True)), running.main]:
            attempt(process.terminate)


@kind("GNU `timeout`")
def _(scene):
    scene.start(before=["timeout", "600"], namespace=False).signal(signal.SIGALRM)


@kind("parent dies (`-p`)")
def _(scene):
    option = "" if "dumb" in str(scene.init) else "-p SIGTERM"  # dumb-init has no such option
    parent = ["sh", "-c", f'i=$1; shift; "$i" {option} "$@"; true', "-"]
    scene.start(before=parent, namespace=False).signal(signal.SIGKILL)


@kind("Ctrl-C")
def _(scene):
    scene.type(wrappers.SCRIPT).press("\x03")


@kind("Ctrl-C twice, provider stuck", state_survives=False)
def _(scene):
    terminal = scene.type(wrappers.SCRIPT)
    scene.running.freeze_providers()
    terminal.press("\x03").wait_for("Interrupt received")
    terminal.press("\x03")


@kind("Ctrl-C three times, engine stuck", state_survives=False)
def _(scene):
    terminal = scene.type(wrappers.SCRIPT)
    freeze(scene.running.engine)
    for _ in range(3):
        terminal.press("\x03")
        time.sleep(1)


@kind("Ctrl-C through `tee`")
def _(scene):
    scene.type(f"sh -c '{wrappers.SCRIPT} | tee log'").press("\x03")


@kind("terminal closes")
def _(scene):
    scene.type(wrappers.SCRIPT).close()


@kind("output's reader quits")
def _(scene):
    chatter = {"provisioner": {"local-exec": {"command": "sleep 1; echo more"}}}
    scene.site.resources["terraform_data"] = {"chatter": chatter}
    scene.site.write()
    scene.start(*wrappers.shell(f"{wrappers.SCRIPT} | sed -u '/{objects.UNDER_WAY}/q'"))


@kind("TERM, output's reader is stuck")
def _(scene):
    argv = scene.init, "--", scene.site.name, *APPLY
    scene.running = running = scene.site.start(*argv, namespace=True, stdout=subprocess.PIPE)
    while objects.UNDER_WAY.encode() not in running.popen.stdout.readline():
        pass
    time.sleep(UNDER_WAY)
    pipe = os.open(f"/proc/self/fd/{running.popen.stdout.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError), open(pipe, "wb", buffering=0) as output:
        while os.write(output.fileno(), b"x"):
            pass
    running.signal()


@kind("init alone is SIGKILLed")
def _(scene):
    scene.start(namespace=False).signal(signal.SIGKILL)


@kind("engine is SIGKILLed", state_survives=False)
def _(scene):
    scene.start().engine.kill()


@kind("all is SIGKILLed", state_survives=False)
def _(scene):
    scene.start().signal(signal.SIGKILL).wait()


# Where an init that does more than tini could do worse.


@kind("TERM, `apply \\| tee; next` must not go on")
def _(scene):
    scene.start("sh", "-ec", f"{wrappers.SCRIPT} | tee log; echo next > steps").signal()


@kind("TERM, a trap runs `destroy`", state_survives=False)
def _(scene):
    destroy = '"$ENGINE" destroy -auto-approve && echo destroyed > steps; exit'
    scene.steps = ["destroyed"]
    scene.let_it_take(4)
    scene.start("sh", "-c", f"trap '{destroy}' TERM; {wrappers.SCRIPT}").signal()


@kind("`plan \\| grep -q; next` must go on", state_survives=False)
def _(scene):
    scene.steps, script = ["next"], '"$ENGINE" plan | grep -q Plan:; echo next > steps'
    scene.running = scene.site.start(scene.init, "--", "sh", "-c", script, namespace=True)


CANCELS_A_RUN = f"""
import signal, subprocess, sys, time
engine = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
while b"{objects.UNDER_WAY}" not in engine.stdout.readline():
    pass
time.sleep({UNDER_WAY})
engine.stdout.close(), engine.send_signal(signal.SIGINT), engine.wait(), time.sleep(1)
print("alive", file=open("steps", "w"))
"""


@kind("server closes a run's pipe and interrupts it")
def _(scene):
    argv = scene.init, "--", sys.executable, "-c", CANCELS_A_RUN, scene.site.name, *APPLY
    scene.steps, scene.running = ["alive"], scene.site.start(*argv, namespace=True)


@kind("one of two readers quits; the apply must finish")
def _(scene):
    scene.steps = ["done"]
    scene.let_it_take(4)
    script = f"{{ {wrappers.SCRIPT} && echo done > steps; }} | cat"
    open(f"/proc/{scene.start('sh', '-c', script).engine.pid}/fd/1", "rb").close()


@kind("TERM, provider needs 7 s of 10")
def _(scene):
    running = scene.start()
    with scene.slow(7):
        running.signal()


# Where tfinit lacks what it needs to refuse a retry.


@kind("TERM, a script calls the engine by its full path")
def _(scene):
    scene.site.env["ENGINE"] = scene.site.engine
    scene.start(*wrappers.shell()).signal()


@kind("TERM, and the retry has a new home directory")
def _(scene):
    scene.start(*wrappers.shell()).signal()
    (home := Path(scene.site.root, "new home")).mkdir()
    scene.site.env["HOME"] = str(home)

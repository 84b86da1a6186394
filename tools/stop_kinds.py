"""Every kind of stop, for any init. Each starts a real apply and stops it as a platform would."""

import contextlib
import shlex
import signal
import subprocess
import sys
import tempfile
import time

from lab import backends, wrappers
from lab.pod import prestop
from lab.running import attempt, freeze
from lab.sites import APPLY, MID_APPLY, TFINIT, Site
from lab.terminal import Terminal
from lab.waiting import until

UNDER_WAY = 1.5  # seconds from the slow resource's beginning to the stop
BUDGET = 10
KINDS = {}


def kind(name, state_survives=True):
    return lambda function: KINDS.setdefault(name, (function, state_survives))


class Scene:
    def __init__(self, site, init):
        self.site, self.init, self.ours = site, init, init == TFINIT
        site.env |= {"TFINIT_GRACE": str(BUDGET), "TFINIT_STATE_DIR": str(site.state_dir)}
        self.terminal, self.steps = None, []  # what its script has to write to `steps`

    def start(self, *command, before=(), ours=(), namespace=True):
        command = command or (self.site.engine, *APPLY)
        argv = [*before, self.init, *(ours if self.ours else ()), "--", *command]
        self.running = self.site.start(*argv, namespace=namespace).wait_for(MID_APPLY)
        time.sleep(UNDER_WAY)
        return self.running

    def type(self, line):
        self.terminal = Terminal(self.site)
        self.running = self.terminal.enter(f"{shlex.quote(str(self.init))} -- {line}; exit")
        self.running.wait_for(MID_APPLY)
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


def outcome(name, init, minio):
    """``clean``, or what went wrong by the time that the platform would send SIGKILL."""
    play, state_survives = KINDS[name]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        site = Site(folder, "terraform", backends.S3(minio)).init()
        scene = Scene(site, init)
        try:
            play(scene)
            running = scene.running
            left = BUDGET - (time.monotonic() - (running.signalled_at or time.monotonic()))
            with contextlib.suppress(TimeoutError):
                until(lambda: not running.survivors(), timeout=left)
            steps = attempt((site.folder / "steps").read_text, "").split()
            faults = {
                "overran": running.survivors(),
                "lock held": site.backend.lock(),
                "state lost": state_survives and "time_static" not in site.saved(),
                "2 interrupts": state_survives and running.interrupts() > 1,
                "wrong steps": steps != scene.steps,
            }
            return ", ".join(text for text, found in faults.items() if found) or "clean"
        finally:
            if scene.terminal:
                scene.terminal.close()
            site.close()


@kind("TERM, engine is the command")
def _(scene):
    running = scene.start()
    with scene.slow():
        running.signal()


@kind("TERM, behind `sh -c`")
def _(scene):
    scene.start(*wrappers.shell()).signal()


for _manner, _words in (("kill", "kills"), ("interrupt", "interrupts"), ("ignore", "never exits")):
    kind(f"TERM, controller that {_words}")(
        lambda scene, manner=_manner: scene.start(*wrappers.controller(scene.site, manner)).signal()
    )


@kind("TERM, behind Terragrunt")
def _(scene):
    scene.start(*wrappers.terragrunt(scene.site)).signal()


@kind("TERM, server that drains")
def _(scene):
    server = wrappers.controller(scene.site, "drain", scene.site.link_engine("terraform1.5.7"))
    scene.start(*server, ours=["--forward-first"]).signal()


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


@kind("Ctrl-C twice, provider stuck (lock only)", state_survives=False)
def _(scene):
    terminal = scene.type(wrappers.SCRIPT)
    scene.running.freeze_providers()
    terminal.press("\x03").wait_for("Interrupt received")
    terminal.press("\x03")


@kind("Ctrl-C three times, engine stuck (lock only)", state_survives=False)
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
    site = scene.site
    site.resources["time_sleep"]["chatter"] = {"create_duration": "1s"}
    site.write()
    scene.start(*wrappers.shell(f"{wrappers.SCRIPT} | sed -u '/{MID_APPLY}/q'"))


@kind("TERM, output's reader is stuck")
def _(scene):
    argv = scene.init, "--", scene.site.engine, *APPLY
    scene.running = running = scene.site.start(*argv, namespace=True, stdout=subprocess.PIPE)
    while MID_APPLY.encode() not in running.popen.stdout.readline():
        pass
    with open(f"/proc/{running.engine.pid}/fd/1", "wb", buffering=0) as pipe:
        pipe.write(b"x" * 65536)
    running.signal()


@kind("init alone is SIGKILLed")
def _(scene):
    scene.start(namespace=False).signal(signal.SIGKILL)


@kind("engine is SIGKILLed (lock only)", state_survives=False)
def _(scene):
    scene.start().engine.kill()


@kind("all is SIGKILLed, then restarted (lock only)", state_survives=False)
def _(scene):
    scene.start().signal(signal.SIGKILL).wait()
    scene.running = scene.site.start(scene.init, "--", "true", namespace=True)
    scene.running.wait()


# Where an init that does more than tini could do worse.


@kind("TERM, `apply \\| tee; next` must not go on")
def _(scene):
    scene.start("sh", "-ec", f"{wrappers.SCRIPT} | tee log; echo next > steps").signal()


@kind("TERM, a trap runs `destroy` (lock only)", state_survives=False)
def _(scene):
    destroy = '"$ENGINE" destroy -auto-approve && echo destroyed > steps; exit'
    scene.steps, scene.site.resources["time_sleep"]["slow"]["create_duration"] = ["destroyed"], "4s"
    scene.site.write()
    scene.start("sh", "-c", f"trap '{destroy}' TERM; {wrappers.SCRIPT}").signal()


@kind("`plan \\| grep -q; next` must go on (lock only)", state_survives=False)
def _(scene):
    scene.steps, script = ["next"], '"$ENGINE" plan | grep -q Plan:; echo next > steps'
    scene.running = scene.site.start(scene.init, "--", "sh", "-c", script, namespace=True)


CANCELS_A_RUN = f"""
import signal, subprocess, sys, time
engine = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
while b"{MID_APPLY}" not in engine.stdout.readline():
    pass
engine.stdout.close(), engine.send_signal(signal.SIGINT), engine.wait(), time.sleep(1)
print("alive", file=open("steps", "w"))
"""


@kind("server closes a run's pipe and interrupts it")
def _(scene):
    argv = scene.init, "--", sys.executable, "-c", CANCELS_A_RUN, scene.site.engine, *APPLY
    scene.steps, scene.running = ["alive"], scene.site.start(*argv, namespace=True)


@kind("one of two readers quits; the apply must finish")
def _(scene):
    scene.steps, scene.site.resources["time_sleep"]["slow"]["create_duration"] = ["done"], "4s"
    scene.site.write()
    script = f"{{ {wrappers.SCRIPT} && echo done > steps; }} | cat"
    open(f"/proc/{scene.start('sh', '-c', script).engine.pid}/fd/1", "rb").close()


@kind("TERM, provider needs 7 s of 10")
def _(scene):
    running = scene.start()
    with scene.slow(7):
        running.signal()

"""The faults. Each returns a list of what it hit; one that lies in wait adds to it later."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from lab import wrappers
from lab.running import attempt, is_alive, thread_states
from lab.waiting import until
from tools.campaign.witnesses import is_twin

FAULTS = {}
NEED_SHIELD = ("interrupt by pid, then TERM", "kill by pid", "kill the keeper")
NEED_MOUNTS = ("full state directory", "hung state directory")
IN_A_HOLD = tuple(
    f"{what} in a hold"
    for what in ("kill the engine", "kill a provider", "kill its tfinit", "second stop")
)


def fault(name):
    return lambda function: FAULTS.setdefault(name, function)


def send(number, processes):
    """Those that were there to get the signal."""
    reached = []
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process)
    return reached


for _name in ("TERM", "INT", "HUP"):
    fault(_name)(lambda trial, name=_name: trial.stop(signal.Signals[f"SIG{name}"]))


@fault("group signal")
def _(trial):
    trial.stopped_at = time.monotonic()
    trial.graceful = (
        trial.wrapper != "controller" or trial.shield
    )  # it dies of the signal, and kills its engine
    number = trial.chance.choice([signal.SIGTERM, signal.SIGINT])
    is_there = is_alive(trial.main)
    # `unshare`, which stands for the container runtime, is in that group too and blocks both.
    attempt(lambda: trial.ours.signal_group(number))
    return [trial.main] if is_there else []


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
    engines, trial.recoveries = trial.ours.engines(), max(trial.recoveries, 1)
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
    reader = trial.stdout if trial.aimed else reader  # a healthy engine never writes to stderr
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


@fault("interrupt by pid, then TERM")
def _(trial):
    reached = send(signal.SIGINT, trial.above_engine(2))
    time.sleep(trial.chance.uniform(0, 0.2))
    trial.stop()
    return reached


@fault("kill by pid")
def _(trial):
    return send(signal.SIGKILL, trial.above_engine(2))


@fault("kill the keeper")
def _(trial):
    return send(signal.SIGKILL, trial.above_engine(1))


@fault("kill after the unlock")
def _(trial):
    """The engine lingers, waiting for the reply to its unlock, while the twin takes over."""
    engines, trial.proxy.delays_unlock = trial.ours.engines()[:1], True
    if trial.chance.random() < 0.5 or trial.aimed:
        trial.stop()
    until(lambda: trial.proxy.owner != "ours" or not any(map(is_alive, engines)))
    time.sleep(trial.chance.uniform(0, 0.3))
    trial.proxy.delays_unlock = False
    if trial.chance.random() < 0.5 and not trial.stopped_at:
        return FAULTS["kill everything"](trial)
    trial.kill(engines)
    return engines


def stop_or_crash(trial):
    trial.stop() if trial.chance.random() < 0.5 else trial.kill(trial.ours.engines()[:1])


@fault("full state directory")
def _(trial):
    with contextlib.suppress(OSError), open(f"{trial.records}/full", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    full = attempt(lambda: os.statvfs(trial.records).f_bavail) == 0
    stop_or_crash(trial)
    return [trial.site.state_dir] if full else []


@fault("hung state directory")
def _(trial):
    user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    hang = sys.executable, "-I", "-S", Path(wrappers.__file__).with_name("volumes.py")
    enter = "nsenter", f"--target={trial.main.pid}", *user, "--mount"
    helper = trial.site.start(*enter, *hang, trial.site.state_dir)
    until(lambda: helper.output() or helper.popen.poll() is not None)
    stop_or_crash(trial)
    return [helper] if "it hangs now" in helper.output() else []


@fault("copied state directory")
def _(trial):
    """A recovery works on a copy while the run lives, and on that copy again after it."""
    trial.copy = trial.site.root / "copy"
    subprocess.run(["cp", "-a", trial.site.state_dir, trial.copy], stderr=subprocess.DEVNULL)
    engines = trial.ours.engines()
    trial.recover(trial.copy).wait()
    stop_or_crash(trial)
    return engines


@fault("competing recoveries")
def _(trial):
    trial.recoveries = 3
    return FAULTS["kill everything"](trial)


def held(trial):
    """Stops the run, and returns its engine if ``--finish`` holds that."""
    engines = trial.ours.engines()[:1]
    trial.stop()
    until(lambda: all(thread_states(one) == {"T"} or not is_alive(one) for one in engines))
    time.sleep(trial.chance.uniform(0, 0.3))
    return list(filter(is_alive, engines))


@fault("kill the engine in a hold")
def _(trial):
    return trial.kill(held(trial))


@fault("kill a provider in a hold")
def _(trial):
    return held(trial) and trial.kill(trial.ours.providers())


@fault("kill its tfinit in a hold")
def _(trial):
    engines = held(trial)
    parents = list(filter(None, (attempt(engine.parent) for engine in engines)))
    trial.recoveries = int(trial.main in parents)
    killed = trial.kill(parents)
    until(lambda: not any(map(is_alive, engines)), "the engine to be resumed and stopped")
    return killed


@fault("second stop in a hold")
def _(trial):
    name = trial.chance.choice(["repeated signals", "group signal", "TERM"])
    return held(trial) and FAULTS[name](trial)

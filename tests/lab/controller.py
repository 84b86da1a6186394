"""A controller in the manner of terraform-exec: ``controller.py ON_TERM ENGINE ARG...``.

Each engine has its own process group, is killed if this process dies, and writes to a pipe.
``LAB_DIRS`` lists directories to run one in each. ON_TERM is what this process does about SIGTERM:

kill       kills the engines and exits
interrupt  interrupts them and exits when they have ended
ignore     nothing, ever
drain      exits when they have ended by themselves
once       as kill, but it also exits when they have ended with no SIGTERM
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading

on_term, *command = sys.argv[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.signal(signal.SIGTERM, lambda *_: None)


def say(line):
    os.write(1, line)


def prepare():
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)


def follow(engine, folder):
    for line in engine.stdout:
        say(line)
    code = engine.wait()
    if os.environ.get("LAB_REMOVE"):
        shutil.rmtree(folder)
    say(b"parent: engine ended with %d\n" % code)


folders = os.environ.get("LAB_DIRS", os.getcwd()).split(":")
output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
engines = [
    subprocess.Popen(command, cwd=folder, preexec_fn=prepare, **output) for folder in folders
]
followers = [
    threading.Thread(target=follow, args=pair) for pair in zip(engines, folders, strict=True)
]
for follower in followers:
    follower.start()

if on_term == "once":
    while any(engine.poll() is None for engine in engines):
        if signal.sigtimedwait([signal.SIGTERM], 0.02):
            os._exit(1)
    sys.exit()

while signal.sigwait([signal.SIGTERM]):
    say(b"parent: got TERM\n")
    if on_term != "ignore":
        break
for engine in engines if on_term != "drain" else ():
    engine.send_signal(signal.SIGKILL if on_term == "kill" else signal.SIGINT)
for follower in followers:
    follower.join()

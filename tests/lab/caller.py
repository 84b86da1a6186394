"""A server that calls an engine as terraform-exec does: ``caller.py MANNER ENGINE ARG...``.

The engine has its own process group and two pipes, and is killed if this process dies. SIGTERM is
ignored. SIGUSR1 cancels the call, in this manner:

kill             as terraform-exec up to 0.22
kill-group       as a shell's or CI agent's timeout
interrupt-close  as 0.23.0, which also closes the pipes
interrupt        as later versions
close            only closes the pipes
die              this process is killed
kill-retry       as kill, and then at once calls the engine again, for a plan
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys

manner, *command = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", 0))
alarm, bell = os.pipe()
signal.signal(signal.SIGUSR1, lambda *_: os.write(bell, b"."))
signal.signal(signal.SIGTERM, lambda *_: None)


def prepare():
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)


def cancel(engine):
    if manner == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if manner.startswith("kill"):
        (os.killpg if manner == "kill-group" else os.kill)(engine.pid, signal.SIGKILL)
    if manner.startswith("interrupt"):
        engine.send_signal(signal.SIGINT)
    if manner != "interrupt":
        engine.stdout.close()
        engine.stderr.close()
    os.write(1, b"caller: cancelled\n")


def call(argv):
    engine = subprocess.Popen(argv, preexec_fn=prepare, stdout=-1, stderr=-1, bufsize=0)
    while pipes := [pipe for pipe in (engine.stdout, engine.stderr) if not pipe.closed]:
        ready = select.select([alarm, *pipes], [], [])[0][0]
        if ready == alarm:
            os.read(alarm, 1)
            cancel(engine)
        elif not os.write(1, ready.read(1 << 16)):
            ready.close()
    os.write(1, b"caller: %s ended with %d\n" % (argv[1].encode(), engine.wait()))


call(command)
if manner == "kill-retry":
    call([command[0], "plan", "-no-color"])
with contextlib.suppress(KeyboardInterrupt):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.write(1, b"caller: idle\n")
    while True:
        signal.pause()

"""Namespaces for a platform's own program, which by default looks at much of the machine.

Nomad asks metadata services and makes cgroups; act looks for Docker and for a route out. In here
there is only loopback, where one port leads to the site's backend, and /run and /sys/fs are empty.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

SET_FLAGS, UP = 0x8914, 1


@contextmanager
def enclosed(site, port, *argv, **how):
    """Starts the program below a shell, which is PID 1 and reaps what the program leaves."""
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("only root can unmount cgroups")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        inside = sys.executable, "-I", __file__, str(theirs.fileno()), str(port)
        shell = "sh", "-c", '"$@"; exit', "-"
        how |= {"namespace": True, "pass_fds": [theirs.fileno()]}
        running = site.start("unshare", "--net", *inside, *shell, *argv, **how)
        theirs.close()
        handed_over = socket.recv_fds(ours, 1, 1)[1]
    assert handed_over, running.output()
    with socket.socket(fileno=handed_over[0]) as listener:
        threading.Thread(target=_serve, args=(listener, port), daemon=True).start()
        try:
            yield running
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _serve(listener, port):
    with suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            threading.Thread(target=_join, args=ends, daemon=True).start()


def _join(inner, outer):
    with inner, outer:
        back = threading.Thread(target=_copy, args=(outer, inner), daemon=True)
        back.start()
        _copy(inner, outer)
        back.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _enter(fd, port, *argv):
    if os.path.ismount("/sys/fs/cgroup"):  # Nomad goes by the table of mounts, which is our own
        subprocess.run(["umount", "-n", "--lazy", "/sys/fs/cgroup"], check=True)
    for folder in ("/run", "/sys/fs"):
        subprocess.run(["mount", "-n", "-t", "tmpfs", "none", folder], check=True)
    # A socket acts on the network that it was made in, and the line was made outside.
    with socket.socket() as listener, socket.socket(fileno=int(fd)) as line:
        fcntl.ioctl(listener, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
        listener.bind(("127.0.0.1", int(port)))
        listener.listen()
        socket.send_fds(line, [b"."], [listener.fileno()])
    os.execvp("env", ["env", "--default-signal", *argv])


if __name__ == "__main__":
    _enter(*sys.argv[1:])

"""As much of a pod as namespaces give: containers, `exec`, and a termination log."""

import os

import psutil

from lab.sites import TFINIT


def with_termination_log(path):
    """A prefix for PID 1 that binds ``path`` as the kubelet does, in a /dev of its own."""
    path.touch()
    script = """
        mount -t tmpfs none "$0.dev" && cd "$0.dev" && touch null urandom termination-log
        mount --bind /dev/null null && mount --bind /dev/urandom urandom
        mount --bind "$0" termination-log && ln -s /proc/self/fd fd
        cd - >/dev/null && mount --rbind "$0.dev" /dev && exec "$@"
    """
    os.mkdir(f"{path}.dev")
    return ["sh", "-ec", script, path]


def exec_in(site, process, *argv, **how):
    """Start a program in the container of ``process``, as the kubelet starts a hook."""
    pid = process.pid if isinstance(process, psutil.Process) else process.main.pid
    user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return site.start("nsenter", f"--target={pid}", *user, "--pid", "--mount", *argv, **how)


def prestop(site, process, *options, **how):
    return exec_in(site, process, TFINIT, "prestop", *options, **how)

"""A container's memory limit as its files show it. A test may not make control groups."""

import threading

import psutil

from lab.running import attempt

NAMES = {
    1: ("memory/", "limit_in_bytes", "usage_in_bytes", "total_"),
    2: ("", "max", "current", ""),
}


class Memory:
    """``prefix`` is for PID 1. Sizes are in MiB."""

    def __init__(self, site, version=2):
        self._root, self._names = site.root / "cgroups", NAMES[version]
        (self._root / "memory").mkdir(parents=True)
        (self._root / "own").write_text("1:memory:/pod\n" if version == 1 else "0::/pod\n")
        script = 'mount --bind "$0" /sys/fs/cgroup; mount --bind "$0/own" /proc/1/cgroup; exec "$@"'
        self.prefix = ["sh", "-ec", script, self._root]

    def set(self, limit, used, cache=0):
        """The cache is a part of what is used, and was used lately."""
        folder, limit_in, used_in, prefix = self._names
        stat = f"{prefix}inactive_file 0\n{prefix}active_file {cache << 20}"
        for name, text in ((limit_in, limit << 20), (used_in, used << 20), ("stat", stat)):
            (draft := self._root / "draft").write_text(f"{text}\n")
            draft.replace(self._root / f"{folder}memory.{name}")
        return self


def peak_of(running):
    """Waits for its end. Returns the most MiB that no file backed at once, in all its processes."""
    peak, top = 0, psutil.Process(running.popen.pid)
    while running.popen.poll() is None:
        sizes = [attempt(one.memory_info) for one in attempt(lambda: top.children(True), [])]
        peak = max(peak, sum(one.rss - one.shared for one in sizes if one))
        threading.Event().wait(0.002)
    return peak >> 20

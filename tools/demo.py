"""``make demo``: the same three accidents, under tini and under tfinit."""

import contextlib
import signal
import tempfile
import textwrap

from lab import backends, janitor, recovering, servers, wrappers
from lab.sites import MID_APPLY, TFINIT, Site
from lab.tools import tool
from lab.waiting import until


def delete_pod(site, *init):
    running = site.start(*init, "--", *wrappers.shell(), namespace=True).wait_for(MID_APPLY)
    running.signal().wait()
    return running.output()


def cancel_by_kill(site, *init):
    site.put_on_path()
    command = wrappers.caller("kill", "tofu")
    running = site.start(*init, "--", *command, namespace=True).wait_for(MID_APPLY)
    running.signal(signal.SIGUSR1).wait_for("caller: idle")
    until(lambda: not running.engines())
    running.signal().wait()
    return running.output()


def kill_and_recover(site):
    recovering.kill_container(recovering.recorded(site, options=["--shield"]))
    return recovering.recover(site)[1]


def show(title, minio, play, *init):
    with (
        tempfile.TemporaryDirectory(prefix="demo-") as folder,
        contextlib.closing(Site(folder, "tofu", backends.S3(minio)).init()) as site,
    ):
        print(f"\n{title}")
        for line in play(site, *init).splitlines():
            if line.startswith("tfinit:"):
                line = "  " + line.partition(" (run=")[0]
                print(textwrap.fill(line, 96, subsequent_indent="      "))
        saved = "time_static" in site.saved()
        print(f"  -> lock:  {'STILL HELD' if site.backend.lock() else 'free'}")
        print(f"  -> state: the finished resource is {'saved' if saved else 'LOST'}")


def main():
    for name in ("tofu", "providers", "minio", "tini"):
        tool(name)
    print("A shell runs `tofu apply` on S3 (MinIO). One resource is done, and a second is under")
    print("way, when PID 1 gets SIGTERM.")
    with servers.Minio() as minio:
        show("With tini:", minio, delete_pod, tool("tini"))
        show("With tfinit:", minio, delete_pod, TFINIT, "--grace", "10s")
        print("\nNow a controller cancels the same apply with SIGKILL.")
        show("With tini:", minio, cancel_by_kill, tool("tini"))
        show("With tfinit --shield:", minio, cancel_by_kill, TFINIT, "--grace=30s", "--shield")
        print("\nNow the whole container is killed, so nothing can save the state.")
        show("The next tfinit reads the shield's journal:", minio, kill_and_recover)


if __name__ == "__main__":
    with janitor.on_duty():
        main()

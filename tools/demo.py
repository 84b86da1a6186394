"""``make demo``: the same pod deletion, under tini and under tfinit."""

import tempfile

from lab import backends, janitor, servers, wrappers
from lab.sites import MID_APPLY, TFINIT, Site
from lab.tools import tool


def show(title, init, minio):
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        site = Site(folder, "tofu", backends.S3(minio)).init()
        try:
            running = site.start(*init, "--", *wrappers.shell(), namespace=True).wait_for(MID_APPLY)
            running.signal().wait()
            print(f"\n{title}")
            for line in running.output().splitlines():
                if line.startswith("tfinit:"):
                    print("  " + line.partition(" (run=")[0])
            saved = "time_static" in site.saved()
            print(f"  -> lock:  {'STILL HELD' if site.backend.lock() else 'free'}")
            print(f"  -> state: the finished resource is {'saved' if saved else 'LOST'}")
        finally:
            site.close()


def main():
    for name in ("tofu", "providers", "minio", "tini"):
        tool(name)
    print("A shell runs `tofu apply` on S3 (MinIO). One resource is done, and a second is under")
    print("way, when PID 1 gets SIGTERM.")
    with servers.Minio() as minio:
        show("With tini:", [tool("tini")], minio)
        show("With tfinit:", [TFINIT, "--grace", "10s"], minio)


if __name__ == "__main__":
    with janitor.on_duty():
        main()

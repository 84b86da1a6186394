"""``make kubelet [ARGS="CASE..."]``: the shipped examples and the single file, on a real kubelet.

It needs Debian, root, qemu-system-x86, mmdebstrap, e2fsprogs, iproute2 and busybox-static.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from lab import backends, cluster, janitor, objects, servers
from lab.sites import Site
from lab.tools import tool
from tools.node import guest, images
from tools.node.cases import CASES
from tools.node.pods import Scene, SlowData

NEEDED = ("qemu-system-x86_64", "mmdebstrap", "mke2fs", "ip", "busybox")
INSIDE = "LAB_HAS_OWN_NETWORK"


class Api(servers.Kubernetes):
    admission = ()  # so that pods get their tokens

    def start(self):
        super().start()
        options = "--controllers=job", "--leader-elect=false", "--secure-port=0"
        self.launch(
            tool("kube-controllers"), f"--kubeconfig={self.config}", *options, ready=lambda: True
        )


def play(case, node, minio, data, cloud, folder):
    """Returns the table's row."""
    site = Site(folder, "terraform", backends.S3(minio), seconds=3000)
    scene = Scene(node, data, cloud, cluster.Namespace(node.api), site)
    try:
        lock, state, retry, pod, message = case(scene)
        events = sorted({one["reason"] for one in pod.events()} - {"Pulled", "Created", "Started"})
        print(message, file=sys.stderr)
        headline = message.splitlines()[0].removeprefix("tfinit: ")
        return f"| {case.__doc__} | {lock} | {state} | {retry} | {', '.join(events)} | {headline} |"
    except (AssertionError, TimeoutError, KeyError):
        traceback.print_exc()
        for pod in scene.pods:
            print(pod.log(0), pod.log(1), sep="\n", file=sys.stderr)
        return f"| {case.__doc__} | FAILED | | | | |"
    finally:
        scene.close()


def main(names):
    failed = False
    with (
        tempfile.TemporaryDirectory(prefix="kubelet-") as folder,
        servers.Minio() as minio,
        Api() as api,
        SlowData() as data,
        objects.Objects(None) as cloud,
        guest.Guest(images.build(Path(folder)), api, minio, data, cloud) as node,
    ):
        print(node.sh("uname -r; nproc; kubelet --version; containerd --version"), flush=True)
        print("| What happens | Example | Lock | State | Retry | Events | Termination message |")
        for name in names:
            print(
                row := play(CASES[name], node, minio, data, cloud, Path(folder, name)), flush=True
            )
            failed |= "FAILED" in row
    return failed


def prepare(names):
    """Fetch everything, and start again where nothing but loopback can be reached."""
    if unknown := set(names) - set(CASES):
        sys.exit(f"no such case: {', '.join(unknown)}; there are {', '.join(CASES)}")
    if os.geteuid() or not all(map(shutil.which, NEEDED)):
        sys.exit(__doc__.splitlines()[-1])
    programs = "terraform", "tofu", "minio", "etcd", "kube-apiserver"
    for name in (*programs, "providers", "gitlab-provider", "glibc-2.17"):
        tool(name)
    guest.disk()
    again = sys.executable, "-m", "tools.kubelet", *names
    os.execvpe("unshare", ["unshare", "--net", *again], os.environ | {INSIDE: "1"})


if __name__ == "__main__":
    if INSIDE not in os.environ:
        prepare(sys.argv[1:] or CASES)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with janitor.on_duty():
        sys.exit(main(sys.argv[1:]))

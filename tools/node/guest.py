"""An emulated machine with Debian's kernel, containerd and a kubelet.

A kubelet rewrites kernel settings, so it must never run on the machine itself.
"""

import json
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import zlib
from pathlib import Path
from urllib.parse import urlsplit

from lab import servers, tools
from lab.running import attempt

BOOT = Path(__file__).with_name("boot.sh")
PACKAGES = "linux-image-cloud-amd64,containerd,runc,socat,iproute2,kmod,hostname,mount"
NAME, PAUSE = "node", "lab.test/pause:1"
END = "end-of-output:"
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "configMapAndSecretChangeDetectionStrategy": "Get",
    "volumeStatsAggPeriod": "10s",
}


def disk():
    """The folder with the guest's root, kernel and initramfs, which are built on first use."""
    recipe = f"{PACKAGES} {tools.TOOLS['kubelet']} {BOOT.read_text()}"
    folder = tools.HOME / f"guest-{zlib.crc32(recipe.encode()):08x}"
    if (folder / "root.img").exists():
        return folder
    print("building the guest, which takes a few minutes", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root, draft = Path(scratch, "root"), Path(scratch, "draft.img")
        argv = "mmdebstrap", "-q", "--variant=essential", f"--include={PACKAGES}", "bookworm", root
        subprocess.run(argv, check=True)
        shutil.copy(tools.tool("kubelet"), root / "usr/local/bin")
        Path(shutil.copy(BOOT, root)).chmod(0o755)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, draft, "8G"], check=True)
        draft.rename(folder / "root.img")
    return folder


class Guest(servers.Server):
    """It reaches ``api`` and ``others`` at the same loopback addresses as we do."""

    def __init__(self, images, api, *others):
        self.images, self.api, self.servers = images, api, (api, *others)

    def start(self):
        (self.port,), built = servers.free_ports(1), disk()
        # Left to measure it, an emulated kernel can get its clock's rate wildly wrong.
        mhz = float(re.search(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1])
        options = "root=/dev/vda rw init=/boot.sh console=ttyS0 quiet net.ifnames=0 mitigations=off"
        self.launch(
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", 2),
            *("-m", "4G", "-nographic", "-no-reboot", "-device", "virtio-rng-pci"),
            *("-kernel", built / "vmlinuz", "-initrd", built / "initrd.img"),
            *("-append", f"{options} tsc_early_khz={mhz * 1000:.0f} tsc=reliable"),
            *("-drive", f"file={built}/root.img,format=raw,if=virtio,snapshot=on,cache=unsafe"),
            *("-drive", f"file={self.images},format=raw,if=virtio,readonly=on"),
            *("-nic", f"user,model=virtio-net-pci,hostfwd=tcp:127.0.0.1:{self.port}-:2222"),
            ready=lambda: attempt(lambda: self.sh("echo up", 5)),
        )
        for port in (urlsplit(server.url).port for server in self.servers):
            self.daemon("socat", f"TCP-LISTEN:{port},bind=127.0.0.1,fork TCP:10.0.2.2:{port}")
        self.write("/etc/hosts", f"127.0.0.1 localhost {NAME}\n")
        self.write("/etc/containerd/config.toml", CONTAINERD)
        self.write("/etc/kubelet.json", json.dumps(KUBELET))
        self.write("/etc/kubeconfig", self.api.config.read_text())
        self.daemon("containerd", "")
        self.sh("until ctr version; do sleep 1; done; ctr -n k8s.io images import - < /dev/vdb")
        self.daemon("kubelet", "--config /etc/kubelet.json --kubeconfig /etc/kubeconfig")

    def __exit__(self, kind=None, *_):
        if kind and issubclass(kind, ConnectionError):
            console = self.log.read_text(errors="replace")[-4000:]
            print(f"qemu's exit code is {self.processes[0].poll()}. Its console:\n{console}")
        super().__exit__()

    def daemon(self, program, arguments):
        self.sh(f"setsid {program} {arguments} </dev/null >>/var/log/{program} 2>&1 &")

    def write(self, path, text):
        self.sh(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} > {path}")

    def sh(self, script, timeout=600):
        """Its output. A mark ends that, since a daemon may keep the connection open."""
        with socket.create_connection(("127.0.0.1", self.port), timeout) as connection:
            line = f"sh -ec {shlex.quote(script)} </dev/null; echo {END}$?; exit\n"
            connection.sendall(line.encode())
            output = ""
            for line in connection.makefile(errors="replace"):
                text, is_last, code = line.partition(END)
                output += text
                if is_last:
                    assert int(code) == 0, f"{script}\n{output}"
                    return output
        raise ConnectionError("the guest does not answer")

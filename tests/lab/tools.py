"""Real engines and servers, installed from conda-forge or npm on first use.

``python -m lab.tools [NAME...]`` installs them ahead of time.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = Path(os.environ.get("LAB_TOOLS") or CACHE / "tfinit-lab")

# name: (package, path inside its prefix)
TOOLS = {
    "terraform": ("terraform=1.15.5", "bin/terraform"),
    "terraform-1.5": ("terraform=1.5.7", "bin/terraform"),
    "tofu": ("opentofu=1.11.5", "bin/tofu"),
    "terragrunt": ("terragrunt=1.0.6", "bin/terragrunt"),
    "providers": ("terraform-provider-time=0.13.1", "plugins"),
    "aws-provider": ("terraform-provider-aws=5.17.0", "plugins"),
    "random-provider": ("terraform-provider-random=3.9.0", "plugins"),
    "gitlab-provider": ("terraform-provider-gitlab=16.4.1", "plugins"),
    "minio": ("minio-server=2025.01.20.14.49.07", "bin/minio"),
    "consul": ("consul=1.7.3", "bin/consul"),
    "etcd": ("etcd=3.4.16", "bin/etcd"),
    "kube-apiserver": ("kubernetes-server=1.34.3", "bin/kube-apiserver"),
    "kube-controllers": ("kubernetes-server=1.34.3", "bin/kube-controller-manager"),
    "kubelet": ("kubernetes-node=1.34.3", "bin/kubelet"),
    "postgres": ("postgresql=17.10", "bin/postgres"),
    "tini": ("tini=0.19.0", "bin/tini"),  # built without -s
    "glibc-2.17": ("sysroot_linux-64=2.17", "x86_64-conda-linux-gnu/sysroot/lib64"),
    "actionlint": ("actionlint=1.7.12", "bin/actionlint"),
    "act": ("act=0.2.87", "bin/act"),
    "task": ("go-task=3.51.1", "bin/task"),
    "nomad": ("nomad=1.11.3", "bin/nomad"),
    "node": ("nodejs=22.22.3", "bin/node"),
    "azurite": ("azurite@3.37.0", "node_modules/azurite/dist/src/blob/main.js"),  # from npm
}
# Only `make kubelet` and the deepest tests need these, and each fetches its own.
ON_DEMAND = ("kubelet", "act", "nomad")


def tool(name):
    """The path of a tool, which is installed first if need be."""
    package, inside = TOOLS[name]
    prefix = HOME / package.replace("=", "-").replace("@", "-")
    done = prefix / ".installed"
    if not done.exists():
        node = tool("node") if "@" in package else None  # before the lock, which it takes too
        HOME.mkdir(parents=True, exist_ok=True)
        with open(HOME / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                print(f"installing {package}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                if node:
                    _install_from_npm(package, prefix, node)
                else:
                    asyncio.run(_install(package, prefix))
                done.touch()
    return prefix / inside


async def _install(package, prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


def _install_from_npm(package, prefix, node):
    options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
    subprocess.run(
        [
            node.with_name("npm"),
            "install",
            "--loglevel=error",
            "--prefix",
            prefix,
            *options,
            package,
        ],
        env=os.environ | {"PATH": f"{node.parent}:{os.environ['PATH']}"},
        check=True,
    )


if __name__ == "__main__":
    for wanted in sys.argv[1:] or [name for name in TOOLS if name not in ON_DEMAND]:
        tool(wanted)

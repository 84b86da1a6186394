"""Building and running images with no registry."""

import contextlib
import os
import subprocess
import tarfile
import tempfile

import pytest

LOCKED_DOWN = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--user=4321:0"]


class Podman:
    """With storage and mounts of its own, so that it leaves nothing on the machine."""

    def __init__(self, folder):
        hybrid = "/sys/fs/cgroup/unified"  # crun refuses hybrid cgroups
        script = f"if mountpoint -q {hybrid}; then umount {hybrid}; fi; echo; exec cat"
        self.holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script], stdin=-1, stdout=-1
        )
        self.holder.stdout.readline()
        self.argv = [
            "nsenter",
            f"--target={self.holder.pid}",
            "--mount",
            "podman",
            "--runtime=crun",
        ]
        self.argv += [f"--{name}={folder}/{name}" for name in ("root", "runroot", "tmpdir")]
        self.argv += ["--cgroup-manager=cgroupfs", "--events-backend=none"]

    def __call__(self, *arguments, check=True):
        done = subprocess.run([*self.argv, *map(str, arguments)], stdout=-1, stderr=-2, text=True)
        assert done.returncode == 0 or not check, done.stdout
        return done.stdout.strip()

    def load(self, name, archive, files, *changes):
        with tarfile.open(archive, "a", dereference=True) as tar:
            for inside, source in files.items():
                tar.add(source, inside)
        self("import", *(f"--change={change}" for change in changes), archive, name)
        os.unlink(archive)

    def build(self, tag, file, context, *arguments):
        options = ["--isolation=chroot", "--pull=never", "--layers", f"--tag={tag}"]
        self(
            "build", *options, *(f"--build-arg={one}" for one in arguments), "--file", file, context
        )

    def run(self, *arguments):
        """As a locked-down pod would be. Returns the last line, which names a detached one."""
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096", "--log-driver=k8s-file"]
        output = self(
            "run", "--cgroups=disabled", "--network=host", *LOCKED_DOWN, *limits, *arguments
        )
        return output.rpartition("\n")[2]

    def close(self):
        self("rm", "--all", "--force", "--time=0", check=False)
        self.holder.communicate()


@contextlib.contextmanager
def private_podman(system_tool):
    system_tool("podman"), system_tool("crun")
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("images are built as root")
    with (
        tempfile.TemporaryDirectory(prefix="lab-") as folder,
        contextlib.closing(Podman(folder)) as podman,
    ):
        yield podman

"""Root filesystems with no Python: with no C library, with musl, or with an old glibc.

Each has a static shell and a real engine. Unlike the makers' builds, the lab's engines need glibc's
loader, so they get a private one that nothing else could find.
"""

import os
import shutil
from pathlib import Path

from lab.tools import tool

KINDS = ["no libc", "musl", "glibc 2.17"]
# What would break a program that took anything from its image.
HOSTILE = {"PYTHONHOME": "/nowhere", "PYTHONPATH": "/workspace", "PYTHONINSPECT": "1"}
HOSTILE |= {"LD_LIBRARY_PATH": "/workspace", "LD_PRELOAD": "/nowhere.so", "LANG": "xx_XX.KOI8-R"}
HOSTILE |= {"PYTHONEXECUTABLE": "/nowhere/python", "__PYVENV_LAUNCHER__": "/nowhere"}
NSSWITCH = "passwd: sss compat\ngroup: sss compat\nhosts: mdns4 resolve files dns\n"


def make(root, kind):
    for folder in ("bin", "etc", "lib", "lib64", "tmp", "opt", "usr/local/bin"):
        (root / folder).mkdir(parents=True)
    (root / "etc/nsswitch.conf").write_text(NSSWITCH)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in ("sh", "sleep", "env", "cat"):
        (root / "bin" / name).symlink_to("busybox")
    if kind == "musl":
        shutil.copy(next(Path("/lib").glob("ld-musl-*")), root / "lib")
    elif kind == "glibc 2.17":
        for library in tool("glibc-2.17").glob("*.so*"):
            if library.exists():
                shutil.copy(library, root / "lib64")
    for name in ("terraform", "tofu"):
        _add_engine(root, name)


def _add_engine(root, name):
    loader = "/lib64/ld-linux-x86-64.so.2"
    shutil.copy(loader, root / "opt/ld.so")
    private = b"/opt/ld.so".ljust(len(loader), b"\0")
    target = root / "usr/local/bin" / name
    target.write_bytes(tool(name).read_bytes().replace(os.fsencode(loader), private, 1))
    target.chmod(0o755)

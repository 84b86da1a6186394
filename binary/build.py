"""``make binary``: tfinit as one static file for each architecture, in ``dist``."""

import argparse
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from binary.debian import Apt, output

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tfinit-build"
TRIPLETS = {"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}
LINKED = ["libpython3.11-dev", "libc6-dev", "libssl-dev", "libffi-dev", "libexpat1-dev"]
LINKED += ["zlib1g-dev", "libgcc-12-dev"]
LIBRARY = ["libpython3.11-minimal", "libpython3.11-stdlib"]
# For headers, and for the notices that the others only link to.
BESIDE = [
    "linux-libc-dev",
    "libbluetooth-dev",
    "python3.11",
    "gcc-12-base",
    "libssl3",
    "libffi8",
    "libexpat1",
]
FROM_PYPI = ["click", "msgpack", "structlog", "PySocks", "PyYAML", "urllib3"]
# Debian ships these only as shared libraries.
EXTENSIONS = """
    _contextvarsmodule _json _ssl _typingmodule resource termios
    _ctypes/_ctypes _ctypes/callbacks _ctypes/callproc _ctypes/cfield _ctypes/stgdict
"""
NOTICES = {
    "Python": "python3.11",
    "GNU C Library": "libc6-dev",
    "OpenSSL": "libssl3",
    "libffi": "libffi8",
    "Expat": "libexpat1",
    "zlib": "zlib1g-dev",
    "libgcc": "gcc-12-base",
}
RELINKING = """\
The GNU C Library is linked statically, under the LGPL 2.1. To relink with another build of it,
run `make binary` in tfinit's source with that libc6-dev. Debian has the source of each package
that the CONTENTS file lists."""


def build(architecture: str, apt: Apt, work: Path, source: Path) -> tuple[Path, dict[str, str]]:
    """Returns the program, and the versions of its packages."""
    triplet, root = TRIPLETS[architecture], work / architecture
    if not shutil.which(compiler := f"{triplet}-gcc"):
        raise SystemExit(f"{compiler} is missing; install Debian's gcc-{triplet.replace('_', '-')}")
    versions = apt.unpack([*LINKED, *LIBRARY, *BESIDE], architecture, root)
    paths = HERE.parent / "src", sysconfig.get_path("purelib")
    freeze = "/usr/bin/python3.11", "-S", "-s", "-B", HERE / "freeze.py", root / "frozen.c"
    output(*freeze, root / "usr/lib/python3.11", *paths, env={"PYTHONHASHSEED": "0"})

    headers = [f"usr/include/{name}" for name in ("python3.11", "python3.11/internal", triplet, "")]
    flags = [f"--sysroot={root}", "-O2", "-DNDEBUG", "-fno-pie", "-fstack-protector-strong"]
    flags += [f"-ffile-prefix-map={folder}=." for folder in (work, HERE)]
    flags += [f"-I{root / folder}" for folder in headers]
    files = [HERE / "launcher.c", root / "frozen.c"]
    files += [source / "Modules" / f"{name}.c" for name in EXTENSIONS.split()]

    def compile_one(file: Path) -> str:
        subprocess.run([compiler, *flags, "-c", file], cwd=root, check=True)
        return f"{file.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, files))
    folders = [f"usr/lib/{triplet}", f"usr/lib/gcc/{triplet}/12"]
    link = ["-static", "-no-pie", "-s", "-fno-lto", "-Wl,--gc-sections,--build-id=none,-z,relro"]
    link += [f"-Wl,--wrap={name}" for name in ("dlopen", "dlsym", "dlerror")]
    link += [f"-{option}{root / folder}" for option in "BL" for folder in folders]
    libraries = [f"-l{name}" for name in ("python3.11", "ssl", "crypto", "ffi", "expat", "z", "m")]
    # It warns that glibc's name lookups load libraries, which the launcher rules out.
    argv = [compiler, f"--sysroot={root}", *link, "-o", "tfinit", *objects, *libraries]
    if (linked := subprocess.run(argv, cwd=root, capture_output=True, text=True)).returncode:
        raise SystemExit(linked.stderr)
    return root / "tfinit", {name: versions[name] for name in LINKED + LIBRARY}


def notices(root: Path) -> str:
    texts = {"tfinit": (HERE.parent / "LICENSE").read_text(), "Relinking": RELINKING}
    for name in FROM_PYPI:
        installed = importlib.metadata.files(name) or []
        files = [one for one in installed if one.name.startswith(("LICENSE", "COPYING"))]
        texts[name] = "\n".join(file.read_text() for file in sorted(files))
    for name, package in NOTICES.items():
        texts[name] = (root / "usr/share/doc" / package / "copyright").read_text()
    for name in ("LGPL-2.1", "GPL-3", "Apache-2.0"):  # those refer to these
        texts[name] = Path("/usr/share/common-licenses", name).read_text()
    return "".join(f"===== {name} =====\n\n{text.strip()}\n\n" for name, text in texts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TRIPLETS, help="build for one architecture")
    parser.add_argument("--into", type=Path, default=HERE.parent / "dist")
    given = parser.parse_args()
    apt, dist = Apt(CACHE, TRIPLETS), given.into
    dist.mkdir(parents=True, exist_ok=True)
    contents = [f"{name} {importlib.metadata.version(name)}" for name in ("tfinit", *FROM_PYPI)]
    made = []
    with tempfile.TemporaryDirectory(prefix="tfinit-build-") as folder:
        work = Path(folder)
        archive = apt.unpack_source("python3.11", ("Modules/",), work / "source")
        contents.append(f"{archive} (for ctypes, ssl and five small modules; no Debian patches)")
        for architecture in [given.only] if given.only else TRIPLETS:
            program, versions = build(architecture, apt, work, work / "source")
            contents += [f"{name}:{architecture} {version}" for name, version in versions.items()]
            made.append(f"tfinit-linux-{architecture}")
            is_native = architecture == output("dpkg", "--print-architecture").strip()
            for name in made[-1:] + ["tfinit"] * is_native:
                (dist / name).unlink(missing_ok=True)  # it may be running
                shutil.copy(program, dist / name)
        (dist / "NOTICES").write_text(notices(program.parent))
    (dist / "CONTENTS").write_text("".join(f"{line}\n" for line in contents))
    with open(dist / "SHA256SUMS", "w") as sums:
        for name in (*made, "CONTENTS", "NOTICES"):
            print(f"{hashlib.sha256((dist / name).read_bytes()).hexdigest()}  {name}", file=sums)


if __name__ == "__main__":
    main()

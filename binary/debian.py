"""Debian 12's packages for any architecture, fetched and unpacked without root."""

import re
import shlex
import subprocess
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RELEASE = "bookworm"


def output(*argv: str | Path, **how: Any) -> str:
    return str(subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **how).stdout)


class Apt:
    """With this machine's mirrors and keys, but lists of its own."""

    def __init__(self, folder: Path, architectures: Iterable[str]) -> None:
        if f"VERSION_CODENAME={RELEASE}" not in Path("/etc/os-release").read_text():
            raise SystemExit("the single file is built on Debian 12; use a container of that")
        self.folder = folder
        places = {"State::Lists": "lists", "Cache": "cache", "Etc::SourceParts": "sources"}
        for name in places.values():
            (folder / name / "partial").mkdir(parents=True, exist_ok=True)
        settings = [f"Dir::{key}={folder / name}" for key, name in places.items()]
        settings += ["Dir::State::Status=/dev/null", "Dir::Etc::SourceList=/dev/null"]
        settings += ["APT::Sandbox::User=root", "Acquire::Languages=none"]
        settings += [f"APT::Architectures::={name}" for name in architectures]
        self._get = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        self._copy_sources()
        output(*self._get, "update")

    def _copy_sources(self) -> None:
        for path in [Path("/etc/apt/sources.list"), *Path("/etc/apt/sources.list.d").glob("*")]:
            text = path.read_text() if path.is_file() else ""
            lines = re.findall(rf"(?m)^deb (.*/debian\S* {RELEASE}.*)", text)
            if lines:
                text = "".join(f"deb {line}\ndeb-src {line}\n" for line in lines)
            elif re.search(rf"(?m)^Suites:.*{RELEASE}", text) and "debian-archive" in text:
                text = re.sub(r"(?m)^Types:.*", "Types: deb deb-src", text)
            else:
                continue
            (self.folder / "sources" / path.name).write_text(text)

    def unpack(self, packages: Iterable[str], architecture: str, root: Path) -> dict[str, str]:
        """Returns each one's version."""
        wanted, versions = [f"{name}:{architecture}" for name in packages], {}
        for file in self._fetch("download", *wanted):
            output("dpkg-deb", "--extract", file, root)
            name, version = output("dpkg-deb", "--show", file).split()
            versions[name.partition(":")[0]] = version
        return dict(sorted(versions.items()))

    def unpack_source(self, package: str, parts: tuple[str, ...], root: Path) -> str:
        """Of the upstream archive, without Debian's patches. Returns that archive's name."""
        (file,) = self._fetch("source", package, only=r".*\.orig\.tar\.\w+")
        with tarfile.open(file) as archive:
            for member in archive:
                path = member.name.partition("/")[2]
                is_wanted = member.isfile() and path.startswith(parts) and ".." not in path
                if is_wanted and (content := archive.extractfile(member)):
                    (root / path).parent.mkdir(parents=True, exist_ok=True)
                    (root / path).write_bytes(content.read())
        return file.name

    def _fetch(self, verb: str, *names: str, only: str = ".*") -> Iterator[Path]:
        for line in output(*self._get, "--print-uris", verb, *names, cwd="/").splitlines():
            url, name, _, checksum = shlex.split(line)
            if re.fullmatch(only, name):
                if not (file := self.folder / name).exists():
                    helper = "/usr/lib/apt/apt-helper", "-oAPT::Sandbox::User=root"
                    output(*helper, "download-file", url, f"{file}.part", checksum)
                    Path(f"{file}.part").rename(file)
                yield file

"""Which executables are engines and providers."""

import os
import re
from collections.abc import Sequence

from tfinit.core.process import Process, ProcessInfo
from tfinit.system import host

_PROVIDER = "terraform-provider-"
_ENGINE = re.compile(r"(terraform|tofu)(?:[-_.]?v?[0-9][\w.+-]*)?")


def family(executable: str) -> str | None:
    """``terraform`` or ``tofu``, for either name with or without a version."""
    match = _ENGINE.fullmatch(os.path.basename(executable))
    return match[1] if match else None


def is_engine(executable: str, globs: Sequence[str], script: str = "") -> bool:
    """``script`` is the process's name, which for a script is not its executable's."""
    if family(executable):
        return True
    if not globs or not executable:
        return False
    from fnmatch import fnmatchcase

    names = (executable, os.path.basename(executable), script)
    return any(fnmatchcase(name, glob) for name in names if name for glob in globs)


def engines_among(found: Sequence[ProcessInfo], globs: Sequence[str]) -> list[Process]:
    return [info.process for info in found if is_engine(info.executable, globs, info.name)]


def is_provider(info: ProcessInfo) -> bool:
    if os.path.basename(info.executable).startswith(_PROVIDER):
        return True
    # A link to a file of another name, or a script. The kernel keeps 15 bytes of the name.
    called = info.executable and info.name.startswith(_PROVIDER[:15])
    launch = host.launch(info.process.pid) if called else None
    words = launch.argv[:3] if launch else []
    return any(os.path.basename(word).startswith(_PROVIDER) for word in words)

"""Which executables are engines and providers."""

import os
import re
from collections.abc import Sequence

from tfinit.system import system
from tfinit.system.portable import Process, Sight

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


def engines_among(sights: Sequence[Sight], globs: Sequence[str]) -> list[Process]:
    return [it.process for it in sights if is_engine(it.executable, globs, it.name)]


def is_provider(sight: Sight) -> bool:
    if os.path.basename(sight.executable).startswith(_PROVIDER):
        return True
    # A link to a file of another name, or a script. The kernel keeps 15 bytes of the name.
    called = sight.executable and sight.name.startswith(_PROVIDER[:15])
    launch = system.launch(sight.process.pid) if called else None
    words = launch.argv[:3] if launch else []
    return any(os.path.basename(word).startswith(_PROVIDER) for word in words)

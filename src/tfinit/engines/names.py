"""Which executables are engines and providers."""

import os
import re
from collections.abc import Sequence

from tfinit.core.process import Process, ProcessInfo
from tfinit.system import host

PLUGIN_CACHE = "tfinit.init.plugin_cache"  # the single file is that helper if so called
# That helper sets this, so that a wrapper which comes back to it does not wait for its own turn.
CACHE_TURN = "TFINIT_CACHE_TURN"
_PROVIDER = "terraform-provider-"
_ENGINE = r"(terraform|(?:open)?tofu)(?:[-_.]?v?[0-9][\w.+-]*)?(?:[-.](?:bin|real))?"
_NAMES = {"terraform": "terraform", "tofu": "tofu", "opentofu": "tofu"}
PREFIXES = tuple(_NAMES)


def family(executable: str) -> str | None:
    """``terraform`` or ``tofu``, also with a version, or as a wrapper has renamed it."""
    name = os.path.basename(executable)
    if name in _NAMES or not name.startswith(PREFIXES):  # most launches need no pattern
        return _NAMES.get(name)
    match = re.fullmatch(_ENGINE, name)
    return _NAMES[match[1]] if match else None


def is_engine(executable: str, globs: Sequence[str], script: str = "") -> bool:
    """``script`` is the process's name, which for a script is not its executable's."""
    if family(executable):
        return True
    if not globs or not executable:
        return False
    from fnmatch import fnmatchcase

    names = (executable, os.path.basename(executable), script)
    return any(fnmatchcase(name, glob) for name in names if name for glob in globs)


def is_link_name(name: str, globs: Sequence[str]) -> bool:
    """Whether tfinit, called by this name, is the shield."""
    is_ours = name.startswith(("tfinit", "-", "__main__", _PROVIDER)) or name.endswith(".real")
    return not is_ours and is_engine(name, globs)


def family_of(info: ProcessInfo) -> str | None:
    """By its file's name, or by what it was called: the file may be linked to, or renamed."""
    if found := family(info.executable):
        return found
    # A script has that name too, but its first word is its interpreter.
    called = info.executable and info.name.startswith(PREFIXES)
    # So has the single file, in the instant after it is started through the shield's link.
    is_other = called and info.executable != host.program(os.getpid())
    launch = host.launch(info.process.pid) if is_other else None
    return family(launch.argv[0]) if launch else None


def runs_engine(info: ProcessInfo, globs: Sequence[str]) -> bool:
    if info.name == "tfinit":  # the single file, which may have been copied to an engine's name
        return False
    return is_engine(info.executable, globs, info.name) or bool(family_of(info))


def is_shield(info: ProcessInfo, globs: Sequence[str]) -> bool:
    """A front or a keeper. Until it has taken our name, it has that of its link."""
    pid = info.process.pid
    if info.name != "tfinit":
        return bool(family(info.name)) and info.executable == host.program(os.getpid())
    launch = host.launch(pid)
    return any(is_engine(word, globs) for word in (launch.argv[:2] if launch else ()))


def effect_of(operation: str, creates: bool) -> str:
    return "destroy" if operation == "apply" and not creates else operation


def engines_among(found: Sequence[ProcessInfo], globs: Sequence[str]) -> list[Process]:
    return [info.process for info in found if runs_engine(info, globs)]


def unknown_engines(found: Sequence[ProcessInfo], globs: Sequence[str]) -> list[ProcessInfo]:
    """Those that have providers, but are not taken for engines."""
    parents = {info.parent for info in found if is_provider(info)}
    others = (info for info in found if info.process.pid in parents and not is_provider(info))
    return [info for info in others if not runs_engine(info, globs)]


def is_provider(info: ProcessInfo) -> bool:
    if os.path.basename(info.executable).startswith(_PROVIDER):
        return True
    # A link to a file of another name, or a script. The kernel keeps 15 bytes of the name.
    called = info.executable and info.name.startswith(_PROVIDER[:15])
    launch = host.launch(info.process.pid) if called else None
    words = launch.argv[:3] if launch else []
    return any(os.path.basename(word).startswith(_PROVIDER) for word in words)

"""The shield's links: a folder on the command's PATH, where each engine's name leads to tfinit."""

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from tfinit.core.settings import Settings
from tfinit.engines import names
from tfinit.shield import lookup
from tfinit.system import attempt, host, is_single_file, log

LONGEST_INTERPRETER = 250  # the kernel reads 255 bytes of a script's first line
Call = tuple[tuple[str, ...], Mapping[str, str]]  # a command line and its environment


def in_front_of(call: Call, needs_own_link: bool, settings: Settings, cleanup: ExitStack) -> Call:
    """``needs_own_link``: the command is an engine that is named by its path."""
    try:
        return _shielded(call, needs_own_link, settings, cleanup)
    except OSError as error:
        line = f"{error}. The command runs without the shield, so its applies have no journal"
        log.warning("shield_unavailable", line)
    except Exception as fault:
        log.fault("set up the shield", fault)
    return call


def _shielded(call: Call, needs_own_link: bool, settings: Settings, cleanup: ExitStack) -> Call:
    (command, *arguments), env = call[0], dict(call[1])
    found = engines_in(lookup.folders_on_path(env), settings.engines)
    engines = [name for name, path in found.items() if not lookup.is_tfinit(path)]
    if settings.shield and not (found or needs_own_link):
        line = "--shield finds no engine on PATH. One that is installed later, or called by its "
        line += "path, gets no journal unless it is run like: tfinit terraform apply"
        log.warning("shield_unavailable", line)
    if not (engines or needs_own_link or (found and settings.plugin_cache)):
        return call
    if not host.sees_processes:
        raise OSError("/proc is missing, or is not this PID namespace's")
    links = dict.fromkeys(engines, lookup.OURSELVES)
    if not settings.shield:
        links[lookup.BY_DEFAULT] = "."
    if settings.plugin_cache:  # the links that are on PATH already look for this too
        links[lookup.WITH_CACHE] = "."
    if needs_own_link:
        link = os.path.join(".command", os.path.basename(command))
        links |= {link: f"../{lookup.OURSELVES}", f"{link}.real": os.path.abspath(command)}
    folder = _folder_of(links, cleanup)
    command = os.path.join(folder, link) if needs_own_link else command
    return (command, *arguments), env | {"PATH": f"{folder}:{env.get('PATH', os.defpath)}"}


def _folder_of(links: dict[str, str], cleanup: ExitStack) -> str:
    """It goes into the first place with room. Importing `tempfile` would slow every launch."""
    program = _own_program()
    script = _isolating_script(program)
    # If the command changes to a user who cannot run tfinit, that user must not find the links.
    mode = 0o755 if _is_for_everybody(program) else 0o700
    places = ("/dev/shm", os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp")
    usable = [place for place in places if os.path.isabs(place) and ":" not in place]
    # Where every place is mounted noexec, a link to our program has to do.
    ways = [(place, script) for place in usable if script] + [(place, b"") for place in usable]
    for place, text in ways:
        folder = os.path.join(place, f"tfinit-{os.urandom(6).hex()}")
        with ExitStack() as made, suppress(OSError):
            for inner in sorted({"", *map(os.path.dirname, links)}):
                os.mkdir(path := os.path.join(folder, inner))
                made.callback(attempt, os.rmdir, path)
                os.chmod(path, mode)
            made.callback(attempt, os.unlink, ourselves := os.path.join(folder, lookup.OURSELVES))
            if text:
                _write_program(ourselves, text)
            else:
                os.symlink(program, ourselves)
            for name, target in links.items():
                os.symlink(target, path := os.path.join(folder, name))
                made.callback(attempt, os.unlink, path)
            cleanup.push(made.pop_all())
            return folder
    raise OSError("there is no room for a few links, in /dev/shm or in TMPDIR")


def _write_program(path: str, text: bytes) -> None:
    with open(path, "xb") as file:
        file.write(text)
    os.chmod(path, 0o755)
    if not lookup.is_program(path):
        raise PermissionError(path)


def engines_in(folders: list[str], globs: Sequence[str]) -> dict[str, str]:
    """The first of each name."""
    found: dict[str, str] = {}
    # /bin is often a link to /usr/bin, and takes a millisecond to list.
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        listed = attempt(os.listdir, folder) or []
        for name in listed if globs else [one for one in listed if one.startswith(names.PREFIXES)]:
            path = os.path.join(folder, name)
            if names.is_link_name(name, globs) and lookup.is_program(path):
                found.setdefault(name, path)
    return found


def _own_program() -> str:
    """The single file, or our script, or for `python -m tfinit` that installation's script."""
    beside = os.path.join(os.path.dirname(sys.executable), "tfinit")
    for one in (sys.executable, sys.argv[0], beside):
        if not one.endswith(".py") and lookup.is_tfinit(one):
            return os.path.realpath(one)
    raise OSError("tfinit cannot reach its own program, to link to it")


def _isolating_script(program: str) -> bytes:
    """A script that runs it with our modules, whatever PYTHONPATH or HOME the caller has.

    It is empty where none is needed, or where none would start.
    """
    python = os.fsencode(sys.executable)
    fits = len(python.split()) == 1 and len(python) < LONGEST_INTERPRETER
    if is_single_file or not fits or "PYTHONHOME" in os.environ:
        return b""
    folders = sys.path if sys.flags.safe_path else sys.path[1:]
    lines = f"import sys\nsys.path[:] = {folders!a}\nwith open({program!a}, 'rb') as file:\n"
    lines += "    source = file.read()\nexec(source)\n"
    return b"#!%b -I\n# %b\n%b" % (python, lookup.SIGN, lines.encode())


def _is_for_everybody(program: str) -> bool:
    """Whether any user may run it. One that root has installed in its home is not."""
    needed = [program] if is_single_file else [program, sys.executable, os.path.dirname(__file__)]
    paths = {*needed, *map(os.path.realpath, needed)}
    try:
        while paths:
            if not all(os.stat(one).st_mode & stat.S_IXOTH for one in paths):
                return False
            paths = set(map(os.path.dirname, paths)) - paths
    except OSError:
        return False
    return True

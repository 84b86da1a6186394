"""The shield's links: a folder on the command's PATH, where each engine's name leads to tfinit."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tfinit.core.settings import Settings
from tfinit.engines import names
from tfinit.init.command import Program
from tfinit.shield import lookup, own_program
from tfinit.system import host, log
from tfinit.system.portable import attempt

ENGINES = "TFINIT_ENGINE"  # by which a link knows that its name is an engine's


@contextmanager
def in_front_of(program: Program, settings: Settings) -> Iterator[Program]:
    """Where the links cannot be made, the command runs without them."""
    with ExitStack() as cleanup:
        try:
            if settings.shield is not False:
                program = _shielded(program, settings, cleanup)
        except OSError as error:
            log.warning(
                "shield_unavailable",
                f"{error}. The command runs without the shield, so its applies have no journal",
            )
        except Exception as fault:
            log.fault("set up the shield", fault)
        yield program


def _shielded(program: Program, settings: Settings, cleanup: ExitStack) -> Program:
    env, (command, *arguments) = dict(program.env), program.argv
    found = _engines_in(lookup.folders_on_path(env), settings.engines)
    engines = [name for name, path in found.items() if not lookup.is_tfinit(path)]
    is_bare = (
        program.asked and "/" in command and lookup.is_program(command) and not program.is_front
    )
    if not (engines or is_bare):
        return program
    if not host.sees_processes:
        raise OSError("/proc is missing, or is not this PID namespace's")
    links = dict.fromkeys(engines, lookup.OURSELVES)
    if not settings.shield:
        links[lookup.BY_DEFAULT] = "."
    if is_bare:
        link = os.path.join(".command", os.path.basename(command))
        links |= {link: f"../{lookup.OURSELVES}", f"{link}.real": os.path.abspath(command)}
    folder = _folder_of(links, cleanup)
    command = os.path.join(folder, link) if is_bare else command
    env["PATH"] = f"{folder}:{env.get('PATH', os.defpath)}"
    env |= {ENGINES: ",".join(settings.engines)} if settings.engines else {}
    return program._replace(argv=(command, *arguments), env=env, is_front=bool(program.asked))


def _folder_of(links: dict[str, str], cleanup: ExitStack) -> str:
    """In the first place with room. Not by `tempfile`, whose imports would slow every launch."""
    program = own_program.path()
    script = own_program.isolating_script(program)
    # A user to whom the command changes finds only links that they are able to run.
    mode = 0o755 if own_program.is_for_everybody(program) else 0o700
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


def _engines_in(folders: list[str], globs: Sequence[str]) -> dict[str, str]:
    """The first of each name."""
    found: dict[str, str] = {}
    for folder in dict.fromkeys(folders):
        for name in attempt(os.listdir, folder) or ():
            if (globs or name.startswith(names.PREFIXES)) and names.is_link_name(name, globs):
                path = os.path.join(folder, name)
                found = {name: path} | found if lookup.is_program(path) else found
    return found

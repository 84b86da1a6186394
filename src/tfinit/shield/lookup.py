"""Finding the real engine behind a link to tfinit that has the engine's name.

Its imports are late, for the sake of ``cli/shortcut.py``.
"""

import os

# For a wrapper that looks for its engine on PATH, and so finds us again: the pid that ran it, a
# digest of that call, and the files that have been tried. A real engine does not get it.
TRIED = "TFINIT_TRIED"
BY_DEFAULT = ".by-default"  # tfinit puts this beside its links, unless it was given --shield
WITH_CACHE = ".with-cache"  # and this if it has a plugin cache
OURSELVES = ".tfinit"  # each of those links leads here, and this to our program
MOST_TRIES = 8
SMALLEST_ENGINE = 30 << 20  # a smaller program of that name may be a wrapper
SIGN = b"tfinit.__main__"  # near the start of every program that is tfinit


def find(
    link: str, arguments: list[str], environ: dict[str, str]
) -> tuple[str, dict[str, str]] | None:
    """The file to run, and its environment."""
    env = dict(environ)
    last_call, *tried = _tried(env.pop(TRIED)) if TRIED in env else [""]
    programs = (path for path in _candidates(link, environ) if is_program(path))
    fallback = None
    for path in (path for path in programs if SIGN not in _head(path)):
        if os.path.realpath(path) not in tried:
            break
        fallback = fallback or path
    else:  # a wrapper may call itself for something else, such as `validate` before an apply
        if not fallback or last_call == _digest(arguments) or len(tried) >= MOST_TRIES:
            return None
        path = fallback
    if not _is_real_engine(real := os.path.realpath(path)):
        env[TRIED] = "\n".join([str(os.getpid()), _digest(arguments), *tried, real])
    return path, env


def our_link_behind(called: str) -> str | None:
    """The link that a tfinit has made, if it is one. A script may have linked a name to that."""
    path = called
    while os.path.islink(path):
        if (target := os.readlink(path)).removeprefix("../") == OURSELVES:
            return path
        path = os.path.join(os.path.dirname(path), target)
    return None


def may_have_cache(link: str, environ: dict[str, str]) -> bool:
    """Whether an init has to read the settings, which takes several times as long as this."""
    folders = [os.path.dirname(link), *folders_on_path(environ)]
    marks = (os.path.join(folder, WITH_CACHE) for folder in folders)
    return bool(environ.get("TFINIT_PLUGIN_CACHE")) or any(map(os.path.islink, marks))


def on_path(name: str, environ: dict[str, str]) -> str | None:
    """The program of that name, or what is behind it if that is the shield."""
    for path in (os.path.join(folder, name) for folder in folders_on_path(environ)):
        if is_tfinit(path):
            path += ".real"
        if is_program(path):
            return os.path.abspath(path)
    return None


def first_on_path(name: str, environ: dict[str, str]) -> str | None:
    """The file that a command of this name runs."""
    folders = [""] if "/" in name else folders_on_path(environ)
    return next(filter(is_program, (os.path.join(folder, name) for folder in folders)), None)


def first_word(link: str, path: str) -> str:
    """A program that has many names, as tenv has, reads in this which one is meant."""
    return link if path.endswith(".real") else path


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def is_tfinit(path: str) -> bool:
    return is_program(path) and SIGN in _head(path)


def folders_on_path(environ: dict[str, str]) -> list[str]:
    return [folder or "." for folder in environ.get("PATH", os.defpath).split(":")]


def _candidates(link: str, environ: dict[str, str]) -> list[str]:
    beside, (home, name) = link + ".real", os.path.split(link)
    if os.path.islink(beside):  # a script finds its own files by the path that it was called by
        beside = os.path.join(home, os.readlink(beside))
    folders = folders_on_path(environ)
    places = [os.path.normpath(folder) for folder in folders]
    after = places.index(os.path.normpath(home)) + 1 if os.path.normpath(home) in places else 0
    on_path = [os.path.join(folder, name) for folder in folders[after:] + folders[:after]]
    return [os.path.join(".", beside), *on_path]


def _head(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def _is_real_engine(path: str) -> bool:
    if os.path.getsize(path) < SMALLEST_ENGINE:
        return False
    if os.path.basename(path).removesuffix(".real") in ("terraform", "tofu"):
        return True
    from tfinit.engines import names

    return bool(names.family(path))


def _digest(arguments: list[str]) -> str:
    import zlib

    return str(zlib.crc32(ascii([os.stat(".").st_ino, arguments]).encode()))


def _tried(variable: str) -> list[str]:
    """The digest and the files. They do not count for a call from an engine's provisioner."""
    from tfinit.engines import names
    from tfinit.system import host, tree

    caller, digest, *paths = variable.split("\n") + [""] * ("\n" not in variable)
    for info in tree.ancestors(os.getpid()) if paths else ():
        is_other = (pid := info.process.pid) != os.getpid() and info.executable not in paths
        if is_other and names.runs_engine(info, ()):
            return [""]
        if str(pid) == caller:
            return [digest, *paths]
    return [""] if host.sees_processes else [digest, *paths]

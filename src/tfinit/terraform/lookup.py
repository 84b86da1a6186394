"""Finding the real engine behind a link to tfinit that has the engine's name.

Its imports are late, for the sake of ``cli/shortcut.py``.
"""

import os

# For a wrapper that looks for its engine on PATH, and so finds us again: the pid that ran it, and
# the files that have been tried. A real engine that we start ourselves does not get it.
TRIED = "TFINIT_TRIED"
_SIGN = b"tfinit.__main__"  # near the start of every program that is tfinit


def find(link: str, environ: dict[str, str]) -> tuple[str, dict[str, str]] | None:
    """The file to run, and its environment."""
    env, tried = dict(environ), _tried(environ[TRIED]) if TRIED in environ else []
    env.pop(TRIED, None)
    for path in _candidates(link, environ):
        if not is_program(path) or (real := os.path.realpath(path)) in tried:
            continue
        if _SIGN not in (head := _head(path)):
            if not (_has_engines_name(real) and head.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe"))):
                env[TRIED] = "\n".join([str(os.getpid()), *tried, real])
            return path, env
    return None


def first_word(link: str, path: str) -> str:
    """A program that has many names tells by this which one is meant."""
    return link if path.endswith(".real") else path


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def is_tfinit(path: str) -> bool:
    return is_program(path) and _SIGN in _head(path)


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


def _has_engines_name(path: str) -> bool:
    if os.path.basename(path).removesuffix(".real") in ("terraform", "tofu"):
        return True
    from tfinit.terraform import names

    return bool(names.family(path))


def _tried(variable: str) -> list[str]:
    """Nothing if an engine has run since: this is a call from its provisioner, and no loop."""
    from tfinit.system import host
    from tfinit.terraform import names

    caller, *paths = variable.split("\n")
    pid = os.getpid()
    while paths and (info := host.look(pid)):
        if pid != os.getpid() and names.runs_engine(info, ()):
            return []
        if str(pid) == caller:
            return paths
        pid = info.parent
    return [] if host.sees_processes else paths

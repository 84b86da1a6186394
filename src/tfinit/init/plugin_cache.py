"""A provider cache that many runs can share. Runs as a wrapper around one ``init``.

Terraform unpacks into its cache in place, and leaves links to it in the working directory; so an
init fails with "text file busy" while another run executes that provider. Here inits take turns,
and each gets real copies before the next begins. Nothing ever executes from the cache, so nothing
has to wait for an apply.
"""

import fcntl
import json
import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from tfinit.backends import workdir
from tfinit.core import invocation, options
from tfinit.engines.names import CACHE_TURN
from tfinit.shield.inherited import Above
from tfinit.system import host, log
from tfinit.system.files import replacing
from tfinit.system.spawn import execute, exit_code, spawn, start_failure_code

PACKAGES = "*/*/*/*/*"  # host, namespace, name, version, platform
IS_PACKAGE = re.compile(r"/\d+\.\d+\.\d+[^/]*/[a-z]+_[a-z0-9]+$")  # we delete nothing else
WHOLE, TURN = ".whole.json", ".lock"
FICLONE = 0x40049409


def main(arguments: list[str], blocked: frozenset[int] | None = None) -> int:
    """The arguments are the cache, the engine's file, and its command line.

    ``blocked``: the signal mask to go back to, if all are blocked now.
    """
    cache, program, argv = Path(arguments[0]), arguments[1], arguments[2:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if blocked is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    env = host.own_environ()
    log.configure(*options.log_style(Above(env).options, env))
    directory = invocation.parse(argv[1:], env).chdir or "."
    providers = Path(workdir.data_path(directory, env.get("TF_DATA_DIR"), "providers"))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        turn = os.open(cache / TURN, os.O_RDWR | os.O_CREAT, 0o666)
        identity = f"{os.fstat(turn).st_dev}:{os.fstat(turn).st_ino}"
        if env.get(CACHE_TURN) != identity:
            fcntl.flock(turn, fcntl.LOCK_EX)
        _drop_partial_packages(cache)
    except OSError as error:
        log.warning("plugin_cache_failed", f"running without the plugin cache: {error}")
        return _run(program, argv, env | {CACHE_TURN: ""})

    os.set_inheritable(turn, True)  # if we are killed, the turn lasts as long as the engine
    env |= {"TF_PLUGIN_CACHE_DIR": str(cache), CACHE_TURN: identity}
    # Or a directory with no dependency lock file would download the provider again.
    env.setdefault("TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE", "1")
    code = _run(program, argv, env)
    try:
        if code == 0:
            with replacing(str(cache / WHOLE), 0o666) as file:
                file.write(json.dumps(_contents(cache)).encode())
        else:
            _drop_partial_packages(cache)
        _copy_in_place_of_links(providers, cache)
    except OSError as error:
        line = f"providers may still be links into the plugin cache: {error}"
        log.warning("plugin_cache_failed", line)
    fcntl.flock(turn, fcntl.LOCK_UN)  # also for an ssh master that inherited it
    return code


def _run(program: str, argv: list[str], env: dict[str, str]) -> int:
    ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []
    try:
        pid = spawn(lambda: execute(argv, env, ignored=ignored, file=program))
        return exit_code(os.waitpid(pid, 0)[1])
    except OSError as error:
        log.warning("cannot_run", f"cannot run {argv[0]!r}: {error.strerror}")
        return start_failure_code(error)


def _contents(cache: Path) -> dict[str, dict[str, int]]:
    """The size of every file in every package."""
    found: dict[str, dict[str, int]] = {}
    for package in cache.glob(PACKAGES):
        if package.is_dir() and not package.is_symlink() and IS_PACKAGE.search(str(package)):
            files = (file for file in package.rglob("*") if not file.is_dir())
            sizes = {str(file.relative_to(package)): file.lstat().st_size for file in files}
            found[str(package.relative_to(cache))] = sizes
    return found


def _drop_partial_packages(cache: Path) -> None:
    """Keep only what a successful init saw: a killed one leaves a truncated provider."""
    whole = {}
    with suppress(OSError, ValueError, TypeError):
        whole = dict(json.loads((cache / WHOLE).read_bytes()))
    for name, files in _contents(cache).items():
        if whole.get(name) != files:
            shutil.rmtree(cache / name)


def _copy_in_place_of_links(providers: Path, cache: Path) -> None:
    for link in [path for path in providers.glob(PACKAGES) if path.is_symlink()]:
        target = Path(os.path.normpath(link.parent.resolve() / os.readlink(link)))
        if not target.parent.resolve().is_relative_to(cache.resolve()):
            continue
        draft = providers.parent / ".tfinit-provider"
        shutil.rmtree(draft, ignore_errors=True)
        if target.exists():
            shutil.copytree(target, draft, copy_function=_clone)
        link.unlink()
        if draft.exists():
            draft.rename(link)


def _clone(source: str, target: str) -> None:
    """A reflink where the filesystem has them, else a copy."""
    try:
        with open(source, "rb") as old, open(target, "wb") as new:
            fcntl.ioctl(new, FICLONE, old.fileno())
    except OSError:
        shutil.copyfile(source, target)
    shutil.copymode(source, target)

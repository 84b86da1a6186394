"""Putting an engine's ``init`` through the plugin cache."""

import os
import sys

from tfinit.core import limits
from tfinit.engines import names
from tfinit.system import is_single_file, log
from tfinit.system.threads import briefly


def through(cache: str, file: str, argv: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """The file and the arguments of the helper that runs that init in its turn."""
    if is_single_file:
        return os.path.realpath(sys.executable), (names.PLUGIN_CACHE, cache, file, *argv)
    # Behind the shield's link, Python would not find our modules by itself.
    folders = sys.path if sys.flags.safe_path else sys.path[1:]
    code = f"import sys; sys.path[:] = {folders!a}; from {names.PLUGIN_CACHE} import main; "
    code += "sys.exit(main(sys.argv[1:]))"
    python = sys.executable, "-I" if sys.flags.isolated else "-P", "-c", code
    return sys.executable, (*python, cache, file, *argv)


def warn_if_unused(cache: str) -> None:
    """The init may be another step's, so it is enough that one has ever taken its turn there."""
    from tfinit.init.plugin_cache import TURN

    if briefly(limits.ANSWER, os.path.exists, os.path.join(cache, TURN)) is False:
        line = f"--plugin-cache: no init has used {cache}. It applies to an init that is tfinit's "
        line += "command, or that is called through the shield's link on PATH; not to an engine "
        line += "that is called by its own path or installed later, nor with --no-shield"
        log.warning("setting_ignored", line)

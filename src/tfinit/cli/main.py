"""From the command line to the exit code."""

import gc
import os
import sys
from contextlib import suppress

from tfinit.core.hints import NoReturn
from tfinit.core.settings import USAGE_ERROR, BadInput, split_list
from tfinit.engines import names
from tfinit.system import log, spawn


def main(called: str, is_our_link: bool, blocked: frozenset[int]) -> NoReturn:
    """With the path and the signal mask that we were started with."""
    spawn.fill_standard_descriptors()
    try:
        code = _dispatch(called, is_our_link, sys.argv[1:], blocked)
    except (BadInput, OSError) as error:
        code = USAGE_ERROR
        with suppress(OSError):
            os.write(2, f"tfinit: {log.printable(str(error))}\n".encode())
    except Exception as fault:
        log.fault("go on", fault)
        code = USAGE_ERROR
    with suppress(Exception):
        log.flush()
    # Not through the interpreter's own exit, which a broken stderr turns into code 120.
    os._exit(code)


def _dispatch(called: str, is_our_link: bool, arguments: list[str], blocked: frozenset[int]) -> int:
    globs = split_list(os.environ.get("TFINIT_ENGINE", ""))
    if sys.argv[0] == names.PLUGIN_CACHE:
        from tfinit.init import plugin_cache

        return plugin_cache.main(arguments, blocked)
    if is_our_link or names.is_link_name(os.path.basename(called), globs):
        from tfinit.cli import shield

        return shield.main(called, arguments, blocked)
    from tfinit.cli import launch

    if "_TFINIT_COMPLETE" not in os.environ and (found := launch.parse_quickly(arguments)):
        return launch.supervise(*found, blocked)
    from tfinit.cli import commands

    gc.enable()
    return commands.main(blocked)

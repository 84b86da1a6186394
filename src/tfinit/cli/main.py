"""From the command line to the exit code."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from tfinit.core.settings import BadInput
from tfinit.system import log
from tfinit.system.spawn import fill_standard_descriptors
from tfinit.terraform import names

USAGE_ERROR = 125  # not 2, which to Terraform's users means "changes pending"


def main(blocked: frozenset[int]) -> NoReturn:
    """``blocked`` is the signal mask that we were started with."""
    fill_standard_descriptors()
    try:
        code = _dispatch(sys.argv[0], sys.argv[1:], blocked)
    except (BadInput, OSError) as error:
        code = USAGE_ERROR
        with suppress(OSError):
            os.write(2, f"tfinit: {log.printable(str(error))}\n".encode())
    except Exception as fault:
        log.fault("go on", fault)
        code = USAGE_ERROR
    # Not through the interpreter's own exit, which a broken stderr turns into code 120.
    os._exit(code)


def _dispatch(called: str, arguments: list[str], blocked: frozenset[int]) -> int:
    globs = os.environ.get("TFINIT_ENGINE", "").replace(",", " ").split()
    if names.is_link_name(os.path.basename(called), globs):
        from tfinit.cli import shield

        return shield.main(called, arguments, blocked)
    from tfinit.cli import commands

    return commands.main(blocked)

"""tfinit, called by an engine's name. Every argument is the engine's."""

import os
import sys
from functools import partial

from tfinit.core import invocation
from tfinit.system import host, log
from tfinit.system.spawn import execute, ignored_signals, start_failure_code
from tfinit.terraform import lookup


def main(link: str, arguments: list[str], blocked: frozenset[int]) -> int:
    name = os.path.basename(link)
    if not (found := lookup.find(link, host.own_environ())):
        log.error(
            f"this {name} is a link to tfinit, and no real one is to be found. "
            f"Put it on PATH, or at {link}.real"
        )
        return 127
    path, env = found
    argv = (lookup.first_word(link, path), *arguments)
    asked = invocation.parse(arguments, env)
    if asked.locking or invocation.changes_resources(asked.operation):
        return _shield(path, argv, env, asked, blocked)
    try:
        execute(argv, env, blocked, ignored_signals(), path)
    except OSError as error:
        log.error(f"cannot run {path!r}: {error.strerror}")
        return start_failure_code(error)


def _shield(
    path: str,
    argv: tuple[str, ...],
    env: dict[str, str],
    asked: invocation.Invocation,
    blocked: frozenset[int],
) -> int:
    from tfinit.cli import options
    from tfinit.supervisor import front, init
    from tfinit.supervisor.command import Command, Program
    from tfinit.supervisor.keeper import Keeper
    from tfinit.system import taps, tree

    tree.enclosing_tfinit()  # while that is not yet our own front
    settings = options.configure(options.from_variables(env), env)
    # A signal to an engine's pid asks for its interrupt now.
    settings = settings._replace(drain=None, forward_first=False, group=False)
    outputs: list[taps.Tap] = []
    with log.contained("put a pipe in front of the engine's output"):
        outputs = taps.in_front_of_output(always=invocation.has_journal(asked.operation))
    redirects = {fd: tap.inlet for tap in outputs for fd in tap.fds}
    command = Command(Program(argv, env, blocked, True, True, path, redirects), own_group=False)
    # So that neither a tfinit above nor `pkill terraform` takes us for the engine.
    host.retitle("\0".join(["tfinit", os.path.basename(sys.argv[0]), *argv[1:]]))

    def keep(line: int) -> int:
        return init.supervise(settings, env, command, partial(Keeper, asked, outputs, line))

    return front.shield(outputs, keep)

"""tfinit, called by an engine's name. Every argument is the engine's."""

import os
import sys
from functools import partial
from math import inf

from tfinit.core import invocation
from tfinit.system import host, log
from tfinit.system.spawn import execute, ignored_signals, start_failure_code
from tfinit.terraform import lookup


def main(link: str, arguments: list[str], blocked: frozenset[int]) -> int:
    name = os.path.basename(link)
    if not (found := lookup.find(link, arguments, host.own_environ())):
        log.error(
            "cannot_run",
            f"this {name} is a link to tfinit, and no real one is to be found. "
            f"Put it on PATH, or at {link}.real",
        )
        return 127
    path, env = found
    argv = (lookup.first_word(link, path), *arguments)
    asked = invocation.parse(arguments, env)
    if asked.locking or invocation.changes_resources(asked.operation):
        return _shield(link, path, argv, env, asked, blocked)
    try:
        execute(argv, env, blocked, ignored_signals(), path)
    except OSError as error:
        log.error("cannot_run", f"cannot run {path!r}: {error.strerror}")
        return start_failure_code(error)


def _shield(
    link: str,
    path: str,
    argv: tuple[str, ...],
    env: dict[str, str],
    asked: invocation.Invocation,
    blocked: frozenset[int],
) -> int:
    from tfinit.cli import inherit, options
    from tfinit.supervisor import front, init
    from tfinit.supervisor.command import Command, Program
    from tfinit.supervisor.keeper import Keeper
    from tfinit.system import taps, tree

    above, inherited = tree.tfinits_above(), inherit.from_above(env)
    given = options.from_variables(env, inherited)
    if inherited.get("reserve", 0) >= (given.get("grace") or inf):  # it was for a longer one
        del given["reserve"]
    settings = options.configure(given, env)
    # A signal to an engine's pid asks for its interrupt now, unless that is the container's.
    drain = settings.drain if os.getpid() == 1 else None
    settings = settings._replace(drain=drain, forward_first=False, group=False, shield=False)
    outputs: list[taps.Tap] = []
    with log.contained("put a pipe in front of the engine's output"):
        outputs = taps.in_front_of_output(always=invocation.has_journal(asked.operation))
    redirects = {fd: tap.inlet for tap in outputs for fd in tap.fds}
    command = Command(Program(argv, env, blocked, True, True, path, redirects), own_group=False)
    # So that neither a tfinit above nor `pkill terraform` takes us for the engine.
    host.retitle("\0".join(["tfinit", os.path.basename(sys.argv[0]), *argv[1:]]))

    def is_left_behind() -> bool:
        """`--shield` removes its links as it exits, perhaps before we could see it."""
        return not os.path.lexists(link) or any(not tree.may_live(one) for one, _ in above[:1])

    def keep(line: int) -> int:
        # The tfinit above has seen to its directory, but could not know which state we use.
        recovers = "state_dir" not in inherited or settings.records == "kubernetes"
        keeper = partial(Keeper, asked, outputs, line, is_left_behind, recovers)
        ours = {name: value for name, value in env.items() if name != lookup.TRIED}
        return init.supervise(settings, ours, command, keeper)

    return front.shield(outputs, keep)

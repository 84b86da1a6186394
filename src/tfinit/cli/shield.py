"""tfinit, called by an engine's name. Every argument is the engine's."""

import os
from functools import partial
from math import inf

from tfinit.core import invocation
from tfinit.shield import lookup
from tfinit.system import host, log
from tfinit.system.spawn import execute, ignored_signals, start_failure_code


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
    is_by_default = os.path.islink(os.path.join(os.path.dirname(link), lookup.BY_DEFAULT))
    is_wanted = asked.locking or invocation.changes_resources(asked.operation)
    if is_wanted and host.sees_processes:
        return _shield(link, path, argv, env, asked, blocked, is_by_default)
    if is_wanted:
        log.warning(
            "shield_unavailable", "there is no /proc, so the engine runs without the shield"
        )
    return _execute(path, argv, env, blocked)


def _execute(path: str, argv: tuple[str, ...], env: dict[str, str], blocked: frozenset[int]) -> int:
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
    is_by_default: bool,
) -> int:
    from tfinit.cli import options
    from tfinit.init.command import Command, Program
    from tfinit.shield import front
    from tfinit.shield import inherited as inherit
    from tfinit.system import taps, tree

    above, inherited = tree.tfinits_above(), inherit.from_above(env)
    given = options.from_variables(env, inherited)
    if is_by_default and given.get("shield") is False:
        return _execute(path, argv, env, blocked)
    if inherited.get("reserve", 0) >= (given.get("grace") or inf):  # it was for a longer one
        del given["reserve"]
    settings = options.configure(given, env)
    # A signal to an engine's pid asks for its interrupt now, unless that is the container's.
    drain = settings.drain if os.getpid() == 1 else None
    settings = settings._replace(drain=drain, forward_first=False, group=False, shield=None)
    settings = settings._replace(recovers_all="state_dir" not in inherited)
    outputs = taps.in_front_of_output(always=invocation.has_journal(asked.operation))
    # So that neither a tfinit above nor `pkill terraform` takes us for the engine.
    host.retitle("\0".join(["tfinit", os.path.basename(link), *argv[1:]]))
    command = Command(Program(argv, env, blocked, asked, file=path), False, outputs)

    def is_left_behind() -> bool:
        """The tfinit above removes its links as it exits, perhaps before we could see it."""
        return not os.path.lexists(link) or any(not tree.may_live(one) for one, _ in above[:1])

    def keep(line: int) -> int:
        # Only now, so that the front holds no copy of these.
        from tfinit.init import as_init as init
        from tfinit.shield.keeper import Keeper

        ours = {name: value for name, value in env.items() if name != lookup.TRIED}
        return init.supervise(settings, ours, command, partial(Keeper, line, is_left_behind))

    stays = is_by_default and bool(above) and front.is_in_group_of(above[0][0].pid)
    try:
        return front.shield(outputs, keep, stays)
    except front.NoKeeper as error:
        log.warning("shield_unavailable", f"{error}, so the engine runs without the shield")
        return _execute(path, argv, env, blocked)

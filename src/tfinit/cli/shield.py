"""tfinit, called by an engine's name. Every argument is the engine's."""

import os
from typing import TYPE_CHECKING

from tfinit.core import invocation
from tfinit.core.settings import BadInput
from tfinit.shield import lookup
from tfinit.system import host, log, spawn

if TYPE_CHECKING:
    from tfinit.system.channel import Channel

Call = tuple[str, tuple[str, ...], dict[str, str], frozenset[int]]  # as ``_execute`` takes it
_UNSHIELDED = "so the engine runs without the shield"


def main(link: str, arguments: list[str], blocked: frozenset[int]) -> int:
    name = os.path.basename(link)
    if not (found := lookup.find(link, arguments, host.own_environ())):
        problem = f"this {name} is a link to tfinit, and no real one is to be found"
        log.error("cannot_run", f"{problem}. Put it on PATH, or at {link}.real")
        return 127
    path, env = found
    call = path, (lookup.first_word(link, path), *arguments), env, blocked
    asked = invocation.parse(arguments, env)
    is_wanted = asked.locking or invocation.changes_resources(asked.operation)
    may_cache = asked.operation == "init" and lookup.may_have_cache(link, env)
    if may_cache or (is_wanted and host.sees_processes):
        return _shield(link, call, asked)
    if is_wanted:
        log.warning("shield_unavailable", f"there is no /proc, {_UNSHIELDED}")
    return _execute(*call)


def _execute(path: str, argv: tuple[str, ...], env: dict[str, str], blocked: frozenset[int]) -> int:
    try:
        spawn.execute(argv, env, blocked, spawn.ignored_signals(), path)
    except OSError as error:
        log.error("cannot_run", f"cannot run {path!r}: {error.strerror}")
        return spawn.start_failure_code(error)


def _shield(link: str, call: Call, asked: invocation.Invocation) -> int:
    path, argv, env, blocked = call
    is_by_default = os.path.islink(os.path.join(os.path.dirname(link), lookup.BY_DEFAULT))
    try:
        from tfinit.cli.configure import configure
        from tfinit.init.command import Command
        from tfinit.shield import front, inherited
        from tfinit.system import taps, tree

        above, settings = tree.tfinits_above()[:1], configure({}, env, "shield")
        is_off = (is_by_default and settings.shield is False) or not host.sees_processes
        if asked.operation == "init":
            if not settings.plugin_cache:
                return _execute(*call)
            from tfinit.cli import cached_init

            # The helper now stands between the caller and the engine, so it takes a keeper to get
            # the caller's signals through. Even so an init is no cause for a hook or a report.
            path, argv = cached_init.through(settings.plugin_cache, path, argv)
            settings = settings._replace(hook=None, report=None)
        if is_off:
            return _execute(path, argv, env, blocked)
        # A signal to an engine's pid asks for its interrupt now, unless that is the container's.
        drain = settings.drain if os.getpid() == 1 else None
        settings = settings._replace(drain=drain, forward_first=False, group=False, shield=None)
        command = Command(argv, env, blocked, asked)
        has_journal = invocation.has_journal(asked.operation)
        command.file = path
        command.taps = taps.in_front_of_output(lambda fd: has_journal or taps.can_lose_reader(fd))
        stays = is_by_default and any(front.belongs_with(one.pid) for one in above)
        # The new title keeps a tfinit above, and `pkill terraform`, from taking us for the engine.
        host.retitle("\0".join(["tfinit", os.path.basename(link), *call[1][1:]]))
    except BadInput:
        raise
    except Exception as fault:
        log.fault("set up the shield", fault)
        return _execute(*call)

    def is_left_behind() -> bool:
        """The tfinit above removes its links as it exits, perhaps before we could see it."""
        return not os.path.lexists(link) or not all(map(tree.may_live, above))

    def keep(line: "Channel | None") -> int:
        # These are imported only now, so that the front holds no copy of them.
        from tfinit.init import supervisor
        from tfinit.shield.keeper import Keeper

        ours = {name: value for name, value in env.items() if name != lookup.TRIED}
        with inherited.left_for_those_below(settings.passed_down):
            return supervisor.supervise(settings, ours, command, Keeper(line, is_left_behind))

    try:
        return front.shield(command.taps, keep, stays)
    except front.NoKeeper as error:
        log.warning("shield_unavailable", f"{error}, {_UNSHIELDED}")
        return _execute(*call)

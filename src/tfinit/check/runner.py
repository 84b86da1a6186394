"""The runner that we are in: which tfinit supervises it, and which engines get a journal there."""

import itertools
import os
from collections.abc import Iterator, Mapping
from signal import SIGTERM
from typing import NamedTuple

from tfinit.check.answers import Answer
from tfinit.check.rules import Problem
from tfinit.core import invocation, options
from tfinit.core.process import ProcessInfo
from tfinit.core.settings import Settings
from tfinit.engines import names
from tfinit.records.cluster import our_pod
from tfinit.shield import links, lookup
from tfinit.system import host, tree

# These pass a signal on to their child, and wait for it.
_PLAIN_INITS = ("tini", "dumb-init", "docker-init", "catatonit", "podman-init")
# These cancel a step, and not its container. A plain `CI` is set in many a pod too.
_CI_VARIABLES = ("GITHUB_ACTIONS", "GITLAB_CI", "TF_BUILD", "JENKINS_URL", "BUILDKITE", "CIRCLECI")
_TERRAGRUNT_VARIABLES = ("TG_TF_PATH", "TERRAGRUNT_TFPATH")
_UNSEEN = "if it is stopped in a create, nothing refuses the retry that makes that object again"


class Runner(NamedTuple):
    environ: Mapping[str, str]
    processes: list[ProcessInfo]  # those of our container, oldest first; none if we are in none
    tfinit: ProcessInfo | None  # the one whose settings a run gets
    is_ci: bool

    @property
    def is_below_tfinit(self) -> bool:
        return bool(tree.tfinits_above())


def look(environ: Mapping[str, str]) -> Runner:
    processes = _container() if host.in_container() else []
    above = tree.look_at(one.pid for one in tree.tfinits_above()[:1])
    others = (one for one in processes if one.process.pid != os.getpid() and _is_init(one))
    # As the container's own command, a shield or this very check stands where its tfinit would.
    commands = (
        one for one in processes if tree.is_tfinit(one) and not _deaf_parent(one, processes)
    )
    tfinit = next(itertools.chain(above, others, commands), None)
    is_ci = any(environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_VARIABLES)
    return Runner(environ, processes, tfinit, is_ci)


def is_container() -> bool:
    return host.in_container() or bool(our_pod())


def _container() -> list[ProcessInfo]:
    """Containers that share a PID namespace have their own mounts, and `pause` as PID 1."""
    ours = host.mounts_of(os.getpid())
    return [
        one
        for one in tree.look_at(host.pids())
        if host.mounts_of(one.process.pid) == ours or (one.process.pid == 1 and one.name != "pause")
    ]


def _is_init(info: ProcessInfo) -> bool:
    """A shield looks after one run, and a subcommand after none."""
    launch = host.launch(info.process.pid)
    words = launch.argv if launch else []
    its_own = words[: words.index("--")] if "--" in words else words
    is_subcommand = {*options.SUBCOMMANDS} & {*its_own}
    is_one_run = names.is_shield(info, ()) and "--" not in words and info.parent
    return tree.is_tfinit(info) and not is_subcommand and not is_one_run


def _deaf_parent(info: ProcessInfo, processes: list[ProcessInfo]) -> ProcessInfo | None:
    """What may keep the container's SIGTERM from reaching that process."""
    line, first = list(tree.ancestors(info.process.pid)), processes[0]
    if first.process != info.process and _is_init(first):
        return None  # it stops every engine of its container
    if first.process not in (one.process for one in line):
        return first
    return next((one for one in line[1:] if not one.name.startswith(_PLAIN_INITS)), None)


def supervision(runner: Runner, settings: Settings) -> Iterator[Answer]:
    tfinit, needs_init = runner.tfinit, bool(runner.processes) and not runner.is_ci
    then = "a stop may never reach the engine, which is then killed with its lock held"
    if tfinit:
        pid = tfinit.process.pid
        if needs_init and (parent := _deaf_parent(tfinit, runner.processes)):
            problem = f"a stop goes to {parent.name} (pid {parent.process.pid}), and not to tfinit"
            fix = "make tfinit the ENTRYPOINT, or start it with `exec`"
            yield Answer("init", Problem("shell-in-front", problem, then, fix))
        elif settings.rewrites.get(SIGTERM) == 0:
            problem, fix = "tfinit's --rewrite drops SIGTERM", "take that option out"
            yield Answer("init", Problem("stop-dropped", problem, then, fix))
        else:
            yield Answer("init", "tfinit is PID 1" if pid == 1 else f"tfinit runs as pid {pid}")
        if (launch := host.launch(pid)) and launch.uid != os.getuid():
            problem = f"tfinit runs as user {launch.uid}, and this check as user {os.getuid()}"
            then = "what it says of the records and the lock may not hold for a run"
            yield Answer("init", Problem("other-user", problem, then, "run it as tfinit's user"))
    elif needs_init:
        problem = f"the container starts with {runner.processes[0].name}, and no tfinit runs in it"
        fix = "make tfinit the ENTRYPOINT. A preStop hook cannot be seen from here"
        yield Answer("init", Problem("no-tfinit", problem, then, fix))
    else:
        found = _on_path(runner.environ, settings)
        bare = [name for name, path in found.items() if not lookup.is_tfinit(path)]
        if found and not bare:
            yield Answer("init", "a link on PATH puts tfinit in front of each engine")
            return
        problem = f"no tfinit is above this check, nor linked as {', '.join(bare) or 'an engine'}"
        fix = "make such a link; or run the engine below tfinit, and: tfinit -- tfinit check --here"
        yield Answer("init", Problem("no-tfinit", problem, then, fix))


def engines(runner: Runner, settings: Settings) -> Iterator[Answer]:
    environ, has_links = _as_the_command_has_it(runner, settings)
    found = _on_path(environ, settings)
    for name, first in found.items():
        path = lookup.on_path(name, dict(environ)) or first
        is_link = lookup.is_tfinit(first)
        if name.endswith("-bin") and name.removesuffix("-bin") in found:
            continue  # its wrapper speaks for it
        if is_link and not lookup.find(first, [], dict(environ)):
            continue  # `--install` makes a link for each engine, installed or not
        if settings.shield is False and not is_link:
            yield _no_journal(path, "the shield is off", "drop --no-shield or TFINIT_SHIELD=false")
        elif has_links and not is_link:
            cause = "it was installed, or put first on PATH, after tfinit had started"
            yield _no_journal(path, cause, f"call it as: tfinit {name}")
        elif lookup.is_program(inner := f"{path}-bin") and not lookup.is_tfinit(inner):
            fix = "switch the setup action's wrapper off, as with `terraform_wrapper: false`"
            yield _gaps(f"{path} is a wrapper that copies the output", fix)
        elif is_link or runner.tfinit:
            unless = "a script calls it by that path"
            if os.path.getsize(path) < lookup.SMALLEST_ENGINE:
                unless += ", or that wrapper copies the output"
            yield Answer("engine", f"{path} gets a journal, unless {unless}")
    if runner.tfinit and not runner.is_below_tfinit and runner.tfinit.process.pid != os.getpid():
        yield Answer("engine", "one that you start by `exec` gets a journal only after `tfinit`")
    yield from _variables(environ)
    for one in runner.processes if runner.tfinit else ():
        if names.runs_engine(one, settings.engines) and not _has_tfinit_as_caller(one, settings):
            cause = f"pid {one.process.pid} runs it without the shield"
            yield _no_journal(one.executable, cause, "call it by its name, or after `tfinit`")
    if not found:
        yield Answer("engine", "none is on PATH. Any other gets a journal only after `tfinit`")


def _variables(environ: Mapping[str, str]) -> Iterator[Answer]:
    """Those that change how every apply is called."""
    asked = invocation.parse(["apply"], environ)
    if asked.concise:
        yield _gaps("TF_CLI_ARGS gives each apply -concise", "drop that")
    if not asked.locking:
        problem, then = "TF_CLI_ARGS gives each apply -lock=false", "a retry can overlap a run"
        yield Answer("engine", Problem("no-lock", problem, then, "drop that"))
    for variable in _TERRAGRUNT_VARIABLES:
        if "/" in (path := environ.get(variable, "")) and not lookup.is_tfinit(path):
            fix = f"put it on PATH, and set {variable} to {os.path.basename(path)}"
            yield _no_journal(path, f"{variable} calls it by its full path", fix)


def _no_journal(path: str, cause: str, fix: str) -> Answer:
    return Answer("engine", Problem("no-journal", f"{path} gets no journal: {cause}", _UNSEEN, fix))


def _gaps(cause: str, fix: str) -> Answer:
    then = "an apply that is stopped needs a repair, which has to ask about all that is left"
    return Answer("engine", Problem("journal-gaps", f"{cause}, so a journal has gaps", then, fix))


def _on_path(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    return links.engines_in(lookup.folders_on_path(dict(environ)), settings.engines)


def _as_the_command_has_it(runner: Runner, settings: Settings) -> tuple[Mapping[str, str], bool]:
    """The environment, and whether its PATH has been given the shield's links already."""
    if runner.is_below_tfinit:
        return runner.environ, True
    pid = runner.tfinit.process.pid if runner.tfinit else 0
    for command in [one for one in runner.processes if pid and one.parent == pid][:1]:
        launch = host.launch(command.process.pid)
        if launch and launch.environ and not names.runs_engine(command, settings.engines):
            return launch.environ, not tree.is_tfinit(command)
    return runner.environ, False


def _has_tfinit_as_caller(engine: ProcessInfo, settings: Settings) -> bool:
    """Directly, or through a wrapper behind the shield."""
    callers = list(tree.ancestors(engine.parent))
    is_shielded = any(names.is_shield(one, settings.engines) for one in callers)
    return is_shielded or any(map(tree.is_tfinit, callers[:1]))

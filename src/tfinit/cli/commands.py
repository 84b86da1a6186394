"""The command line as click reads it. Each subcommand imports its own code."""

import os
import signal
from collections.abc import Iterable
from typing import Any

import click

from tfinit import __version__
from tfinit.cli import launch, local_paths, no_effect
from tfinit.cli.configure import configure
from tfinit.core import options
from tfinit.core.settings import BadInput, Settings, bare
from tfinit.shield.inherited import left_for_those_below
from tfinit.system import host, log

SHARED = [*options.STOPPING, *options.RESULTS]
# An ENTRYPOINT or an alias may put these before any subcommand, so they are no cause for a warning.
EVERYWHERE = ("log_format", "verbose", "quiet", "engine", "grace", "reserve", "report")

COMMON = ("grace", "records", "state_dir")
EXAMPLE = "tfinit --grace 30s -- ./deploy.sh  # or set the variable TFINIT_GRACE"


class Spelled(click.ParamType):  # type: ignore[type-arg]  # older clicks take no argument
    def __init__(self, row: options.Option, value: options.Value) -> None:
        self.name, self._row, self._words = value.name, row, value.words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str) or (ctx and ctx.resilient_parsing):
            return value
        return self._row.read(value)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        from click.shell_completion import CompletionItem

        if self.name in ("FILE", "DIR"):
            return [CompletionItem(incomplete, type=self.name.lower())]
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]


def _params(rows: Iterable[options.Option]) -> list[click.Parameter]:
    return [click.Option([*row.spellings, row.name], help=row.help, **_kind(row)) for row in rows]


def _typed(ctx: click.Context) -> dict[str, Any]:
    """The values from the command line. Options count before a subcommand as well as after it."""
    line = click.core.ParameterSource.COMMANDLINE
    own = {name: one for name, one in ctx.params.items() if ctx.get_parameter_source(name) is line}
    return (_typed(ctx.parent) if ctx.parent else {}) | own


def _kind(row: options.Option) -> dict[str, Any]:
    if isinstance(value := row.kind, options.Value):
        return {"type": Spelled(row, value), "metavar": value.name, "multiple": value.multiple}
    return {"count": True} if value == "count" else {"is_flag": True}


class Main(click.Group):
    """The first word is a subcommand if it names one and no ``--`` came before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.commands and ctx.meta["words"][: -len(args)][-1:] != ["--"]:
            return super().resolve_command(ctx, args)
        return "COMMAND", supervise, ["--", *args]

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(
            "Usage: tfinit [OPTIONS] [--] COMMAND [ARG...]\n"
            "       tfinit check | status | recover | prestop | --install DIR | --version\n"
            "Run COMMAND, and stop any Terraform or OpenTofu below it so that a retry is safe\n"
            "or is refused. `tfinit check --here` says whether this runner is set up well.\n"
        )
        sections: dict[str, list[options.Option]] = {"Most runners need only": []}
        for option in options.ALL:
            title = "Most runners need only" if option.name in COMMON else option.section
            sections.setdefault(title, []).append(option)
        for section, members in sections.items():
            formatter.write(f"\n{section}:\n")
            for option in members:
                value = option.kind.name if isinstance(option.kind, options.Value) else ""
                spelled = " ".join([", ".join(sorted(option.spellings, key=len)), value])
                formatter.write(f"  {spelled:<23} {option.help}\n")
        formatter.write(f"\nExample: {EXAMPLE}\n")


@click.group(
    cls=Main,
    params=_params(options.ALL),
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("--install", envvar="TFINIT_INSTALL", type=click.Path())
@click.version_option(__version__, message="tfinit %(version)s")
@click.pass_context
def cli(ctx: click.Context, /, install: str | None, **_: Any) -> None:
    if ctx.invoked_subcommand and "install" in _typed(ctx):
        raise click.UsageError("--install runs no command; write it like: tfinit --install /tools")
    if install and bare(install) and not ctx.invoked_subcommand:
        from tfinit.cli.install import into

        into(local_paths.absolute(install, False, "--install", host.own_environ()))
    elif not ctx.invoked_subcommand:
        raise click.UsageError("no command to run; write it like: tfinit -- terraform apply")


def _settings(used: Iterable[str] | None = None) -> Settings:
    """``used``: the options that have an effect, if those are not all of the subcommand's."""
    context, environ = click.get_current_context(), host.own_environ()
    typed = _typed(context)
    settings = configure(typed, environ, "subcommand")
    no_effect.of_flags(typed, {*EVERYWHERE, *(used or context.params)}, context.info_name or "")
    if cause := no_effect.why_no_leases(settings, environ):
        # A command that tfinit has printed names the one place where its run is recorded.
        if context.info_name == "prestop" or ("state_dir" in typed and "records" not in typed):
            settings = no_effect.with_usable_records(settings, environ)
        else:
            line = f"--records kubernetes: {cause}. For the runs that began here, "
            log.warning("records_unavailable", line + "set --records directory")
    context.with_resource(left_for_those_below(settings.passed_down))  # a hook may call tfinit
    return settings


def _only(*wanted: str) -> list[click.Parameter]:
    return _params(option for option in SHARED if option.name in wanted)


def _without(among: list[options.Option], *unwanted: str) -> list[click.Parameter]:
    return _params(option for option in among if option.name not in unwanted)


@click.command(add_help_option=False)
@click.argument("argv", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def supervise(ctx: click.Context, argv: tuple[str, ...]) -> int:
    return launch.supervise(_typed(ctx), argv, ctx.obj)


@cli.command(params=_without(SHARED, "finish", "forward_first", "assume_dead_after"))
@click.option("--pid", type=click.IntRange(1, 2**31 - 1), help="Only this process and those below.")
@click.option("--wait-only", is_flag=True, help="Signal nothing; wait until the runs have ended.")
def prestop(pid: int | None, wait_only: bool, **_: Any) -> int:
    """Stop this container's engines, as a preStop hook."""
    from tfinit.init import prestop

    settings = _settings(["pid"] if wait_only else None)
    if pid is None and not host.in_container():
        problem = "outside a container, prestop needs to be told what to stop"
        raise BadInput(f"{problem}; write it like --pid 1234")
    if wait_only:
        return prestop.wait(settings, pid)
    return prestop.stop(settings._replace(forward_first=False), host.own_environ(), pid)


@cli.command(params=[*_only("grace", "engine"), *_without(options.RESULTS, "no_early_probe")])
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@click.option(
    "--accept",
    metavar="RUN|all",
    multiple=True,
    help="You answer for this run's state: release its lock, and let the next apply go ahead.",
)
@click.option(
    "--repair",
    metavar="RUN|all",
    multiple=True,
    help="Mend this run's state, in a directory that is initialised for it, and then do the same.",
)
@click.option("--found", metavar="ADDRESS=ID", multiple=True, help="Import this object there.")
@click.option("--absent", metavar="ADDRESS|all", multiple=True, help="No such object exists.")
@click.argument("words", metavar="[-- ENGINE_OPTION...]", nargs=-1, type=click.UNPROCESSED)
def recover(dry_run: bool, words: tuple[str, ...], **given: Any) -> int:
    """Settle the runs that a killed tfinit left, and name or repair all that blocks a retry."""
    from tfinit.cli import recovering

    accept, repair, found, absent = (given[it] for it in ("accept", "repair", "found", "absent"))
    if repair and accept:
        raise BadInput("--accept gives up what --repair would mend; use one of them")
    if (found or absent or words) and not repair:
        example = (
            "tfinit recover --repair all --found aws_vpc.main=vpc-0a1b2c3d -- -var-file=prod.tfvars"
        )
        raise BadInput(
            f"--found, --absent and further words need --repair; write it like: {example}"
        )
    settings = _settings()
    settings = settings._replace(hook=None, on_run=None) if dry_run else settings
    if repair:
        return recovering.repair(settings, repair, found, absent, words, dry_run)
    return recovering.settle(settings, accept, dry_run)


@cli.command(params=_only("records", "state_dir", "unlock", "assume_dead_after"))
@click.option("--lock", is_flag=True, help="Say who holds the lock of this directory's state.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(lock: bool, as_json: bool, **_: Any) -> int:
    """List the recorded runs, and what recover would do."""
    from tfinit.cli import status

    return (status.show_lock if lock else status.show_runs)(_settings(), as_json)


@cli.command()
@click.argument("manifests", metavar="[MANIFEST]...", nargs=-1, type=click.Path())
@click.option("--here", is_flag=True, help="Examine the pod or CI job that this runs in.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(manifests: tuple[str, ...], here: bool, as_json: bool) -> int:
    """Find what would defeat a stop or a retry: in manifests (- is stdin), or --here."""
    if here == bool(manifests):
        problem = "check needs either manifests or --here"
        raise BadInput(f"{problem}; write it like: tfinit check pod.yaml, or tfinit check --here")
    if here:
        from tfinit.cli import check_here

        return check_here.examine(_typed(click.get_current_context()), as_json)
    from tfinit.check import rules as check

    no_effect.of_flags(_typed(click.get_current_context()), (), "check")
    no_effect.of_variables(options.suspects(os.environ), os.environ)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        findings, containers = check.check_files(manifests)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    render = check.as_json if as_json else check.as_text
    click.echo(render(findings, containers))
    return 1 if findings else 0


def main(blocked: frozenset[int]) -> int:
    try:
        return cli.main(prog_name="tfinit", obj=blocked, standalone_mode=False) or 0
    except click.ClickException as error:
        complaint = error.format_message()
        if isinstance(error, click.NoSuchOption) and error.ctx and error.ctx.command is recover:
            complaint += (
                " The engine's options go last, like: --repair all -- -var-file=prod.tfvars"
            )
        elif isinstance(error, click.NoSuchOption | click.BadOptionUsage):
            complaint += " Options go first, like: tfinit --grace 30s -- terraform apply"
        raise BadInput(complaint) from None

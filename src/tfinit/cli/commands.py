"""The command line as click reads it. Each subcommand imports its own code."""

import os
import signal
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from tfinit import __version__
from tfinit.cli import launch, options, parameters
from tfinit.core.settings import BadInput, Settings
from tfinit.core.stop import Stop
from tfinit.system import host, log

if TYPE_CHECKING:
    from tfinit.backends.access import Own
    from tfinit.records.store import Store, Use

SHARED = [*options.STOPPING, *options.RESULTS]

EXAMPLES = """
Example:
  tfinit --grace 30s -- ./deploy.sh    # or set its variable, TFINIT_GRACE
"""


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
            "       tfinit prestop | recover | status | check | --install DIR\n"
            "Run COMMAND, and stop any Terraform or OpenTofu below it without losing state\n"
            "or leaving its lock. There is --version, and each subcommand has --help.\n"
        )
        for section, members in groupby(options.ALL, lambda option: option.section):
            formatter.write(f"\n{section}:\n")
            for option in members:
                value = option.kind.name if isinstance(option.kind, options.Value) else ""
                spelled = " ".join([", ".join(sorted(option.spellings, key=len)), value])
                formatter.write(f"  {spelled:<23} {option.help}\n")
        formatter.write(EXAMPLES)


@click.group(
    cls=Main,
    params=parameters.of(options.ALL),
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("--install", envvar="TFINIT_INSTALL", type=click.Path())
@click.version_option(__version__, message="tfinit %(version)s")
@click.pass_context
def cli(ctx: click.Context, /, install: str | None, **_: Any) -> None:
    if ctx.invoked_subcommand and "install" in parameters.typed(ctx):
        raise click.UsageError("--install runs no command; write it like: tfinit --install /tools")
    if install and not ctx.invoked_subcommand:
        from tfinit.cli.install import into

        into(os.path.expanduser(install))
    elif not ctx.invoked_subcommand:
        raise click.UsageError("no command to run; write it like: tfinit -- terraform apply")


def _given() -> dict[str, Any]:
    return options.from_variables(host.own_environ(), parameters.typed(click.get_current_context()))


def _settings() -> Settings:
    return options.configure(_given(), host.own_environ())


def _store(settings: Settings, use: "Use", own: "Own | None") -> "Store":
    from tfinit.records.store import open_store

    if not (store := open_store(settings, own and own[0].state_address, use)):
        raise click.UsageError(
            "--state-dir or TFINIT_STATE_DIR is needed; write it like --state-dir /var/lib/tfinit"
        )
    return store


def _own_state(is_needed: bool) -> "Own | None":
    from tfinit.locks.checkout import own_state

    return own_state(host.own_environ()) if is_needed else None


def _only(*wanted: str) -> list[click.Parameter]:
    return parameters.of(option for option in SHARED if option.name in wanted)


def _without(among: list[options.Option], *unwanted: str) -> list[click.Parameter]:
    return parameters.of(option for option in among if option.name not in unwanted)


@click.command(add_help_option=False)
@click.argument("argv", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def supervise(ctx: click.Context, argv: tuple[str, ...]) -> int:
    return launch.supervise(_given(), argv, ctx.obj)


@cli.command(params=_without(SHARED, "forward_first", "assume_dead_after"))
@click.option("--pid", type=click.IntRange(1, 2**31 - 1), help="Only this process and those below.")
@click.option("--wait-only", is_flag=True, help="Signal nothing; wait until the runs have ended.")
def prestop(pid: int | None, wait_only: bool, **_: Any) -> int:
    """Stop this container's engines, as a preStop hook."""
    from tfinit.init import prestop

    settings = _settings()
    if pid is None and not host.in_container():
        raise click.UsageError(
            "outside a container, prestop needs to be told what to stop; write it like --pid 1234"
        )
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
def recover(dry_run: bool, accept: tuple[str, ...], **_: Any) -> int:
    """Settle the runs that a killed tfinit left, and name all that blocks a retry."""
    from tfinit.cli import status
    from tfinit.init.recover import Recover

    settings = _settings()
    own = _own_state(settings.records == "kubernetes")
    store = _store(settings, "recover", own)
    words = [word for given in accept for word in given.replace(",", " ").split() or [""]]
    accepted = set(map(str.lower, words))
    if accepted - {"all"}:
        known = {row["id"] for row in status.rows(store, settings) + status.warnings(store)}
        for stray in sorted(accepted - known - {"all"}):
            raise click.UsageError(
                f"--accept: no run {stray!r} is recorded in {store.path}; "
                "write it like an ID that tfinit status shows, or all"
            )
    settings = settings._replace(hook=None, on_run=None) if dry_run else settings
    environ, stop = host.own_environ(), Stop(settings)
    return Recover(environ, stop, store, dry_run=dry_run, accept=accepted, own=own).run()


@cli.command(params=_only("records", "state_dir", "unlock", "assume_dead_after"))
@click.option("--lock", is_flag=True, help="Say who holds the lock of this directory's state.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(lock: bool, as_json: bool, **_: Any) -> int:
    """List the recorded runs, and what recover would do."""
    import json

    from tfinit.cli import status

    settings = _settings()
    if lock:
        return _status_of_lock(settings, as_json)
    store, own = _store(settings, "status", None), _own_state(settings.records == "kubernetes")
    if complaint := store.complaint()[0]:
        log.warning("records_unavailable", complaint)
    runs, warnings = status.rows(store, settings, own), status.warnings(store)
    document = {"version": 1, "runs": runs, "warnings": warnings}
    click.echo(json.dumps(document, indent=2) if as_json else status.text(runs, warnings))
    return 0


def _status_of_lock(settings: Settings, as_json: bool) -> int:
    import json

    from tfinit.cli import status
    from tfinit.locks.lock_query import LockQuery

    if not (own := _own_state(True)) or not own[1]:
        raise click.UsageError(
            "--lock needs a directory that is initialised for a backend; "
            "write it like: terraform init && tfinit status --lock"
        )
    query, address = LockQuery(host.own_environ(), settings, own), own[0].state_address
    query.run()
    if query.problem:
        line = f"could not read the lock: {query.problem}"
        log.error("lock_unknown", line, state_address=address)
        return 1
    document = {"version": 1, "lock": status.lock_as_json(address, query.holding)}
    click.echo(
        json.dumps(document, indent=2) if as_json else status.lock_as_text(address, query.holding)
    )
    return 0


@cli.command()
@click.argument("manifests", metavar="MANIFEST...", nargs=-1, required=True, type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(manifests: tuple[str, ...], as_json: bool) -> int:
    """Find pod settings that defeat a graceful stop. - reads stdin."""
    from tfinit.check import rules as check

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
        if isinstance(error, click.NoSuchOption | click.BadOptionUsage):
            complaint += " Options go first, like: tfinit --grace 30s -- terraform apply"
        raise BadInput(complaint) from None

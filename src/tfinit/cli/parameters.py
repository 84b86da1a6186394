"""The table of options, as click wants it."""

from collections.abc import Iterable
from typing import Any

import click

from tfinit.cli import options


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


def of(rows: Iterable[options.Option]) -> list[click.Parameter]:
    return [click.Option([*row.spellings, row.name], help=row.help, **_kind(row)) for row in rows]


def typed(ctx: click.Context) -> dict[str, Any]:
    """The values from the command line. Options count before a subcommand as well as after it."""
    source = click.core.ParameterSource.COMMANDLINE
    own = {
        name: ctx.params[name] for name in ctx.params if ctx.get_parameter_source(name) is source
    }
    return (typed(ctx.parent) if ctx.parent else {}) | own


def typed_among(words: list[str]) -> dict[str, Any]:
    """Of another tfinit's command line."""
    command = click.Command("tfinit", params=of(options.ALL))
    how: dict[str, Any] = {"allow_extra_args": True, "allow_interspersed_args": False}
    return typed(command.make_context("tfinit", words, **how))


def _kind(row: options.Option) -> dict[str, Any]:
    if isinstance(value := row.kind, options.Value):
        return {"type": Spelled(row, value), "metavar": value.name, "multiple": value.multiple}
    return {"count": True} if value == "count" else {"is_flag": True}

"""What an engine's arguments ask for, and which commands lock, write state or change resources."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The `Operation` that each command writes into its lock.
LOCKS_AS = {name: f"OperationType{name.title()}" for name in ("plan", "apply", "refresh")}
LOCKS_AS |= {"destroy": "OperationTypeApply", "taint": "taint", "untaint": "untaint"}
LOCKS_AS |= dict.fromkeys(("import", "console"), "OperationTypeInvalid")  # not every console locks
LOCKS_AS |= {f"state {verb}": f"state-{verb}" for verb in ("mv", "rm", "push", "replace-provider")}
FAILS_IF_UNLOCK_DOES = {"plan", "apply", "destroy", "refresh"}

_GROUPS = {"state", "workspace", "env", "providers"}
_ALIASES = {"state move": "state mv", "state remove": "state rm", "state ls": "state list"}
_TAKES_VALUE = """var var-file target target-file exclude exclude-file replace invoke lock-timeout
    parallelism state state-out backup backup-out out config generate-config-out json-into
    deprecation chdir backend-config plugin-dir policies"""
_FALSE = {"0", "f", "F", "false", "FALSE", "False"}


class Invocation(NamedTuple):
    operation: str
    chdir: str | None = None
    locking: bool = False
    detailed_exit_code: bool = False
    plan_file: str | None = None
    concise: bool = False  # it prints no progress
    state_file: str | None = None  # where it is told to write a local state
    creates: bool = False  # it is an apply, and neither -destroy nor -refresh-only
    refreshes: bool = False  # it prints the ID of each object that the state has
    may_ask: bool = True
    workspace: str | None = None  # the one that it creates or deletes
    variables: tuple[tuple[str, str], ...] = ()  # each `var` and `var-file`; they can be secrets
    parallelism: int = 10  # how many operations it has under way at most


def parse(arguments: Sequence[str], environ: Mapping[str, str]) -> Invocation:
    before, typed, after = _around_command(arguments)
    if general := _split(environ.get("TF_CLI_ARGS", "")):
        # With no command on the line, the variable can supply it.
        merged = [*before, *typed, *general, *after] if typed else [*general, *before]
        before, typed, after = _around_command(merged)
    own = environ.get("TF_CLI_ARGS_" + "_".join(typed).replace("-", "_"), "")
    options, operand = options_in([*filter(None, before), *_split(own), *after])
    flags, operation = dict(options), " ".join(typed)
    chdir, limit = flags.get("chdir"), flags.get("parallelism", "")
    # The operation is logged, and any other word could be a secret.
    is_plain = re.fullmatch(r"[a-z][a-z-]{0,19}( [a-z-]{1,20})?", operation)
    if not is_plain or flags.keys() & {"h", "help", "v", "version"}:
        return Invocation("other", chdir)

    def is_on(name: str, default: str = "false") -> bool:
        return flags.get(name, default) not in _FALSE

    operation = _ALIASES.get(operation) or re.sub(r"^env\b", "workspace", operation)
    if operation == "workspace select" and is_on("or-create"):
        operation = "workspace new"
    return Invocation(
        operation,
        chdir,
        locking=operation in LOCKS_AS and is_on("lock", "true"),
        detailed_exit_code=is_on("detailed-exitcode"),
        plan_file=operand if operation == "apply" else None,
        concise=is_on("concise"),
        state_file=flags.get("state-out") or flags.get("state"),
        creates=operation == "apply" and not (is_on("destroy") or is_on("refresh-only")),
        refreshes=is_on("refresh", "true") and not operand,
        may_ask=is_on("input", environ.get("TF_INPUT", "true")),
        workspace=operand if operation in ("workspace new", "workspace delete") else None,
        variables=tuple(option for option in options if option[0] in ("var", "var-file")),
        parallelism=int(limit) if re.fullmatch("[0-9]{1,9}", limit) else 10,
    )


def _around_command(arguments: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """The command's words, and those on either side. An engine passes over an empty word."""
    words, start = list(arguments), 0
    while start < len(words) and words[start][:1] in ("", "-"):
        start += 2 if words[start] in ("-chdir", "--chdir") else 1
    first, second, *_ = *words[start : start + 2], "", ""
    end = start + (2 if first in _GROUPS and second[:1] not in ("", "-") else 1)
    return words[:start], words[start:end], words[end:]


def options_in(words: Sequence[str]) -> tuple[list[tuple[str, str]], str | None]:
    """Each with its value, and the last word that is neither."""
    options, operand, remaining = [], None, iter(words)
    for word in remaining:
        if not word.startswith("-"):
            operand = word
            continue
        name, equals, value = word.lstrip("-").partition("=")
        is_next = name in _TAKES_VALUE.split() and not equals
        options.append((name, next(remaining, "") if is_next else value))
    return options, operand


def writes_state(operation: str) -> bool:
    return operation in LOCKS_AS and operation not in ("plan", "console")


def changes_resources(operation: str) -> bool:
    """`test` keeps its state in memory, so whatever it fails to destroy is untracked."""
    return writes_state(operation) or operation == "test"


def has_journal(operation: str) -> bool:
    return operation in ("apply", "destroy")


def exits_2_only_in_a_crash(operation: str) -> bool:
    """Others, such as `fmt`, use that code for a bad file."""
    return operation in (*LOCKS_AS, "test") or may_lock_briefly(operation)


def locks_first(operation: str, family: str | None) -> bool:
    """Whether it starts no provider or provisioner, and asks nothing, before it holds the lock."""
    if operation == "console":
        return family == "tofu"  # some versions of Terraform take no lock for it
    return operation in FAILS_IF_UNLOCK_DOES or operation == "import"


def may_lock_briefly(operation: str) -> bool:
    return may_migrate(operation) or operation in ("workspace new", "workspace delete")


def may_migrate(operation: str) -> bool:
    return operation in ("init", "state migrate")


def is_rescue(operation: str) -> bool:
    return operation.partition(" ")[0] in ("state", "force-unlock")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()

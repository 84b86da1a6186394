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

_GROUPS = {"state", "workspace", "providers"}
_TAKES_VALUE = """var var-file target target-file exclude exclude-file replace invoke lock-timeout
    parallelism state state-out backup out config generate-config-out json-into deprecation
    backend-config plugin-dir policies"""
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


def parse(arguments: Sequence[str], environ: Mapping[str, str]) -> Invocation:
    rest = list(arguments)
    chdir = None
    while rest and rest[0].startswith("-chdir="):
        chdir = rest.pop(0).removeprefix("-chdir=")
    words = [rest.pop(0)] if rest else []
    if words and words[0] in _GROUPS and rest and not rest[0].startswith("-"):
        words.append(rest.pop(0))
    operation = " ".join(words)
    # The operation is logged, and any other word could be a secret.
    if not re.fullmatch(r"[a-z][a-z-]{0,19}( [a-z-]{1,20})?", operation):
        return Invocation("other", chdir)

    own_variable = "TF_CLI_ARGS_" + re.sub("[- ]", "_", operation)
    rest = _split(environ.get(own_variable, "")) + _split(environ.get("TF_CLI_ARGS", "")) + rest
    flags: dict[str, str] = {}
    operand = None
    remaining = iter(rest)
    for word in remaining:
        if not word.startswith("-"):
            operand = word
            continue
        name, equals, value = word.lstrip("-").partition("=")
        flags[name] = next(remaining, "") if name in _TAKES_VALUE.split() and not equals else value
    if flags.keys() & {"h", "help", "v", "version"}:
        return Invocation("other", chdir)

    def is_on(name: str, default: str = "false") -> bool:
        return flags.get(name, default) not in _FALSE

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
    )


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
    return operation in ("init", "workspace new", "workspace delete")


def is_rescue(operation: str) -> bool:
    return operation.partition(" ")[0] in ("state", "force-unlock")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()

"""What was typed after ``--repair``: the runs, a person's answers, and the engine's options."""

import difflib
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tfinit.backends.access import Variable
from tfinit.core import address, invocation
from tfinit.core.settings import BadInput

_FOR_BOTH = ("parallelism", "ignore-remote-version")
_FOR_PLAN = ("target", "target-file", "exclude", "exclude-file", "refresh", "replace")
# People paste the options of their apply, and these have no bearing on a repair.
_HARMLESS = "auto-approve input no-color json compact-warnings concise lock-timeout"
_ANSWER = re.compile(r'((?:"(?:[^"\\]|\\.)*"|[^="])+)=(.*)', re.S)


class EngineOptions(NamedTuple):
    variables: tuple[Variable, ...] = ()
    for_import: tuple[str, ...] = ()
    for_plan: tuple[str, ...] = ()


class Request(NamedTuple):
    runs: frozenset[str]  # or "all"
    found: Mapping[str, str] = {}  # by the addresses as they were typed
    absent: tuple[str, ...] = ()
    rest_are_absent: bool = False
    options: EngineOptions = EngineOptions()

    def names(self, run_id: str) -> bool:
        return bool(self.runs & {"all", run_id})

    def answers(self, known: Collection[str]) -> tuple[dict[str, str], list[str]]:
        """By the addresses as the engine has them. Raises BadInput for one that is not known."""
        found = {_meant(typed, known, "--found"): key for typed, key in self.found.items()}
        absent = [_meant(typed, known, "--absent") for typed in self.absent]
        for both in found.keys() & absent:
            raise BadInput(f"{both} is given as both --found and --absent")
        return found, absent


def read(
    runs: Collection[str], found: Sequence[str], absent: Sequence[str], words: Sequence[str]
) -> Request:
    pairs: dict[str, str] = {}
    for typed in found:
        if not (match := _ANSWER.fullmatch(typed)) or not (key := plain_id(match[2])):
            example = "--found 'aws_vpc.main[0]=vpc-0a1b2c3d'"
            raise BadInput(f"--found needs an address and an ID; write it like {example}")
        if pairs.setdefault(match[1].strip(), key) != key:
            raise BadInput(f"--found: {match[1].strip()} is given two IDs")
    named = tuple(one.strip() for one in absent if one.strip().lower() != "all")
    return Request(frozenset(runs), pairs, named, len(named) < len(absent), _options(words))


def plain_id(typed: str) -> str:
    """Without the spaces and quotes that come with a paste."""
    text = typed.strip()
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text


def variables_in(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    """Those that an apply or a plan would get here, and an import would not."""
    asked = (invocation.parse([operation], environ) for operation in ("plan", "apply"))
    return list(dict.fromkeys(option for one in asked for option in one.variables))


def _options(words: Sequence[str]) -> EngineOptions:
    options, stray = invocation.options_in(words)
    if stray is not None:  # it is not shown, since it may be half of a secret
        problem = "a word is left over. Give --found and --absent once for each address, and the "
        example = "tfinit recover --repair all --absent a.b --absent c.d -- -var x=1"
        raise BadInput(f"{problem}engine's options after --; write it like {example}")
    variables, for_both, for_plan = list[Variable](), list[str](), list[str]()
    for name, value in options:
        if name in ("var", "var-file"):
            variables.append(Variable("", value) if name == "var" else _file(value))
        elif name in _FOR_BOTH + _FOR_PLAN:
            (for_both if name in _FOR_BOTH else for_plan).append(f"-{name}={value}".rstrip("="))
        elif name not in _HARMLESS.split():
            usable = ", ".join(f"-{one}" for one in ("var", "var-file", *_FOR_BOTH, *_FOR_PLAN))
            raise BadInput(f"a repair cannot use -{name}; it takes {usable}")
    return EngineOptions(tuple(variables), tuple(for_both), (*for_both, *for_plan))


def _file(path: str) -> Variable:
    """It is read once, since it may be a pipe, and many engines will need it."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            return Variable(path, file.read())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise BadInput(f"-var-file: cannot read {shlex.quote(path)}: {cause}") from None


def _meant(typed: str, known: Collection[str], option: str) -> str:
    """A shell removes the quotes from a key, unless the whole address is in single quotes."""
    text = plain_id(typed)
    instance = address.split(text) if address.is_address(text) else None
    exact = [at for at in known if address.split(at) == instance]
    if len(alike := exact or [at for at in known if at.replace('"', "") == text]) != 1:
        near = difflib.get_close_matches(text, known, 1)
        hint = (
            f"did you mean {shlex.quote(near[0])}?"
            if near
            else "without it, the repair lists what it needs"
        )
        raise BadInput(f"{option}: the run was not making {typed}; {hint}")
    return alike[0]

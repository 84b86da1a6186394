"""Which programs a container's command line runs, looking through shells."""

import posixpath
import re
from typing import NamedTuple

from tfinit.core import invocation, options
from tfinit.engines import names

SHELLS = {"sh", "bash", "ash", "dash", "zsh", "ksh"}
_HARMLESS = """
    init get validate fmt version -version output show graph providers workspace login logout"""
_PREFIXES = {"env", "nohup", "time", "timeout", "nice", "tini", "dumb-init", "python", "python3"}
_PREFIXES |= {"if", "then", "else", "do", "while", "until", "!", "{", "exec", "command"}
_WITH_VALUES = [row for row in options.ALL if isinstance(row.kind, options.Value)]
_TAKES_VALUE = {word for row in _WITH_VALUES for word in row.spellings}
_TAKES_VALUE |= {"--pid", "--install"}
# Not shlex, which takes the square of a word's length.
_TOKEN = re.compile(
    r"""(?sx) \#[^\n]*+ | \\\r?\n | [0-9]?[<>]&[0-9-] | (?P<end>\|\||[;&|()\n])
    | (?P<word>(?:[^\s;&|()'"\\]++ | '[^']*+'? | "(?:[^"\\]++|\\.)*+"? | \\[^\r\n])++)"""
)
_QUOTING = re.compile(r"""(?s)'([^']*+)'?|"((?:[^"\\]++|\\.)*+)"?|\\(.)""")


def is_harmless(arguments: list[str]) -> bool:
    """Whether an engine with these arguments takes no lock and changes nothing."""
    words = [word for word in arguments if not word.startswith("-chdir=")]
    if words and words[0] in _HARMLESS.split():
        return True
    asked = invocation.parse(words, {})
    return asked.operation in ("state list", "state show", "state pull")


class Call(NamedTuple):
    """One program that a command line runs."""

    argv: list[str]
    behind_shell: bool  # a shell stays in front of it
    variables: dict[str, str]

    @property
    def program(self) -> str:
        return posixpath.basename(self.argv[0])

    @property
    def runs_engines(self) -> bool:
        if self.program == "terragrunt" or names.family(self.program[:255]):
            return not is_harmless(self.argv[1:])
        return self.program == "atlantis"

    def split(self) -> tuple[dict[str, str], list[str]]:
        """tfinit's options, and what follows them."""
        flags, rest = {}, self.argv[:0:-1]
        while rest and rest[-1] != "--" and (rest[-1].startswith("-") or rest[-1] == "prestop"):
            name, equals, value = rest.pop().partition("=")
            flags[name] = rest.pop() if name in _TAKES_VALUE and not equals and rest else value
        return flags, rest[::-1]

    def has_subcommand(self) -> bool:
        flags, rest = self.split()
        is_other = rest[:1] in (["recover"], ["status"], ["check"])
        return is_other or "prestop" in flags or "--install" in flags


def calls(argv: list[str], behind_shell: bool = False, depth: int = 0) -> list[Call]:
    """Looks through shells and plain prefixes, but not through tfinit."""
    variables = {}
    for index, word in enumerate(argv):
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            variables[name] = value
        elif posixpath.basename(word) not in _PREFIXES and not re.match(r"-|\d", word):
            argv = argv[index:]
            break
    else:
        return []
    call = Call(argv, behind_shell, variables)
    flags = [index for index, word in enumerate(argv) if re.fullmatch(r"-[abd-z]*c[a-z]*", word)]
    scripts = [word for word in argv[flags[0] :] if not word.startswith("-")] if flags else []
    if call.program not in SHELLS or not scripts or depth > 5:
        return [call]
    found: list[Call] = []
    for command in _commands(scripts[0]):
        found += calls(command, behind_shell or "exec" not in command[:2], depth + 1)
    return found


def _commands(script: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(script):
        if token["end"]:
            if token["end"] == "|" and commands[-1][:1] == ["exec"]:
                del commands[-1][0]  # in a pipeline it only replaces a subshell
            commands.append([])
        elif token["word"]:
            commands[-1].append(_QUOTING.sub(_unquoted, token["word"]))
    return commands


def _unquoted(match: re.Match[str]) -> str:
    single, double, escaped = match.groups()
    return single or escaped or re.sub(r'\\(["\\])', r"\1", double or "")

"""What a container in a manifest runs, and with which of tfinit's settings."""

import posixpath
import re
import shlex
from contextlib import suppress
from typing import Any, NamedTuple

from tfinit.cli import options
from tfinit.cli.manifests import Pod, mapping, mappings
from tfinit.core.settings import parse_duration
from tfinit.terraform import names

SHELLS = {"sh", "bash", "ash", "dash", "zsh", "ksh"}
_IMAGES = re.compile(
    r"(terraform|tofu|opentofu|tf)-runner|terraform|(open)?tofu|terragrunt|atlantis"
)
_PREFIXES = {"env", "nohup", "time", "timeout", "nice", "tini", "dumb-init", "python", "python3"}
_PREFIXES |= {"if", "then", "else", "do", "while", "until", "!", "{", "exec", "command"}
_TAKES_VALUE = {
    word for row in options.ALL if isinstance(row.kind, options.Value) for word in row.spellings
}
_TAKES_VALUE |= {"--pid", "--install"}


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
        return bool(names.family(self.program)) or self.program in ("terragrunt", "atlantis")

    def split(self) -> tuple[dict[str, str], list[str]]:
        """tfinit's options, and what follows them."""
        flags, rest = {}, self.argv[1:]
        while rest and rest[0] != "--" and (rest[0].startswith("-") or rest[0] == "prestop"):
            name, equals, value = rest.pop(0).partition("=")
            flags[name] = rest.pop(0) if name in _TAKES_VALUE and not equals and rest else value
        return flags, rest

    def has_subcommand(self) -> bool:
        flags, rest = self.split()
        return (
            "prestop" in flags
            or "--install" in flags
            or rest[:1] in (["recover"], ["status"], ["check"])
        )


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
    flags = [index for index, word in enumerate(argv) if re.fullmatch(r"-[a-z]*c[a-z]*", word)]
    scripts = [word for word in argv[flags[0] :] if not word.startswith("-")] if flags else []
    if call.program not in SHELLS or not scripts or depth > 5:
        return [call]
    found: list[Call] = []
    for command in _commands(scripts[0]):
        found += calls(command, behind_shell or "exec" not in command[:2], depth + 1)
    return found


def _commands(script: str) -> list[list[str]]:
    script = re.sub(r"(?m)(^|\s)#.*|\\\r?\n|\d*[<>]&[\d-]", r"\1 ", script)
    lexer = shlex.shlex(script, posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    with suppress(ValueError):  # an open quote: take what came before it
        for word in lexer:
            if word and not word.strip(";&|()\n"):
                if word.strip() == "|" and commands[-1][:1] == ["exec"]:
                    del commands[-1][0]  # in a pipeline it only replaces a subshell
                commands.append([])
            else:
                commands[-1].append(word)
    return commands


class Container:
    def __init__(self, pod: Pod, spec: dict[str, Any]) -> None:
        self.pod, self.spec = pod, spec
        self.name = str(spec.get("name") or "unnamed")
        # None: set, but from somewhere that the manifest does not show.
        self.env = {str(item.get("name")): self._value(item) for item in mappings(spec.get("env"))}
        image = posixpath.basename(str(spec.get("image") or "")).split("@")[0].split(":")[0]
        command, args = self._words(spec.get("command")), self._words(spec.get("args"))
        pre_stop = mapping(spec, "lifecycle", "preStop")
        self._sleep = mapping(pre_stop, "sleep").get("seconds")
        self.pre_stop = calls(self._words(mapping(pre_stop, "exec").get("command")))
        self.calls = calls(command + args)

        in_command = [call for call in self.calls if call.program == "tfinit"]
        in_pre_stop = [call for call in self.pre_stop if call.program == "tfinit"]
        self.supervisors = [call for call in in_command if not call.has_subcommand()]
        self.hooks = [call for call in in_pre_stop if "--wait-only" not in call.argv]
        # With no `command`, the image's ENTRYPOINT is in front, and we can only go by signs.
        signs = "tfinit" in image or any(name.startswith("TFINIT_") for name in self.env)
        uses = [call for call in in_command if call not in self.supervisors]
        if any(call.runs_engines for call in self.calls):  # a script may ask before it applies
            uses = [call for call in uses if call.split()[1][:1] != ["status"]]
        other_use = bool(in_pre_stop or uses)
        self.entrypoint = signs and not command and not other_use
        self.has_tfinit = bool(self.entrypoint or self.supervisors or self.hooks)

        # In a runner's image, what we cannot see into is taken to run an engine.
        unseen = not command or any("/" in call.argv[0] for call in self.calls[:1])
        is_runner = unseen and not other_use and bool(_IMAGES.fullmatch(image))
        self.related = self.has_tfinit or is_runner or any(call.runs_engines for call in self.calls)

    def setting(self, option: str) -> str | None:
        """The value of an option; empty if it is not set, None if it may be set out of sight."""
        variable = options.variable_of(option)
        for call in [*self.supervisors[-1:], *self.hooks]:
            flags, _ = call.split()
            if value := flags.get(option) or call.variables.get(variable):
                return None if "$" in value else value
        return self.env.get(variable, None if self.spec.get("envFrom") else "")

    def pre_stop_sleep(self) -> float:
        """The seconds that pass before tfinit hears of the stop."""
        durations = [] if self._sleep is None else [str(self._sleep)]
        for call in self.pre_stop:
            if call in self.hooks:
                break
            durations += call.argv[1:] if call.program == "sleep" else []
        seconds = 0.0
        for text in durations:
            with suppress(ValueError):
                seconds += parse_duration(text)
        return seconds

    def mount_at(self, path: str) -> dict[str, Any] | None:
        def point(mount: dict[str, Any]) -> str:
            return posixpath.normpath(str(mount.get("mountPath"))).rstrip("/") + "/"

        path = posixpath.normpath(posixpath.join(str(self.spec.get("workingDir") or "/"), path))
        mounts = mappings(self.spec.get("volumeMounts"))
        above = [mount for mount in mounts if f"{path}/".startswith(point(mount))]
        return max(above, key=point, default=None)

    def volume_kind(self, mount: dict[str, Any]) -> str:
        if mount.get("name") in self.pod.claims:
            return "persistentVolumeClaim"
        for volume in mappings(self.pod.spec.get("volumes")):
            if volume.get("name") == mount.get("name"):
                return str(next((key for key in volume if key != "name"), "emptyDir"))
        return "unknown"

    def _value(self, entry: dict[str, Any]) -> str | None:
        if not entry.get("valueFrom"):
            return "" if entry.get("value") is None else str(entry["value"])
        path = str(mapping(entry, "valueFrom", "fieldRef").get("fieldPath"))
        if field := re.fullmatch(r"metadata\.(annotations|labels)\['(.*)'\]", path):
            return str(mapping(self.pod.metadata, field[1]).get(field[2], ""))
        return None

    def _words(self, value: Any) -> list[str]:
        def expand(reference: re.Match[str]) -> str:
            return self.env.get(reference[1]) or reference[0]

        words = value if isinstance(value, list) else []
        return [re.sub(r"\$\((\w+)\)", expand, str(word)) for word in words]

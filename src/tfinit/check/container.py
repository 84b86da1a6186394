"""What a container in a manifest runs, and with which of tfinit's settings."""

import posixpath
import re
from contextlib import suppress
from typing import Any

from tfinit.check.command_lines import calls, is_harmless
from tfinit.check.manifests import LARGEST, mapping, mappings, text
from tfinit.check.workloads import RUNNER, Pod
from tfinit.core import options, paths, settings
from tfinit.engines import names

LONGEST_COMMAND = 1 << 20
LONGEST_SETTING = 1 << 12
_TOOL, _ROLE = "(terraform|(open)?tofu|terragrunt|atlantis)", "(runner|executor|agent|worker)"
_IMAGES = re.compile(
    rf"(.*/)?({_TOOL}(-{_ROLE})?|{_ROLE}-{_TOOL}|(tf|tfc|terranetes)-{_ROLE}"
    r"|(azbuilder|terrakube(-io)?)[/-]executor|terraform-operator-tftask.*)"
)
# In a runner's image, any other program that is called by its path is taken to run an engine.
_UTILITIES = "cp mv ln rm ls mkdir chmod chown install cat echo tar unzip curl wget git sleep true"
_NO_APPLY = {"plan", "destroy", "refresh", "import", "state", "test"}
_REFERENCE = re.compile(r"\$\$|\$\(([\w.-]{1,253})\)")


class Allowance:
    """What is left, for one file, of the text that references may add."""

    def __init__(self) -> None:
        self._left = LARGEST

    def spend(self, value: str) -> str:
        self._left -= len(value)
        if self._left < 0:
            raise ValueError(f"with each $(NAME) expanded it has more than {LARGEST >> 20} MiB")
        return value


class Container:
    def __init__(self, pod: Pod, spec: dict[str, Any], allowance: Allowance) -> None:
        self.pod, self.spec, self._allowance = pod, spec, allowance
        self.name = text(spec.get("name"))[:253] or "unnamed"
        # None: set, but from somewhere that the manifest does not show.
        self.env: dict[str, str | None] = {}
        for entry in mappings(spec.get("env")):  # each can refer to those before it
            self.env[text(entry.get("name"))] = self._value(entry)
        repository = re.sub(r":[^/]*$", "", text(spec.get("image"))[:512].split("@")[0])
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
        signs = "tfinit" in posixpath.basename(repository) or any(
            name.startswith("TFINIT_") for name in self.env
        )
        uses = [call for call in in_command if call.has_subcommand()]
        if any(call.runs_engines for call in self.calls):  # a script may ask before it applies
            uses = [call for call in uses if call.split()[1][:1] != ["status"]]
        other_use = bool(in_pre_stop or uses)
        self.entrypoint = signs and not command and not other_use
        self.has_tfinit = bool(self.entrypoint or self.supervisors or self.hooks)

        first = self.calls[0] if self.calls else None
        unseen = first and "/" in first.argv[0] and first.program not in _UTILITIES.split()
        unseen = unseen and first and not names.family(first.program[:255])
        is_image = RUNNER in spec or bool(_IMAGES.fullmatch(repository))
        may_run_one = bool(unseen if command else not is_harmless(args))
        is_runner = is_image and not other_use and may_run_one
        self.related = self.has_tfinit or is_runner or any(call.runs_engines for call in self.calls)
        self._verb = "" if command else next((one for one in args if one[:1] != "-"), "")
        self._given = [(call.split()[0], call.variables) for call in self.supervisors[-1:]]
        self._given += [(call.split()[0], call.variables) for call in self.hooks]

    @property
    def may_apply(self) -> bool:
        """It does not if all the engine commands that the manifest shows are others."""
        inner = [one for call in self.supervisors for one in calls(call.split()[1])]
        engines = [call for call in self.calls + inner if call.runs_engines]
        if not engines:
            return self._verb not in _NO_APPLY
        return not all(set(call.argv) & _NO_APPLY and "apply" not in call.argv for call in engines)

    @property
    def flags(self) -> list[str]:
        return [name for flags, _ in self._given for name in flags]

    @property
    def variables(self) -> dict[str, str]:
        """With a stand-in for each value that is out of sight."""
        found = {name: "?" if value is None else value for name, value in self.env.items()}
        return found | {name: one for _, given in self._given for name, one in given.items()}

    def path(self, written: str) -> str | None:
        """As tfinit would read it; None if that depends on the image. Raises ValueError."""
        try:
            known = {name: value for name, value in self.env.items() if value}
            return paths.read(re.sub(r"^~(?=/|$)", "$HOME", settings.bare(written)), known)
        except paths.Unset:
            return None

    def flag(self, option: str) -> str:
        return next((flags[option] for flags, _ in self._given if flags.get(option)), "")

    def setting(self, option: str) -> str | None:
        """The value of an option; empty if it is not set, None if it may be set out of sight."""
        variable = options.variable_of(option)
        for flags, variables in self._given:
            if value := flags.get(option) or variables.get(variable):
                return None if "$" in value or "{{" in value else value[:LONGEST_SETTING]
        found = self.env.get(variable, None if self.spec.get("envFrom") else "")
        return found and settings.bare(found[:LONGEST_SETTING])

    def pre_stop_sleep(self) -> float:
        """The seconds that pass before tfinit hears of the stop."""
        durations = [] if self._sleep is None else [text(self._sleep)]
        for call in self.pre_stop:
            if self.hooks and call is self.hooks[0]:
                break
            durations += call.argv[1:] if call.program == "sleep" else []
        seconds = 0.0
        for duration in durations:
            with suppress(ValueError):
                seconds += settings.parse_duration(duration[:LONGEST_SETTING])
        return seconds

    def mount_at(self, path: str) -> dict[str, Any] | None:
        def point(mount: dict[str, Any]) -> str:
            return posixpath.normpath(text(mount.get("mountPath"))).rstrip("/") + "/"

        path = posixpath.normpath(posixpath.join(text(self.spec.get("workingDir")) or "/", path))
        mounts, path = mappings(self.spec.get("volumeMounts")), path + "/"
        above = [mount for mount in mounts if path.startswith(point(mount))]
        return max(above, key=point, default=None)

    def volume_kind(self, mount: dict[str, Any]) -> str:
        return self.pod.volume_kind(text(mount.get("name")))

    def _value(self, entry: dict[str, Any]) -> str | None:
        if not entry.get("valueFrom"):
            value = text(entry.get("value"))
            return None if self._is_out_of_sight(value) else self._expanded(value)
        path = text(mapping(entry, "valueFrom", "fieldRef").get("fieldPath"))
        if field := re.fullmatch(r"metadata\.(annotations|labels)\['(.*)'\]", path):
            return self._allowance.spend(text(mapping(self.pod.metadata, field[1]).get(field[2])))
        return None

    def _is_out_of_sight(self, value: str) -> bool:
        missing = None if self.spec.get("envFrom") else ""
        referred = filter(None, _REFERENCE.findall(value))
        return "{{" in value or any(self.env.get(name, missing) is None for name in referred)

    def _expanded(self, value: str) -> str:
        def expand(reference: re.Match[str]) -> str:
            found = self.env.get(reference[1]) if reference[1] else "$"
            return reference[0] if found is None else self._allowance.spend(found)

        return _REFERENCE.sub(expand, value)

    def _words(self, value: Any) -> list[str]:
        words = [self._expanded(text(word)) for word in (value if isinstance(value, list) else [])]
        if sum(map(len, words)) > LONGEST_COMMAND:
            raise ValueError(f"{self.pod.owner} has a command line of more than 1 MiB")
        return words

"""``tfinit check``: pod settings that defeat a graceful stop."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from tfinit.check import manifests, workloads
from tfinit.check.container import Allowance, Container
from tfinit.check.manifests import mapping, mappings, text
from tfinit.core import misspelt, options
from tfinit.core.budget import share_out
from tfinit.core.settings import BadInput, Settings, bare, parse_limit
from tfinit.records.cluster import ACCOUNT
from tfinit.system import log

DEFAULT_GRACE = 30
MOST_MISSPELT = 20
_HOMES = r"(/root|/home(/[^/]+)?)(/\.local(/state(/tfinit)?)?)?"
_READ_ONLY = {"configMap", "secret", "downwardAPI", "projected", "image"}
_DIES_WITH_POD = {"emptyDir", "ephemeral", *_READ_ONLY}

_WITH_VALUES = [
    option
    for option in options.ALL
    if option.variable and isinstance(option.kind, options.Value)
    if option.kind.name not in ("DIR", "FILE", "GLOB", "CMD")
]
_SWITCHES = [option for option in options.ALL if option.variable and isinstance(option.kind, str)]
_FLAGS = {word for option in options.ALL for word in option.spellings} | {"--", "--pid"}

Finding = dict[str, str]  # a problem, and where it is


class Problem(NamedTuple):
    rule: str
    problem: str
    consequence: str
    fix: str


def check_files(paths: Sequence[str]) -> tuple[list[Finding], int]:
    """The findings, and the number of containers that run an engine or tfinit."""
    findings, checked, files = [], 0, []
    try:
        for path in paths:
            files.append((file := "stdin" if path == "-" else path, manifests.read(path)))
        runtimes = workloads.crossplane_runtimes([item for _, items in files for item in items])
        for file, objects in files:
            allowance = Allowance()
            for pod in workloads.pods_of(objects, runtimes):
                for container in (Container(pod, spec, allowance) for spec in pod.containers):
                    checked += container.related
                    for rule in _RULES if container.related else ():
                        place = {"file": file, "object": pod.owner, "container": container.name}
                        findings += [place | problem._asdict() for problem in rule(container)]
    except RecursionError:  # through aliases
        raise ValueError(f"cannot check {file}: it is nested too deep") from None
    except ValueError as error:
        raise ValueError(f"cannot check {file}: {error}") from None
    return findings, checked


def as_text(findings: list[Finding], checked: int) -> str:
    if not checked:
        return "Nothing to check: no container was found that runs tfinit, or an engine that locks."
    lines = []
    for one in findings:
        lines.append("{file}: {object}, container {container}: {problem} [{rule}]".format(**one))
        lines += [f"  Then: {one['consequence']}.", f"  Fix:  {one['fix']}.", ""]
    lines.append(f"Findings: {len(findings)}. Containers that run an engine or tfinit: {checked}.")
    return "\n".join(map(log.printable, lines))


def as_json(findings: list[Finding], checked: int) -> str:
    return json.dumps({"version": 1, "containers": checked, "findings": findings}, indent=2)


def _period(container: Container) -> tuple[int, str]:
    """The pod's grace period, and how to name it."""
    given = container.pod.spec.get("terminationGracePeriodSeconds")
    try:
        period = DEFAULT_GRACE if given is None else int(float(text(given)[:64]))
    except (ValueError, OverflowError):
        problem = f"{container.pod.owner}: terminationGracePeriodSeconds is not a number"
        raise ValueError(problem) from None
    return period, f"terminationGracePeriodSeconds ({period}{', the default' * (given is None)})"


def _fitting(container: Container) -> str:
    if (left := _period(container)[0] - container.pre_stop_sleep()) > 0:
        return f"set TFINIT_GRACE to {left:g}s"
    return "raise terminationGracePeriodSeconds, and set TFINIT_GRACE to what it leaves"


def misfit(container: Container, budget: float | None) -> Problem | None:
    """Between tfinit's grace period and the pod's."""
    (period, limit), sleep, fits = (
        _period(container),
        container.pre_stop_sleep(),
        _fitting(container),
    )
    killed = "the kubelet's SIGKILL comes before tfinit forces the stop, and the lock stays"
    if budget is None:
        return Problem("no-budget", "tfinit has no --grace or TFINIT_GRACE", killed, fits)
    if budget > period:
        problem = f"--grace of {budget:g}s is longer than {limit}"
        return Problem("budget-too-long", problem, killed, fits)
    if budget + sleep > period:
        problem = f"a preStop sleep of {sleep:g}s and --grace of {budget:g}s exceed {limit}"
        return Problem("prestop-sleep", problem, killed, f"drop the sleep, or {fits}")
    return None


def _budget(container: Container) -> Iterator[Problem]:
    grace, fits = container.setting("--grace"), _fitting(container)
    if not container.has_tfinit:
        problem = "nothing shows that tfinit supervises the engine, or with what --grace"
        then = (
            "a stop that is slow, or never reaches the engine, ends in SIGKILL with the lock held"
        )
        fix = f"put tfinit first in the command or the image's ENTRYPOINT, and {fits}"
        yield Problem("no-tfinit", problem, then, fix)
    elif grace is not None:
        try:
            budget = parse_limit(bare(grace)) if grace else None
        except ValueError as error:
            yield Problem("bad-budget", f"--grace {error}", "tfinit exits 125 at once", fits)
        else:
            yield from filter(None, [misfit(container, budget)])


def _settings(container: Container) -> Iterator[Problem]:
    values: dict[str, Any] = {}
    for option in _WITH_VALUES if container.has_tfinit else ():
        spelling, variable = option.spellings[0], option.variable or ""
        try:
            if given := container.setting(spelling):
                values[spelling] = option.read(given, spelling)
        except BadInput as error:
            if spelling != "--grace":
                yield Problem("bad-setting", str(error), "tfinit exits 125 at once", "correct it")
        beaten = (container.env.get(variable) or "")[:255]
        if spelling in values and beaten and container.flag(spelling):
            with suppress(BadInput):
                beaten = "" if option.read(beaten) == values[spelling] else beaten
            if beaten:
                problem = f"{spelling} is {given}, but {variable} is {beaten}"
                yield Problem("overridden", problem, "the flag wins in silence", "drop one of them")
    if values.get("--reserve", 0) >= values.get("--grace", inf):
        problem = "--reserve takes all of the grace period"
        fix = "make it a quarter of --grace or less"
        yield Problem("bad-setting", problem, "tfinit exits 125 at once", fix)
    elif "--grace" in values and values.get("--finish"):
        yield from _room_to_finish(container, values)
    mounts_token = not _says("false", container.pod.spec.get("automountServiceAccountToken"))
    has_token = mounts_token or container.mount_at(ACCOUNT)
    if values.get("--records") == "kubernetes" and not has_token:
        problem = "--records is kubernetes, but the service account's token is not mounted"
        then = "no record is written to recover the lock by"
        yield Problem("no-token", problem, then, "drop automountServiceAccountToken: false")


def _room_to_finish(container: Container, values: dict[str, Any]) -> Iterator[Problem]:
    names = "grace", "reserve", "drain", "finish", "hook_timeout"
    given = {name: values.get(f"--{name.replace('_', '-')}") for name in names}
    settings = Settings(**{name: one for name, one in given.items() if one is not None})
    hook = container.setting("--hook") or container.setting("--on-run")
    times = share_out(settings._replace(hook=hook), runs=1)
    if (room := times.last_interrupt - times.interrupt) < values["--finish"]:
        before = f" and --drain of {settings.drain:g}s" if settings.drain else ""
        problem = f"--finish is {settings.finish:g}s, but --grace of {settings.grace:g}s{before} "
        problem += f"leave{'s' * (not before)} it {int(room)}s"
        then = "operations that would have ended in time are cut off, and may be left tainted"
        fix = f"raise the grace period, or shorten {'--drain or ' * bool(before)}--finish"
        yield Problem("finish-too-long", problem, then, fix)


def _spelling(container: Container) -> Iterator[Problem]:
    variables, refused = container.variables, "tfinit exits 125 at once"
    for name in options.suspects(variables)[:MOST_MISSPELT]:
        if found := misspelt.complaint(name, variables[name]):
            yield Problem("unknown-variable", found[0], "it has no effect", found[1])
    for flag in [one for one in container.flags if one[:2] == "--" and one not in _FLAGS][:1]:
        fix = "correct it, and give each word an item of its own"
        yield Problem("bad-setting", f"tfinit has no option {flag[:100]!r}", refused, fix)
    for option in _SWITCHES if container.has_tfinit else ():
        try:
            if given := container.setting(option.spellings[0]):
                option.read(given, option.variable)
        except BadInput as error:
            yield Problem("bad-setting", str(error), refused, "correct it")
    for flag in ("--state-dir", "--plugin-cache", "--report") if container.has_tfinit else ():
        try:
            container.path(container.setting(flag) or "")
        except ValueError as error:
            yield Problem(
                "bad-setting", f"{flag}: {error}", refused, "give a path in the container"
            )


def _retry(container: Container) -> Iterator[Problem]:
    if not (container.pod.retries and container.has_tfinit and container.may_apply):
        return
    then = "the retry can make again what a stopped or killed apply has left out of the state"
    if bare(container.setting("--unlock") or "").lower() == "own":
        problem = "it is retried by itself, and --unlock own refuses no retry"
        yield Problem("unsafe-retry", problem, then, "drop --unlock own")
    records, folder = container.setting("--records"), container.setting("--state-dir")
    is_default = folder == "" and records is not None and bare(records).lower() != "kubernetes"
    if is_default and not _keeps_home(container):
        problem = "it is retried by itself, and its run records die with the pod"
        fix = "put TFINIT_STATE_DIR on a PersistentVolumeClaim, or set TFINIT_RECORDS=kubernetes"
        yield Problem("no-records", problem, then, fix)


def _keeps_home(container: Container) -> bool:
    """Whether the default state directory may be on a volume that outlives the pod."""
    env = container.env
    if base := env.get("XDG_STATE_HOME") or (env.get("HOME") and f"{env['HOME']}/.local/state"):
        mounts = [container.mount_at(f"{base[:4096]}/tfinit")]
    else:  # the image says where the home is
        mounts = [
            mount
            for mount in mappings(container.spec.get("volumeMounts"))
            if re.fullmatch(_HOMES, posixpath.normpath(text(mount.get("mountPath"))[:4096]))
        ]
    return any(mount and container.volume_kind(mount) not in _DIES_WITH_POD for mount in mounts)


def _shell(container: Container) -> Iterator[Problem]:
    if container.entrypoint or container.hooks:
        return
    for call in container.calls:
        matters = call.runs_engines or (call.program == "tfinit" and not call.has_subcommand())
        if call.behind_shell and matters:
            problem = f"a shell stands in front of {call.program}"
            then = "the shell can swallow SIGTERM, and the engine is then killed with the lock held"
            fix = "put tfinit before the shell (tfinit -- sh -c ...), or end the script with "
            fix += "`exec tfinit ...`"
            yield Problem("shell-in-front", problem, then, fix)
            return


def _fs_group(container: Container) -> Iterator[Problem]:
    security = mapping(container.pod.spec, "securityContext")
    if security.get("fsGroup") is None or security.get("fsGroupChangePolicy") == "OnRootMismatch":
        return
    for mount in mappings(container.spec.get("volumeMounts")):
        if container.volume_kind(mount) == "persistentVolumeClaim":
            problem = f"fsGroup applies to the persistent volume {text(mount.get('name'))[:253]}"
            then = "every file on it is re-owned at each start, while a stale lock awaits recovery"
            fix = "set fsGroupChangePolicy: OnRootMismatch; that checks only the volume's root, so "
            fix += "files below it with the wrong owner are no longer corrected"
            yield Problem("fsgroup", problem, then, fix)
            return


def _state_dir(container: Container) -> Iterator[Problem]:
    path = None
    with suppress(ValueError):  # that is another rule's finding
        path = container.path(container.setting("--state-dir") or "")
    if not container.has_tfinit or not path:
        return
    mount = container.mount_at(path)
    kind = container.volume_kind(mount) if mount else "container's own filesystem"
    has_leases = container.setting("--records") == "kubernetes"
    if (not mount or kind in _DIES_WITH_POD) and not has_leases:
        problem = f"the state directory {path} dies with the pod ({kind})"
        then = "after an eviction no record is left to recover the lock by, nor any rescued state"
        yield Problem("state-dir", problem, then, "put it on a PersistentVolumeClaim")
    elif mount and _says("true", mount.get("readOnly")):
        problem = f"the state directory {path} is mounted read-only"
        then = "no record is written to recover the lock by"
        yield Problem("state-dir", problem, then, "drop readOnly from its mount")


def _scratch(container: Container) -> Iterator[Problem]:
    if not _says("true", mapping(container.spec, "securityContext").get("readOnlyRootFilesystem")):
        return
    path = (container.env.get("TMPDIR") or "/tmp")[:4096]
    mount = container.mount_at(path)
    is_writable = mount and not _says("true", mount.get("readOnly"))
    if not (mount and is_writable) or container.volume_kind(mount) in _READ_ONLY:
        problem = f"the root is read-only and nothing writable is mounted at {path}"
        then = "providers cannot open their sockets, and a lock release depends on /dev/shm alone"
        yield Problem("read-only-root", problem, then, f"mount an emptyDir at {path}")


def _memory(container: Container) -> Iterator[Problem]:
    # A limit alone sets the request too.
    owners, kinds = (container.spec, container.pod.spec), ("requests", "limits")
    amounts = [mapping(one, "resources", kind).get("memory") for one in owners for kind in kinds]
    if not any(text(amount)[:64].strip("0.KMGi") for amount in amounts):
        problem = "it has no memory request"
        then = "the pod is first in line for eviction, and a hard eviction gives no grace period"
        fix = "set resources.requests.memory to what the engine and its providers use"
        yield Problem("no-memory-request", problem, then, fix)


def _says(word: str, value: object) -> bool:
    return text(value)[:8].lower() == word


_RULES = (_budget, _settings, _spelling, _retry, _shell, _fs_group, _state_dir, _scratch, _memory)

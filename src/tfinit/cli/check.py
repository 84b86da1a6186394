"""``tfinit check``: pod settings that defeat a graceful stop."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfinit.cli import manifests
from tfinit.cli.container import Container
from tfinit.cli.manifests import mapping, mappings
from tfinit.core import invocation
from tfinit.core.settings import parse_limit
from tfinit.system import log

DEFAULT_GRACE = 30
_READ_ONLY = {"configMap", "secret", "downwardAPI", "projected", "image"}
_DIES_WITH_POD = {"emptyDir", "ephemeral", *_READ_ONLY}

Finding = dict[str, str]  # a problem, and where it is


class Problem(NamedTuple):
    rule: str
    problem: str
    consequence: str
    fix: str


def check_files(paths: Sequence[str]) -> tuple[list[Finding], int]:
    """The findings, and the number of containers that run an engine or tfinit."""
    findings, checked = [], 0
    for path in paths:
        file = "stdin" if path == "-" else path
        try:
            for pod in manifests.read(path):
                specs = mappings(pod.spec.get("initContainers")) + mappings(pod.spec["containers"])
                for container in (Container(pod, spec) for spec in specs):
                    checked += container.related
                    for rule in _RULES if container.related else ():
                        place = {"file": file, "object": pod.owner, "container": container.name}
                        findings += [place | problem._asdict() for problem in rule(container)]
        except ValueError as error:
            raise ValueError(f"cannot check {file}: {error}") from None
    return findings, checked


def as_text(findings: list[Finding], checked: int) -> str:
    lines = []
    for one in findings:
        lines.append("{file}: {object}, container {container}: {problem} [{rule}]".format(**one))
        lines += [f"  Then: {one['consequence']}.", f"  Fix:  {one['fix']}.", ""]
    lines.append(f"Findings: {len(findings)}. Containers that run an engine or tfinit: {checked}.")
    return "\n".join(map(log.printable, lines))


def as_json(findings: list[Finding], checked: int) -> str:
    return json.dumps({"version": 1, "containers": checked, "findings": findings}, indent=2)


def _budget(container: Container) -> Iterator[Problem]:
    given = container.pod.spec.get("terminationGracePeriodSeconds")
    try:
        period = DEFAULT_GRACE if given is None else int(float(str(given)))
    except (ValueError, OverflowError):
        problem = f"{container.pod.owner}: terminationGracePeriodSeconds is not a number"
        raise ValueError(problem) from None
    sleep, text = container.pre_stop_sleep(), container.setting("--grace")
    fits = f"set TFINIT_GRACE to {period - sleep:g}s"
    if period <= sleep:
        fits = "raise terminationGracePeriodSeconds, and set TFINIT_GRACE to what it leaves"
    killed = "the kubelet's SIGKILL comes before tfinit forces the stop, and the lock stays"
    if not container.has_tfinit:
        yield Problem(
            "no-tfinit",
            "nothing shows that tfinit supervises the engine, or with what budget",
            "a stop that is slow, or never reaches the engine, ends in SIGKILL with the lock held",
            f"put tfinit first in the command or the image's ENTRYPOINT, and {fits}",
        )
    elif text == "":
        yield Problem("no-budget", "tfinit has no budget (--grace or TFINIT_GRACE)", killed, fits)
    elif text:
        try:
            budget = parse_limit(text)
        except ValueError as error:
            yield Problem("bad-budget", f"the budget {error}", "tfinit exits 125 at once", fits)
            return
        limit = f"terminationGracePeriodSeconds ({period}{', the default' * (given is None)})"
        if budget > period:
            problem = f"the budget of {budget:g}s is longer than {limit}"
            yield Problem("budget-too-long", problem, killed, fits)
        elif budget + sleep > period:
            problem = f"a preStop sleep of {sleep:g}s and the budget of {budget:g}s exceed {limit}"
            yield Problem("prestop-sleep", problem, killed, f"drop the sleep, or {fits}")


def _shell(container: Container) -> Iterator[Problem]:
    if container.entrypoint or container.hooks:
        return
    for call in container.calls:
        operation = invocation.parse(call.argv[1:], {}).operation
        brief = operation in ("init", "version", "validate", "workspace select", "output")
        matters = call in container.supervisors or (call.runs_engines and not brief)
        if call.behind_shell and matters:
            yield Problem(
                "shell-in-front",
                f"a shell stands in front of {call.program}",
                "the shell can swallow SIGTERM, and the engine is then killed with the lock held",
                "put tfinit before the shell (tfinit -- sh -c ...), or end the script with "
                "`exec tfinit ...`",
            )
            return


def _fs_group(container: Container) -> Iterator[Problem]:
    security = mapping(container.pod.spec, "securityContext")
    if security.get("fsGroup") is None or security.get("fsGroupChangePolicy") == "OnRootMismatch":
        return
    for mount in mappings(container.spec.get("volumeMounts")):
        if container.volume_kind(mount) == "persistentVolumeClaim":
            yield Problem(
                "fsgroup",
                f"fsGroup applies to the persistent volume {mount.get('name')}",
                "every file on it is re-owned at each start, while a stale lock awaits recovery",
                "set fsGroupChangePolicy: OnRootMismatch; that checks only the volume's root, so "
                "files below it with the wrong owner are no longer corrected",
            )
            return


def _state_dir(container: Container) -> Iterator[Problem]:
    if not container.has_tfinit or not (path := container.setting("--state-dir")):
        return
    mount = container.mount_at(path)
    kind = container.volume_kind(mount) if mount else "container's own filesystem"
    has_leases = container.setting("--records") == "kubernetes"
    if (not mount or kind in _DIES_WITH_POD) and not has_leases:
        yield Problem(
            "state-dir",
            f"the state directory {path} dies with the pod ({kind})",
            "after an eviction no record is left to recover the lock by, nor any rescued state",
            "put it on a PersistentVolumeClaim",
        )
    elif mount and _is_true(mount.get("readOnly")):
        yield Problem(
            "state-dir",
            f"the state directory {path} is mounted read-only",
            "no record is written to recover the lock by",
            "drop readOnly from its mount",
        )


def _scratch(container: Container) -> Iterator[Problem]:
    if not _is_true(mapping(container.spec, "securityContext").get("readOnlyRootFilesystem")):
        return
    path = container.env.get("TMPDIR") or "/tmp"
    mount = container.mount_at(path)
    if not mount or _is_true(mount.get("readOnly")) or container.volume_kind(mount) in _READ_ONLY:
        yield Problem(
            "read-only-root",
            f"the root is read-only and nothing writable is mounted at {path}",
            "providers cannot open their sockets, and a lock release depends on /dev/shm alone",
            f"mount an emptyDir at {path}",
        )


def _memory(container: Container) -> Iterator[Problem]:
    # A limit alone sets the request too.
    amounts = [
        mapping(owner, "resources", kind).get("memory")
        for owner in (container.spec, container.pod.spec)
        for kind in ("requests", "limits")
    ]
    if not any(str(amount or "").strip("0.KMGi") for amount in amounts):
        yield Problem(
            "no-memory-request",
            "it has no memory request",
            "the pod is first in line for eviction, and a hard eviction gives no grace period",
            "set resources.requests.memory to what the engine and its providers use",
        )


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


_RULES = (_budget, _shell, _fs_group, _state_dir, _scratch, _memory)

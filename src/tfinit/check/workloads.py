"""Finding the pods that Kubernetes objects stand for, wherever their containers are declared."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfinit.check.manifests import mapping, mappings, text

# Where a system that makes pods of its own keeps containers: Argo, Tekton and the like.
_CONTAINER_KEYS = ("container", "script", "containers", "initContainers", "sidecars", "steps")
RUNNER = "is known to run engines"  # a key that we add to a container
_POD_KEYS = ("terminationGracePeriodSeconds", "securityContext", "automountServiceAccountToken")
_PERIOD = re.compile(r"terminationGracePeriodSeconds[\"']? ?: ?[\"']?([0-9]{1,9}|\{\{)")
_CROSSPLANE_PACKAGE = re.compile(r"provider-(terraform|opentofu)(?![\w-])")


class Pod(NamedTuple):
    owner: str  # Kind/name
    metadata: dict[str, Any]
    spec: dict[str, Any]
    containers: list[dict[str, Any]]
    volumes: list[dict[str, str]]  # the kind of each by its name, in one table for each level
    retries: bool = False  # a run that has failed is started again, with nobody asked

    def volume_kind(self, name: str) -> str:
        return next((level[name] for level in self.volumes if name in level), "unknown")


def crossplane_runtimes(objects: list[dict[str, Any]]) -> set[str]:
    """The names of the runtime configurations that providers with an engine use."""
    specs = [mapping(item, "spec") for item in objects if _is_crossplane_runner(item)]
    return {text(mapping(spec, "runtimeConfigRef").get("name")) or "default" for spec in specs}


def pods_of(objects: list[dict[str, Any]], runtimes: set[str]) -> Iterator[Pod]:
    """``runtimes``: from ``crossplane_runtimes``, of these and of the other files."""
    configs = {_name(item) for item in objects if item.get("kind") == "DeploymentRuntimeConfig"}
    for item in objects:
        kind, spec = text(item.get("kind"))[:63] or "object", mapping(item, "spec")
        owner = f"{kind}/{_name(item)}"
        is_flux = text(item.get("apiVersion")).startswith("infra.contrib.fluxcd.io/")
        if "runnerPodTemplate" in spec or (is_flux and kind == "Terraform"):
            yield _flux_runner(owner, spec)
        elif kind == "DeploymentRuntimeConfig" and _name(item) in runtimes:
            yield _crossplane_runner(owner, mapping(spec, "deploymentTemplate", "spec", "template"))
        elif _is_crossplane_runner(item):
            names_one = {"runtimeConfigRef", "controllerConfigRef"} & spec.keys()
            if not (names_one or "default" in configs):
                yield _crossplane_runner(owner, {})
        else:
            yield from _within(item, Pod(owner, {}, {}, [], [], _retries(kind, spec)))


def _retries(kind: str, spec: dict[str, Any]) -> bool:
    if kind == "Job":
        return text(spec.get("backoffLimitPerIndex", spec.get("backoffLimit"))) != "0"
    return kind in ("CronJob", "CronWorkflow") or spec.get("restartPolicy") == "OnFailure"


def _name(item: dict[str, Any]) -> str:
    metadata = mapping(item, "metadata")
    return text(metadata.get("name") or metadata.get("generateName"))[:253] or "unnamed"


def _within(value: Any, around: Pod) -> Iterator[Pod]:
    """At any depth. ``around`` has what the levels above say of the pod."""
    if mappings(mapping(value, "spec").get("containers")):
        yield _from_template(around.owner, value, around.volumes)._replace(retries=around.retries)
    elif isinstance(value, list):
        for item in value:
            yield from _within(item, around)
    elif isinstance(value, dict):
        around = _narrowed(around, value)
        found = [one for key in _CONTAINER_KEYS for one in _containers(value.get(key))]
        if found:
            named = {"name": value.get("name")}
            yield around._replace(containers=[named | _as_container(one) for one in found])
        taken = set(map(id, found))
        for key, item in value.items():
            for one in item if key in _CONTAINER_KEYS and isinstance(item, list) else [item]:
                if isinstance(one, dict | list) and id(one) not in taken:
                    yield from _within(one, around)


def _containers(value: Any) -> list[dict[str, Any]]:
    return [one for one in mappings([value]) + mappings(value) if text(one.get("image"))]


def _narrowed(pod: Pod, level: dict[str, Any]) -> Pod:
    given = {key: level[key] for key in _POD_KEYS if key in level}
    if period := _PERIOD.search(text(level.get("podSpecPatch"))):
        given["terminationGracePeriodSeconds"] = period[1] if period[1].isdigit() else 10**9
    volumes = _volumes(level)
    if isinstance(strategy := level.get("retryStrategy"), dict):  # Argo's
        pod = pod._replace(retries=text(strategy.get("limit")) != "0")
    pod = pod._replace(retries=pod.retries or text(level.get("retries")) not in ("", "0"))  # Tekton
    return pod._replace(spec=pod.spec | given, volumes=[volumes] * bool(volumes) + pod.volumes)


def _as_container(step: dict[str, Any]) -> dict[str, Any]:
    """With its script as a command line."""
    step = {"resources": step.get("computeResources")} | step
    if source := text(step.get("source")):  # Argo runs it with the command
        return step | {"args": ["-c", source]}
    script = text(step.get("script"))
    is_shells = not script.startswith("#!") or re.match(r"#!.{0,99}sh\b", script)
    return step | {"command": ["sh", "-c", script], "args": []} if script and is_shells else step


def _volumes(spec: dict[str, Any]) -> dict[str, str]:
    found = {}
    for volume in mappings(spec.get("volumes")):
        kind = next((key for key in volume if key != "name"), "emptyDir")
        found[text(volume.get("name"))] = text(kind)[:63]
    for template in mappings(spec.get("volumeClaimTemplates")):
        found[text(mapping(template, "metadata").get("name"))] = "persistentVolumeClaim"
    return found


def _from_template(owner: str, template: Any, volumes: list[dict[str, str]]) -> Pod:
    spec = mapping(template, "spec")
    containers = mappings(spec.get("initContainers")) + mappings(spec.get("containers"))
    return Pod(owner, mapping(template, "metadata"), spec, containers, [*volumes, _volumes(spec)])


def _flux_runner(owner: str, spec: dict[str, Any]) -> Pod:
    """tofu-controller's template is one container's fields; the controller adds the rest."""
    template = mapping(spec, "runnerPodTemplate")
    given = mapping(template, "spec")
    mounts = [{"name": "temp", "mountPath": "/tmp"}, *mappings(given.get("volumeMounts"))]
    container = {"image": "tf-runner", **given, "name": "tf-runner", "volumeMounts": mounts}
    pod = {"terminationGracePeriodSeconds": spec.get("runnerTerminationGracePeriodSeconds")}
    volumes = [{"temp": "emptyDir"}, _volumes(given)]
    containers = [container | {RUNNER: True}]
    return Pod(owner, mapping(template, "metadata"), pod, containers, volumes, retries=True)


def _is_crossplane_runner(item: dict[str, Any]) -> bool:
    package = text(mapping(item, "spec").get("package"))
    return item.get("kind") == "Provider" and bool(_CROSSPLANE_PACKAGE.search(package))


def _crossplane_runner(owner: str, template: dict[str, Any]) -> Pod:
    """Crossplane fills in the container of that name, or adds it."""
    pod = _from_template(owner, template, [])
    given = [one for one in pod.containers if one.get("name") == "package-runtime"]
    others = [one for one in pod.containers if one.get("name") != "package-runtime"]
    runner = {"name": "package-runtime", **(given or [{}])[0], RUNNER: True}
    return pod._replace(containers=[runner, *others], retries=True)

"""Whether a retry would find the record of a run that was stopped or killed here."""

import os
import re
from collections.abc import Iterator

from tfinit.check import own_pod
from tfinit.check.answers import Answer
from tfinit.check.rules import Problem
from tfinit.check.runner import Runner, is_container
from tfinit.core import limits
from tfinit.core.settings import Settings
from tfinit.records import places
from tfinit.records.cluster import our_pod
from tfinit.system import mounts
from tfinit.system.mounts import Mount
from tfinit.system.threads import briefly

_FORGOTTEN = "a retry is not refused, and no later run can release a killed one's lock"
_LEASE_VERBS = ("get", "list", "create", "patch", "delete")
# GitHub, GitLab, Azure Pipelines and Buildkite clean these folders for each job.
_JOB_FOLDERS = """RUNNER_TEMP GITHUB_WORKSPACE CI_PROJECT_DIR AGENT_TEMPDIRECTORY
    BUILDKITE_BUILD_CHECKOUT_PATH"""
_ANONYMOUS_VOLUME = r"/volumes/[0-9a-f]{64}/_data"  # as Docker and podman name one


def records(runner: Runner, settings: Settings, why_no_leases: str | None) -> Iterator[Answer]:
    if settings.unlock == "own":
        problem, then = "--unlock is own", "no retry is refused, however unsafe"
        yield Answer("records", Problem("unsafe-retry", problem, then, "drop that setting"))
    if settings.records == "kubernetes":
        yield Answer("records", _in_leases())
        return
    fix = "set TFINIT_STATE_DIR to a folder that is kept, and that every retry sees"
    if our_pod() or runner.environ.get("KUBERNETES_SERVICE_HOST"):
        fix = "put TFINIT_STATE_DIR on a PersistentVolumeClaim, or set TFINIT_RECORDS=kubernetes"
        fix += f"; but for that, {why_no_leases}" if why_no_leases else ""
    store = places.open_store(settings)
    found = store and briefly(limits.DISK_HANG, _in_directory, store.path, runner, fix)
    problem = f"{store.path} does not answer" if store else "no folder for them can be written"
    yield Answer("records", found or Problem("state-dir", problem, _FORGOTTEN, fix))


def _in_leases() -> str | Problem:
    try:
        missing = [verb for verb in _LEASE_VERBS if not own_pod.may_use_leases(verb)]
    except OSError as error:
        problem = f"the rights on Leases cannot be asked for: {error}"
        fix = "let this pod reach the API server, and create SelfSubjectAccessReviews"
        return Problem("no-lease-rights", problem, _FORGOTTEN, fix)
    if missing:
        problem = f"this pod's service account may not {', '.join(missing)} Leases"
        fix = "bind the Role tfinit-records to it, from examples/kubernetes/rbac/roles.yaml"
        return Problem("no-lease-rights", problem, _FORGOTTEN, fix)
    no_proof = ". With no right to get pods, it cannot see that another pod has ended"
    return "they are Leases, and this pod has the rights" + no_proof * (not own_pod.read())


def _in_directory(path: str, runner: Runner, fix: str) -> str | Problem:
    real = os.path.realpath(path)
    if not places.is_writable(places.nearest(real)):
        return Problem("state-dir", f"{path} cannot be written", _FORGOTTEN, fix)
    if not places.PrivateDirectory(real).has_room():
        return Problem("state-dir", f"{path} is full", _FORGOTTEN, "make room there")
    mount = _mount_of(real)
    if end := _ends_with(real, mount, runner):
        return Problem("no-records", f"{path} is lost with {end}", _FORGOTTEN, fix)
    if mount and is_container():
        return f"{path} is on a volume ({mount.kind}). Each retry has to mount that one"
    return f"{path} is kept. Only a retry that sees that folder can be refused"


def _ends_with(path: str, mount: Mount | None, runner: Runner) -> str | None:
    if mount and is_container():
        if mount.point == "/":
            return "the container"
        if "/kubernetes.io~empty-dir/" in mount.source or own_pod.is_ephemeral(mount.point):
            return "the pod"
        if re.search(_ANONYMOUS_VOLUME, mount.source):
            return "the container's nameless volume"
    if mount and mount.kind in ("tmpfs", "ramfs"):
        return "the memory that it is in"
    if runner.environ.get("RUNNER_ENVIRONMENT") == "github-hosted":
        return "this job's machine"
    folders = filter(None, map(runner.environ.get, _JOB_FOLDERS.split()))
    return "the job" if any(_is_in(path, os.path.realpath(one)) for one in folders) else None


def _mount_of(path: str) -> Mount | None:
    found = None
    for mount in mounts.listed():
        if _is_in(path, mount.point) and (not found or _is_in(mount.point, found.point)):
            found = mount
    return found


def _is_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")

"""What the API server says of the pod that we are in. No request here stores anything."""

import os
from contextlib import suppress
from functools import cache

from tfinit.check import workloads
from tfinit.check.container import Allowance, Container
from tfinit.records import cluster

_LEASES = {"group": "coordination.k8s.io", "resource": "leases"}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def may_use_leases(verb: str) -> bool:
    """Raises OSError if the server does not say."""
    api = cluster.api()
    asked = _LEASES | {"verb": verb, "namespace": api.namespace()}
    status, review = api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": asked}})
    if not review:
        raise OSError(f"the API server answered with status {status}")
    return bool(review["status"]["allowed"])


@cache
def read() -> Container | None:
    """Our container as its pod declares it. The right to get pods is optional."""
    if not (ours := cluster.our_pod()) or not os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    with suppress(OSError, ValueError):
        path = f"/api/v1/namespaces/{ours.namespace}/pods/{ours.name}"
        found = cluster.api().request("GET", path)[1] if ours.name else None
        for pod in workloads.pods_of([found] if found else [], set()):
            for spec in pod.containers:
                if spec.get("name") == ours.container or len(pod.containers) == 1:
                    return Container(pod, spec, Allowance())
    return None


def is_ephemeral(path: str) -> bool:
    """From inside, a volume that is made for one pod can look like one that lasts."""
    container = read()
    mount = container and container.mount_at(path)
    return bool(container and mount and container.volume_kind(mount) in ("emptyDir", "ephemeral"))

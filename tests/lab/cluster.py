"""Pods on a real API server with RBAC and pod-bound tokens. Namespaces stand in for the kubelet."""

import contextlib
import datetime
import http.client
import json
import os
import select
import socket
import ssl
import threading
import uuid
import weakref
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from lab import backends, standins
from lab.pod import with_termination_log
from lab.servers import fetch
from lab.sites import APPLY, TFINIT
from lab.waiting import until

ROLES = Path(__file__).parents[2] / "examples/kubernetes/rbac/roles.yaml"
LEASES = "apis/coordination.k8s.io/v1"
MERGE = "application/merge-patch+json"
RBAC = "apis/rbac.authorization.k8s.io/v1"
# What the kubernetes backend itself needs.
BACKEND = [
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "list", "create", "update"]},
    {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["update"]},
]
MOUNT = """
    mount -t tmpfs none /run; mkdir -p /dev/shm /var/run/secrets/kubernetes.io
    ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount; exec "$@"
"""


class Namespace:
    def __init__(self, server, roles=("tfinit-records",)):
        self.server, self.name = server, f"n{uuid.uuid4().hex[:12]}"
        assert fetch(f"{server.url}/api/v1/namespaces", "POST", _json(metadata={"name": self.name}))
        self.call("POST", "api/v1", "serviceaccounts", metadata={"name": "runner"})
        shipped = [one for one in yaml.safe_load_all(ROLES.read_text()) if one["kind"] == "Role"]
        rules = {role["metadata"]["name"]: role["rules"] for role in shipped}
        self.grant([*BACKEND, *(rule for role in roles for rule in rules[role])])

    def call(self, method, api, path, content_type="application/json", **body):
        url = f"{self.server.url}/{api}/namespaces/{self.name}/{path}"
        reply = fetch(url, method, _json(**body) if body else None, content_type)
        assert reply or method == "GET", (method, path)
        return json.loads(reply or "{}")

    def grant(self, rules):
        named = {"name": f"r{uuid.uuid4().hex[:8]}"}
        self.call("POST", RBAC, "roles", metadata=named, rules=rules)
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role"} | named
        subjects = [{"kind": "ServiceAccount", "name": "runner", "namespace": self.name}]
        self.call("POST", RBAC, "rolebindings", metadata=named, roleRef=role, subjects=subjects)
        (group,), (resource,) = rules[-1]["apiGroups"], rules[-1]["resources"]
        asked = {"group": group, "resource": resource, "verb": rules[-1]["verbs"][0]}
        spec = {"user": self.user, "resourceAttributes": asked | {"namespace": self.name}}
        review = "POST", "apis/authorization.k8s.io/v1", "localsubjectaccessreviews"
        until(lambda: self.call(*review, spec=spec)["status"]["allowed"])

    @property
    def user(self):
        return f"system:serviceaccount:{self.name}:runner"

    def leases(self, kind="run"):
        return self.call("GET", LEASES, f"leases?labelSelector=tfinit/kind={kind}")["items"]

    def note(self, key):
        return "".join(one["metadata"]["annotations"].get(key, "") for one in self.leases())

    def on_record(self, field):
        """Waits for it."""
        return until(
            lambda: json.loads(self.note("tfinit/record") or "{}").get("run", {}).get(field)
        )

    def edit_record(self, change):
        (lease,) = self.leases()
        record = json.loads(self.note("tfinit/record"))
        change(record)
        notes = {"annotations": {"tfinit/record": json.dumps(record)}}
        path = f"leases/{lease['metadata']['name']}"
        self.call("PATCH", LEASES, path, MERGE, metadata=notes)

    def requests(self):
        """tfinit's own, by the server's audit log."""
        events = map(json.loads, (self.server.folder / "audit").read_text().splitlines())
        ours = [one for one in events if one["user"].get("username") == self.user]
        return [one["verb"] for one in ours if one.get("userAgent") == "tfinit"]


class InCluster(backends.Backend):
    """The state is in the pod's namespace, under the pod's token, as tofu-controller has it."""

    type = "kubernetes"

    def config(self, engine):
        return {"secret_suffix": "app", "in_cluster_config": True, "namespace": self.server.name}

    def lock(self):
        lease = self.server.call("GET", LEASES, "leases/lock-tfstate-default-app")
        return lease.get("spec", {}).get("holderIdentity")


class Pod:
    def __init__(self, namespace, site, name="runner"):
        self.namespace, self.site, self.name = namespace, site, name
        site.put_on_path()
        spec = {"serviceAccountName": "runner", "containers": [{"name": "main", "image": "none"}]}
        made = namespace.call("POST", "api/v1", "pods", metadata={"name": name}, spec=spec)
        self.uid, self.created = made["metadata"]["uid"], _now()
        bound = {"boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": name}}
        token = namespace.call("POST", "api/v1", "serviceaccounts/runner/token", spec=bound)
        self.folder = site.root / "pods" / self.uid
        (self.folder / "containers/main").mkdir(parents=True)
        (self.folder / "token").write_text(token["status"]["token"])
        (self.folder / "namespace").write_text(namespace.name)
        (self.folder / "ca.crt").write_text((namespace.server.folder / "cert.pem").read_text())
        self.port = urlsplit(namespace.server.url).port

    def start(self, *argv, env=(), **how):
        """A new container."""
        log = self.folder / "containers/main" / os.urandom(4).hex()
        before = *with_termination_log(log), "sh", "-ec", MOUNT, self.folder
        api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.port)}
        return self.site.start(*before, *argv, env=api | dict(env), namespace=True, **how)

    def tfinit(self, *arguments, records="kubernetes", **how):
        options = "-v", "--records", records, "--report", self.site.report_file
        return self.start(TFINIT, *options, *arguments, **how)

    def apply(self, *options, **how):
        return self.half_done(self.tfinit(*options, "--", self.site.engine, *APPLY, **how))

    def half_done(self, running):
        """If its namespace's number were used again, that alone would prove it dead."""
        path = f"/proc/{running.identified().main.pid}/ns/pid"
        weakref.finalize(self.site, os.close, os.open(path, os.O_RDONLY))
        return running

    def plan(self, *options, **how):
        return self.tfinit(*options, "--", self.site.engine, "plan", "-no-color", **how)

    def force_delete(self):
        self.namespace.call("DELETE", "api/v1", f"pods/{self.name}?gracePeriodSeconds=0")

    def show_terminated(self, started=None, finished=None):
        """As the kubelet would."""
        times = {"startedAt": started or self.created, "finishedAt": finished or _now()}
        status = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 0}
        status["state"] = {"terminated": times | {"exitCode": 137}}
        how = "PATCH", "api/v1", f"pods/{self.name}/status", MERGE
        self.namespace.call(*how, status={"containerStatuses": [status]})


def _now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _json(**body):
    return json.dumps(body).encode()


class Throttle(standins.Web):
    """A way to the API server that first gives each of its ``refusals``: a status and headers."""

    secure = True

    def __init__(self, pod, refusals):
        self.pod, self.refusals = pod, list(refusals)

    def __enter__(self):
        super().__enter__()
        self._upstream, self.pod.port = self.pod.port, urlsplit(self.url).port
        self._trust = ssl.create_default_context(cafile=self.pod.folder / "ca.crt")
        (self.pod.folder / "ca.crt").write_text(self.certificate.read_text())
        return self

    def answer(self, request):
        if self.refusals:
            status, headers = self.refusals.pop(0)
            return status, b"", headers | {"Content-Length": 0}
        line = http.client.HTTPSConnection("127.0.0.1", self._upstream, context=self._trust)
        with contextlib.closing(line):
            line.request(request.method, request.target, request.body, dict(request.headers))
            reply = line.getresponse()
            return reply.status, reply.read()


class Hiccup:
    """A way to the API server that loses one request when it is told to, and is well otherwise."""

    def __init__(self, pod):
        self.armed = self.happened = False
        self._port, self._server = pod.port, socket.create_server(("127.0.0.1", 0))
        pod.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            threading.Thread(target=self._pass, args=self._server.accept()[:1], daemon=True).start()

    def _pass(self, near):
        with contextlib.suppress(OSError), near, socket.socket() as far:
            far.connect(("127.0.0.1", self._port))
            while data := (end := select.select([near, far], [], [])[0][0]).recv(65536):
                if end is near and self.armed:
                    self.armed = False
                    while near.recv(65536):
                        pass
                    self.happened = True
                    return
                (far if end is near else near).sendall(data)

    def once(self):
        self.armed = True
        until(lambda: self.happened)

"""A shipped example on the guest. We stand in for its storage, and for any controller but Jobs'."""

import copy
import re
import threading
import time

import yaml

from lab import cluster
from lab.sites import MID_APPLY
from lab.standins import Web
from lab.waiting import until
from tools.node import guest, images

PATIENCE = 300
LAB_ENV = {
    "CHECKPOINT_DISABLE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TF_CLI_ARGS": "-no-color",
    "TF_DISABLE_PLUGIN_TLS": "1",  # it is slow under emulation
    "TFINIT_VERBOSE": "1",
    "MODULE": "/module",
}


def manifest(name):
    """The last object in that file, with the default for ``--finish``."""
    text = (images.ROOT / "examples/kubernetes" / name).read_text()
    text = "".join(line for line in text.splitlines(True) if "TFINIT_FINISH" not in line)
    return list(yaml.safe_load_all(text))[-1]


def example(name):
    """The pod's spec in that file."""
    spec = manifest(name)["spec"]
    if template := spec.get("runnerPodTemplate"):  # as tofu-controller builds its pod
        return {
            "containers": [{"name": "tf-runner"} | template["spec"]],
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": spec["runnerTerminationGracePeriodSeconds"],
        }
    claims = [one["metadata"]["name"] for one in spec.get("volumeClaimTemplates", ())]
    spec = spec["template"]["spec"] if "template" in spec else spec
    claimed = [{"name": claim, "persistentVolumeClaim": {}} for claim in claims]
    return spec | {"volumes": spec.get("volumes", []) + claimed}


def wait(condition, what):
    """Seldom, since each look takes the guest's time."""
    return until(lambda: condition() or time.sleep(1), what, PATIENCE)


class SlowData(Web):
    """What each plan reads. It keeps the plan as much longer than a probe as it is in real life.

    Under emulation an engine takes so long to start that tfinit reads the lock late. Only the
    providers of the apply can then vouch for the lock's ID, and only if they start after the read.
    """

    def __init__(self):
        self.given = threading.Event()
        self.given.set()

    def answer(self, request):
        self.given.wait()
        return 200, {"version": 4, "serial": 1, "lineage": "lab", "outputs": {}, "resources": []}


class Scene:
    """One state, and a namespace for the pods that work on it."""

    def __init__(self, node, data, cloud, namespace, site):
        self.cloud, cloud.site = cloud, site
        self.node, self.data, self.namespace, self.site = node, data, namespace, site
        source = {"backend": "http", "config": {"address": data.url}}
        site.blocks = {"data": {"terraform_remote_state": {"slow": source}}}
        self.folder, self.pods = f"/lab/{namespace.name}", []
        authority = {"ca.crt": (node.api.folder / "cert.pem").read_text()}
        named = {"name": "kube-root-ca.crt"}
        namespace.call("POST", "api/v1", "configmaps", metadata=named, data=authority)

    def start(self, spec, name="runner", **env):
        spec = self._prepared(spec, env)
        made = self.namespace.call("POST", "api/v1", "pods", metadata={"name": name}, spec=spec)
        self.pods.append(Pod(self, made))
        return self.pods[-1]

    def start_job(self, name, **env):
        """Kubernetes' own controller makes its pods."""
        job = manifest(name)
        job["spec"]["template"]["spec"] = self._prepared(example(name), env)
        self.namespace.call("POST", "apis/batch/v1", "jobs", **job)
        return self.next_pod()

    def next_pod(self):
        def new():
            listed = self.namespace.call("GET", "api/v1", "pods")["items"]
            known = {pod.uid for pod in self.pods}
            return [one for one in listed if one["metadata"]["uid"] not in known]

        self.pods.append(Pod(self, wait(new, "the Job's next pod")[0]))
        return self.pods[-1]

    def _prepared(self, spec, env):
        self.site.write()
        module = (self.site.folder / "main.tf.json").read_text()
        self.node.write(f"{self.folder}/module/main.tf.json", module)
        self.node.sh(f"mkdir -p -m 777 {self.folder}/volume")
        return self._adapted(copy.deepcopy(spec), env)

    def _adapted(self, spec, env):
        spec |= {"nodeName": guest.NAME, "hostNetwork": True, "serviceAccountName": "runner"}
        spec["dnsPolicy"] = "Default"
        for volume in spec.setdefault("volumes", []):
            if volume.pop("persistentVolumeClaim", None) is not None:
                volume["hostPath"] = {"path": f"{self.folder}/volume"}
        spec["volumes"].append({"name": "module", "hostPath": {"path": f"{self.folder}/module"}})
        for container in spec["containers"] + spec.get("initContainers", []):
            container["image"] = images.stand_in_for(container["image"])
            container.pop("envFrom", None)
        main, port = spec["containers"][0], self.node.api.url.rpartition(":")[2]
        main.setdefault("volumeMounts", []).append({"name": "module", "mountPath": "/module"})
        given = {one["name"]: one["value"] for one in main.get("env", ())}
        given |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}
        given |= LAB_ENV | self.site.backend.env() | env
        main["env"] = [{"name": name, "value": value} for name, value in given.items()]
        return spec

    def close(self):
        self.data.given.set()
        self.namespace.call("DELETE", "apis/batch/v1", "jobs")
        for pod in self.pods:
            if pod.read():
                pod.delete(0)
            wait(pod.is_off_the_node, "the pod to go")


class Pod:
    def __init__(self, scene, made):
        name, spec = made["metadata"]["name"], made["spec"]
        self.node, self.namespace, self.name = scene.node, scene.namespace, name
        self.uid, self.container = made["metadata"]["uid"], spec["containers"][0]["name"]
        self.logs = f"/var/log/pods/{self.namespace.name}_{name}_{self.uid}/{self.container}"
        self.kept = f"{scene.folder}/{self.uid}"

    def read(self):
        found = self.namespace.call("GET", "api/v1", f"pods/{self.name}")
        return found if found and found["metadata"]["uid"] == self.uid else None

    def status(self):
        statuses = self.read()["status"].get("containerStatuses", ())
        return next((one for one in statuses if one["name"] == self.container), {})

    def ended(self, state="state"):
        """Waits for the kubelet's word on its container's end."""
        return wait(lambda: self.status().get(state, {}).get("terminated"), self.log)

    def events(self):
        found = self.namespace.call("GET", "api/v1", "events")["items"]
        return [one for one in found if one["involvedObject"].get("uid") == self.uid]

    def log(self, start=0):
        """A link to it is kept, since the kubelet removes it with the pod."""
        kept = f"{self.kept}-{start}.log"
        lines = self.node.sh(f"exec 2>&-; ln {self.logs}/{start}.log {kept} || :; cat {kept} || :")
        return "\n".join(line.split(" ", 3)[-1] for line in lines.splitlines())

    def wait_for(self, pattern, start=0):
        wait(
            lambda: re.search(pattern, self.log(start)),
            lambda: f"{pattern}: {[one['message'] for one in self.events()]}",
        )
        return self

    def half_done(self, sign=MID_APPLY):
        self.wait_for(sign)
        messages = f"/var/lib/kubelet/pods/{self.uid}/containers/{self.container}"
        self.node.sh(f"ln {messages}/* {self.kept}.message")
        return self

    def last_message(self):
        """From the node, for a pod that the API server has forgotten."""
        return self.node.sh(f"cat {self.kept}.message")

    def pid(self):
        """Of its container's first process, on the node."""
        container = self.status()["containerID"].rpartition("/")[2]
        bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}"
        return int(self.node.sh(f"cat {bundle}/init.pid"))

    def delete(self, grace=None):
        """Unless it is forced, the pod stays listed for us to read how it ended."""
        finalizers = {"finalizers": None if grace == 0 else ["lab.test/kept"]}
        path = f"pods/{self.name}"
        self.namespace.call("PATCH", "api/v1", path, cluster.MERGE, metadata=finalizers)
        if self.read():
            self.namespace.call("DELETE", "api/v1", path + "?gracePeriodSeconds=0" * (grace == 0))

    def is_off_the_node(self):
        return not self.node.sh(f"find /sys/fs/cgroup/kubepods -name pod{self.uid}")

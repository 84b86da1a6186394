"""What happens to pods. Each case asserts what must follow, and returns it for the table."""

import re

from lab import cluster
from tools.node.pods import example, wait

CASES = {}
ID_IS_READ = "lock_id="


def case(function):
    CASES[function.__name__] = function


def applying(scene, spec, **env):
    scene.data.given.clear()
    pod = scene.start(spec, **env).wait_for("probed the lock early")
    scene.data.given.set()
    return pod.half_done().wait_for(ID_IS_READ)


def warnings(pod):
    return {event["reason"] for event in pod.events() if event["type"] == "Warning"}


def after_a_stop(scene, pod, message, expected=(), cut_short=False):
    """``cut_short``: the kubelet's SIGKILL may come before an emulated probe has even started."""
    site = scene.site
    assert (site.backend.lock(), site.saved()) == (None, {"time_static", "terraform_remote_state"})
    is_unchecked = cut_short and "not finished" in message and "lock unknown" in message
    assert is_unchecked or re.search("lock (free|released)", message), message
    assert pod.log().count("Interrupt received") == 1 and "Two interrupts" not in pod.log()
    assert "Killing" in {event["reason"] for event in pod.events()}
    assert warnings(pod) == set(expected), warnings(pod)
    return "free", "saved", pod, message


def after_a_kill(scene, pod, message, successor_log, old_lock):
    assert "not finished" in message and "lock unknown" in message, message
    assert "lock released" in successor_log and scene.site.backend.lock() != old_lock
    assert "Error: " not in successor_log
    assert re.search("tfinit: .*created.*: time_static.done", successor_log)
    assert not warnings(pod) - {"BackOff"}, warnings(pod)
    return "released by the next start", "not saved; the lost resource is named", pod, message


def run_out_of_memory(pod):
    """By a process in the container's cgroup. The kernel then kills all of them."""
    group = f"/sys/fs/cgroup$(cut -d: -f3 /proc/{pod.pid()}/cgroup)"
    hog = f"echo 0 > {group}/cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=1G count=1"
    pod.node.sh(f"({hog}) || :")
    ended = pod.ended("lastState")
    assert (ended["reason"], ended["exitCode"]) == ("OOMKilled", 137), ended
    return ended["message"]


def with_state_in_cluster(scene):
    """As tofu-controller has it by default."""
    scene.site.backend = cluster.InCluster(scene.namespace)
    scene.site.config = scene.site.backend.config(scene.site.name)


def with_memory_limit(spec):
    spec["containers"][0]["resources"] = {"limits": {"memory": "600Mi"}}
    return spec


@case
def deletion(scene):
    """Deletion | `job.yaml`"""
    pod = applying(scene, example("job.yaml"))
    pod.delete()
    ended = pod.ended()
    assert ended["exitCode"] == 143 and "time_sleep.slow" in ended["message"], ended
    return after_a_stop(scene, pod, ended["message"])


@case
def prestop(scene):
    """Deletion, with only preStop | `prestop-only.yaml`"""
    pod = scene.start(example("prestop-only.yaml")).half_done()
    pod.delete()
    return after_a_stop(scene, pod, pod.ended().get("message", ""))


@case
def eviction(scene):
    """Eviction for storage, with 2 s | `job.yaml`"""
    spec = example("job.yaml")
    spec["volumes"][-1]["emptyDir"] = {"sizeLimit": "10Mi"}
    pod = applying(scene, spec)
    pod.node.sh(f"head -c 20M /dev/zero > /proc/{pod.pid()}/root/tmp/filler")
    wait(lambda: pod.read()["status"].get("reason") == "Evicted", "the eviction")
    pod.ended()  # the kubelet has removed the container by then, and shows no message of ours
    return after_a_stop(scene, pod, pod.last_message(), ["Evicted"], cut_short=True)


@case
def forced(scene):
    """Forced deletion, with 2 s | `job.yaml`"""
    pod = applying(scene, example("job.yaml"))
    pod.delete(0)
    wait(pod.is_off_the_node, "the container to end")
    return after_a_stop(scene, pod, pod.last_message(), cut_short=True)


@case
def oom(scene):
    """OOM kill and restart | `atlantis.yaml`"""
    pod = applying(scene, with_memory_limit(example("atlantis.yaml")))
    lock, message = scene.site.backend.lock(), run_out_of_memory(pod)
    return after_a_kill(scene, pod, message, pod.wait_for("Plan: |Error: ", 1).log(1), lock)


@case
def oom_with_leases(scene):
    """OOM kill and restart, no volume | `tofu-controller.yaml`"""
    with_state_in_cluster(scene)
    pod = applying(scene, with_memory_limit(example("tofu-controller.yaml")))
    wait(lambda: "time_sleep.slow" in scene.namespace.note("tfinit/journal"), "the journal")
    lock, message = scene.namespace.on_record("lock_id"), run_out_of_memory(pod)
    return after_a_kill(scene, pod, message, pod.wait_for("Plan: |Error: ", 1).log(1), lock)


@case
def replacement(scene):
    """Killed outright and replaced, no volume | `tofu-controller.yaml`"""
    with_state_in_cluster(scene)
    spec = example("tofu-controller.yaml") | {"restartPolicy": "Never"}
    old = applying(scene, spec)
    wait(lambda: "time_sleep.slow" in scene.namespace.note("tfinit/journal"), "the journal")
    lock = scene.namespace.on_record("lock_id")
    old.node.sh(f"kill -KILL {old.pid()}")
    message = old.ended()["message"]
    old.delete(0)
    new = scene.start(spec, STEP="plan").wait_for("the engine has ended with")
    assert "the engine has ended with 0" in new.log() and not scene.namespace.leases()
    return after_a_kill(scene, old, message, new.log(), lock)

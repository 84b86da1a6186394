"""What happens to pods. Each case asserts what must follow, and returns it for the table."""

import re

from lab import cluster, objects
from tools.node.pods import example, wait

CASES = {}
ID_IS_READ = "lock_id="
DECIDED = "apply refused|Plan: |Error: "


def case(function):
    CASES[function.__name__] = function


def applying(scene, spec, **env):
    scene.data.given.clear()
    pod = scene.start(spec, **env).wait_for("probed the lock early")
    scene.data.given.set()
    return pod.half_done().wait_for(ID_IS_READ)


def warnings(pod):
    return {event["reason"] for event in pod.events() if event["type"] == "Warning"}


def after_a_stop(scene, pod, message, expected=(), cut_short=False, retried="job.yaml"):
    """``cut_short``: the kubelet's SIGKILL may come before an emulated probe has even started."""
    site = scene.site
    assert (site.backend.lock(), site.saved()) == (None, {"time_static", "terraform_remote_state"})
    is_unchecked = cut_short and "not finished" in message and "lock unknown" in message
    assert is_unchecked or re.search("lock (free|released)", message), message
    assert pod.log().count("Interrupt received") == 1 and "Two interrupts" not in pod.log()
    assert "Killing" in {event["reason"] for event in pod.events()}
    assert warnings(pod) == set(expected), warnings(pod)
    return "free", "saved", retry(scene, retried) if retried else "not tried", pod, message


def retry(scene, name):
    log = scene.start(example(name), "retry").wait_for(DECIDED).log()
    assert "apply refused" in log and "Plan: " not in log, log
    assert re.search("tfinit: .*in flight.*time_sleep.slow", log), log
    return "refused"


def after_a_kill(scene, pod, message, successor_log):
    assert "not finished" in message and "lock unknown" in message, message
    assert "lock kept" in successor_log and scene.site.backend.lock(), successor_log
    assert "apply refused" in successor_log and "Plan: " not in successor_log
    assert re.search("tfinit: .*created.*: time_static.done", successor_log)
    assert not warnings(pod) - {"BackOff"}, warnings(pod)
    return "kept", "not saved; the lost resource is named", "refused", pod, message


def job_loses_its_pod(scene, **env):
    """It is deleted while the cloud has made an object, and has not yet said so."""
    scene.cloud.made.clear()
    scene.cloud.declare(1, 3000)
    pod = scene.start_job("job.yaml", **env).half_done(objects.UNDER_WAY)
    wait(lambda: len(scene.cloud.made) == 2, "the second object")
    scene.namespace.call("DELETE", "api/v1", f"pods/{pod.name}")
    return pod


def replacement_ends(scene, old, code):
    new = scene.next_pod()
    scene.cloud.hurry()
    assert new.ended()["exitCode"] == code, new.log()
    assert (scene.site.backend.lock(), sorted(scene.cloud.made.values())) == (
        None,
        ["done", "slow"],
    )
    assert old.log().count("Interrupt received") == 1
    return new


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
def job_refused(scene):
    """A Job's pod is deleted in a slow call | `job.yaml`"""
    old = job_loses_its_pod(scene)
    log = replacement_ends(scene, old, 125).log()
    assert objects.SLOW in log and "--repair" in log and objects.DONE in scene.cloud.saved()
    return "free", "saved; the call is named", "refused", old, old.last_message()


@case
def job_converges(scene):
    """The same, but the call ends within the example's `--finish` | `job.yaml`"""
    old = job_loses_its_pod(scene, TFINIT_FINISH="150s").wait_for("waiting for .* to finish")
    scene.cloud.hurry()
    assert "Apply complete" in replacement_ends(scene, old, 0).log()
    return "free", "saved", "converges", old, old.last_message()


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
    return after_a_stop(scene, pod, pod.ended().get("message", ""), retried=None)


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
    message = run_out_of_memory(pod)
    return after_a_kill(scene, pod, message, pod.wait_for(DECIDED, 1).log(1))


@case
def oom_with_leases(scene):
    """OOM kill and restart, no volume | `tofu-controller.yaml`"""
    with_state_in_cluster(scene)
    pod = applying(scene, with_memory_limit(example("tofu-controller.yaml")))
    wait(lambda: "time_sleep.slow" in scene.namespace.note("tfinit/journal"), "the journal")
    scene.namespace.on_record("lock_id")
    message = run_out_of_memory(pod)
    return after_a_kill(scene, pod, message, pod.wait_for(DECIDED, 1).log(1))


@case
def replacement(scene):
    """Killed outright and replaced, no volume | `tofu-controller.yaml`"""
    with_state_in_cluster(scene)
    spec = example("tofu-controller.yaml") | {"restartPolicy": "Never"}
    old = applying(scene, spec)
    wait(lambda: "time_sleep.slow" in scene.namespace.note("tfinit/journal"), "the journal")
    scene.namespace.on_record("lock_id")
    old.node.sh(f"kill -KILL {old.pid()}")
    message = old.ended()["message"]
    old.delete(0)
    return after_a_kill(scene, old, message, scene.start(spec).wait_for(DECIDED).log())

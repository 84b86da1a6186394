"""`tfinit check`."""

import json
import sys

import pytest
import yaml

from tfinit.check import rules as check


def pod(container=(), **spec):
    """A pod with nothing wrong, but for what is passed in."""
    good = {
        "name": "runner",
        "image": "example.com/infra:1",
        "command": ["tfinit", "--grace", "30s", "--", "terraform", "apply"],
        "resources": {"requests": {"memory": "1Gi"}},
    }
    spec = {"containers": [good | dict(container)], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "apply"}, "spec": spec}


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def shell(script):
    return {"command": ["/bin/sh", "-ec"], "args": [script], "env": env(TFINIT_GRACE="30")}


def pre_stop(*command):
    return {"lifecycle": {"preStop": {"exec": {"command": list(command)}}}}


def mounted(path, **more):
    return {"volumeMounts": [{"name": "data", "mountPath": path, **more}]}


CLAIM = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
EMPTY = [{"name": "data", "emptyDir": {}}]
STATE = {"env": env(TFINIT_STATE_DIR="/data/tfinit")}
READ_ONLY = {"securityContext": {"readOnlyRootFilesystem": True}}
LEASES = {"env": env(TFINIT_RECORDS="kubernetes")}
STOCK = {"image": "hashicorp/terraform:1.15", "resources": None}
PLAIN = {"command": ["tfinit", "terraform", "apply"]}
FROM_ANNOTATION = {"fieldRef": {"fieldPath": "metadata.annotations['grace']"}}

CASES = {
    "nothing wrong": (pod(), []),
    "no budget": (pod(PLAIN), ["no-budget"]),
    "an empty budget": (pod(PLAIN | {"env": env(TFINIT_GRACE="")}), ["no-budget"]),
    "the engine's own flag": (pod({"command": ["tfinit", "x", "--grace=1"]}), ["no-budget"]),
    "a budget out of sight": (pod(PLAIN | {"envFrom": [{"configMapRef": {}}]}), []),
    "a missing annotation": (
        pod(PLAIN | {"env": [{"name": "TFINIT_GRACE", "valueFrom": FROM_ANNOTATION}]}),
        ["no-budget"],
    ),
    "a bad budget": (pod(PLAIN | {"env": env(TFINIT_GRACE="soon")}), ["bad-budget"]),
    "past the default": (pod(PLAIN | {"env": env(TFINIT_GRACE="1m")}), ["budget-too-long"]),
    "a flag beats a variable": (pod({"env": env(TFINIT_GRACE="1h")}), ["overridden"]),
    "a flag that agrees": (pod({"env": env(TFINIT_GRACE="0.5m")}), []),
    "a reference in a variable": (pod(PLAIN | {"env": env(G="20", TFINIT_GRACE="$(G)s")}), []),
    "one out of sight": (pod(PLAIN | {"env": env(TFINIT_GRACE="$(G)"), "envFrom": [{}]}), []),
    "one to a later variable": (
        pod(PLAIN | {"env": env(TFINIT_GRACE="$(G)", G="9")}),
        ["bad-budget"],
    ),
    "a bad value": (pod({"env": env(TFINIT_RECORDS="leases")}), ["bad-setting"]),
    "a reserve of all the budget": (pod({"env": env(TFINIT_RESERVE="30")}), ["bad-setting"]),
    "time to finish": (pod({"env": env(TFINIT_FINISH="15s")}), []),
    "no time to finish": (pod({"env": env(TFINIT_FINISH="20s")}), ["finish-too-long"]),
    "none after a drain": (
        pod({"env": env(TFINIT_FINISH="10s", TFINIT_DRAIN="10s")}),
        ["finish-too-long"],
    ),
    "none before a hook": (
        pod({"env": env(TFINIT_FINISH="15s", TFINIT_HOOK="true")}),
        ["finish-too-long"],
    ),
    "a drain that makes room": (pod({"env": env(TFINIT_FINISH="9", TFINIT_FORWARD_FIRST="1")}), []),
    "leases with no token": (pod(LEASES, automountServiceAccountToken=False), ["no-token"]),
    "leases, and rescued state on no volume": (pod({"env": LEASES["env"] + STATE["env"]}), []),
    "a copy of the engine": (pod(STOCK | {"command": ["/bin/cp", "/bin/terraform", "/x"]}), []),
    "a validation": (pod(STOCK | {"command": ["sh", "-c", "tofu init; tofu validate"]}), []),
    "one by the entrypoint": (pod(STOCK | {"command": None, "args": ["fmt", "-check"]}), []),
    "an unknown subcommand": (pod({"command": ["terraform", "$(VERB)"]}), ["no-tfinit"]),
    "a script in a stock image": (pod({"image": "tofu", "command": ["/run.sh"]}), ["no-tfinit"]),
    "a reference": (
        pod({"command": ["tfinit", "--grace=$(G)", "x"], "env": env(G="1h")}),
        ["budget-too-long"],
    ),
    "past a short period": (pod(terminationGracePeriodSeconds=29), ["budget-too-long"]),
    "a quoted period": (pod(terminationGracePeriodSeconds="29"), ["budget-too-long"]),
    "a sleep": (pod(pre_stop("sleep", "5")), ["prestop-sleep"]),
    "a sleep in a shell": (pod(pre_stop("sh", "-c", "echo; sleep 5s")), ["prestop-sleep"]),
    "a sleep action": (
        pod({"lifecycle": {"preStop": {"sleep": {"seconds": 5}}}}),
        ["prestop-sleep"],
    ),
    "a sleep that fits": (pod(pre_stop("sleep", "5"), terminationGracePeriodSeconds=35), []),
    "a sleep after prestop": (pod(pre_stop("sh", "-c", "tfinit prestop; sleep 5")), []),
    "a shell before tfinit": (pod(shell("cd x && tfinit terraform apply")), ["shell-in-front"]),
    "a shell with exec": (pod(shell("terraform init # a\nexec tfinit terraform apply 2>&1")), []),
    "exec in a pipeline": (pod(shell("exec tfinit tofu apply | tee log")), ["shell-in-front"]),
    "a shell before the engine": (pod(shell("tofu apply; date")), ["no-tfinit", "shell-in-front"]),
    "a shell behind tini": (
        pod({"command": ["tini", "--", "bash", "-c", "terraform apply; :"]}),
        ["no-tfinit", "shell-in-front"],
    ),
    "a shell behind tfinit": (
        pod({"command": ["tfinit", "--grace=9", "sh", "-c", "tofu apply;:"]}),
        [],
    ),
    "a shell behind the entrypoint": (
        pod({"command": None, "args": ["sh", "-c", "tofu apply;:"], "env": env(TFINIT_GRACE="9")}),
        [],
    ),
    "a stock image": (pod({"image": "hashicorp/terraform:1.9", "command": None}), ["no-tfinit"]),
    "prestop alone": (pod({"command": ["server"]} | pre_stop("tfinit", "prestop")), ["no-budget"]),
    "fsGroup": (pod(mounted("/d"), securityContext={"fsGroup": 0}, volumes=CLAIM), ["fsgroup"]),
    "fsGroup with its policy": (
        pod(
            mounted("/d"),
            securityContext={"fsGroup": 1, "fsGroupChangePolicy": "OnRootMismatch"},
            volumes=CLAIM,
        ),
        [],
    ),
    "fsGroup on an emptyDir": (
        pod(mounted("/d"), securityContext={"fsGroup": 1}, volumes=EMPTY),
        [],
    ),
    "state on no volume": (pod(STATE), ["state-dir"]),
    "state on an emptyDir": (pod(STATE | mounted("/data"), volumes=EMPTY), ["state-dir"]),
    "state beside a claim": (pod(STATE | mounted("/dat"), volumes=CLAIM), ["state-dir"]),
    "state on a claim": (pod(STATE | mounted("/data/"), volumes=CLAIM), []),
    "state read-only": (pod(STATE | mounted("/data", readOnly=True), volumes=CLAIM), ["state-dir"]),
    "a read-only root": (pod(READ_ONLY), ["read-only-root"]),
    "a read-only root with /tmp": (pod(READ_ONLY | mounted("/tmp"), volumes=EMPTY), []),
    "no memory": (pod({"resources": None}), ["no-memory-request"]),
    "a limit is a request": (pod({"resources": {"limits": {"memory": 10**9}}}), []),
    "unrelated": (pod({"command": ["sh", "-c", "echo terraform"], "resources": None}), []),
    "a lookalike image": (pod({"image": "terraform-docs", "command": None, "resources": None}), []),
    "Terrakube": (pod({"image": "azbuilder/executor:2.29.0", "command": None}), ["no-tfinit"]),
    "a mirror of it": (
        pod({"image": "example.com:5000/azbuilder/executor@sha256:0a", "command": None}),
        ["no-tfinit"],
    ),
    "an agent": (pod({"image": "hashicorp/tfc-agent", "command": None}), ["no-tfinit"]),
    "another executor": (pod({"image": "example.com/kaniko/executor", "command": None}), []),
    "a misspelt variable": (pod({"env": env(TFINIT_STATEDIR="/data")}), ["unknown-variable"]),
    "one in a script": (pod(shell("TFINIT_SHEILD=1 exec tfinit x")), ["unknown-variable"]),
    "a Service's variable": (pod({"env": env(TFINIT_PORT="80")}), []),
    "two words in one item": (
        pod({"command": ["tfinit", "--grace=9", "--unlock never", "x"]}),
        ["bad-setting"],
    ),
    "a bad switch": (pod({"env": env(TFINIT_SHIELD="maybe")}), ["bad-setting"]),
    "a switch as YAML has it": (pod({"env": env(TFINIT_SHIELD=True)}), []),
    "state in a bucket": (pod({"env": env(TFINIT_STATE_DIR="s3://state")}), ["bad-setting"]),
    "values with quotes left in": (
        pod(
            PLAIN | mounted("/data") | {"env": env(TFINIT_GRACE="'9'", TFINIT_STATE_DIR='"/data"')},
            volumes=CLAIM,
        ),
        [],
    ),
    "state in the image's home": (pod({"env": env(TFINIT_STATE_DIR="$HOME/state")}), []),
    "state in a known home": (pod({"env": env(HOME="/h", TFINIT_STATE_DIR="~/s")}), ["state-dir"]),
    "a waiting sidecar": (
        pod({"command": None, "resources": None} | pre_stop("tfinit", "prestop", "--wait-only")),
        [],
    ),
}


@pytest.fixture
def rules(tmp_path):
    def rules(content):
        path = tmp_path / "manifest"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [finding["rule"] for finding in check.check_files([str(path)])[0]]

    return rules


@pytest.mark.parametrize("case", CASES)
def test_findings(rules, case):
    manifest, expected = CASES[case]
    assert rules(yaml.safe_dump(manifest)) == expected


def custom(api, kind, **spec):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": "runner"}, "spec": spec}


def argo(**template):
    return custom("argoproj.io/v1alpha1", "Workflow", templates=[{"name": "a", **template}])


def crossplane(package, **container):
    spec = {"containers": [{"name": "package-runtime", **MEMORY, **container}]}
    runtime = {"deploymentTemplate": {"spec": {"template": {"spec": spec}}}}
    provider = {"package": f"example.com/{package}:v1", "runtimeConfigRef": {"name": "runner"}}
    return [
        custom("pkg.crossplane.io/v1", "Provider", **provider),
        custom("pkg.crossplane.io/v1beta1", "DeploymentRuntimeConfig", **runtime),
    ]


MEMORY = {"resources": {"requests": {"memory": "1Gi"}}}
BARE = MEMORY | {"image": "tools", "command": ["terraform", "apply"]}
SLOW = BARE | {"command": ["tfinit", "--grace=5m", "terraform", "apply"]}
STEP = {
    "image": "tools",
    "script": "#!/bin/sh\nexec tofu apply",
    "computeResources": MEMORY["resources"],
}
SAFE = SLOW | {"command": ["tfinit", "--grace=9", "terraform", "apply"]}


def job(container=(), volumes=(), **spec):
    template = {"spec": pod(container, restartPolicy="Never", volumes=list(volumes))["spec"]}
    return [custom("batch/v1", "Job", template=template, **spec)]


ELSEWHERE = {
    "a Job, which retries by default": (job(), ["no-records"]),
    "one that does not": (job({"env": env(TFINIT_UNLOCK="own")}, backoffLimit=0), []),
    "one with Leases": (job(LEASES), []),
    "one with a volume": (job(STATE | mounted("/data"), CLAIM), []),
    "one whose home is a volume": (job(mounted("/home/runner"), CLAIM), []),
    "one whose home is an emptyDir": (job(mounted("/home/runner"), EMPTY), ["no-records"]),
    "one with settings out of sight": (job({"envFrom": [{}]}), []),
    "one that only plans": (job({"command": ["tfinit", "--grace=9", "--", "tofu", "plan"]}), []),
    "one that plans and applies": (
        job({"command": ["tfinit", "--grace=9", "--", "sh", "-c", "tofu plan; tofu apply"]}),
        ["no-records"],
    ),
    "one that always unlocks": (
        job({"env": LEASES["env"] + env(TFINIT_UNLOCK="own")}),
        ["unsafe-retry"],
    ),
    "a schedule": (
        [custom("batch/v1", "CronJob", jobTemplate={"spec": job(backoffLimit=0)[0]["spec"]})],
        ["no-records"],
    ),
    "Argo's retries": ([argo(container=SAFE, retryStrategy={"limit": "2"})], ["no-records"]),
    "tofu-controller's stock runner": (
        [custom("infra.contrib.fluxcd.io/v1alpha2", "Terraform")],
        ["no-tfinit", "no-memory-request"],
    ),
    "another system's Terraform": ([custom("example.com/v1", "Terraform")], []),
    "an Argo container": ([argo(container=BARE)], ["no-tfinit"]),
    "an Argo script": (
        [argo(script=BARE | {"command": ["bash"], "source": "exec tofu plan"})],
        ["no-tfinit"],
    ),
    "an Argo container set": ([argo(containerSet={"containers": [BARE]})], ["no-tfinit"]),
    "Argo's usual period": ([argo(container=SLOW)], ["budget-too-long"]),
    "Argo's patched period": (
        [argo(container=SLOW, podSpecPatch='{"terminationGracePeriodSeconds": 300}')],
        [],
    ),
    "a Tekton step": ([custom("tekton.dev/v1", "Task", steps=[STEP])], ["no-tfinit"]),
    "Crossplane's runtime": (crossplane("provider-terraform"), ["no-tfinit"]),
    "that with tfinit": (
        crossplane("provider-opentofu", env=env(TFINIT_GRACE="30")),
        ["no-records"],
    ),
    "another provider's": (crossplane("provider-helm"), []),
    "Crossplane's stock runtime": (
        [custom("pkg.crossplane.io/v1", "Provider", package="x/provider-terraform:v1")],
        ["no-tfinit", "no-memory-request"],
    ),
}


@pytest.mark.parametrize("case", ELSEWHERE)
def test_a_runner_is_found_wherever_it_is_declared(rules, case):
    documents, expected = ELSEWHERE[case]
    assert rules(yaml.safe_dump_all(documents)) == expected


def test_it_says_when_there_was_nothing_to_check(tfinit):
    done = tfinit("check", "-", input="kind: Service")
    assert (done.returncode, done.stdout.startswith("Nothing to check")) == (0, True)


def repeated(count):
    """Manifests that a careless reader takes the square of their size for."""
    names = [f"v{number}" for number in range(count)]
    mounts = {"volumeMounts": [{"name": name, "mountPath": "/m"} for name in names]}
    containers = [{"command": ["tfinit", "terraform", "apply"]}] * (count // 10)
    return {
        "objects": '{"kind": "Service"}' * count,
        "volumes": pod(
            mounts, securityContext={"fsGroup": 1}, volumes=[{"name": n} for n in names]
        ),
        "commands": pod(shell("tfinit status;" * (count // 4) + "tfinit x;" * (count // 4))),
        "variables": pod({"env": env(**dict.fromkeys(names, "$(v0)"))}),
        "pod's field": pod(automountServiceAccountToken="x" * 100 * count, containers=containers),
    }


@pytest.mark.parametrize("case", repeated(1))
def test_the_work_grows_in_step_with_the_input(rules, case):
    def steps(count):
        manifest, costs = repeated(count)[case], []
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)

        def note(frame, event, function):
            subject = getattr(function, "__self__", None) if event == "c_call" else None
            costs.append(1 + len(subject) // 10 if isinstance(subject, str) else 1)

        sys.setprofile(note)
        try:
            rules(text)
        finally:
            sys.setprofile(None)
        return sum(costs)

    assert steps(2000) < 5 * steps(500)


BAD = pod(PLAIN)
TEXT = yaml.safe_dump(BAD)
TEMPLATE = {"template": {"spec": pod(PLAIN | LEASES)["spec"]}}
SPELLINGS = {
    "json": json.dumps(BAD, indent="\t"),
    "json objects in a row": json.dumps(pod()) + "\n" + json.dumps(BAD),
    "crlf and a bom": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "utf-16": TEXT.encode("utf-16"),
    "a latin-1 comment": b"# caf\xe9\n" + TEXT.encode(),
    "helm's empty documents": f"---\n# Source: a\n---\n{TEXT}---\n\n...\n",
    "odd scalars": TEXT + "data: {a: =, b: 2024-13-45}\n",
    "anchors": f"base: &base {json.dumps(BAD['spec'])}\nkind: Pod\nspec:\n  <<: *base\n",
    "a list": json.dumps({"kind": "List", "items": [pod(), BAD, None]}),
    "a deployment": yaml.safe_dump({"kind": "Deployment", "spec": TEMPLATE}),
    "a cron job": yaml.safe_dump({"kind": "CronJob", "spec": {"jobTemplate": {"spec": TEMPLATE}}}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them_read_the_same(rules, spelling):
    assert rules(SPELLINGS[spelling]) == ["no-budget"]


def test_a_finding_names_the_place_the_consequence_and_the_fix(tfinit):
    done = tfinit("check", "-", input=TEXT)
    place, consequence, fix, *_ = done.stdout.splitlines()
    assert done.returncode == 1
    assert place.startswith("stdin: Pod/apply, container runner: ")
    assert "SIGKILL" in consequence
    assert "TFINIT_GRACE to 30s" in fix
    (finding,) = json.loads(tfinit("check", "--json", "-", input=TEXT).stdout)["findings"]
    assert (finding["object"], finding["rule"]) == ("Pod/apply", "no-budget")


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40)
)
REFUSED = {
    "broken": ("a: 1\n b: [", "line 2"),
    "a chart": ("a: {{ .Values.a }}\n{{- end }}", "helm template"),
    "empty": ("\n", "empty"),
    "tabs": ("a:\n\tb: 1", "tabs"),
    "a fence": ("```yaml\na: 1\n```", "Markdown"),
    "no-break spaces": ("a:\u00a01\nb: 2", "no-break"),
    "text": ("just words", "plain text"),
    "binary": ("a: \x01\x02", "not YAML"),
    "oversized": ("#" * (17 << 20), "larger than"),
    "deep json": ("[" * 200_000, "nest"),
    "deep yaml": ("a: " + "[" * 200_000, "nest"),
    "json past our depth": ("[" * 150 + "]" * 150, "nest"),
    "json with too many values": ("[" + "{}," * 2_100_000 + "{}]", "values"),
    "a long text, often": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 200}]", "aliases"),
    "references": (json.dumps(pod({"env": env(A="x" * 90_000), "args": ["$(A)" * 22_000]})), "$("),
    "a huge script": (json.dumps(pod(shell("x" * (2 << 20)))), "command line"),
    "a loop": ("a: &a [*a]", "aliases"),
    "a bomb": (BOMB, "aliases"),
    "a bad period": (yaml.safe_dump(pod(terminationGracePeriodSeconds="x")), "not a number"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_is_refused_in_one_line(tfinit, case):
    content, cause = REFUSED[case]
    done = tfinit("check", "-", input=content)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert cause in done.stderr


def test_a_missing_file_is_named(tfinit):
    assert "absent.yaml: No such file" in tfinit("check", "absent.yaml").stderr

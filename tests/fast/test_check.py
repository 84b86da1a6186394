"""`tfinit check`."""

import json
import sys

import pytest
import yaml

from tfinit.cli import check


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
    "a flag beats a variable": (pod({"env": env(TFINIT_GRACE="1h")}), []),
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


BAD = pod(PLAIN)
TEXT = yaml.safe_dump(BAD)
TEMPLATE = {"template": {"spec": BAD["spec"]}}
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


def test_without_the_extra_json_works_and_yaml_says_what_to_install(rules, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert rules(json.dumps(BAD)) == ["no-budget"]
    with pytest.raises(ValueError, match="PyYAML"):
        rules(TEXT)

"""What Kubernetes proves of a run's death, and what a state is called."""

import re
from pathlib import Path
from typing import get_args

import pytest

from tfinit import backends
from tfinit.backends.access import Access
from tfinit.core.codes import Code
from tfinit.core.liveness import LEASE, LifeFile, Signs, judge, source
from tfinit.core.pod import Pod, PodSigns, replaces
from tfinit.core.process import Place, Process
from tfinit.core.run import Record, Run
from tfinit.journal import entries as journal
from tfinit.journal.entries import Journal, Step

POD = Pod("cluster", "space", "runner", "uid", "main", "start")
UNDER_TOKEN = backends.of("kubernetes", {}, {"login": "pod"})
ROWS = {
    "a restart": (PodSigns(POD._replace(start="next")), None, 1, "dead"),
    "a sidecar": (PodSigns(POD._replace(container="side", start="x")), None, 99, "unsure"),
    "another pod": (PodSigns(POD._replace(uid="x", start="x")), None, 99, "unsure"),
    "terminated": (PodSigns(ended=((90, 200),)), None, 1, "dead"),
    "an earlier container terminated": (PodSigns(ended=((10, 100),)), None, 99, "unsure"),
    "deleted, with another login": (PodSigns(gone_for=999), None, 999, "unsure"),
    "deleted, and its token has lapsed": (PodSigns(gone_for=20), UNDER_TOKEN, 30, "dead"),
    "long silent, but only just deleted": (PodSigns(gone_for=5), UNDER_TOKEN, 999, "unsure"),
    "deleted, but lately heard": (PodSigns(gone_for=99), UNDER_TOKEN, 20, "unsure"),
    "silent, and not known to be deleted": (PodSigns(), UNDER_TOKEN, 999, "unsure"),
    "between two heartbeats": (PodSigns(), None, 12, "live"),
}


@pytest.mark.parametrize(("pod", "backend", "silence", "condition"), ROWS.values(), ids=list(ROWS))
def test_proof_of_death(pod, backend, silence, condition):
    run = Run(7, 0, "tofu", "apply", 100.0, True, backend=backend, seen_holding=101.0, lock_id="id")
    record = Record(run, Process(1, 0), Place("", "boot", "pid:[1]"), LEASE, pod=POD)
    lease = LifeFile(LEASE, None, False, 2000 - silence, silence)
    signs = Signs(Place("", "boot", "pid:[2]"), 2000, 0, "gone", "gone", lease, pod)
    assert (judge(record, signs).condition, source(record, signs)) == (condition, "moved record")


def test_only_the_same_name_in_the_same_cluster_is_a_replacement():
    new = POD._replace(uid="new")
    others = [POD, *(new._replace(**{name: "x"}) for name in ("cluster", "namespace", "name"))]
    assert replaces(new, POD)
    assert not any(replaces(other, POD) for other in others)


def test_a_long_journal_keeps_what_is_under_way_and_the_newest_and_has_a_gap():
    done = [Step(f"a.b[{number}]", "create", True, "x" * 50) for number in range(5000)]
    data = journal.bounded(Journal((Step("a.first", "create"), *done)), 10_000)
    kept = journal.decode(data)
    assert (len(data) < 10_100, kept.marks) == (True, {"gap"})
    assert {Step("a.first", "create"), done[-1]} < set(kept.steps)


@pytest.mark.parametrize(
    ("kind", "settings", "workspace", "address"),
    [
        ("s3", {"bucket": "b", "key": "k", "secret_key": "secret"}, "default", "s3://b/k"),
        ("s3", {"bucket": "b", "key": "k"}, "blue", "s3://b/env:/blue/k"),
        ("gcs", {"bucket": "b", "prefix": "p/"}, "default", "gs://b/p/default.tfstate"),
        ("kubernetes", {"secret_suffix": "s"}, "w", "kubernetes://default/tfstate-w-s"),
        ("consul", {"path": "p"}, "w", "consul://p-env:w"),
        ("http", {"address": "https://me:secret@h/s?t=secret"}, "default", "https://h/s?..."),
        ("pg", {"conn_str": "postgres://me:secret@h/db", "schema_name": "s"}, "w", "pg://h/db/s/w"),
        (
            "pg",
            {"conn_str": "host=h password='a host=secret'", "schema_name": "s"},
            "w",
            "pg://s/w",
        ),
        (
            "cloud",
            {"organization": "o", "hostname": "h", "workspaces": {"name": "n"}},
            "n",
            "remote://h/o/n",
        ),
        ("local", {"path": "../s"}, "default", "file:///a/s"),
    ],
)
def test_a_states_address_has_no_secret(kind, settings, workspace, address):
    found = backends.named(kind).fingerprint_of(Access("tofu", {}, kind, settings))
    backend = backends.of(kind, settings, found)
    run = Run(1, 0, "tofu", "plan", 0, directory="/a/b", workspace=workspace, backend=backend)
    assert run.state_address == address


def test_the_reference_has_each_code_of_the_log_and_no_other():
    text = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    rows = re.findall(
        r"(?m)^\| (`.*?`) \|", text.partition("| `code` | It means")[2].partition("\n\n")[0]
    )
    assert sorted(re.findall(r"\w+", " ".join(rows))) == sorted(get_args(Code))

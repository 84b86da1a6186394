"""The journal against the truth, with the real AWS provider. ``make kills`` runs a hundred."""

import pytest

from lab import servers
from tools.kills import Trial, play

pytestmark = pytest.mark.only_from("all")


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "trial",
    [
        Trial("terraform", "colour", False, "container", 20, 0.1),
        Trial("tofu", "json", True, "engine", 8, 0.3),
        Trial("tofu", "plain", False, "container", 9, 0.0),
    ],
    ids=lambda trial: "-".join(map(str, trial)),
)
def test_every_untracked_object_is_named_and_its_import_leads_to_a_clean_plan(server, minio, trial):
    counts, mistakes = play(trial, minio, server(servers.Moto))
    assert mistakes == []
    assert counts["replaced" if trial.replaces else "created"] >= trial.after

"""A kill, its repair and the retry, judged by what moto holds. ``make kills`` runs a hundred."""

import pytest

from lab import servers
from tools.kills import UPLOADING, Trial, play

pytestmark = pytest.mark.only_from("all")

# Each trial, and the least number of objects that it leaves to import.
TRIALS = {
    "after-the-last-create": (Trial(0, "terraform", "colour", "container", UPLOADING), 6),
    "saved-plan": (Trial(1, "tofu", "json", "engine", 7, 0.2, saved_plan=True), 3),
    "saved-in-mid-run": (Trial(2, "tofu", "plain", "container", 9, stalls=4), 0),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("trial", "lost"), TRIALS.values(), ids=TRIALS)
def test_after_a_repair_the_retry_converges_and_destroys_nothing_unannounced(
    server, minio, trial, lost
):
    counts, mistakes = play(trial, minio, server(servers.Moto))
    assert mistakes == []
    assert counts["Objects", "imported"] >= lost
    assert counts["Kills", "after a save"] or not trial.stalls

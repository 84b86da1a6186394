"""Run records that are torn, newer or older."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("", "torn"), ('{"version": 1, "run": {"pi', "torn"), ('{"version": 3}', "newer tfinit")],
)
def test_a_record_that_cannot_be_read_is_reported_and_kept(tfinit, tmp_path, content, complaint):
    record = tmp_path / "state/runs/abc-1-1.json"
    record.parent.mkdir(parents=True)
    record.write_text(content)
    for arguments, code in ((["recover"], 1), (["status"], 0), (["sh", "-c", "exit 4"], 4)):
        done = tfinit("--state-dir=state", *arguments)
        assert (done.returncode, complaint in done.stdout + done.stderr) == (code, True)
    assert record.read_text() == content


def test_a_record_in_each_format_opens(tfinit, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "records", tmp_path / "runs")
    runs = json.loads(tfinit("status", "--json", "--state-dir=.").stdout)["runs"]
    found = [(run["operation"], run["backend"], run["workspace"]) for run in runs]
    assert found == [("apply", "s3", "default")] * 3

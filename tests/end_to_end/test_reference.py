"""The reference describes what a real run reports."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_reference_has_every_field_of_the_report(site):
    site.supervise().holding().signal().wait()
    reference = (ROOT / "docs/reference.md").read_text()
    for field in (*site.report(), *site.verdict(), *site.verdict()["times"]):
        assert f"`{field}`" in reference

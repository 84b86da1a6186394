"""The manual's links lead somewhere, and its pod passes `tfinit check`."""

import re
import subprocess
from pathlib import Path

import pytest

from lab.sites import TFINIT

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_manuals_pod_has_no_findings():
    pod = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/setup.md").read_text())[1]
    done = subprocess.run([TFINIT, "check", "-"], input=pod, capture_output=True, text=True)
    assert (done.returncode, "or tfinit: 1." in done.stdout) == (0, True), done.stdout


def test_the_reference_has_every_rule_of_check():
    source = "".join(path.read_text() for path in ROOT.glob("src/tfinit/check/*.py"))
    rules = set(re.findall(r'Problem\(\s*"([a-z-]+)"', source))
    reference = (ROOT / "docs/reference.md").read_text()
    assert len(rules) > 20 and [rule for rule in rules if f"`{rule}`" not in reference] == []

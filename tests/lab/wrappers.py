"""Command lines that put an engine behind the usual kinds of parent."""

import sys
from pathlib import Path

from lab.sites import APPLY
from lab.tools import tool

SCRIPT = '"$ENGINE" apply -auto-approve -no-color'


def shell(script=SCRIPT + "; echo done"):
    return ["sh", "-c", script]


def controller(site, on_term, engine=None):
    parent = Path(__file__).with_name("controller.py")
    return [sys.executable, "-I", "-S", parent, on_term, engine or site.engine, *APPLY]


def terragrunt(site):
    """With a source, so that the engine runs in Terragrunt's cache directory."""
    unit = site.root / "unit"
    unit.mkdir()
    (unit / "terragrunt.hcl").write_text(f'terraform {{\n source = "{site.folder}"\n}}\n')
    site.env |= {"TG_TF_PATH": site.engine, "TG_WORKING_DIR": str(unit)}
    site.env |= {"TG_NON_INTERACTIVE": "true", "TG_TF_FORWARD_STDOUT": "true"}
    return [tool("terragrunt"), *APPLY]


WITNESS = [sys.executable, "-I", "-S", Path(__file__).with_name("witness.py")]

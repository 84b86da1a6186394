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


def setup_action(site):
    """As GitHub's setup actions leave it: the engine is renamed, and Node takes its name."""
    real = site.link_engine(f"{site.name}-bin")
    wrapper = Path(real).with_name(site.name)
    wrapper.write_text(f"""#!{tool("node")}
const child = require("child_process").spawn("{real}", process.argv.slice(2));
child.stdout.pipe(process.stdout);
child.stderr.pipe(process.stderr);
child.on("close", code => process.exitCode = code === 0 || code === 2 ? 0 : 1);
""")
    wrapper.chmod(0o755)
    return str(wrapper)


WITNESS = [sys.executable, "-I", "-S", Path(__file__).with_name("witness.py")]


def caller(manner, engine, *arguments):
    parent = Path(__file__).with_name("caller.py")
    return [sys.executable, "-I", "-S", parent, manner, engine, *(arguments or APPLY)]


def version_manager(site):
    """In tfenv's manner: a script by the engine's name picks a version, and executes it."""
    script = site.root / "tfenv" / site.name
    script.parent.mkdir()
    script.with_name("version").write_text(site.link_engine(site.name))
    script.write_text('#!/usr/bin/env bash\nexec "$(cat "${0%/*}/version")" "$@"\n')
    script.chmod(0o755)
    return str(script)


def script(site, text):
    """A bash script under the engine's name."""
    (path := site.root / "wrapper" / site.name).parent.mkdir()
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)
    return str(path)

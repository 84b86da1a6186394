"""Finding the directory in which a run's state can be mended, and what its files say."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from tfinit.backends import identity, workdir
from tfinit.backends.access import Access, Located
from tfinit.core.invocation import Invocation
from tfinit.core.run import Run
from tfinit.engines import names
from tfinit.engines.directory import locate_here
from tfinit.shield import lookup
from tfinit.system import attempt

CACHE, UNIT = ".terragrunt-cache", "terragrunt.hcl"
_READ_UNASKED = r"(^terraform|\.auto)\.tfvars(\.json)?$"
MOST_FOLDERS = 20_000  # that are searched for Terragrunt's units, in case we are started in /


def find(run: Run, environ: Mapping[str, str], is_trusted: bool, selects: bool) -> Located | None:
    """Our own directory, or one below it: the run's, or that of a unit of Terragrunt's.

    With ``selects``, the run's workspace takes the place of the one that is selected there.
    """
    if selects:
        environ = {name: one for name, one in environ.items() if name != "TF_WORKSPACE"}
        environ |= {"TF_WORKSPACE": run.workspace} if run.engine != run.program else {}
    here, theirs = os.getcwd(), os.path.normpath(run.directory or "")
    below = [theirs] if theirs.startswith(here.rstrip("/") + "/") else []
    data_dirs = [environ.get("TF_DATA_DIR"), *[run.data_dir] * is_trusted]

    def folders() -> Iterator[str]:
        yield from (here, *below)
        yield from units(here)

    for folder in folders():
        for data_dir in dict.fromkeys(data_dirs):
            own = _locate(run, folder, data_dir, environ, is_trusted)
            if own.access and identity.is_same_state(run, own) and is_initialised(folder, data_dir):
                return own
    return None


def is_initialised(folder: str, data_dir: str | None) -> bool:
    """A local state with no provider needs no init."""
    signs = [data_dir or ".terraform", "terraform.tfstate", "terraform.tfstate.d"]
    has_files = any(os.path.exists(os.path.join(folder, name)) for name in signs)
    declares_backend = r'\b(backend\s+"?\w+"?|cloud)\s*\{|"(backend|cloud)"\s*:'
    texts = list(_configuration(folder))
    return bool(texts) and (has_files or not any(re.search(declares_backend, it) for it in texts))


def has_selected_workspace(folder: str, environ: Mapping[str, str]) -> bool:
    path = workdir.data_path(folder, environ.get("TF_DATA_DIR"), "environment")
    return bool(environ.get("TF_WORKSPACE")) or os.path.exists(path)


def unit_of(folder: str) -> str | None:
    """Where Terragrunt has to be run, to give an engine in that folder its inputs."""
    unit, in_cache, _ = folder.partition(f"/{CACHE}/")
    is_copy = not in_cache and os.path.exists(os.path.join(folder, ".terragrunt-module-manifest"))
    return unit if os.path.isfile(os.path.join(unit, UNIT)) and not is_copy else None


def is_encrypted(folder: str, environ: Mapping[str, str]) -> bool:
    blocks = (re.search(r'\bencryption\s*\{|"encryption"\s*:', it) for it in _configuration(folder))
    return bool(environ.get("TF_ENCRYPTION")) or any(blocks)


def unset_among(names: Sequence[str], folder: str, access: Access) -> list[str]:
    """The variables that nothing here gives a value."""
    files = (it for it in attempt(os.listdir, folder) or () if re.search(_READ_UNASKED, it))
    texts = [workdir.text_of(os.path.join(folder, name)) for name in files]
    texts += [one.text for one in access.variables]
    texts += [name.removeprefix("TF_VAR_") + "=" for name in access.environ if "TF_VAR_" in name]
    given = {name for text in texts for name in re.findall(r'([\w-]+)"?\s*[=:]', text)}
    return [name for name in names if name not in given]


def mentions_retaining(folder: str, data_dir: str | None) -> bool:
    """Whether any module has `destroy = false`."""
    folders = [folder]
    with suppress(ValueError, LookupError, TypeError):
        listed = workdir.text_of(workdir.data_path(folder, data_dir, "modules", "modules.json"))
        folders += [os.path.join(folder, module["Dir"]) for module in json.loads(listed)["Modules"]]
    texts = (text for one in folders for text in _configuration(one))
    return any(re.search(r'(?<!\w)destroy"?\s*[=:]\s*"?false', text) for text in texts)


def _configuration(folder: str) -> Iterator[str]:
    for name in attempt(os.listdir, folder) or ():
        if re.search(r"\.(tf|tofu)(\.json)?$", name):
            yield workdir.text_of(os.path.join(folder, name))


def _locate(
    run: Run, folder: str, data_dir: str | None, environ: Mapping[str, str], is_trusted: bool
) -> Located:
    env = {name: one for name, one in environ.items() if name != "TF_DATA_DIR"}
    env |= {"TF_DATA_DIR": data_dir} if data_dir else {}
    program = run.executable if is_trusted and names.family(run.executable) else ""
    if not (program and shutil.which(program)):
        program = lookup.on_path(run.program, env) or run.program
    return locate_here(program, Invocation("plan", folder, locking=True), env)


@cache
def units(root: str) -> list[str]:
    """The newest come first, since a unit gets a new folder whenever its source changes."""
    found = {}
    for folder, inside, files in islice(os.walk(root), MOST_FOLDERS):
        if ".terraform" in inside and (UNIT in files or f"/{CACHE}/" in folder):
            found[folder] = attempt(os.path.getmtime, os.path.join(folder, ".terraform")) or 0
        inside[:] = [name for name in inside if name == CACHE or not name.startswith(".")]
    return sorted(found, key=found.__getitem__, reverse=True)

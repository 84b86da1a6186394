"""Imports point one way, and each feature lives in one place."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tfinit.core.reasons import Why
from tfinit.outputs.wording import WORDS

SOURCE = Path(__file__).parents[2] / "src/tfinit"
# Each package may import those in the layers before its own.
LAYERS = [
    *({name} for name in ["core", "system", "backends", "records", "journal", "engines"]),
    {"shield", "outputs"},
    {"locks", "check"},
    {"init", "repair"},
    {"cli"},
]
# What would let a rule look at the world.
IMPURE = {"time", "subprocess", "socket", "select", "psutil", "shutil", "pathlib", "random"}


def imports(path):
    """Also those inside functions, and those for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def wrong_imports(package, names):
    layer = next(number for number, packages in enumerate(LAYERS) if package in packages)
    allowed = {package, "__version__"}.union(*LAYERS[:layer])
    return [
        name for name in names if name.startswith("tfinit.") and name.split(".")[1] not in allowed
    ]


def module_graph():
    files = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    return {
        module: {
            found
            for name in imports(path)
            for found in (name, name.rpartition(".")[0])
            if found in files
        }
        for module, path in files.items()
    }


def test_every_package_has_a_layer_and_no_module_lies_loose():
    found = {path.name for path in SOURCE.iterdir() if path.name != "__pycache__"}
    assert found == {"__init__.py", "__main__.py", "py.typed"}.union(*LAYERS)


@pytest.mark.parametrize("package", sorted(set().union(*LAYERS)))
def test_a_package_imports_only_earlier_layers(package):
    for path in (SOURCE / package).glob("*.py"):
        assert wrong_imports(package, imports(path)) == [], path


def test_the_check_can_fail():
    names = ["tfinit.core.run.Run", "tfinit.check.rules", "tfinit.cli.main"]
    assert wrong_imports("locks", names) == names[1:]


def test_no_modules_form_a_ring():
    assert list(graphlib.TopologicalSorter(module_graph()).static_order())


def test_the_core_has_no_clock_and_no_files():
    for path in (SOURCE / "core").glob("*.py"):
        assert not IMPURE & {name.split(".")[0] for name in imports(path)}, path
        assert "open(" not in path.read_text(), path


def files_with(pattern):
    found = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {str(path.relative_to(SOURCE)) for path in found}


def test_a_locks_id_crosses_at_most_ten_files():
    assert 1 <= len(files_with(r"\block_id\b")) <= 10


def test_only_the_journals_folder_knows_its_lines():
    assert {name.partition("/")[0] for name in files_with(r"\b(Step|Mark)\b")} == {"journal"}


def test_no_backend_is_named_outside_its_folder():
    named = files_with(r"""["'](s3|gcs|azurerm|consul|oss|cos|oci|pg|remote|cloud|local)["']""")
    assert {name.partition("/")[0] for name in named} == {"backends"}


def test_a_new_backend_is_one_file(tmp_path):
    shutil.copytree(SOURCE, tmp_path / "tfinit")
    (tmp_path / "tfinit/backends/vault.py").write_text(
        "from tfinit.backends.base import Kind\nclass Vault(Kind):\n    identity = 'mount'\n"
    )
    code = """if True:
        from tfinit import backends
        from tfinit.core.run import Run
        backend = backends.of("vault", {"mount": "m", "token": "secret"})
        run = Run(1, 1, "tofu", "apply", 0, True, backend=backend)
        client = backends.client_for(run, backends.Access("tofu", {}, "vault", {}))
        print(backend.settings, backend.keeps_locks, client.manual(client.prober))
    """
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said == "{'mount': 'm'} True TF_WORKSPACE=default tofu force-unlock LOCK_ID\n"


def test_every_reason_has_words_and_is_given_somewhere():
    assert set(WORDS) == set(Why)
    for why in Why:
        assert files_with(rf"Why\.{why.name}\b") - {"outputs/wording.py"}, why

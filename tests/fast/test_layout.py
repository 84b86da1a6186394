"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src/tfinit"
# Each package may import those in the layers before its own.
LAYERS = [
    {"core"},
    {"system"},
    {"terraform"},
    {"records"},
    {"locks", "watch", "outputs"},
    {"supervisor"},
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
    names = ["tfinit.core.run.Run", "tfinit.engines.tracker", "tfinit.cli.options"]
    assert wrong_imports("locks", names) == names[1:]


def test_no_modules_form_a_ring():
    assert list(graphlib.TopologicalSorter(module_graph()).static_order())


def test_the_core_has_no_clock_and_no_files():
    for path in (SOURCE / "core").glob("*.py"):
        assert not IMPURE & {name.split(".")[0] for name in imports(path)}, path
        assert "open(" not in path.read_text(), path

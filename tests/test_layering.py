"""Static checks of the dependencies between modules. Lazy and function-level imports count."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORY = ROOT / "src"
ALLOWED_UPWARD_IMPORTS = {("leaflift.models.model", "compiler")}  # for `Model.to_sql`


def get_module_name(path):
    parts = path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


PATHS = {get_module_name(path): path for path in (SOURCE_DIRECTORY / "leaflift").rglob("*.py")}


def get_package_name(module):
    """Return `store` for `leaflift.store.runs`, and an empty string for `leaflift`."""
    return "".join(module.split(".")[1:2])


def list_imports(nodes):
    """Yield the Leaflift module that each imported name among `nodes` is, or comes from."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"relative import of {node.module}"
            for alias in node.names if node.module in PATHS else ():
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in PATHS else node.module


@pytest.fixture(scope="module")
def nodes_by_module():
    return {name: list(ast.walk(ast.parse(path.read_bytes()))) for name, path in PATHS.items()}


@pytest.fixture(scope="module")
def import_graph(nodes_by_module):
    return {name: set(list_imports(nodes)) for name, nodes in nodes_by_module.items()}


def test_lazy_and_function_level_imports_are_detected():
    source = "lazy from leaflift import names\ndef f():\n    from leaflift.errors import DataError"
    assert set(list_imports(ast.walk(ast.parse(source)))) == {"leaflift.names", "leaflift.errors"}


def test_modules_have_no_import_cycle(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) == set(PATHS)  # or CycleError


def test_packages_follow_the_layout_table(import_graph):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## Layout")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    layers = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    layers |= {"": len(rows), "__main__": len(rows)}  # the entry points
    assert set(map(get_package_name, PATHS)) - set(layers) == set()
    upward_imports = {
        (module, package)
        for module, imports in import_graph.items()
        for package in map(get_package_name, imports)
        if layers[package] > layers[get_package_name(module)]
    }
    assert upward_imports == ALLOWED_UPWARD_IMPORTS


def test_optimization_imports_only_errors(import_graph):
    modules = [name for name in PATHS if get_package_name(name) == "optimization"]
    assert modules
    packages = {get_package_name(name) for module in modules for name in import_graph[module]}
    assert packages <= {"optimization", "errors"}


def test_source_calls_neither_locals_nor_id(nodes_by_module):
    calls = [
        (module, node.lineno)
        for module, nodes in nodes_by_module.items()
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("locals", "id")
    ]
    assert calls == []

"""The layers of docs/architecture.md, as the source keeps them."""

import ast
import graphlib
from pathlib import Path

import pytest

import gdfast
from gdfast import backends

ROOT = Path(gdfast.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in ROOT.rglob("*.py")
}
SOLVERS = [name for name in MODULES if name.startswith("gdfast.solvers")]
#: From the top down. A layer imports only from itself and those after it.
LAYERS = ["estimators", "loading", "solvers", "backends", "kernels", "jit"]
#: Compiled steps on a solver's own numbers, which never see a `Rows`.
ROWLESS_KERNELS = {f"gdfast.kernels.{name}" for name in ("coordinates", "givens", "stepping")}


def imports(name):
    """gdfast's modules that it imports anywhere, be it only for types."""
    found = set()
    for node in ast.walk(MODULES[name]):
        if isinstance(node, ast.ImportFrom):
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {part if part in MODULES else node.module for part in parts}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & set(MODULES)


def layer(name):
    package = [*name.split("."), None][1]
    return LAYERS.index(package) if package in LAYERS else None


def test_no_import_closes_a_cycle():
    assert len(list(graphlib.TopologicalSorter({n: imports(n) for n in MODULES}).static_order()))


def test_imports_run_down_the_layers():
    upwards = [
        (name, other)
        for name in MODULES
        for other in imports(name)
        if None not in (layer(name), layer(other)) and layer(other) < layer(name)
    ]
    assert not upwards


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_see_rows_only_through_the_interface(name):
    allowed = {"gdfast.backends", *(f"gdfast.backends.{each}" for each in backends.__all__)}
    below = {other for other in imports(name) if (layer(other) or 0) > layer(name)}
    assert below <= allowed | ROWLESS_KERNELS
    used = {node.attr for node in ast.walk(MODULES[name]) if isinstance(node, ast.Attribute)}
    assert not used & {"matrix", "layout", "responses", "_n_passes"}

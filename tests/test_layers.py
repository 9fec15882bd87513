"""Imports point down. Late ones count too, so none can hide a cycle."""

import ast
import graphlib
import importlib.util

from tests.support import ROOT

# From the bottom. A module may import its own layer and those below.
LAYERS = [
    ["packedarray_kernels"],
    [
        "packedarray._version",
        "packedarray._extras",
        "packedarray._dtypes",
        "packedarray._named_dtypes",
        "packedarray._layout",
    ],
    ["packedarray._device"],
    ["packedarray._ops"],
    ["packedarray._numpy", "packedarray._flags", "packedarray._methods", "packedarray._hooks", "packedarray.atomic"],
    ["packedarray._array"],
    ["packedarray._creation", "packedarray._functions", "packedarray._numba"],
    ["packedarray._files", "packedarray._dask", "packedarray._bench"],
    ["packedarray"],
]


def _modules():
    for base, package in [(ROOT, "packedarray"), (ROOT / "kernels", "packedarray_kernels")]:
        for path in (base / package).rglob("*.py"):
            yield ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"), path


MODULES = dict(_modules())


def imports_of(name):
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{a.name}" if f"{base}.{a.name}" in MODULES else base for a in node.names)


GRAPH = {name: set(imports_of(name)) & MODULES.keys() for name in MODULES}


def layer_of(name):
    return next(k for k, layer in enumerate(LAYERS) if any(f"{name}.".startswith(f"{prefix}.") for prefix in layer))


def test_imports_point_down():
    assert "packedarray._ops.transfer" in GRAPH["packedarray._array"]
    assert [(name, used) for name in GRAPH for used in GRAPH[name] if layer_of(used) > layer_of(name)] == []


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == MODULES.keys()


def test_the_kernels_folder_is_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()

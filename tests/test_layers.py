"""Each layer of the source uses only those below it; docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

NATIVE = {
    "core": set(),
    "math": {"core"},
    "cpu": {"core", "math"},
    "cuda": {"core", "math"},
    "bindings": {"core", "math", "cpu", "cuda"},
}
# Each may import only from the lines above it. The adapters may also use each other.
PYTHON = [
    {"_torch", "_native"},
    {"_ops"},
    {"functional"},
    {"_modules"},
    {"_graphs"},
    {"_stacking"},
    {"nn"},
    {"_optim"},
    {"torchrl", "benchmarl", "compiler", "_capture", "_accelerate", "_explain", "__init__"},
    {"train", "__main__"},
]
RANKS = {layer: rank for rank, layers in enumerate(PYTHON) for layer in layers}
ADAPTERS = RANKS["torchrl"]
SOURCES = sorted((ROOT / "marlx").rglob("*.py"))


def layer_of(path):
    return path.relative_to(ROOT / "marlx").parts[0].removesuffix(".py")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", NATIVE)
def test_native_layers(layer):
    text = "".join(path.read_text() for path in (ROOT / "csrc" / layer).iterdir())
    assert set(re.findall(r'#include "(\w+)/', text)) <= NATIVE[layer] | {layer}
    assert (layer == "bindings") == bool(re.search(r"#include .(pybind11|Python|torch|ATen)", text))


def test_python_layers():
    for path in SOURCES:
        layer = layer_of(path)
        rank = RANKS[layer]
        for package, *inner in (name.split(".") for name in imports_of(path)):
            if package == "marlx" and inner:
                assert RANKS.get(inner[0], ADAPTERS) <= rank, f"{path} imports {inner[0]}"
                assert layer == "_ops" or not {"_native", "extension"} & set(inner), path
            assert rank >= ADAPTERS or package not in ("torchrl", "tensordict", "benchmarl"), path


def test_a_folder_is_used_through_its_init_alone():
    for path in SOURCES:
        for package, *inner in (name.split(".") for name in imports_of(path)):
            if package == "marlx" and len(inner) > 1 and inner[0] not in (layer_of(path), "train"):
                is_file = (ROOT / "marlx" / inner[0] / f"{inner[1]}.py").exists()
                is_private = inner[1].startswith("_") or (is_file and len(inner) > 2)
                assert not is_private, f"{path} imports {'.'.join(inner)}"


def test_torchs_private_names_stand_in_one_module():
    for path in SOURCES:
        nodes = ast.walk(ast.parse(path.read_text()))
        used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        for name in (*imports_of(path), *used):
            is_private = re.match(r"torch(\.\w+)*\._[a-zA-Z]", name)
            assert not is_private or layer_of(path) == "_torch", f"{path} uses {name}"

"""The tensors of a module, by dotted name."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# Tensors that stand in for a module's own: by name, and nested like its children.
Tree = Mapping[str, Any]

# On a module with stacked tensors: their names, as tensordict turns parameters into attributes.
STACKED_NAMES = "_marlx_stacked_names"


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by dotted name. A tied tensor is listed once per layer that has it."""
    return {
        dotted(path, name): tensor
        for path, layer in module.named_modules()
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None
    }


def tensor_attributes(module: nn.Module) -> dict[str, Tensor]:
    """Tensors that are plain attributes, by dotted name."""
    return {
        dotted(path, name): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }


def gather(module: nn.Module, tree: Tree | None = None) -> dict[str, Tensor]:
    """The tensors of ``module`` by dotted name, as swapped in now. ``tree`` overrides them."""
    tensors = {}
    for path, layer in module.named_modules():
        for name in (*layer.__dict__.get(STACKED_NAMES, ()), *layer._parameters, *layer._buffers):
            if (tensor := getattr(layer, name, None)) is not None:
                tensors[dotted(path, name)] = tensor
    return tensors if tree is None else {**tensors, **flatten(tree)}


def flatten(tree: Tree, prefix: str = "") -> dict[str, Tensor]:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Tensor):
            flat[prefix + name] = value
        else:
            flat.update(flatten(value, f"{prefix}{name}."))
    return flat


def owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The layer that holds the tensor with the dotted ``name``, and what it calls it."""
    *path, last = name.split(".")
    for part in path:
        module = module._modules[part]  # type: ignore[assignment]
    return module, last


def is_buffer(module: nn.Module, name: str) -> bool:
    layer, last = owner(module, name)
    return last in layer._buffers

"""What Dynamo knows about the value of a node. Inside vmap, shapes are those of one sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from marlx import _torch

type Size = int | SymInt

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def vmap_levels(tensor: Tensor) -> tuple[Tensor, list[tuple[int, int]]]:
    """The tensor in memory, and the level and axis of each vmap around it, the innermost first."""
    private, levels = _torch.graphs(), []
    while private.is_batched(tensor):
        levels.append((private.level_of(tensor), private.batch_dim_of(tensor)))
        tensor = private.unwrapped(tensor)
    return tensor, levels


def in_memory(node: Any) -> Tensor | None:
    """The node's tensor outside all vmaps. None for subclasses, and under other transforms."""
    if not isinstance(example(node), Tensor):
        return None
    tensor = vmap_levels(example(node))[0]
    is_plain = type(tensor) is _torch.context.FakeTensor and tensor.layout == torch.strided
    return tensor if is_plain else None


def storage_of(node: Any) -> int | None:
    """Equal for nodes whose tensors share memory."""
    tensor = in_memory(node)
    return None if tensor is None else StorageWeakRef(tensor.untyped_storage()).cdata


def shares_memory(node: Node, other: Node) -> bool:
    if isinstance(example(node), Tensor) and example(node) is example(other):
        return True
    return (storage := storage_of(node)) is not None and storage == storage_of(other)


def suits_kernels(node: Any) -> bool:
    tensor = in_memory(node)
    return tensor is not None and tensor.dtype in _FLOATS and (tensor.is_cpu or tensor.is_cuda)


def has_tensors(node: Node) -> bool:
    value = example(node)
    parts = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(part, Tensor) for part in parts)


def needs_gradient(node: Node) -> bool:
    tensor = in_memory(node)
    return tensor is None or tensor.requires_grad


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(example(node).shape)


def same_size(a: Size, b: Size) -> bool:
    """Whether they are equal for all inputs that the graph takes. Adds no guard."""
    return statically_known_true(a == b)


def has_shape(node: Node, sizes: Sequence[Size]) -> bool:
    return len(shape(node)) == len(sizes) and all(map(same_size, shape(node), sizes))


def known_size(size: Size) -> Any:
    """A number or an expression, which `==` compares without adding a guard."""
    return size.node.expr if isinstance(size, SymInt) else size


def traced_size(size: Size) -> float:
    """The size in the traced call, or infinity if it depends on data. Adds no guard."""
    hint: Any = size.node.hint if isinstance(size, SymInt) else size
    return float("inf") if hint is None else hint


def constant(argument: Any) -> float | None:
    """A number that is fixed at compile time; None for a tensor or a number read from one.

    Under dynamic=True a module's float attributes are symbols: a guard fixes those. A stack reads
    its graph when Dynamo has made all its guards, so there a symbol stays unknown.
    """
    value = example(argument) if isinstance(argument, Node) else argument
    if isinstance(value, torch.SymFloat | SymInt) and value.node.hint is not None:
        node: Any = value.node
        can_be_fixed = node.expr.is_number or not node.shape_env.frozen
        value = guard_scalar(value) if can_be_fixed else None
    return float(value) if isinstance(value, int | float) else None

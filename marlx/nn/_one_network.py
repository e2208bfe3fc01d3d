"""Kernel calls for the tensors of one network, which may be mapped over the agents by vmap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from marlx import _ops


def one_network(x: Tensor, layers: Sequence[_ops.Layer]) -> Tensor:
    """``x [*B,I] -> [*B,O]`` through layers whose tensors have no axis of weight sets."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x: expected a tensor, got {type(x).__name__}")
    if not x.ndim:
        raise ValueError("x: expected shape [..., features], got []")
    if is_mapped(layers[0][0]):
        return _as_team(x, layers)
    # With one weight set the CPU kernels treat agents as rows, so a batch axis can stand for them.
    # A traced graph would fix its size.
    if x.ndim > 1 and x.is_cpu and not torch.compiler.is_compiling():
        return _ops.mlp(x, layers, unstacked=True)
    return _ops.mlp(x.unsqueeze(-2), layers, unstacked=True).squeeze(-2)


def is_mapped(tensor: Tensor) -> bool:
    """True, outside the compiler, if the innermost transform is a vmap that maps ``tensor``."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and _functorch.is_batchedtensor(tensor)
        and _functorch.maybe_get_level(tensor) == _functorch.maybe_current_level()
    )


def _as_team(x: Tensor, layers: Sequence[_ops.Layer]) -> Tensor:
    """Steps out of vmap, whose axis becomes the agent axis: several times cheaper than its rule."""
    interpreter: Any = retrieve_current_functorch_interpreter()
    level, n_agents = interpreter.level(), interpreter.batch_size()

    def stacked(tensor: Any) -> Any:
        if tensor is None:
            return None
        whole, dim = _functorch._unwrap_batched(tensor, level)
        if dim is None:
            return whole.expand(n_agents, *whole.shape)
        return whole.movedim(dim, 0) if dim else whole

    x, dim = _functorch._unwrap_batched(x, level)
    with interpreter.lower():
        if dim != x.ndim - 2:
            x = x.unsqueeze(-2) if dim is None else x.movedim(dim, -2)
        stacks = [
            _ops.Layer(stacked(w), stacked(bias), activation, eps, stacked(scale), stacked(shift))
            for w, bias, activation, eps, scale, shift in layers
        ]
        y = _ops.mlp(x, stacks)
    return _functorch._add_batch_dim(y, y.ndim - 2, level)

"""Kernel calls for the tensors of one network, which may be mapped over the agents by vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from marlx import _ops


def one_set(tensor: Any) -> Any:
    return None if tensor is None else tensor.unsqueeze(0)


def one_network(x: Tensor, layers: Sequence[_ops.Layer]) -> Tensor:
    """``x [*B,I] -> [*B,O]`` through layers whose tensors have no axis of weight sets."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x: expected a tensor, got {type(x).__name__}")
    if not x.ndim:
        raise ValueError("x: expected shape [..., features], got []")
    if is_mapped(layers[0][0]):
        return _as_team(x, layers)
    return _ops.mlp(x.unsqueeze(-2), _each_tensor(layers, one_set)).squeeze(-2)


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
        y = _ops.mlp(x, _each_tensor(layers, stacked))
    return _functorch._add_batch_dim(y, y.ndim - 2, level)


def _each_tensor(layers: Sequence[_ops.Layer], change: Callable[[Any], Any]) -> list[_ops.Layer]:
    return [
        _ops.Layer(change(weight), change(bias), activation, eps, change(scale), change(shift))
        for weight, bias, activation, eps, scale, shift in layers
    ]

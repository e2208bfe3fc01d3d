"""Runs the nodes between two kernel calls for all members: under vmap, or member by member."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from marlx import _ops, _torch
from marlx._graphs._calls import ACTIVATIONS, PRODUCTS, is_idle_dropout, is_pointwise, name_of
from marlx._graphs._values import example, has_tensors

# Functions that give equal results for equal arguments, and that vmap takes in every form.
_DETERMINISTIC = {
    *("getitem", "getattr", "size", "dim", "numel", "select", "narrow", "unbind", "split", "chunk"),
    *("reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "t", "transpose", "permute", "movedim", "detach", "repeat", "flip", "roll"),
    *("cat", "concat", "stack", "to", "float", "double", "bool", "long", "type_as"),
    *("zeros", "ones", "full", "arange", "eye", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "sum", "mean", "amax", "amin", "max", "min", "argmax", "std"),
    *("var", "norm", "logsumexp", "cumsum", "softmax", "log_softmax", "softplus", "normalize"),
    *("truediv", "floordiv", "mod", "invert", "and_", "or_", "tril", "triu", "glu", "prelu"),
    *ACTIVATIONS,
}
_RANDOM = {"dropout", "rand", "randn", "rand_like", "randn_like"}
# Under autocast, vmap computes these in other dtypes than a member would.
_CAST_BY_AUTOCAST = {*PRODUCTS, "prelu", "rms_norm", "layer_norm", "group_norm", "batch_norm"}
# vmap is slower at these than a loop, unless the members' tensors are small.
_SLOW_IN_VMAP = {"conv1d", "conv2d", "conv3d", "rms_norm", "layer_norm", "group_norm", "batch_norm"}
_MOST_ELEMENTS_FOR_SLOW = 2048
# vmap has no rule for these on the CPU.
_ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}


def is_deterministic(node: Node) -> bool:
    name = name_of(node)
    if name == "contiguous" or name == "clone":  # vmap takes no memory format
        return len(node.args) == 1 and not node.kwargs
    return name in _DETERMINISTIC or is_pointwise(name) or is_idle_dropout(node)


def is_known_function(node: Node) -> bool:
    """Whether we know that, unless it returns one of its arguments, it writes to none."""
    is_recurrent = _ops.read_recurrent(node.target, node.args, node.kwargs) is not None
    names = (_RANDOM, _CAST_BY_AUTOCAST, _SLOW_IN_VMAP, _ATTENTION)
    is_listed = any(name_of(node) in known for known in names)
    return is_listed or is_recurrent or is_deterministic(node) or node.target in _ops.OPERATORS


def _suits_vmap(node: Node, axes: Mapping[Any, int | None]) -> bool:
    name = name_of(node)
    if not any(map(has_tensors, (node, *node.all_input_nodes))):  # such as arithmetic on sizes
        return True
    if name == "prelu" and axes.get(node.args[0] if node.args else None) is None:
        return False  # vmap warns of a resized output when only the weight is mapped
    if name in _CAST_BY_AUTOCAST or name in _SLOW_IN_VMAP:
        tensor = example(node)
        return not (isinstance(tensor, Tensor) and torch.is_autocast_enabled(tensor.device.type))
    is_counter = node.target == "add_"  # the only write that a pure graph keeps
    return is_deterministic(node) or name in _RANDOM or is_counter or node.target in _ops.OPERATORS


def team_axis(member_ndim: int) -> int:
    """Where values have the members: next to last, as the kernels do."""
    return max(member_ndim - 1, 0)


def for_all_members(
    function: Callable[..., Sequence[Any]],
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    axes: Mapping[Node, int | None],
) -> Callable[..., Sequence[Any]]:
    """`function`, which runs `nodes` for one member, as a function of the count and all values.

    An axis of None marks a value that is the same for all members.
    """
    in_axes, out_axes = ([axes[node] for node in ends] for ends in (inputs, outputs))
    can_map = all(_suits_vmap(node, axes) for node in nodes)
    is_slow = any(name_of(node) in _SLOW_IN_VMAP for node in nodes)

    def run(count: int, *values: Any) -> Sequence[Any]:
        if can_map and not (is_slow and _has_large_data(count, values, in_axes)):
            return _under_vmap(function, count, values, in_axes, out_axes)
        return _one_by_one(function, count, values, in_axes, out_axes)

    return run


def _has_large_data(count: int, values: Sequence[Any], axes: Sequence[int | None]) -> bool:
    return any(
        value.numel() > _MOST_ELEMENTS_FOR_SLOW * (1 if axis is None else count)
        for value, axis in zip(values, axes, strict=True)
        if isinstance(value, Tensor)
    )


def _under_vmap(
    function: Callable[..., Sequence[Any]],
    count: int,
    values: Sequence[Any],
    in_axes: Sequence[int | None],
    out_axes: Sequence[int | None],
) -> Sequence[Any]:
    vmap = _torch.vmap
    if vmap is None:
        return _one_by_one(function, count, values, in_axes, out_axes)
    level = vmap.enter(count, "different")
    try:
        results = function(
            *[
                value if axis is None else vmap.add_batch_dim(value, axis, level)
                for value, axis in zip(values, in_axes, strict=True)
            ]
        )
        return [
            result if axis is None else vmap.remove_batch_dim(result, level, count, axis)
            for result, axis in zip(results, out_axes, strict=True)
        ]
    finally:
        vmap.leave()


def _one_by_one(
    function: Callable[..., Sequence[Any]],
    count: int,
    values: Sequence[Any],
    in_axes: Sequence[int | None],
    out_axes: Sequence[int | None],
) -> Sequence[Any]:
    columns = [
        [value] * count if axis is None else _ops.members_of(value, axis)
        for value, axis in zip(values, in_axes, strict=True)
    ]
    by_member = [function(*[column[index] for column in columns]) for index in range(count)]
    return [
        results[0] if axis is None else _ops.team_of(results, axis)
        for results, axis in zip(zip(*by_member, strict=True), out_axes, strict=True)
    ]

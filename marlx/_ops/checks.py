"""Argument checks whose errors name the argument, what was expected and what came."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from marlx._ops.extension import MAX_AXIS_SIZE, MAX_ELEMENTS
from marlx._ops.kernel import Shape
from marlx._ops.team import Team

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_tensor(name: str, value: Any, axes: Sequence[str] = ()) -> Tensor:
    """`value` is a dense tensor with at least the trailing `axes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        got = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name}: expected a dense tensor, got {got}")
    if value.ndim < len(axes):
        raise ValueError(
            f"{name}: expected shape [..., {', '.join(axes)}], got {show(value.shape)}"
        )
    if "steps" in axes:
        _check_limit(
            name, value, MAX_AXIS_SIZE, "steps", [value.shape[axes.index("steps") - len(axes)]]
        )
    return value


def check_weight(name: str, value: Any, ensemble: bool) -> Tensor:
    weight = check_tensor(name, value)
    if weight.dtype not in _FLOATS:
        raise TypeError(
            f"{name}: expected dtype float32, float64, bfloat16 or float16, got {weight.dtype}"
        )
    if weight.ndim != 3 + ensemble:
        raise ValueError(f"{name}: expected shape [agents, out, in], got {show(weight.shape)}")
    if weight.shape[-1] == 0 or weight.shape[-2] == 0:
        raise ValueError(
            f"{name}: expected at least one input and output, got {show(weight.shape)}"
        )
    for axis, size in zip(("agents", "outputs", "inputs"), weight.shape[-3:], strict=True):
        _check_limit(name, weight, MAX_AXIS_SIZE, axis, [size])
    _check_limit(name, weight, MAX_ELEMENTS, "elements", weight.shape)
    return weight


def check_like(
    name: str, value: Any, weight: Tensor, shapes: Sequence[Shape], dtype: torch.dtype | None = None
) -> None:
    """`value` has one of `shapes`, is on the weight's device, and has its dtype or `dtype`."""
    tensor = check_tensor(name, value)
    if tensor.dtype != (dtype or weight.dtype):
        expected = dtype or f"{weight.dtype}, like the weights"
        raise TypeError(f"{name}: expected dtype {expected}, got {tensor.dtype}")
    if tensor.device != weight.device:
        raise ValueError(
            f"{name}: expected device {weight.device}, like the weights, got {tensor.device}"
        )
    if not any(tensor.shape == shape for shape in shapes):
        expected = " or ".join(dict.fromkeys(show(shape) for shape in shapes))
        raise ValueError(f"{name}: expected shape {expected}, got {show(tensor.shape)}")


def check_agents(x: Tensor, agents: int, axis: int = -2) -> None:
    if x.shape[axis] != 1 and x.shape[axis] != agents:
        raise ValueError(
            f"x: expected {agents} agents (or 1, for all) on axis {axis}, got {x.shape[axis]}"
            f" in shape {show(x.shape)}"
        )


def check_input(x: Tensor, weight: Tensor, team: Team, agents: int) -> None:
    """`x` fits the first weight, and the limits."""
    features = weight.shape[-1]
    check_agents(x, agents)
    if x.shape[-1] != features:
        raise ValueError(
            f"x: expected {features} features on axis -1, got {x.shape[-1]}"
            f" in shape {show(x.shape)}"
        )
    check_like("x", x, weight, [x.shape])
    if team.in_sizes and features * x.shape[-2] % agents:
        raise ValueError(f"x: expected {agents} equal segments, got {features} features")
    _check_limit("x", x, MAX_AXIS_SIZE, "agents", [agents])
    per_agent = [*x.shape[:-2], agents, features]
    _check_limit("x", x, MAX_ELEMENTS, "elements over all agents", per_agent)


def _check_limit(name: str, tensor: Tensor, limit: int, unit: str, sizes: Sequence[int]) -> None:
    """The product of `sizes` is at most `limit`. As in the extension, an empty axis counts as 1."""
    # Comparing a symbolic size would add a guard to the graph. The extension checks it later.
    if torch.compiler.is_dynamo_compiling() or any(type(size) is not int for size in sizes):
        return
    if (count := prod(max(size, 1) for size in sizes)) > limit:
        raise ValueError(
            f"{name}: expected at most {limit} {unit}, got {count} for shape {show(tensor.shape)}"
        )


def count_agents(team: Team, sets: int, data: Sequence[Any]) -> int:
    """The team's size: what the weights say, else the first agent axis in `data` that is not 1."""
    if team.sets and sorted(set(team.sets)) != list(range(sets)):
        raise ValueError(f"sets: expected each of 0 to {sets - 1}, got {list(team.sets)}")
    counts = [len(field) for field in team if field]
    if not team.sets and sets != 1:
        counts.append(sets)
    if any(count != counts[0] for count in counts):
        raise ValueError(f"team: expected one entry per agent, got {team} for {sets} weight sets")
    counts += [t.shape[-2] for t in data if isinstance(t, Tensor) and t.ndim > 1]
    for count in counts:
        if count != 1:
            return count
    return 1


def show(shape: Sequence[int]) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"

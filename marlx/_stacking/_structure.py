"""Finds the tensors in arguments and results, through tuples, lists, dicts and dataclasses."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from marlx._modules import check_agent_axis
from marlx._stacking._views import split_axis

type OutDim = int | tuple[int, ...]


def has_axes(value: Any) -> bool:
    """True for tensors and tensordicts."""
    return isinstance(value, Tensor) or (hasattr(value, "unbind") and hasattr(value, "batch_size"))


def _items(value: Any) -> dict[Any, Any] | None:
    """What a container holds, or None for anything else."""
    if has_axes(value):
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None


def _rebuilt(like: Any, items: dict[Any, Any]) -> Any:
    if isinstance(like, tuple | list):
        values = list(items.values())
        return type(like)(*values) if hasattr(like, "_make") else type(like)(values)
    if type(like) is dict:
        return items
    result = copy(like)  # a constructor could check or change the values
    for key, item in items.items():
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    items = _items(value)
    if items is None:
        return [value]
    return [leaf for item in items.values() for leaf in leaves_of(item)]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``function`` applied to its tensors. A container without any stays itself."""
    if has_axes(value):
        return function(value)
    items = _items(value)
    if items is None or not any(map(has_axes, leaves_of(value))):
        return value
    return _rebuilt(value, {key: map_tensors(function, item) for key, item in items.items()})


def check_inputs(args: Sequence[Any], in_dims: Sequence[int | None], count: int) -> None:
    for position, (argument, dim) in enumerate(zip(args, in_dims, strict=True)):
        for leaf in () if dim is None else leaves_of(argument):
            if has_axes(leaf):
                check_agent_axis(position, leaf, dim, count)  # type: ignore[arg-type]
            elif _hides_tensors(leaf):
                raise TypeError(
                    f"input {position}: expected tensors in tuples, lists, dicts, dataclasses or "
                    f"tensordicts, got some in a {type(leaf).__name__}, which cannot be split by "
                    "member. To give it to all members alike, pass it by keyword"
                )


def _hides_tensors(value: Any) -> bool:
    if value is None or isinstance(value, nn.Module | type | int | float | str):
        return False
    return any(map(has_axes, getattr(value, "__dict__", {}).values()))


def split(value: Any, dim: int | None, count: int) -> list[Any]:
    """Each member's part of an argument."""
    if dim is None:
        return [value] * count
    if has_axes(value):
        return split_axis(value, dim)
    items = _items(value)
    if items is None or not any(map(has_axes, leaves_of(value))):
        return [value] * count
    parts = {key: split(item, dim, count) for key, item in items.items()}
    return [_rebuilt(value, {key: part[i] for key, part in parts.items()}) for i in range(count)]


def join(outputs: Sequence[Any], out_dim: OutDim) -> Any:
    """The members' results as one. Of anything but tensors: the value if all agree, or a list."""
    first = outputs[0]
    if isinstance(out_dim, tuple):
        check_out_dims(first, out_dim)
    items = [_items(output) for output in outputs]
    for index, (output, own) in enumerate(zip(outputs, items, strict=True)):
        if has_axes(output) != has_axes(first) or _keys(own) != _keys(items[0]):
            if not any(has_axes(leaf) for output in outputs for leaf in leaves_of(output)):
                return list(outputs)
            raise ValueError(
                f"members[{index}]: expected it to return what members[0] does, "
                f"{_show(first)}, got {_show(output)}"
            )
    if items[0] is not None:
        dims = out_dim if isinstance(out_dim, tuple) else [out_dim] * len(items[0])
        tables: Any = items
        pairs = zip(items[0], dims, strict=True)
        return _rebuilt(first, {key: join([own[key] for own in tables], dim) for key, dim in pairs})
    if has_axes(first):
        return torch.stack(list(outputs), checked_axis(out_dim, first.ndim + 1))  # type: ignore[arg-type]
    return first if all(_is_same(output, first) for output in outputs) else list(outputs)


def check_out_dims(output: Any, out_dim: tuple[int, ...]) -> None:
    items = _items(output)
    if items is None or len(items) != len(out_dim):
        raise ValueError(
            f"out_dim: expected an entry for each result, got {len(out_dim)} for {_show(output)}"
        )


def dims_of_leaves(output: Any, out_dim: OutDim) -> list[int]:
    if not isinstance(out_dim, tuple):
        return [out_dim] * len(leaves_of(output))
    check_out_dims(output, out_dim)
    parts = (_items(output) or {}).values()
    return [dim for part, dim in zip(parts, out_dim, strict=True) for _ in leaves_of(part)]


def checked_axis(out_dim: int, ndim: int) -> int:
    """``out_dim`` counted from the front. ``ndim`` includes the members' axis."""
    if not -ndim <= out_dim < ndim:
        raise ValueError(f"out_dim: expected one of the output's {ndim} axes, got {out_dim}")
    return out_dim % ndim


def _keys(items: dict[Any, Any] | None) -> list[Any] | None:
    return None if items is None else list(items)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)


def _show(value: Any) -> str:
    items = _items(value)
    return type(value).__name__ + ("" if items is None else f" of {len(items)}")

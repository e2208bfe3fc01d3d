"""What a recording is made of: values, each the result of one operation on earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


@dataclass(eq=False, repr=False)
class Value:
    """``operation(*args, **kwargs)``, or without an operation, a tensor from outside.

    As in torch, an operation in place changes a value and all its views, so order matters.
    """

    operation: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    viewed: "Value | None" = None  # whose memory it shares
    writes: list["Value"] = field(default_factory=list)
    can_fail: bool = False  # for some values of its inputs

    @property
    def base(self) -> "Value":
        """The value that owns its memory."""
        return self if self.viewed is None else self.viewed.base


class Check(NamedTuple):
    """A value that the function has read, and that must be the same again."""

    holds: Value  # a bool
    line: str


def map_leaves(function: Callable[[Any], Any], kind: Any, nested: Any) -> Any:
    """``nested`` with ``function`` applied to each instance of ``kind`` in its lists and dicts."""
    if isinstance(nested, kind):
        return function(nested)
    if type(nested) in (list, tuple):
        return type(nested)(map_leaves(function, kind, item) for item in nested)
    if type(nested) is dict:
        return {key: map_leaves(function, kind, item) for key, item in nested.items()}
    return nested


def leaves_of(kind: Any, nested: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, kind, nested)
    return found

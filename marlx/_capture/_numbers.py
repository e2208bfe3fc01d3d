"""Floats that may differ at each replay: a scheduled learning rate, or Adam's count of steps.

While a call is recorded, a `TracedFloat` stands in for such a float. It repeats all arithmetic on a
tensor, so that the recording has it. Where the float itself is needed, as in `math.sqrt`, it is
read from that tensor, and the replay checks that it is the same.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from marlx._capture._tape import leaves_of, map_leaves

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These compute the same from a tensor without axes as from a number.
_TAKE_TENSORS = frozenset(
    {
        *(*_ARITHMETIC, *_COMPARISONS, "div", "rsub", "rdiv", "rtruediv", "radd", "rmul", "rpow"),
        *("iadd", "isub", "imul", "idiv", "itruediv", "lerp", "fill", "masked_fill"),
    }
)
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})


class TracedFloat:
    """No subclass of float, from which C code would take the value unnoticed."""

    __slots__ = ("tensor", "value")

    def __init__(self, value: float, tensor: Tensor) -> None:
        self.value, self.tensor = value, tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return float

    def __float__(self) -> float:
        float(self.tensor)
        return self.value

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __neg__(self) -> "TracedFloat":
        return TracedFloat(-self.value, -self.tensor)

    def __abs__(self) -> "TracedFloat":
        return TracedFloat(abs(self.value), self.tensor.abs())

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a missing attribute is no reason to read the value
        return getattr(float(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_floats(function, args, kwargs or {})


def _binary(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: TracedFloat, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        values, tensors = [self.value, other], [self.tensor, other]
        if type(other) is TracedFloat:
            values[1], tensors[1] = other.value, other.tensor
        order = slice(None, None, -1 if is_reflected else 1)
        value, tensor = operation(*values[order]), operation(*tensors[order])
        return bool(tensor) if tensor.dtype == torch.bool else TracedFloat(value, tensor)

    return method


def _on_the_value(name: str) -> Any:
    return lambda self, *arguments: getattr(float(self), name)(*arguments)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(TracedFloat, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(TracedFloat, f"__r{_name}__", _binary(getattr(operator, _name), is_reflected=True))
for _name in ("int", "round", "trunc", "hash", "repr", "str", "format", "reduce_ex", "divmod"):
    setattr(TracedFloat, f"__{_name}__", _on_the_value(f"__{_name}__"))


def call_with_floats(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of torch's with tensors for the traced floats, where it can take them."""
    name = function.__name__.strip("_")
    if name.startswith("foreach_"):
        return _one_by_one(function, args, kwargs)
    tensors = leaves_of(Tensor, (args, kwargs))
    if name.startswith("fused_") and type(rate := kwargs.get("lr")) is TracedFloat:
        dtype = torch.float64 if tensors[0].is_cpu else torch.float32  # as the kernels read it
        kwargs = kwargs | {"lr": rate.tensor.to(tensors[0].device, dtype)}
    elif tensors and tensors[0].is_floating_point():
        args, kwargs = _as_tensors(name, list(args), dict(kwargs), tensors[0])
    args, kwargs = map_leaves(float, TracedFloat, (args, kwargs))
    return function(*args, **kwargs)


def _as_tensors(name: str, args: list[Any], kwargs: dict[str, Any], first: Tensor) -> Any:
    # Beside a tensor with axes, the number keeps its digits and does not decide the dtype.
    dtype = torch.promote_types(first.dtype, torch.float32) if first.ndim else first.dtype

    def as_tensor(number: Any) -> Tensor:
        if type(number) is TracedFloat:
            return number.tensor.to(first.device, dtype)
        return torch.full((), number, dtype=dtype, device=first.device)

    factor = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name)
    if type(kwargs.get(factor or "")) is TracedFloat and len(args) > 1:
        args[1] = args[1] * as_tensor(kwargs.pop(factor or ""))
    if name in _CLAMPS:  # both bounds must be of one kind
        return map_leaves(as_tensor, int | float, (args, kwargs))
    if name in _TAKE_TENSORS:
        return map_leaves(as_tensor, TracedFloat, (args, kwargs))
    return args, kwargs


def _one_by_one(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A ``torch._foreach_`` function, which takes no tensors for its numbers."""
    name = function.__name__.removeprefix("_foreach_")
    results = []
    for index in range(len(args[0])):
        own, options = [a[index] if isinstance(a, list | tuple) else a for a in args], dict(kwargs)
        if name.startswith("addc") and len(own) == 4:
            options["value"] = own.pop()
        results.append(call_with_floats(getattr(Tensor, name), own, options))
    return args[0] if name.endswith("_") else results

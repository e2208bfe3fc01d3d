"""Fuses ``fc2(relu(fc1(x)))`` inside a ``forward`` of the user's own, as it runs under vmap.

A linear layer returns a tensor that is not computed yet. Norms, activations and further linear
layers add to it, and any other use computes them in one kernel call. The user's code really runs
on every call, so nothing in it is traced or assumed. Where waiting would change the result, an
error sends the module to the loop over agents, which never waits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn import functional as F

from marlx import _ops
from marlx.nn._hooks import tell_watchers
from marlx.nn._one_network import is_mapped, one_network

# The vmap level at which results may wait, because its owner computes those that are left.
_level: ContextVar[int | None] = ContextVar("level", default=None)
# What a deferred tensor holds. Code that reads it behind torch's back is sure to fail.
_NOTHING = torch.empty(0, dtype=torch.bool, device="meta")
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__


class _Node:
    """A value, or a step from ``source``: a linear ``layer``, or ``fields`` to add to the last one.

    ``alone`` does the latter kind of step in torch, for when its source was needed as well.
    """

    layer: _ops.Layer | None = None
    fields: dict[str, Any]
    alone: Callable[[Tensor], Tensor]
    value: Tensor | None = None

    def __init__(self, source: Any, *tensors: Tensor | None) -> None:
        self.source = source
        self.readers = 0
        self.grad_enabled = torch.is_grad_enabled()
        self.modules: list[nn.Module] = []  # filled by explain
        self.versions = [_version(tensor) for tensor in tensors if tensor is not None]
        if source is not None:
            source.readers += 1

    def settle(self, value: Tensor) -> "_Node":
        self.value, self.source, self.versions = value, None, [_version(value)]
        return self

    def evaluate(self) -> Tensor:
        if self.value is not None:
            return self.value
        chain = [self]
        while chain[-1].source.can_join(self):
            chain.append(chain[-1].source)
        start = chain[-1].source
        x = start.evaluate()
        if torch._C._is_any_autocast_enabled() or any(
            tensor._version != version
            for node in (start, *chain)
            for tensor, version in node.versions
        ):
            raise RuntimeError("autocast began, or an input changed, before a result was used")
        layers: list[_ops.Layer] = []
        modules: list[nn.Module] = []
        with torch.set_grad_enabled(self.grad_enabled):
            for node in reversed(chain):
                if node.layer is not None:
                    layers.append(node.layer)
                elif layers:
                    layers[-1] = layers[-1]._replace(**node.fields)
                else:
                    x = node.alone(x)
                    continue
                modules += node.modules
            if layers:
                tell_watchers(modules, len(layers))
                x = one_network(x, layers)
        self.settle(x)
        return x

    def can_join(self, end: "_Node") -> bool:
        return self.value is None and self.readers == 1 and self.grad_enabled == end.grad_enabled


def _version(tensor: Tensor) -> tuple[Tensor, int]:
    while _functorch.is_functorch_wrapped_tensor(tensor):  # only the innermost one counts changes
        tensor = _functorch.get_unwrapped(tensor)
    if tensor.is_inference():  # which counts none, and cannot be changed outside inference mode
        return _NOTHING, _NOTHING._version
    return tensor, tensor._version


class Deferred(Tensor):
    """Stands for the value of ``node``."""

    node: _Node

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and is_waiting(args[0]) and can_defer():
            result = _extend(func, args[0], args[1:], kwargs)
            if result is not None:
                return result
        if func == _REQUIRES_GRAD and torch.is_grad_enabled():
            raise RuntimeError("it reads requires_grad, which is always False under vmap")
        args, kwargs = computed((args, kwargs))
        return func(*args, **kwargs)


def is_waiting(value: Any) -> bool:
    return type(value) is Deferred and value.node.value is None


def belongs_to_vmap(value: Any) -> bool:
    """True for a tensor that means nothing outside the vmap that made it."""
    kind = type(value)
    return kind is Deferred or (kind is Tensor and _functorch.is_batchedtensor(value))


def can_defer() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    level = _level.get()
    return (
        level is not None
        and level == _functorch.maybe_current_level()
        and not (torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled())
    )


@contextmanager
def deferring(level: int) -> Iterator[None]:
    """Lets results wait at this vmap level. What leaves it has to go through ``computed``."""
    token = _level.set(level)
    try:
        yield
    finally:
        _level.reset(token)


def linear(x: Any, layer: _ops.Layer) -> Tensor:
    """One network's linear layer, computed when it is needed."""
    if not (can_defer() and isinstance(x, Tensor) and is_mapped(layer.weight)):
        return one_network(computed(x), [layer])
    source = (
        x.node if isinstance(x, Deferred) and is_waiting(x) else _Node(None).settle(computed(x))
    )
    node = _Node(source, layer.weight, layer.bias)
    node.layer = layer
    return _standing_for(node)


def computed(values: Any) -> Any:
    """``values`` with a real tensor for each deferred one, also in lists, tuples and dicts."""
    if torch.compiler.is_dynamo_compiling():
        return values

    def count(tensor: Deferred) -> Deferred:
        tensor.node.readers += 1  # so that in h + f(h), h is computed once
        return tensor

    _replace(values, count)
    return _replace(values, lambda tensor: tensor.node.evaluate())


def _replace(value: Any, change: Callable[[Deferred], Tensor]) -> Any:
    kind = type(value)
    if kind is Deferred:
        return change(value)
    if kind is tuple or kind is list:
        return kind([_replace(item, change) for item in value])
    if kind is dict:
        return {key: _replace(item, change) for key, item in value.items()}
    return value


def _standing_for(node: _Node) -> Deferred:
    tensor = Tensor._make_subclass(Deferred, _NOTHING)
    tensor.node = node
    return tensor


def _extend(func: Any, x: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """``func(x, *args, **kwargs)``, still deferred, if the kernel can do it after x's last step."""
    if func is F.dropout and (not kwargs["training"] or kwargs["p"] == 0):
        return x
    last = x.node
    fields = None
    if func is F.layer_norm:
        if last.layer is not None and tuple(args[0]) == (last.layer.weight.shape[0],):
            fields = computed({f"norm_{name}": kwargs[name] for name in ("eps", "weight", "bias")})
    elif not args and (last.layer is not None or "activation" not in last.fields):
        activation = _activation(func, kwargs)
        fields = None if activation is None else {"activation": activation}
    if fields is None:
        return None
    in_place = kwargs.get("inplace") or func.__name__.endswith("_")
    node = _Node(last, fields.get("norm_weight"), fields.get("norm_bias"))
    node.fields = fields
    node.alone = lambda value: func(value.clone() if in_place else value, *args, **kwargs)
    if not in_place:
        return _standing_for(node)
    x.node = node
    return x


def _activation(func: Any, kwargs: dict[str, Any]) -> _ops.Activation | None:
    activation = _activation_by_name(func)
    if activation is None:
        return None
    for name, value in kwargs.items():
        if name in ("alpha", "negative_slope") and isinstance(value, int | float):
            activation = _ops.Activation(activation.code, float(value))
        elif name == "approximate" and value in ("none", "tanh"):
            activation = activation if value == "none" else _ops.activation_named("gelu_tanh")
        elif name != "inplace":
            return None
    return activation


@cache
def _activation_by_name(func: Any) -> _ops.Activation | None:
    """The kernels name their activations as torch does."""
    name = getattr(func, "__name__", "")
    if not any(func is getattr(home, name, None) for home in (torch, Tensor, F)):
        return None
    try:
        return _ops.activation_named(name.removesuffix("_"))
    except ValueError:
        return None

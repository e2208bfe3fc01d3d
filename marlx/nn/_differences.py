"""Checks that modules differ in nothing but the values of their tensors."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from marlx.nn._hooks import HOOK_TABLES
from marlx.nn._named import named_tensors

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def first_difference(first: nn.Module, other: nn.Module) -> str | None:
    """Words for the first way in which ``other`` is not built like ``first``."""
    comparison = _Comparison(first, other)
    for name, expected, got in comparison.properties(first, other, ""):
        if not comparison.same(expected, got):
            if expected is got:
                return f"{name}: expected a method, got a function that closes over the module"
            return f"{name}: expected {_show(expected)}, got {_show(got)}"
    return None


def _show(value: Any) -> str:
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, FunctionType) and value.__closure__:
        return f"{value.__qualname__}, which closes over values of its own"
    return repr(value)


class _Comparison:
    def __init__(self, *roots: nn.Module) -> None:
        self._names = [
            {id(part): name for name, part in (*root.named_modules(), *named_tensors(root).items())}
            for root in roots
        ]
        self._entered: set[tuple[int, int]] = set()

    def properties(self, a: nn.Module, b: nn.Module, path: str) -> Iterator[tuple[str, Any, Any]]:
        """Pairs that must be the same. Each is only formed if those before it were."""
        where = path.removesuffix(".") or "the module"
        yield f"class of {where}", type_before_parametrizations(a), type_before_parametrizations(b)
        for kind in ("_modules", "_parameters", "_buffers"):
            yield f"{kind[1:]} of {where}", _present(vars(a)[kind]), _present(vars(b)[kind])
        for name in _present({**a._parameters, **a._buffers}):
            yield from self._tensor_properties(path + name, getattr(a, name), getattr(b, name))
        for name in vars(a) | vars(b):
            mine, theirs = vars(a).get(name), vars(b).get(name)
            if name in HOOK_TABLES:
                yield path + name, list(vars(a)[name].values()), list(vars(b)[name].values())
            elif isinstance(mine, Tensor) and isinstance(theirs, Tensor):
                yield from self._tensor_properties(path + name, mine, theirs)
            elif name not in _BOOKKEEPING and not name.startswith("_marlx"):
                yield path + name, mine, theirs
        for name in _present(a._modules):
            children: Any = a._modules[name], b._modules[name]
            yield f"{path}{name}, the same layer as", *self._places(*children)
            yield from self.properties(children[0], children[1], f"{path}{name}.")

    def _tensor_properties(self, name: str, a: Tensor, b: Tensor) -> Iterator[tuple[str, Any, Any]]:
        yield f"shape of {name}", list(a.shape), list(b.shape)
        for field in ("dtype", "device", "requires_grad"):
            yield f"{field} of {name}", getattr(a, field), getattr(b, field)
        yield f"{name}, the same tensor as", *self._places(a, b)

    def _places(self, a: Any, b: Any) -> tuple[str | None, str | None]:
        return self._names[0].get(id(a)), self._names[1].get(id(b))

    def same(self, a: Any, b: Any, copied: bool = True) -> bool:
        """``copied`` is False within a function: a deep copy leaves what that holds as it is."""
        if isinstance(a, nn.Module | Tensor):
            mine, theirs = self._places(a, b)
            if mine is not None:
                return copied and mine == theirs
        # A function is entered even if it is the other's too: it may hold a part of the module.
        if (a is b and not isinstance(a, FunctionType)) or (id(a), id(b)) in self._entered:
            return True
        if type(a) is not type(b):
            return isinstance(a, int | float) and isinstance(b, int | float) and a == b
        if isinstance(a, Tensor):
            return a.device == b.device and torch.equal(a, b)
        if isinstance(a, list | tuple):
            pairs = zip(a, b, strict=True)
            return len(a) == len(b) and all(self.same(*pair, copied) for pair in pairs)
        if isinstance(a, Mapping):
            return set(a.keys()) == set(b.keys()) and all(
                self.same(a[key], b[key], copied) for key in list(a.keys())
            )
        if (contents := _contents(a)) is not None:
            self._entered.add((id(a), id(b)))
            return self.same(contents, _contents(b), copied and not isinstance(a, FunctionType))
        if isinstance(a, Iterator):
            return True  # looking would use it up; torchrl's MLP keeps some from its constructor
        equal = a == b
        return bool(equal.all() if hasattr(equal, "all") else equal)


def _contents(value: Any) -> Any:
    """What tells apart objects that compare by identity, or None."""
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, weakref.ref):
        return [value()]
    if type(value).__eq__ is object.__eq__ and not isinstance(value, type):
        return getattr(value, "__dict__", None)
    return None


def _present(slots: Mapping[str, Any]) -> list[str]:
    return [name for name, value in slots.items() if value is not None]

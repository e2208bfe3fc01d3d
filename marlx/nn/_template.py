"""A template: an ordinary torch module that holds, or is given, tensors stacked as ``[S, ...]``."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from marlx.nn._deferred import belongs_to_vmap
from marlx.nn._kernel_layers import KERNEL_LAYERS
from marlx.nn._named import STACKED_NAMES, gather, is_buffer, named_tensors, owner
from marlx.nn._per_agent import VMAP_REFUSALS, exclusively
from marlx.nn._sequence import KernelSequential
from marlx.nn._team import TeamModule
from marlx.nn._visit import store, visit_members

KERNEL_CLASSES = {**KERNEL_LAYERS, nn.Sequential: KernelSequential}
_RESTACKS = "_marlx_restacks"


class _Stacked(nn.Module):
    """Mixed into the class of a layer with stacked tensors, which its own methods would misread."""

    ordinary_class: ClassVar[type[nn.Module]]

    def apply(self, fn: Callable[[nn.Module], Any]) -> Self:
        tensors = gather(self)
        apply_per_set(fn, self, tensors, range(_count_sets(tensors)), _RESTACKS in vars(self))
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A forward may have kept a result in an attribute.
        state = {k: None if belongs_to_vmap(v) else v for k, v in self.__getstate__().items()}
        return _new_stacked, (self.ordinary_class,), state


def _new_stacked(ordinary: type) -> nn.Module:
    return object.__new__(_stacked_class(ordinary))


def _reset_layer(layer: nn.Module) -> None:
    tensors = gather(layer)
    for number in range(_count_sets(tensors)):
        own = member(layer, tensors, number)
        own.reset_parameters()  # type: ignore[operator]
        write_set(tensors, number, named_tensors(own))


@cache
def _stacked_class(ordinary: type) -> type[nn.Module]:
    bases: list[type] = [_Stacked, ordinary]
    for torch_class, kernel_class in KERNEL_CLASSES.items():
        if ordinary is torch_class:
            bases = [_Stacked, kernel_class]
        elif issubclass(ordinary, torch_class):
            bases.append(kernel_class)  # behind the subclass, whose super().forward then finds it
    methods = {"reset_parameters": _reset_layer} if hasattr(ordinary, "reset_parameters") else {}
    return type(ordinary.__name__, tuple(bases), {"ordinary_class": ordinary, **methods})


def _layers(module: nn.Module) -> list[nn.Module]:
    """``module`` and all below it, but for a stack within, which has its own marks."""
    if isinstance(module, TeamModule) and "_template" in vars(module):
        return []
    return [module, *(layer for child in module.children() for layer in _layers(child))]


def mark_stacked(template: nn.Module, restack: bool = False) -> None:
    """Tells a module that its own tensors are stacked, so that its layers act per weight set.

    With ``restack``, a parameter that ``apply`` replaces is replaced, not overwritten.
    """
    for layer in _layers(template):
        if not gather(layer) and not isinstance(layer, tuple(KERNEL_CLASSES)):
            continue
        names = (*vars(layer).get(STACKED_NAMES, ()), *layer._parameters, *layer._buffers)
        vars(layer)[STACKED_NAMES] = tuple(dict.fromkeys(names))
        if restack:
            vars(layer)[_RESTACKS] = True
        if not isinstance(layer, _Stacked | TeamModule):
            ordinary: type = type(layer)
            layer.__class__ = _stacked_class(ordinary)


def copy_with(template: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """An ordinary deep copy that holds ``tensors``: as buffers where the template has those."""
    with exclusively(template):
        current = {name: getattr(*owner(template, name), None) for name in tensors}
        copy = deepcopy(template, {id(t): tensors[k] for k, t in current.items() if t is not None})
    for layer in _layers(copy):
        if isinstance(layer, _Stacked):
            layer.__class__ = layer.ordinary_class  # type: ignore[assignment]
        for mark in (STACKED_NAMES, VMAP_REFUSALS, _RESTACKS):
            vars(layer).pop(mark, None)
    for name, tensor in tensors.items():
        layer, last = owner(copy, name)
        vars(layer).pop(last, None)
        slots: dict[str, Any] = layer._buffers if last in layer._buffers else layer._parameters
        slots[last] = tensor
    return copy


def member(template: nn.Module, tensors: Mapping[str, Tensor], number: int | None) -> nn.Module:
    """An ordinary module with copies of set ``number`` of ``tensors``; None if they are one set."""
    copies: dict[int, Tensor] = {}  # by id, so that tied tensors stay tied
    for name, tensor in tensors.items():
        as_buffer = is_buffer(template, name)
        if is_lazy(tensor):
            kind: Any = UninitializedBuffer if as_buffer else UninitializedParameter
            copy = kind(tensor.requires_grad, tensor.device, tensor.dtype)
        else:
            copy = _entry(tensor, number).clone()
            copy = copy if as_buffer else nn.Parameter(copy, tensor.requires_grad)
        copies[id(tensor)] = copy
    return copy_with(template, {name: copies[id(tensor)] for name, tensor in tensors.items()})


def write_set(
    tensors: Mapping[str, Tensor], number: int | None, values: Mapping[str, Tensor]
) -> None:
    for name, value in values.items():
        if not is_lazy(value):
            store(_entry(tensors[name], number), value)


def apply_per_set(
    fn: Callable[[nn.Module], Any],
    template: nn.Module,
    tensors: Mapping[str, Tensor],
    numbers: Sequence[int | None],
    restack: bool = False,
) -> None:
    """``Module.apply`` on an ordinary copy of each weight set; the changes go into ``tensors``."""
    members = [member(template, tensors, number) for number in numbers]
    before = [named_tensors(own) for own in members]
    after = visit_members(fn, members, template.modules(), tensors)
    replaced = set()
    for name in tensors if restack else ():
        if any(new[name] is not old[name] for new, old in zip(after, before, strict=True)):
            replaced.add(name)
            stack = torch.stack([own[name].detach() for own in after])
            if isinstance(first := after[0][name], nn.Parameter):
                stack = nn.Parameter(stack, first.requires_grad)
            setattr(*owner(template, name), stack)
    for number, values in zip(numbers, after, strict=True):
        write_set(tensors, number, {k: v for k, v in values.items() if k not in replaced})


def reset_if_able(layer: nn.Module) -> None:
    """For ``apply``: redraws every layer that knows how."""
    if hasattr(layer, "reset_parameters"):
        layer.reset_parameters()  # type: ignore[operator]


def _entry(tensor: Tensor, number: int | None) -> Tensor:
    return tensor.detach() if number is None else tensor.detach()[number]


def _count_sets(tensors: Mapping[str, Any]) -> int:
    for tensor in tensors.values():
        # tensordict's stacked lazy tensors know their leading axis alone.
        return (vars(tensor)["batch_size"] if is_lazy(tensor) else tensor.shape)[0]
    return 1

"""Keeps a plan between calls, for as long as nothing that it was made from has changed.

At one row, planning takes longer than the kernel call. A plan may refer to parameters, but it
holds none of their values: torchrl changes those without a trace.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from marlx import _ops, _torch

# A loss swaps the parameters for every call, and remembering costs several plans' time.
_CALLS_BETWEEN_ATTEMPTS = 16


class Sources(NamedTuple):
    """What a plan was made from: dicts and lists by their items, and objects by their classes."""

    containers: list[Any]
    objects: list[Any]


class PlanCache[Plan]:
    """Holds the latest ``size`` plans. A copy or a pickle of it is empty."""

    __slots__ = ("_entries", "_size", "_wait")
    _state_attributes = ()  # for `capture` to watch

    def __init__(self, size: int = 1) -> None:
        self._entries: list[tuple[Any, Any, Plan]] = []
        self._size = size
        self._wait = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, (self._size,)

    def get[Owner](
        self,
        owner: Owner,
        key: Any,
        make: Callable[[Owner], Plan],
        sources: Callable[[Owner], Sources | None],
    ) -> Plan:
        """``make(owner)``, or its earlier result for the very same ``key`` and ``sources``.

        ``sources`` gives None if they cannot be listed.
        """
        if is_dynamo_compiling():
            return make(owner)
        for earlier_key, snapshot, plan in self._entries:
            if earlier_key is key and snapshot.holds():
                return plan
        if is_compiling():  # as under torch.export, which has swapped the weights
            return make(owner)
        self._entries = self._entries[: self._size - 1]
        if self._wait > 0:
            self._wait -= 1
            return make(owner)
        self._wait = _CALLS_BETWEEN_ATTEMPTS
        found = sources(owner)
        if found is None:
            return make(owner)
        snapshot = _ops.Snapshot([*found.containers, *_torch.GLOBAL_HOOK_TABLES], found.objects, [])
        plan = make(owner)
        if snapshot.holds():  # another thread may have come between
            self._entries = [(key, snapshot, plan), *self._entries]
        return plan


def sources_of(
    layers: Iterable[nn.Module], tensors: Iterable[dict[str, Any]] = ()
) -> Sources | None:
    """The settings, children and hooks of ``layers``, and further dicts that hold ``tensors``."""
    objects, tables = list(layers), list(tensors)
    for layer in objects:
        state = vars(layer)
        # An OrderedDict can be reordered without a trace.
        if type(state["_modules"]) is not dict:
            return None
        tables += (state, state["_modules"], *(state[name] for name in _torch.CALL_HOOK_TABLES))
    values = (value for table in tables for value in list(table.values()))
    return Sources(tables, objects) if all(map(_can_be_kept, values)) else None


def tensor_tables(layers: Iterable[nn.Module]) -> list[dict[str, Any]]:
    return [table for layer in layers for table in (layer._parameters, layer._buffers)]


def _can_be_kept(value: Any) -> bool:
    """Other tensors are swapped in for one call, and may hold a graph or belong to a vmap."""
    return not isinstance(value, Tensor) or value.is_meta or type(value) is nn.Parameter

"""Keeps a module's plan between calls, for as long as nothing that it was made from has changed.

At one row, planning takes as long as the kernel call. A plan refers to the parameters, and holds
none of their values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import _has_any_global_hook

from marlx import _ops
from marlx.nn._fusion import Plan
from marlx.nn._hooks import HOOK_TABLES

Table = dict[Any, Any]
Owner = TypeVar("Owner", bound=nn.Module)

# On a module: its _Memory, or the number of calls until the next attempt at one.
_MEMORY = "_marlx_plan"
# A loss swaps the parameters for every call, and remembering costs several plans' time.
_CALLS_BETWEEN_ATTEMPTS = 16


@dataclass(slots=True)
class _Memory:
    plan: Plan
    tables: list[Table]
    fingerprint: bytes
    contents: list[Any]  # alive, so that no other object gets one of their addresses

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # a copy or a pickle starts afresh


def remembered_plan(
    owner: Owner,
    make: Callable[[Owner], Plan],
    other_tables: Callable[[Owner], list[Table] | None] = lambda owner: [],
) -> Plan:
    """``make(owner)``, which may read the modules below ``owner``, and further dicts.

    ``other_tables`` lists those, or gives None if it cannot.
    """
    if is_compiling() or _has_any_global_hook():
        return make(owner)
    state = owner.__dict__
    memory = state.get(_MEMORY, 1)  # a first call gives the classes their versions
    if type(memory) is _Memory:
        tables = memory.tables
        # A replica has the original's attributes, with other children.
        if tables[0] is state["_modules"] and _ops.fingerprint(tables) == memory.fingerprint:
            return memory.plan
    elif memory > 0:
        state[_MEMORY] = memory - 1
        return make(owner)
    elif (others := other_tables(owner)) is not None:
        memory = _remember(owner, make, others)
        if memory is not None:
            state[_MEMORY] = memory
            return memory.plan
    state[_MEMORY] = _CALLS_BETWEEN_ATTEMPTS
    return make(owner)


def tables_of(module: nn.Module) -> list[Table]:
    """The dicts that hold one module's settings, children, tensors and hooks."""
    state = vars(module)
    return [state, *(state[name] for name in ("_modules", "_parameters", "_buffers", *HOOK_TABLES))]


def _below(module: nn.Module) -> Iterator[nn.Module]:
    return (layer for layer in module.modules() if layer is not module)


def _can_be_kept(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_meta:
        return True
    # Other tensors may hold a graph or belong to a vmap. A scalar may be a slope, which plans copy.
    return type(value) is nn.Parameter and value.ndim > 0


def _remember(owner: Owner, make: Callable[[Owner], Plan], others: list[Table]) -> _Memory | None:
    tables = [owner._modules, *others]
    tables += [table for layer in _below(owner) for table in tables_of(layer)]
    contents = [part for table in tables for entry in list(table.items()) for part in entry]
    if not all(map(_can_be_kept, contents)):
        return None
    # An OrderedDict can be reordered without a trace in its fingerprint.
    if any(type(layer._modules) is not dict for layer in _below(owner)):
        return None
    fingerprint = _ops.fingerprint(tables)
    modules, trees, steps = make(owner)
    steps = [(*step[:3], step[3] and _ops.FixedLayers(step[3])) for step in steps]
    # Another thread may have come between.
    if _ops.fingerprint(tables) != fingerprint:
        return None
    return _Memory((modules, trees, steps), tables, fingerprint, contents)

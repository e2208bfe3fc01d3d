"""Runs any module once per agent on stacked tensors: under vmap if it can, else in a loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from marlx.nn._arguments import check_agent_axis
from marlx.nn._deferred import computed
from marlx.nn._hooks import has_backward_hooks
from marlx.nn._named import Tree, flatten, gather, is_buffer, owner
from marlx.nn._vmap import map_agents

# On a module that vmap has refused: why, by its training flag.
VMAP_REFUSALS = "_marlx_vmap_refusals"

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def exclusively(module: nn.Module) -> AbstractContextManager[Any]:
    """Keeps other threads out of ``module`` while it holds tensors that are not its own."""
    if torch.compiler.is_dynamo_compiling():
        return nullcontext()
    return _locks.setdefault(module, RLock())


def call_with_tree(module: nn.Module, tree: Tree, x: Any) -> Any:
    """``module(x)`` on the unstacked tensors of ``tree``."""
    with exclusively(module):
        # A Parameter would stay registered in place of the plain tensor that it stands in for.
        tensors = {
            name: tensor.view_as(tensor) if isinstance(tensor, nn.Parameter) else tensor
            for name, tensor in gather(module, tree).items()
        }
        output, rebound = _call(module, tensors, (x,), {})
        _store(module, tree, tensors, rebound)
    return output


def call_per_agent(
    module: nn.Module,
    tree: Tree | None,
    sets: Sequence[int],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    in_dims: Sequence[int | None],
    out_dim: int,
    randomness: str = "different",
) -> Any:
    """Calls ``module`` for each agent ``i`` on entry ``sets[i]`` of its stacked tensors.

    Each tensor in ``args[k]`` has the agents on axis ``in_dims[k]``; ``kwargs`` go to all alike.
    """
    args = computed(args)  # this may be a stack within a member of another
    inputs, dims, rebuild = _mapped_inputs(args, in_dims, len(sets))
    with exclusively(module):
        tensors = gather(module, tree)

        def call(own: dict[str, Tensor], own_inputs: Sequence[Any]) -> Any:
            return _call(module, own, rebuild(own_inputs), kwargs)

        def mapped() -> Any:
            return _vmap(call, tensors, sets, inputs, dims, out_dim, randomness)

        def looped() -> Any:
            return _loop(call, tensors, sets, inputs, dims, out_dim)

        if _needs_loop(module, tensors, sets) or not all(isinstance(x, Tensor) for x in inputs):
            output, rebound = looped()
        elif torch.compiler.is_dynamo_compiling():
            output, rebound = mapped()
        else:
            output, rebound = _try_vmap(module, tensors, mapped, looped)
        _store(module, tree, tensors, rebound)
    return output


def _call(
    module: nn.Module, tensors: dict[str, Tensor], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Tensor]]:
    """The output, and the buffers that the module replaced and did not change in place."""
    if not tensors:
        return module(*args, **kwargs), {}
    after = dict(tensors)
    output = torch.func.functional_call(module, after, args, dict(kwargs), tie_weights=False)
    return output, {name: new for name, new in after.items() if new is not tensors[name]}


def _store(
    module: nn.Module, tree: Tree | None, tensors: dict[str, Tensor], rebound: dict[str, Tensor]
) -> None:
    borrowed = flatten(tree) if rebound and tree is not None else {}
    for name, value in rebound.items():
        if name in borrowed:
            tensors[name].detach().copy_(value.detach())
        else:
            setattr(*owner(module, name), value)


def _has_axes(value: Any) -> bool:
    return hasattr(value, "unbind")  # tensors and tensordicts


def _mapped_inputs(
    args: tuple[Any, ...], in_dims: Sequence[int | None], n_agents: int
) -> tuple[list[Any], list[int], Callable[[Sequence[Any]], tuple[Any, ...]]]:
    """The tensors with an agent axis, that axis, and what makes ``args`` of one agent's slices."""
    flat: list[Any] = [
        ([arg], None) if isinstance(arg, Tensor) else pytree.tree_flatten(arg, is_leaf=_has_axes)
        for arg in args
    ]
    inputs, dims, places = [], [], []
    for position, ((leaves, _), dim) in enumerate(zip(flat, in_dims, strict=True)):
        for index, leaf in enumerate(leaves):
            if dim is not None and _has_axes(leaf):
                check_agent_axis(position, leaf, dim, n_agents)
                inputs.append(leaf)
                dims.append(dim % leaf.ndim)
                places.append((position, index))

    def rebuild(slices: Sequence[Any]) -> tuple[Any, ...]:
        own = [list(leaves) for leaves, _ in flat]
        for (position, index), value in zip(places, slices, strict=True):
            own[position][index] = value
        return tuple(
            leaves[0] if spec is None else pytree.tree_unflatten(leaves, spec)
            for leaves, (_, spec) in zip(own, flat, strict=True)
        )

    return inputs, dims, rebuild


def _needs_loop(module: nn.Module, tensors: dict[str, Tensor], sets: Sequence[int]) -> bool:
    """True where vmap would raise, or go wrong without raising."""
    if module.__dict__.get(VMAP_REFUSALS, {}).get(module.training):
        return True
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # vmap is no ATen operator
        return True
    # Batched tensors do not say that they require gradients, so these hooks would never fire.
    layers = list(module.modules())
    if has_backward_hooks(layers):
        return True
    # Each agent would update a gathered copy of its set's buffers.
    if max(sets) + 1 < len(sets) and any(layer._buffers for layer in layers):
        return True
    # Under vmap, torch adds the bias of a product in float32 whatever autocast says.
    return any(
        tensor.ndim > 2
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
        and not hasattr(owner(module, name)[0], "runs_on_kernels")
        for name, tensor in tensors.items()
    )


def _try_vmap(
    module: nn.Module,
    tensors: dict[str, Tensor],
    mapped: Callable[[], Any],
    looped: Callable[[], Any],
) -> Any:
    """Only running shows whether vmap takes a module: it may branch on values, or call ``item``."""
    buffers = {
        name: tensor.detach().clone()
        for name, tensor in tensors.items()
        if not isinstance(tensor, nn.Parameter) and is_buffer(module, name)
    }
    try:
        return mapped()
    except Exception as error:
        refusal = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
    for name, before in buffers.items():
        tensors[name].detach().copy_(before)
    result = looped()  # raises again if the fault was the caller's
    module.__dict__.setdefault(VMAP_REFUSALS, {})[module.training] = refusal
    return result


def _vmap(
    call: Callable[..., Any],
    tensors: dict[str, Tensor],
    sets: Sequence[int],
    inputs: list[Any],
    dims: list[int],
    out_dim: int,
    randomness: str,
) -> Any:
    if list(sets) != list(range(len(sets))):
        tensors = {name: tensor[list(sets)] for name, tensor in tensors.items()}

    def flat_call(values: list[Tensor]) -> Any:
        return call(dict(zip(tensors, values, strict=False)), values[len(tensors) :])

    values, dims = [*tensors.values(), *inputs], [0] * len(tensors) + dims
    return map_agents(flat_call, values, dims, len(sets), out_dim, randomness)


def _loop(
    call: Callable[..., Any],
    tensors: dict[str, Tensor],
    sets: Sequence[int],
    inputs: list[Any],
    dims: list[int],
    out_dim: int,
) -> Any:
    by_set = [{name: t[number] for name, t in tensors.items()} for number in range(max(sets) + 1)]
    outputs, changed = [], {}
    for agent, number in enumerate(sets):
        slices = [x[(slice(None),) * dim + (agent,)] for x, dim in zip(inputs, dims, strict=True)]
        output, rebound = call(by_set[number], slices)
        outputs.append(output)
        by_set[number].update(rebound)
        changed.update(rebound)

    def join(*values: Any) -> Any:
        if _has_axes(values[0]):
            return torch.stack(values, out_dim)
        return values[0] if all(value == values[0] for value in values) else list(values)

    rebound = {name: torch.stack([own[name] for own in by_set]) for name in changed}
    return pytree.tree_map(join, *outputs, is_leaf=_has_axes), rebound

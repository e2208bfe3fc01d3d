"""Runs sequences of torch's own layers: fused runs on the kernels, the rest one by one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from marlx import _ops
from marlx.nn._deferred import can_defer, computed
from marlx.nn._fusion import Plan, is_elementwise, plan
from marlx.nn._hooks import has_global_hooks, has_hooks
from marlx.nn._kernel_layers import KernelLinear
from marlx.nn._named import Tree
from marlx.nn._one_network import one_network
from marlx.nn._per_agent import call_per_agent, call_with_tree

_LINEAR_FORWARDS = (KernelLinear.forward, nn.Linear.forward)

# Modules in the order of their calls, and for each the tensors to use in place of its own.
Chain = tuple[Sequence[nn.Module], Sequence[Tree | None] | None]


class KernelSequential(nn.Sequential):
    """``nn.Sequential`` inside one member of a stack."""

    def forward(self, input: Any) -> Any:
        if can_defer():  # which also fuses across its ends
            return super().forward(input)
        return run_unstacked(plan_of(children_of(self, None)), input)


_SEQUENTIAL_FORWARDS = (KernelSequential.forward, nn.Sequential.forward)


def chain_of(module: nn.Module, tree: Tree | None) -> Chain:
    """What calling ``module`` calls: its layers if it is a plain Sequential, else itself."""
    if _only_calls_children(module):
        return children_of(module, tree)
    return [module], [tree]


def children_of(sequential: nn.Module, tree: Tree | None) -> Chain:
    """The chain of a Sequential's layers, whatever its own ``forward`` and hooks."""
    children: list[Any] = list(sequential._modules.values())
    for child in children:
        if child._modules:
            break
    else:
        return children, None if tree is None else [tree.get(name) for name in sequential._modules]
    modules: list[nn.Module] = []
    trees: list[Tree | None] = []
    for name, child in zip(sequential._modules, children, strict=True):
        inner, inner_trees = chain_of(child, None if tree is None else tree.get(name))
        modules += inner
        trees += inner_trees or [None] * len(inner)
    return modules, trees


def _only_calls_children(module: nn.Module) -> bool:
    return (
        type(module).forward in _SEQUENTIAL_FORWARDS
        and len(module._modules) > 0
        and not has_hooks(module)
        and not has_global_hooks()
    )


def plan_of(chain: Chain) -> Plan:
    return plan(chain[0], _LINEAR_FORWARDS, chain[1])


def run_unstacked(planned: Plan, x: Any) -> Any:
    """Runs one network, whose tensors have no axis of weight sets."""
    modules, trees, steps = planned
    for first, _, _, run in steps:
        tree = trees[first] if trees else None
        if run:
            x = one_network(computed(x), run)
        elif tree is None:
            x = modules[first](x)
        else:
            x = call_with_tree(modules[first], tree, x)
    return x


def run_stacked(
    planned: Plan,
    x: Tensor,
    in_dim: int | None,
    out_dim: int,
    sets: Sequence[int],
    team: _ops.Team = _ops.PLAIN,
    randomness: str = "different",
) -> Any:
    """Runs each agent's network. The agent axis is as in vmap; ``team`` has ``sets`` if needed."""
    modules, trees, steps = planned
    dim = in_dim
    for first, _, stop, run in steps:
        module = modules[first]
        if run:
            if dim != -2:
                x = x.unsqueeze(-2) if dim is None else _move(x, dim, -2)
            x, dim = _ops.mlp(x, run, team), -2
        elif (
            dim is not None
            and is_elementwise(module)
            and randomness == "different"
            and not (has_hooks(module) or has_global_hooks())
        ):
            x = module(x)
        else:
            tree = trees[first] if trees else None
            to = out_dim if stop == len(modules) else 0
            x, dim = call_per_agent(module, tree, sets, (x,), {}, [dim], to, randomness), to
    return x if dim is None or dim == out_dim else _move(x, dim, out_dim)


def _move(x: Any, source: int, destination: int) -> Any:
    if source == destination:
        return x
    ndim = x.ndim
    if not -ndim <= destination < ndim:
        raise ValueError(f"out_dim: expected one of the output's {ndim} axes, got {destination}")
    if abs(source - destination) == ndim:
        return x
    return x.movedim(source, destination)

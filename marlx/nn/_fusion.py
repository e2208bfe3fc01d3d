"""Finds, in a sequence of layers, the runs that one kernel call computes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from marlx import _ops
from marlx.nn._hooks import has_global_hooks, has_hooks, tell_watchers, watchers
from marlx.nn._named import Tree

# The first and last index of a run's linear layers, the index after the run, and the run.
# A module that runs on its own has an empty one. A run holds the fields of ``_ops.Layer`` as plain
# tuples, which are several times cheaper to make.
Step = tuple[int, int, int, list[Any]]
# The modules and trees that ``plan`` was given, and its steps.
Plan = tuple[Sequence[nn.Module], Sequence[Tree | None] | None, list[Step]]

_IDENTITY, _activation_of = _ops.IDENTITY, _ops.activation_of
_NO_NORM: tuple[Any, ...] = (None, None, None)
_ELEMENTWISE = (
    nn.AlphaDropout,
    nn.CELU,
    nn.Dropout,
    nn.Hardshrink,
    nn.Hardsigmoid,
    nn.Hardswish,
    nn.Hardtanh,
    nn.LogSigmoid,
    nn.ReLU6,
    nn.SELU,
    nn.Softplus,
    nn.Softshrink,
    nn.Softsign,
    nn.Tanhshrink,
    nn.Threshold,
)


def is_elementwise(module: nn.Module) -> bool:
    """True if calling ``module`` on the whole team's tensor is calling it per agent."""
    return type(module) in _ELEMENTWISE or _ops.activation_of(module) is not None


def plan(
    modules: Sequence[nn.Module],
    linear_forwards: tuple[Callable[..., Any], ...],
    trees: Sequence[Tree | None] | None = None,
    junctions: bool = False,
) -> Plan:
    """Splits ``modules`` into runs of linear [, LayerNorm] [, activation] and single modules.

    A module is linear if its class's ``forward`` is one of ``linear_forwards``. ``trees`` holds,
    per module, tensors to use for its own. With ``junctions``, two linear layers share a call only
    if the first one's ``_outlet`` equals the second's ``_inlet``.
    """
    if has_global_hooks():
        return modules, trees, [(index, index, index + 1, []) for index in range(len(modules))]
    # One flat loop: at one row, each Python call in here shows in the module's time.
    steps: list[Step] = []
    run: list[Any] = []
    first = last = 0
    weight = bias = None  # of the linear layer that can still take a norm or an activation
    activation, norm = _IDENTITY, _NO_NORM
    for index, module in enumerate(modules):
        pair = None
        if has_hooks(module):
            pass
        elif type(module).forward in linear_forwards:
            pair = weight_and_bias(module, trees[index] if trees else None)
        elif weight is not None:
            found = _activation_of(module)
            if found is not None and activation is _IDENTITY:
                activation = found
                continue
            if found is _IDENTITY or _is_idle_dropout(module):
                continue
            if activation is _IDENTITY and norm[0] is None:
                norm = _norm_after(weight, module, trees[index] if trees else None)
                if norm[0] is not None:
                    continue
        if weight is not None:
            run.append((weight, bias, activation, norm[0], norm[1], norm[2]))
            activation, norm = _IDENTITY, _NO_NORM
            if pair is None or (junctions and modules[last]._outlet != module._inlet):
                steps.append((first, last, index, run))
                run = []
        if pair is None:
            weight = None
            steps.append((index, index, index + 1, []))
        else:
            weight, bias = pair
            first, last = first if run else index, index
    if weight is not None:
        run.append((weight, bias, activation, norm[0], norm[1], norm[2]))
        steps.append((first, last, len(modules), run))
    if watchers and not is_dynamo_compiling():
        for first, _, stop, run in steps:
            if run:
                tell_watchers(modules[first:stop], len(run))
    return modules, trees, steps


def _is_idle_dropout(module: nn.Module) -> bool:
    return type(module) is nn.Dropout and (not module.training or module.p == 0)


def _norm_after(weight: Tensor, module: Any, tree: Tree | None) -> tuple[Any, ...]:
    """The eps, weight and bias of a LayerNorm over the outputs of ``weight``, if it is one."""
    if type(module).forward is not nn.LayerNorm.forward:
        return _NO_NORM
    affine = weight_and_bias(module, tree)
    if affine is None or tuple(module.normalized_shape) != (weight.shape[-2],):
        return _NO_NORM
    stacked_alike = affine[0] is None or affine[0].ndim == weight.ndim - 1
    return (module.eps, *affine) if stacked_alike else _NO_NORM


def weight_and_bias(module: nn.Module, tree: Tree | None) -> tuple[Any, Any] | None:
    """None if either is computed, as by a parametrization, which must see one agent's tensors."""
    usual: Tree = tree or module._parameters
    if "weight" in usual and "bias" in usual:
        return usual["weight"], usual["bias"]
    found = []
    for name in ("weight", "bias"):
        if tree is not None and name in tree:
            found.append(tree[name])
        elif name in module._parameters or name in module.__dict__:  # tensordict uses the latter
            found.append(getattr(module, name))
        else:
            return None
    return found[0], found[1]

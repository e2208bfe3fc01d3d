"""Runs a Sequential of torch's own layers for a whole team. Known layers need no tracing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marlx import _ops, _torch
from marlx._modules import dotted, is_elementwise, network_of, segments_of, torch_class
from marlx._stacking._structure import checked_axis

# The layers in the order of their calls, with their names.
type NamedLayers = list[tuple[str, nn.Module]]
# Calls the layers of these names member by member: (names, x, in_dim, out_dim).
type LoopOver = Callable[[Sequence[str], Tensor, int | None, int], Any]


def chain_of(module: nn.Module, path: str = "") -> NamedLayers | None:
    """None unless ``module`` is one of torch's plain layers, or a Sequential of such."""
    kind = torch_class(module)
    if kind is nn.Sequential:
        return chain_of_children(module, path)
    is_layer = kind is not None and not module._modules
    # A recurrent layer returns several results, and in a graph it reaches the kernels.
    return [(path, module)] if is_layer and not isinstance(module, _RECURRENT) else None


_RECURRENT = (nn.RNNBase, nn.RNNCellBase)


def chain_of_children(
    module: nn.Module, path: str = "", last: nn.Module | None = None
) -> NamedLayers | None:
    """With ``last``, that stands for the last child."""
    chain: NamedLayers = []
    children = list(module._modules.items())
    if last is not None:
        children[-1] = children[-1][0], last
    for name, child in children:
        inner = None if child is None else chain_of(child, dotted(path, name))
        if inner is None:
            return None
        chain += inner
    return None if _torch.has_global_hooks() else chain


def common_chain(members: Sequence[nn.Module]) -> NamedLayers | None:
    """The first member's chain, if it stands for those of all."""
    chain = None if _torch.has_global_hooks() else chain_of(members[0])
    if not chain or _writes_to_input(chain):
        return None
    settings = _settings_of(chain)
    if settings is None:
        return None
    for member in members[1:]:
        other = chain_of(member)
        if other is None or _settings_of(other) != settings:
            return None
    return chain


def _settings_of(chain: NamedLayers) -> list[Any] | None:
    """All that the layers' results depend on, besides their tensors."""
    settings = []
    for path, layer in chain:
        constants = [getattr(layer, name, None) for name in getattr(layer, "__constants__", ())]
        if any(isinstance(value, Tensor) for value in constants):
            return None
        if layer._buffers and sum(other is layer for _, other in chain) > 1:
            return None  # layer by layer, members that share it would update it in another order
        settings.append((path, type(layer), layer.training, constants))
    return settings


def _writes_to_input(chain: NamedLayers) -> bool:
    for _, layer in chain:
        if getattr(layer, "inplace", False):
            return True
        if isinstance(layer, nn.Linear | nn.LayerNorm | nn.Conv2d):
            return False
    return False


class _Step(NamedTuple):
    """A kernel call or a function of the team's tensor, or else layers to loop over.

    A step with BatchNorms has its names too, since it takes only some inputs.
    """

    layers: list[nn.Module]
    function: Callable[[Tensor], Tensor] | None = None
    names: Sequence[str] = ()
    axis: int = -2  # where the function has the agents
    batch_norms: "_BatchNorms | None" = None
    reason: str = ""  # why it is no kernel call


class LayerPlan:
    """``tensors`` have an entry per agent on axis 0 or, with ``unstacked``, are one network's.

    ``are_own`` says that no two agents share an entry, so that a layer may write to its buffers.
    """

    def __init__(
        self,
        chain: NamedLayers,
        tensors: Mapping[str, Tensor],
        unstacked: bool = False,
        are_own: bool = False,
    ) -> None:
        self._unstacked = unstacked
        self._steps: list[_Step] = []
        networks = [
            None
            if torch_class(layer) is nn.BatchNorm1d and not are_own
            else network_of(layer, lambda name, path=path: tensors.get(dotted(path, name)))  # type: ignore[misc]
            for path, layer in chain
        ]
        for start, stop, network in segments_of(networks):
            step = self._step_of(chain[start:stop], network, networks[start], tensors)
            before = self._steps[-1] if self._steps else None
            if network is None and before is not None and before.function is None:
                # Going on in the loop spares stacking the members' results in between.
                names = [*before.names, chain[start][0]]
                self._steps[-1] = _Step([*before.layers, *step.layers], None, names)
            else:
                self._steps.append(step)
        self.needs_members = any(len(step.names) > 0 for step in self._steps)
        self.is_random = any(_draws_masks(layer) for _, layer in chain)
        self._keeps_rows = not any(
            torch_class(layer) in (nn.Conv2d, nn.Flatten) for _, layer in chain
        )
        only: Any = self._steps[0].function if len(self._steps) == 1 else None
        is_one_call = isinstance(only, _ops.PreparedCall) and not self.needs_members
        # PreparedCall.shortcut, if the whole network is one kernel call.
        self.shortcut: Callable[[Any], Tensor | None] = (
            only.shortcut if is_one_call else _no_shortcut
        )

    def _step_of(
        self,
        chain: NamedLayers,
        network: _ops.Network[Tensor] | None,
        first: _ops.Network[Tensor] | None,
        tensors: Mapping[str, Tensor],
    ) -> _Step:
        """For layers that are one ``network``, or else for one layer, which computes ``first``."""
        names, layers = [path for path, _ in chain], [layer for _, layer in chain]
        has_norms = first is not None and any(
            torch_class(layer) is nn.BatchNorm1d for layer in layers
        )
        norms = _BatchNorms(chain, tensors) if has_norms else None
        if network is not None:
            axis = -4 if network.layout == _ops.IMAGES else -2
            call = _ops.prepare(network, self._unstacked)
            return _Step(layers, call, names if has_norms else (), axis, norms)
        layer, stage = layers[0], None if first is None else first.stages[0]
        reason = _ops.why_unfused(first, type(layer).__name__)
        if isinstance(stage, _ops.BatchNormStage):
            return _Step(layers, lambda x: _ops.team_batch_norm(x, stage), names, -2, norms, reason)
        if isinstance(stage, _ops.NormStage):
            norm: Any = _ops.with_tensors(stage, lambda v: v[None]) if self._unstacked else stage
            return _Step(layers, lambda x: _ops.normalize(x, norm), reason=reason)
        if is_elementwise(layer) or (torch_class(layer) is nn.Flatten and layer.end_dim == -1):
            return _Step(layers, layer.forward, reason=reason)
        return _Step(layers, None, names)

    def run(
        self, x: Tensor, in_dim: int | None, out_dim: int, count: int, loop: LoopOver | None = None
    ) -> Any:
        """The agents' axis is as in vmap. A plan that ``needs_members`` must be given ``loop``."""
        # Counted from the end. The axis has a size of 1 while x is the same for all agents.
        dim = in_dim if in_dim is None or in_dim < 0 else in_dim - x.ndim
        is_explaining, is_own = _ops.is_explaining(), False
        for step in self._steps:
            function, norms = step.function, step.batch_norms
            if function is None or (norms is not None and not norms.take(x, dim)):
                assert loop is not None
                if dim is not None and x.shape[dim] != count:
                    x, dim = x.squeeze(dim), None
                if step is self._steps[-1]:
                    return loop(step.names, x, dim, out_dim)
                x, dim, is_own = loop(step.names, x, dim, -2), -2, True
                continue
            if isinstance(step.layers[0], nn.Flatten):
                x, dim = _flatten(step.layers[0], x, dim), -2
                continue
            if is_explaining:
                _ops.remark(step.layers, step.reason)
            x, dim, is_own = _with_agents_at(x, dim, step.axis), step.axis, not step.reason
            if step.reason and x.shape[dim] != count:
                x = _for_each_agent(x, dim, count)  # each draws its own masks
            x = function(x)
            if norms is not None:
                norms.count_batch()
        assert dim is not None
        if x.shape[dim] != count:
            x, is_own = _for_each_agent(x, dim, count), False
        return as_result(x, x.ndim + dim, out_dim, is_own)

    def run_unstacked(self, x: Tensor) -> Tensor:
        """``x [*B,I] -> [*B,O]``, for a plan that does not need members."""
        if not self._keeps_rows:
            return self.run(x, None, 0, 1).squeeze(0)
        # With one weight set the CPU kernels treat agents as rows, so a batch axis can stand for
        # them. A traced graph would fix its size.
        needs_axis = x.ndim < 2 or not x.is_cpu or torch.compiler.is_compiling()
        x, is_explaining = x.unsqueeze(-2) if needs_axis else x, _ops.is_explaining()
        for step in self._steps:
            if is_explaining:
                _ops.remark(step.layers, step.reason)
            x = step.function(x)  # type: ignore[misc]
        return x.squeeze(-2) if needs_axis else x


def _with_agents_at(x: Tensor, dim: int | None, axis: int) -> Tensor:
    if axis == -4 and x.ndim - (dim is not None) not in (3, 4):
        shape = [size for index, size in enumerate(x.shape) if index - x.ndim != dim]
        raise ValueError(
            f"x: expected each member's shape to be [channels, height, width] or a batch of those, "
            f"got {shape}"
        )
    if dim is None:
        return x.unsqueeze(axis)
    return x if dim == axis else x.movedim(dim, axis)


def _for_each_agent(x: Tensor, dim: int, count: int) -> Tensor:
    return x.expand([count if index - x.ndim == dim else -1 for index in range(x.ndim)])


def _flatten(layer: Any, x: Tensor, dim: int | None) -> Tensor:
    """Each member's last axes as one, with the agents before it."""
    start, member_ndim = layer.start_dim, x.ndim - (dim is not None)
    if not -member_ndim <= start < member_ndim:
        raise IndexError(f"start_dim: expected one of a member's {member_ndim} axes, got {start}")
    start %= member_ndim
    return (x.unsqueeze(start) if dim is None else x.movedim(dim, start)).flatten(start + 1)


def _no_shortcut(x: Any) -> Tensor | None:
    return None


def team_wide_plan(
    chain: NamedLayers | None, tensors: Mapping[str, Tensor], unstacked: bool = False
) -> LayerPlan | None:
    """The plan for ``chain`` if all its layers can run for the whole team, without members."""
    plan = LayerPlan(chain, tensors, unstacked) if chain and not _writes_to_input(chain) else None
    return None if plan is None or plan.needs_members else plan


class _BatchNorms:
    """The ``nn.BatchNorm1d`` layers of one step."""

    def __init__(self, chain: NamedLayers, tensors: Mapping[str, Tensor]) -> None:
        norms = [(path, layer) for path, layer in chain if torch_class(layer) is nn.BatchNorm1d]
        names = [
            dotted(path, name) for path, _ in norms for name in ("running_mean", "running_var")
        ]
        self._statistics = [tensors[name] for name in names]
        counters = [dotted(path, "num_batches_tracked") for path, norm in norms if norm.training]
        self._counters = [tensors[name] for name in counters if name in tensors]
        # Only the first layer of a step can be in training.
        self._features = norms[0][1].num_features if chain[0][1] is norms[0][1] else None

    def take(self, x: Tensor, dim: int | None) -> bool:
        """Several rows of features, in eager code, and statistics that can be updated as one."""
        if dim is None or x.ndim != 3:
            return dim is None and x.ndim == 2 and self.take(x.unsqueeze(-2), -2)
        rows, features = (size for index, size in enumerate(x.shape) if index - 3 != dim)
        return (
            _ops.is_eager()
            and (rows > 1 or not self._counters)
            and self._features in (None, features)
            and all(statistic.is_contiguous() for statistic in self._statistics)
        )

    def count_batch(self) -> None:
        for counter in self._counters:
            counter.add_(1)


def as_result(y: Tensor, axis: int, out_dim: int, is_own: bool) -> Tensor:
    """``y`` as ``torch.stack`` would give it: contiguous, and in memory that nothing else uses."""
    target = checked_axis(out_dim, y.ndim)
    y = y if target == axis else y.movedim(axis, target)
    return y.contiguous() if is_own else y.clone(memory_format=torch.contiguous_format)


def _draws_masks(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Dropout | nn.AlphaDropout) and layer.training and layer.p > 0

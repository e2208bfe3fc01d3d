"""Describes torch's own layers as stages, and groups a sequence of them into networks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from marlx import _ops, _torch

# Each of torch's own layers, with the forward that it had at import: it may be patched since.
TORCH_FORWARDS = {
    kind: kind.forward
    for kind in vars(nn.modules).values()
    if isinstance(kind, type) and issubclass(kind, nn.Module)
}
_UNFUSED_ELEMENTWISE = (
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


def has_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward``, global hooks aside."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def torch_class(module: nn.Module) -> type | None:
    """The class of ``module`` if it is exactly one of torch's own, unpatched and without hooks."""
    kind = type(module)
    # A layer that holds stacked weights has a subclass, which only changes how it is initialised.
    ordinary = getattr(kind, "ordinary_class", kind)
    is_plain = TORCH_FORWARDS.get(ordinary) is kind.forward and not has_hooks(module)
    return ordinary if is_plain else None


def is_elementwise(module: nn.Module) -> bool:
    """Whether its ``forward`` on the whole team's tensor is its ``forward`` for each agent."""
    if type(module) in _UNFUSED_ELEMENTWISE:
        return TORCH_FORWARDS[type(module)] is type(module).forward
    return _ops.activation_of(module) is not None


def network_of(module: Any, tensor: Callable[[str], Any]) -> _ops.Network[Tensor] | None:
    """What ``module`` computes with its ``tensor(name)``, if the kernels have stages for it."""
    kind = torch_class(module)
    if kind is nn.GLU:
        return _ops.GLU if module.dim == -1 else None
    stage = None if kind is None else _stage_of(module, kind, tensor)
    return None if stage is None else _ops.lone(stage)


def _stage_of(module: Any, kind: type, tensor: Callable[[str], Any]) -> _ops.Stage[Tensor] | None:
    weight, bias = tensor("weight"), tensor("bias")
    if kind is nn.Linear:
        return None if weight is None else _ops.LinearStage(weight, bias, weight.shape[-2])
    if kind is nn.Conv2d:
        is_plain = (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        if weight is None or not is_plain:
            return None
        geometry = weight.shape[-2:], module.stride, module.padding
        return _ops.convolution_stage(weight, bias, *geometry)
    if kind is nn.LayerNorm or kind is nn.RMSNorm:
        lacks_weight = weight is None and module.elementwise_affine
        if len(module.normalized_shape) != 1 or lacks_weight or (module.eps or 0) < 0:
            return None
        eps = -1.0 if module.eps is None else module.eps
        return _ops.NormStage(weight, bias, module.normalized_shape[0], kind is nn.LayerNorm, eps)
    if kind is nn.BatchNorm1d:
        mean, variance = tensor("running_mean"), tensor("running_var")
        if mean is None or module.momentum is None or not module.track_running_stats:
            return None
        options = module.training, module.eps, module.momentum
        return _ops.BatchNormStage(weight, bias, mean, variance, *options)
    if kind is nn.Dropout:
        probability = module.p if module.training else 0
        return _ops.DropoutStage(probability) if 0 <= probability < 1 else None
    return _ops.activation_of(module)


class Segment(NamedTuple):
    """The layers from ``start`` up to ``stop``: one kernel call, or one layer without a network."""

    start: int
    stop: int
    network: _ops.Network[Tensor] | None


def segments_of(layers: Sequence[_ops.Network[Tensor] | None]) -> list[Segment]:
    segments: list[Segment] = []
    start = 0
    while start < len(layers):
        run = [] if _torch.has_global_hooks() else _run_at(layers, start)
        if any(_ops.has_product(stage) for layer in run for stage in layer.stages):
            segments.append(Segment(start, start + len(run), _ops.in_sequence(run)))
        else:
            segments.append(Segment(start, start + 1, None))
        start = segments[-1].stop
    return segments


def _run_at(
    layers: Sequence[_ops.Network[Tensor] | None], start: int
) -> list[_ops.Network[Tensor]]:
    """As many layers as one call can take."""
    run: list[_ops.Network[Tensor]] = []
    stages: list[_ops.Stage[Tensor]] = []
    for layer in layers[start:]:
        if layer is None or (run and _ops.needs_whole_batch(layer.stages[0])):
            break
        stages += layer.stages
        if not _ops.fit_one_call(stages):
            break
        run.append(layer)
    return run

"""The MLP family: its checks, its plain-torch reference and its entry point."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from marlx._ops import checks, reference, slots
from marlx._ops.activations import activate
from marlx._ops.extension import native
from marlx._ops.kernel import Kernel, Layout, RunKernel, Tensors
from marlx._ops.network import MAX_LAYERS, Layer
from marlx._ops.registration import register
from marlx._ops.slots import Settings
from marlx._ops.stage_functions import normalize
from marlx._ops.stages import NormStage
from marlx._ops.team import PLAIN, Team, output_mask

# Elements of a common input that the agents would read in all; from here a second call repays.
_LEAST_JOINT_READS = 2**19


class _MlpKernel(Kernel):
    name = "mlp"
    data_slots = slots.MLP_DATA_SLOTS
    x_axes = ("agents", "features")
    native_forward = staticmethod(native.mlp_forward)
    native_backward = staticmethod(native.mlp_backward)
    native_prepared = native.PreparedMlp

    def run_in_stages(
        self, run: RunKernel, tensors: Tensors, settings: Settings, ensemble: bool
    ) -> Sequence[Tensor] | None:
        if not is_wide_and_common(
            tensors[0], tensors[self.data_slots], tensors[1], settings.team, 2
        ):
            return None
        x, _, (first, *rest) = slots.decode_mlp(tensors, settings)
        # A norm is over one agent's features, and one weight set is one layer already.
        if first.norm_eps is not None or first.weight.shape[-3] == 1:
            return None
        if rest and is_half(x):
            return None
        self.layout(tensors, settings, ensemble)  # while errors can still name the caller's shapes
        hidden = as_one_layer(run, x, first)
        return run(self, *slots.encode_mlp(hidden, None, rest)) if rest else [hidden]

    def layout(self, tensors: Tensors, settings: Settings, ensemble: bool) -> Layout:
        x, active, layers = slots.decode_mlp(tensors, settings)
        checks.check_tensor("x", x, self.x_axes)
        first = checks.check_weight("weight of layer 0", layers[0].weight, ensemble)
        stack, width = first.shape[:-2], first.shape[-1]
        saved_per_row = 0
        for index, layer in enumerate(layers):
            name = f"weight of layer {index}"
            out = checks.check_weight(name, layer.weight, ensemble).shape[-2]
            checks.check_like(name, layer.weight, first, [(*stack, out, width)])
            width = out
            for field in ("bias", "norm_weight", "norm_bias"):
                if (vector := getattr(layer, field)) is not None:
                    checks.check_like(f"{field} of layer {index}", vector, first, [(*stack, width)])
            if index + 1 < len(layers) or not layer.is_linear:
                saved_per_row += width
        agents = checks.count_agents(settings.team, stack[-1], [x, active])
        checks.check_input(x, first, settings.team, agents)
        rows = (*x.shape[:-2], agents)
        if active is not None:
            checks.check_like("active", active.squeeze(-1), first, [rows], torch.bool)
        return Layout(agents, [(*rows, width)], prod(rows) * saved_per_row)

    def reference(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        team, ensemble = settings.team, self.is_ensemble(tensors)
        x, active, layers = slots.decode_mlp(tensors, settings)
        x = reference.masked_input(x, team, active)
        for by_set in layers:
            layer = by_set.with_parameters(lambda p: reference.per_agent(p, team, ensemble))
            x = reference.linear(x, layer.weight, layer.bias)
            if layer.norm_eps is not None:
                x = normalize(
                    x, NormStage(layer.norm_weight, layer.norm_bias, 0, True, layer.norm_eps)
                )
            x = activate(x, layer.activation)
        y = reference.masked(x, output_mask(team, x.shape[-1], x.device), active)
        agents = len(team.in_sizes) or y.shape[-2]
        return [y.expand(*y.shape[:-2], agents, y.shape[-1]).contiguous()]

    def output_features(self, tensors: Tensors) -> int:
        return slots.mlp_weights(tensors)[-1].shape[-2]

    def describe(self, tensors: Tensors, settings: Settings) -> tuple[str, int]:
        return "mlp", slots.mlp_depth(settings)


MLP_KERNEL = _MlpKernel()
run_mlp = register(MLP_KERNEL)


def is_wide_and_common(
    x: Any, weight: Any, active: Tensor | None, team: Team, inputs_per_output: int
) -> bool:
    """Whether x is common to a plain team, large, and that many times as wide as the layer."""
    if x.is_nested or x.shape[-2:-1] != (1,) or weight is None or weight.ndim < 3:
        return False
    sets, out, width = weight.shape[-3:]
    return (
        width >= inputs_per_output * out
        and x.numel() * sets >= _LEAST_JOINT_READS
        and active is None
        and not any(team)
        and (sets == 1 or weight.stride(-3) == out * weight.stride(-2))
    )


def is_half(x: Tensor) -> bool:
    """Then a result between two stages would be rounded, but only for large batches."""
    return x.element_size() < 4


def as_one_layer(run: RunKernel, x: Tensor, layer: Layer[Tensor]) -> Tensor:
    """All agents' layers on their common x, as one wide layer.

    x is then read once, and its gradient is one tensor and not one per agent.
    """
    stacked = layer.weight
    weight = stacked.flatten(-3, -2).unsqueeze(-3)
    bias = None if layer.bias is None else layer.bias.flatten(-2).unsqueeze(-2)
    (joint,) = run(MLP_KERNEL, *slots.encode_mlp(x, None, [Layer(weight, bias, layer.activation)]))
    return joint.view(*x.shape[:-2], *stacked.shape[-3:-1])


def activity_flags(active: Tensor | None) -> Tensor | None:
    """`active [*B, A]` with the feature axis that the kernels' data has."""
    if active is None:
        return None
    return checks.check_tensor("active", active, ["agents"]).unsqueeze(-1)


def mlp(
    x: Tensor,
    layers: Sequence[Layer[Tensor]],
    team: Team = PLAIN,
    active: Tensor | None = None,
    unstacked: bool = False,
) -> Tensor:
    """x [*B, A or 1, I] -> [*B, A, O], contiguous. `active` is bool [*B, A].

    A is 1 if nothing says otherwise, so a shared network on a shared input runs once. With
    `unstacked`, the layers are one shared network whose tensors have no axis S.
    """
    if len(layers) > MAX_LAYERS:
        x = mlp(x, layers[:MAX_LAYERS], Team(team.sets, team.in_sizes, ()), active, unstacked)
        return mlp(x, layers[MAX_LAYERS:], Team(team.sets, (), team.out_sizes), active, unstacked)
    return run_mlp(*slots.encode_mlp(x, activity_flags(active), layers, team), unstacked)[0]

"""The MLP family. Slots: x, active, then weight, bias, norm_weight, norm_bias for each layer.

Per layer, the codes are its activation and whether it has a norm; the constants are the
activation's alpha and the norm's eps.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from marlx._ops import checks, reference
from marlx._ops.activations import IDENTITY, Activation, activate
from marlx._ops.extension import native
from marlx._ops.kernel import Kernel, Layout, Run, Settings, Tensors, required
from marlx._ops.registration import register
from marlx._ops.team import PLAIN, Team, output_mask

MAX_LAYERS: int = native.MAX_LAYERS

# Elements of a common input that the agents would read in all; from here a second call repays.
_LEAST_JOINT_READS = 2**19


class Layer(NamedTuple):
    """A linear map, then LayerNorm unless `norm_eps` is None, then the activation."""

    weight: Tensor  # [S, O, I]
    bias: Tensor | None = None  # [S, O], like the norm's parameters
    activation: Activation = IDENTITY
    norm_eps: float | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None


class FixedLayers(list[Layer]):
    """Layers that never change, and so need not be laid out anew for each call."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.laid_out = _lay_out(layers)


def _lay_out(layers: Sequence[Layer]) -> tuple[list[Tensor | None], list[int], list[float]]:
    """The parameters' slots, the codes and the constants."""
    parameters: list[Tensor | None] = []
    codes: list[int] = []
    constants: list[float] = []
    for weight, bias, (code, alpha), eps, norm_weight, norm_bias in layers:
        parameters += (weight, bias, norm_weight, norm_bias)
        codes += (code, 0 if eps is None else 1)
        constants += (alpha, 0.0 if eps is None else eps)
    return parameters, codes, constants


def _layers(tensors: Tensors, settings: Settings) -> list[Layer]:
    layers = []
    for index in range(len(settings.codes) // 2):
        weight, bias, norm_weight, norm_bias = tensors[2 + 4 * index : 6 + 4 * index]
        code, has_norm = settings.codes[2 * index : 2 * index + 2]
        alpha, eps = settings.constants[2 * index : 2 * index + 2]
        weight = checks.check_tensor(f"weight of layer {index}", weight)
        activation = Activation(code, alpha)
        layers.append(
            Layer(weight, bias, activation, eps if has_norm else None, norm_weight, norm_bias)
        )
    return layers


class _Mlp(Kernel):
    name = "mlp"
    data_slots = 2
    x_axes = ("agents", "features")
    native_forward = staticmethod(native.mlp_forward)
    native_backward = staticmethod(native.mlp_backward)

    def run_in_stages(
        self, run: Run, tensors: Tensors, settings: Settings, ensemble: bool
    ) -> Sequence[Tensor] | None:
        x, active, weight, bias = tensors[:4]
        codes, constants, team, _ = settings
        has_norm = codes[1]
        if has_norm or not is_wide_and_common(x, weight, active, team, 2):
            return None
        if required(weight).shape[-3] == 1:  # one layer already
            return None
        self.layout(tensors, settings, ensemble)  # while errors can still name the caller's shapes
        first = settings._replace(codes=codes[:2], constants=constants[:2])
        hidden = as_one_layer(run, required(x), required(weight), bias, first)
        if len(codes) == 2:
            return [hidden]
        rest = settings._replace(codes=codes[2:], constants=constants[2:])
        return run(self, [hidden, None, *tensors[6:]], rest)

    def layout(self, tensors: Tensors, settings: Settings, ensemble: bool) -> Layout:
        x = checks.check_tensor("x", tensors[0], self.x_axes)
        active = tensors[1]
        layers = _layers(tensors, settings)
        first = checks.check_weight("weight of layer 0", layers[0].weight, ensemble)
        stack, width = first.shape[:-2], first.shape[-1]
        saved_per_row = 0
        for index, layer in enumerate(layers):
            name = f"weight of layer {index}"
            out = checks.check_weight(name, layer.weight, ensemble).shape[-2]
            checks.check_like(name, layer.weight, first, [(*stack, out, width)])
            for field in ("bias", "norm_weight", "norm_bias"):
                if (vector := getattr(layer, field)) is not None:
                    checks.check_like(f"{field} of layer {index}", vector, first, [(*stack, out)])
            width = out
            is_linear = layer.norm_eps is None and layer.activation.code == IDENTITY.code
            if index + 1 < len(layers) or not is_linear:
                saved_per_row += out
        agents = checks.count_agents(settings.team, stack[-1], [x, active])
        checks.check_input(x, first, settings.team, agents)
        rows = (*x.shape[:-2], agents)
        if active is not None:
            checks.check_like("active", active.squeeze(-1), first, [rows], torch.bool)
        return Layout(agents, [(*rows, width)], prod(rows) * saved_per_row)

    def reference(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        team, ensemble = settings.team, self.is_ensemble(tensors)
        x, active = required(tensors[0]), tensors[1]
        parameters = [
            p if p is None else reference.per_agent(p, team, ensemble) for p in tensors[2:]
        ]
        x = reference.masked_input(x, team, active)
        for layer in _layers([x, active, *parameters], settings):
            x = reference.linear(x, layer.weight, layer.bias)
            if layer.norm_eps is not None:
                x = F.layer_norm(x, x.shape[-1:], eps=layer.norm_eps)
                if layer.norm_weight is not None:
                    x = x * reference.beside(layer.norm_weight, x)
                if layer.norm_bias is not None:
                    x = x + reference.beside(layer.norm_bias, x)
            x = activate(x, *layer.activation)
        y = reference.masked(x, output_mask(team, x.shape[-1], x.device), active)
        agents = len(team.in_sizes) or y.shape[-2]
        return [y.expand(*y.shape[:-2], agents, y.shape[-1]).contiguous()]

    def output_features(self, tensors: Tensors) -> int:
        return required(tensors[-4]).shape[-2]

    def describe(self, settings: Settings) -> tuple[str, int]:
        return "mlp", len(settings.codes) // 2


_KERNEL = _Mlp()
_run = register(_KERNEL)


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


def as_one_layer(
    run: Run, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    """All agents' layers on their common x, as one wide layer.

    x is then read once, and its gradient is one tensor and not one per agent.
    """
    joint_weight = weight.flatten(-3, -2).unsqueeze(-3)
    joint_bias = None if bias is None else bias.flatten(-2).unsqueeze(-2)
    (joint,) = run(_KERNEL, [x, None, joint_weight, joint_bias, None, None], settings)
    return joint.view(*x.shape[:-2], *weight.shape[-3:-1])


def mlp(
    x: Tensor,
    layers: Sequence[Layer],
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
    if active is not None:
        active = checks.check_tensor("active", active, ["agents"]).unsqueeze(-1)
    parameters, codes, constants = (
        layers.laid_out if type(layers) is FixedLayers else _lay_out(layers)
    )
    return _run([x, active, *parameters], Settings(codes, constants, team), unstacked)[0]

"""The format in which calls reach the operators and the extension, written and read only here.

A call is a list of tensors in fixed slots, None where absent, and `Settings`.

| family | slots | codes | constants |
| --- | --- | --- | --- |
| mlp | x, active, then each layer's `parameters` | per layer: activation, has a norm | alpha, eps |
| recurrent | the fields of `RecurrentTensors` | cell, whether states are stored per step | none |

csrc/bindings/mlp.h and recurrent.h are the other end. network_slots.py has the third family.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from marlx._ops import extension
from marlx._ops.activations import Activation
from marlx._ops.cells import CELLS, Cell
from marlx._ops.network import Layer
from marlx._ops.team import PLAIN, Team

MLP_DATA_SLOTS = 2
RECURRENT_DATA_SLOTS = 6

OPERATOR_SCHEMA = (
    "Tensor?[] tensors, int[] codes, float[] constants, int[] sets, int[] in_sizes,"
    " int[] out_sizes, int build"
)


class Settings(NamedTuple):
    """All of a call but its tensors."""

    codes: Sequence[int]
    constants: Sequence[float]
    team: Team


class RecurrentTensors(NamedTuple):
    """Tensors, or what stands for them in a graph."""

    x: Any
    active: Any
    is_init: Any
    state_factor: Any
    h: Any
    c: Any
    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any


def encode_mlp[T](
    x: T, active: T | None, layers: Sequence[Layer[T]], team: Team = PLAIN
) -> tuple[list[T | None], Settings]:
    tensors: list[T | None] = [x, active]
    codes: list[int] = []
    constants: list[float] = []
    for weight, bias, (code, alpha), eps, norm_weight, norm_bias in layers:
        tensors += (weight, bias, norm_weight, norm_bias)
        codes += (code, 0 if eps is None else 1)
        constants += (alpha, 0.0 if eps is None else eps)
    return tensors, Settings(codes, constants, team)


def decode_mlp(tensors: Sequence[Any], settings: Settings) -> tuple[Any, Any, list[Layer[Any]]]:
    """x, active and the layers."""
    layers = []
    for index in range(mlp_depth(settings)):
        first = MLP_DATA_SLOTS + 4 * index
        weight, bias, norm_weight, norm_bias = tensors[first : first + 4]
        code, has_norm = settings.codes[2 * index : 2 * index + 2]
        alpha, eps = settings.constants[2 * index : 2 * index + 2]
        norm_eps = eps if has_norm else None
        layers.append(
            Layer(weight, bias, Activation(code, alpha), norm_eps, norm_weight, norm_bias)
        )
    return tensors[0], tensors[1], layers


def mlp_depth(settings: Settings) -> int:
    return len(settings.codes) // 2


def mlp_weights(tensors: Sequence[Any]) -> Sequence[Any]:
    return tensors[MLP_DATA_SLOTS::4]


def encode_recurrent(cell: Cell, stored: bool = False, team: Team = PLAIN) -> Settings:
    return Settings((cell.code, 1 if stored else 0), (), team)


def decode_recurrent(settings: Settings) -> tuple[Cell, bool]:
    """The cell, and whether the states are stored per step."""
    return CELLS[settings.codes[0]], bool(settings.codes[1])


def to_arguments(settings: Settings) -> tuple[Any, ...]:
    """An operator's arguments after the tensors."""
    team = (list(field) for field in settings.team)
    return list(settings.codes), list(settings.constants), *team, extension.BUILD


def from_arguments(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The settings, followed by the arguments that come after OPERATOR_SCHEMA's."""
    codes, constants, sets, in_sizes, out_sizes, _build, *rest = arguments
    return Settings(codes, constants, Team(tuple(sets), tuple(in_sizes), tuple(out_sizes))), *rest

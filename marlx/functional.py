"""The kernels as functions of weight stacks.

A is the number of agents, T of steps, and *B any batch dimensions. An agent axis of size 1
broadcasts: in the input it gives all agents the same data, in the weights the same network.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from marlx import _ops

__all__ = ["conv2d", "gru", "linear", "lstm", "mlp"]

ActivationLike = str | nn.Module | None
_LISTS = (list, tuple, nn.ParameterList)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: ActivationLike = None
) -> Tensor:
    """x [*B, A, I], weight [A, O, I], bias [A, O] -> activation(x W^T + b), [*B, A, O].

    `activation` is None, a name such as "tanh", or an instance such as `nn.LeakyReLU(0.2)`.
    """
    return _ops.mlp(x, [_ops.Layer(weight, bias, _activation(activation))])


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    activation: ActivationLike = "tanh",
) -> Tensor:
    """A chain of `linear` layers, with `activation` after each but the last.

    `biases` has a tensor or None for each weight, or is None for none at all.
    """
    depth = _count("weights", weights)
    if depth == 0:
        raise ValueError("weights: expected at least one layer, got none")
    if biases is not None and _count("biases", biases) != depth:
        raise ValueError(f"biases: expected {depth}, one for each weight, got {len(biases)}")
    hidden = _activation(activation)
    layers: list[Any] = []
    for index in range(depth):
        bias = None if biases is None else biases[index]
        after = hidden if index + 1 < depth else _ops.IDENTITY
        # A plain tuple of Layer's fields takes a tenth of the time to make.
        layers.append((weights[index], bias, after, None, None, None))
    return _ops.mlp(x, layers)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] | str = 0,
    activation: ActivationLike = None,
) -> Tensor:
    """x [*B, A, C, H, W], weight [A, O, C, kh, kw], bias [A, O] -> [*B, A, O, H', W'].

    `stride` and `padding` are those of torch's conv2d, and `activation` is as for `linear`. Where
    the channels are innermost in x's memory, they are in the result's too.
    """
    return _ops.conv2d(x, weight, bias, stride, padding, _activation(activation))


def lstm(
    x: Tensor,
    state: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    is_init: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One LSTM layer: x [*B, T, A, I], state (h, c) each [*B, A, H] -> y [*B, T, A, H], state.

    The parameters are nn.LSTM's with a leading agent axis. `state=None` means zeros. `is_init` is
    bool [*B, T, 1] for the team or [*B, T, A, 1] per agent: the state is zero before that step.
    """
    if state is not None and not (
        isinstance(state, tuple | list)
        and len(state) == 2
        and all(isinstance(part, Tensor) for part in state)
    ):
        raise TypeError(f"state: expected a pair of tensors (h, c) or None, got {_kind(state)}")
    y, (h, c) = _ops.recurrent(
        _ops.LSTM, x, state, weight_ih, weight_hh, bias_ih, bias_hh, is_init=is_init
    )
    return y, (h, c)


def gru(
    x: Tensor,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    is_init: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One GRU layer, like `lstm` but with the single state h [*B, A, H]."""
    states = None if state is None else (state,)
    y, (h,) = _ops.recurrent(
        _ops.GRU, x, states, weight_ih, weight_hh, bias_ih, bias_hh, is_init=is_init
    )
    return y, h


def _activation(activation: ActivationLike) -> _ops.Activation:
    if activation is None:
        return _ops.IDENTITY
    found = None if isinstance(activation, str) else _ops.activation_of(activation)
    return _ops.activation_named(activation) if found is None else found


def _count(name: str, tensors: Sequence[Tensor | None]) -> int:
    if not isinstance(tensors, _LISTS):
        raise TypeError(f"{name}: expected a list with an entry per layer, got {_kind(tensors)}")
    return len(tensors)


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(part).__name__ for part in value)})"
    return type(value).__name__

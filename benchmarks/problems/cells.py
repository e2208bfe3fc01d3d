"""The LSTM and the GRU in each library, and their hand-written time loops."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torchrl.modules
from torch import Tensor, nn

import marlx
import marlx.torchrl
from benchmarks.networks import Tensors

# torch.addmm or torch.baddbmm.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


class Cell(NamedTuple):
    name: str
    states: int
    gates: int
    marlx_function: Callable[..., Any]
    marlx_layer: Callable[..., nn.Module]
    marlx_module: Callable[..., Any]
    torch_layer: Callable[..., nn.Module]
    torch_cell: Callable[..., nn.Module]
    torchrl_cell: Callable[..., nn.Module]
    torchrl_module: Callable[..., Any]
    # (bias_hh, bias_ih) -> the bias to add when all the inputs are projected at once
    input_bias: Callable[[Tensor, Tensor], Tensor]
    # (product, each step's projected input, is_init, state, bias_hh, weight_hh) -> each step's h
    steps: Callable[[Product, Tensors, Tensor, Tensors, Tensor, Tensor], Iterator[Tensor]]


def packed(state: Tensors) -> Any:
    """A state as torch's modules take it: a pair for the LSTM, a tensor for the GRU."""
    return tuple(state) if len(state) > 1 else state[0]


def _lstm_steps(
    product: Product, inputs: Tensors, is_init: Tensor, state: Tensors, _: Tensor, weight: Tensor
) -> Iterator[Tensor]:
    h, c = state
    for from_x, reset in zip(inputs, is_init.unbind(), strict=True):
        i, f, g, o = product(from_x, h.masked_fill(reset, 0), weight).chunk(4, -1)
        c = torch.addcmul(f.sigmoid() * c.masked_fill(reset, 0), i.sigmoid(), g.tanh())
        h = o.sigmoid() * c.tanh()
        yield h


def _gru_steps(
    product: Product, inputs: Tensors, is_init: Tensor, state: Tensors, bias: Tensor, weight: Tensor
) -> Iterator[Tensor]:
    (h,) = state
    sizes = [2 * h.shape[-1], h.shape[-1]]
    for from_x, reset in zip(inputs, is_init.unbind(), strict=True):
        h = h.masked_fill(reset, 0)
        x_rz, x_n = from_x.split_with_sizes(sizes, -1)
        h_rz, h_n = product(bias, h, weight).split_with_sizes(sizes, -1)
        r, z = (x_rz + h_rz).sigmoid_().chunk(2, -1)
        h = torch.lerp(torch.addcmul(x_n, r, h_n).tanh_(), h.type_as(z), z)
        yield h


LSTM = Cell(
    *("lstm", 2, 4),
    *(marlx.functional.lstm, marlx.nn.LSTM, marlx.torchrl.MultiAgentLSTMModule),
    *(nn.LSTM, nn.LSTMCell, torchrl.modules.LSTMCell, torchrl.modules.LSTMModule),
    input_bias=lambda bias_hh, bias_ih: bias_ih + bias_hh.view_as(bias_ih),
    steps=_lstm_steps,
)
GRU = Cell(
    *("gru", 1, 3),
    *(marlx.functional.gru, marlx.nn.GRU, marlx.torchrl.MultiAgentGRUModule),
    *(nn.GRU, nn.GRUCell, torchrl.modules.GRUCell, torchrl.modules.GRUModule),
    input_bias=lambda _, bias_ih: bias_ih,
    steps=_gru_steps,
)
CELLS = {cell.name: cell for cell in (LSTM, GRU)}

"""The activations, by the names that `marlx.functional` gives them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Activation(NamedTuple):
    module: Callable[..., nn.Module]
    function: Callable[[Tensor], Tensor]  # In place, unless backward needs the input.
    smooth: bool = True


class TanhGELU(nn.GELU):
    """torchrl wants a class. Its instances are plain `nn.GELU`s, which marlx recognises."""

    def __new__(cls) -> nn.GELU:  # type: ignore[misc]
        return nn.GELU(approximate="tanh")


ACTIVATIONS = {
    "identity": Activation(nn.Identity, lambda z: z),
    "tanh": Activation(nn.Tanh, torch.tanh_),
    "sigmoid": Activation(nn.Sigmoid, torch.sigmoid_),
    "relu": Activation(nn.ReLU, torch.relu_, smooth=False),
    "leaky_relu": Activation(nn.LeakyReLU, F.leaky_relu_, smooth=False),
    "elu": Activation(nn.ELU, F.elu_),
    "gelu": Activation(nn.GELU, F.gelu),
    "gelu_tanh": Activation(TanhGELU, partial(F.gelu, approximate="tanh")),
    "silu": Activation(nn.SiLU, lambda z: F.silu(z, inplace=not torch.is_grad_enabled())),
    "mish": Activation(nn.Mish, lambda z: F.mish(z, inplace=not torch.is_grad_enabled())),
}

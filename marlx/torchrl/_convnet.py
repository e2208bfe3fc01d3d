"""The drop-in for torchrl's MultiAgentConvNet."""

from collections.abc import Sequence
from functools import wraps
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torchrl import modules
from torchrl.modules.models.utils import SquashDims

from marlx import _ops
from marlx.nn._fusion import is_elementwise, weight_and_bias
from marlx.nn._hooks import has_global_hooks, has_hooks, tell_watchers
from marlx.nn._sequence import Chain, children_of, plan_of, run_stacked, run_unstacked
from marlx.torchrl._convolutions import Block, convolve_one, convolve_stacked
from marlx.torchrl._net import FusedNet

_REASON = "its convolutions are torch's own, arranged for the whole team"


class FusedConvNet(FusedNet):
    """``FusedNet`` for ``MultiAgentConvNet`` and its subclasses."""

    def _compute(self, x: Tensor, in_dim: int | None, out_dim: int) -> Tensor:
        net: Any = self._modules["_empty_net"]
        is_plain = type(net).forward is modules.ConvNet.forward and not has_hooks(net)
        if not is_plain or has_global_hooks() or self.vmap_randomness != "different":
            return super()._compute(x, in_dim, out_dim)
        chain = children_of(net, self._tree())
        blocks, rest = _leading_blocks(chain)
        if not blocks or any(isinstance(layer, nn.Conv2d) for layer in rest[0]):
            return super()._compute(x, in_dim, out_dim)
        _check_images(x, blocks[0].weight)
        if not torch.compiler.is_compiling():
            tell_watchers(chain[0][: len(chain[0]) - len(rest[0])], len(blocks))
            _ops.report([_ops.Call("conv", len(blocks), False, _REASON)])

        batch = x.shape[: -3 if self.share_params else out_dim]
        x = x.reshape(prod(batch), *x.shape[len(batch) :])
        y = convolve_one(x, blocks) if self.share_params else convolve_stacked(x, blocks)
        if _only_flattens(rest[0]):
            y = y.flatten(-3)
            return y.reshape((*batch, *y.shape[1:]))
        # As in ConvNet, the other layers see one batch axis, or none if there was none.
        y, axis = (y, 1) if batch else (y[0], 0)
        if self.share_params:
            y = run_unstacked(plan_of(rest), y)
        else:
            y = run_stacked(plan_of(rest), y, axis, axis, range(self.n_agents))
        return y.unflatten(0, batch) if batch else y


class MultiAgentConvNet(modules.MultiAgentConvNet, FusedConvNet):
    """``torchrl.modules.MultiAgentConvNet``, faster: ``[*B,A,C,H,W] -> [*B,A,F]``.

    It has the same arguments, attributes and ``state_dict``, and from the same seed the same
    weights. It adds ``agent(i)`` and ``load_agent(i, module)``, and its ``apply`` visits an
    ordinary network per agent.
    """

    @wraps(modules.MultiAgentConvNet.__init__, assigned=("__annotations__",))  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt()


def _leading_blocks(chain: Chain) -> tuple[list[Block], Chain]:
    """The plain convolutions and activations that ``chain`` starts with, and the rest of it."""
    layers, trees = chain
    blocks: list[Block] = []
    for index, layer in enumerate(layers):
        if has_hooks(layer):
            break
        if blocks and is_elementwise(layer):
            blocks[-1].activations.append(layer)
            continue
        if not _is_plain_conv(layer):
            break
        tensors = weight_and_bias(layer, trees[index] if trees else None)
        if tensors is None:
            break
        blocks.append(Block(layer, *tensors, []))  # type: ignore[arg-type]
    else:
        index = len(layers)
    return blocks, (layers[index:], trees and trees[index:])


def _is_plain_conv(layer: Any) -> bool:
    return (
        type(layer).forward is nn.Conv2d.forward
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and layer.groups == 1
        and layer.padding_mode == "zeros"
    )


def _only_flattens(layers: Sequence[Any]) -> bool:
    return (
        len(layers) == 1
        and type(layers[0]) is SquashDims
        and layers[0].ndims_in == 3
        and not has_hooks(layers[0])
    )


def _check_images(x: Tensor, weight: Tensor) -> None:
    if x.shape[-3] != weight.shape[-3]:
        raise ValueError(
            f"input: expected {weight.shape[-3]} channels on axis -3 for each network, "
            f"got {x.shape[-3]}"
        )
    if x.device != weight.device:
        raise ValueError(
            f"input: expected device {weight.device}, like the weights, got {x.device}"
        )
    if x.dtype != weight.dtype and not (
        x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    ):
        raise TypeError(f"input: expected dtype {weight.dtype}, like the weights, got {x.dtype}")

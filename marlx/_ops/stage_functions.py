"""Each stage in plain torch, for a whole team.

Data is [E?, *B, A or 1, F], with entities before the agents, or images [E?, *B, A or 1, C, H, W].
Parameters are [E?, S, ...]. E is an ensemble's axis.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from marlx._ops import reference, stages
from marlx._ops.activations import Activation, activate

# (values, probability) -> the values after dropout.
type Drop = Callable[[Tensor, float], Tensor]


def apply_stage(stage: stages.Stage[Tensor], sources: Sequence[Tensor], drop: Drop) -> Tensor:
    x = sources[0]
    if isinstance(stage, stages.LinearStage):
        return reference.linear(x, stage.weight, stage.bias)
    if isinstance(stage, stages.ConvolutionStage):
        return _convolve(x, stage)
    if isinstance(stage, Activation):
        return activate(x, stage)
    if isinstance(stage, stages.DropoutStage):
        return drop(x, stage.probability) if stage.probability else x
    if isinstance(stage, stages.NormStage):
        return normalize(x, stage)
    if isinstance(stage, stages.BatchNormStage):
        return _batch_norm(x, stage)
    if isinstance(stage, stages.AddStage):
        return x + sources[1]
    if isinstance(stage, stages.MultiplyStage):
        return x * sources[1]
    if isinstance(stage, stages.ConcatStage):
        return torch.cat(_for_each_agent(sources), -1)
    if isinstance(stage, stages.SliceStage):
        return x.unflatten(-1, (stage.parts, -1)).select(-2, stage.part)
    if isinstance(stage, stages.PoolStage):
        return x.mean(-3, keepdim=True) if stage.averages else x.sum(-3, keepdim=True)
    return _attend(stage, _for_each_agent(sources), drop)


def normalize(x: Tensor, stage: stages.NormStage[Tensor]) -> Tensor:
    if stage.width and x.shape[-1] != stage.width:
        raise ValueError(
            f"x: expected {stage.width} features on axis -1, "
            f"got {x.shape[-1]} in shape {list(x.shape)}"
        )
    if stage.centers:
        unit = F.layer_norm(x, x.shape[-1:], eps=stage.eps)
    else:
        unit = F.rms_norm(x, x.shape[-1:], eps=None if stage.eps < 0 else stage.eps)
    return _scale_and_shift(unit, stage.weight, stage.bias)


def _scale_and_shift(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = unit if weight is None else unit * reference.beside(weight, unit)
    return (y if bias is None else y + reference.beside(bias, unit)).to(unit.dtype)


def _batch_norm(x: Tensor, stage: stages.BatchNormStage[Tensor]) -> Tensor:
    """It leaves the running statistics as they are."""
    if stage.is_training:
        variance, mean = torch.var_mean(x, -3, correction=0, keepdim=True)
    else:
        mean, variance = reference.beside(stage.mean, x), reference.beside(stage.variance, x)
    unit = (x - mean) * torch.rsqrt(variance + stage.eps)
    return _scale_and_shift(unit, stage.weight, stage.bias).to(x.dtype)


def _for_each_agent(values: Sequence[Tensor]) -> list[Tensor]:
    agents = max([value.shape[-2] for value in values])
    return [value.expand(*value.shape[:-2], agents, -1) for value in values]


def _convolve(x: Tensor, stage: stages.ConvolutionStage[Tensor]) -> Tensor:
    """One call of torch's, with a group for each weight set that has an input of its own."""
    weight, bias = stage.weight, stage.bias
    stride = stage.stride_down, stage.stride_across
    padding = stage.padding_down, stage.padding_across
    ensembles, sets = weight.shape[:-5], weight.shape[-5]
    if ensembles:
        x = x.movedim(0, -5 if sets > 1 else -4)
    # The axes before the channels that have weights of their own, or would if x were not common.
    own = len(ensembles) + (1 if sets > 1 else 0)
    batch, groups = x.shape[: -3 - own], prod(x.shape[-3 - own : -3])
    images = x.reshape(prod(batch), groups * x.shape[-3], *x.shape[-2:])
    flat_bias = None if bias is None else bias.flatten()
    y = F.conv2d(images, weight.flatten(0, -4), flat_bias, stride, padding, 1, groups)
    y = y.reshape(*batch, *weight.shape[:own], weight.shape[-4], *y.shape[-2:])
    return y.movedim(-5 if sets > 1 else -4, 0) if ensembles else y


def _attend(stage: stages.AttentionStage, sources: Sequence[Tensor], drop: Drop) -> Tensor:
    # [..., A, heads, entities, features]
    query, key, value = (x.unflatten(-1, (stage.heads, -1)).movedim(-4, -2) for x in sources[:3])
    scores = query @ key.mT * stage.scale
    if len(sources) > 3:
        mask = sources[3].movedim(-3, -2).unsqueeze(-3)
        scores = torch.where(mask == 0, scores, mask) if stage.mask_replaces else scores + mask
    if stage.may_see_nothing:
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    else:
        weights = scores.softmax(-1)
    if stage.dropout:
        # As one entity of [heads, keys, queries] features, which is how the kernel counts them.
        flat = drop(weights.mT.flatten(-3).unsqueeze(-3), stage.dropout)
        weights = flat.squeeze(-3).unflatten(-1, weights.mT.shape[-3:]).mT
    return (weights @ value).movedim(-2, -4).flatten(-2)


def drop_as_kernel(
    x: Tensor, probability: float, keys: Tensor, value: int, has_entities: bool
) -> Tensor:
    """With the draws of csrc/math/dropout.h, where `value` is the stage's place in its network."""
    golden, word = 0x9E3779B1, 0xFFFFFFFF
    places: Any = torch.arange(x.shape[-1], device=x.device)
    if has_entities:
        places = places + x.shape[-1] * torch.arange(x.shape[-3], device=x.device).view(-1, 1, 1)
    bits = (places * golden + keys) & word
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B ^ (keys >> 32) ^ (value * golden)) & word
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & word
    draws = (((bits ^ (bits >> 16)) * golden) & word) >> 1
    return x * (draws >= int(probability * 2**31)) * (1 / (1 - probability))

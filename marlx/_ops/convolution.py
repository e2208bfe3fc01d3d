"""Convolutions as stages, and one of them as a function."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from marlx._ops import checks
from marlx._ops.activations import Activation
from marlx._ops.extension import MAX_AXIS_SIZE
from marlx._ops.network import in_sequence, lone
from marlx._ops.network_call import NetworkCall
from marlx._ops.stages import ConvolutionStage


def convolution_stage[T](
    weight: T, bias: T | None, kernel: Sequence[int], stride: Any, padding: Any
) -> ConvolutionStage[T] | None:
    """From the arguments of torch's conv2d. None unless the kernels have one like it."""
    strides = _pair(stride, 1)
    if padding == "same" and strides == (1, 1) and all(size % 2 for size in kernel):
        padding = [size // 2 for size in kernel]
    paddings = _pair(0 if padding == "valid" else padding, 0)
    if strides is None or paddings is None:
        return None
    down, across = zip(kernel, strides, paddings, strict=True)
    return ConvolutionStage(weight, bias, *down, *across)


def _pair(value: Any, least: int) -> tuple[int, int] | None:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, 2):
        return None
    are_valid = all(type(v) is int and least <= v <= MAX_AXIS_SIZE for v in values)
    return (values[0], values[-1]) if are_valid else None


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, after: Activation
) -> Tensor:
    checks.check_tensor("x", x, ("agents", "channels", "height", "width"))
    if checks.check_tensor("weight", weight).ndim != 5 or 0 in weight.shape[1:]:
        raise ValueError(
            "weight: expected shape [agents, out_channels, in_channels, height, width], "
            f"got {checks.show(weight.shape)}"
        )
    if 0 in x.shape[-2:]:
        raise ValueError(f"x: expected images with pixels, got shape {checks.show(x.shape)}")
    if weight.shape[0] != 1:
        checks.check_agents(x, weight.shape[0], -4)
    if bias is not None:
        checks.check_tensor("bias", bias)
    if _pair(stride, 1) is None:
        raise ValueError(f"stride: expected a positive integer or a pair of them, got {stride!r}")
    stage = convolution_stage(0, None if bias is None else 1, weight.shape[-2:], stride, padding)
    if stage is None:
        raise ValueError(
            'padding: expected an integer from 0, a pair of them, "valid", or "same" with an odd '
            f"kernel and a stride of 1, got {padding!r}"
        )
    is_traced = torch.compiler.is_compiling()
    call = _call_of(stage, after) if is_traced else _cached_call_of(stage, after)
    channels_last = x.stride(-3) == 1 and x.shape[-3] > 1
    return call([x], [weight] if bias is None else [weight, bias], channels_last)[0]


def _call_of(stage: ConvolutionStage[int], after: Activation) -> NetworkCall:
    return NetworkCall(in_sequence([lone(stage), lone(after)]))


_cached_call_of = lru_cache(maxsize=256)(_call_of)

"""Chooses the way into a kernel, from what is going on around the call."""

import warnings
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from marlx import _torch
from marlx._ops import cuda_check
from marlx._ops.call_log import observers
from marlx._ops.extension import native
from marlx._ops.kernel import Tensors
from marlx._torch import context, current_recorder, forward_ad_active, is_exporting


class Route(NamedTuple):
    fused: bool
    reason: str


DIRECT = Route(True, "direct call")
BATCHED = Route(True, "batched by vmap")
OPERATOR = Route(True, "registered operator")
TRACED = Route(True, "traced by the compiler")

_ORDINARY = frozenset((Tensor, Parameter, type(None)))


def choose(tensors: Tensors, inside_operator: bool = False) -> Route:
    """The route for a call. The operator asks again, once vmap and Dynamo have let go."""
    if context is None:
        return Route(False, "marlx does not know this version of torch")
    if is_exporting():
        return Route(False, "exported graphs hold plain ATen operators")
    if is_dynamo_compiling():
        return OPERATOR
    if forward_ad_active():
        return Route(False, "forward-mode differentiation")
    traced = context.dispatch_modes() > 0
    if traced and not inside_operator and current_recorder() is None:
        return Route(False, "a dispatch mode, such as make_fx, is watching")
    if context.transforms_active():
        if inside_operator or _beyond_vmap():
            return Route(False, "a torch.func transform other than vmap")
        return OPERATOR if _torch.vmap is None else BATCHED
    if not _ORDINARY.issuperset(map(type, tensors)):
        for tensor in tensors:
            if inside_operator and isinstance(
                tensor, context.FakeTensor | context.FunctionalTensor
            ):
                traced = True
            elif _overrides_torch(tensor):
                return Route(False, f"{type(tensor).__name__} is not an ordinary tensor")
    x = tensors[0]
    if x is None:
        return DIRECT  # which refuses it
    if not x.is_cpu:
        if not x.is_cuda:
            return Route(False, f"there are no kernels for {x.device.type} tensors")
        if not native.CUDA_ARCHITECTURES:
            _warn_of_missing_cuda()
            return Route(False, "this build has no CUDA kernels")
        if reason := cuda_check.why_unusable(x.device, x.dtype):
            return Route(False, reason)
    return TRACED if traced else DIRECT


def choose_backward(grads: Tensors, forward: Route) -> Route:
    """The route for the gradients of a call that took the fused route `forward`."""
    if is_dynamo_compiling():
        return TRACED
    if is_grad_enabled() or forward_ad_active():
        return Route(False, "backward is being differentiated")
    if context.transforms_active():
        return Route(False, "batched gradients")
    for grad in grads:
        if grad is not None and context.is_legacy_batched(grad):
            return Route(False, "batched gradients")
    if context.dispatch_modes():
        return TRACED
    if forward is DIRECT and any(type(g) not in _ORDINARY and _overrides_torch(g) for g in grads):
        return Route(False, "a gradient is not an ordinary tensor")
    return forward


def is_eager(allow_vmap: bool = False) -> bool:
    """Whether operations simply run: nothing but `capture` traces, watches or transforms them."""
    if is_dynamo_compiling() or context is None:
        return False
    if context.dispatch_modes() and current_recorder() is None:
        return False
    if forward_ad_active() or is_exporting():
        return False
    return not context.transforms_active() or (allow_vmap and not _beyond_vmap())


def is_plain_inference() -> bool:
    """Whether a call on ordinary CPU tensors needs nothing but the kernel."""
    return is_eager() and not (
        is_grad_enabled() or is_autocast_enabled("cpu") or observers or context.dispatch_modes()
    )


def _beyond_vmap() -> bool:
    return any(level.key() != context.vmap_transform for level in context.transforms())


def _overrides_torch(value: Any) -> bool:
    """False for subclasses that only carry extra data, such as memory-mapped tensors."""
    kind = type(value)
    return kind not in _ORDINARY and not (
        isinstance(value, Tensor)
        and kind.__torch_function__ is context.disabled_torch_function
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


@cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        "marlx was built without CUDA, so CUDA tensors go through plain torch. To get the kernels,"
        " reinstall it with nvcc on PATH: pip install --force-reinstall --no-deps --no-cache-dir .",
        stacklevel=2,
    )

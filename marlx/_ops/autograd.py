"""The one autograd node behind every fused call, eager or compiled."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from marlx._ops import launch, operators, routing
from marlx._ops.kernel import Kernel, Tensors, required
from marlx._ops.slots import Settings

# Elements of x below which a call is too short to ask whether it should be several.
LEAST_STAGED_INPUT = 4096


def run_fused(
    kernel: Kernel, tensors: Tensors, settings: Settings, ensemble: bool, route: routing.Route
) -> Sequence[Tensor]:
    x = tensors[0]
    size = 0 if x is None else x.numel()
    # A symbolic size would tie the compiled graph to the choice.
    is_large = type(size) is int and size >= LEAST_STAGED_INPUT
    if is_large or (x is not None and x.is_cuda and kernel.cuda_lacks(tensors)):
        run = partial(run_fused, ensemble=ensemble, route=route)
        if (outputs := kernel.run_in_stages(run, tensors, settings, ensemble)) is not None:
            return outputs
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return Fused.apply((kernel, settings, ensemble, route), *tensors)
    way = launch if route is routing.DIRECT else operators
    return way.forward(kernel, tensors, settings, ensemble, False)


class Fused(torch.autograd.Function):
    # Old style, without setup_context, whose signature binding costs more than a small kernel.
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        kernel, settings, ensemble, route = ctx.call = call
        way = launch if route is routing.DIRECT else operators
        outputs = way.forward(kernel, tensors, settings, ensemble, True)
        ctx.save_for_backward(outputs.pop(), *tensors)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kernel, settings, ensemble, forward_route = ctx.call
        saved, *tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[1:]
        if len(grads) > 1:
            needs = kernel.gradients_to_compute(needs, grads, settings)
        elif grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        route = routing.choose_backward(grads, forward_route)
        if route is not routing.DIRECT:
            with torch.enable_grad():
                tensors = kernel.with_set_axis(tensors)
        if not route.fused:
            return None, *_reference_gradients(kernel, tensors, settings, grads, needs)
        way = launch if route is routing.DIRECT else operators
        # The engine sums a per-agent gradient, or one with a set axis, down to its input's shape.
        return None, *way.backward(kernel, tensors, settings, ensemble, saved, grads, needs)


def _reference_gradients(
    kernel: Kernel, tensors: Tensors, settings: Settings, grads: Tensors, needs: Sequence[bool]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(required(tensors[0]).device.type, enabled=False):
        # Fresh views, or a tensor that feeds two slots would get both slots' gradients twice.
        aliases = [t if t is None else t.view_as(t) for t in tensors]
        outputs = kernel.reference(aliases, settings)
    used = [
        (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
    ]
    if not used:
        return [None] * len(needs)
    found = iter(
        torch.autograd.grad(
            [y for y, _ in used],
            [required(t) for t, need in zip(aliases, needs, strict=True) if need],
            [g for _, g in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needs]

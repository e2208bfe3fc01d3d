"""marlx::<family>_forward and _backward: the launches, as the compiler's graphs hold them.

They have no autograd of their own: they only ever run inside `autograd.Fused`, or with no
gradient to give.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from marlx._ops import launch
from marlx._ops.kernel import Kernel, Tensors, required
from marlx._ops.slots import OPERATOR_SCHEMA, Settings, from_arguments, to_arguments

library = torch.library.Library("marlx", "DEF")
# The operators that this module defines, and what each one runs.
LAUNCHES: dict[Any, Callable[..., list[Tensor]]] = {}


def forward(
    kernel: Kernel, tensors: Tensors, settings: Settings, ensemble: bool, save: bool
) -> list[Tensor]:
    operator = getattr(torch.ops.marlx, f"{kernel.name}_forward").default
    return operator(list(tensors), *to_arguments(settings), ensemble, save)


def backward(
    kernel: Kernel,
    tensors: Tensors,
    settings: Settings,
    ensemble: bool,
    saved: Tensor,
    grads: Tensors,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    operator = getattr(torch.ops.marlx, f"{kernel.name}_backward").default
    arguments = to_arguments(settings)
    found = iter(operator(list(tensors), *arguments, ensemble, saved, list(grads), list(needs)))
    return [next(found) if need else None for need in needs]


def define(kernel: Kernel) -> None:
    def run_forward(tensors: Tensors, *arguments: Any) -> list[Tensor]:
        return launch.forward(kernel, tensors, *from_arguments(arguments))

    def fake_forward(tensors: Tensors, *arguments: Any) -> list[Tensor]:
        settings, ensemble, save = from_arguments(arguments)
        layout = kernel.layout(tensors, settings, ensemble)
        x = required(tensors[0])
        outputs = [x.new_empty(shape) for shape in layout.outputs]
        saved_dtype = torch.promote_types(x.dtype, torch.float32)
        return [*outputs, x.new_empty(layout.saved, dtype=saved_dtype)] if save else outputs

    def run_backward(tensors: Tensors, *arguments: Any) -> list[Tensor]:
        gradients = launch.backward(kernel, tensors, *from_arguments(arguments))
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(tensors: Tensors, *arguments: Any) -> list[Tensor]:
        settings, ensemble, _, _, needs = from_arguments(arguments)
        agents = kernel.layout(tensors, settings, ensemble).agents
        return [
            t.new_empty(
                (*t.shape[:-2], agents, t.shape[-1]) if slot < kernel.data_slots else t.shape
            )
            for slot, t in enumerate(tensors)
            if t is not None and needs[slot]
        ]

    for direction, extra, run, fake in (
        ("forward", "bool save", run_forward, fake_forward),
        ("backward", "Tensor saved, Tensor?[] grads, bool[] needs", run_backward, fake_backward),
    ):
        name = f"{kernel.name}_{direction}"
        library.define(
            f"{name}({OPERATOR_SCHEMA}, bool ensemble, {extra}) -> Tensor[]",
            tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
        )
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"marlx::{name}", fake, lib=library)
        LAUNCHES[getattr(torch.ops.marlx, name).default] = run

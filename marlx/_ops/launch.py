"""Calls into the extension, which allocates its results through torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marlx import _torch
from marlx._ops.kernel import Kernel, Tensors
from marlx._ops.slots import Settings
from marlx._ops.team import PLAIN, kernel_tables

empty_on_cpu = None if _torch.allocator is None else _torch.allocator.on_cpu
empty_on_gpu = None if _torch.allocator is None else _torch.allocator.on_current_gpu


def forward(
    kernel: Kernel, tensors: Tensors, settings: Settings, ensemble: bool, save: bool
) -> list[Tensor]:
    """The outputs, followed by what backward needs if `save`."""
    try:
        return kernel.native_forward(tensors, *_details(kernel, tensors, settings, ensemble), save)
    except Exception as error:
        failure = error
    # The extension only says no, which costs nothing on good input; the checks say why.
    kernel.layout(kernel.with_set_axis(tensors), settings, ensemble)
    # A tensor kept from inside a torch.func transform has no memory of its own. Its alias does.
    if any(t is not None and torch.func.debug_unwrap(t) is not t for t in tensors):
        aliases = [t if t is None else t.detach() for t in tensors]
        return forward(kernel, aliases, settings, ensemble, save)
    raise failure


def prepare(kernel: Kernel, tensors: Tensors, settings: Settings, most_elements: int) -> Any:
    """The extension's form of a call without gradients, which takes other values for x."""
    details = _details(kernel, tensors, settings, False)
    return kernel.native_prepared(tensors, *details, most_elements)


def backward(
    kernel: Kernel,
    tensors: Tensors,
    settings: Settings,
    ensemble: bool,
    saved: Tensor,
    grads: Tensors,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """A gradient for each slot that `needs` one. Those of broadcast data are per agent."""
    details = _details(kernel, tensors, settings, ensemble)
    return kernel.native_backward(tensors, *details, saved, grads, needs)


def _details(kernel: Kernel, tensors: Any, settings: Settings, ensemble: bool) -> tuple[Any, ...]:
    """The other fields of Arguments in csrc/bindings/call.h."""
    codes, constants, team = settings
    x = tensors[0]
    tables = None
    if team is not PLAIN and any(team):
        features = kernel.output_features(tensors)
        tables = kernel_tables(team, x.shape[-2], x.shape[-1], features, x.device)
    if x.is_cpu:
        return codes, constants, tables, ensemble, (False, empty_on_cpu)
    allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    empty = empty_on_gpu if x.get_device() == torch.cuda.current_device() else None
    return codes, constants, tables, ensemble, (allow_tf32, empty)

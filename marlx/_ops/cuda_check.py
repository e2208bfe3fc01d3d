"""Tries the kernels on each GPU before their first use, so that a fault costs speed and no more."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from threading import Lock

import torch
from torch import Tensor

from marlx._ops import slots
from marlx._ops.activations import IDENTITY, activation_named
from marlx._ops.cells import GRU, LSTM, Cell
from marlx._ops.kernel import Kernel, Tensors
from marlx._ops.network import Layer
from marlx._ops.slots import RecurrentTensors, Settings
from marlx._torch import in_fresh_thread

# Of a result's 2-norm: far above rounding, and far below what a fault does.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}

# For each device and dtype that has been checked: None, or why the kernels are not used.
verdicts: dict[tuple[torch.device, torch.dtype], str | None] = {}
_checking = Lock()

Trial = tuple[Kernel, Tensors, Settings]
Random = Callable[..., Tensor]


def why_unusable(device: torch.device, dtype: torch.dtype) -> str | None:
    """None if the kernels may run."""
    key = device, dtype
    if key in verdicts or dtype not in _TOLERANCES:  # the call's own checks refuse other dtypes
        return verdicts.get(key)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "the kernels cannot be checked while a graph is being captured"
    with _checking:
        if key not in verdicts:
            verdicts[key] = in_fresh_thread(partial(find_fault, device, dtype))
            if verdicts[key]:
                message = f"marlx computes {dtype} on {device} in plain torch: {verdicts[key]}"
                warnings.warn(message, stacklevel=2)
    return verdicts[key]


def find_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compares small calls, forward and backward, with plain torch on the CPU in float64."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (scale * values).to(dtype).double()

    for name, (kernel, tensors, settings) in _trials(random):
        leaves = [t.requires_grad_() for t in tensors if t is not None]
        outputs = kernel.reference(tensors, settings)
        grads = [random(*output.shape) for output in outputs]
        expected = [*outputs, *torch.autograd.grad(outputs, leaves, grads)]
        for tf32 in (False, True) if dtype == torch.float32 else (False,):
            try:
                placed = [_place(group, device, dtype) for group in (tensors, grads)]
                found = _run(kernel, settings, tf32, *placed)
            except torch.OutOfMemoryError:
                raise  # which says nothing of the kernels
            except RuntimeError as error:
                return str(error).removeprefix("marlx: ")
            tolerance = _TOLERANCES[torch.float16 if tf32 else dtype]
            for ours, exact in zip(found, expected, strict=True):
                if not (ours - exact).norm() <= tolerance * exact.norm():
                    return f"its kernels got {name} wrong{' in TF32' * tf32}"
    return None


def _place(tensors: Tensors, device: torch.device, dtype: torch.dtype) -> Tensors:
    return [t if t is None else t.detach().to(device, dtype) for t in tensors]


def _run(
    kernel: Kernel, settings: Settings, tf32: bool, tensors: Tensors, grads: Tensors
) -> list[Tensor]:
    """The outputs and then the gradients, on the CPU."""
    details = (settings.codes, settings.constants, None, False, (tf32, None))
    *outputs, saved = kernel.native_forward(tensors, *details, True)
    needs = [tensor is not None for tensor in tensors]
    gradients = kernel.native_backward(tensors, *details, saved, grads, needs)
    return [tensor.cpu() for tensor in (*outputs, *gradients) if tensor is not None]


def _trials(random: Random) -> Iterator[tuple[str, Trial]]:
    """Between them they use every kind of barrier that the GPU has."""
    yield "a narrow MLP", _mlp(random, 7, (18, 20, 3))
    yield "a wide MLP", _mlp(random, 7, (40, 256, 256, 8))
    yield "a narrow LSTM", _recurrent(random, LSTM, 12)
    yield "an LSTM", _recurrent(random, LSTM, 80)
    yield "a wide GRU", _recurrent(random, GRU, 520)


def _mlp(random: Random, rows: int, sizes: tuple[int, ...]) -> Trial:
    from marlx._ops.mlp import MLP_KERNEL  # which imports this module

    agents, tanh = 2, activation_named("tanh")
    layers = [
        Layer(random(agents, out, width, scale=width**-0.5), random(agents, out), tanh)
        for width, out in pairwise(sizes)
    ]
    layers[-1] = layers[-1]._replace(activation=IDENTITY)
    return MLP_KERNEL, *slots.encode_mlp(random(rows, agents, sizes[0]), None, layers)


def _recurrent(random: Random, cell: Cell, hidden: int) -> Trial:
    from marlx._ops.recurrent import RECURRENT_KERNEL  # which imports this module

    rows, steps, features, gates = 3, 2, 8, cell.gates * hidden
    tensors = RecurrentTensors(
        x=random(rows, steps, 1, features),
        active=None,
        is_init=None,
        state_factor=None,
        h=random(rows, 1, hidden),
        c=random(rows, 1, hidden) if cell.states > 1 else None,
        weight_ih=random(1, gates, features, scale=features**-0.5),
        weight_hh=random(1, gates, hidden, scale=hidden**-0.5),
        bias_ih=random(1, gates),
        bias_hh=random(1, gates),
    )
    return RECURRENT_KERNEL, tensors, slots.encode_recurrent(cell)

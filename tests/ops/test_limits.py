"""Sizes and offsets past 32 bits, and numbers below the normal range."""

import mmap
import sys
from functools import partial
from itertools import pairwise
from math import prod

import pytest
import torch
from torch import nn

import marlx.functional as MF
from marlx import _ops
from tests.oracles import (
    ACTIVATIONS,
    looped_network,
    looped_rnn,
    results_and_gradients,
    rnn_parameter_shapes,
)

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="maps memory that it never uses")
MAP_NORESERVE = 0x4000


def mlp(activation=None):
    """The fused call and its oracle, both on x and then each layer's weight and bias."""
    activation = activation or nn.ELU()

    def fused(x, *parameters):
        return [MF.mlp(x, parameters[::2], parameters[1::2], activation)]

    def oracle(x, *parameters):
        return [looped_network(x, parameters, activation, x.shape[-2])]

    return fused, oracle


def rnn(cell):
    """The same, on x, the four parameters, and perhaps the states."""

    def fused(x, *rest):
        y, state = _ops.recurrent(cell, x, rest[4:] or None, *rest[:4])
        return [y, *state]

    return fused, lambda x, *rest: looped_rnn(cell, x, rest[4:] or None, rest[:4], x.shape[-2])


def mlp_shapes(rows, agents, *sizes):
    pairs = pairwise(sizes)
    return [(rows, agents, sizes[0]), *(s for i, o in pairs for s in [(agents, o, i), (agents, o)])]


def rnn_shapes(cell, rows, steps, agents, inputs, hidden):
    return [(rows, steps, agents, inputs), *rnn_parameter_shapes(cell, agents, inputs, hidden)]


def draw(shape, **options):
    return torch.randn(shape, **options) / shape[-1] ** 0.5


def assert_agree(fused, oracle, tensors, grads=()):
    """Relative to the largest value of each result, however small that is."""
    grads, tolerance = list(grads), 0.03 if tensors[0].dtype == torch.bfloat16 else 1e-4
    found = results_and_gradients(fused, tensors, tensors[0].dtype, grads)
    exact = results_and_gradients(oracle, tensors, torch.float64, grads)
    for index, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
        error, largest = (ours.double() - theirs).abs().max(), theirs.abs().max()
        assert error <= tolerance * largest, f"result {index}: error {error:.3g} of {largest:.3g}"


def untouched(shape, dtype, advice):
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, dtype.itemsize * prod(shape), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    memory.madvise(advice)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Changed(torch.autograd.Function):
    """``change(tensor)``, whose gradient goes through ``change_back``."""

    @staticmethod
    def forward(ctx, tensor, change, change_back):
        ctx.change_back = change_back
        return change(tensor)

    @staticmethod
    def backward(ctx, grad):
        return ctx.change_back(grad), None, None


def far_apart(tensor, axis):
    """The same values, with offsets along ``axis`` that pass 2^31 and 2^32."""
    axis %= tensor.ndim
    strides = list(tensor.contiguous().stride())
    strides[axis] = 2**32 // max(tensor.shape[axis] - 1, 1) + tensor.numel()
    memory = untouched(
        [strides[axis] * (tensor.shape[axis] - 1) + tensor.numel()],
        tensor.dtype,
        mmap.MADV_NOHUGEPAGE,
    )
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


@needs_linux
@pytest.mark.parametrize("axis", [-1, -2, -3, -4])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(2, torch.float32), (20, torch.float32), (4, torch.bfloat16)]
)
@pytest.mark.parametrize("cell", [None, _ops.LSTM, _ops.GRU], ids=["mlp", "lstm", "gru"])
def test_offsets_past_2_to_the_32(cell, rows, dtype, axis):
    if cell is None:
        (fused, oracle), shapes = mlp(), mlp_shapes(10 * rows - 19, 3, 18, 40, 3)
    else:
        fused, oracle = rnn(cell)
        shapes = rnn_shapes(cell, rows, 10, 2, 5, 9) + [(rows, 2, 9)] * cell.states
    spread = partial(far_apart, axis=axis)

    def strided(*tensors):
        outputs = fused(*(Changed.apply(t, spread, torch.clone) for t in tensors))
        return [Changed.apply(y, torch.clone, spread) for y in outputs]

    assert_agree(strided, oracle, [draw(shape, dtype=dtype).requires_grad_() for shape in shapes])


# An axis of size LONG stands for one of the given length, and holds its first and last entries.
LONG = 3
GRU, LSTM = _ops.GRU, _ops.LSTM
HUGE = {
    # The functions, the shapes, the length, and the slots that want a gradient.
    "mlp input": (mlp(), mlp_shapes(LONG, 2, 256, 1), 2**22, range(3)),
    "mlp output": (mlp(), mlp_shapes(LONG, 2, 1, 256), 2**22, range(3)),
    "mlp saved": (mlp(nn.ReLU()), mlp_shapes(LONG, 2, 1, 256, 4, 1), 2**22, range(7)),
    "mlp weights": (mlp(), mlp_shapes(2, LONG, 512, 512), 2**13, range(3)),
    "one matrix": (mlp(), mlp_shapes(2, 1, 2**12, LONG), 2**19, range(3)),
    "rnn input": (rnn(GRU), rnn_shapes(GRU, LONG, 16, 2, 512, 2), 2**17, range(5)),
    "rnn output": (rnn(GRU), rnn_shapes(GRU, LONG, 64, 2, 1, 16), 2**20, ()),
    "rnn saved": (rnn(LSTM), rnn_shapes(LSTM, LONG, 64, 2, 1, 16), 2**20 * 4 // 15, range(5)),
    "rnn weights": (rnn(LSTM), rnn_shapes(LSTM, 1, 2, LONG, 256, 256), 2**13, (0, 2)),
}


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("name", HUGE)
def test_more_than_2_to_the_31_elements(name, unpoisoned_memory):
    (fused, oracle), shapes, length, wanted = HUGE[name]
    length += length // 100
    ends = torch.tensor([0, length - 2, length - 1])
    sizes = []

    def lengthened(tensor):
        if LONG not in tensor.shape:
            return tensor.clone()
        shape = [length if size == LONG else size for size in tensor.shape]
        zeros = untouched(shape, tensor.dtype, mmap.MADV_HUGEPAGE)
        return zeros.index_copy_(tensor.shape.index(LONG), ends, tensor)

    def shortened(tensor):
        sizes.append(tensor.numel())
        if length not in tensor.shape:
            return tensor.clone()
        return tensor.index_select(tensor.shape.index(length), ends)

    def huge(*tensors):
        outputs = fused(*(Changed.apply(t, lengthened, shortened) for t in tensors))
        if wanted:
            sizes.extend(t.numel() for t in outputs[0].grad_fn.saved_tensors if t is not None)
        return [Changed.apply(y, shortened, lengthened) for y in outputs]

    tensors = [draw(shape).requires_grad_(slot in wanted) for slot, shape in enumerate(shapes)]
    assert_agree(huge, oracle, tensors)
    assert max(sizes) > 2**31


def assert_right_with_denormals(functions, shapes, output_shapes, tiny, device, dtype):
    """Without biases, which would swallow them. ``tiny`` is a slot, or None for the gradients."""
    scale = torch.finfo(dtype).tiny / 4
    tensors = [draw(s, device=device, dtype=dtype) if len(s) > 2 else None for s in shapes]
    grads = [draw(shape, device=device, dtype=dtype) for shape in output_shapes]
    for tensor in grads if tiny is None else [tensors[tiny]]:
        tensor.mul_(scale)
    assert_agree(*functions, [t if t is None else t.requires_grad_() for t in tensors], grads)


denormals = pytest.mark.parametrize("tiny", [0, 1, None], ids=["input", "weight", "gradient"])


@denormals
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_denormals_in_an_mlp(device, activation, dtype, tiny):
    shapes = mlp_shapes(20, 2, 6, 20, 3)
    assert_right_with_denormals(mlp(activation), shapes, [(20, 2, 3)], tiny, device, dtype)


@denormals
@pytest.mark.parametrize("cell", [_ops.LSTM, _ops.GRU], ids=["lstm", "gru"])
def test_denormals_in_a_sequence(device, cell, tiny):
    outputs = [(2, 10, 2, 9)] + [(2, 2, 9)] * cell.states
    shapes = rnn_shapes(cell, 2, 10, 2, 5, 9)
    assert_right_with_denormals(rnn(cell), shapes, outputs, tiny, device, torch.float32)


def test_the_callers_floating_point_mode_stays_as_it_is(set_threads):
    set_threads(2)
    denormal = torch.full((2**17,), 1e-40)  # enough for each thread to get a part
    families = [
        (mlp()[0], mlp_shapes(200, 2, 64, 64, 64)),
        (rnn(_ops.LSTM)[0], rnn_shapes(_ops.LSTM, 8, 10, 2, 32, 32)),
    ]
    try:
        for flush in (False, True):
            torch.set_flush_denormal(flush)
            before = (denormal * 2).view(torch.int32)
            assert before.all() != flush
            for fused, shapes in families:
                fused(*(draw(shape).requires_grad_() for shape in shapes))[0].sum().backward()
            assert torch.equal((denormal * 2).view(torch.int32), before)
    finally:
        torch.set_flush_denormal(False)

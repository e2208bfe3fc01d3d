"""Sizes and offsets past 32 bits, sizes past the limits, and numbers below the normal range."""

import mmap
import re
import sys
from functools import partial
from itertools import pairwise
from math import prod

import pytest
import torch
from torch import nn

import marlx
import marlx.functional as MF
from marlx import _ops
from marlx._ops import operators
from marlx._ops.kernel import Settings
from marlx._ops.team import PLAIN
from tests.ops.test_memory import room_for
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


def expanded(*shape, dtype=torch.float32):
    """A tensor of any size that holds one number."""
    return torch.zeros((), dtype=dtype).expand(shape)


def expanded_mlp(x, *widths, sets=1, dtype=torch.float32):
    """x, and each layer's weight and absent bias."""
    weights = [expanded(sets, o, i, dtype=dtype) for i, o in pairwise([x[-1], *widths])]
    return [expanded(*x, dtype=dtype), *(t for weight in weights for t in (weight, None))]


def expanded_lstm(x, hidden, sets=1, dtype=torch.float32):
    weights = [expanded(sets, 4 * hidden, width, dtype=dtype) for width in (x[-1], hidden)]
    return [expanded(*x, dtype=dtype), *weights, None, None]


def refuses(name, limit, rest):
    """Matches the whole message, which is one line."""
    message = f"{name}: expected at most {limit} {rest}"
    return pytest.raises(ValueError, match=rf"\A{re.escape(message)}.*\Z")


AXIS, ELEMENTS = 2**30, 2**40
OVER_AGENTS = "elements over all agents, got"
# The cell or None, the tensors, and what the error says.
TOO_LARGE = {
    "mlp width": (
        None,
        expanded_mlp((1, 1, 1), 2**60, 1),
        ("weight of layer 0", AXIS, f"outputs, got {2**60} for shape [1, {2**60}, 1]"),
    ),
    "mlp later width": (
        None,
        expanded_mlp((1, 1, 1), 1, AXIS + 1, 1),
        ("weight of layer 1", AXIS, f"outputs, got {AXIS + 1}"),
    ),
    "mlp inputs": (
        None,
        expanded_mlp((1, 1, AXIS + 1), 1),
        ("weight of layer 0", AXIS, f"inputs, got {AXIS + 1}"),
    ),
    "mlp weight": (
        None,
        expanded_mlp((1, 1, 1), 2**20, 2**20 + 1, 1),
        ("weight of layer 1", ELEMENTS, f"elements, got {2**40 + 2**20}"),
    ),
    "mlp weight sets": (
        None,
        expanded_mlp((1, 1, 1), 1, sets=2**60),
        ("weight of layer 0", AXIS, f"agents, got {2**60}"),
    ),
    "mlp agents": (None, expanded_mlp((1, AXIS + 1, 1), 1), ("x", AXIS, f"agents, got {AXIS + 1}")),
    "mlp rows": (
        None,
        expanded_mlp((ELEMENTS + 1, 1, 1), 1),
        ("x", ELEMENTS, f"{OVER_AGENTS} {ELEMENTS + 1}"),
    ),
    "mlp common rows": (
        None,
        expanded_mlp((2**61, 1, 1), 64, sets=8),
        ("x", ELEMENTS, f"{OVER_AGENTS} {2**64}"),
    ),
    "mlp empty rows": (
        None,
        expanded_mlp((0, 2**61, 1, 1), 64, sets=8),
        ("x", ELEMENTS, f"{OVER_AGENTS} {2**64}"),
    ),
    "rnn hidden": (
        LSTM,
        expanded_lstm((1, 1, 1, 1), 2**29),
        ("weight_ih", AXIS, f"outputs, got {2**31}"),
    ),
    "rnn inputs": (
        LSTM,
        expanded_lstm((1, 1, 1, 2**60), 1),
        ("weight_ih", AXIS, f"inputs, got {2**60}"),
    ),
    "rnn weight": (
        LSTM,
        expanded_lstm((1, 1, 1, 1), 2**20),
        ("weight_hh", ELEMENTS, f"elements, got {2**42}"),
    ),
    "rnn steps": (LSTM, expanded_lstm((1, 2**62, 1, 1), 8), ("x", AXIS, f"steps, got {2**62}")),
    "rnn agents": (LSTM, expanded_lstm((1, 1, 2**62, 1), 8), ("x", AXIS, f"agents, got {2**62}")),
    "rnn rows": (
        LSTM,
        expanded_lstm((2**32, 2**30, 1, 1), 8, sets=4),
        ("x", ELEMENTS, f"{OVER_AGENTS} {2**64}"),
    ),
    "rnn rows of no steps": (
        LSTM,
        expanded_lstm((2**62, 0, 1, 1), 8),
        ("x", ELEMENTS, f"{OVER_AGENTS} {2**62}"),
    ),
}


def call(cell, tensors, training):
    fused, _ = mlp() if cell is None else rnn(cell)
    return fused(tensors[0].detach().requires_grad_(training), *tensors[1:])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_argument_past_the_limits_is_named(name, training):
    cell, tensors, error = TOO_LARGE[name]
    with refuses(*error):
        call(cell, tensors, training)


def backward_alone(cell, tensors, saved, needs_x=False):
    """The operator that compiled graphs call, which needs no forward pass before it."""
    x, *parameters = tensors
    if cell is None:
        operator, depth = torch.ops.marlx.mlp_backward, len(parameters) // 2
        settings = Settings([0, 0] * depth, [0.0, 0.0] * depth, PLAIN)
        slots = [x, None, *(t for weight in parameters[::2] for t in (weight, None, None, None))]
        grads = [expanded(*x.shape[:-1], parameters[-2].shape[-2], dtype=x.dtype)]
    else:
        operator, settings = torch.ops.marlx.recurrent_backward, Settings([cell.code, 0], [], PLAIN)
        slots, grads = [x, *[None] * 5, *parameters], [None] * 3
    arguments = operators.to_arguments(settings)
    return operator(slots, *arguments, False, saved, grads, [needs_x] + [False] * (len(slots) - 1))


@pytest.mark.parametrize("name", ["mlp inputs", "mlp agents", "mlp rows", "rnn rows of no steps"])
def test_backward_refuses_them_too(name):
    """These calls save nothing, so their sizes are all that is wrong with them."""
    cell, tensors, _ = TOO_LARGE[name]
    with pytest.raises(ValueError):
        backward_alone(cell, tensors, torch.empty(0))
    small = expanded_mlp((1, 1, 1), 1) if cell is None else expanded_lstm((1, 0, 1, 1), 8)
    assert backward_alone(cell, small, torch.empty(0)) == []


def test_results_past_the_limits_are_named(unpoisoned_memory):
    with refuses("output", ELEMENTS, f"elements, got shape [{2**40}, 1, {2**30}]"):
        call(None, expanded_mlp((2**40, 1, 1), 2**30), training=False)
    with refuses("output", ELEMENTS, f"elements, got shape [{2**10}, {2**30}, 1, 2]"):
        call(LSTM, expanded_lstm((2**10, 2**30, 1, 1), 2), training=False)
    with refuses("saved values", ELEMENTS, f"elements, got shape [{2**10 + 1}, {2**30}]"):
        call(None, expanded_mlp((2**10 + 1, 1, 1), 2**30, 1), training=True)


def test_scratch_past_the_limit_is_named():
    with refuses("scratch", 2**40, "bytes, got"):
        call(None, expanded_mlp((2**10, 1, 1), 2**30, 1), training=False)
    with refuses("scratch", 2**40, "bytes, got"):
        call(LSTM, expanded_lstm((2**10, 1, 1, 2**30), 1, dtype=torch.float64), training=False)
    wide = expanded_mlp((2**10, 1, 1), 2**30, dtype=torch.float64)
    with refuses("scratch", 2**40, "bytes, got"):
        backward_alone(None, wide, torch.empty(0, dtype=torch.float64), needs_x=True)


@needs_linux
@pytest.mark.parametrize(
    ("cell", "tensors"),
    [
        (None, expanded_mlp((ELEMENTS, 1, 1), 1)),
        (None, expanded_mlp((2**10, AXIS, 1), 1)),
        (None, expanded_mlp((2**10, 1, 1), AXIS)),
        (LSTM, expanded_lstm((2**10, AXIS, 1, 1), 1)),
    ],
    ids=["rows", "agents", "width", "steps"],
)
def test_sizes_at_the_limits_only_run_out_of_memory(cell, tensors):
    with room_for(2**30), pytest.raises(RuntimeError, match="allocate"):
        call(cell, tensors, training=False)


def test_the_limits_put_no_bound_on_an_exported_batch():
    net, rows = marlx.nn.MLP(2, 3, 4), torch.export.Dim("rows")
    program = torch.export.export(net, (torch.randn(5, 2, 3),), dynamic_shapes=[{0: rows}])
    x = torch.randn(7, 2, 3)
    torch.testing.assert_close(program.module()(x), net(x))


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

"""`marlx.functional.conv2d` as a function. test_network_kernels.py has its accuracy."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import marlx.functional as MF
from tests.ops.test_network_kernels import looped_conv2d


def operands(device="cpu", inputs=3, sets=3):
    shapes = [(4, inputs, 2, 6, 5), (sets, 5, 2, 3, 3), (sets, 5)]
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def convolve(*tensors):
    return MF.conv2d(*tensors, padding="same", activation="tanh")


def expected(*tensors):
    return looped_conv2d(*tensors, nn.Tanh(), padding=1)


def test_the_result_has_the_inputs_memory_format():
    x, *parameters = operands()
    assert convolve(x, *parameters).is_contiguous()
    y = convolve(x.movedim(2, -1).contiguous().movedim(-1, 2), *parameters)
    assert y.movedim(2, -1).is_contiguous()


@pytest.mark.parametrize(("inputs", "sets"), [(3, 3), (1, 3), (3, 1)])
def test_second_derivatives(device, inputs, sets):
    tensors, found = operands(device, inputs, sets), []
    for function in (convolve, expected):
        grads = torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors))
    assert_close(*found)


@pytest.mark.parametrize(("inputs", "sets"), [(3, 3), (1, 3), (3, 1)])
@pytest.mark.parametrize("in_dims", [(0, None, None), (None, 0, 0), (0, 0, 0)])
def test_vmap(device, inputs, sets, in_dims):
    tensors = [
        tensor if dim is None else torch.stack([tensor, tensor / 2])
        for tensor, dim in zip(operands(device, inputs, sets), in_dims, strict=True)
    ]
    found = []
    for function in (convolve, expected):
        y = torch.vmap(function, in_dims)(*tensors)
        found.append([y, torch.autograd.grad(y.square().sum(), tensors, create_graph=True)])
    assert_close(*found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic):
    tensors, found = operands(device), []
    compiled = torch.compile(convolve, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for function in (compiled, expected):
        y = function(*tensors)
        found.append([y, torch.autograd.grad(y.square().sum(), tensors)])
    assert_close(*found)


def test_autocast(device):
    tensors = [tensor.float() for tensor in operands(device)]
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(convolve(*tensors), expected(*tensors), atol=0.05, rtol=0)


def test_an_empty_batch(device):
    x, weight, bias = operands(device)
    y = convolve(x[:0], weight, bias)
    assert y.shape == (0, 3, 5, 6, 5)
    assert not torch.autograd.grad(y.sum(), weight)[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "x: expected a tensor, got NoneType"),
        ({"x": torch.ones(2, 6, 5)}, r"x: expected shape \[..., agents, channels, height, width\]"),
        (
            {"x": torch.ones(4, 2, 2, 6, 5)},
            r"x: expected 3 agents \(or 1, for all\) on axis -4, got 2",
        ),
        ({"x": torch.ones(4, 3, 7, 6, 5)}, "x: expected 2 channels on axis -3, got 7"),
        ({"x": torch.ones(4, 3, 0, 6, 5)}, "x: expected 2 channels on axis -3, got 0"),
        ({"x": torch.ones(4, 3, 2, 2, 5)}, "x: expected images of at least .* 3 x 3 .* got 2 x 5"),
        ({"x": torch.ones(4, 3, 2, 0, 5)}, "x: expected images with pixels"),
        ({"x": torch.ones(4, 3, 2, 6, 5).double()}, "x: expected dtype torch.float32, like the"),
        ({"weight": torch.ones(5, 2, 3, 3)}, r"weight: expected shape \[agents, out_channels"),
        ({"weight": torch.ones(3, 5, 2, 3, 3).long()}, "weight.*: expected dtype float32, float64"),
        ({"bias": torch.ones(5)}, r"bias.*: expected shape \[3, 5\], got \[5\]"),
        ({"stride": 0}, "stride: expected a positive integer or a pair of them, got 0"),
        ({"stride": 1.5}, "stride: expected a positive integer or a pair of them, got 1.5"),
        ({"padding": (1, -1)}, r"padding: expected an integer from 0, .* got \(1, -1\)"),
        ({"padding": "same", "stride": 2}, "padding: expected .* a stride of 1, got 'same'"),
        ({"padding": 2**29}, "x: expected at most 1073741824 values a row"),
        ({"activation": "softmax"}, "activation: expected one of"),
    ],
)
def test_bad_input(change, message):
    given = {"x": torch.ones(4, 3, 2, 6, 5), "weight": torch.ones(3, 5, 2, 3, 3)}
    with pytest.raises((TypeError, ValueError), match=message):
        MF.conv2d(**given | change)

"""The MLP kernels' numbers. test_cpu_targets.py repeats this file on every instruction set."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import marlx.functional as MF
from marlx import _ops
from tests.accuracy import assert_as_accurate
from tests.oracles import (
    ACTIVATIONS,
    assert_matches,
    draw_tensor,
    fused_layers,
    looped_mlp,
    looped_network,
)


def random_network(sets, sizes, device, dtype=torch.float32):
    """Weights and biases in turn, at nn.Linear's scale."""
    return [
        (torch.randn(shape, device=device) / (3 * width) ** 0.5).to(dtype).requires_grad_()
        for width, out in pairwise(sizes)
        for shape in ((sets, out, width), (sets, out))
    ]


def check_network(x, parameters, activation, agents):
    def ours(x, *p):
        return [MF.mlp(x, p[::2], p[1::2], activation)]

    def oracle(x, *p):
        return [looped_network(x, p, activation, agents)]

    assert_matches(ours, oracle, [x.requires_grad_(), *parameters])


@pytest.mark.parametrize(
    ("agents", "rows", "sizes"),
    [
        (4, 1, (18, 64, 64, 4)),
        (3, 7, (18, 33, 17, 5)),
        (4, 60, (18, 256, 256, 4)),
        (3, 401, (18, 256, 256, 1)),
        (32, 20, (32, 64, 64, 8)),
        (1, 2, (600, 700, 300)),
        (2, 1, (20001, 30, 3)),
        (2, 5, (3001, 30, 3)),
        (2, 11, (530, 130, 9)),
        (2, 30000, (8, 24, 8)),
        (5, 420, (13, 27, 9)),
        (1, 210, (280, 800, 3)),
        (7, 260, (300, 20, 20, 2)),
    ],
)
@pytest.mark.parametrize("mode", ["own", "centralized", "shared"])
def test_float32_is_as_accurate_as_torch(device, agents, rows, sizes, mode):
    x = torch.randn(rows, 1 if mode == "centralized" else agents, sizes[0], device=device)
    parameters = random_network(1 if mode == "shared" else agents, sizes, device)
    check_network(x, parameters, nn.Tanh(), agents)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "sizes"), [(395, (2051, 531, 3)), (150, (300, 1301, 70))], ids=["input", "hidden"]
)
def test_layers_too_wide_for_the_caches_are_as_accurate_as_torch(
    device, set_threads, threads, dtype, rows, sizes
):
    set_threads(threads)
    x = torch.randn(rows, 1, sizes[0], device=device, dtype=dtype)
    check_network(x, random_network(1, sizes, device, dtype), nn.Tanh(), 1)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 70), (torch.bfloat16, 71), (torch.float16, 70)]
)
@pytest.mark.parametrize("sets", [1, 3])
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[:1],
        lambda x: x[::2],
        lambda x: x[:1].expand(9, -1, -1),
        lambda x: x[:, :1].expand(-1, 3, -1),
        lambda x: x[:1, :1].expand(-1, 3, -1),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ],
)
def test_rows_wide_enough_to_be_used_in_place(device, sets, cut, dtype, width):
    x = torch.randn(20, 3, width, device=device).to(dtype)
    x = cut(nn.functional.pad(x, (5, 15), value=torch.nan))[..., 5:-15]
    check_network(x, random_network(sets, (width, 20, 66), device, dtype), nn.Tanh(), 3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_every_activation_and_dtype(device, activation, dtype):
    x = (3 * torch.randn(37, 3, 18, device=device)).to(dtype)
    check_network(x, random_network(3, (18, 77, 40, 6), device, dtype), activation, 3)


@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize(
    ("sets", "rows", "sizes"),
    [(3, 1, (18, 301, 64, 5)), (3, 40, (530, 97, 64, 9)), (1, 250, (18, 130, 290, 33))],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(device, set_threads, threads, sets, rows, sizes, dtype):
    set_threads(threads)
    x = torch.randn(rows, 3, sizes[0], device=device).to(dtype)
    check_network(x, random_network(sets, sizes, device, dtype), nn.Tanh(), 3)


@pytest.mark.parametrize("rows", [9, 700])
def test_bfloat16_at_every_depth_around_a_register(device, rows):
    for depth in [*range(1, 36), *range(62, 100)]:
        x = torch.randn(rows, 2, depth, device=device).bfloat16()
        check_network(x, random_network(2, (depth, 17), device, x.dtype), nn.Identity(), 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_is_read_and_rounded_as_in_torch(device, dtype):
    """The product of two halves is exact in float32, so its rounding is the only one."""
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    factors = torch.tensor([1, -1.5, 1.0078125, 3, 0.3, 1e-3, 1.01, 250, 0], device=device).to(
        dtype
    )
    y = MF.linear(x.view(-1, 1, 1), factors.view(1, -1, 1)).squeeze(1)
    expected = (x.float()[:, None] * factors.float()).to(dtype)
    # Dot-product instructions take bfloat16's denormal numbers for zero.
    slack = 256 * torch.finfo(dtype).tiny if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(y, expected, atol=slack, rtol=0, equal_nan=True)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_wide_common_input_in_an_ensemble(device, depth):
    """Large enough for all agents' first layers to run as one."""
    x = torch.randn(300, 1, 200, device=device, requires_grad=True)
    parameters = random_network(2 * 5, (200, 12, 3)[: depth + 1], device)

    def ours(x, *p):
        members = torch.vmap(lambda *p: MF.mlp(x, p[::2], p[1::2]))
        return [members(*(t.unflatten(0, (2, 5)) for t in p)).transpose(0, 1).flatten(1, 2)]

    def oracle(x, *p):
        return [looped_network(x, p, nn.Tanh(), 10)]

    assert_matches(ours, oracle, [x, *parameters])


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.func.functionalize], ids=["fused", "reference"]
)
def test_one_network_without_an_axis_of_sets(device, wrap):
    def ours(x, *p):
        layers = [_ops.Layer(*p[:2], _ops.activation_named("tanh")), _ops.Layer(*p[2:])]
        return [_ops.mlp(x, layers, unstacked=True)]

    def oracle(x, *p):
        return [nn.functional.linear(nn.functional.linear(x, *p[:2]).tanh(), *p[2:])]

    parameters = [p.detach()[0] for p in random_network(1, (4, 6, 3), device, torch.float64)]
    tensors = [
        t.requires_grad_() for t in (parameters[0].new_empty(5, 2, 4).normal_(), *parameters)
    ]
    assert_matches(wrap(ours), oracle, tensors)
    assert torch.autograd.gradcheck(lambda *t: ours(*t)[0], tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *t: ours(*t)[0], tensors, fast_mode=True)


def through_unit_layer(activation, z):
    """The activation and its derivative at each z, from the kernel and from torch."""
    z = z.view(-1, 1, 1).requires_grad_()
    outputs = MF.linear(z, z.new_ones(1, 1, 1), None, activation), activation(z + 0)
    return [(y.detach(), *torch.autograd.grad(y, z, torch.ones_like(y))) for y in outputs]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_over_their_whole_range(device, activation, dtype):
    sizes = torch.cat([torch.logspace(-30, 12, 2000), torch.linspace(0, 20, 8000)]).to(
        device, dtype
    )
    z = torch.cat([sizes, -sizes])
    (y, slope), (_, torchs_slope) = through_unit_layer(activation, z)
    exact_y, exact_slope = through_unit_layer(activation, z.double())[1]
    eps = torch.finfo(dtype).eps
    # Relative to the input near zero, where a careless tanh or ELU loses every digit.
    scale = exact_y.abs() + z.view_as(y).abs().clamp(max=1)
    assert ((y - exact_y).abs() <= 4 * eps * scale).all()
    assert_as_accurate(slope, torchs_slope, exact_slope)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_nan_and_infinity_come_out_as_in_torch(device, activation):
    z = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1e18, -1e18], device=device)
    ours = through_unit_layer(activation, z)[0]
    # In float64, since torch's vectorised float32 GELU disagrees with its own scalar code here.
    torchs = through_unit_layer(activation, z.double())[1]
    torch.testing.assert_close(ours[0], torchs[0].float(), equal_nan=True)
    torch.testing.assert_close(ours[1][1:], torchs[1][1:].float(), equal_nan=True)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_reaches_no_other_row_or_agent(device, poison):
    def run(x):
        y = MF.mlp(x.requires_grad_(), parameters[::2], parameters[1::2], "gelu")
        return y, *torch.autograd.grad(y.sum(), [x, *parameters])

    parameters = random_network(3, (5, 19, 3), device)
    x = torch.randn(13, 3, 5, device=device)
    poisoned = x.clone()
    poisoned[4, 1, 2] = poison
    clean, dirty = run(x), run(poisoned)
    others = torch.ones(13, 3, dtype=torch.bool, device=device)
    others[4, 1] = False
    assert not dirty[0][4, 1].isfinite().any()
    assert all(torch.equal(a[others], b[others]) for a, b in zip(clean[:2], dirty[:2], strict=True))
    assert all(torch.equal(a[::2], b[::2]) for a, b in zip(clean[2:], dirty[2:], strict=True))


@settings(max_examples=220)
@given(data=st.data())
def test_any_shape_stride_and_team(device, set_threads, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    set_threads(draw(st.integers(1, 3)))
    dtype = draw(st.sampled_from([torch.float64, torch.float64, torch.bfloat16, torch.float16]))
    # In half precision, a kink turns a rounding error into a whole term of the gradient.
    activations = ACTIVATIONS if dtype == torch.float64 else [nn.Identity(), nn.Tanh(), nn.SiLU()]
    agents = draw(st.integers(1, 5))
    batch = draw(
        st.lists(st.sampled_from([1, 2, 3, 5, 7, 16]), max_size=2) | st.just([0]) | st.just([230])
    )
    widths = st.integers(1, 40) | st.sampled_from([64, 130, 290])
    sizes = draw(st.lists(widths, min_size=2, max_size=4) | st.just([3] * 11))
    sets = draw(st.sampled_from([(), (), (0, 1, 0, 2, 1)[:agents]]))
    stack = max(sets) + 1 if sets else draw(st.sampled_from([agents, 1]))
    x_agents = agents if stack == 1 else draw(st.sampled_from([agents, 1]))

    def some_sizes(most):
        return draw(st.just(()) | st.tuples(*[st.integers(1, most)] * agents))

    segments = agents // x_agents
    team = _ops.Team(sets, some_sizes(sizes[0]), some_sizes(sizes[-1]))
    real_in, real_out = (
        torch.arange(width, device=device)
        < torch.tensor(given or [width] * agents, device=device)[:, None]
        for given, width in ((team.in_sizes, sizes[0]), (team.out_sizes, sizes[-1]))
    )
    sizes = [sizes[0] * segments, *sizes[1:]]
    active = torch.rand(*batch, agents, device=device) < 0.7 if draw(st.booleans()) else None
    tensors = [draw_tensor(draw, (*batch, x_agents, sizes[0]), device, dtype)]
    tensors[0].detach().masked_fill_(~real_in.view(x_agents, -1), torch.nan)
    forms = []
    for width, out in pairwise(sizes):
        has_norm = out > 4 and draw(st.booleans())
        forms.append((draw(st.sampled_from(activations)), has_norm))
        tensors.append(draw_tensor(draw, (stack, out, width), device, dtype, scale=width**-0.5))
        for allowed in (True, has_norm, has_norm):
            present = allowed and draw(st.booleans())
            tensors.append(draw_tensor(draw, (stack, out), device, dtype) if present else None)

    def layers(p):
        return [
            (p[4 * i], p[4 * i + 1], activation, p[4 * i + 2 : 4 * i + 4] if has_norm else None)
            for i, (activation, has_norm) in enumerate(forms)
        ]

    def ours(x, *p):
        return [_ops.mlp(x, fused_layers(layers(p)), team, active)]

    def oracle(x, *p):
        y = looped_mlp(x.where(real_in.view(x_agents, -1), 0), layers(p), agents, sets)
        return [y.where(real_out if active is None else real_out & active[..., None], 0)]

    assert_matches(ours, oracle, tensors, sums_may_cancel=True)
    if dtype == torch.float64:
        assert_matches(torch.func.functionalize(ours), oracle, tensors)  # takes the reference


@pytest.mark.parametrize("activation", [nn.Mish(), nn.ReLU(), nn.Identity()], ids=repr)
def test_layer_norm_in_float32(device, activation):
    def layers(p):
        return [(*p[:2], activation, p[4:]), (*p[2:4], nn.Identity(), None)]

    norm = [torch.randn(3, 100, device=device, requires_grad=True) for _ in range(2)]
    x = (torch.randn(150, 3, 20, device=device) + 3).requires_grad_()
    assert_matches(
        lambda x, *p: [_ops.mlp(x, fused_layers(layers(p)))],
        lambda x, *p: [looped_mlp(x, layers(p), 3)],
        [x, *random_network(3, (20, 100, 7), device), *norm],
    )


def test_a_critics_bias_gradient_survives_cancellation():
    """On the CPU, which sums a narrow layer's in float64."""
    bias, grad = torch.zeros(1, 1, requires_grad=True), torch.randn(500, 1, 1)
    grad -= grad.mean()
    MF.linear(torch.randn(500, 1, 3), torch.randn(1, 1, 3), bias).backward(grad)
    assert bias.grad.item() == pytest.approx(grad.double().sum().item(), rel=1e-6)


def test_gradcheck(device):
    x = torch.randn(3, 2, 4, device=device, dtype=torch.float64, requires_grad=True)
    tensors = [x, *random_network(2, (4, 5, 3), device, torch.float64)]

    def network(x, *p):
        return MF.mlp(x, p[::2], p[1::2], "silu")

    assert torch.autograd.gradcheck(
        network, tensors, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(network, tensors, fast_mode=True)


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 64])
@pytest.mark.parametrize(("sets", "rows", "width"), [(3, 333, 96), (1, 333, 96), (1, 1, 900)])
def test_bits_repeat_at_any_thread_count(device, set_threads, threads, sets, rows, width):
    def run():
        y = MF.mlp(x, parameters[::2], parameters[1::2])
        return y, *torch.autograd.grad(y.square().sum(), parameters)

    set_threads(threads)
    x = torch.randn(rows, 3, 18, device=device)
    parameters = random_network(sets, (18, width, width, 9), device)
    assert all(map(torch.equal, run(), run()))
    check_network(x, parameters, nn.Tanh(), 3)

"""Programs that look like an MLP but are not quite one must keep their meaning."""

import random

import pytest
import torch
from torch.nn import functional as F

from tests.compiler.checks import check, tensors

# Every size is the same, so that a confusion of axes gives wrong numbers and no error.
N = 3
CUBE = (N, N, N)


def residual(x, w, b):
    hidden = torch.baddbmm(b, x, w).tanh()
    return torch.baddbmm(b, hidden, w).tanh() + hidden


def returns_the_preactivation(x, w, b):
    z = torch.baddbmm(b, x, w)
    return torch.baddbmm(b, z.tanh(), w), z


def discards_an_in_place_result(x, w, b):
    z = torch.baddbmm(b, x, w)
    z.relu_()
    return torch.baddbmm(b, z, w)


def mutates_the_input_midway(x, w, b):
    x = x.detach().clone()
    hidden = torch.baddbmm(b, x, w.detach()).tanh()
    x[0].add_(1)
    return torch.baddbmm(b, hidden, w), x


def clamps_the_input_midway(x, w, b):
    with torch.no_grad():
        hidden = torch.baddbmm(b, x, w).tanh()
        F.hardtanh(x, 0.0, 0.1, True)
        return torch.baddbmm(b, hidden, w)


def mutates_a_weight_through_data(x, w, b):
    with torch.no_grad():
        hidden = torch.baddbmm(b, x, w).tanh()
        w.data.mul_(2)
        return torch.baddbmm(b, hidden, w)


def mutates_a_bias_afterwards(x, w, b):
    b = b * 2
    y = torch.baddbmm(b, torch.baddbmm(b, x, w).tanh(), w)
    b.zero_()
    return y


def mutates_a_result_of_no_grad(x, w, b):
    with torch.no_grad():
        y = torch.baddbmm(b, x, w).tanh()
    y += x
    return y


def leaves_no_grad_midway(x, w, b):
    with torch.no_grad():
        hidden = torch.baddbmm(b, x, w).tanh()
    return torch.baddbmm(b, hidden, w)


def writes_to_out(x, w, b):
    with torch.no_grad():
        out = torch.empty_like(x)
        torch.tanh(torch.baddbmm(b, x, w), out=out)
        return out


def adds_into_the_bias(x, w, b):
    total = b[:, 0] * 1
    total += torch.einsum("ai,aio->ao", x[:, 0], w)
    return total.tanh(), total


def multiplies_by_itself(x, w, b):
    hidden = torch.baddbmm(b, x, w).tanh()
    return torch.bmm(hidden, hidden)


def joins_two_chains(x, w, b):
    return (torch.bmm(x[:, :1], w) + torch.bmm(b, w)).tanh()


def differentiates_inside(x, w, b):
    return torch.func.grad(lambda x: torch.baddbmm(b, x, w).tanh().sum())(x)


CASES = [
    (residual, [1, 1], "used more than once"),
    (returns_the_preactivation, [1, 1], "used more than once"),
    (discards_an_in_place_result, [1, 1], "used more than once"),
    (mutates_the_input_midway, [1], "overwritten before backward"),
    (clamps_the_input_midway, [1, 1], "hardtanh at"),
    (mutates_a_weight_through_data, [1, 1], "may change a tensor or a mode"),
    (mutates_a_bias_afterwards, [], "overwritten before backward"),
    (mutates_a_result_of_no_grad, [1], ""),
    (leaves_no_grad_midway, [1, 1], "may change a tensor or a mode"),
    (writes_to_out, [1], "tanh at"),
    (adds_into_the_bias, [], "nothing to fuse"),
    (multiplies_by_itself, [1], "bmm at"),
    (joins_two_chains, [1], "nothing to fuse"),
    (differentiates_inside, [], "plain floating-point tensors"),
]


@pytest.mark.parametrize(("program", "mlps", "reason"), CASES, ids=[c[0].__name__ for c in CASES])
def test_what_is_fused_and_why_no_more(program, mlps, reason, device):
    compiled = check(program, *tensors(device, CUBE, CUBE, (N, 1, N)))
    assert compiled.mlps == mlps
    assert reason in compiled.reasons


@pytest.mark.parametrize("dtype", [torch.complex128, torch.int64])
def test_other_dtypes_are_left_alone(dtype):
    x = torch.randn(CUBE).mul(3).to(dtype)
    assert check(lambda x: torch.bmm(torch.baddbmm(x[:, :1], x, x), x), x).mlps == []


def test_wide_layers_are_left_to_torch(device):
    compiled = check(lambda x, w: F.linear(x, w).tanh(), *tensors(device, (2, 4), (1025, 4)))
    assert compiled.mlps == []
    assert "1024 outputs" in compiled.reasons


def _no_grad_step(y, w, b):
    with torch.no_grad():
        return y @ w


def _overwriting_step(y, w, b):
    y = y @ w
    y[0] = 1
    return y


# (y, w, b) -> y, all [N, N, N], or [N, N] inside vmap.
PRODUCTS = [
    lambda y, w, b: y @ w,
    lambda y, w, b: w @ y,
    lambda y, w, b: y @ w.mT + b[..., :1, :],
    lambda y, w, b: y @ w + b[..., :1],
    lambda y, w, b: w @ y + b[..., :1],
    lambda y, w, b: y @ w + b,
    lambda y, w, b: y @ w + b[0],
    lambda y, w, b: y @ w + b[..., :1, :1],
    lambda y, w, b: y @ w[:1].expand_as(w) - b[..., :1, :],
    lambda y, w, b: torch.add(y @ w, b[..., :1, :], alpha=2),
    lambda y, w, b: F.linear(y, w.flatten(0, -2)[:N], b.flatten()[:N]),
    lambda y, w, b: F.linear(y, w.flatten(0, -2)[:N], b.flatten()[:1]),
    lambda y, w, b: torch.einsum("...bi,...oi->...ob", y, w),
    lambda y, w, b: torch.einsum("...ib,...io->...bo", y, w),
    lambda y, w, b: torch.einsum("...bi,...bi->...bi", y, w),
    lambda y, w, b: torch.einsum("...bi,...jo->...bo", y, w),
    lambda y, w, b: torch.einsum("...bi,...io->...bo", y, w[..., :1, :]),
    lambda y, w, b: torch.einsum("...ab,...bc", y, w),
    _no_grad_step,
    _overwriting_step,
]
CUBE_PRODUCTS = [
    lambda y, w, b: torch.baddbmm(b[:, :1], y, w),
    lambda y, w, b: torch.baddbmm(b[:, :1], y, w, beta=0.5),
    lambda y, w, b: torch.baddbmm(b[:1], y, w),
    lambda y, w, b: torch.baddbmm(b[..., :1], w, y),
    lambda y, w, b: y @ w[:1] + b[:, :1],
    lambda y, w, b: torch.einsum("bai,aoi->bao", y, w) + b[0],
    lambda y, w, b: torch.einsum("bai,aoi->abo", y, w) + b[0],
    lambda y, w, b: torch.einsum("iab,oia->oab", y, w) + b[..., :1],
    lambda y, w, b: torch.einsum("abi,io->bao", y, w[0]),
    lambda y, w, b: torch.einsum("bbi,aoi->bao", y, w),
    lambda y, w, b: torch.einsum("bi,aoi->boa", y[0], w) + b[0],
]
BETWEEN = [
    *[torch.tanh] * 3,
    lambda y: y,
    lambda y: F.leaky_relu(y, -0.4),
    lambda y: F.elu(y, alpha=2),
    lambda y: F.elu_(y * 1, 1.0, 2.0),
    lambda y: y.relu().sigmoid(),
    lambda y: F.softplus(y),
    lambda y: y * y.sigmoid(),
    lambda y: (y + 1).tanh(),
    lambda y: F.layer_norm(y, (N,), eps=0.1).tanh(),
    lambda y: F.layer_norm(y.tanh(), (N,), eps=0.1),
    lambda y: F.layer_norm(y, (N, N), eps=0.1),
    lambda y: y.tanh().mT,
    lambda y: y.tanh().detach(),
    lambda y: y.softmax(0),
    lambda y: y.float().double(),
]


@pytest.mark.parametrize(
    "batch", [pytest.param(i, marks=[pytest.mark.slow] * (i >= 6)) for i in range(30)]
)
def test_generated_programs(batch, device):
    """Twelve programs in one graph, which costs less to compile than twelve graphs."""
    generator = random.Random(batch)

    def generate():
        mapped = generator.random() < 0.4
        products = PRODUCTS if mapped else PRODUCTS + 2 * CUBE_PRODUCTS
        steps = [
            (generator.choice(products), generator.choice(BETWEEN), generator.random() < 0.15)
            for _ in range(generator.randint(1, 3))
        ]

        def program(y, w, b):
            kept = []
            for product, between, keep in steps:
                z = product(y, w, b)
                y, w, b = between(z), b, w
                kept += [z] * keep
            return y, *kept

        in_dims = tuple(generator.randrange(3) for _ in range(3))
        return torch.vmap(program, in_dims, generator.randrange(3)) if mapped else program

    programs = [generate() for _ in range(12)]
    inputs = [tensors(device, CUBE, CUBE, CUBE) for _ in programs]
    compiled = check(
        lambda inputs: [program(*inputs[i]) for i, program in enumerate(programs)],
        inputs,
        tolerance=1e-6,
    )
    assert compiled.mlps
    assert not all(finding.fused for finding in compiled.findings)


@pytest.mark.parametrize(
    "write",
    [
        lambda u: F.hardtanh(u, -0.1, 0.1, 1),
        lambda u: F.hardtanh(u, -0.1, 0.1, True),
        lambda u: F.threshold(u, 0.1, 2.0, inplace=1),
        lambda u: F.relu(u[1:], 1),
        lambda u: torch.ops.aten.mul_.Scalar(u, 2),
        lambda u: torch.neg(u, out=u),
    ],
)
def test_no_product_moves_across_a_write_however_it_is_spelt(device, write):
    def program(x, w, v):
        u = w.clone()
        hidden = x @ u
        write(u)
        return hidden.tanh() @ v

    check(program, *torch.randn(3, 4, 4, device=device, dtype=torch.float64))

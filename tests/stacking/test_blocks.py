"""Whole blocks of a member become one kernel call, and compute what the loop does."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import marlx
from marlx import _ops
from tests.networks import CASES, WIDTH, Member, draw_input

COUNT = 3


def as_list(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def compare(stack, members, inputs):
    """Of one call and its gradients. Returns the kernel calls."""
    inputs = [x.requires_grad_(x.is_floating_point() and x.ndim != 3) for x in inputs]
    by_member = [as_list(m(*(x[i] for x in inputs))) for i, m in enumerate(members)]
    expected = [torch.stack(each) for each in zip(*by_member, strict=True)]
    with _ops.observe() as calls:
        found = as_list(stack(*inputs))
    assert_close(found, expected)
    assert_close(*([m.state_dict() for m in team] for team in (stack.members, members)))
    if torch.is_grad_enabled():
        directions = [torch.randn_like(y) for y in expected]
        data = [x for x in inputs if x.requires_grad]
        ours = torch.autograd.grad(
            found, [*data, *stack.parameters()], directions, allow_unused=True
        )
        own = [p for each in zip(*(m.parameters() for m in members), strict=True) for p in each]
        torchs = torch.autograd.grad(expected, [*data, *own], directions, allow_unused=True)
        grouped = [torchs[i : i + COUNT] for i in range(len(data), len(torchs), COUNT)]
        stacked = [None if group[0] is None else torch.stack(group) for group in grouped]
        assert_close(list(ours), [*torchs[: len(data)], *stacked])
    return [(call.kernel, call.layers) for call in calls]


@pytest.mark.parametrize("name", CASES)
def test_a_members_own_forward(traced_at_once, device, name):
    function, letters, calls = CASES[name]
    members = nn.ModuleList(Member(function) for _ in range(COUNT)).to(device, torch.float64)
    stack = marlx.stack(members, in_dim=0, out_dim=0)

    def inputs(rows):
        return [torch.stack([draw_input(x, rows, device) for _ in members]) for x in letters]

    for rows in (5, 2):
        found = compare(stack, members, inputs(rows))
        assert device.type != "cpu" or sorted(found) == sorted(calls)
    stack.eval(), members.eval()
    with torch.no_grad():
        compare(stack, members, inputs(3))


SEQUENCES = {
    "norms and a gate": (
        lambda: [nn.RMSNorm(8), nn.Linear(8, 12), nn.GLU(), nn.ReLU(), nn.LayerNorm(6)],
        (8,),
        [("network", 1)],
    ),
    "batch norms": (
        lambda: [nn.BatchNorm1d(8), nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)],
        (8,),
        [("network", 1)] * 2,
    ),
    "batch norm over channels": (lambda: [nn.BatchNorm1d(8), nn.Linear(8, 2)], (8, 8), []),
    "twelve layers": (lambda: [nn.Linear(8, 8) for _ in range(12)], (8,), [("network", 12)]),
    "images": (
        lambda: [
            *(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 4, (2, 3), 2), nn.Tanh()),
            *(nn.Flatten(), nn.Linear(24, 2)),
        ],
        (2, 7, 6),
        [("conv2d", 2), ("mlp", 1)],
    ),
    "pooling and groups": (
        lambda: [
            nn.Conv2d(2, 4, 2),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 1, groups=2),
            nn.Conv2d(4, 1, 1),
        ],
        (2, 7, 6),
        [("conv2d", 1)] * 2,
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_of_torchs_layers(device, name):
    layers, shape, calls = SEQUENCES[name]
    members = nn.ModuleList(nn.Sequential(*layers()) for _ in range(COUNT)).to(
        device, torch.float64
    )
    stack = marlx.stack(members, in_dim=0, out_dim=0)
    x = torch.randn(COUNT, 5, *shape, device=device, dtype=torch.float64)
    found = compare(stack, members, [x])
    assert device.type != "cpu" or found == calls
    stack.eval(), members.eval()
    with torch.no_grad():
        for _ in range(3):  # the third is prepared
            compare(stack, members, [x])


@pytest.mark.parametrize("name", ["norms and a gate", "images"])
def test_such_a_sequence_compiles_and_exports(name):
    layers, shape, _ = SEQUENCES[name]
    members = [nn.Sequential(*layers(), nn.Dropout()) for _ in range(COUNT)]
    stack = marlx.stack(members, in_dim=1, out_dim=1).eval()
    x, longer = torch.randn(5, COUNT, *shape), torch.randn(9, COUNT, *shape)
    program = torch.export.export(stack, (x,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    assert "marlx" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(longer), stack(longer))
    torch.compiler.reset()
    compiled = torch.compile(stack, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), stack(x))
    stack.train()
    assert 0.2 < (compiled(longer) == 0).float().mean() < 0.8


@pytest.mark.parametrize("is_training", [False, True])
def test_norms_in_float32_between_layers_in_bfloat16(is_training):
    def member():
        layers = [nn.Linear(8, 8).bfloat16(), nn.BatchNorm1d(8), nn.Linear(8, 2).bfloat16()]
        return nn.Sequential(*layers).train(is_training)

    members, x = [member() for _ in range(COUNT)], torch.randn(9, 8).bfloat16()
    stack = marlx.stack(members, in_dim=None, out_dim=0).train(is_training)
    with torch.no_grad():
        for _ in range(3):
            assert_close(stack(x), torch.stack([m(x) for m in members]), atol=0.03, rtol=0)


def stack_of(function, **options):
    members = [Member(function) for _ in range(COUNT)]
    return marlx.stack(members, **options).double()


def test_networks_on_one_input_can_each_have_a_backward_pass(traced_at_once):
    def twins(m, x, y):
        joined = torch.cat([x, y], -1)
        return (
            torch.tanh(m.joint(joined)),
            m.a(torch.tanh(joined[..., :WIDTH])),
            m.b(m.a(x).detach()),
        )

    stack = stack_of(twins, in_dim=None)
    for result in stack(draw_input("v"), draw_input("v")):
        result.sum().backward()
    assert stack.joint.weight.grad.any() and stack.a.weight.grad.any()


def test_a_hoisted_dropout_is_drawn_once(traced_at_once):
    def loop(m, x, h):
        seen, outputs = [], []
        for step in x.unbind(1):
            seen.append(F.dropout(m.a(step), 0.5))
            h = m.gru(seen[-1], h)
            outputs.append(h)
        return torch.cat(seen, -1), torch.stack(outputs, 1)

    F = nn.functional
    stack, h = stack_of(loop, in_dim=None, out_dim=0), draw_input("v")
    seen, outputs = stack(draw_input("s"), h)
    assert 0.3 < (seen == 0).double().mean() < 0.7
    assert not torch.equal(seen[0] == 0, seen[1] == 0)
    assert_close(outputs[1, :, 0], stack.members[1].gru(seen[1, :, :WIDTH], h))


def test_more_entities_than_the_kernel_is_for(traced_at_once):
    members = nn.ModuleList(Member(lambda m, x: m.encoder(x)) for _ in range(COUNT)).double()
    stack = marlx.stack(members, in_dim=0, out_dim=0)
    for entities, kernel in ((64, "network"), (65, "mlp")):
        x = torch.randn(COUNT, 2, entities, WIDTH, dtype=torch.float64)
        assert compare(stack, members, [x])[0][0] == kernel


def scaled_by_the_entities(m, x):
    return (m.a(x) @ m.b(x).mT / x.shape[1] ** 0.5).softmax(-1) @ m.c(x)


@pytest.mark.parametrize(
    "function", [CASES["causal_without_heads"].function, scaled_by_the_entities]
)
def test_one_trace_serves_any_number_of_entities(traced_at_once, function):
    members = nn.ModuleList(Member(function) for _ in range(COUNT)).double()
    stack = marlx.stack(members, in_dim=0, out_dim=0)
    for entities in (3, 7):
        assert compare(stack, members, [torch.randn(COUNT, 2, entities, WIDTH).double()])

"""The backend sends whole blocks and time loops to the kernels, alone and under vmap."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from tests.compiler.checks import check, recording
from tests.networks import CASES, WIDTH, Member, draw_input


def inputs_of(letters, device):
    drawn = [draw_input(letter, device=device) for letter in letters]
    return [x.requires_grad_(letter in "vsi") for x, letter in zip(drawn, letters, strict=True)]


@pytest.mark.parametrize("name", CASES)
def test_one_member(device, name):
    function, letters, calls = CASES[name]
    member = Member(function).to(device, torch.float64)
    member.batch_norm.eval()
    compiled = check(member, *inputs_of(letters, device))
    kernels = [kernel for kernel, _ in calls]
    if device.type == "cpu" and {"network", "conv2d"} & {*kernels}:
        assert compiled.networks > 0
    assert compiled.recurrents == kernels.count("gru") + kernels.count("lstm")


@pytest.mark.parametrize(
    "name", ["residual", "two_heads", "masked_sum", "written_out", "residual_convolutions"]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_vmap(name, dynamic):
    function, letters, _ = CASES[name]
    members = [Member(function).double() for _ in range(3)]
    weights, _ = stack_module_state(members)

    def team(weights, *inputs):
        return torch.vmap(lambda own: functional_call(members[0], own, inputs))(weights)

    compiled = check(team, weights, *inputs_of(letters, "cpu"), dynamic=dynamic)
    assert compiled.networks == 1


@pytest.mark.parametrize(("randomness", "are_equal"), [("different", False), ("same", True)])
def test_dropout_follows_vmaps_randomness(randomness, are_equal):
    member, graphs = nn.Sequential(nn.Linear(WIDTH, 64), nn.Dropout(0.5)), []
    compiled = recording(torch.vmap(member, randomness=randomness), graphs, fullgraph=True)
    dropped = compiled(torch.randn(2, 50, WIDTH)) == 0
    assert any(node.target is torch.ops.marlx.network.default for node in graphs[0].nodes)
    assert 0.45 < dropped.float().mean() < 0.55
    assert torch.equal(*dropped) == are_equal


def test_with_inductor():
    member = Member(lambda m, x: m.a(nn.functional.dropout(m.encoder(x).sin(), 0.5))).double()
    compiled, x = torch.compile(member, backend="marlx", fullgraph=True), draw_input("s")
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        y = compiled(x)
        results.append(torch.autograd.grad(y.sum(), member.encoder.linear1.weight)[0])
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import marlx
from tests.exports import assert_plain_aten, assert_same_in_onnx
from tests.team_oracle import torch_mlp


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = torch_mlp([4, 8, 2]), nn.Parameter(torch.randn(2))

    def forward(self, x):
        return self.body(x) * self.gate.sigmoid()


def drop_in(**options):
    return marlx.torchrl.MultiAgentMLP(4, 2, 3, centralized=False, depth=1, **options)


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Mish(), nn.BatchNorm1d(8))


POLICIES = {
    "MLP": lambda: marlx.nn.MLP(3, 4, 2, (8,)),
    "mixed MLP": lambda: marlx.nn.MLP(
        3, [4, 2, 4], [2, 1, 2], (8,), nn.PReLU, centralized=True, share_params=[0, 1, 0]
    ),
    "stack": lambda: marlx.stack([normed() for _ in range(3)]),
    "stack of own class": lambda: marlx.stack([Gated() for _ in range(3)]),
    "drop-in": lambda: drop_in(share_params=False, activation_class=nn.PReLU),
    "shared drop-in": lambda: drop_in(share_params=True),
    "one agent": lambda: marlx.nn.MLP(3, 4, 2, (8,)).agent(1),
}
ANY_BATCH = {0: torch.export.Dim.DYNAMIC}


def export(policy, x, strict=False):
    shapes = torch.export.ShapesCollection()
    shapes[x] = ANY_BATCH
    return torch.export.export(policy, (x,), dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_exports_as_plain_aten_operators(device, name, strict):
    policy = POLICIES[name]().to(device).eval()
    keys = list(policy.state_dict())
    program = export(policy, torch.randn(7, 3, 4, device=device), strict)
    assert_plain_aten(program)
    x = torch.randn(11, 3, 4, device=device)
    assert_close(program.module()(x), policy(x))
    assert list(policy.state_dict()) == keys


def test_onnx_gives_the_same_actions_without_marlx(tmp_path):
    policies = [POLICIES[name]().eval() for name in ("mixed MLP", "stack", "drop-in", "one agent")]
    x = torch.randn(11, 3, 4)
    cases = [(export(policy, torch.randn(7, 3, 4)), x, policy(x)) for policy in policies]
    assert_same_in_onnx(cases, tmp_path)

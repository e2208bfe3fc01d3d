"""Recurrent and convolutional policies leave marlx through torch.export and ONNX."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import marlx
from tests.exports import assert_plain_aten, assert_same_in_onnx

A, H = 3, 6


def mixed_lstm(rows):
    state = (torch.randn(rows, A, 2, H), torch.randn(rows, A, 2, H))
    masks = {"is_init": torch.rand(rows, 2, A, 1) < 0.3, "active": torch.rand(rows, 2, A) < 0.8}
    inputs = {"x": torch.randn(rows, 2, A, 4), "state": state, **masks}
    return marlx.nn.LSTM(A, [4, 2, 4], H, 2, share_params=[0, 1, 0]), inputs


def joint_gru(rows):
    inputs = {"x": torch.randn(rows, 2, A, 4), "state": torch.randn(rows, A, 1, H)}
    return marlx.nn.GRU(A, 4, H, centralized=True, share_params=True), inputs


def one_agent(rows):
    return marlx.nn.LSTM(A, 4, H).agent(1), {"input": torch.randn(rows, 2, 4)}


def shared_convnet(rows):
    net = marlx.torchrl.MultiAgentConvNet(A, False, True, in_features=2, num_cells=[4])
    return TensorDictModule(net, ["pixels"], ["y"]), {"pixels": torch.randn(rows, A, 2, 7, 7)}


def pixel_policy(rows):
    net = marlx.torchrl.MultiAgentConvNet(A, False, False, in_features=2, num_cells=[4])
    policy = TensorDictSequential(
        TensorDictModule(net, ["pixels"], ["features"]),
        marlx.torchrl.MultiAgentLSTMModule(16, H, n_agents=A, in_key="features", out_key="memory"),
        TensorDictModule(marlx.nn.Linear(A, H, 2), ["memory"], ["action"]),
    )
    inputs = {"pixels": torch.randn(rows, A, 2, 7, 7)}
    inputs |= {f"recurrent_state_{name}": torch.randn(rows, A, 1, H) for name in "hc"}
    return policy, inputs | {"is_init": torch.rand(rows, 1) < 0.3}


class WithNamedInputs(torch.nn.Module):
    """torch.export takes no dynamic shapes for the **kwargs of a tensordict module."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        return self.module(**inputs)


def export(case, strict=False):
    """The program, inputs of another batch size, and the module's own outputs for them."""
    module, example = case(5)
    shapes = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    policy = WithNamedInputs(module).eval()
    program = torch.export.export(policy, (example,), dynamic_shapes=(shapes,), strict=strict)
    _, inputs = case(9)
    return program, inputs, module(**inputs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", [mixed_lstm, joint_gru, shared_convnet, pixel_policy])
def test_exports_as_plain_aten_operators(case, strict):
    program, inputs, expected = export(case, strict)
    assert_plain_aten(program)
    assert_close(program.module()(inputs), expected)


def test_onnx_gives_the_same_actions_without_marlx(tmp_path):
    assert_same_in_onnx([export(case) for case in (mixed_lstm, one_agent, pixel_policy)], tmp_path)

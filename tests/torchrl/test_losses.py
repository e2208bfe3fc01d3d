"""From the same start and data, torchrl's losses train marlx's MLP as they train their own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl import modules, objectives

import marlx
from marlx import _ops
from marlx.torchrl import MultiAgentMLP
from tests.losses import (
    AGENTS,
    a2c,
    batch,
    ddpg,
    discrete_sac,
    dqn,
    iql,
    ppo,
    qmix,
    redq,
    sac,
    td3,
    tensors_of,
)


def backward(loss, make_loss, device):
    terms = loss(batch(make_loss, device))
    sum(term.mean() for key, term in terms.items() if key.startswith("loss")).backward()


def train(make_loss, kind, device, steps=3, **options):
    """The loss's parameters and targets after some updates."""

    def mlp(inputs, outputs, centralized=False, **more):
        return kind(
            inputs, outputs, AGENTS, centralized=centralized, num_cells=[8], **options, **more
        )

    torch.manual_seed(0)
    loss = make_loss(mlp).to(device)
    updater = None if make_loss in (ppo, a2c) else objectives.SoftUpdate(loss, tau=0.3)
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
    start = tensors_of(loss)
    for _ in range(steps):
        backward(loss, make_loss, device)
        optimizer.step()
        optimizer.zero_grad()
        if updater is not None:
            updater.step()
    end = tensors_of(loss)
    assert all(not torch.equal(start[name], end[name]) for name in end if name.endswith("weight"))
    return end


@pytest.mark.parametrize("share_params", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("make_loss", [ppo, sac, discrete_sac, td3, ddpg, qmix])
def test_training_gives_torchrls_parameters_and_stays_fused(device, make_loss, share_params):
    with _ops.observe() as calls:
        ours = train(make_loss, MultiAgentMLP, device, share_params=share_params)
    assert calls and all(call.fused and call.layers == 2 for call in calls)
    assert_close(ours, train(make_loss, modules.MultiAgentMLP, device, share_params=share_params))


@pytest.mark.parametrize("make_loss", [sac, ddpg])
def test_weights_kept_in_the_layers_train_alike(device, make_loss):
    ours = train(make_loss, MultiAgentMLP, device, share_params=False, use_td_params=False)
    assert_close(ours, train(make_loss, modules.MultiAgentMLP, device, share_params=False))


class Member(nn.Module):
    """A class of the user's. Its inputs come joined, as torchrl's MLP joins them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 8), nn.Linear(8, outputs)

    def forward(self, *inputs):
        return self.last(self.first(torch.cat(inputs, -1)).tanh()).tanh()


class KeepingMember(Member):
    """It keeps what it computed, and so runs in the loop."""

    def forward(self, *inputs):
        self.kept = super().forward(*inputs)
        return self.kept

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "kept"}


def sequential_member(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs), nn.Tanh())


class Looped(nn.Module):
    """The oracle: stacked tensors as in a stack, and a loop over one network."""

    def __init__(self, members):
        super().__init__()
        self.names, self.template = list(members[0].state_dict()), [members[0]]
        for i, name in enumerate(self.names):
            stacked = torch.stack([member.state_dict()[name] for member in members])
            self.register_parameter(f"tensor_{i}", nn.Parameter(stacked))

    def forward(self, x):
        outputs = []
        for k in range(AGENTS):
            own = {name: getattr(self, f"tensor_{i}")[k] for i, name in enumerate(self.names)}
            outputs.append(torch.func.functional_call(self.template[0], own, x[..., k, :]))
        return torch.stack(outputs, -2)


class Joined(nn.Module):
    def __init__(self, team):
        super().__init__()
        self.team = team

    def forward(self, *inputs):
        return self.team(torch.cat(inputs, -1))


@pytest.mark.parametrize("make_member", [Member, KeepingMember, sequential_member])
@pytest.mark.parametrize(
    "make_loss", [ppo, a2c, sac, discrete_sac, td3, ddpg, dqn, qmix, redq, iql]
)
def test_stacks_train_as_loops_do_as_actors_critics_and_targets(make_loss, make_member, is_warm):
    def trained(join):
        def kind(inputs, outputs, agents, **_):
            return Joined(join([make_member(inputs, outputs) for _ in range(agents)]))

        return list(train(make_loss, kind, "cpu").values())

    assert_close(trained(marlx.stack), trained(Looped))


def test_dropout_under_sac_is_seeded_and_differs_between_agents_and_critics(device):
    options = {"share_params": False, "dropout": 0.5}
    first, second = (train(sac, MultiAgentMLP, device, steps=1, **options) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)

    def mlp(inputs, outputs, centralized=False):
        return MultiAgentMLP(
            inputs, outputs, AGENTS, centralized=centralized, num_cells=[64], **options
        )

    loss = sac(mlp).to(device)
    for parameter in loss.qvalue_network_params.values(True, True):
        parameter.data[:] = parameter.data[0, 0].clone()
    values = loss._vmap_qnetworkN0(batch(sac, device), loss.qvalue_network_params)
    assert values["state_action_value"][:, 0].unique().numel() == 2 * AGENTS


class Plain(marlx.nn.MLP):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def with_gradients(make_loss, kind, device):
    """The loss, its networks, and its parameters, each with the axis that holds its weight sets."""

    def mlp(inputs, outputs, centralized=False, **_):
        if kind == "roles":
            return Plain(
                AGENTS, inputs, outputs, [8], centralized=centralized, share_params=[0, 1, 0]
            )
        options = {"centralized": centralized, "share_params": kind == "shared", "num_cells": [8]}
        return MultiAgentMLP(inputs, outputs, AGENTS, **options)

    loss = make_loss(mlp).to(device)
    objectives.SoftUpdate(loss, tau=0.3)
    backward(loss, make_loss, device)
    parameters = [
        (p, axis)
        for axis, params in enumerate([loss.actor_network_params, loss.qvalue_network_params])
        for p in params.parameters()
    ]
    return loss, nn.ModuleList([loss.actor_network, loss.qvalue_network]), parameters


@pytest.mark.parametrize(("kind", "sets"), [("own", 3), ("shared", 1), ("roles", 2)])
@pytest.mark.parametrize("make_loss", [sac, td3])
def test_clipping_and_step_scaling_reach_the_critics_copies(device, make_loss, kind, sets):
    loss, networks, parameters = with_gradients(make_loss, kind, device)
    scales, norms, expected = [0.5, 0.0, 1.0][:sets], [], []

    def of_set(number, read):
        return [
            read(p) if kind == "shared" else read(p).select(axis, number) for p, axis in parameters
        ]

    for number, scale in enumerate(scales):
        own = [nn.Parameter(values.clone()) for values in of_set(number, torch.detach)]
        for parameter, grad in zip(own, of_set(number, lambda p: p.grad), strict=True):
            parameter.grad = grad.clone()
        norms.append(nn.utils.clip_grad_norm_(own, 0.01))
        torch.optim.SGD(own, lr=scale, momentum=0.9, weight_decay=0.1).step()
        expected.append(own)

    optimizer = torch.optim.SGD(loss.parameters(), lr=1.0, momentum=0.9, weight_decay=0.1)
    marlx.scale_agent_steps(optimizer, networks, scales, loss=loss)
    assert_close(marlx.clip_grad_norm_per_agent_(networks, 0.01, loss=loss), torch.stack(norms))
    optimizer.step()
    assert_close([of_set(number, torch.detach) for number in range(sets)], expected)


def test_the_critics_copies_are_not_skipped_in_silence(device):
    loss, networks, _ = with_gradients(sac, "own", device)
    optimizer = torch.optim.SGD(loss.parameters())
    with pytest.raises(ValueError, match=r"module\.1\.module: expected gradients.*loss="):
        marlx.clip_grad_norm_per_agent_(networks, 1.0)
    with pytest.raises(ValueError, match=r"module\.1\.module: expected the optimizer.*loss="):
        marlx.scale_agent_steps(optimizer, networks, [1, 1, 1])
    with pytest.raises(ValueError, match=r"has none of its parameters.*loss="):
        marlx.scale_agent_steps(optimizer, networks[1], [1, 1, 1])
    with pytest.raises(ValueError, match="pass its network, and it as loss="):
        marlx.clip_grad_norm_per_agent_(loss, 1.0)
    with pytest.raises(ValueError, match="loss: expected one that trains module"):
        marlx.clip_grad_norm_per_agent_(marlx.nn.Linear(3, 2, 2), 1.0, loss=loss)

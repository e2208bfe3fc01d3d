"""Fifty captured updates on torchrl's losses equal fifty plain ones, with changes on the way."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torchrl import objectives

import marlx
from marlx.torchrl import MultiAgentMLP
from tests import losses
from tests.capture.scenarios import compare
from tests.losses import AGENTS, FEATURES


def mappo(mlp):
    if not hasattr(objectives, "MAPPOLoss"):
        pytest.skip("this torchrl has no MAPPOLoss")
    value = losses.module(mlp(FEATURES, 1, centralized=True), ["observation"], "state_value")
    return objectives.MAPPOLoss(losses.gaussian_actor(mlp), value)


LOSSES = [losses.ppo, mappo, losses.sac, losses.discrete_sac]
LOSSES += [losses.td3, losses.ddpg, losses.dqn, losses.qmix]
OPTIMIZERS = {
    "adam": Adam,
    "adamw": partial(AdamW, fused=True),
    "rmsprop": partial(RMSprop, momentum=0.5),
    "sgd": partial(SGD, momentum=0.9, weight_decay=0.01),
}


def mlp(inputs, outputs, centralized=False, **more):
    options = {"num_cells": [8], "share_params": False, "dropout": 0.1} | more
    return MultiAgentMLP(inputs, outputs, AGENTS, centralized=centralized, **options)


class Recurrent(nn.Module):
    """The rows of a batch are its steps."""

    def __init__(self, inputs, outputs, **more):
        super().__init__()
        self.gru, self.head = marlx.nn.GRU(AGENTS, inputs, 6), mlp(6, outputs, **more)

    def forward(self, *inputs):
        return self.head(self.gru(torch.cat(inputs, -1))[0])


def training(make_loss, team, make_optimizer, device, wrap):
    loss = make_loss(team).to(device)
    is_on_policy = make_loss in (losses.ppo, mappo)
    targets = None if is_on_policy else objectives.SoftUpdate(loss, tau=0.1)
    parameters = list(loss.parameters())
    optimizer = make_optimizer(parameters, lr=0.003)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    @wrap
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        sum(term.mean() for key, term in terms.items() if key.startswith("loss")).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if targets is not None:
            targets.step()
        return terms

    history = []
    for step in range(50):
        if step == 8:
            saved_optimizer = copy.deepcopy(optimizer.state_dict())
            saved_loss = copy.deepcopy(loss.state_dict())
        if step in (10, 16):
            loss.train(step == 16)
        if step == 20 and is_on_policy:
            loss.entropy_coeff.fill_(0.5)
            loss.clip_epsilon = torch.tensor(0.05, device=device)
        elif step == 20:
            loss.value_estimator.gamma.fill_(0.5)
            targets.eps = 0.6
        if step in (27, 33):
            next(p for p in parameters if p.ndim > 2).requires_grad_(step == 33)
        if step == 43:
            loss.load_state_dict(saved_loss)
            optimizer.load_state_dict(saved_optimizer)
        batch = losses.batch(make_loss, device)[: 7 if 36 <= step < 41 else None]
        if is_on_policy:
            for key in ("advantage", "value_target"):
                batch[key] = torch.randn_like(batch["next", "reward"])
        history.append((update(batch).to_dict(), batch.get("td_error", None)))
        schedule.step()
    gradients = [p.grad for p in parameters]
    return history, losses.tensors_of(loss), optimizer.state_dict()["state"], gradients


@pytest.fixture
def float64():
    """So that rounding, which Adam magnifies, cannot hide a small difference."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def cases():
    """All of them, but CI takes each loss with each team, and each optimizer in turn."""
    for i, make_loss in enumerate(LOSSES):
        for j, team in enumerate((mlp, Recurrent)):
            for k, name in enumerate(OPTIMIZERS):
                marks = [] if (i + 2 * j) % 4 == k else [pytest.mark.slow]
                yield pytest.param(make_loss, team, name, marks=marks)


@pytest.mark.parametrize(("make_loss", "team", "optimizer"), list(cases()))
def test_fifty_steps(float64, compilations, device, make_loss, team, optimizer):
    scenario = partial(training, make_loss, team, OPTIMIZERS[optimizer], device)
    assert compare(scenario).replays >= 30


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(LOSSES)), ids=lambda i: LOSSES[i].__name__)
def test_fifty_compiled_steps(float64, device, index):
    team, optimizer = (mlp, Recurrent)[index // 2 % 2], [*OPTIMIZERS.values()][index % 4]
    assert compare(partial(training, LOSSES[index], team, optimizer, device)).replays >= 30

"""What users change between calls takes effect."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim
from torchrl.envs import ExplorationType, set_exploration_type

import marlx
from marlx.torchrl import MultiAgentMLP
from tests import losses
from tests.capture.scenarios import Regression, compare

WEIGHT = 1.0
OPTIMIZERS = [
    optim.Adam,
    partial(optim.Adam, amsgrad=True, foreach=True),
    partial(optim.Adam, fused=True),
    partial(optim.AdamW, foreach=True),
    optim.AdamW,
    partial(optim.RMSprop, centered=True, foreach=True),
    partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    partial(optim.SGD, momentum=0.9, fused=True),
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_schedule_is_compiled_once(compilations, device, optimizer):
    def scenario(wrap):
        task = Regression(optimizer, device=device)
        schedule = optim.lr_scheduler.CosineAnnealingLR(task.optimizer, 20)
        update = wrap(task.update)
        return [(update(task.batch()), schedule.step()) for _ in range(20)], task.tensors()

    assert compare(scenario).replays >= 15 and len(compilations) <= 2


def test_inductor_compiles_an_update_with_random_draws():
    def scenario(wrap):
        net = MultiAgentMLP(4, 2, 3, centralized=False, share_params=False, dropout=0.2)
        task, generator = Regression(net=net), torch.Generator().manual_seed(1)

        @wrap
        def update(x):
            torch.rand(2)  # unused, and yet it moves the generator
            noise = torch.randn_like(x.mT).mT + torch.rand(4, generator=generator)
            return task.update(x + noise), torch.multinomial(x[0].exp(), 1)

        schedule = optim.lr_scheduler.ExponentialLR(task.optimizer, 0.8)
        return [(update(task.batch()), schedule.step()) for _ in range(12)], task.tensors()

    update = compare(scenario)
    assert update.replays >= 8 and update._compiler.compiled


@dataclasses.dataclass
class Settings:
    weight: float = 1.0
    step: int = 0


class Defaults:
    weight = 1.0


def places():
    """For each, a function that reads a number and one that changes it."""
    table, items, array = {"weight": 1.0}, [1.0], np.ones(1)
    settings, namespace, holder = Settings(), SimpleNamespace(weight=1.0), nn.Module()
    holder.weight, cell = torch.ones(()), 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    return {
        "global": (lambda: WEIGHT, partial(globals().__setitem__, "WEIGHT")),
        "closure": (lambda: cell, set_cell),
        "dict": (lambda: table["weight"], partial(table.__setitem__, "weight")),
        "list": (lambda: items[0], partial(items.__setitem__, 0)),
        "dataclass": (lambda: settings.weight, partial(setattr, settings, "weight")),
        "getattr": (
            lambda: getattr(namespace, "wei" + "ght"[:]),
            partial(setattr, namespace, "weight"),
        ),
        "class": (lambda: Defaults().weight, partial(setattr, Defaults, "weight")),
        "array": (lambda: array[0], array.fill),
        "tensor": (lambda: holder.weight, lambda v: setattr(holder, "weight", torch.tensor(v))),
    }


@pytest.mark.parametrize("place", places())
def test_a_coefficient_is_found_wherever_it_lies(compilations, place):
    is_scheduled = place not in ("class", "array")

    def scenario(wrap):
        read, write = places()[place]
        scale, results = wrap(lambda x: x * read()), []
        for step in range(60):
            write(1.0 + (step if is_scheduled else step // 20))
            results.append(scale(torch.randn(3)))
        return results

    assert compare(scenario).replays >= 45 and len(compilations) <= (1 if is_scheduled else 3)


def test_floats_as_arguments_and_results(either_way):
    def scenario(wrap):
        @wrap
        def step(x, weight, *, limit):
            y = (x * weight).clamp(-limit, 0.5).lerp(x, 1 - weight / 2)
            # A Python float is compared as float64, so it comes from an operation that is exact.
            return y, x.max().item() * 2 + weight, y.sum() * weight

        return [step(torch.randn(3), 0.1 * i, limit=1 / (i + 1)) for i in range(12)]

    assert compare(scenario).replays >= 9


def test_a_counter_that_the_update_does_not_read_costs_nothing(compilations):
    def scenario(wrap):
        task = Regression()
        update, task.step, task.history = wrap(task.update), 0, []
        for _ in range(12):
            task.history.append(update(task.batch()))
            task.step += 1
        return task.history

    assert compare(scenario).replays >= 8


def _double_gradient(task):
    next(task.net.parameters()).register_hook(lambda grad: 2 * grad)


def _replace_data(task):
    for parameter in task.net.parameters():
        parameter.data = parameter.data + 1


CHANGES = {
    "module hook": lambda task: task.net.register_forward_hook(lambda m, x, y: y + 1),
    "tensor hook": _double_gradient,
    "data": _replace_data,
    "other net": lambda task: vars(task).update(vars(Regression())),
    "betas": lambda task: task.optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "state cleared": lambda task: task.optimizer.state.clear(),
    "gradients cleared": lambda task: task.optimizer.zero_grad(),
    "method": lambda task: setattr(task, "loss", lambda x: task.net(x).abs().mean()),
    "step scaling": lambda task: marlx.scale_agent_steps(task.optimizer, task.net, [1, 0.5, 2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(compilations, change):
    def scenario(wrap):
        task, results = Regression(), []
        update = wrap(task.update)
        for step in range(16):
            if step == 6:
                CHANGES[change](task)
            results.append(update(task.batch()))
        return results, task.tensors()

    assert compare(scenario).replays >= 8


def test_gradients_accumulate_and_may_come_from_outside(either_way):
    def scenario(wrap):
        task = Regression()
        backward = wrap(lambda x: task.loss(x).backward())
        step = wrap(lambda: (marlx.clip_grad_norm_per_agent_(task.net, 0.1), task.optimizer.step()))
        norms = []
        for _ in range(10):
            for _ in range(3):
                backward(task.batch())
            norms.append(step())
            task.optimizer.zero_grad()
        return norms, task.tensors()

    assert compare(scenario).replays >= 22


def test_acting_follows_the_kind_of_exploration_and_the_weights(either_way, device):
    def scenario(wrap):
        team = partial(MultiAgentMLP, n_agents=3, centralized=False, share_params=False)
        policy = losses.gaussian_actor(team).to(device)
        act, results = wrap(policy), []
        for step in range(24):
            kind = ExplorationType.RANDOM if step % 12 < 6 else ExplorationType.DETERMINISTIC
            td = TensorDict(observation=torch.randn(4, 3, 5), batch_size=[4]).to(device)
            with torch.inference_mode(), set_exploration_type(kind):
                assert act(td) is td
            results.append(td.to_dict())
            next(policy.parameters()).data.mul_(0.9)
        return results

    assert compare(scenario).replays >= 18


class Member(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.gain = 1.0

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu()) * self.gain * WEIGHT


class Uneven(nn.Linear):
    def __init__(self, power):
        super().__init__(4, 2)
        self.power = power

    def forward(self, x):
        return super().forward(x) ** self.power


TEAMS = {
    "own class": lambda: marlx.stack([Member() for _ in range(3)]),
    "loop": lambda: marlx.stack([Uneven(power) for power in (1, 2, 3)]),
    "layers": lambda: marlx.stack(
        [
            nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
            for _ in range(3)
        ]
    ),
    "mixed sizes": lambda: marlx.nn.MLP(3, [4, 2, 3], 2, [8], share_params=False),
    "torch alone": lambda: nn.Sequential(
        nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2)
    ),
}


@pytest.mark.parametrize("team", TEAMS)
def test_teams_in_training_and_evaluation(either_way, monkeypatch, team):
    def scenario(wrap):
        task, results = Regression(optim.SGD, TEAMS[team]()), []
        update = wrap(task.update)
        for step in range(28):
            task.net.train(not 7 <= step < 14)
            monkeypatch.setitem(globals(), "WEIGHT", 1.0 if step < 21 else 2.0)
            results.append(update(task.batch()))
        return results, task.tensors()

    assert compare(scenario).replays >= 18


def test_autocast_around_the_call(compilations):
    def scenario(wrap):
        task, results = Regression(optim.SGD), []
        update = wrap(task.update)
        for step in range(14):
            with torch.autocast("cpu", enabled=step > 6):
                results.append(update(task.batch()))
        return results, task.tensors()

    assert compare(scenario).replays >= 8


def test_arguments_that_share_memory_and_are_written_to(either_way):
    def scenario(wrap):
        total, results = torch.zeros(2, 3), []

        @wrap
        def add(a, b):
            a.mul_(2)
            total[0].add_(1)
            return a + b + total.data.sum(0)

        for step in range(24):
            x, y = torch.randn(3), torch.randn(3)
            pair = {0: (x, x), 1: (x, y), 2: (x, x[:]), 3: (x, total[0])}[
                step // 6 if step < 14 else 1 if step % 2 else 3
            ]
            results.append((add(*pair), x))
        return results, total

    assert compare(scenario).replays >= 8

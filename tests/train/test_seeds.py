"""Each team of a population trains as it would alone."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from marlx.train import iql, mappo
from marlx.train.checkpoint import read_checkpoint
from marlx.train.collection import make_collector, rows_of, transitions
from marlx.train.errors import UsageError
from marlx.train.keys import ACTION
from marlx.train.learner import Learner
from marlx.train.masac import with_history
from marlx.train.population import SeedStack
from tests.train.tasks import RECIPES, column, small
from tests.train.test_recipes import returns_on_recall

pytestmark = pytest.mark.usefixtures("no_curve")

RATES = (0.01, 0.003, 0.02)


def learner_of(name, env, config):
    policy = config.make_policy(env)
    make_loss = getattr(RECIPES[name], "make_loss", mappo.make_loss)
    return policy, Learner(make_loss(env, policy, config), config, getattr(config, "tau", None))


def share_of(learner, seed, alone):
    """One seed's weights and targets, under the names and in the shapes of the learner `alone`."""

    def plain(name):
        return tuple(part for part in name.split(".") if part not in ("params", "_empty_net"))

    stacked = {plain(name): t for name, t in learner.state_dict()["weights"].items()}
    return {
        name: stacked[plain(name)]
        if name.endswith(("low", "high"))  # the actions' bounds
        else stacked[plain(name)].select(int("qvalue" in name), seed).reshape(like.shape)
        for name, like in alone.state_dict()["weights"].items()
    }


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in RECIPES),
        ("mappo", {"model": "lstm", "share_params": True}),
        ("masac", {"model": "gru"}),
        ("maddpg", {"model": "gru"}),
        ("qmix", {"model": "gru", "nets": "marlx"}),
        ("masac", {"nets": "torchrl"}),
    ],
)
def test_each_seed_gets_the_update_that_it_would_get_alone(name, settings, monkeypatch):
    _, make_env, config = small(name, seeds=3, lr=RATES, max_grad_norm=0.05, **settings)
    env = make_env(3 * 4)
    env = with_history(env, config) if name in ("masac", "maddpg") else env
    policy, learner = learner_of(name, env, config)
    batch = make_collector(env, policy, steps=4).next()
    # The losses' own samples become the means, since the draws would differ.
    monkeypatch.setattr(torch.Tensor, "normal_", lambda tensor: tensor.fill_(0.3))

    def rows(batch, learner, config):
        if "ppo" not in name:
            return transitions(batch, learner.loss, config)
        keys = [*policy.in_keys, *policy.log_prob_keys, ACTION, "advantage", "value_target"]
        return rows_of(mappo.with_advantages(batch, learner.loss, config.seeds), keys, config)

    singles = []
    for seed, rate in enumerate(RATES):
        own = dataclasses.replace(config, seeds=1, lr=rate)
        _, alone = learner_of(name, env, own)
        alone.load_state_dict(alone.state_dict() | {"weights": share_of(learner, seed, alone)})
        minibatch = rows(batch[4 * seed : 4 * seed + 4].clone(), alone, own)
        for _ in range(3):
            alone.update(minibatch.clone())
        singles.append(alone)
    minibatch = rows(batch.clone(), learner, config)
    for _ in range(3):
        learner.update(minibatch.clone())

    figures = learner.take_figures()
    for seed, alone in enumerate(singles):
        expected = alone.state_dict()["weights"]
        assert_close(share_of(learner, seed, alone), expected, rtol=1e-3, atol=2e-5)
        own = {key: values[seed : seed + 1] for key, values in figures.items()}
        assert_close(own, alone.take_figures(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["mappo", "masac", "vdn"])
def test_every_seed_learns(name, tmp_path):
    returns_on_recall(name, tmp_path, batches=4, seeds=2)
    returns = [column(tmp_path / f"seed-{seed}", "eval_return") for seed in range(2)]
    assert all(last > max(0.7, first + 0.4) for first, last in returns), returns
    assert returns[0][0] != returns[1][0]
    means = [sum(pair) / 2 for pair in zip(*returns, strict=True)]
    assert column(tmp_path, "eval_return") == pytest.approx(means, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "discrete"), [("mappo", False), ("mappo", True), ("masac", False), ("qmix", True)]
)
def test_a_nan_stays_in_its_seed(name, discrete, tmp_path, capsys, monkeypatch):
    recipe, make_env, config = small(name, seeds=3, frames=64)
    make_env = partial(make_env, discrete=discrete)
    recipe.train(make_env, tmp_path / "clean", config)
    update, calls = Learner._update, []

    def spoiling(learner, minibatch):
        calls.append(None)
        if len(calls) == 3:
            for weight in learner._by_seed([p.detach() for p in learner.parameters]):
                weight[..., 1] = torch.nan
        update(learner, minibatch)

    monkeypatch.setattr(Learner, "_update", spoiling)
    recipe.train(make_env, tmp_path / "spoiled", config)
    assert "seed 1 diverged near frame 32" in capsys.readouterr().err
    clean, spoiled = (
        [read_checkpoint(tmp_path / run / f"seed-{seed}") for seed in range(3)]
        for run in ("clean", "spoiled")
    )
    for seed in (0, 2):
        assert all(map(torch.equal, *(tensors_of(run[seed]) for run in (clean, spoiled))))
    assert spoiled[1]["frames"] == 16 and all(t.isfinite().all() for t in tensors_of(spoiled[1]))


def tensors_of(saved):
    return [value for value in saved["policy"].values() if torch.is_tensor(value)]


def test_the_whole_resumes_and_a_seed_is_an_ordinary_policy(tmp_path):
    recipe, make_env, config = small("iql", seeds=2, model="gru", lr=(0.1, 0.01))
    recipe.train(make_env, str(tmp_path), config)
    longer = dataclasses.replace(config, frames=80, lr=(0.02, 0.01))
    population = recipe.train(make_env, tmp_path, longer, resume=True)
    saved = read_checkpoint(tmp_path)
    assert saved["parts"]["learner"]["optimizer"]["param_groups"][0]["lr"] == 0.02
    assert any(isinstance(module, SeedStack) for module in population.modules())
    env = iql.make_collector(make_env(2), population, steps=1).env
    start = env.reset()
    expected = population(start.clone())["agents", "action_value"]
    for seed in range(2):
        out = tmp_path / f"seed-{seed}"
        assert column(out, "frames") == [0, 16, 32, 48, 64, 80]
        policy = config.make_team(env)
        policy.load_state_dict(torch.load(out / "policy.pt", weights_only=True))
        assert_close(policy(start.clone())["agents", "action_value"][seed], expected[seed])
    with pytest.raises(UsageError, match="is one seed of a run"):
        recipe.train(make_env, out, dataclasses.replace(longer, seeds=1, lr=0.01), resume=True)

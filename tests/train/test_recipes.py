"""What all recipes must do: learn, with either library, on either device."""

from functools import partial

import pytest
import torch
from torchrl.envs import step_mdp

from marlx.train import iql, masac, qmix
from marlx.train.collection import make_collector, transitions
from marlx.train.keys import (
    ACTION_VALUE,
    ALIVE,
    HISTORY,
    OBSERVATION,
    REWARD,
    TEAM_REWARD,
    TEAM_VALUE,
    TERMINATED,
    VALUE,
)
from marlx.train.learner import Learner
from marlx.train.networks import make_mixer
from tests.train.tasks import RECIPES, Recall, column, small

pytestmark = pytest.mark.usefixtures("no_curve")


def returns_on_recall(name, out, *, batches, delay=0, task=None, **settings):
    sizes = {"hidden": 16, "n_envs": 128, "steps": 1 + delay, "chunk_steps": 1 + delay, "lr": 1e-2}
    sizes |= {"minibatch_frames": 64 * (1 + delay), "eval_episodes": 1000, "eval_frames": 10**6}
    sizes |= {"epochs": 4} if "ppo" in name else {"updates": 15}
    recipe, make_env, config = small(name, frames=batches * 128 * (1 + delay), **sizes | settings)
    recipe.train(partial(make_env, delay=delay, fixed=False, **task or {}), out, config)
    return column(out, "eval_return")


@pytest.mark.parametrize("name", RECIPES)
def test_each_agent_learns_to_answer_its_own_sign(name, tmp_path, device):
    first, last = returns_on_recall(name, tmp_path, batches=4, device=device.type)
    assert first < 0.3
    assert last > 0.7


def test_ppo_learns_discrete_actions_from_pictures_with_shared_weights(tmp_path):
    task = {"discrete": True, "side": 10}
    first, last = returns_on_recall(
        "ippo", tmp_path, batches=4, task=task, share_params=True, lr=3e-3
    )
    assert first < 0.3
    assert last > 0.7
    weights = torch.load(tmp_path / "policy.pt", weights_only=True).values()
    assert (16, 3, 3, 3) in [weight.shape for weight in weights if torch.is_tensor(weight)]


@pytest.mark.parametrize("name", ["mappo", "masac", "qmix"])
def test_critics_and_the_mixer_take_pictures(name, tmp_path):
    recipe, make_env, config = small(name, model="lstm", frames=16)
    recipe.train(partial(make_env, side=9), tmp_path, config)
    learner = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["parts"]["learner"]
    moments = [state["exp_avg"] for state in learner["optimizer"]["state"].values()]
    filters = [moment for moment in moments if moment.shape[-4:] == (16, 3, 3, 3)]
    assert len(filters) == 2
    assert all(moment.any() for moment in filters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mappo", "mlp"),
        ("mappo", "lstm"),
        ("ippo", "gru"),
        ("masac", "gru"),
        ("iql", "lstm"),
        ("qmix", "gru"),
    ],
)
def test_only_a_recurrent_team_learns_to_recall(name, model, tmp_path):
    _, last = returns_on_recall(name, tmp_path, batches=14, delay=3, model=model)
    if model == "mlp":
        assert last < 0.15
    else:
        assert last > 0.8


@pytest.mark.parametrize("name", ["mappo", "masac", "qmix"])
def test_both_libraries_train_the_same_policy(name, tmp_path):
    policies = []
    for nets in ("marlx", "torchrl"):
        recipe, make_env, config = small(name, nets=nets)
        policies.append(dict(recipe.train(make_env, tmp_path / nets, config).named_parameters()))
    torch.testing.assert_close(*policies, atol=1e-4, rtol=0)


def recurrent_rows(name, recipe, model):
    """A loss, and chunks that start in mid-episode and hold resets. No episode terminates."""
    sizes = {"model": model, "steps": 6, "chunk_steps": 3}
    _, make_env, config = small(name, **sizes)
    env = make_env(4)
    policy = config.make_policy(env)
    loss = recipe.make_loss(env, policy, config)
    Learner(loss, config, config.tau)
    batch = make_collector(env, policy, steps=6).next().reshape(-1, 3)
    batch["next", TERMINATED] = torch.zeros_like(batch["next", TERMINATED])
    batch["next", "terminated"] = torch.zeros_like(batch["next", "terminated"])
    assert batch["is_init"][:, 1:].any()
    assert not batch["is_init"][:, 0].all()
    # The oracle acts step by step, from the state that the collector stored for each.
    following = policy(step_mdp(batch).reshape(-1)).reshape(batch.shape)
    return loss, config, batch, following, transitions(batch, loss, config)


@pytest.mark.parametrize("model", ["lstm", "gru"])
def test_iql_targets_come_from_the_stored_memory(model):
    loss, config, batch, following, rows = recurrent_rows("iql", iql, model)
    target = batch["next", REWARD] + config.gamma * following[ACTION_VALUE].amax(-1, keepdim=True)
    expected = (batch[VALUE] - target).square().squeeze(-1)
    torch.testing.assert_close(loss(rows)["loss"], expected)


def test_qmix_targets_come_from_the_stored_memory():
    loss, config, batch, following, rows = recurrent_rows("qmix", qmix, "lstm")
    now, then = (loss.mixer_network(steps.clone())[TEAM_VALUE] for steps in (batch, following))
    expected = (now - batch["next", TEAM_REWARD] - config.gamma * then).square().mean()
    torch.testing.assert_close(loss(rows)["loss"], expected)


def test_masac_draws_next_actions_from_the_stored_memory():
    loss, _, batch, following, rows = recurrent_rows("masac", masac, "lstm")
    means = []
    head = loss.actor_network.module[0].module[-1].module
    head.register_forward_hook(lambda _, inputs, outputs: means.append(outputs[0]))
    loss(rows)
    torch.testing.assert_close(means, [following["agents", "loc"], batch["agents", "loc"]])


def test_masacs_history_is_of_the_current_episode_alone():
    config = small("masac", model="gru")[2]
    env = masac.with_history(Recall(2, delay=torch.tensor([[1], [2]])), config)
    batch = make_collector(env, config.make_policy(env), steps=6).next()
    seen = batch[OBSERVATION]
    before = seen.roll(1, 1).where(~batch["is_init"][..., None], 0.0)
    assert torch.equal(batch[HISTORY], torch.cat([before, seen], -1))
    assert torch.equal(batch["next", HISTORY], torch.cat([seen, batch["next", OBSERVATION]], -1))


def test_the_mixer_leaves_out_agents_that_are_gone():
    env = Recall(3, discrete=True)
    env.observation_spec = env.observation_spec.clone().set(
        ALIVE, env.observation_spec[OBSERVATION]
    )
    step = env.fake_tensordict()
    step[ALIVE] = torch.tensor([[True], [False]]).expand(3, 2, 1)
    step[VALUE] = values = torch.randn(3, 2, 1, requires_grad=True)
    make_mixer(env)(step)[TEAM_VALUE].sum().backward()
    assert (values.grad[:, 0] > 0).all()
    assert not values.grad[:, 1].any()


def learner_and_rows(name, device, **settings):
    torch.manual_seed(0)
    recipe, make_env, config = small(name, device=device, **settings)
    env = make_env(4)
    loss = recipe.make_loss(env, config.make_policy(env), config)
    rows = transitions(make_collector(env, config.make_policy(env), steps=4).next(), loss, config)
    return Learner(loss.to(device), config, config.tau), rows.to(device)


@pytest.mark.parametrize("max_grad_norm", [1e-3, 1e3])
def test_an_update_is_clipped_adam_on_the_living_agents(max_grad_norm):
    (learner, rows), (other, _) = (
        learner_and_rows("iql", "cpu", max_grad_norm=max_grad_norm) for _ in range(2)
    )
    rows[ALIVE] = alive = torch.rand(16, 2, 1) < 0.5
    optimizer = torch.optim.Adam(other.parameters, 1e-3)
    for _ in range(3):
        learner.update(rows.clone())
        optimizer.zero_grad()
        other.loss(rows.clone())["loss"][alive.squeeze(-1)].mean().backward()
        torch.nn.utils.clip_grad_norm_(other.parameters, max_grad_norm)
        optimizer.step()
        other.targets.step()
    torch.testing.assert_close(learner.parameters, other.parameters)
    for parameter, expected in zip(learner.parameters, other.parameters, strict=True):
        got, wanted = learner.optimizer.state[parameter], optimizer.state[expected]
        torch.testing.assert_close(got["exp_avg"], wanted["exp_avg"], rtol=1e-3, atol=1e-8)


@pytest.mark.filterwarnings("error:marlx.capture")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mappo", {"seeds": 2, "lr": (0.01, 0.001), "lr_schedule": "linear"}),
        ("masac", {"model": "gru"}),
        ("maddpg", {"norm": "layer", "activation": "relu", "depth": 3, "critic_hidden": 5}),
        ("qmix", {"seeds": 2}),
    ],
)
def test_captured_updates_train_the_same_policy(
    name, settings, tmp_path, device, compilations, monkeypatch
):
    monkeypatch.setattr("marlx.train.learner.LEAST_CAPTURED_UPDATES", 0)
    policies = []
    for capture in (False, True):
        recipe, make_env, config = small(
            name, frames=80, capture=capture, device=device.type, **settings
        )
        policy = recipe.train(make_env, tmp_path / str(capture), config)
        policies.append(list(policy.parameters()))
        assert bool(compilations) == (capture and device.type == "cpu")
    torch.testing.assert_close(*policies)
    torch.testing.assert_close(*(column(tmp_path / k, "grad_norm") for k in ("False", "True")))

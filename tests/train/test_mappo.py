from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ClipPPOLoss

from marlx.train import envs, mappo
from marlx.train.keys import ALIVE, OBSERVATION, VALUE
from tests.train.tasks import Recall, column, small


@pytest.mark.parametrize("model", ["mlp", "lstm", "gru"])
def test_training_pass_reproduces_collected_log_probs(model, tmp_path, monkeypatch):
    passes = []

    class Watched(ClipPPOLoss):
        def _log_weight(self, tensordict, *args, **kwargs):
            result = super()._log_weight(tensordict, *args, **kwargs)
            passes.append((result[0].detach(), tensordict.get("is_init", None)))
            return result

    monkeypatch.setattr(mappo, "ClipPPOLoss", Watched)
    # One update per batch, so every pass has the weights that collected. Episodes take 4 steps
    # and chunks 3; the large steps would show a collector left with old weights.
    sizes = {"frames": 144, "n_envs": 8, "steps": 6, "chunk_steps": 3, "minibatch_frames": 48}
    mappo.train(Recall, tmp_path, small("mappo", model=model, lr=0.02, **sizes)[2])

    assert len(passes) == 3
    for log_ratio, is_init in passes:
        assert log_ratio.numel() == 48 * 2
        assert log_ratio.abs().max() < 1e-4
        if model != "mlp":
            assert not is_init[:, 0].all(), "no chunk starts in mid-episode"
            assert is_init[:, 1:].any(), "no chunk holds a reset"


@pytest.mark.parametrize("name", ["mappo", "ippo"])
def test_only_a_centralized_critic_sees_the_other_agent(name):
    _, make_env, config = small(name)
    env = make_env(1)
    critic = mappo.make_loss(env, config.make_policy(env), config).critic_network
    step = env.reset()
    before = critic(step)[VALUE]
    step[OBSERVATION][:, 1] += 1
    assert torch.equal(critic(step)[VALUE][:, 0], before[:, 0]) == (name == "ippo")


def test_advantages_are_standardised_over_each_agents_life(monkeypatch):
    monkeypatch.setattr(mappo, "_CRITIC_INPUTS", 20)  # several parts
    raw, alive = torch.randn(5, 6, 2, 1), torch.rand(5, 6, 2, 1) < 0.6

    class Loss:
        def value_estimator(self, part):
            return part.update({"advantage": part[OBSERVATION], "value_target": part[OBSERVATION]})

    batch = mappo.with_advantages(TensorDict({OBSERVATION: raw, ALIVE: alive}, [5, 6]), Loss())
    assert torch.equal(batch["value_target"], raw)
    for agent in range(2):
        lived, got = (x[:, :, agent][alive[:, :, agent]] for x in (raw, batch["advantage"]))
        torch.testing.assert_close(got, (lived - lived.mean()) / lived.std(correction=0))


@pytest.mark.slow
def test_return_rises_on_balance(tmp_path):
    config = mappo.Config(frames=120_000, eval_frames=120_000)
    mappo.train(partial(envs.make_env, "vmas/balance"), tmp_path, config)
    first, last = column(tmp_path, "eval_return")
    assert last > first + 10

"""MAPPO: PPO for a team whose agents act alone and whose critics see every observation."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from marlx.train.collection import make_collector, rows_of
from marlx.train.config import MAX_COUNT, BaseConfig, setting
from marlx.train.keys import ACTION, ALIVE, DONE, OBSERVATION, REWARD, TERMINATED, VALUE
from marlx.train.learner import Learner
from marlx.train.loggers import Callback
from marlx.train.networks import make_critic
from marlx.train.population import for_each_seed
from marlx.train.run import Run
from marlx.train.workers import MakeEnv

_CRITIC_INPUTS = 2**23  # numbers in one call on a whole batch; bounds the memory that images take


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    centralized: ClassVar[bool] = True
    trained_networks: ClassVar[int] = 2
    unvectorised: ClassVar[dict[str, Any]] = {
        "frames": 200_000,
        "n_envs": 8,
        "steps": 250,
        "minibatch_frames": 400,
        "eval_episodes": 16,
        "eval_frames": 10_000,
    }

    frames: int = 480_000
    n_envs: int = 200
    steps: int = 60
    minibatch_frames: int = 600
    max_grad_norm: float = 1.0
    epochs: int = setting(10, "passes over each batch", high=MAX_COUNT)
    clip_epsilon: float = setting(0.2, "PPO's clip on the probability ratio", high=0.99)
    entropy_coeff: float = setting(1e-4, "weight of the entropy bonus", low=0)
    lmbda: float = setting(0.9, "GAE's lambda", low=0, high=1)

    @property
    def planned_updates(self) -> float:
        return self.frames * self.epochs / self.update_frames


def train(
    make_env: MakeEnv,
    out: Path | str,
    config: Config,
    resume: bool = False,
    callback: Callback | None = None,
) -> nn.Module:
    """Train on `make_env(n_envs)`, write the run to `out`, and return the policy."""
    with Run(make_env, out, config, resume, callback) as run:
        env = run.make_env(config.n_envs)
        policy: Any = config.make_policy(env)
        loss = make_loss(env, policy, config)
        learner = Learner(loss, config)
        collector = make_collector(env, policy, steps=config.steps)
        keys = [*policy.in_keys, *policy.log_prob_keys, ACTION, "advantage", "value_target"]

        for batch in run.monitored(collector, policy, ["approx_kl"], learner=learner):
            rows = rows_of(with_advantages(batch, loss, config.seeds), keys, config)
            size = min(config.minibatch_rows, len(rows))
            for _ in range(config.epochs):
                shuffled = rows[torch.randperm(len(rows))[: len(rows) // size * size]]
                for minibatch in shuffled.split(size):
                    learner.update(minibatch)
            run.figures.add("approx_kl", *divergence(policy, shuffled[:size], config.seeds))
    return policy


def make_loss(env: EnvBase, policy: nn.Module, config: Config) -> ClipPPOLoss:
    critic = partial(make_critic, env, [OBSERVATION], centralized=config.centralized)
    loss = ClipPPOLoss(
        policy,
        for_each_seed(lambda: critic(**config.critic), config.seeds),
        clip_epsilon=config.clip_epsilon,
        entropy_bonus=config.entropy_coeff > 0,
        entropy_coeff=config.entropy_coeff,
        reduction="none",
        # Each of these two saves time in every update.
        functional=False,
        log_explained_variance=False,
    )
    loss.set_keys(action=ACTION, reward=REWARD, value=VALUE, done=DONE, terminated=TERMINATED)
    loss.make_value_estimator(ValueEstimators.GAE, gamma=config.gamma, lmbda=config.lmbda)
    return loss


@torch.no_grad()
def with_advantages(batch: TensorDictBase, loss: ClipPPOLoss, seeds: int = 1) -> TensorDictBase:
    """`batch` as `[envs, steps]`, with each agent's advantages standardised over its own life."""
    batch = batch.reshape(seeds, -1, batch.shape[-1])
    calls = min(batch.shape[1], math.ceil(batch[OBSERVATION].numel() / _CRITIC_INPUTS))
    parts = [loss.value_estimator(part) for part in batch.chunk(calls, 1)]
    batch["value_target"] = torch.cat([part["value_target"] for part in parts], 1)
    advantage = torch.cat([part["advantage"] for part in parts], 1)

    def total(values: Tensor) -> Tensor:
        return values.sum((1, 2), keepdim=True)

    alive = batch.get(ALIVE, torch.ones_like(advantage))
    share = alive / total(alive).clamp(min=1)
    advantage = advantage - total(advantage * share)
    batch["advantage"] = advantage / total(advantage.square() * share).sqrt().clamp(min=1e-6)
    return batch.flatten(0, 1)


@torch.no_grad()
def divergence(policy: Any, rows: TensorDictBase, seeds: int) -> tuple[Tensor, Tensor | None]:
    """For each action, an estimate of how far `policy` has moved since; and who was alive."""
    rows = rows.copy() if seeds == 1 else rows.transpose(0, 1)
    (key,) = policy.log_prob_keys
    before, action, alive = rows[key], rows[ACTION], rows.get(ALIVE, None)
    with set_recurrent_mode(True):
        log_ratio = policy.get_dist(rows).log_prob(action) - before
    return log_ratio.expm1() - log_ratio, None if alive is None else alive.squeeze(-1)

"""MASAC: SAC for agents that act alone, with critics that see every observation and action."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import CatFrames, EnvBase
from torchrl.objectives import SACLoss, ValueEstimators

from marlx.train.collection import make_collector, transitions
from marlx.train.config import ReplayConfig, setting
from marlx.train.keys import ACTION, DONE, HISTORY, OBSERVATION, REWARD, TERMINATED, VALUE
from marlx.train.learner import Learner
from marlx.train.loggers import Callback
from marlx.train.networks import make_critic
from marlx.train.population import for_each_seed
from marlx.train.replay import Replay
from marlx.train.run import Run
from marlx.train.workers import MakeEnv


@dataclass(frozen=True, kw_only=True)
class Config(ReplayConfig):
    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    trained_networks: ClassVar[int] = 3

    alpha_init: float = setting(0.1, "the first temperature, which is learned from there")


def train(
    make_env: MakeEnv,
    out: Path | str,
    config: Config,
    resume: bool = False,
    callback: Callback | None = None,
) -> nn.Module:
    """Train on `make_env(n_envs)`, write the run to `out`, and return the policy."""
    with Run(make_env, out, config, resume, callback) as run:
        env = with_history(run.make_env(config.n_envs), config)
        policy = config.make_policy(env)
        loss = make_loss(env, policy, config)
        learner, replay = Learner(loss, config, config.tau), Replay(run.out, config)
        collector = make_collector(env, policy, steps=config.steps)

        for batch in run.monitored(collector, policy, learner=learner, replay=replay):
            replay.extend(transitions(batch, loss, config))
            for minibatch in replay.minibatches():
                learner.update(minibatch)
    return policy


def with_history(env: EnvBase, config: ReplayConfig) -> EnvBase:
    """For a recurrent policy, adds the last `chunk_steps` observations to `env`, unless images.

    SAC's policy learns only from its critics. If they saw just the current observation, nothing
    would reward the policy for remembering an earlier one.
    """
    if config.model == "mlp" or env.observation_spec[OBSERVATION].ndim > env.ndim + 2:
        return env
    return env.append_transform(
        CatFrames(config.chunk_steps, -1, [OBSERVATION], [HISTORY], padding="constant")
    )


def make_team_critic(env: EnvBase, config: ReplayConfig) -> Any:
    history = [HISTORY] if HISTORY in env.observation_spec.keys(True) else []
    keys: list[Any] = [OBSERVATION, *history, ACTION]
    return for_each_seed(lambda: make_critic(env, keys, **config.critic), config.seeds)


class _SeedsSACLoss(SACLoss):
    """With a temperature for each seed, shaped to fit the log-probabilities."""

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> Any:
        # Here torchrl gives the log-probabilities a last axis of 1.
        log_alpha: Any = self.log_alpha
        self._parameters["log_alpha"] = log_alpha.detach().unsqueeze(-1)
        try:
            return super().qvalue_v2_loss(tensordict)
        finally:
            self._parameters["log_alpha"] = log_alpha


def make_loss(env: EnvBase, policy: nn.Module, config: Config) -> SACLoss:
    loss = (SACLoss if config.seeds == 1 else _SeedsSACLoss)(
        policy,
        make_team_critic(env, config),
        loss_function="l2",
        alpha_init=config.alpha_init,
        reduction="none",
        scalar_output_mode="exclude",
    )
    if config.seeds > 1:
        axes = (config.seeds, 1, 1) if config.model == "mlp" else (config.seeds, 1, 1, 1)
        loss.log_alpha = nn.Parameter(loss.log_alpha.detach().repeat(axes))
    loss.set_keys(
        action=ACTION, reward=REWARD, state_action_value=VALUE, done=DONE, terminated=TERMINATED
    )
    loss.make_value_estimator(ValueEstimators.TD0, gamma=config.gamma)
    return loss

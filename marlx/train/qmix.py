"""QMIX: IQL's loop, but the agents' values are mixed into one, which learns the team's reward."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torchrl.envs import EnvBase
from torchrl.objectives import QMixerLoss, ValueEstimators

from marlx.train import iql
from marlx.train.envs import has_opponents
from marlx.train.errors import UsageError
from marlx.train.keys import ACTION, ACTION_VALUE, TEAM_REWARD, TEAM_VALUE, VALUE
from marlx.train.networks import make_mixer
from marlx.train.population import for_each_seed
from marlx.train.recipes import recipe_of


@dataclass(frozen=True, kw_only=True)
class Config(iql.Config):
    def check(self, env: EnvBase) -> None:
        super().check(env)
        if has_opponents(env):
            raise UsageError(
                f"{recipe_of(type(self))} learns one reward for all agents, and these are "
                "opponents; choose from mappo, ippo, iql"
            )


def make_loss(
    env: EnvBase, policy: nn.Module, config: iql.Config, make_mixer: Any = make_mixer
) -> QMixerLoss:
    mixer = for_each_seed(lambda: make_mixer(env, **config.critic), config.seeds)
    loss = QMixerLoss(iql.values_of(policy), mixer, action_space="categorical")
    loss.set_keys(action=ACTION, action_value=ACTION_VALUE, local_value=VALUE)
    loss.set_keys(global_value=TEAM_VALUE, reward=TEAM_REWARD)
    loss.make_value_estimator(ValueEstimators.TD0, gamma=config.gamma)
    return loss


train = partial(iql.train, make_loss=make_loss)

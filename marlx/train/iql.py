"""IQL: double Q-learning by each agent alone, on its own observation and reward."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase
from torchrl.objectives import DQNLoss, LossModule, ValueEstimators

from marlx.train.collection import make_collector, transitions
from marlx.train.config import QConfig, ReplayConfig, setting
from marlx.train.errors import UsageError
from marlx.train.keys import ACTION, ACTION_VALUE, DONE, REWARD, TERMINATED, VALUE
from marlx.train.learner import Learner
from marlx.train.loggers import Callback
from marlx.train.networks import epsilon_greedy, writing_only
from marlx.train.replay import Replay
from marlx.train.run import Run
from marlx.train.workers import MakeEnv


@dataclass(frozen=True, kw_only=True)
class Config(QConfig, ReplayConfig):
    epsilon_start: float = setting(0.8, "the first chance of a random action", low=0, high=1)
    epsilon_end: float = setting(0.05, "the last chance of a random action", low=0, high=1)
    epsilon_frames: int = setting(100_000, "frames from the first to the last")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon_end > self.epsilon_start:
            raise UsageError(
                f"epsilon_end must be at most epsilon_start ({self.epsilon_start}), "
                f"got {self.epsilon_end}"
            )


def make_loss(env: EnvBase, policy: nn.Module, config: QConfig) -> DQNLoss:
    loss = DQNLoss(values_of(policy), action_space="categorical", double_dqn=True, reduction="none")
    loss.set_keys(action=ACTION, action_value=ACTION_VALUE, value=VALUE)
    loss.set_keys(reward=REWARD, done=DONE, terminated=TERMINATED)
    loss.make_value_estimator(ValueEstimators.TD0, gamma=config.gamma)
    return loss


def values_of(policy: nn.Module) -> TensorDictSequential:
    return writing_only([ACTION, ACTION_VALUE, VALUE], policy)


def train(
    make_env: MakeEnv,
    out: Path | str,
    config: Config,
    resume: bool = False,
    make_loss: Callable[[EnvBase, nn.Module, Config], LossModule] = make_loss,
    callback: Callback | None = None,
) -> nn.Module:
    """Train on `make_env(n_envs)`, write the run to `out`, and return the policy."""
    with Run(make_env, out, config, resume, callback) as run:
        env = run.make_env(config.n_envs)
        policy = config.make_policy(env)
        loss = make_loss(env, policy, config)
        learner, replay = Learner(loss, config, config.tau), Replay(run.out, config)
        batches = config.batches_for(config.epsilon_frames)
        epsilon = epsilon_greedy(env, config.epsilon_start, config.epsilon_end, batches)
        collector = make_collector(env, TensorDictSequential(policy, epsilon), steps=config.steps)

        parts = {"learner": learner, "replay": replay, "epsilon": epsilon}
        for batch in run.monitored(collector, policy, **parts):
            replay.extend(transitions(batch, loss, config))
            for minibatch in replay.minibatches():
                learner.update(minibatch)
            epsilon.step()
    return policy

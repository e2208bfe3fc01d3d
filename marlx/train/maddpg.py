"""MADDPG: deterministic policies that act alone, with critics that see the whole team."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import AdditiveGaussianModule
from torchrl.objectives import DDPGLoss, ValueEstimators

from marlx.train.collection import make_collector, transitions
from marlx.train.config import ReplayConfig, setting
from marlx.train.errors import UsageError
from marlx.train.keys import ACTION, DONE, REWARD, TERMINATED, UNBOUNDED_ACTION, VALUE
from marlx.train.learner import Learner
from marlx.train.loggers import Callback
from marlx.train.masac import make_team_critic, with_history
from marlx.train.networks import make_deterministic_policy, writing_only
from marlx.train.replay import Replay
from marlx.train.run import Run
from marlx.train.workers import MakeEnv


@dataclass(frozen=True, kw_only=True)
class Config(ReplayConfig):
    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    trained_networks: ClassVar[int] = 2

    noise_start: float = setting(1.0, "the exploration's first deviation", low=0)
    noise_end: float = setting(0.1, "its last deviation", low=0)
    noise_frames: int = setting(100_000, "frames from the first to the last")
    action_penalty: float = setting(0.01, "weight of the squared actions before their tanh", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_end > self.noise_start:
            raise UsageError(
                f"noise_end must be at most noise_start ({self.noise_start}), got {self.noise_end}"
            )

    def make_team(self, env: EnvBase) -> nn.Module:
        return make_deterministic_policy(env, model=self.model, **self.team)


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
        noise = AdditiveGaussianModule(
            env.full_action_spec_unbatched,
            config.noise_start,
            config.noise_end,
            config.batches_for(config.noise_frames),
            action_key=ACTION,
            device=env.device,
        )
        collector = make_collector(env, TensorDictSequential(policy, noise), steps=config.steps)

        parts: dict[str, Any] = {"learner": learner, "replay": replay, "noise": noise}
        for batch in run.monitored(collector, policy, **parts):
            replay.extend(transitions(batch, loss, config))
            for minibatch in replay.minibatches():
                learner.update(minibatch)
            noise.step()
    return policy


class _RestrainedDDPGLoss(DDPGLoss):
    """Penalises the actions before their tanh, as MADDPG's authors did.

    Otherwise a policy runs into a bound while its critic is still wrong, and has no gradient there.
    """

    penalty: float

    def loss_actor(self, tensordict: TensorDictBase) -> Any:
        loss, metadata = super().loss_actor(tensordict)
        actor: Any = self.actor_network
        unbounded = actor(tensordict.select(*self.actor_in_keys, strict=False))[UNBOUNDED_ACTION]
        return loss + self.penalty * unbounded.square().mean(-1), metadata


def make_loss(env: EnvBase, policy: nn.Module, config: Config) -> DDPGLoss:
    critic = make_team_critic(env, config)
    actor = writing_only([ACTION, UNBOUNDED_ACTION], policy)
    loss = _RestrainedDDPGLoss(actor, critic, delay_actor=True, reduction="none")
    loss.penalty = config.action_penalty
    loss.set_keys(state_action_value=VALUE, reward=REWARD, done=DONE, terminated=TERMINATED)
    loss.make_value_estimator(ValueEstimators.TD0, gamma=config.gamma)
    return loss

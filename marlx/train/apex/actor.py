"""An actor: environments, a copy of the team, and an epsilon of its own."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor
from torchrl.objectives import HardUpdate

from marlx.train import iql
from marlx.train.apex.config import Config
from marlx.train.apex.returns import STEPS_TO_NEXT, NStepReturns
from marlx.train.apex.shard import PRIORITY, priorities
from marlx.train.collection import make_collector, rows_of
from marlx.train.networks import epsilon_greedy
from marlx.train.workers import MakeEnv, start_envs


class Actor:
    """Its methods return the frames just collected, and the transitions that are now complete."""

    def __init__(self, make_env: MakeEnv, config: Config, epsilon: float, seed: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        env = start_envs(make_env, config.n_envs, seed=seed)
        self._config = config
        self._policy = config.make_policy(env)
        self._loss = iql.make_loss(env, self._policy, config)
        # For the first priorities, the newest weights also serve as the target network.
        self._targets = HardUpdate(self._loss, value_network_update_interval=0)
        exploring = TensorDictSequential(self._policy, epsilon_greedy(env, epsilon))
        self._batches = iter(make_collector(env, exploring, steps=config.steps))
        self._returns = NStepReturns(config.n_steps, config.gamma)

    def collect(self, weights: Mapping[str, Tensor]) -> tuple[int, TensorDictBase]:
        self._policy.load_state_dict(weights)
        self._targets.step()
        batch = next(self._batches)
        return batch.numel(), self._prioritized(self._returns.push(batch))

    def flush(self) -> tuple[int, TensorDictBase | None]:
        """Hands over the last steps, for which no more rewards will come."""
        transitions = self._returns.flush()
        return 0, None if transitions is None else self._prioritized(transitions)

    @torch.no_grad()
    def _prioritized(self, transitions: TensorDictBase) -> TensorDictBase:
        keys = [*self._loss.in_keys, STEPS_TO_NEXT]
        frames = rows_of(transitions, keys, self._config).clone()  # a view pickles all it views
        scored = frames.copy()
        self._loss(scored)
        return frames.set(PRIORITY, priorities(scored))

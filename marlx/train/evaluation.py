"""Episodes without exploration."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from marlx.train.keys import REWARD


def episode_returns(
    policy: nn.Module, env: EnvBase, watch: Callable[[], None] = lambda: None
) -> Tensor:
    """`[envs, agents]`: the undiscounted return of one episode in each environment.

    None starts a second one, which would count short episodes more often than long ones.
    `watch` is called before each step.
    """
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        step = env.reset()
        running = torch.ones_like(step["done"])
        returns = torch.zeros((), device=running.device)
        while running.any():
            watch()
            step = env.step(policy(step))
            returns = returns + step["next", REWARD].squeeze(-1).where(running, 0.0)
            running &= ~step["next", "done"]
            step = env.step_mdp(step)
    return returns.flatten(0, -2).cpu()

"""Specs for a team whose agents differ: each entry is as wide as the widest agent's."""

from collections.abc import Sequence
from typing import Any

import torch
from torchrl.data import Bounded, Categorical


def flags(*shape: int) -> Categorical:
    return Categorical(2, torch.Size(shape), dtype=torch.bool)


def padded_action_spec(spaces: Sequence[Any]) -> Categorical | Bounded:
    """For one environment. The spaces are gym's or Gymnasium's, and all `Discrete` or all `Box`."""
    if hasattr(spaces[0], "n"):
        return Categorical(max(int(space.n) for space in spaces), torch.Size([len(spaces)]))
    high = torch.ones(len(spaces), max(space.low.size for space in spaces))
    low = -high
    for agent, space in enumerate(spaces):
        low[agent, : space.low.size] = torch.from_numpy(space.low.flatten())
        high[agent, : space.low.size] = torch.from_numpy(space.high.flatten())
    return Bounded(low, high)

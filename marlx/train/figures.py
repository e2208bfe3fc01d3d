"""What the metrics tell of training beside the evaluations: means since the last row, per seed."""

from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlx.train.keys import ALIVE, INFO, REWARD


class Figures:
    """Sums of weighted values. A NaN counts as no value."""

    def __init__(self, seeds: int) -> None:
        self._seeds = seeds
        self._sums: dict[str, Any] = defaultdict(lambda: torch.zeros(2, seeds, dtype=torch.float64))
        self._returns: Any = 0.0  # of the episodes that are running

    @staticmethod
    def names(env: EnvBase, policy: Any) -> list[str]:
        """Of those that `add_batch` finds."""
        infos = env.observation_spec[INFO].keys() if INFO in env.observation_spec.keys(True) else ()
        entropy = ["entropy"] if getattr(policy, "log_prob_keys", None) else []
        return [
            "train_return",
            *entropy,
            *(f"info_{name}" for name in infos if isinstance(name, str)),
        ]

    def add(self, name: str, values: Tensor, where: Tensor | None = None) -> None:
        """`values` has each seed's share in turn along its first axes."""
        counts = ~values.isnan() if where is None else ~values.isnan() & where
        both = torch.stack([values.where(counts, 0), counts.to(values.dtype)])
        self._sums[name] += both.reshape(2, self._seeds, -1).cpu().sum(2, dtype=torch.float64)

    def add_batch(self, batch: TensorDictBase, policy: Any) -> None:
        """For a collector's batch `[*envs, steps]`."""
        alive, after = batch.get(ALIVE, None), batch["next"]
        for key in getattr(policy, "log_prob_keys", ()):
            self.add("entropy", -batch[key], None if alive is None else alive.squeeze(-1))
        for name, values in after.get(INFO, {}).items():
            if isinstance(values, Tensor) and values.numel() == after[REWARD].numel():
                self.add(f"info_{name}", values.float())
        rewards, are_last = after[REWARD].mean((-2, -1)), after["done"].squeeze(-1)
        returns = []
        for reward, is_last in zip(rewards.unbind(-1), are_last.unbind(-1), strict=True):
            returns.append(self._returns + reward)
            self._returns = returns[-1].masked_fill(is_last, 0)
        self.add("train_return", torch.stack(returns, -1), are_last)

    def take(self) -> dict[str, Tensor]:
        """The means `[seeds]`, NaN where there was no value. New sums begin."""
        means = {name: total / count for name, (total, count) in self._sums.items()}
        self._sums.clear()
        return means

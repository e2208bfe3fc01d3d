"""The metrics and the best policy of a team, and the directories of a population's teams."""

import copy
import dataclasses
import math
import sys
from contextlib import ExitStack, closing
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from marlx.train.checkpoint import CHECKPOINT_FILE, History, Progress
from marlx.train.config import BaseConfig
from marlx.train.metrics_file import MetricsRow
from marlx.train.population import copy_seed
from marlx.train.run_directory import RunDirectory, seed_directory


def new_history() -> History:
    return {"metrics": [], "best": None}


def add_row(history: History, values: dict[str, Any], policy: nn.Module | None) -> MetricsRow:
    """Adds a row of the `values` that are numbers. If its return is the best, keeps `policy`."""
    # Plain numbers: `weights_only` would not load NumPy's.
    row = {name: _rounded(x) for name, x in values.items() if not math.isnan(x) or "eval" in name}
    history["metrics"].append(row)
    best = history["best"]
    if policy is not None and (best is None or row["eval_return"] > best["eval_return"]):
        weights = copy.deepcopy(policy.state_dict())
        history["best"] = {
            "eval_return": row["eval_return"],
            "frames": row["frames"],
            "policy": weights,
        }
    return row


def _rounded(number: Any) -> float:
    if isinstance(number, Integral):
        return int(number)
    return round(float(number), 3) if abs(number) >= 1 else float(f"{float(number):.4g}")


def has_overflowed(policy: nn.Module) -> bool:
    # The squares overflow too where the weights are finite but a layer's outputs are not.
    return not all(weight.detach().square().sum().isfinite() for weight in policy.parameters())


class SeedRuns(ExitStack):
    """Writes each team of a population to `out/seed-K`, as a run that `marlx eval` can play.

    Attributes:
        histories: the teams'. The population's checkpoint holds them too, and is their source.
        diverged: the seeds whose weights have overflowed. Their files keep the last good ones.
    """

    def __init__(
        self, out: Path, config: BaseConfig, record: dict[str, Any] | None, single: nn.Module
    ) -> None:
        """`single` is an ordinary policy, whose weights are overwritten."""
        super().__init__()
        self._single = single
        self.histories = [new_history() for _ in range(config.seeds)]
        self.diverged: set[int] = set()
        self._settings = [
            dataclasses.asdict(dataclasses.replace(config, seeds=1, lr=rate))
            for rate in config.learning_rates
        ]
        self._directories = []
        with ExitStack() as stack:
            for seed, settings in enumerate(self._settings):
                path = seed_directory(out, seed)
                exists = (path / CHECKPOINT_FILE).exists()
                directory = RunDirectory(path, exists, record and record | settings)
                directory.take_checkpoint()
                self._directories.append(stack.enter_context(closing(directory)))
            self.push(stack.pop_all())

    def find_diverged(self, population: nn.Module, frames: int) -> None:
        for seed in self._healthy():
            if has_overflowed(self._policy(population, seed)):
                self.diverged.add(seed)
                tqdm.write(f"marlx: seed {seed} diverged near frame {frames}", sys.stderr)

    def add_rows(
        self, population: nn.Module, common: dict[str, Any], own: dict[str, torch.Tensor]
    ) -> dict[int, MetricsRow]:
        """`own` has a value for each seed."""
        return {
            seed: add_row(
                self.histories[seed],
                common | {name: values[seed].item() for name, values in own.items()},
                self._policy(population, seed),
            )
            for seed in self._healthy()
        }

    def save(self, population: nn.Module, progress: Progress, columns: list[str]) -> None:
        for seed in self._healthy():
            own: Any = {"config": self._settings[seed], "parts": {}, "seeds": []}
            own |= {"policy": self._policy(population, seed).state_dict(), **self.histories[seed]}
            self._directories[seed].save(progress | own, columns)

    def _healthy(self) -> list[int]:
        return [seed for seed in range(len(self.histories)) if seed not in self.diverged]

    def _policy(self, population: nn.Module, seed: int) -> nn.Module:
        copy_seed(population, seed, self._single)
        return self._single

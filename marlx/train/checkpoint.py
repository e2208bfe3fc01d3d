"""What `checkpoint.pt` holds, and which runs may continue from it."""

import csv
import dataclasses
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor, nn

from marlx.train import storage
from marlx.train.config import BaseConfig, settings_of
from marlx.train.errors import UsageError
from marlx.train.metrics_file import MetricsRow, read_rows

CHECKPOINT_FILE = "checkpoint.pt"
FORMAT = 3
RETIRED_SETTING = "cuda_graph"  # of formats 1 and 2. It changed no result.


class History(TypedDict):
    """Of one team, or the mean of a population's."""

    metrics: list[MetricsRow]
    best: dict[str, Any] | None  # the highest eval_return so far, with its frames and its policy


class Progress(History):
    """The state of training."""

    config: dict[str, Any]
    frames: int
    evaluated: int  # the frame count at the last evaluation
    seeds: list[History]  # if there are several
    writes_figures: bool  # False for a run from before format 3, whose CSV keeps its columns
    seconds: dict[str, float]
    policy: dict[str, Any]
    parts: dict[str, Any]  # the state_dicts of the learner, the replay and so on
    random: dict[str, Tensor]  # torch's generators, by device type


class Checkpoint(Progress):
    """The three lists tell the run's own files from edited ones. Each ends with the newest."""

    format: int
    config_files: list[dict[str, Any]]  # what config.json may hold; empty if the run writes none
    policy_digests: list[str]  # the SHA-256 digests that policy.pt may have
    best_digests: list[str]  # and best_policy.pt


def read_checkpoint(out: Path) -> Checkpoint:
    """The checkpoint in `out`, with the entries of today's format."""
    path = out / CHECKPOINT_FILE
    saved = storage.load(path)
    version = saved.get("format") if isinstance(saved, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{path} has format {version} and this marlx reads up to {FORMAT}: upgrade marlx"
        )
    if version == 1 and "evaluated" in saved:
        metrics = _format_1_metrics(out, saved["evaluated"])
        saved |= {"metrics": metrics, "config_files": [], "policy_digests": []}
    if version in (1, 2) and "config_files" in saved and "config" in saved:
        saved |= {"best": None, "best_digests": [], "seeds": [], "writes_figures": False}
        saved["config"].pop(RETIRED_SETTING, None)
    if version not in (1, 2, FORMAT) or Checkpoint.__required_keys__ - saved.keys():
        raise UsageError(f"{path} is damaged: it is not a marlx checkpoint")
    return saved


def _format_1_metrics(out: Path, evaluated: int) -> list[MetricsRow]:
    """Format 1 kept its rows in `metrics.csv` alone. The run resumes without any it cannot read."""
    with suppress(OSError, csv.Error):
        rows = [row for row in read_rows(out) if row["frames"] <= evaluated]
        return sorted(rows, key=itemgetter("frames"))
    return []


def check_continues(saved: Checkpoint, config: BaseConfig) -> None:
    """Refuse settings that would make the rest of the run a different experiment."""
    settings, values = settings_of(type(config)), dataclasses.asdict(config)
    # A setting that the checkpoint lacks is newer than it, and was at its default.
    defaults = {field.name: field.default for field in dataclasses.fields(BaseConfig)}
    for name, before in (defaults | saved["config"]).items():
        if name not in settings:
            raise UsageError(f"the checkpoint is of another recipe, which has the setting {name}")
        if values[name] != before and not settings[name].may_change:
            raise UsageError(
                f"{name} was {before} and cannot change on resuming, got {values[name]}"
            )


def load_policy(policy: nn.Module, weights: dict[str, Any]) -> None:
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"the checkpoint is of other networks: {error}") from error

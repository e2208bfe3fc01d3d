"""Sends the metrics to TensorBoard or Weights & Biases, through torchrl's loggers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from marlx.train.errors import require
from marlx.train.metrics_file import MetricsRow

LOGGERS = ("none", "tensorboard", "wandb")
Callback = Callable[[MetricsRow], object]


def require_logger(name: str) -> None:
    if name != "none":
        require(name, name)


@contextmanager
def logging_to(name: str, out: Path, settings: dict[str, Any]) -> Iterator[Callback]:
    """A function that logs a row. The logger's files go into `out`."""
    if name == "none":
        yield lambda row: None
        return
    from torchrl.record import loggers

    logger: Any
    if name == "tensorboard":
        logger = loggers.TensorboardLogger("tensorboard", str(out))
        close = logger.experiment.close
    else:
        options: Any = {"project": "marlx", "config": settings, "log_env_packages": False}
        logger = loggers.WandbLogger(out.resolve().name, save_dir=str(out), **options)
        close = logger.experiment.finish

    def log(row: MetricsRow) -> None:
        for column, value in row.items():
            if column != "frames":
                logger.log_scalar(column, value, step=int(row["frames"]))

    try:
        yield log
    finally:
        close()

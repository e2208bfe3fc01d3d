"""``python -m marlx.benchmarl``: runs BenchMARL experiments from BenchMARL's own overrides.

It stands in for ``python -m benchmarl.run``, whose argument parser (that of hydra 1.3) crashes on
Python 3.14 and later.
"""

import argparse
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import product
from pathlib import Path

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import task_config_registry
from benchmarl.experiment import Experiment
from benchmarl.hydra_config import load_experiment_from_hydra
from benchmarl.models import model_config_registry
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from omegaconf import DictConfig

from marlx.benchmarl._capture import Capture

# BenchMARL's own defaults need a wandb account, a display and a video encoder.
_OFFLINE_DEFAULTS = ("experiment.loggers=[csv]", "experiment.render=false")

_NOTES = f"""\
example:
  python -m marlx.benchmarl algorithm=mappo task=vmas/balance model=layers/marlx_lstm

model=... chooses the policy, and model@critic_model=... the critic.
Results go to outputs/DATE/TIME, or to the folder given as hydra.run.dir=FOLDER.
Two defaults differ from BenchMARL's: {" and ".join(_OFFLINE_DEFAULTS)}.
Set HYDRA_FULL_ERROR=1 to see the traceback of an error in the overrides."""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    with _one_line_errors(parser, "bad overrides (see --help)"):
        runs = _combinations(options.overrides) if options.multirun else [options.overrides]
        configs = [_compose(overrides) for overrides in runs]
        folders = _sweep_folders(configs) if options.multirun else [Path(configs[0].hydra.run.dir)]
    for config, folder in zip(configs, folders, strict=True):
        with _one_line_errors(parser, "cannot build the experiment"):
            experiment = _load_experiment(config, folder)
        if options.capture:
            callback = Capture()
            callback.experiment = experiment
            callback.on_setup()
        print(f"Writing to {experiment.folder_name}", flush=True)
        experiment.run()


def _parser() -> argparse.ArgumentParser:
    choices = [
        _listing("algorithms", algorithm_config_registry),
        _listing("models", [*(f"layers/{name}" for name in model_config_registry), "sequence"]),
        _listing("tasks, each of which needs its package", task_config_registry),
    ]
    parser = argparse.ArgumentParser(
        prog="python -m marlx.benchmarl",
        description="Runs a BenchMARL experiment, with marlx's models or BenchMARL's own.",
        epilog="\n\n".join([_NOTES, *choices]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="BenchMARL's overrides, of which algorithm and task are required",
    )
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="run each combination of values such as seed=0,1 in turn, in multirun/DATE/TIME",
    )
    parser.add_argument(
        "--capture", action="store_true", help="replay the updates with marlx.capture"
    )
    return parser


def _listing(title: str, names: Iterable[str]) -> str:
    return f"{title}:\n" + textwrap.indent(textwrap.fill(" ".join(sorted(names)), 88), "  ")


@contextmanager
def _one_line_errors(parser: argparse.ArgumentParser, stage: str) -> Iterator[None]:
    # BenchMARL checks few values itself, so a bad one may raise anything from torch or a task.
    try:
        yield
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        parser.exit(2, f"{parser.prog}: error: {stage}: {_summary(error)}\n")


def _summary(error: BaseException) -> str:
    """The messages of ``error`` and its causes on one line, without hydra's debugging details."""
    text = str(error)
    if isinstance(error, OverrideParseException) and error.override not in text:
        text = f"{error.override}: {text}"
    # hydra's "options" are names of schemas, and leave out the real tasks and models.
    for details in ("Available options", "Config search path:", "full_key:", "See https://"):
        text = text.partition(details)[0]
    text = " ".join(text.split()) or type(error).__name__
    cause = "" if error.__cause__ is None else _summary(error.__cause__)
    return text if cause in text else f"{text}: {cause}"


def _combinations(overrides: Sequence[str]) -> list[Sequence[str]]:
    """The overrides of each run of a sweep."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in OverridesParser.create().parse_overrides(list(overrides))
    ]
    return list(product(*choices))


def _compose(overrides: Sequence[str]) -> DictConfig:
    # Another experiment config than BenchMARL's has made its own choice of loggers.
    defaults = () if any(o.startswith("experiment=") for o in overrides) else _OFFLINE_DEFAULTS
    with initialize_config_dir(str(files("benchmarl") / "conf"), "run", version_base=None):
        return compose("config", [*defaults, *overrides], return_hydra_config=True)


def _sweep_folders(configs: Sequence[DictConfig]) -> list[Path]:
    root = Path(configs[0].hydra.sweep.dir)  # read once, since it holds the time
    for number, config in enumerate(configs):
        config.hydra.job.num = number
    return [root / str(config.hydra.sweep.subdir) for config in configs]


def _load_experiment(config: DictConfig, folder: Path) -> Experiment:
    """Builds the experiment, which saves in ``folder`` unless its config names another."""
    config.hydra.runtime.output_dir = str(folder.resolve())
    HydraConfig.instance().set_config(config)  # where BenchMARL looks for the folder
    if config.experiment.save_folder is not None:
        Path(config.experiment.save_folder).mkdir(parents=True, exist_ok=True)
    elif config.experiment.restore_file is None:
        folder.mkdir(parents=True, exist_ok=True)
    return load_experiment_from_hydra(config, task_name=config.hydra.runtime.choices.task)


if __name__ == "__main__":
    main()

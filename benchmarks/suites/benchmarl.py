"""BenchMARL's training phase on VMAS balance, at its default settings with own weights per agent.

The phase repeats one step hundreds of times, and that step is timed: sample a minibatch, compute
the losses, go backward, clip, and update with Adam. Only the model config differs.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from benchmarks.case import Case, Contender, Role, Run, Settings
from benchmarks.networks import Tensors
from benchmarks.problems.backends import benchmarl_runs_on
from benchmarks.suites import log_uniform

GROUP = "agents"
OURS, STOCK = "marlx.benchmarl", "benchmarl.models"


class Shape(NamedTuple):
    agents: int
    envs: int
    steps: int


SHAPES = [Shape(4, 10, 600)]


def random_shape(generator: random.Random) -> Shape:
    draw = partial(log_uniform, generator)
    return Shape(draw(2, 8), draw(4, 32), draw(32, 600))


def _experiment(package: str, task: str, shape: Shape, settings: Settings) -> Any:
    import benchmarl

    algorithm, model = (name.capitalize() for name in task.split(":"))
    algorithm_config = getattr(benchmarl.algorithms, f"{algorithm}Config").get_from_yaml()
    algorithm_config.share_param_critic = False
    model_config = getattr(import_module(package), f"{model}Config").get_from_yaml()
    balance = benchmarl.environments.VmasTask.BALANCE.get_from_yaml()
    balance.config["n_agents"] = shape.agents
    frames, device = shape.envs * shape.steps, str(settings.device)
    with TemporaryDirectory() as folder:
        config = dataclasses.replace(
            benchmarl.experiment.ExperimentConfig.get_from_yaml(),
            share_policy_params=False,
            on_policy_n_envs_per_worker=shape.envs,
            off_policy_n_envs_per_worker=shape.envs,
            on_policy_collected_frames_per_batch=frames,
            off_policy_collected_frames_per_batch=frames,
            off_policy_memory_size=frames,
            max_n_frames=frames,
            sampling_device=device,
            train_device=device,
            buffer_device=device,
            loggers=[],
            create_json=False,
            save_folder=folder,
        )
        return benchmarl.experiment.Experiment(balance, algorithm_config, model_config, 0, config)


def _training_step(experiment: Any, batch: Any) -> Callable[[], Tensors]:
    """Fills the buffer as BenchMARL's collection loop does."""
    batch = batch.exclude(*experiment._get_excluded_keys(GROUP)).clone()
    batch = experiment.algorithm.process_batch(GROUP, batch)
    buffer = experiment.replay_buffers[GROUP]
    buffer.extend(batch if experiment.algorithm.has_rnn else batch.reshape(-1))

    def step() -> Tensors:
        logged = experiment._optimizer_loop(GROUP)
        return [logged[key] for key in sorted(logged.keys()) if key.startswith("grad_norm")]

    return step


def _case(task: str, shape: Shape, settings: Settings) -> Case:
    make = partial(_experiment, task=task, shape=shape, settings=settings)

    @cache
    def collected() -> Any:
        return next(iter(make(OURS).collector))

    def step(package: str) -> Callable[[], Tensors]:
        batch = collected()
        if package == STOCK:  # Its collector drops the recurrent states.
            batch = batch.exclude(*(key for key in batch.keys(True, True) if "hidden" in key[-1]))
        return _training_step(make(package), batch)

    # Minibatches and noise are drawn, so the peer's step from the same seed is the reference.
    @cache
    def expected() -> Tensors:
        reference = step(STOCK)
        torch.manual_seed(0)
        return reference()

    def prepare(package: str) -> Run:
        return Run(step(package), expected())

    contenders = [
        Contender(OURS, Role.OURS, partial(prepare, OURS)),
        Contender("benchmarl", Role.PEER, partial(prepare, STOCK)),
    ]
    return Case(task, contenders, needs_grad=True)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if not benchmarl_runs_on(settings):
        raise SystemExit("The benchmarl suite needs BenchMARL and --dtype float32.")
    for task in ("mappo:mlp", "masac:mlp", "mappo:lstm", "mappo:gru"):
        yield _case(task, shape, settings)

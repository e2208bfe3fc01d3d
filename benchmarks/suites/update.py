"""One whole training update on torchrl's losses. Only the MultiAgentMLP class differs."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import LossModule, SACLoss, SoftUpdate

from benchmarks import networks
from benchmarks.case import Case, Settings
from benchmarks.networks import Tensors
from benchmarks.problems import losses
from benchmarks.problems.layout import Sharing
from benchmarks.problems.mlp import Shape
from benchmarks.suites import log_uniform

# VMAS balance: 16 observations and 2 actions per agent.
SHAPES = [Shape(4, rows, 16, 256, 2) for rows in (128, 400, 4096)]


def random_shape(generator: random.Random) -> Shape:
    draw = partial(log_uniform, generator)
    return Shape(draw(2, 8), draw(32, 2048), draw(8, 64), draw(64, 256), draw(1, 8))


def _update(loss: LossModule, batch: TensorDict) -> Callable[[], Tensors]:
    parameters = networks.sorted_parameters(loss)
    optimizer = torch.optim.Adam(parameters, lr=5e-5, fused=True)
    targets = SoftUpdate(loss, tau=losses.TAU) if isinstance(loss, SACLoss) else None

    def update() -> Tensors:
        terms = losses.backward(loss, batch)
        nn.utils.clip_grad_norm_(parameters, 5.0)
        optimizer.step()
        if targets is not None:
            targets.step()
        return [*terms, *losses.take_gradients(parameters)]

    return update


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if settings.autocast:
        raise SystemExit("The update suite does not run under autocast: give another --dtype.")
    problem = losses.Problem(shape, settings, Sharing.CENTRALIZED)
    yield Case("masac", problem.contenders(losses.sac, _update), needs_grad=True)
    yield Case("mappo", problem.contenders(losses.ppo, _update), needs_grad=True)

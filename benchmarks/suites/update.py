"""One whole training update: a torchrl loss, clipping, Adam and the target networks."""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss, LossModule, SoftUpdate

import marlx
from benchmarks import networks
from benchmarks.case import Case, Contender, Role, Run, Settings
from benchmarks.networks import Tensors
from benchmarks.problems import losses
from benchmarks.problems.backends import jax_runs_on
from benchmarks.problems.layout import Sharing
from benchmarks.problems.mlp import Shape
from benchmarks.suites import log_uniform

# VMAS balance has 16 observations and 2 actions per agent. The second is `marlx train mappo`'s.
SHAPES = [
    Shape(agents, rows, 16, width, 2)
    for agents, rows, width in (
        (4, 128, 64),
        (3, 600, 128),
        (4, 128, 256),
        (4, 4096, 64),
        (4, 1024, 256),
    )
]
ALGORITHMS = {"mappo": losses.ppo, "masac": losses.sac, "qmix": losses.qmix}
_CALLS_UNTIL_COMPILED = 8


def random_shape(generator: random.Random) -> Shape:
    draw = partial(log_uniform, generator)
    return Shape(draw(2, 8), draw(32, 2048), draw(8, 64), draw(64, 256), draw(1, 8))


def _update(loss: LossModule, batch: TensorDict, wrap: Any = None) -> Callable[[], Tensors]:
    """The call returns the loss, Adam's first moments and the weights."""
    parameters = networks.sorted_parameters(loss)
    optimizer = torch.optim.Adam(parameters, losses.LEARNING_RATE, fused=True)
    targets = None if isinstance(loss, ClipPPOLoss) else SoftUpdate(loss, tau=losses.TAU)

    def update(minibatch: TensorDict) -> torch.Tensor:
        optimizer.zero_grad()
        total = torch.stack([*losses.backward(loss, minibatch)]).sum()
        nn.utils.clip_grad_norm_(parameters, losses.MAX_NORM)
        optimizer.step()
        if targets is not None:
            targets.step()
        return total

    wrapped = update if wrap is None else wrap(update)
    if wrap is not None:
        start = [(t, t.detach().clone()) for t in (*parameters, *loss.buffers())]
        for _ in range(_CALLS_UNTIL_COMPILED):
            wrapped(batch)
        for tensor, values in start:
            tensor.detach().copy_(values)
        for state in optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
    kept: list[torch.Tensor] = []

    def call() -> Tensors:
        total = wrapped(batch)
        kept[:] = kept or [*(optimizer.state[p]["exp_avg"] for p in parameters), *parameters]
        return [total, *kept]

    return call


def _contenders(name: str, problem: losses.Problem) -> Iterator[Contender]:
    algorithm, settings = ALGORITHMS[name], problem.settings
    expected = cache(partial(problem.expected, algorithm, _update))

    def in_torch(cls: type[nn.Module], wrap: Any = None) -> Run:
        run = problem.run(algorithm, partial(_update, wrap=wrap), cls, expected)
        return run._replace(replays=wrap is not None)

    def in_jax() -> Run:
        from benchmarks.problems import jax_updates

        loss = problem.loss(algorithm, losses.PEER, settings.dtype)
        parameters: Any = dict(sorted(loss.named_parameters()))
        return jax_updates.run(name, parameters, problem.batch, expected(), settings)

    def compiled(update: Callable[..., Any]) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(update, options={"fallback_random": True})

    yield Contender("marlx.capture", Role.OURS, partial(in_torch, losses.OURS, marlx.capture))
    yield Contender("marlx.torchrl", Role.OURS, partial(in_torch, losses.OURS))
    yield Contender("torchrl", Role.PEER, partial(in_torch, losses.PEER))
    yield Contender("torchrl+compile", Role.PEER, partial(in_torch, losses.PEER, compiled))
    if jax_runs_on(settings):
        yield Contender("jax", Role.PEER, in_jax)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if settings.autocast:
        raise SystemExit("The update suite does not run under autocast: give another --dtype.")
    problem = losses.Problem(shape, settings, Sharing.CENTRALIZED)
    for name in ALGORITHMS:
        yield Case(name, list(_contenders(name, problem)), needs_grad=True)

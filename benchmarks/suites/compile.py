"""Unchanged MLP code under `torch.compile`: the marlx backend against Inductor and eager."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from benchmarks import networks
from benchmarks.case import Case, Settings
from benchmarks.networks import Network, TorchNetwork
from benchmarks.problems.backends import BACKENDS, Wrap
from benchmarks.problems.mlp import Problem, Shape, baddbmm, torchrl_mlp
from benchmarks.suites import mlp

SHAPES, random_shape = mlp.SHAPES, mlp.random_shape

# Dynamo traces a loop's networks one by one, which takes minutes for a large team.
LOOP_AGENTS = 8


def _baddbmm(problem: Problem, wrap: Wrap) -> Network:
    return baddbmm(problem).wrapped(wrap)


def _loop(problem: Problem, wrap: Wrap) -> Network:
    device, dtype, place = problem.settings.device, problem.settings.dtype, problem.settings.place
    members = [deepcopy(member).to(device, dtype) for member in problem.members]
    parameters = [p for member in members for p in networks.sorted_parameters(member)]

    def loop(x: Tensor) -> Tensor:
        return torch.stack([member(x[:, agent]) for agent, member in enumerate(members)], 1)

    model, x = wrap(loop), place(problem.x)
    return TorchNetwork(lambda: (model(x),), parameters, weight_layout=networks.per_agent)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    problem = Problem(shape, settings)
    programs: dict[str, Callable[..., Network]] = {"vmap": torchrl_mlp, "baddbmm": _baddbmm}
    if shape.agents <= LOOP_AGENTS:
        programs["loop"] = _loop
    for program, build in programs.items():
        entries = [problem.entry(name, role, partial(build, wrap=w)) for name, role, w in BACKENDS]
        yield from networks.both_passes(entries, settings, problem.flops, f"{program}:")

"""`marlx.stack` and `marlx.accelerate` against `marlx.nn`, and an ensemble against vmap."""

import copy
from collections.abc import Iterator

import torch
import torchrl.modules
from torch import Tensor, nn

import marlx
from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.networks import Network, TorchNetwork
from benchmarks.problems.activations import ACTIVATIONS
from benchmarks.problems.layout import agents_first
from benchmarks.problems.mlp import Problem, Shape, marlx_nn, marlx_stack, multi_agent_mlp
from benchmarks.suites import mlp

SHAPES = [
    Shape(4, 1, 18, 64, 4),
    Shape(4, 128, 18, 256, 4),
    Shape(10, 256, 23, 256, 1),
    Shape(32, 256, 32, 64, 8),
]
random_shape = mlp.random_shape


def _normed_critic(shape: Shape, activation: str) -> nn.Module:
    _, _, inputs, hidden, outputs = shape
    module = ACTIVATIONS[activation].module
    blocks = [(nn.Linear(n, hidden), nn.LayerNorm(hidden), module()) for n in (inputs, hidden)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(hidden, outputs))


def _accelerate(problem: Problem) -> Network:
    stock = multi_agent_mlp(torchrl.modules.MultiAgentMLP, problem.shape)
    return problem.network(marlx.accelerate(stock))


def _vmap(problem: Problem) -> Network:
    member = copy.deepcopy(problem.members[0]).to("meta")
    names = sorted(name for name, _ in member.named_parameters())
    weights = [problem.settings.place(weight).requires_grad_() for weight in problem.weights]
    state, x = (
        dict(zip(names, weights, strict=True)),
        problem.settings.place(*agents_first(problem.x)),
    )

    @torch.vmap
    def ensemble(state: dict[str, Tensor], x: Tensor) -> Tensor:
        return torch.func.functional_call(member, state, (x,))

    return TorchNetwork(lambda: (ensemble(state, x),), weights, agents_first)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    plain = Problem(shape, settings)
    entries = [
        plain.entry("stack", Role.OURS, marlx_stack),
        plain.entry("accelerate", Role.OURS, _accelerate),
        plain.entry("marlx.nn", Role.PEER, marlx_nn),
    ]
    yield from networks.both_passes(entries, settings, plain.flops, "mlp:")
    normed = Problem(shape, settings, activation="mish", member=_normed_critic)
    entries = [
        normed.entry("stack", Role.OURS, marlx_stack),
        normed.entry("vmap", Role.PEER, _vmap),
    ]
    yield from networks.both_passes(entries, settings, normed.flops, "layernorm:")

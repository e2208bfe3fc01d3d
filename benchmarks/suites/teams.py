"""Mixed sizes, partial sharing and absent agents, against the plain stack and a Python loop."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import marlx.nn
from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.networks import Entry, Network, Tensors, TorchNetwork
from benchmarks.problems import mlp
from benchmarks.problems.recurrent import Shape
from benchmarks.suites import _recurrent

# The MLP takes rows x steps as its batch.
SHAPES = [Shape(6, 60, 1, 30, 128), Shape(6, 8, 50, 30, 128), Shape(32, 16, 16, 32, 64)]
random_shape = _recurrent.random_shape

MLP_OUTPUTS = 8
ABSENT_PROBABILITY = 0.25


class Team:
    """A network with one feature ("sizes", "sharing", "absent") or none, on x [R, T, A, I]."""

    def __init__(self, kind: str, feature: str | None, shape: Shape, settings: Settings) -> None:
        agents, rows, steps, inputs, hidden = shape
        self.kind, self.feature, self.shape, self.settings = kind, feature, shape, settings
        self.outputs = MLP_OUTPUTS if kind == "mlp" else hidden
        self.sets = [agent // 2 if feature == "sharing" else agent for agent in range(agents)]
        thirds = [3 - agent % 3 if feature == "sizes" else 3 for agent in range(agents)]
        self.in_sizes = [max(1, inputs * third // 3) for third in thirds]
        self.active = None
        if feature == "absent":
            self.active = torch.rand(rows, steps, agents) >= ABSENT_PROBABILITY
        self.x = networks.exact(torch.randn(rows, steps, agents, inputs), settings)
        self.members = [
            networks.exact_module(self._member(inputs), settings) for _ in set(self.sets)
        ]
        self.weights = networks.stacked([networks.sorted_parameters(m) for m in self.members])
        self.reference = networks.oracle(self._reference)

    def _member(self, inputs: int) -> nn.Module:
        if self.kind == "mlp":
            return mlp.plain_mlp(mlp.Shape(1, 1, inputs, self.shape.hidden, self.outputs))
        if self.active is None:
            return nn.LSTM(inputs, self.shape.hidden, batch_first=True)
        return nn.LSTMCell(inputs, self.shape.hidden)

    def _reference(self) -> networks.Reference:
        """The members have the padded size, and get zeros for padding."""
        real = torch.arange(self.shape.inputs) < torch.tensor(self.in_sizes)[:, None]
        outputs = self._loop(self.members, (self.x * real).unbind(2), self.active)
        return networks.reference_of(torch.stack(outputs, 2), self.members, self.settings)

    def _loop(
        self, members: Sequence[nn.Module], xs: Tensors, active: Tensor | None
    ) -> list[Tensor]:
        return [
            _run_member(members[index], x, None if active is None else active[:, :, agent, None])
            for agent, (index, x) in enumerate(zip(self.sets, xs, strict=True))
        ]

    def marlx_nn(self) -> Network:
        agents, _, _, inputs, hidden = self.shape
        place = self.settings.place
        sizes = self.in_sizes if self.feature == "sizes" else inputs
        sharing = self.sets if self.feature == "sharing" else False
        x, active = place(self.x), None if self.active is None else place(self.active)
        module: nn.Module
        if self.kind == "mlp":
            module = marlx.nn.MLP(
                agents, sizes, self.outputs, (hidden, hidden), share_params=sharing
            )
        else:
            module = marlx.nn.LSTM(agents, sizes, hidden, share_params=sharing)
        module.to(self.settings.device, self.settings.dtype)
        parameters = networks.load(module, self.weights)
        if self.kind == "mlp":
            return TorchNetwork(lambda: (module(x, active=active),), parameters)
        return TorchNetwork(lambda: module(x, active=active)[:1], parameters)

    def python_loop(self) -> Network:
        """Ordinary modules of each agent's real size, each with a tensor of its own."""
        device, dtype, place = self.settings.device, self.settings.dtype, self.settings.place
        members = [self._member(n).to(device, dtype) for n in self.in_sizes[: len(self.members)]]
        parameters = [p for member in members for p in networks.sorted_parameters(member)]

        def unpadded(stacks: Tensors) -> Tensors:
            pairs = zip(networks.per_agent(stacks), parameters, strict=True)
            return [padded[..., : parameter.shape[-1]] for padded, parameter in pairs]

        networks.load(
            nn.ModuleDict({f"{i:06}": m for i, m in enumerate(members)}), unpadded(self.weights)
        )
        xs = [place(self.x[:, :, agent, :size]) for agent, size in enumerate(self.in_sizes)]
        active = None if self.active is None else place(self.active)
        forward = partial(self._loop, members, xs, active)
        return TorchNetwork(forward, parameters, lambda output: output.unbind(2), unpadded)


def _run_member(member: Any, x: Tensor, active: Tensor | None) -> Tensor:
    """x [R, T, I], active [R, T, 1]."""
    if active is None:
        return member(x)[0] if isinstance(member, nn.LSTM) else member(x)
    if not isinstance(member, nn.LSTMCell):
        return member(x) * active
    h = c = x.new_zeros(len(x), member.hidden_size)
    steps = []
    for x_now, present in zip(x.unbind(1), active.unbind(1), strict=True):
        new_h, new_c = member(x_now, (h, c))
        h, c = new_h.where(present, h), new_c.where(present, c)
        steps.append(new_h)
    return torch.stack(steps, 1) * active


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    for kind in ("mlp", "lstm"):
        plain = Team(kind, None, shape, settings)
        for feature in ("sizes", "sharing", "absent"):
            team = Team(kind, feature, shape, settings)
            entries = [
                Entry("marlx.nn", Role.OURS, team.marlx_nn, team.reference),
                Entry("plain", Role.OTHER, plain.marlx_nn, plain.reference),
                Entry("loop", Role.PEER, team.python_loop, team.reference),
            ]
            yield from networks.both_passes(entries, settings, prefix=f"{kind}:{feature}:")

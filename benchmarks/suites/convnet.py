"""`marlx.torchrl.MultiAgentConvNet` against torch's ways: three convolutions, each with an ELU."""

import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torchrl.modules
from torch import Tensor, nn
from torch.nn import functional as F

import marlx.torchrl
from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.networks import Entry, Network, Reference, Tensors, TorchNetwork
from benchmarks.problems.layout import unstacked
from benchmarks.suites import log_uniform

LAYERS = 3


class Shape(NamedTuple):
    agents: int
    rows: int
    channels: int
    side: int
    width: int
    kernel: int
    stride: int


# torchrl's default layers on pixels, and BenchMARL's on a grid world.
SHAPES = [
    Shape(4, 1, 3, 64, 32, 5, 2),
    Shape(4, 16, 3, 32, 32, 5, 2),
    Shape(4, 128, 3, 32, 32, 5, 2),
    Shape(2, 32, 4, 84, 32, 5, 2),
    Shape(4, 10, 3, 11, 32, 3, 1),
    Shape(4, 400, 3, 11, 32, 3, 1),
    Shape(16, 32, 5, 13, 16, 3, 1),
    Shape(6, 128, 8, 7, 32, 3, 1),
    Shape(4, 32, 3, 88, 16, 5, 2),
]


def random_shape(generator: random.Random) -> Shape:
    draw = partial(log_uniform, generator)
    agents = draw(2, 16)
    side, kernel, stride = generator.choice([(draw(29, 88), 5, 2), (draw(7, 15), 3, 1)])
    return Shape(agents, draw(1, 512 // agents), draw(1, 8), side, draw(8, 64), kernel, stride)


def _cases(shape: Shape, settings: Settings, shared: bool) -> Iterator[Case]:
    agents, rows, channels, side, width, kernel, stride = shape
    layers = {"num_cells": [width] * LAYERS, "kernel_sizes": kernel, "strides": stride}
    members = [
        networks.exact_module(torchrl.modules.ConvNet(channels, **layers), settings)
        for _ in range(1 if shared else agents)
    ]
    x = networks.exact(torch.randn(rows, agents, channels, side, side), settings)

    layout = unstacked if shared else list

    @networks.oracle
    def reference() -> Reference:
        outputs = [members[agent % len(members)](x[:, agent]) for agent in range(agents)]
        return networks.reference_of(torch.stack(outputs, 1), members, settings)

    def build(cls: type[nn.Module]) -> Network:
        net = cls(agents, False, shared, in_features=channels, **layers)
        net.to(settings.device, settings.dtype)
        weights = layout(networks.stacked([networks.sorted_parameters(m) for m in members]))
        images = settings.place(x)
        parameters = networks.load(net, weights)
        return TorchNetwork(lambda: (net(images),), parameters, weight_layout=layout)

    entries = [
        Entry(name, role, partial(build, package.MultiAgentConvNet), reference)
        for name, role, package in (
            ("marlx.torchrl", Role.OURS, marlx.torchrl),
            ("torchrl", Role.PEER, torchrl.modules),
        )
    ]

    def by_hand(is_grouped: bool, memory_format: torch.memory_format) -> Network:
        """One call for each layer, or one for each layer and agent."""
        own = networks.stacked([networks.sorted_parameters(m) for m in members])
        sets, images = (1, x.flatten(0, 1)) if shared else (agents, x.flatten(1, 2))
        inputs = [images] if is_grouped else x.unbind(1)
        inputs = [settings.place(part).contiguous(memory_format=memory_format) for part in inputs]

        def weight_layout(stacks: Tensors) -> Tensors:
            return [w.flatten(0, 1) for w in stacks] if is_grouped else networks.per_agent(stacks)

        weights = [settings.place(weight) for weight in weight_layout(own)]
        weights[1::2] = [w.contiguous(memory_format=memory_format) for w in weights[1::2]]

        def one(images: Tensor, first: int) -> Tensor:
            for index in range(first, first + 2 * LAYERS, 2):
                groups = sets if is_grouped else 1
                images = F.elu(
                    F.conv2d(images, weights[index + 1], weights[index], stride, 0, 1, groups)
                )
            return images.flatten(1)

        def output_layout(y: Tensor) -> Tensors:
            return [y.reshape(len(images), -1)] if is_grouped else y.unbind(1)

        return TorchNetwork(
            lambda: [one(part, 2 * LAYERS * (i % sets)) for i, part in enumerate(inputs)],
            [weight.requires_grad_() for weight in weights],
            output_layout,
            weight_layout,
        )

    for name, is_grouped in (("grouped", True), ("loop", False)):
        for suffix, memory_format in (
            ("", torch.contiguous_format),
            ("-nhwc", torch.channels_last),
        ):
            way = partial(by_hand, is_grouped, memory_format)
            entries.append(Entry(name + suffix, Role.PEER, way, reference))
    return networks.both_passes(entries, settings, prefix="shared:" if shared else "")


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    least = 1 + (shape.kernel - 1) * sum(shape.stride**layer for layer in range(LAYERS))
    if shape.side < least:
        raise SystemExit(f"The convnet suite needs a side of at least {least}, got {shape}.")
    yield from _cases(shape, settings, shared=False)
    yield from _cases(shape, settings, shared=True)

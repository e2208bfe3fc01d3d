"""Draws the cases of a seed. A longer sweep starts with the cases of a shorter one."""

import random
from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from benchmarks.problems import mlp, recurrent
from benchmarks.problems.activations import ACTIVATIONS
from benchmarks.problems.layout import Sharing
from benchmarks.suites import log_uniform
from benchmarks.sweep.draws import Draw

MAX_SECONDS, MAX_BYTES = 2.0, 2e9
# Dynamo unrolls a time loop, and Inductor takes seconds to compile each step.
MAX_COMPILED_STEPS = 8
MAX_ACTIONS = 16

# Each with its odds.
FAMILIES = {"mlp": 3, "lstm": 1, "gru": 1}
MLP_INTERFACES = dict.fromkeys(
    ("functional", "nn", "drop-in", "vmap", "sac", "ppo", "stack", "compile"), 1
)
# torchrl's losses have no recurrent class to swap, and a stack of nn.LSTMs has no resets.
RECURRENT_INTERFACES = {"functional": 2, "nn": 3, "drop-in": 2, "vmap": 2, "compile": 1}
DTYPES = {"float32": 14, "float64": 2, "bfloat16": 2, "float16": 1, "autocast": 1}
# In half precision their log-probabilities are too coarse to check one side against the other.
LOSS_DTYPES = {"float32": 7, "float64": 1}

Choice = TypeVar("Choice")


def draw_cases(count: int, seed: int) -> list[Draw]:
    generator = random.Random(seed)
    return [_draw(number, generator) for number in range(count)]


def _draw(number: int, generator: random.Random) -> Draw:
    def pick(odds: Mapping[Choice, int]) -> Choice:
        return generator.choices(list(odds), list(odds.values()))[0]

    family = pick(FAMILIES)
    interface = pick(MLP_INTERFACES if family == "mlp" else RECURRENT_INTERFACES)
    in_loss = interface in ("sac", "ppo")
    sharing = generator.choice([s for s in Sharing if not (interface == "stack" and s.shared)])
    activation = generator.choice(list(ACTIVATIONS)) if family == "mlp" else None
    dtype, threads = pick(LOSS_DTYPES if in_loss else DTYPES), generator.choice((1, 2))
    backward = in_loss or generator.random() < 0.5
    # Only the sizes are drawn again, so that the caps do not change the odds of the rest.
    while True:
        shape = _shape(family, interface, generator)
        draw = Draw(number, family, interface, sharing, activation, dtype, threads, backward, shape)
        seconds, held = draw.estimate()
        if seconds <= MAX_SECONDS and held <= MAX_BYTES:
            return draw


def _shape(family: str, interface: str, generator: random.Random) -> mlp.Shape | recurrent.Shape:
    size = partial(log_uniform, generator)
    agents, rows, inputs, hidden = size(1, 512), size(1, 65_536), size(8, 1024), size(8, 1024)
    if family == "mlp":
        outputs = size(1, MAX_ACTIONS if interface in ("sac", "ppo") else 1024)
        return mlp.Shape(agents, rows, inputs, hidden, outputs)
    steps = size(1, MAX_COMPILED_STEPS if interface == "compile" else 1000)
    return recurrent.Shape(agents, rows, steps, inputs, hidden)

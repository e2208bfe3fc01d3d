"""For the suites that compare marlx with itself: one step is an MLP, more are an LSTM and a GRU."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.case import Role, Settings
from benchmarks.networks import Entry, Network
from benchmarks.problems import mlp, recurrent, recurrent_peers
from benchmarks.problems.cells import CELLS
from benchmarks.problems.programs import Program
from benchmarks.problems.recurrent import Shape

MLP_OUTPUTS = 4


class Job(NamedTuple):
    name: str
    problem: Callable[[Shape, Settings], Any]
    marlx_nn: Callable[[Any], Network]
    baddbmm: Callable[[Any], Program]

    def torch(self, problem: Any) -> Network:
        """The layout in which torch's half-precision forward pass is several times as fast."""
        return self.baddbmm(problem).transposed()

    def marlx_entry(self, name: str, role: Role, shape: Shape, settings: Settings) -> Entry:
        return self.problem(shape, settings).entry(name, role, self.marlx_nn)


def _mlp(shape: Shape, settings: Settings) -> mlp.Problem:
    agents, rows, _, inputs, hidden = shape
    return mlp.Problem(mlp.Shape(agents, rows, inputs, hidden, MLP_OUTPUTS), settings)


def jobs_of(shape: Shape) -> list[Job]:
    if shape.steps == 1:
        return [Job("mlp", _mlp, mlp.marlx_nn, mlp.baddbmm)]
    return [
        Job(name, partial(recurrent.Problem, cell), recurrent.marlx_nn, recurrent_peers.baddbmm)
        for name, cell in CELLS.items()
    ]

"""BenchMARL's unchanged LSTM under `torch.compile`: the marlx backend against Inductor."""

from collections.abc import Iterator
from functools import partial

from benchmarks import networks
from benchmarks.case import Case, Settings
from benchmarks.problems.backends import BACKENDS, benchmarl_runs_on
from benchmarks.problems.cells import LSTM
from benchmarks.problems.recurrent import Problem, Shape
from benchmarks.problems.recurrent_peers import benchmarl
from benchmarks.suites import _recurrent

# Inductor compiles every unrolled step: it takes minutes for 100 of them, so 600 are left out.
SHAPES = [shape for shape in _recurrent.SHAPES if shape.steps <= 100]
random_shape = _recurrent.random_shape


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if not benchmarl_runs_on(settings):
        raise SystemExit("compile_lstm needs BenchMARL, and --dtype float32")
    problem = Problem(LSTM, shape, settings)
    entries = [
        problem.entry(name, role, partial(benchmarl, wrap=wrap)) for name, role, wrap in BACKENDS
    ]
    return networks.both_passes(entries, settings, problem.flops)

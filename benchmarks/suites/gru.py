"""A GRU layer with resets."""

from functools import partial

from benchmarks.problems.cells import GRU
from benchmarks.suites import _recurrent

SHAPES, random_shape = _recurrent.SHAPES, _recurrent.random_shape
cases = partial(_recurrent.cases, GRU)

"""An LSTM layer with resets."""

from functools import partial

from benchmarks.problems.cells import LSTM
from benchmarks.suites import _recurrent

SHAPES, random_shape = _recurrent.SHAPES, _recurrent.random_shape
cases = partial(_recurrent.cases, LSTM)

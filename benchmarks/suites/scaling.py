"""marlx's time and memory with ten times the agents, the rows or the steps."""

from collections.abc import Iterator

from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.problems.recurrent import Shape
from benchmarks.suites import _recurrent
from benchmarks.suites._jobs import jobs_of

FACTOR = 10
# Large enough that the fixed cost of a call does not flatter the ratio.
SHAPES = [
    Shape(4, 128, 1, 18, 64),
    Shape(2, 128, 1, 18, 256),
    Shape(4, 512, 1, 18, 256),
    Shape(2, 1, 50, 18, 128),
    Shape(4, 16, 16, 18, 128),
]
random_shape = _recurrent.random_shape


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    for job in jobs_of(shape):
        entries = [job.marlx_entry("marlx.nn", Role.OURS, shape, settings)]
        for size in ("agents", "rows", "steps")[: 2 if shape.steps == 1 else 3]:
            larger = shape._replace(**{size: FACTOR * getattr(shape, size)})
            entries.append(job.marlx_entry(f"{FACTOR}x {size}", Role.OTHER, larger, settings))
        yield from networks.both_passes(entries, settings, prefix=f"{job.name}:")

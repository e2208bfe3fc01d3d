"""marlx on all threads against marlx on one, on compute-bound calls above a millisecond."""

from collections.abc import Iterator

from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.problems.recurrent import Shape
from benchmarks.suites import _recurrent
from benchmarks.suites._jobs import jobs_of

SHAPES = [
    Shape(1, 2048, 1, 18, 256),
    Shape(2, 512, 1, 18, 256),
    Shape(3, 400, 1, 18, 256),
    Shape(4, 2048, 1, 18, 256),
    Shape(4, 64, 1, 128, 1024),
    Shape(33, 256, 1, 32, 64),
    Shape(256, 32, 1, 32, 64),
    Shape(1, 128, 32, 18, 128),
    Shape(3, 40, 25, 18, 128),
    Shape(32, 16, 16, 32, 64),
    Shape(2, 1, 600, 18, 128),
]
random_shape = _recurrent.random_shape


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    for job in jobs_of(shape):
        problem = job.problem(shape, settings)
        ours = problem.entry("marlx.nn", Role.OURS, job.marlx_nn)
        alone = ours._replace(
            name="one thread", role=Role.OTHER, settings=settings._replace(threads=1)
        )
        yield from networks.both_passes([ours, alone], settings, problem.flops, f"{job.name}:")

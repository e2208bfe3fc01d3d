"""How much denormal inputs and denormal gradients slow marlx down, and how much torch."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.networks import Entry, Reference
from benchmarks.problems.recurrent import Shape
from benchmarks.suites import _recurrent
from benchmarks.suites._jobs import jobs_of

SHAPES = [Shape(4, 1, 1, 128, 128), Shape(4, 128, 1, 128, 128), Shape(4, 16, 16, 64, 64)]
random_shape = _recurrent.random_shape


def _scaled_gradients(entry: Entry, scale: float, backward: bool) -> Reference:
    reference = entry.reference(backward)
    gradients = [scale * gradient for gradient in reference.gradients]
    return reference._replace(grad_output=scale * reference.grad_output, gradients=gradients)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    scale = torch.finfo(settings.precision).smallest_normal / 8
    for job in jobs_of(shape):
        problem, faint = job.problem(shape, settings), job.problem(shape, settings)
        faint.x = networks.exact(scale * faint.x, settings)
        for side, build in (("marlx", job.marlx_nn), ("torch", job.torch)):
            normal = problem.entry("normal", Role.OURS, build)
            inputs = faint.entry("denormal inputs", Role.OTHER, build)
            gradients = normal._replace(
                name="denormal gradients",
                role=Role.OTHER,
                reference=partial(_scaled_gradients, normal, scale),
            )
            passes = partial(
                networks.both_passes,
                settings=settings,
                flops=problem.flops,
                prefix=f"{job.name}:{side}:",
            )
            forward, _ = passes([normal, inputs])
            _, backward = passes([normal, inputs, gradients])
            yield from (forward, backward)

"""marlx in bfloat16, by parameters and by autocast, against its float32 and torch's bfloat16."""

from collections.abc import Iterator

import torch

from benchmarks import networks
from benchmarks.case import Case, Role, Settings, settings_of
from benchmarks.problems.recurrent import Shape
from benchmarks.suites import _recurrent
from benchmarks.suites._jobs import jobs_of

# Small, since torch's side takes a second per GFLOP or so on a CPU without bfloat16 instructions.
SHAPES = [
    Shape(4, 1, 1, 18, 256),
    Shape(4, 128, 1, 18, 256),
    Shape(4, 512, 1, 18, 256),
    Shape(2, 1, 32, 18, 256),
    Shape(2, 32, 4, 18, 256),
]
random_shape = _recurrent.random_shape


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if (settings.precision, settings.tf32) != (torch.float32, False):
        raise SystemExit("The bfloat16 suite sets the dtypes itself: leave out --dtype and --tf32.")
    half, mixed = (
        settings_of(settings.device, dtype, settings.threads) for dtype in ("bfloat16", "autocast")
    )
    for job in jobs_of(shape):
        problem = job.problem(shape, half)
        entries = [
            problem.entry("bfloat16", Role.OURS, job.marlx_nn),
            job.marlx_entry("autocast", Role.OURS, shape, mixed),
            job.marlx_entry("float32", Role.OTHER, shape, settings),
            problem.entry("torch", Role.PEER, job.torch),
            problem.entry("baddbmm", Role.PEER, job.baddbmm),  # Its backward pass is the faster.
        ]
        yield from networks.both_passes(entries, settings, problem.flops, f"{job.name}:")

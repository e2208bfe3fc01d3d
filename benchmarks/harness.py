"""Checks, times and weighs the contenders of one case."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch

from benchmarks.case import Case, Role, Run, Settings
from benchmarks.cores import own_core, threads_of
from benchmarks.memory import peak_bytes
from benchmarks.timing import interleaved, race, spread

# Relative to a tensor's largest value. Each is too tight for the next lower precision to pass.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-1}
# Above this, something else was running, and a brief measurement is made once more.
CALM_SPREAD = 0.25


class WrongResult(Exception):
    """A contender disagrees with the reference, so its time means nothing."""


@dataclass
class Measurement:
    name: str
    role: Role
    seconds: float
    samples: list[float]
    error: float
    first_call_seconds: float  # Compiling included.
    peak_bytes: int | None  # None when it allocates outside torch, or replays a CUDA graph.
    replays: bool = False


@dataclass
class Result:
    suite: str
    shape: str
    task: str
    flops: int | None
    measurements: list[Measurement]


def measure(
    case: Case, settings: Settings, rounds: int, peers: Sequence[str] | None = None
) -> list[Measurement]:
    """Our contenders and the named peers (all by default), in one interleaved run."""
    contenders = [
        c for c in case.contenders if c.role is Role.OURS or peers is None or c.name in peers
    ]
    with torch.set_grad_enabled(case.needs_grad):
        # The peers first: compiling patches nn.Module, after which a stack has to warm up again.
        runs, checks = {}, {}
        for name, _, prepare in sorted(contenders, key=lambda c: c.role is Role.OURS):
            runs[name] = prepare()
            checks[name] = check(name, runs[name], settings)
        samples = interleaved(runs, rounds, settings)
        peaks = {}
        for name, run in runs.items():
            with threads_of(run.settings or settings):
                peaks[name] = peak_bytes(run.call, settings.device)
    return [
        Measurement(
            *(name, role, median(samples[name]), samples[name], *checks[name]),
            peak_bytes=peaks[name] or None,
            replays=runs[name].replays,
        )
        for name, role, _ in contenders
    ]


def measure_briefly(case: Case, settings: Settings, rounds: int) -> list[Measurement]:
    """As `measure`, but slow peers and long calls get fewer rounds, and nothing is weighed."""
    with torch.set_grad_enabled(case.needs_grad):
        runs = {contender.name: contender.prepare() for contender in case.contenders}
        checks = {name: check(name, run, settings) for name, run in runs.items()}
        peers = {name for name, role, _ in case.contenders if role is Role.PEER}
        calls = {name: run.call for name, run in runs.items()}
        with own_core(settings):
            samples = race(calls, peers, rounds, settings)
            if spread(*samples.values()) > CALM_SPREAD:
                again = race(calls, peers, rounds, settings)
                samples = min(samples, again, key=lambda tried: spread(*tried.values()))
    return [
        Measurement(name, role, median(samples[name]), samples[name], *checks[name], None)
        for name, role, _ in case.contenders
    ]


def check(name: str, run: Run, settings: Settings) -> tuple[float, float]:
    """The first call's largest relative error, if that is within the tolerance, and its time."""
    settings = run.settings or settings
    tolerance = TOLERANCES[torch.float16 if settings.tf32 else settings.precision] * run.leeway
    torch.manual_seed(0)
    with threads_of(settings):
        start, results = time.perf_counter(), run.call()
        seconds, largest = time.perf_counter() - start, 0.0
    for index, (array, expected) in enumerate(zip(results, run.expected, strict=True)):
        got = array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
        # Under autocast some peers stay in float32, as every contender's gradients do.
        if got.shape != expected.shape or got.dtype not in (settings.dtype, settings.precision):
            raise WrongResult(
                f"{name}: result {index} is {got.dtype} {list(got.shape)}, "
                f"expected {settings.precision} {list(expected.shape)}"
            )
        # Rounding moves a share of the units over a kink, and each changes a few gradients wholly:
        # that shows in the 2-norm as the share's square root.
        kinked = run.kinked_from is not None and index >= run.kinked_from
        order, allowed = (2, math.sqrt(tolerance)) if kinked else (math.inf, tolerance)
        error = _relative_error(got, expected, order)
        if not error <= allowed:
            raise WrongResult(f"{name}: result {index} is off by {error:.2g}, above {allowed:g}")
        largest = max(largest, error)
    return largest, seconds


def _relative_error(got: torch.Tensor, expected: torch.Tensor, order: float) -> float:
    expected = expected.cpu().double()
    error, scale = (_norm(tensor, order) for tensor in (got.cpu() - expected, expected))
    # Denormals have fewer digits.
    return error / max(scale, torch.finfo(got.dtype).smallest_normal) if scale else error


def _norm(tensor: torch.Tensor, order: float) -> float:
    # vector_norm takes several times as long for the largest magnitude.
    return (tensor.abs().amax() if order == math.inf else tensor.norm(order)).item()

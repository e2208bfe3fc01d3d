"""The ways to run unchanged code."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.case import Role, Settings

Wrap = Callable[[Any], Any]

inductor: Callable[..., Any] = partial(torch.compile, fullgraph=True, dynamic=False)


def unchanged(model: Any) -> Any:
    return model


BACKENDS: list[tuple[str, Role, Wrap]] = [
    ("backend", Role.OURS, partial(torch.compile, fullgraph=True, dynamic=False, backend="marlx")),
    ("inductor", Role.PEER, inductor),
    ("eager", Role.PEER, unchanged),
]


def jax_runs_on(settings: Settings) -> bool:
    if settings.autocast:
        return False
    if settings.device.type == "cuda":
        return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    return find_spec("jax") is not None


def benchmarl_runs_on(settings: Settings) -> bool:
    # It makes its first state in float32, whatever the weights are.
    return find_spec("benchmarl") is not None and settings.precision == torch.float32

"""What a suite hands to the harness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Settings(NamedTuple):
    """What all contenders of a run have in common, unless that is what they compare."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    tf32: bool = False
    autocast: bool = False  # To bfloat16, around the forward pass.

    @property
    def precision(self) -> torch.dtype:
        """The dtype that products are rounded to."""
        return torch.bfloat16 if self.autocast else self.dtype

    def place(self, tensor: Tensor) -> Tensor:
        """A contiguous copy on the device; floating-point tensors take the dtype too."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(
            self.device, dtype, copy=True, memory_format=torch.contiguous_format
        )


# The names that the command line takes, with their `dtype` and `autocast`.
DTYPES = {
    "float32": (torch.float32, False),
    "float64": (torch.float64, False),
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "autocast": (torch.float32, True),
}


def settings_of(device: torch.device, dtype: str, threads: int, tf32: bool = False) -> Settings:
    return Settings(device, DTYPES[dtype][0], threads, tf32, DTYPES[dtype][1])


class Role(StrEnum):
    OURS = "ours"
    PEER = "peer"
    # Does another job, so it has its own ratio but is never "the fastest peer".
    OTHER = "other"


class Run(NamedTuple):
    """The call to time, and what it must return the first time, after `torch.manual_seed(0)`."""

    call: Callable[[], Sequence[Any]]
    expected: Sequence[Tensor]
    # The results from this index on are gradients through a kink, such as ReLU's.
    kinked_from: int | None = None
    settings: Settings | None = None  # Where they differ from the case's.
    caller_computes: bool = True  # As in OpenMP. False where a pool of threads needs every core.
    leeway: float = 1  # Times the tolerance, for a peer that is known to be less accurate.
    # On CUDA: a graph or a compiled program, so that Python does not launch each kernel.
    replays: bool = False


class Contender(NamedTuple):
    name: str
    role: Role
    prepare: Callable[[], Run]


@dataclass
class Case:
    """One job at one shape. Ratios are averaged over the cases that have the same `task`."""

    task: str
    contenders: Sequence[Contender]
    needs_grad: bool
    flops: int | None = None
    name: str = ""  # Of the network, in a suite that has several.

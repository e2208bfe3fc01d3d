"""The compiled module, and what it says about itself."""

import zlib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

# Loaded first, so that the extension finds torch's OpenMP runtime and shares its thread pool.
import torch

try:
    native: Any = import_module("marlx._native")
except ModuleNotFoundError as error:
    raise ImportError(
        "marlx's compiled module is missing: run `pip install .` in the checkout, with this Python"
    ) from error


def _checksum() -> int:
    facts = [(name, value) for name, value in vars(native).items() if name.isupper()]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return zlib.crc32(b"".join([repr(facts).encode(), *sources]))


# An argument of every operator. torch.compile keys its disk caches on their calls alone, so without
# it the graphs and sizes traced through another build of marlx would be reused.
BUILD = _checksum()

# Equal for a list of dicts while they hold the very same objects, of unchanged classes.
fingerprint: Callable[[list[dict[Any, Any]]], bytes] = native.fingerprint


def info() -> dict[str, Any]:
    """The version, the CPU kernels in use, torch's thread count and the CUDA code built in."""
    return {
        "version": native.VERSION,
        "cpu_target": native.CPU_TARGET,
        "threads": torch.get_num_threads(),
        "cuda_architectures": list(native.CUDA_ARCHITECTURES),
    }


def fma_burst(iterations: int, threads: int) -> int:
    """Runs nothing but float32 multiply-adds, for measuring the peak. Returns the FLOPs done."""
    return native.fma_burst(iterations, threads)

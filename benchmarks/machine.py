"""Sets up the process for timing, and says what it runs on."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence

import torch
import torch._inductor.config
from torch._inductor.runtime.cache_dir_utils import cache_dir

import marlx

_VARIABLES = (
    "MARLX_CPU_TARGET",
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)
CPU_TARGETS = {
    "avx2": ("avx2", "avx2", "AVX2", "AVX2"),
    "avx512": ("avx512", "avx512", "AVX512", "AVX512_CORE_BF16"),
}


def prepare(cpu_target: str | None, argv: Sequence[str]) -> None:
    """Each library picks its instructions as it loads, so a target reruns `argv` and exits."""
    if cpu_target is not None:
        wanted = dict(zip(_VARIABLES, CPU_TARGETS[cpu_target], strict=True))
        if not wanted.items() <= os.environ.items():
            command = [sys.executable, "-m", "benchmarks", *argv]
            # Inductor's cache keys ignore the target, and another one's code corrupts memory.
            wanted["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir(), cpu_target)
            raise SystemExit(subprocess.run(command, env=os.environ | wanted).returncode)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.
    # Inductor's worker processes would still be starting up during the first rounds.
    torch._inductor.config.compile_threads = 1
    allow_tf32(False)


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def describe(device: torch.device) -> str:
    info = marlx.info()
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        ours, torchs = info["cpu_target"], torch.backends.cpu.get_cpu_capability().lower()
        hardware = f"{platform.machine()} (marlx on {ours}, torch on {torchs})"
    return f"marlx {info['version']}, torch {torch.__version__}, {hardware}"

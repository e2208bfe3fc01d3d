"""Builds marlx._native with the CUDA kernels running on the host, under ASan and UBSan."""

import fcntl
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CXX", "g++")
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def build():
    """The module's path. Only what has changed since the last call is compiled."""
    directory = ROOT / "build" / f"cuda-host-{sys.implementation.cache_tag}"
    directory.mkdir(parents=True, exist_ok=True)
    host, csrc = Path("../../tests/cuda/host"), Path("../../csrc")
    headers = (
        sysconfig.get_path("include"),
        pybind11.get_include(),
        Path(torch.__file__).parent / "include/ATen",
    )
    kernels = [path.name for path in sorted((ROOT / "csrc/cuda").glob("*.c[up]*"))]
    checked = [csrc / "cuda" / name for name in kernels if name != "runtime.cu"]
    checked += [host / name for name in ("machine.cpp", "plans.cpp", "backends.cpp")]
    sources = dict.fromkeys(checked, f"-O1 -g1 {SANITIZERS}") | {
        host / "fibers.cpp": "-O2 -U_FORTIFY_SOURCE",
        csrc / "bindings/module.cpp": "-fvisibility=hidden -DMARLX_VERSION='\"host\"' "
        + " ".join(f"-isystem '{path}'" for path in headers),
    }
    # The host's directory comes first, so that its cuda/device.h hides the real one.
    common = f"-std=c++20 -fPIC -fno-strict-aliasing -Wall -Wextra -I{host} -I{csrc}"
    lines = [
        "rule compile",
        f"  command = {COMPILER} {common} $flags -MD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {COMPILER} -shared {SANITIZERS} $in -o $out",
        "build _native.so: link " + " ".join(f"{source.name}.o" for source in sources),
    ]
    for source, flags in sources.items():
        lines += [f"build {source.name}.o: compile {source}", f"  flags = {flags}"]
    jobs = len(os.sched_getaffinity(0))
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests may run in several processes
        (directory / "build.ninja").write_text("\n".join(lines) + "\n")
        command = [sys.executable, "-m", "ninja", "-C", directory, f"-j{jobs}", "--quiet"]
        subprocess.run(command, check=True)
    return directory / "_native.so"


def environment():
    """What a process needs from its start in order to load the module."""
    libraries = (
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    # Filling new memory makes every value that a kernel fails to write NaN.
    fill = "malloc_fill_byte=255:max_malloc_fill_size=100000000"
    quick = "detect_leaks=0:malloc_context_size=0:detect_stack_use_after_return=0"
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": f"{fill}:{quick}",
        "OMP_NUM_THREADS": "1",
    }

"""The kernels' own tests again, on a build with AddressSanitizer and UBSan.

In that build the baseline has AVX-512's vector width, tiles and bfloat16 pairs, so those run on any
machine.
"""

import os
import subprocess
import sys

import pybind11
import pytest

from marlx._ops.extension import native
from tests.cuda.host_build import ROOT, SANITIZERS, environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sanitized():
    """A directory to put first on the path."""
    build = ROOT / f"build/sanitized-{sys.implementation.cache_tag}"
    # Tracking scopes would keep every vector temporary in memory, and take minutes to compile.
    flags = f"-O1 {SANITIZERS} -fno-sanitize-address-use-after-scope -DMARLX_BASELINE_BYTES=64"
    settings = {
        "CMAKE_CXX_FLAGS": flags,
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": build / "site/marlx",
        "MARLX_AVX512": "avx512" in native.SUPPORTED_CPU_TARGETS,
        "MARLX_CUDA": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "site"


@pytest.mark.parametrize("target", native.SUPPORTED_CPU_TARGETS)
def test_kernels_are_clean(sanitized, target):
    script = f"""
import sys, pytest
from marlx._ops.extension import native
assert native.__file__.startswith({str(sanitized)!r})
sys.exit(pytest.main(["-qxs", "tests/ops", "-k", "kernels.py and cpu or bad_input and direct"]))
"""
    variables = environment() | {"PYTHONPATH": str(sanitized), "MARLX_CPU_TARGET": target}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | variables, check=True)

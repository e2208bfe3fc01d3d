"""The instruction set is chosen at import, so each of the others gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import marlx
from marlx._ops.extension import native

HERE = Path(__file__).parent


def run_python(target, *arguments):
    environment = os.environ | {"MARLX_CPU_TARGET": target}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def test_the_target_is_the_fastest_or_the_one_asked_for():
    expected = os.environ.get("MARLX_CPU_TARGET") or native.SUPPORTED_CPU_TARGETS[0]
    assert marlx.info()["cpu_target"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [target for target in native.SUPPORTED_CPU_TARGETS if target != native.CPU_TARGET]
)
def test_kernels_on_another_target(target):
    files = [
        HERE / name
        for name in (
            "test_cpu_targets.py",
            *(f"test_{kind}_kernels.py" for kind in ("mlp", "network", "recurrent")),
        )
    ]
    result = run_python(
        target, "-m", "pytest", "-qx", *files, "-k", "kernels.py and cpu or fastest"
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_target_lists_the_choices():
    result = run_python("avx1024", "-c", "import marlx")
    assert "MARLX_CPU_TARGET: expected one of" in result.stderr
    assert "baseline on this machine, got 'avx1024'" in result.stderr

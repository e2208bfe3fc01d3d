"""The NEON kernels, with and without bfloat16 dot products, cross-compiled and run under qemu."""

import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from marlx import _ops
from tests.accuracy import assert_as_accurate
from tests.oracles import looped_network, looped_rnn, results_and_gradients, rnn_parameter_shapes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() == "aarch64", reason="all other tests run on NEON here"),
    pytest.mark.parametrize(
        ("target", "dtype"),
        [
            *(("neon", dtype) for dtype in ("float32", "float64", "bfloat16", "float16")),
            *(("neon_bf16", dtype) for dtype in ("float32", "bfloat16")),
        ],
    ),
]
PROCESSORS = {"neon": "cortex-a72", "neon_bf16": "max"}


@pytest.fixture(scope="module")
def program():
    here = Path(__file__).parent
    build = here.parents[1] / "build/neon"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_BUILD_TYPE": "Release",
        "MARLX_WERROR": "ON",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", here, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "run_kernels"


def check(target, command, oracle, shapes, dtype):
    """The program reads the tensors and y's gradient, and writes y and the tensors' gradients."""
    emulator = ["qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[target]]
    command, dtype = [*emulator, *command], getattr(torch, dtype)
    tensors = [(torch.randn(s, dtype=dtype) / s[-1] ** 0.5).requires_grad_() for s in shapes]
    grads = []
    with torch.backends.mkldnn.flags(enabled=False):  # its LSTM has no half precision here
        torchs = results_and_gradients(oracle, tensors, dtype, grads)
    exact = results_and_gradients(oracle, tensors, torch.float64, grads)
    data = b"".join(t.detach().view(torch.uint8).numpy().tobytes() for t in tensors + grads)
    done = subprocess.run(list(map(str, command)), input=data, capture_output=True, check=True)
    assert done.stderr == target.encode()
    ours = torch.frombuffer(bytearray(done.stdout), dtype=dtype).split([t.numel() for t in exact])
    for found, *expected in zip(ours, torchs, exact, strict=True):
        assert_as_accurate(found.view_as(expected[0]), *expected)


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.ReLU(), nn.GELU(), nn.Mish()], ids=repr)
@pytest.mark.parametrize("shape", [(4, 1, 18, 64, 4), (3, 7, 33, 19, 21), (3, 401, 18, 290, 5)])
def test_mlp(program, target, dtype, activation, shape):
    if dtype.endswith("16") and isinstance(activation, nn.ReLU):
        pytest.skip("in half precision, the kink turns rounding into whole terms of the gradient")
    agents, rows, features, hidden, out = shape

    def oracle(x, *p):
        return [looped_network(x, p, activation, agents)]

    command = [program, "mlp", dtype, _ops.activation_of(activation).code, *shape]
    parameters = [(hidden, features), (hidden,), (out, hidden), (out,)]
    check(
        target,
        command,
        oracle,
        [(rows, agents, features), *((agents, *p) for p in parameters)],
        dtype,
    )


@pytest.mark.parametrize("cell", [_ops.LSTM, _ops.GRU], ids=lambda cell: cell.name)
@pytest.mark.parametrize("shape", [(2, 1, 18, 64, 30), (3, 9, 7, 21, 11), (2, 14, 18, 40, 1)])
def test_recurrent(program, target, dtype, cell, shape):
    agents, rows, features, hidden, steps = shape

    def oracle(x, *parameters):
        return looped_rnn(cell, x, None, parameters, agents)[:1]

    command = [program, "rnn", dtype, cell.code, *shape]
    shapes = [
        (rows, steps, agents, features),
        *rnn_parameter_shapes(cell, agents, features, hidden),
    ]
    check(target, command, oracle, shapes, dtype)

"""How the CPU kernels divide work between 64 threads, by count. `pytest -s` prints the table."""

import subprocess
from math import ceil
from pathlib import Path

import pytest
import torch

import marlx
from benchmarks.memory import peak_bytes
from tests.cuda.host_build import COMPILER, ROOT

THREADS = 64


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Per direction: the threads that share a product, the spare gradients, each part's rows."""
    program = tmp_path_factory.mktemp("split") / "show_split"
    source = Path(__file__).with_name("show_split.cpp")
    # AVX-512's panels are the widest, and so the fewest to share.
    flags = ["-std=c++20", "-Wno-psabi", "-DMARLX_TARGET=baseline", "-DMARLX_BASELINE_BYTES=64"]
    subprocess.run([COMPILER, *flags, "-I", ROOT / "csrc", source, "-o", program], check=True)

    def show(*shape):
        lines = subprocess.check_output([program, *map(str, (THREADS, *shape))]).splitlines()
        numbers = [list(map(int, line.split())) for line in lines]
        found = [(sharers, spares, rows) for sharers, spares, *rows in numbers]
        for sharers, spares, rows in found:
            print(f"{shape}: {len(rows)} x {min(rows)} to {max(rows)} rows, {sharers=}, {spares=}")
        return found

    return show


@pytest.mark.parametrize(
    "shape",  # agents, weight sets, rows, steps (0 for an MLP), inputs, hidden
    [
        (1, 1, 65536, 0, 18, 256),
        (4, 4, 4096, 0, 18, 256),
        (3, 3, 400, 0, 18, 256),
        (4, 4, 60, 0, 18, 256),
        (64, 64, 4096, 0, 18, 64),
        (100, 100, 1, 0, 18, 256),
        (512, 512, 1, 0, 18, 256),
        (512, 1, 1, 0, 18, 256),
        (4, 4, 40, 100, 18, 128),
        (512, 512, 1, 100, 18, 128),
    ],
    ids=str,
)
def test_all_threads_get_about_equal_rows(split, shape):
    total = shape[0] * shape[2]
    for sharers, spares, rows in split(*shape):
        assert (sharers, len(rows), sum(rows)) == (1, THREADS, total)
        # A part takes up to four more, rather than leave another thread a sliver of a set.
        assert min(rows) > 0
        assert max(rows) <= ceil(total / THREADS) + min(4, total // THREADS // 3)
        assert spares < THREADS


@pytest.mark.parametrize("shape", [(1, 1, 1, 0, 1024, 1024), (1, 1, 4, 100, 512, 1024)], ids=str)
def test_threads_share_the_products_of_few_rows(split, shape):
    assert split(*shape) == [(THREADS, 0, [shape[2]])] * 2


def test_gradient_scratch_does_not_grow_with_the_agents(set_threads):
    def scratch(agents):
        net = marlx.nn.MLP(agents, 18, 4, hidden=(64, 64))
        y = net(torch.randn(100_000 // agents, agents, 18))
        parameters, grad = list(net.parameters()), torch.ones_like(y)
        peak = peak_bytes(lambda: torch.autograd.grad(y, parameters, grad), y.device)
        return peak - sum(p.nbytes for p in parameters)

    set_threads(THREADS)
    assert 0 < scratch(500) <= 1.1 * scratch(5)

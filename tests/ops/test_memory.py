"""Calls leave nothing behind, and running out of memory is an error like any other."""

import ctypes
import gc
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import marlx
import marlx.functional as MF
from tests.children import run_in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux and its C library")


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


def in_use(objects):
    """Bytes from malloc, Python's blocks, and the references to ``objects``."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo2.restype = MallocInfo
    # The type cache keeps the names of up to 4,096 attributes. Python 3.12 has only the old name.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), *map(sys.getrefcount, objects)


def test_a_leaked_tensor_would_show():
    before, _ = in_use([])
    # Not by their data, which newer versions of torch do not take from malloc.
    leaked = [torch.empty(1) for _ in range(2_000)]
    assert in_use([])[0] - before > 100 * len(leaked)


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def forward(call, x):
    with torch.no_grad():
        call(x)


def backward(call, x):
    call(x).sum().backward()


def failing(call, x):
    # A member of a stack fails as it does in a loop, with torch's own error.
    with pytest.raises((TypeError, RuntimeError), match=r"dtype|[Ff]loat"):
        call(x.double())


def mapped(call, x):
    torch.vmap(call)(x)


@pytest.mark.parametrize("use", [forward, backward, failing, mapped])
@pytest.mark.parametrize("calls", [2_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_calls_leave_nothing_behind(use, calls, unpoisoned_memory, traced_at_once):
    # The batch axes of x cannot be merged, so the extension copies it.
    x = torch.randn(3, 2, 2, 2, 4, requires_grad=True).transpose(0, 1)
    mlp, lstm = marlx.nn.MLP(2, [3, 4], 2, (8,)), marlx.nn.LSTM(2, 4, 3)
    stack = marlx.stack([Head(4, 2), Head(4, 2)])
    networks = [mlp, lambda x: lstm(x)[0]] * 4 + [stack]
    objects = [x, torch.float32, *nn.ModuleList([mlp, lstm, stack]).parameters()]

    def after(count):
        for index in range(count):
            use(networks[index % len(networks)], x)
        return in_use(objects)

    after(100)
    before = after(100)
    heap, blocks, *references = (new - old for new, old in zip(after(calls), before, strict=True))
    # Room for the allocators' caches, but not for a leak in each of 2,000 calls.
    assert heap < 32_000 and blocks < 200 and not any(references)


@contextmanager
def room_for(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def short_of_memory():
    """Gives each call ever more room, so that one allocation after another is the first to fail."""
    torch.set_num_threads(2)
    x, steps = torch.randn(4096, 2, 4), torch.randn(64, 64, 2, 4)
    wide, last = torch.randn(2, 512, 4), torch.randn(2, 1, 512, requires_grad=True)
    lstm, large = marlx.nn.LSTM(2, 4, 128), marlx.nn.GRU(2, 4, 1024)
    loss = large(steps[:2, :9])[0].sum()
    calls = {
        "output": lambda: MF.linear(x, wide),
        "saved values": lambda: MF.mlp(x, [wide, last], None),
        "saved steps": lambda: lstm(steps),
        "scratch": torch.no_grad()(lambda: large(steps[:32, :9])),
        "gradients": lambda: torch.autograd.grad(loss, large.parameters(), retain_graph=True),
        "under vmap": lambda: torch.vmap(lstm)(steps),
    }
    for name, call in calls.items():
        expected, failures = call(), 0
        for megabytes in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256):
            try:
                with room_for(megabytes << 20):
                    found = call()
                break
            except (RuntimeError, MemoryError) as error:
                assert isinstance(error, MemoryError) or "allocate memory" in str(error), error
                failures += 1
        else:
            raise AssertionError(f"{name}: never had enough memory")
        assert failures, name
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_running_out_of_memory_is_an_error_after_which_calls_work():
    # So that malloc keeps no reserve from which to serve them.
    run_in_child(short_of_memory, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="65536")

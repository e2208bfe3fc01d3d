"""How many threads a contender has, and where they run."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from benchmarks.case import Settings


@contextmanager
def threads_of(settings: Settings) -> Iterator[None]:
    before = torch.get_num_threads()
    if before == settings.threads:  # Setting the count also clears oneDNN's caches.
        yield
        return
    torch.set_num_threads(settings.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def own_core(settings: Settings) -> Iterator[None]:
    """Keeps this process's other threads, which must exist already, off the caller's core.

    A scheduler may leave two on one core for seconds, and each parallel region then takes a whole
    time slice. That punishes most whoever has the most regions.
    """
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    if settings.device.type != "cpu" or not 1 < settings.threads <= len(cores):
        yield
        return
    first = {min(cores)}
    _place(first, cores - first)
    try:
        yield
    finally:
        _place(cores, cores)


def _place(callers: set[int], others: set[int]) -> None:
    caller = threading.get_native_id()
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(ProcessLookupError):  # It has ended meanwhile.
            os.sched_setaffinity(thread, callers if thread == caller else others)

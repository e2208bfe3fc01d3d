import platform
import resource

import pytest

from marlx.train.allocator import keep_freed_memory
from tests.children import run_in_child


def faults_of_allocating_again():
    keep_freed_memory()
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        buffers = [bytearray(2**23) for _ in range(12)]
        del buffers
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def keeps():
    assert faults_of_allocating_again() < 12


def gives_back():
    assert faults_of_allocating_again() >= 12


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_buffers_are_used_again_unless_the_user_has_tuned_malloc():
    run_in_child(keeps)
    run_in_child(gives_back, MALLOC_MMAP_THRESHOLD_="65536")

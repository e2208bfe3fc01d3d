"""Tunes the C library's allocator for a process that does nothing but train."""

import ctypes
import os
import platform

# mallopt's parameters, and their values: the largest that it takes.
_TRIM_THRESHOLD = -1, 2**31 - 1
_MMAP_THRESHOLD = -3, 2**25


def keep_freed_memory() -> None:
    """Makes glibc keep freed buffers of up to 32 MiB, unless the user has tuned it.

    Otherwise it may return them to the system after each update, and fault them in for the next.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for parameter, value in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, value)

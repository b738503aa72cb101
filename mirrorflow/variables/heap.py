"""Keeps the C library from holding on to the memory of whole values that come and go."""

import ctypes
import functools
import os
import platform

#: The parameters of glibc's `mallopt`, and their values in bytes.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = (-1, 16 << 20), (-2, 128 << 10), (-3, 1 << 20)


@functools.cache
def return_large_blocks() -> None:
    """For the whole process. glibc would put blocks of up to 32 MiB in its heap.

    There, pieces that last get between them, and an aligned block does not fit the hole that one
    of its own size has left. The heap then grows to several times what is in use.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        for parameter in _TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD:
            ctypes.CDLL(None).mallopt(*parameter)

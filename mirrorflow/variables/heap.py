"""Tells the C library which freed memory to keep, for the whole process."""

import ctypes
import functools
import os
import platform

#: The parameters of glibc's `mallopt`.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_USERS_LIMITS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_TRIM_THRESHOLD_")


@functools.cache
def return_large_blocks() -> None:
    """For whole values that come and go. glibc would put blocks of up to 32 MiB in its heap.

    There, pieces that last get between them, and an aligned block does not fit the hole that one
    of its own size has left. The heap then grows to several times what is in use.
    """
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _set({_TRIM_THRESHOLD: 16 << 20, _TOP_PAD: 128 << 10, _MMAP_THRESHOLD: 1 << 20})


@functools.cache
def keep_freed_memory() -> None:
    """A step frees its activations and scratch space, and the next would fault them in again.

    It does nothing if the user or sharded weights have set glibc's limits.
    """
    is_set = any(name in os.environ for name in _USERS_LIMITS)
    if not (is_set or return_large_blocks.cache_info().currsize):
        # The thresholds are the most that glibc would choose itself. With less padding it unmaps
        # a thread's heap whenever that is empty.
        _set({_TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 64 << 20, _MMAP_THRESHOLD: 32 << 20})


def _set(sizes: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, size in sizes.items():
            ctypes.CDLL(None).mallopt(parameter, size)

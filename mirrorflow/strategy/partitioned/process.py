"""What long runs and compiled stretches need of the process, in order to be fast on CPUs."""

import ctypes
import functools
import os
import platform

import numpy as np
import tensorflow as tf

from mirrorflow.variables import heap

#: The parameters of glibc's `mallopt`, and their values in bytes. The first and last are the most
#: that it would choose itself. With less padding it unmaps a thread's heap whenever that is empty.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = (-1, 64 << 20), (-2, 64 << 20), (-3, 32 << 20)
_USERS_LIMITS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_TRIM_THRESHOLD_")


def has_threads_for(replicas: int) -> bool:
    """XLA works only on a device's pool of threads, which by default all logical CPUs share."""
    given = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    threads = threads or (int(given) if given.isdecimal() else 0)
    has_own_pools = os.environ.get("TF_OVERRIDE_GLOBAL_THREADPOOL", "").lower() in ("1", "true")
    return has_own_pools or not 0 < threads < replicas


def instruction_sets() -> list[str]:
    """XLA compiles for this CPU, and the width of its vectors decides how sums are rounded."""
    sets = np.show_config("dicts")["SIMD Extensions"]
    return sorted([*sets.get("baseline", ()), *sets.get("found", ())])


@functools.cache
def keep_freed_memory() -> None:
    """A step frees its activations and scratch space, and the next would fault them in again.

    It holds for the whole process, unless the user or sharded weights have set glibc's limits.
    """
    is_set = any(name in os.environ for name in _USERS_LIMITS)
    is_set |= bool(heap.return_large_blocks.cache_info().currsize)
    if platform.libc_ver()[0] == "glibc" and not is_set:
        for parameter in _TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD:
            ctypes.CDLL(None).mallopt(*parameter)

"""What compiled stretches need of the process, in order to be fast on CPUs."""

import os

import numpy as np
import tensorflow as tf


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

"""Several devices on a machine that has one."""

import tensorflow as tf

from mirrorflow.core.devices import share_cores
from mirrorflow.core.options import require_count
from mirrorflow.errors import ContextError

_MOST_CPUS = 1024


def logical_cpus(n: int) -> list[str]:
    """Splits the CPU into `n` devices, and returns their names.

    Valid anywhere before TensorFlow runs its first op, and later if there are `n` already.
    Each op then uses at most one `n`th of the cores, unless you have set a number of threads.
    """
    n = require_count(n, "n", minimum=1)
    if n > _MOST_CPUS:
        raise ValueError(f"Expected at most {_MOST_CPUS} logical CPUs, received {n}.")
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * n
        )
    except RuntimeError:
        present = len(tf.config.list_logical_devices("CPU"))
        if present != n:
            raise ContextError(
                f"Expected `logical_cpus({n})` before TensorFlow is initialized, but it is too "
                f"late: the runtime has started with {present} CPU device(s). Call it first, "
                "before making a tensor, variable, model or strategy; under pytest, at the top "
                "of `conftest.py`."
            ) from None
    share_cores()
    return [f"CPU:{index}" for index in range(n)]


def some_cpus(n: int) -> list[str]:
    """The first `n` CPU devices. Splits the CPU if it has fewer parts."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    present = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    return logical_cpus(n) if present < n else [f"CPU:{index}" for index in range(n)]

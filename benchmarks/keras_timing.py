"""Times the steps of one long `fit`."""

import itertools
import statistics
import time
from typing import Any

import keras
import tensorflow as tf

import mirrorflow
from benchmarks import devices, harness
from benchmarks.workloads import WORKLOADS

WARM_UP_STEPS = 20


def time_fit(strategy: Any, name: str, *, jit_compile: bool = False) -> None:
    """Reports the median milliseconds between the ends of two steps, so input is included."""
    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
    model.jit_compile = jit_compile or model.jit_compile  # On GPUs, it may be the default.
    ends, wanted = [], WARM_UP_STEPS
    if isinstance(strategy, mirrorflow.Strategy):
        _skip_start_of_run(model)

    def clock(step: int, logs: dict[str, float]) -> None:
        nonlocal wanted
        devices.wait()
        float(logs["loss"])  # JAX returns before a step has run.
        ends.append(time.perf_counter())
        if len(ends) > wanted:
            step_time = statistics.median(b - a for a, b in itertools.pairwise(ends))
            ends.clear()
            wanted = harness.next_burst(1000 * step_time)
            model.stop_training = not wanted

    batches = tf.data.Dataset.from_tensors(WORKLOADS[name].batch()).repeat(100_000)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=clock)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[callback])


def _skip_start_of_run(model: keras.Model) -> None:
    """We time the steps of a long run, which are compiled, so the count starts shortly before."""
    from mirrorflow.keras.fit.compilation import LONG_RUN

    model.optimizer.iterations.assign(LONG_RUN - 2)


def time_fit_on_jax(name: str, replicas: int) -> None:
    """The process has chosen JAX as Keras's backend, but not yet used a device."""
    assert keras.backend.backend() == "jax"
    layout = keras.distribution.DataParallel(devices=devices.for_jax(replicas))
    keras.distribution.set_distribution(layout)
    # Keras compiles by default on JAX. TensorFlow only supplies the input.
    time_fit(tf.distribute.get_strategy(), name, jit_compile=True)

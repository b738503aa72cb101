"""Trains a small model on the GPUs and on one CPU, and compares the two."""

import contextlib
import io
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow.cluster import gpus
from mirrorflow.doctor.findings import OK, PROBLEM, Finding
from mirrorflow.strategy.multi_worker import MultiWorkerMirroredStrategy
from mirrorflow.testing.workers import run_on_workers

_PATIENCE_SECONDS = 120
_STEPS = 4
#: GPUs add in another order, and have their own `tanh` and convolutions.
_RTOL, _ATOL = 1e-3, 1e-4
_REMEDY = (
    f"To find the cause, try one GPU at a time with {gpus.VISIBLE}, which tests the card and its "
    "driver, and then all with NCCL_DEBUG=INFO or NCCL_P2P_DISABLE=1, which tests their links."
)


def finding(*, is_in_job: bool) -> Finding:
    """Outside a job it uses a new process, which may crash or hang, and which frees the GPUs."""
    try:
        if is_in_job:
            return Finding(OK, "training", compare())
        with contextlib.redirect_stdout(io.StringIO()):
            return Finding(OK, "training", run_on_workers(compare, 1, timeout=_PATIENCE_SECONDS)[0])
    except Exception as error:
        return Finding(PROBLEM, "training", f"{type(error).__name__}: {error}\n{_REMEDY}")


def compare() -> str:
    """On every worker of a job, which may have only one."""
    from mirrorflow.testing import comparison  # It imports Keras.

    strategy = MultiWorkerMirroredStrategy()
    replicas = strategy.num_replicas_in_sync
    # Recent GPUs would otherwise multiply with a mantissa of 10 bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    random, size = np.random.default_rng(0), 4 * replicas
    images = random.normal(size=(_STEPS * size - 1, 8, 8, 3)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((images, images[:, 0, 0])).batch(size)
    comparison.require_match(_model, data, 1, strategy, _RTOL, _ATOL)
    where = f"{replicas} GPU{'s' * (replicas > 1)}"
    return f"{_STEPS} steps on {where} give one CPU's weights, losses and predictions"


def _model() -> Any:
    """It needs cuDNN and cuBLAS. Every worker starts it from the same weights."""
    import keras

    keras.utils.set_random_seed(0)
    convolution = keras.layers.Conv2D(8, 3, activation="tanh")
    head = keras.layers.Flatten(), keras.layers.Dense(64, "tanh"), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((8, 8, 3)), convolution, *head])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", jit_compile=False)
    return model

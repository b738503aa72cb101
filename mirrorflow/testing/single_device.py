"""Checks that a Keras model gives one device's numbers on several replicas."""

import numbers
from collections.abc import Callable
from typing import Any

from mirrorflow.core import context
from mirrorflow.core.options import require_count
from mirrorflow.errors import ContextError
from mirrorflow.strategy.mirrored import MirroredStrategy
from mirrorflow.testing.devices import some_cpus


def assert_matches_single_device(
    build_model: Callable[[], Any],
    data: Any,
    replicas: int = 2,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    max_batches: int = 16,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """Runs `fit`, `evaluate` and `predict` on one device and on replicas, and compares them.

    Both models get the same start weights and the same batches. Logs and weights are compared
    after each training step. A model with no `call` is evaluated only if it has a `test_step`
    of its own, and predicts only with a `predict_step`.

    Valid outside any scope. It runs on CPU devices, and splits the CPU if TensorFlow has not
    started yet; otherwise call `logical_cpus` first. Global random state is put back afterwards.

    >>> import keras, numpy as np
    >>> def build_model():
    ...     model = keras.Sequential([keras.layers.Dense(1)])
    ...     model.compile("sgd", "mse")
    ...     return model
    >>> data = np.eye(7), np.ones((7, 1))
    >>> mirrorflow.testing.assert_matches_single_device(build_model, data, batch_size=4)

    Args:
      build_model: returns a new, compiled Keras 3 model. It is called once with no strategy,
        and once in the scope of a `MirroredStrategy`.
      data: a tuple `(x,)`, `(x, y)` or `(x, y, sample_weight)` of arrays; or batches, as a
        `tf.data.Dataset`, a `keras.utils.PyDataset`, or a generator or list of such tuples.
      replicas: how many replicas to compare with one device.
      batch_size: the global batch size for arrays; 32 by default.
      epochs: how many times `fit` goes through the batches.
      max_batches: only this many batches are read, once, from the start of `data`.
      rtol, atol: a value may differ from one device's `v` by `atol + rtol * abs(v)`.

    Raises:
      AssertionError: naming the first log, weight or prediction that differs.
    """
    replicas = require_count(replicas, "replicas", minimum=1)
    epochs = require_count(epochs, "epochs", minimum=1)
    max_batches = require_count(max_batches, "max_batches", minimum=1)
    if batch_size is not None:
        batch_size = require_count(batch_size, "batch_size", minimum=1)
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
            raise ValueError(
                f"Expected a number of at least 0 for `{name}`, received {tolerance!r}."
            )
    if context.frame().strategy is not None:
        raise ContextError(
            f"Expected no strategy around `assert_matches_single_device`, but this is "
            f"{context.describe()}. Call it outside the scope; it makes its own strategy."
        )
    strategy = MirroredStrategy(some_cpus(replicas))

    # These import Keras, which `import mirrorflow` does not.
    from mirrorflow.testing import batches, comparison, random_state

    with random_state.preserved():
        dataset = batches.replayable(data, batch_size, max_batches)
    comparison.require_match(build_model, dataset, epochs, strategy, rtol, atol)

"""Checks that the replicas still hold the same weights."""

from collections.abc import Iterable
from typing import Any

from mirrorflow.variables import drift


def assert_in_sync(model: Any) -> None:
    """Raises `AssertionError`, naming the variable, unless all mirrored copies are equal.

    Valid eagerly, outside `run`. With several workers, all must call it, and all get the error.

    Args:
      model: a Keras model, whose optimizer is checked too; a layer, optimizer or `tf.Module`; or
        a list of variables.

    >>> strategy = mirrorflow.MirroredStrategy(["CPU:0", "CPU:1"])
    >>> with strategy.scope():
    ...     weight = tf.Variable(0.0)
    >>> mirrorflow.testing.assert_in_sync([weight])
    """
    is_list = isinstance(model, Iterable) and not (
        isinstance(model, str) or hasattr(model, "dtype")
    )
    if not (hasattr(model, "variables") or is_list):
        raise TypeError(
            f"Expected a model or a list of variables, received {type(model).__name__}. Pass the "
            "model itself."
        )
    if message := drift.report(drift.named_variables(model), "`assert_in_sync`"):
        raise AssertionError(message)

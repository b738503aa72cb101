"""Keeps the caller's TensorFlow from the GPU memory that its workers need."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import tensorflow as tf

from mirrorflow._tf import transfer
from mirrorflow.cluster import gpus

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_has_started_with_growth = False


def warn_if_taken() -> None:
    """By default TensorFlow takes nearly all of each GPU at its first op, and never frees it."""
    if not transfer.has_started() or gpus.chosen() == []:
        return
    if _has_started_with_growth or os.environ.get(_GROWTH) == "true":
        return
    if any(map(_is_unlimited, tf.config.get_visible_devices("GPU"))):
        warnings.warn(
            "Expected free GPUs for the workers, but TensorFlow has started in this process, and "
            "holds nearly all of their memory. If the workers run out, restart it, and call "
            '`tf.config.set_visible_devices([], "GPU")` before the first op. Workers keep theirs.',
            stacklevel=3,
        )


@contextlib.contextmanager
def taken_as_needed() -> Iterator[None]:
    """If a result starts TensorFlow here, as a model does, the next job still finds room."""
    global _has_started_with_growth
    if transfer.has_started() or _GROWTH in os.environ:
        yield
        return
    os.environ[_GROWTH] = "true"
    try:
        yield
    finally:
        del os.environ[_GROWTH]
        _has_started_with_growth = transfer.has_started()


def _is_unlimited(gpu: tf.config.PhysicalDevice) -> bool:
    is_cut = tf.config.get_logical_device_configuration(gpu)
    return not (is_cut or tf.config.experimental.get_memory_growth(gpu))

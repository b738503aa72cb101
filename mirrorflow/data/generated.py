"""Datasets whose elements come from a traced function of some resources."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.data import Layout, dataset_from, trace, variant_of
from mirrorflow.core import devices

STATE = tf.TensorSpec([], tf.string)
RESOURCE = tf.TensorSpec([], tf.resource)


@functools.cache
def _start_and_stop() -> tuple[Any, Any]:
    return (
        trace(lambda state: tf.identity(state), [STATE]),
        trace(lambda state: tf.constant(0, tf.int64), [STATE]),
    )


def mapped(
    dataset: tf.data.Dataset, fn: Any, layout: Layout, arguments: Sequence[tf.Tensor] = ()
) -> tf.data.Dataset:
    """Like `dataset.map`, for a function of flat tensors that has been traced already."""
    variant = tf.raw_ops.MapDataset(
        input_dataset=variant_of(dataset),
        other_arguments=list(arguments),
        f=fn,
        use_inter_op_parallelism=False,  # Handing so little work to other threads only slows it.
        preserve_cardinality=False,  # Lets `OutOfRangeError` end the dataset.
        **layout.attributes,
    )
    return dataset_from(variant, layout.spec)


def empty(layout: Layout) -> tf.data.Dataset:
    return mapped(tf.data.Dataset.from_tensors(""), _start_and_stop()[1], layout).take(0)


def generated(
    step: Any, state: tf.Tensor, arguments: Sequence[tf.Tensor], layout: Layout
) -> tf.data.Dataset:
    """Yields `step(state, *arguments)` until that raises `OutOfRangeError`.

    Everything varying is an argument, so that one trace of `step` serves all iterators.
    """
    if devices.type_of(devices.current()) == "CPU":
        # The generator op pins glibc's mmap threshold for the whole process. Every tensor of
        # 128 to 256 KiB then costs two system calls and fresh pages, which can double a step.
        return mapped(tf.data.Dataset.from_tensors(state).repeat(), step, layout, arguments)
    start, stop = _start_and_stop()
    variant = tf.raw_ops.GeneratorDataset(
        init_func_other_args=[state],
        next_func_other_args=list(arguments),
        finalize_func_other_args=[],
        init_func=start,
        next_func=step,
        finalize_func=stop,
        **layout.attributes,
    )
    return dataset_from(variant, layout.spec)


def as_written(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Spares one of our own pipelines the optimizer, whose passes only slow its start."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = False
    return dataset.with_options(options)

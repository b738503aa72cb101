"""Rules for how many shards a variable gets."""

import math
from typing import Any

import tensorflow as tf

from mirrorflow.core.options import require_count


class Partitioner(tf.distribute.experimental.partitioners.Partitioner):
    """A base. A function of a shape and a dtype with such a result serves too. Valid anywhere."""

    def __call__(self, shape: Any, dtype: Any, axis: int = 0) -> list[int]:
        """The number of parts along each axis. No part is left without a row."""
        sizes = tf.TensorShape(shape)
        if not sizes.is_fully_defined() or not -len(sizes) <= axis < len(sizes):
            raise ValueError(
                f"Expected a known shape that has axis {axis}, received {sizes}. Leave such a "
                "variable in one piece."
            )
        counts, rows = [1] * len(sizes), sizes[axis]
        if sizes.num_elements():
            counts[axis] = min(
                self._count(rows, sizes.num_elements() // rows, tf.as_dtype(dtype)), rows
            )
        return counts

    def _count(self, rows: int, row_elements: int, dtype: tf.DType) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")


class FixedShardsPartitioner(Partitioner):
    """Gives every variable `num_shards` shards.

    >>> mirrorflow.experimental.partitioners.FixedShardsPartitioner(2)([10, 3], tf.float32)
    [2, 1]
    """

    def __init__(self, num_shards: int) -> None:
        self._shards = require_count(num_shards, "num_shards", minimum=1)

    def _count(self, rows: int, row_elements: int, dtype: tf.DType) -> int:
        return self._shards


class MinSizePartitioner(Partitioner):
    """Gives a shard for each `min_shard_bytes` that a variable has begun, up to `max_shards`."""

    def __init__(
        self, min_shard_bytes: int = 256 << 10, max_shards: int = 1, bytes_per_string: int = 16
    ) -> None:
        self._bytes = require_count(min_shard_bytes, "min_shard_bytes", minimum=1)
        self._most = require_count(max_shards, "max_shards", minimum=1)
        self._string = require_count(bytes_per_string, "bytes_per_string", minimum=1)

    def _count(self, rows: int, row_elements: int, dtype: tf.DType) -> int:
        size = rows * row_elements * element_bytes(dtype, self._string)
        return min(math.ceil(size / self._bytes), self._most)


class MaxSizePartitioner(Partitioner):
    """Gives the fewest shards of at most `max_shard_bytes`, or of one row, up to `max_shards`."""

    def __init__(
        self, max_shard_bytes: int, max_shards: int | None = None, bytes_per_string: int = 16
    ) -> None:
        self._bytes = require_count(max_shard_bytes, "max_shard_bytes", minimum=1)
        self._most = (
            None if max_shards is None else require_count(max_shards, "max_shards", minimum=1)
        )
        self._string = require_count(bytes_per_string, "bytes_per_string", minimum=1)

    def _count(self, rows: int, row_elements: int, dtype: tf.DType) -> int:
        fitting = max(self._bytes // (row_elements * element_bytes(dtype, self._string)), 1)
        return min(math.ceil(rows / fitting), self._most or rows)


def element_bytes(dtype: tf.DType, of_string: int = 16) -> int:
    return of_string if dtype == tf.string else int(dtype.size)

"""Packs several tensors into one, so that they cross devices together."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

#: Indices of the tensors that travel together.
Bucket = list[int]


def size_in_bytes(tensor: tf.Tensor) -> int:
    """0 if the shape is not known."""
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def plan(columns: Sequence[Sequence[tf.Tensor]], capacity: float, largest: float) -> list[Bucket]:
    """Groups neighbouring tensors of one dtype, closing a bucket at `capacity` bytes.

    Args:
      columns: for each tensor, its part on every device.
      capacity: the size at which a bucket is full.
      largest: tensors above this size travel alone, as do those of unknown shape.
    """
    buckets: list[Bucket] = []
    filling: dict[Hashable, tuple[Bucket, int]] = {}
    for index, parts in enumerate(columns):
        size = size_in_bytes(parts[0])
        if size > largest or not all(part.shape.is_fully_defined() for part in parts):
            buckets.append([index])
            continue
        bucket, used = filling.pop(parts[0].dtype, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(index)
        if used + size < capacity:
            filling[parts[0].dtype] = bucket, used + size
    return buckets


def pack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return tf.concat([t if t.shape.rank == 1 else tf.reshape(t, [-1]) for t in tensors], 0)


def unpack(packed: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if len(like) == 1:
        return [packed]
    pieces = tf.split(packed, [tensor.shape.num_elements() for tensor in like])
    return [
        piece if tensor.shape.rank == 1 else tf.reshape(piece, tensor.shape)
        for piece, tensor in zip(pieces, like, strict=True)
    ]

"""Brings per-replica results together on the current device."""

from typing import Any

import tensorflow as tf

from mirrorflow._tf.values import ValuesBase
from mirrorflow.collectives import combine
from mirrorflow.core import devices, structure
from mirrorflow.core.options import ReduceOp, parse_reduce_op
from mirrorflow.core.values import PerReplica


def reduce(strategy: Any, reduce_op: Any, value: Any, axis: Any) -> Any:
    reduce_op = parse_reduce_op(reduce_op)
    if axis is None:
        return strategy.extended.reduce_to(reduce_op, value, devices.current())
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    if not all(hasattr(one, "__index__") for one in axes):
        raise TypeError(f"Expected None, an integer or integers as `axis`, received {axis!r}.")
    replicas = strategy.num_replicas_in_sync
    structure.require_replicas(value, replicas)

    def over_axes(leaf: Any) -> tf.Tensor:
        parts = leaf.values if isinstance(leaf, ValuesBase) else [leaf] * replicas
        sums, counts = zip(*(_sum_and_count(part, axes) for part in parts), strict=True)
        total = reduce(strategy, ReduceOp.SUM, _across(sums), None)
        if reduce_op == ReduceOp.SUM:
            return total
        return total / tf.cast(reduce(strategy, ReduceOp.SUM, _across(counts), None), total.dtype)

    return tf.nest.map_structure(over_axes, value)


def _across(parts: tuple[tf.Tensor, ...]) -> Any:
    return PerReplica(parts) if len(parts) > 1 else parts[0]


def _sum_and_count(part: Any, axes: list[int]) -> tuple[tf.Tensor, tf.Tensor]:
    part = tf.convert_to_tensor(part)
    rank = part.shape.rank
    if rank is not None and not all(-rank <= axis < rank for axis in axes):
        raise ValueError(
            f"Expected an `axis` of the value to reduce, which has rank {rank}, received {axes}: "
            "out of range. To reduce scalars, pass `axis=None`."
        )
    with tf.device(part.device or None):
        shape = tf.shape(part, out_type=tf.int64)
        return tf.reduce_sum(part, axes), tf.reduce_prod([shape[axis] for axis in axes])


def gather(value: Any, axis: int) -> Any:
    if isinstance(value, tf.IndexedSlices):
        combine.require_gatherable(value, axis)
    if not isinstance(value, ValuesBase):
        return value
    with tf.device(devices.current()):
        return combine.concatenate([combine.as_operand(part) for part in value.values], axis)
